"""How a process that serves begins and ends, whether it is the only one, the supervisor or a worker."""

import gc
import os
import sys
from typing import NoReturn

from normserve.api import logs
from normserve.api.settings import Settings


def prepare(settings: Settings) -> None:
    gc.set_threshold(10_000)  # At the usual 700, the collector takes half the time of parsing JSON of many lists.
    sys.setswitchinterval(0.001)  # The event loop waits this long for a thread that parses, several times a request.
    logs.configure(settings.log_format, settings.log_level)


def leave(code: int) -> NoReturn:
    """Exit without unloading the drivers, in which a thread may still be compiling, or be stuck."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
