"""OpenGL ES 3.1 compute shaders, on EGL with no window."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from importlib import import_module
from itertools import islice

from normserve.backends.base import Adapter, BackendAbsent, DeviceFault
from normserve.backends.mesa import reserve_cache_index

_SOFTWARE_RENDERERS = ("llvmpipe", "softpipe", "swiftshader", "swrast")
_INSTALL_DRIVER = "Install the GPU's EGL driver, or Mesa (Debian: libegl-mesa0 libgl1-mesa-dri)."


def discover(threads: int) -> list[Adapter]:
    """Every EGL device that offers ES 3.1, hardware first."""
    os.environ.setdefault("LP_NUM_THREADS", str(threads))  # llvmpipe ignores CPU quotas
    reserve_cache_index()
    _load_bindings()
    from normserve.backends.gles.displays import default_displays, device_displays

    refusals: list[str] = []
    adapters = list(_adapters(device_displays(), refusals)) or list(islice(_adapters(default_displays(), refusals), 1))
    if not adapters:
        reason = "; ".join(dict.fromkeys(refusals)) or "EGL lists no device"
        raise BackendAbsent(f"No device offers OpenGL ES 3.1: {reason}. {_INSTALL_DRIVER}")
    return sorted(adapters, key=lambda adapter: adapter.emulated)


def _adapters(displays: Iterable[object], refusals: list[str]) -> Iterator[Adapter]:
    """Yields an adapter for each display that can create a context. The others' errors are appended to `refusals`."""
    from normserve.backends.gles.context import EglContext
    from normserve.backends.gles.device import GlesDevice

    for display in displays:
        try:
            context = EglContext(display)
        except DeviceFault as fault:
            refusals.append(str(fault))
            continue
        context.close()
        driver = context.driver
        emulated = any(name in driver.renderer.lower() for name in _SOFTWARE_RENDERERS)
        details = {"vendor": driver.vendor, "version": driver.version}
        yield Adapter(driver.renderer, partial(GlesDevice, display), emulated, details)


def _load_bindings() -> None:
    os.environ.setdefault("PYOPENGL_PLATFORM", "egl")
    # PyOpenGL 4 would wait for a debug callback in place of asking glGetError, and miss a second context's errors.
    os.environ.setdefault("PYOPENGL_ERROR_DEBUG_OUTPUT", "0")
    try:
        import_module("OpenGL")
    except ImportError as error:
        raise BackendAbsent("PyOpenGL is not installed. Install it with: pip install 'normserve[gles]'") from error
    try:
        platform = import_module("OpenGL.platform").PLATFORM
        loaded = platform.EGL and platform.GLES2
    except (ImportError, AttributeError):
        loaded = False
    if not loaded:
        raise BackendAbsent("libEGL and libGLESv2 could not be loaded. Install them (Debian: libegl1 libgles2).")
