"""Starting a worker process, and the supervisor's handle on it."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from normserve.api.settings import Settings
from normserve.api.workers.rpc import Peer
from normserve.engine.declared import DeclaredFiles
from normserve.runtime.shared_counters import SharedCounters, memory_file

MAX_REASON_BYTES = 2**14
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker reads from its standard input. The numbers after `index` are file descriptors."""

    settings: Settings
    declared: DeclaredFiles
    index: int
    counters: Sequence[int]
    calls: int
    """A stream for `Peer`."""
    connections: int
    """Each message on it carries one client's socket. The worker writes back only why it could not start."""
    regions: int
    """Each message on it carries the file of a shared memory region."""


class WorkerProcess:
    peer: Peer

    def __init__(self, settings: Settings, declared: DeclaredFiles, index: int, counters: SharedCounters) -> None:
        self.index, self._counters = index, counters
        self.joined = False
        """Whether it answers calls."""
        self.accepting = False
        self.heard_at = time.monotonic()
        """When it was started, joined, or last reported its metrics."""
        self.exited = asyncio.Event()
        self.handed_at = 0.0
        """When it was last given a connection."""
        self._handed_over = 0
        kinds = socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_SEQPACKET
        self._sockets, theirs = zip(*(socket.socketpair(type=kind) for kind in kinds), strict=True)
        self.calls, self._connections, self._regions = self._sockets
        self._connections.setblocking(False)
        descriptors = [each.fileno() for each in theirs]
        try:
            # A file, since a write to a pipe would hold up the supervisor until the worker has done its imports.
            with memory_file("normserve-config") as config:
                pickle.dump(WorkerConfig(settings, declared, index, counters.descriptors, *descriptors), config)
                config.seek(0)
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __package__],
                    stdin=config,
                    pass_fds=[*descriptors, *counters.descriptors],
                    process_group=0,  # Ctrl-C then reaches it once, through the supervisor
                )
        finally:
            for each in theirs:
                each.close()

    @property
    def open_connections(self) -> int:
        return self._handed_over - self._counters.closed_connections[self.index]

    def hand_over(self, client: socket.socket) -> bool:
        """False if the worker has died, or has too many connections yet to take."""
        try:
            socket.send_fds(self._connections, [b"."], [client.fileno()])
        except OSError:
            return False
        self._handed_over += 1
        self.handed_at = time.monotonic()
        return True

    def send_region(self, descriptor: int) -> None:
        if not self.exited.is_set():  # after that, `end` closes the socket
            socket.send_fds(self._regions, [b"."], [descriptor])

    def send_signal(self, number: int) -> None:
        if not self.exited.is_set():  # after that, another process may have its id
            os.kill(self.process.pid, number)

    async def end(self) -> str:
        """Make sure that it has ended, and give the reason."""
        self.joined = self.accepting = False
        self.send_signal(signal.SIGKILL)
        await self.exited.wait()
        code = self.process.returncode
        cause = _SIGNAL_NAMES.get(-code, f"signal {-code}") if code < 0 else f"status {code}"
        reason = f"Worker {self.index} ended with {cause}"
        with suppress(OSError):
            reason = self._connections.recv(MAX_REASON_BYTES).decode(errors="replace") or reason
        for each in self._sockets:
            each.close()
        return reason
