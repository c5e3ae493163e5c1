"""Runs work in a child process, so that a model, a kernel or a compiler that hangs or crashes ends only the child.

The parent and the child exchange pickled messages over the child's standard input and output. The child ends as soon
as its input closes, which happens however the parent ends. This module imports little, so that a child starts quickly.
"""

import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import IO, Any, NamedTuple, NoReturn, Self, TypeVar

from normserve.errors import NormserveError
from normserve.memory_errors import is_out_of_memory, process_memory_limit

T = TypeVar("T")

_POLL_SECONDS = 0.05
_LENGTH_BYTES = 8
_START = f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {__name__} import _main; _main()"


class Stopped(Exception):
    """The child gave no answer. The message completes the sentence "The child ...", as in "crashed (Aborted)"."""


class OutOfTime(Stopped):
    pass


class OutOfMemory(Stopped):
    pass


class _Raised(NamedTuple):
    """A message from the child that tells the parent to raise this exception."""

    error: Exception


class Channel:
    """One end of the two pipes between a parent and its child. Each message is a length followed by a pickle."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], when_closed: Callable[[], object]) -> None:
        self._outgoing = outgoing
        self._received: SimpleQueue[bytes | None] = SimpleQueue()
        # Windows cannot wait for a pipe with a timeout, so a thread reads the messages into a queue.
        threading.Thread(target=self._read, args=(incoming, when_closed), name="child-channel", daemon=True).start()

    def _read(self, incoming: IO[bytes], when_closed: Callable[[], object]) -> None:
        try:
            with incoming:
                while length := int.from_bytes(incoming.read(_LENGTH_BYTES), "little"):
                    if len(message := incoming.read(length)) == length:
                        self._received.put(message)
        except MemoryError as error:
            self._received.put(pickle.dumps(_Raised(error)))
            return
        self._received.put(None)
        when_closed()

    def send(self, message: object) -> None:
        pickled = pickle.dumps(message)
        self._outgoing.writelines([len(pickled).to_bytes(_LENGTH_BYTES, "little"), pickled])
        self._outgoing.flush()

    def receive(self, seconds: float | None = None) -> Any:
        """The next message. Raises `queue.Empty` if none comes in time, and EOFError if the other end has closed."""
        if (pickled := self._received.get(timeout=seconds)) is None:
            self._received.put(None)
            raise EOFError
        if isinstance(message := pickle.loads(pickled), _Raised):
            raise message.error
        return message


Work = Callable[[Channel], object]
"""What a child runs. It is given its channel to the parent."""


class ChildProcess:
    """A process that runs `work`. Closing it kills the process, and every process that the work has started.

    `work` is pickled for a fresh interpreter. With `fork` it is inherited instead, which suits a closure that cannot be
    pickled, but neither CUDA nor a thread pool survives a fork. On Linux, `memory` is the most bytes that the child may
    allocate. The child's output goes to the parent's stderr, unless `quiet` is set, in which case its last lines are
    kept for `last_output`.
    """

    def __init__(
        self,
        work: Work,
        *,
        memory: int | None = None,
        environment: Mapping[str, str] | None = None,
        quiet: bool = False,
        fork: bool = False,
    ) -> None:
        self._last_lines: deque[bytes] = deque(maxlen=5)
        self._output_reader: threading.Thread | None = None
        self.closed = False
        self._process: subprocess.Popen[bytes] | _ForkedProcess
        if fork:
            self._process = _ForkedProcess(work)
        else:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _START, *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if quiet else None,
                env={**os.environ, **(environment or {})},
                start_new_session=True,  # Ctrl-C then reaches only the parent, and the group can be killed as one.
            )
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        try:
            self._channel = Channel(self._process.stdout, self._process.stdin, when_closed=lambda: None)
            if quiet:
                self._output_reader = threading.Thread(target=self._keep_output, name="child-output", daemon=True)
                self._output_reader.start()
            if not fork:
                self.send(memory)
                self.send(work)
        except BaseException:
            self.close()
            raise

    def send(self, message: object) -> None:
        with suppress(OSError):  # The child has ended, and `receive` will say how.
            self._channel.send(message)

    def receive(self, seconds: float = math.inf, cancelled: Callable[[], bool] = lambda: False) -> Any:
        """The child's next message. If none comes, this closes the child and raises `Stopped`.

        A NormserveError or an OSError that the work raised is raised here.
        """
        deadline = time.monotonic() + seconds
        try:
            while not cancelled():
                with suppress(Empty):
                    return self._channel.receive(min(_POLL_SECONDS, max(deadline - time.monotonic(), 0)))
                if time.monotonic() >= deadline:
                    break
                if not self.is_alive():
                    self.kill()  # A process that the work forked may be keeping the pipe open.
            raise OutOfTime(f"gave no answer in {seconds:g} s")
        except EOFError:
            with suppress(subprocess.TimeoutExpired):
                # An exiting interpreter closes its pipes first. Wait, so that a normal exit is not reported as a kill.
                self._process.wait(1)
            self.close()
            status = self._process.returncode or 0
            how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended its process with status {status}"
            raise Stopped(how) from None
        except Stopped:
            self.close()
            raise

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def last_output(self) -> str:
        """The last lines that a quiet child printed before it was closed."""
        return b"".join(self._last_lines).decode(errors="replace").strip()

    def kill(self) -> None:
        """Kills the child without waiting for it. Any thread may call this."""
        if not self.closed:
            _kill_group(self._process.pid)
            self._process.kill()

    def close(self) -> None:
        self.kill()
        self.closed = True
        self._process.wait()
        with suppress(OSError):  # Closing flushes any unsent message, which fails because the child has ended.
            self._process.stdin and self._process.stdin.close()
        if self._output_reader and self._output_reader.is_alive():
            self._output_reader.join(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep_output(self) -> None:
        assert self._process.stderr
        with self._process.stderr as output:
            self._last_lines.extend(output)


class _ForkedProcess:
    """A fork of this process that runs `work`, with the part of Popen's interface that `ChildProcess` uses."""

    stderr = None

    def __init__(self, work: Work) -> None:
        self.returncode: int | None = None
        (child_input, our_output), (our_input, child_output) = os.pipe(), os.pipe()
        sys.stdout.flush()
        # Python warns about forking a process that has other threads.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        for descriptor in (child_input, child_output) if self.pid else (our_input, our_output):
            os.close(descriptor)
        if not self.pid:
            os.setsid()
            _serve(child_input, child_output, work)
        self.stdin, self.stdout = os.fdopen(our_output, "wb"), os.fdopen(our_input, "rb")

    def poll(self, flags: int | None = None) -> int | None:
        if self.returncode is None:
            ended, status = os.waitpid(self.pid, os.WNOHANG if flags is None else flags)
            self.returncode = os.waitstatus_to_exitcode(status) if ended else None
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        self.poll(0 if timeout is None else None)

    def kill(self) -> None:
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)


def _kill_group(leader: int) -> None:
    if hasattr(os, "killpg"):  # Windows has no process groups.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _main() -> NoReturn:
    """The entry point of a child that is a fresh interpreter.

    It moves the two pipes off standard input and output, so that the work cannot corrupt a message by reading or
    printing.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Windows, Ctrl-C reaches every process of the console.
    incoming, outgoing = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _serve(incoming, outgoing, None)


def _serve(incoming: int, outgoing: int, inherited: Work | None) -> NoReturn:
    """Runs the work, which comes from the parent unless it was inherited, and then ends the process."""

    def end_with_parent() -> None:
        _kill_group(os.getpid())
        os._exit(1)

    try:
        parent = Channel(os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb"), end_with_parent)
        try:
            _limit_resources(None if inherited else parent.receive())
            (inherited or parent.receive())(parent)
        except (EOFError, BrokenPipeError):
            pass  # The parent has ended.
        except Exception as error:
            parent.send(_Raised(_for_parent(error)))
        os._exit(0)
    finally:
        os._exit(1)  # A fork must never return into its parent's code.


def _limit_resources(memory: int | None) -> None:
    with suppress(ImportError):  # Windows has no such limits.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if memory and sys.platform == "linux":
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            memory = memory if soft == resource.RLIM_INFINITY else min(memory, soft)
            resource.setrlimit(resource.RLIMIT_DATA, (memory, hard))


def _for_parent(error: Exception) -> Exception:
    """Converts an exception that ended the work into the one that the parent should raise."""
    if is_out_of_memory(error):
        memory = process_memory_limit()
        return OutOfMemory("ran out of memory" + (f" (it may use {memory / 2**30:.1f} GiB at most)" if memory else ""))
    if isinstance(error, NormserveError | OSError):
        return error
    traceback.print_exception(error)
    return Stopped(f"failed with {type(error).__name__}")


_MODEL_COPIES = 6
"""The child's memory for a model, as a multiple of the file's size.

The child holds the file, the parsed model and the runtime's own copy. That copy is twice as large for float16.
"""
_MODEL_ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
"""OpenBLAS reserves a buffer for each thread, and on a host with many cores those would use up the memory limit."""


@dataclass(frozen=True)
class ChildLimits:
    """The limits on a child that works on a model."""

    seconds: float = 600
    memory: int = 4 * 2**30
    """Bytes that the child may use, beyond room for the model itself."""
    ceiling: int = sys.maxsize
    """Bytes that the child may use in all, however large the model is."""

    def start(self, work: Work, model_bytes: int) -> ChildProcess:
        memory = min(self.memory + _MODEL_COPIES * model_bytes, self.ceiling)
        return ChildProcess(work, memory=memory, environment=_MODEL_ENVIRONMENT)


def stream(work: Callable[[], Iterable[T]], limits: ChildLimits, model_bytes: int) -> Iterator[T]:
    """Runs a generator in a child. Each item arrives as soon as it is made, so those before a crash are not lost."""
    deadline = time.monotonic() + limits.seconds
    with limits.start(partial(_send_items, work), model_bytes) as child:
        try:
            while items := child.receive(deadline - time.monotonic()):
                yield from items
        except OutOfTime:
            raise OutOfTime(f"took more than {limits.seconds:.3g} s") from None


def _send_items(work: Callable[[], Iterable[object]], parent: Channel) -> None:
    """Sends each item in a list of its own, and then an empty list to mark the end."""
    for item in work():
        parent.send([item])
    parent.send([])
