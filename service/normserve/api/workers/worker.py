"""The program that runs in a worker process. It is the usual server, but gets its connections from the supervisor."""

import asyncio
import os
import pickle
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from types import FrameType
from typing import NoReturn

from prometheus_client.core import Metric

from normserve import messages
from normserve.api import process
from normserve.api.http.connection import Connection
from normserve.api.server import Server
from normserve.api.service import Service
from normserve.api.shared_memory import Region, Registration
from normserve.api.workers.rpc import Peer
from normserve.api.workers.spawn import MAX_REASON_BYTES, WorkerConfig
from normserve.errors import Busy, NormserveError
from normserve.runtime.shared_counters import SharedCounters


def main() -> NoReturn:
    config: WorkerConfig = pickle.load(sys.stdin.buffer)
    os.ftruncate(sys.stdin.fileno(), 0)  # Standard input is a file in memory, so truncating it frees that memory.
    for descriptor in (config.calls, config.connections, config.regions, *config.counters):
        os.set_inheritable(descriptor, False)
    process.prepare(config.settings)
    try:
        _WorkerServer(config).run_until_stopped([])
    except NormserveError as error:
        os.write(config.connections, error.detail.encode(errors="replace")[:MAX_REASON_BYTES])
        process.leave(1)
    process.leave(0)


def _receive_descriptor(source: int) -> int | None:
    """Receive a file descriptor from the supervisor. Return None if this process is at its limit of open files."""
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=source)
    try:
        descriptors = socket.recv_fds(channel, 1, 1)[1]
    finally:
        channel.detach()
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return next(iter(descriptors), None)


class _WorkerService(Service):
    """The `Service` of a worker. It asks the supervisor for everything that the workers must agree on."""

    supervisor: Peer

    def __init__(self, config: WorkerConfig) -> None:
        self.counters = SharedCounters(config.counters, config.index)
        super().__init__(config.settings, self.counters, config.declared)
        self._region_files = config.regions

    @property
    def status(self) -> messages.Status:
        """The server as a whole is still starting until every worker has started once."""
        own = super().status
        return "starting" if own == "ready" and not all(self.counters.started) else own

    def publish_status(self) -> None:
        """Write this worker's own status to the shared counters, for the supervisor and the other workers."""
        counters, own = self.counters, super().status
        counters.ready[counters.index] = own == "ready"
        counters.started[counters.index] |= self.plans_declared and own != "starting"

    async def scrape(self) -> list[Metric]:
        return await self.supervisor.call("scrape")

    async def register_region(self, name: str, registration: Registration) -> None:
        await self.supervisor.call("register_region", name, registration)

    async def unregister_region(self, name: str | None) -> None:
        await self.supervisor.call("unregister_region", name)

    @asynccontextmanager
    async def turn_to_declare(self) -> AsyncIterator[bool]:
        """Only the first worker to get here stores the declared plans, so a later one cannot undo a client's change."""
        if self.settings.read_only:  # nothing is stored, and each worker keeps the plans in its own memory
            yield True
            return
        async with self.supervisor.hold("declare_turn"):
            yield not self.counters.declared_plans_stored.is_set()
            self.counters.declared_plans_stored.set()

    async def connect(self, calls: socket.socket) -> None:
        """Begin to exchange calls with the supervisor, and tell it that this worker can take connections."""
        procedures: dict[str, Callable[..., object]] = {
            "report_metrics": super().scrape,
            "preload": self._preload,
            "drop_plan": self._drop_plan,
            "add_region": self._add_region,
            "drop_region": super().unregister_region,
        }
        self.supervisor = Peer(await asyncio.open_unix_connection(sock=calls), procedures)
        self.model_jobs.turn = partial(self.supervisor.hold, "model_job_turn")
        self.engine.registry.on_cached = partial(self.supervisor.notify, "broadcast", "preload")
        self.engine.registry.on_deleted = partial(self.supervisor.notify, "broadcast", "drop_plan")
        self._serving = asyncio.create_task(self.supervisor.serve())
        self._serving.add_done_callback(lambda done: done.cancelled() or process.leave(1))  # the supervisor has died
        await self.supervisor.call("join")

    async def _preload(self, name: str, nbytes: int) -> None:
        self.engine.registry.preload(name, nbytes)

    async def _drop_plan(self, name: str) -> None:
        self.engine.registry.drop_if_changed(name)

    async def _add_region(self, name: str, registration: Registration) -> None:
        if (descriptor := _receive_descriptor(self._region_files)) is None:
            raise Busy("A worker has as many files and connections open as it may; try again, or raise ulimit -n")
        self.regions.registered[name] = Region(name, registration, descriptor)


class _CountedConnection(Connection):
    """A connection that counts its own closing.

    The supervisor uses the count to give each new connection to the worker with the fewest open ones.
    """

    counters: SharedCounters

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.counters.closed_connections[self.counters.index] += 1


class _WorkerServer(Server):
    _service: _WorkerService

    def __init__(self, config: WorkerConfig) -> None:
        super().__init__(_WorkerService(config))
        self._config, self._counters = config, self._service.counters
        self._adoptions: set[asyncio.Task[object]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        loop = asyncio.get_running_loop()
        loop.add_reader(self._config.connections, self._adopt_connection)
        loop.add_reader(self._counters.wake_up, self._release_idle_buffers)
        # Use a duplicate of the descriptor. The original then stays open until this process exits, which matters
        # because the supervisor kills a worker as soon as this socket closes.
        await self._service.connect(socket.socket(fileno=os.dup(self._config.calls)))

    async def on_tick(self, counter: int) -> bool:
        self._service.publish_status()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._service.publish_status()  # if only this worker got the signal, new connections must go to the others

    async def stop_accepting(self) -> None:
        await self._service.supervisor.call("stop_accepting")

    def _adopt_connection(self) -> None:
        if (descriptor := _receive_descriptor(self._config.connections)) is None:
            self._counters.closed_connections[self._counters.index] += 1
            return
        connection = _CountedConnection(self._service.settings, self.config, self.server_state, None)
        connection.counters = self._counters
        task = asyncio.create_task(
            connection.loop.connect_accepted_socket(lambda: connection, socket.socket(fileno=descriptor))
        )
        self._adoptions.add(task)  # the loop holds its tasks only weakly
        task.add_done_callback(self._adoptions.discard)

    def _release_idle_buffers(self) -> None:
        """Called when another worker needs the room in the memory budget."""
        os.eventfd_read(self._counters.wake_up)
        self._service.engine.memory.tidy()


if __name__ == "__main__":
    main()
