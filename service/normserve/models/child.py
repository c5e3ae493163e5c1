"""Runs work in a child process, so that a model that hangs, crashes or eats memory takes only the child with it."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, TypeVar

from normserve.errors import NormserveError

T = TypeVar("T")

_POLL_SECONDS = 0.02
_LENGTH_BYTES = 8
_MODEL_COPIES = 6
"""A run holds the file, the parsed model and the runtime's own copy, which for float16 is twice as wide."""


@dataclass(frozen=True)
class ChildLimits:
    seconds: float = 600
    memory: int = 4 * 2**30
    """Bytes that a child may use, beyond room for the model itself."""
    ceiling: int = sys.maxsize
    """Bytes that it may use in all, however large the model."""


class Stopped(Exception):
    """The child did not finish. The message completes the sentence "it ..."."""


class OutOfTime(Stopped):
    pass


class OutOfMemory(Stopped):
    pass


def call(
    work: Callable[[], T], limits: ChildLimits, model_bytes: int, cancelled: Callable[[], bool] = lambda: False
) -> T:
    """The result of `work`, which must pickle. A NormserveError that it raises is raised here."""
    [result] = stream(partial(_as_one_item, work), limits, model_bytes, cancelled)
    return result


def stream(
    work: Callable[[], Iterable[T]],
    limits: ChildLimits,
    model_bytes: int,
    cancelled: Callable[[], bool] = lambda: False,
) -> Iterator[T]:
    """Like `call` for a generator. Each item arrives as it is made, so those before a crash are not lost."""
    memory = min(limits.memory + _MODEL_COPIES * model_bytes, limits.ceiling)
    deadline = time.monotonic() + limits.seconds
    # One BLAS buffer for each core of a large host would use up the memory limit.
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve({memory})"]
    with (
        tempfile.TemporaryDirectory(prefix="normserve-child-") as folder,
        open(os.path.join(folder, "items"), "wb") as sink,
        open(sink.name, "rb") as items,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sink, env=environment) as process,
    ):
        try:
            if os.name == "posix":  # the open file needs no name, and so a killed parent leaves nothing behind
                os.unlink(sink.name)
                os.rmdir(folder)
            assert process.stdin
            pickle.dump(work, process.stdin)
            process.stdin.flush()
            while True:
                ended = process.poll() is not None
                for item in _whole_items(items):
                    if isinstance(item, MemoryError):
                        raise OutOfMemory(f"needed more than {memory / 2**30:.1f} GiB of memory")
                    if isinstance(item, NormserveError):
                        raise item
                    yield item
                if ended:
                    break
                if time.monotonic() > deadline or cancelled():
                    raise OutOfTime(f"took more than {limits.seconds:.3g} s")
                time.sleep(_POLL_SECONDS)
        finally:
            process.kill()
    if process.returncode < 0:
        raise Stopped(f"crashed ({signal.strsignal(-process.returncode)})")
    if process.returncode:
        raise Stopped(f"ended with status {process.returncode}")


def _as_one_item(work: Callable[[], T]) -> list[T]:
    return [work()]


def _whole_items(file: IO[bytes]) -> Iterator[Any]:
    """The items that the child has finished writing since the last call. Each is a length and then a pickle."""
    size = os.fstat(file.fileno()).st_size
    while (start := file.tell()) + _LENGTH_BYTES <= size:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if start + _LENGTH_BYTES + length > size:
            file.seek(start)
            return
        yield pickle.loads(file.read(length))


def _serve(memory: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent deals with it
    sink = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the items
    try:
        work = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the parent ended before it had sent the work
        return
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        inherited = resource.getrlimit(resource.RLIMIT_DATA)[1]
        memory = memory if inherited == resource.RLIM_INFINITY else min(memory, inherited)
        resource.setrlimit(resource.RLIMIT_DATA, (memory, inherited))

    def send(item: object) -> None:
        data = pickle.dumps(item)
        sink.writelines([len(data).to_bytes(_LENGTH_BYTES, "little"), data])
        sink.flush()

    try:
        for item in work():
            send(item)
    except NormserveError as error:
        send(error)
    except MemoryError:
        send(MemoryError())


def _end_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes, however the parent ended
    os._exit(1)
