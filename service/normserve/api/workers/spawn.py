"""Starts a worker process, and gives the supervisor a handle with which to control it."""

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
from normserve.engine.settings import DeclaredFiles
from normserve.runtime.shared_counters import SharedCounters, memory_file

MAX_REASON_BYTES = 2**14
"""The longest message with which a worker can explain why it could not start."""
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}


@dataclass(frozen=True)
class WorkerConfig:
    """What a new worker reads from its standard input. The fields after `index` are inherited file descriptors."""

    settings: Settings
    declared: DeclaredFiles
    index: int
    counters: Sequence[int]
    """The descriptors of the `SharedCounters`."""
    calls: int
    """The socket for remote procedure calls; see `Peer`."""
    connections: int
    """The socket that delivers clients' connections. A worker that cannot start writes the reason to it."""
    regions: int
    """The socket that delivers the file descriptors of shared memory regions."""


class WorkerProcess:
    """The supervisor's handle on one worker. Creating it starts the process."""

    peer: Peer

    def __init__(self, settings: Settings, declared: DeclaredFiles, index: int, counters: SharedCounters) -> None:
        self.index, self._counters = index, counters
        self.joined = False
        """Whether the worker has finished its imports and answers the supervisor's calls."""
        self.accepting = False
        """Whether the worker may be given new connections."""
        self.last_heard_at = time.monotonic()
        """When the worker was started, joined, or last reported its metrics."""
        self.exited = asyncio.Event()
        self.last_connection_at = 0.0
        """When the worker was last given a connection."""
        self._handed_over = 0
        kinds = socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_SEQPACKET
        self._sockets, theirs = zip(*(socket.socketpair(type=kind) for kind in kinds), strict=True)
        self.calls, self._connections, self._regions = self._sockets
        self._connections.setblocking(False)
        descriptors = [each.fileno() for each in theirs]
        try:
            # The configuration goes in a file, because a write to a pipe could block the supervisor until the worker
            # has finished its imports.
            with memory_file("normserve-config") as config:
                pickle.dump(WorkerConfig(settings, declared, index, counters.descriptors, *descriptors), config)
                config.seek(0)
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.worker"],
                    stdin=config,
                    pass_fds=[*descriptors, *counters.descriptors],
                    process_group=0,  # so that it gets Ctrl-C only once, from the supervisor
                )
        finally:
            for each in theirs:
                each.close()

    @property
    def open_connections(self) -> int:
        return self._handed_over - self._counters.closed_connections[self.index]

    def hand_over(self, client: socket.socket) -> bool:
        """Pass a client's connection to the worker. Return False if it has died or has too long a backlog."""
        try:
            socket.send_fds(self._connections, [b"."], [client.fileno()])
        except OSError:
            return False
        self._handed_over += 1
        self.last_connection_at = time.monotonic()
        return True

    def send_region(self, descriptor: int) -> None:
        if not self.exited.is_set():  # once it has exited, `end` closes the socket
            socket.send_fds(self._regions, [b"."], [descriptor])

    def send_signal(self, number: int) -> None:
        if not self.exited.is_set():  # once it has exited, another process may have its id
            os.kill(self.process.pid, number)

    async def end(self) -> str:
        """Kill the process if it is still running, wait for it, and return a message that says why it ended."""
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
