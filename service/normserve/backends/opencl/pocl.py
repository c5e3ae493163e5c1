"""Compiles for PoCL in a helper process.

PoCL aborts its process when it cannot write a file of its cache, or finds one damaged, and no check beforehand can rule
that out. While it compiles, it also holds a lock that every launch needs. So a helper compiles each program, launches
it once, and returns its binary. Loading that binary writes no file, and reads only those that the helper has just used.
"""

import os
import shutil
import tempfile
import threading
from functools import partial
from pathlib import Path

import pyopencl as cl

from normserve.backends.base import CompileError, DeviceFault
from normserve.backends.opencl.source import ProgramSource
from normserve.child import Channel, ChildProcess, Stopped

PLATFORM = "Portable Computing Language"
IDLE_SECONDS = 30.0
"""After this long with nothing to compile, the helper ends, which frees its memory."""

_ROOM_BYTES = 4 * 2**20
"""The free disk space that a compile must have. It is more than the compile's temporary files need."""
_DISK_ERRORS = "No space left on device", "Disk quota exceeded"


def cache_folder() -> Path:
    """The folder of PoCL's kernel cache, found by the same rule that PoCL uses."""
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
        """Ends a compile that may be hanging. The interrupted `compile` call raises `DeviceFault`."""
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
        if not (self._helper and self._helper.folder == folder and self._helper.process.is_alive()):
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
            helper.process.close()


class _Helper:
    """A child process that compiles with its cache in `folder`."""

    def __init__(self, device_name: str, folder: Path) -> None:
        self.folder = folder
        self._interrupted = False
        environment = {"POCL_CACHE_DIR": str(folder), "OPENBLAS_NUM_THREADS": "1"}
        self.process = ChildProcess(partial(_serve_compiles, device_name), environment=environment, quiet=True)

    def compile(self, source: ProgramSource) -> bytes:
        try:
            self.process.send(source)
            answer: bytes | str = self.process.receive()
        except Stopped as stopped:
            if self._interrupted:
                raise DeviceFault("the device was closed") from None
            answer = f"PoCL's compiler {stopped}: {self.process.last_output()}"
        if isinstance(answer, str):
            raise CompileError(f"OpenCL could not compile {source.entry}.cl: {answer}")
        return answer

    def interrupt(self) -> None:
        self._interrupted = True
        self.process.kill()


def _serve_compiles(device_name: str, parent: Channel) -> None:
    """Runs in the helper. It answers each source with the program's binary, or with the text of an error."""
    devices = (each for platform in cl.get_platforms() if platform.name == PLATFORM for each in platform.get_devices())
    queue = cl.CommandQueue(cl.Context([next(device for device in devices if device.name == device_name)]))
    while True:
        source: ProgramSource = parent.receive()
        try:
            program = source.build(queue.context)
            source.warm_up(source.kernel_of(program), queue)
            parent.send(program.binaries[0])
        except cl.Error as error:
            parent.send(str(error))
