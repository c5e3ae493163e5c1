"""Compiles for PoCL in a helper process.

PoCL aborts its process when it cannot write a file of its cache, or finds one damaged, and no check beforehand can rule
that out. While it compiles, it also holds a lock that every launch needs. So a helper compiles each program, launches
it once, and returns its binary. Loading that binary writes no file, and reads only those that the helper has just used.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from normserve.backends.base import CompileError, DeviceFault
from normserve.backends.opencl.source import ProgramSource

PLATFORM = "Portable Computing Language"
IDLE_SECONDS = 30.0
"""After this long with nothing to compile, the helper ends, which frees its memory."""

_ROOM_BYTES = 4 * 2**20
"""More than the temporary files of one compile take."""
_DISK_ERRORS = "No space left on device", "Disk quota exceeded"


def cache_folder() -> Path:
    """By PoCL's own rule."""
    home = os.environ.get("HOME")
    caches = os.environ.get("XDG_CACHE_HOME") or (f"{home}/.cache" if home else "/tmp")
    return Path(os.environ.get("POCL_CACHE_DIR") or f"{caches}/pocl/kcache")


class PoclCompiler:
    def __init__(self, device_name: str) -> None:
        self._device_name, self._folder = device_name, cache_folder()
        self._helper: _Helper | None = None
        self._idle_timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def compile(self, source: ProgramSource) -> bytes:
        """The program's binary. A cache that cannot be written is a `DeviceFault`, since it may soon have room."""
        with self._lock:
            if self._idle_timer:
                self._idle_timer.cancel()
            try:
                self._require_room()
                try:
                    return self._ask(source, self._folder)
                except CompileError as error:
                    self._require_room(str(error))
                return self._compile_afresh(source)
            except OSError as error:
                raise DeviceFault(f"PoCL cannot compile with its cache in {self._folder}: {error}") from error
            finally:
                self._idle_timer = threading.Timer(IDLE_SECONDS, self._end_if_idle)
                self._idle_timer.daemon = True
                self._idle_timer.start()

    def interrupt(self) -> None:
        """End a compile that may hang. It raises `DeviceFault`."""
        if self._lock.locked() and (helper := self._helper):
            helper.interrupt()

    def _compile_afresh(self, source: ProgramSource) -> bytes:
        """Compile with an empty cache. If that works, the cached entry was damaged, and the new one replaces it."""
        with tempfile.TemporaryDirectory(prefix="repair-", dir=self._folder) as empty:
            try:
                binary = self._ask(source, Path(empty))
            except CompileError as error:
                self._require_room(str(error))
                raise
            finally:
                self._end_helper()
            for entry in Path(empty).glob("*/*/"):  # An entry is a folder two levels down, named by its hash.
                damaged = self._folder / entry.relative_to(empty)
                shutil.rmtree(damaged, ignore_errors=True)
                damaged.parent.mkdir(exist_ok=True)
                entry.rename(damaged)
        return binary

    def _ask(self, source: ProgramSource, folder: Path) -> bytes:
        if not (self._helper and self._helper.folder == folder and self._helper.is_alive()):
            self._end_helper()
            self._helper = _Helper(self._device_name, folder)
        return self._helper.compile(source)

    def _require_room(self, log: str = "") -> None:
        """Raises OSError if the disk is full now, or if the log of a failed compile says that it was."""
        for message in _DISK_ERRORS:
            if message in log:
                raise OSError(message)
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as probe:
            probe.write(bytes(_ROOM_BYTES))

    def _end_if_idle(self) -> None:
        with self._lock:
            if self._idle_timer is threading.current_thread():
                self._end_helper()

    def _end_helper(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            helper.end()


class _Helper:
    """A process that runs pocl_helper.py. It also ends when ours does, since its input closes."""

    def __init__(self, device_name: str, folder: Path) -> None:
        self.folder = folder
        self._interrupted = False
        environment = {"POCL_CACHE_DIR": str(folder), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.pocl_helper", device_name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | environment | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # so that Ctrl+C at a terminal does not reach it
        )
        self._last_lines: deque[bytes] = deque(maxlen=5)
        self._reader = threading.Thread(target=self._read_errors, name="pocl-helper", daemon=True)
        self._reader.start()

    def compile(self, source: ProgramSource) -> bytes:
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        try:
            pickle.dump(source, self._process.stdin)
            self._process.stdin.flush()
            answer: bytes | str = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.end()
            if self._interrupted:
                raise DeviceFault("the device was closed") from None
            log = b"".join(self._last_lines).decode(errors="replace").strip()
            answer = f"PoCL's compiler ended with status {self._process.returncode}: {log}"
        if isinstance(answer, str):
            raise CompileError(f"OpenCL could not compile {source.entry}.cl: {answer}")
        return answer

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def interrupt(self) -> None:
        self._interrupted = True
        self._process.kill()

    def end(self) -> None:
        self._process.kill()
        self._reader.join(1)
        with suppress(OSError), self._process:  # closes the pipes, and waits
            pass

    def _read_errors(self) -> None:
        with suppress(ValueError):  # `end` has closed the pipe
            for line in self._process.stderr or ():
                self._last_lines.append(line)
