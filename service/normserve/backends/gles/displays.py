"""The EGL displays on which a context may be tried."""

from collections.abc import Iterator
from contextlib import suppress

from OpenGL import EGL
from OpenGL.EGL.EXT.device_base import egl_get_devices
from OpenGL.EGL.EXT.platform_base import eglGetPlatformDisplayEXT
from OpenGL.EGL.EXT.platform_device import EGL_PLATFORM_DEVICE_EXT
from OpenGL.error import Error

from normserve.backends.gles.context import Display

_MAX_DEVICES = 64
_EGL_PLATFORM_SURFACELESS_MESA = 0x31DD


def device_displays() -> Iterator[Display]:
    """A display for each device. There are none without EGL_EXT_device_enumeration, which Arm's Mali driver lacks."""
    with suppress(Error):
        for device in egl_get_devices(_MAX_DEVICES):
            with suppress(Error):
                yield eglGetPlatformDisplayEXT(EGL_PLATFORM_DEVICE_EXT, device, None)


def default_displays() -> Iterator[Display]:
    """The driver's default display; then Mesa's surfaceless one, since Mesa's default needs a window system."""
    with suppress(Error):
        if display := EGL.eglGetDisplay(EGL.EGL_DEFAULT_DISPLAY):
            yield display
    with suppress(Error):
        if display := eglGetPlatformDisplayEXT(_EGL_PLATFORM_SURFACELESS_MESA, None, None):
            yield display
