"""Starts the worker that holds a kernel, talks to it, and tells a crash from a hang."""

import contextlib
import multiprocessing
import os
import pickletools
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from normserve.check import worker

Kernel = str | Callable[..., Any]
"""A function, or its name as `FILE.py:NAME` or `module:NAME`."""


class Stopped(Exception):
    """The worker gave no answer. `code` is the hint, and the message completes "the kernel …"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def _modules_in(pickled: bytes) -> dict[str, str]:
    """The files of the modules that a pickle names. pytest imports some under names that no path leads to."""
    texts = (text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str) and text != "__main__")
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in (texts if pickled else ())}
    return {name: file for name, file in files.items() if file}


class Child:
    def __init__(self, kernel: Kernel, arrays: str) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._process: subprocess.Popen | None = None
        self._status: int | None = None
        with theirs:
            try:
                target = kernel if isinstance(kernel, str) else cloudpickle.dumps(kernel)
            except Exception:  # whatever an object's own __reduce__ raises
                assert callable(kernel)
                target, self._pid = b"", self._fork(theirs, kernel)
            else:
                # A fresh interpreter, since neither CUDA nor a thread pool survives a fork. What the kernel prints
                # goes to stderr, unbuffered in C too, since the process is killed. Its own process group lets a hang
                # be ended with all that it started.
                command = [sys.executable, "-P", "-u", worker.__file__, str(theirs.fileno()), str(os.getpid())]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()], process_group=0
                )
                self._pid = self._process.pid
        self.greeting = target, sys.path, _modules_in(target) if isinstance(target, bytes) else {}, arrays

    def _fork(self, theirs: Connection, function: Callable[..., Any]) -> int:
        """For a closure over something that cannot be pickled, such as a ctypes function."""
        sys.stdout.flush()
        parent = os.getpid()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if pid := os.fork():
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)
                return pid
        try:
            os.setpgid(0, 0)
            self._connection.close()
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # its pool's threads were not forked, and would be waited for
            worker.serve(theirs, parent, function)
        finally:
            os._exit(0)

    def ask(self, message: object, seconds: float) -> tuple[str, Any]:
        try:
            self._connection.send(message)
            if self._connection.poll(seconds):
                return self._connection.recv()
        except (EOFError, OSError):
            status = self.close()
            how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended its process with status {status}"
            raise Stopped("crash", how) from None
        self.close()
        raise Stopped("hang", f"gave no answer in {seconds:g} s")

    @property
    def closed(self) -> bool:
        return self._status is not None

    def close(self) -> int:
        """Ends the worker, and returns its exit status: the negative signal if one ended it."""
        if self._status is None:
            self._connection.close()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
            process = self._process
            self._status = process.wait() if process else os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return self._status
