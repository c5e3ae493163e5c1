"""`normserve devices`."""

import asyncio
import logging

from rich.console import Console
from rich.markup import escape
from rich.table import Table

from normserve.api.process import leave
from normserve.cli.serve import load_settings


def devices() -> None:
    """List the devices, check each one's answers, and say why a back end has none."""
    from normserve.runtime.devices.pool import Pool
    from normserve.runtime.memory import Memory

    logging.disable()  # The log would only repeat what the table shows.
    settings = load_settings({})
    pool = Pool(Memory(settings.memory_budget), threads=settings.threads, queue_bytes=0, enabled=settings.backends)
    asyncio.run(pool.settled())
    table = Table("id", "state", "name", box=None, pad_edge=False)
    for device in pool.devices:
        name = device.adapter.name + (" (emulated on the CPU)" if device.adapter.emulated else "")
        table.add_row(device.name, device.state, escape(name + (f": {device.last_fault}" if device.last_fault else "")))
    for backend, reason in pool.absent.items():
        table.add_row(backend, "absent", escape(reason))
    Console().print(table)
    leave(0)
