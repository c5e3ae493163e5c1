"""A headless ES context and the one thread that may use it."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from OpenGL import EGL
from OpenGL import GLES3 as gl
from OpenGL.EGL.EXT import create_context_robustness as robustness
from OpenGL.error import Error

from normserve.backends.base import DeviceFault, OutOfDeviceMemory
from normserve.backends.gles.commands import DriverLimits

T = TypeVar("T")
Display = Any
"""An EGLDisplay."""

OPEN_SECONDS = 30.0
CLOSE_SECONDS = 2.0
_GL_CONTEXT_LOST = 0x0507
_LOST = "the OpenGL ES context was lost"


@dataclass(frozen=True)
class Driver:
    renderer: str
    vendor: str
    version: str
    limits: DriverLimits


class EglContext:
    """Runs jobs in order. The thread is a daemon, so that a driver that hangs cannot keep the process alive."""

    def __init__(self, display: Display, shares: "EglContext | None" = None) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future] | weakref.ref | None] = SimpleQueue()
        self._cleanups: dict[int, tuple[weakref.ref, Callable[[], object]]] = {}
        """The jobs of `post_when_dropped` that have yet to run, by the id of the reference that is queued for each."""
        self._closing = threading.Lock()
        self._closed = False
        self._display, self._handle = display, None
        self._reset_status: Callable[[], int] | None = None
        self._thread = threading.Thread(target=self._serve, name="normserve-gles", daemon=True)
        self._thread.start()
        try:
            self.driver = self.call(
                lambda: self._create(shares._handle if shares else EGL.EGL_NO_CONTEXT), OPEN_SECONDS
            )
        except BaseException:
            self.close()
            raise

    def call(self, job: Callable[[], T], timeout: float | None = None) -> T:
        """The result of `job`, run on the context's thread, with the driver's errors translated."""
        result: Future[T] = Future()
        with self._closing:
            if self._closed:
                raise DeviceFault("the device is closed")
            self._jobs.put((job, result))
        try:
            return result.result(timeout)
        except TimeoutError:
            raise DeviceFault(f"the driver did not answer within {timeout:g} s") from None
        except Error as error:
            raise translate(error) from error

    def post_when_dropped(self, owner: object, job: Callable[[], object]) -> Callable[[], None]:
        """Queues `job` once, when `owner` is garbage collected or the returned function is called. Neither waits for
        it.
        """
        # The callback is a built-in method, so it takes no lock and Ctrl-C cannot interrupt it.
        reference = weakref.ref(owner, self._jobs.put)
        self._cleanups[id(reference)] = reference, job
        return partial(self._jobs.put, reference)

    def require_alive(self) -> None:
        """Raises `DeviceFault` if the GPU was reset. It must be called from a job.

        After a reset, waits return and reads succeed as if the work had been done, so nothing else would report it.
        """
        if self._reset_status and self._reset_status():
            raise DeviceFault(_LOST)

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._jobs.put(None)
        self._thread.join(CLOSE_SECONDS)

    def _serve(self) -> None:
        while self._run_next():
            pass
        # The display stays initialized: there is one for each device, and other contexts may be using it.
        if self._handle:
            with suppress(Error):
                EGL.eglMakeCurrent(self._display, EGL.EGL_NO_SURFACE, EGL.EGL_NO_SURFACE, EGL.EGL_NO_CONTEXT)
                EGL.eglDestroyContext(self._display, self._handle)
                EGL.eglReleaseThread()

    def _run_next(self) -> bool:
        """Runs one job. It is a separate function so that an idle thread keeps no reference to the last job's
        arrays.
        """
        if (item := self._jobs.get()) is None:
            return False
        if isinstance(item, weakref.ref):
            if cleanup := self._cleanups.pop(id(item), None):
                # Nobody waits for a cleanup. If the driver has failed, the next job reports that.
                with suppress(Exception):
                    cleanup[1]()
            return True
        job, result = item
        try:
            value = job()
        except Exception as error:
            result.set_exception(error)
        else:
            del item, job
            result.set_result(value)
        return True

    def _create(self, shared: Any) -> Driver:
        display = self._display
        EGL.eglInitialize(display, None, None)
        EGL.eglBindAPI(EGL.EGL_OPENGL_ES_API)
        config, found = EGL.EGLConfig(), EGL.EGLint()
        wanted = [EGL.EGL_RENDERABLE_TYPE, EGL.EGL_OPENGL_ES3_BIT, EGL.EGL_SURFACE_TYPE, 0, EGL.EGL_NONE]
        EGL.eglChooseConfig(display, wanted, ctypes.pointer(config), 1, ctypes.pointer(found))
        if not found.value:
            raise DeviceFault("the driver has no configuration for OpenGL ES 3")

        def create(*attributes: int) -> Any:
            version = [EGL.EGL_CONTEXT_MAJOR_VERSION, 3, EGL.EGL_CONTEXT_MINOR_VERSION, 1]
            return EGL.eglCreateContext(display, config, shared, [*version, *attributes, EGL.EGL_NONE])

        try:
            self._handle = create(
                robustness.EGL_CONTEXT_OPENGL_RESET_NOTIFICATION_STRATEGY_EXT, robustness.EGL_LOSE_CONTEXT_ON_RESET_EXT
            )
        except Error:  # reporting resets is optional
            self._handle = create()
        EGL.eglMakeCurrent(display, EGL.EGL_NO_SURFACE, EGL.EGL_NO_SURFACE, self._handle)
        if b"GL_EXT_robustness" in gl.glGetString(gl.GL_EXTENSIONS).split():
            address: Any = EGL.eglGetProcAddress(b"glGetGraphicsResetStatusEXT")
            self._reset_status = ctypes.cast(address, ctypes.CFUNCTYPE(ctypes.c_uint))
        names = gl.GL_RENDERER, gl.GL_VENDOR, gl.GL_VERSION
        renderer, vendor, version = (gl.glGetString(name).decode() for name in names)
        return Driver(renderer, vendor, version, _limits())


def _limits() -> DriverLimits:
    def scalar(name: int) -> int:
        value = ctypes.c_int64()
        gl.glGetInteger64v(name, value)
        return value.value

    def along_x(name: int) -> int:
        value = ctypes.c_int32()
        gl.glGetIntegeri_v(name, 0, value)
        return value.value

    return DriverLimits(
        block_bytes=scalar(gl.GL_MAX_SHADER_STORAGE_BLOCK_SIZE),
        alignment=scalar(gl.GL_SHADER_STORAGE_BUFFER_OFFSET_ALIGNMENT),
        groups=along_x(gl.GL_MAX_COMPUTE_WORK_GROUP_COUNT),
        width=min(scalar(gl.GL_MAX_COMPUTE_WORK_GROUP_INVOCATIONS), along_x(gl.GL_MAX_COMPUTE_WORK_GROUP_SIZE)),
        bindings=scalar(gl.GL_MAX_COMPUTE_SHADER_STORAGE_BLOCKS),
    )


def translate(error: Error) -> DeviceFault | OutOfDeviceMemory:
    code = getattr(error, "err", None)
    if code is None:
        return DeviceFault(str(error))
    call = getattr(error.baseOperation, "__name__", "a call to the driver")
    if code == gl.GL_OUT_OF_MEMORY:
        return OutOfDeviceMemory(f"{call} ran out of device memory")
    if code == _GL_CONTEXT_LOST:
        return DeviceFault(_LOST)
    return DeviceFault(f"{call} failed with error {code:#06x}" if type(code) is int else f"{call} failed with {code}")
