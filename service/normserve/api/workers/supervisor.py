"""The supervisor process of `--workers`.

It accepts connections and hands them to the workers, and replaces workers that die or hang. It also holds what the
workers must agree on: the shared memory regions, the merged metrics, and the locks for model jobs and for storing
declared plans.
"""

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
from normserve.engine.settings import DeclaredFiles, read_declared
from normserve.errors import Unavailable
from normserve.runtime.shared_counters import SharedCounters

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.005
_SCRAPE_SECONDS = 2
"""How long a scrape waits for a worker's metrics before it uses that worker's previous report."""
_POLL_SECONDS = 2
_SILENT_SECONDS = _POLL_SECONDS + 1
"""A worker that has not answered for this long gets no new connections while another worker does answer."""
_HUNG_SECONDS = 30
"""A worker that has not answered for this long is killed."""
_JOIN_SECONDS = 120
"""How long a new worker may take to import its modules, which can be slow on a slow disk."""
_LONGEST_PAUSE_SECONDS = 30
"""The limit on the delay before a worker is replaced. The delay doubles while replacements keep dying."""
_EXIT_SECONDS = 4
"""How long a worker may take to exit after --drain-seconds, before it is killed."""


def _is_silent(worker: WorkerProcess) -> bool:
    return time.monotonic() - worker.last_heard_at > _SILENT_SECONDS


class Supervisor:
    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        self._settings, self._listener = settings, listener
        self._declared = read_declared(settings.plans)
        """The files of `--plans`.

        They are read once, so that a replacement worker gets the same plans even if the files have been edited.
        """
        self._counters = SharedCounters.create(settings.workers)
        self._workers: dict[int, WorkerProcess] = {}
        self._metrics = MergedMetrics()
        self._regions = Regions(enabled=settings.shared_memory)
        self._regions_lock = asyncio.Lock()
        """Held during a change to the regions, until every worker has been told of it."""
        self._model_job_lock = asyncio.Lock()
        self._declare_lock = asyncio.Lock()
        self._stopping = asyncio.Event()
        self._failure: str | None = None

    async def run(self) -> None:
        """Serve until all workers have drained. Raise an error if one of the initial workers cannot start."""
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
        """Send a signal to every worker.

        A worker that has not joined yet is killed instead. It has no requests to drain, and Ctrl-C during its imports
        would print a traceback.
        """
        for worker in self._workers.values():
            worker.send_signal(number if worker.joined else signal.SIGKILL)

    def _reap(self) -> None:
        """Collect every child that has exited.

        As process 1 of a container, the supervisor also inherits the children of dead workers, and must collect those.
        """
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
                    while not any(worker.hand_over(client) for worker in self._workers_by_preference()):
                        await asyncio.sleep(_RETRY_SECONDS)
                await asyncio.sleep(0)  # `sock_accept` does not yield while connections are waiting

    def _workers_by_preference(self) -> list[WorkerProcess]:
        """The workers that should be offered the next connection, best first.

        These are the workers that are ready and responsive. If there are none, ready but silent workers are used. If
        there are none of those either, workers that are not ready are used, so that probes still get an answer.

        The worker with the fewest open connections comes first. Ties go to the one that has waited longest for a
        connection, because connections that are opened together tend to be busy together.
        """
        accepting = [worker for worker in self._workers.values() if worker.accepting]
        ready = [worker for worker in accepting if self._counters.ready[worker.index]]
        responsive = [worker for worker in ready if not _is_silent(worker)]
        return sorted(
            responsive or ready or accepting, key=lambda worker: (worker.open_connections, worker.last_connection_at)
        )

    def _close_port_if_unused(self) -> None:
        if self._stopping.is_set() and not self._workers_by_preference():
            self._dispatcher.cancel()

    # Starting and replacing workers

    async def _keep_running(self, index: int) -> None:
        """Run worker number `index`, and replace it each time that it ends, until the server stops."""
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
                # The declared plans are in the store by now, so a replacement worker need not compile them.
                declared = {}
            if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
                pause = 0.0
            log.error("%s; it will be replaced in %g s", reason, pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
            pause = min(max(0.25, 2 * pause), _LONGEST_PAUSE_SECONDS)

    async def _run_worker(self, declared: DeclaredFiles, index: int) -> str:
        """Start a worker and serve its calls until it ends. Return a message that says why it ended."""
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
        watchdog = asyncio.create_task(self._kill_if_hung(worker))
        await worker.peer.serve()
        watchdog.cancel()
        reason = await worker.end()
        del self._workers[index]
        self._counters.clear(index)
        self._metrics.retire(index)
        self._close_port_if_unused()
        return reason

    async def _kill_if_hung(self, worker: WorkerProcess) -> None:
        """Kill the worker if it stops answering. A liveness probe reaches only one worker, so it cannot detect this."""
        with suppress(TimeoutError):
            while worker.joined or time.monotonic() - worker.last_heard_at < _JOIN_SECONDS:
                await asyncio.sleep(_POLL_SECONDS)
                if worker.joined:
                    await asyncio.wait_for(self._poll(worker), _HUNG_SECONDS)
        silence = time.monotonic() - worker.last_heard_at
        log.error("Worker %d has not answered for %d s, and is killed", worker.index, silence)
        worker.send_signal(signal.SIGKILL)

    async def _poll(self, worker: WorkerProcess) -> None:
        with suppress(PeerGone):
            self._metrics.latest[worker.index] = await worker.peer.call("report_metrics")
            worker.last_heard_at = time.monotonic()

    def _joined_workers(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers.values() if worker.joined]

    # Procedures that the workers call

    async def _join(self, worker: WorkerProcess) -> None:
        """A new worker calls this when it can serve. It gets the registered regions before any connection."""
        async with self._regions_lock:
            for region in self._regions.all():
                await self._send_region(region, worker)
            worker.joined = worker.accepting = True
            worker.last_heard_at = time.monotonic()

    async def _stop_accepting(self, worker: WorkerProcess) -> None:
        worker.accepting = False
        self._close_port_if_unused()

    async def _scrape(self) -> list[Metric]:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(self._poll, self._joined_workers())), _SCRAPE_SECONDS)
        responsive = [worker for worker in self._joined_workers() if not _is_silent(worker)]
        return self._metrics.collect(sum(self._counters.ready[worker.index] for worker in responsive))

    async def _broadcast(self, procedure: str, *arguments: object) -> None:
        for worker in self._joined_workers():
            worker.peer.notify(procedure, *arguments)

    async def _register_region(self, name: str, registration: Registration) -> None:
        async with self._regions_lock:
            self._regions.add(name, registration)
            calls = (self._send_region(self._regions.get(name), worker) for worker in self._joined_workers())
            if failure := next(filter(None, await asyncio.gather(*calls, return_exceptions=True)), None):
                await self._drop_region(name)  # either every worker has the region, or none has
                raise failure

    async def _send_region(self, region: Region, worker: WorkerProcess) -> None:
        with suppress(PeerGone, ConnectionError):
            worker.send_region(region.descriptor)
            await worker.peer.call("add_region", region.name, region.registration)

    async def _unregister_region(self, name: str | None) -> None:
        async with self._regions_lock:
            await self._drop_region(name)

    async def _drop_region(self, name: str | None) -> None:
        self._regions.remove(name)
        calls = (worker.peer.call("drop_region", name) for worker in self._joined_workers())
        await asyncio.gather(*calls, return_exceptions=True)  # a call to a dead worker fails, which is harmless
