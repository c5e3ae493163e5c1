"""The supervisor: it accepts connections for the workers, replaces those that die, and holds what they share."""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from prometheus_client.core import Metric

from normserve.api.settings import Settings
from normserve.api.shared_memory import Region, Regions, Registration
from normserve.api.workers.merged_metrics import MergedMetrics
from normserve.api.workers.rpc import Peer, PeerGone
from normserve.api.workers.spawn import WorkerProcess
from normserve.engine.declared import DeclaredFiles, read_declared
from normserve.errors import Unavailable
from normserve.runtime.shared_counters import SharedCounters

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.005
_SCRAPE_SECONDS = 2
"""A scrape waits this long for a worker, and then takes what it last reported."""
_POLL_SECONDS = 2
_SILENT_SECONDS = _POLL_SECONDS + 1
_HUNG_SECONDS = 30
_JOIN_SECONDS = 120
"""What a worker has for its imports, which a slow disk can make long."""
_LONGEST_PAUSE_SECONDS = 30
_EXIT_SECONDS = 4
"""What a worker has to exit in, after the drain."""


def _is_silent(worker: WorkerProcess) -> bool:
    return time.monotonic() - worker.heard_at > _SILENT_SECONDS


class Supervisor:
    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._settings, self._listener = settings, listener
        self._declared = read_declared(settings.plans)
        """Read once: if the folder changed, a replacement would have other plans than the other workers."""
        self._counters = SharedCounters.create(settings.workers)
        self._workers: dict[int, WorkerProcess] = {}
        self._metrics = MergedMetrics()
        self._regions = Regions(enabled=settings.shared_memory)
        self._regions_lock = asyncio.Lock()
        """Held until every worker knows of a change."""
        self._model_job_lock = asyncio.Lock()
        self._declare_lock = asyncio.Lock()
        self._stopping = asyncio.Event()
        self._failure: str | None = None

    async def run(self) -> None:
        """Returns when the workers have drained. Raises if one of the first cannot start."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGCHLD, self._reap)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop, number)
        self._dispatcher = asyncio.create_task(self._dispatch())
        await asyncio.gather(*map(self._keep_running, range(self._settings.workers)))
        if self._failure:
            raise Unavailable(self._failure)

    def _stop(self, number: int) -> None:
        self._stopping.set()
        self._signal_all(number)
        self._close_port_if_unused()
        overdue = self._settings.drain_seconds + _EXIT_SECONDS
        asyncio.get_running_loop().call_later(overdue, self._signal_all, signal.SIGKILL)

    def _signal_all(self, number: int) -> None:
        """One that has not joined has nothing to drain, and Ctrl-C would make it print a traceback."""
        for worker in self._workers.values():
            worker.send_signal(number if worker.joined else signal.SIGKILL)

    def _reap(self) -> None:
        """As a container's process 1, it also inherits the children of dead workers."""
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                for worker in self._workers.values():
                    if worker.process.pid == child[0]:
                        worker.process.returncode = os.waitstatus_to_exitcode(child[1])
                        worker.exited.set()

    # Connections

    async def _dispatch(self) -> None:
        with self._listener:
            self._listener.setblocking(False)
            while True:
                try:
                    client, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                except OSError:  # the client has already left, or the system is short of descriptors
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                with client:
                    while not any(worker.hand_over(client) for worker in self._by_preference()):
                        await asyncio.sleep(_RETRY_SECONDS)
                await asyncio.sleep(0)  # `sock_accept` does not yield while connections are waiting

    def _by_preference(self) -> list[WorkerProcess]:
        """A silent worker gets connections only if all ready ones are silent. One that is not ready gets them only if
        none is, so that probes are answered. Equals take turns: connections that come together are busy together."""
        accepting = [worker for worker in self._workers.values() if worker.accepting]
        ready = [worker for worker in accepting if self._counters.ready[worker.index]]
        heard = [worker for worker in ready if not _is_silent(worker)]
        return sorted(heard or ready or accepting, key=lambda worker: (worker.open_connections, worker.handed_at))

    def _close_port_if_unused(self) -> None:
        if self._stopping.is_set() and not self._by_preference():
            self._dispatcher.cancel()

    # The life of a worker

    async def _keep_running(self, index: int) -> None:
        declared, pause = self._declared, 0.0
        while not self._stopping.is_set():
            began = time.monotonic()
            reason = await self._run_worker(declared, index)
            if self._stopping.is_set():
                return
            if not self._counters.started[index]:
                self._failure = reason
                self._stop(signal.SIGKILL)
                return
            if not self._settings.read_only:
                declared = {}  # They are in the store by now, so a replacement need not compile them.
            if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
                pause = 0.0
            log.error("%s; it is replaced in %g s", reason, pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
            pause = min(max(0.25, 2 * pause), _LONGEST_PAUSE_SECONDS)

    async def _run_worker(self, declared: DeclaredFiles, index: int) -> str:
        """Gives the reason why it ended."""
        try:
            worker = self._workers[index] = WorkerProcess(self._settings, declared, index, self._counters)
        except OSError as error:
            return f"Worker {index} cannot be started: {error.strerror}"
        log.info("Worker %d is process %d", index, worker.process.pid)
        procedures: dict[str, Callable[..., object]] = {
            "join": partial(self._join, worker),
            "stop_accepting": partial(self._stop_accepting, worker),
            "scrape": self._scrape,
            "model_job_turn": lambda: self._model_job_lock,
            "declare_turn": lambda: self._declare_lock,
            "broadcast": self._broadcast,
            "register_region": self._register_region,
            "unregister_region": self._unregister_region,
        }
        worker.peer = Peer(await asyncio.open_unix_connection(sock=worker.calls), procedures)
        watchdog = asyncio.create_task(self._watch(worker))
        await worker.peer.serve()
        watchdog.cancel()
        reason = await worker.end()
        del self._workers[index]
        self._counters.clear(index)
        self._metrics.retire(index)
        self._close_port_if_unused()
        return reason

    async def _watch(self, worker: WorkerProcess) -> None:
        """A liveness probe reaches one worker only, so it is for the supervisor to find one that hangs."""
        with suppress(TimeoutError):
            while worker.joined or time.monotonic() - worker.heard_at < _JOIN_SECONDS:
                await asyncio.sleep(_POLL_SECONDS)
                if worker.joined:
                    await asyncio.wait_for(self._poll(worker), _HUNG_SECONDS)
        silence = time.monotonic() - worker.heard_at
        log.error("Worker %d has not answered for %d s, and is killed", worker.index, silence)
        worker.send_signal(signal.SIGKILL)

    async def _poll(self, worker: WorkerProcess) -> None:
        with suppress(PeerGone):
            self._metrics.latest[worker.index] = await worker.peer.call("report_metrics")
            worker.heard_at = time.monotonic()

    def _joined(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers.values() if worker.joined]

    # What the workers call

    async def _join(self, worker: WorkerProcess) -> None:
        async with self._regions_lock:
            for region in self._regions.all():
                await self._share(region, worker)
            worker.joined = worker.accepting = True
            worker.heard_at = time.monotonic()

    async def _stop_accepting(self, worker: WorkerProcess) -> None:
        worker.accepting = False
        self._close_port_if_unused()

    async def _scrape(self) -> list[Metric]:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(self._poll, self._joined())), _SCRAPE_SECONDS)
        heard = [worker for worker in self._joined() if not _is_silent(worker)]
        return self._metrics.collect(sum(self._counters.ready[worker.index] for worker in heard))

    async def _broadcast(self, procedure: str, *arguments: object) -> None:
        for worker in self._joined():
            worker.peer.tell(procedure, *arguments)

    async def _register_region(self, name: str, registration: Registration) -> None:
        async with self._regions_lock:
            self._regions.add(name, registration)
            calls = (self._share(self._regions.get(name), worker) for worker in self._joined())
            if failure := next(filter(None, await asyncio.gather(*calls, return_exceptions=True)), None):
                await self._drop_region(name)  # every worker has it, or none
                raise failure

    async def _share(self, region: Region, worker: WorkerProcess) -> None:
        with suppress(PeerGone, ConnectionError):
            worker.send_region(region.descriptor)
            await worker.peer.call("add_region", region.name, region.registration)

    async def _unregister_region(self, name: str | None) -> None:
        async with self._regions_lock:
            await self._drop_region(name)

    async def _drop_region(self, name: str | None) -> None:
        self._regions.remove(name)
        calls = (worker.peer.call("drop_region", name) for worker in self._joined())
        await asyncio.gather(*calls, return_exceptions=True)  # a worker that has died holds nothing
