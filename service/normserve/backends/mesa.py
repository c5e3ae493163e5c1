"""Keeps a full disk under Mesa's shader cache from killing the process. Mesa has GLES drivers and OpenCL drivers.

Mesa maps the cache's index into memory. Older releases create that file sparse, so on a full disk the first write to
one of its pages is a SIGBUS. The rest of the cache is written with ordinary calls, whose failure Mesa ignores.
"""

import logging
import os
import sys
from pathlib import Path

log = logging.getLogger(__name__)

_INDEX_BYTES = 8 + 2**16 * 20
"""A 64-bit total and 65,536 SHA-1 keys. Mesa resizes an index of any other size."""
_SWITCHES = "MESA_SHADER_CACHE_DISABLE", "MESA_GLSL_CACHE_DISABLE"
"""The second is the name before Mesa 22.1."""


def reserve_cache_index() -> None:
    """Allocate all of the index on the disk, or else turn the cache off. Call it before a driver is loaded."""
    if sys.platform != "linux" or os.environ.get(_SWITCHES[0], "").lower() in ("1", "true"):
        return
    try:
        (folder := _cache_folder()).mkdir(0o700, parents=True, exist_ok=True)
        with open(folder / "index", "ab") as index:
            os.posix_fallocate(index.fileno(), 0, _INDEX_BYTES)
    except (OSError, KeyError) as error:  # KeyError: the user id has no entry in the password file
        log.info("Mesa's shader cache is turned off, since its index cannot be written: %s", error)
        os.environ.update(dict.fromkeys(_SWITCHES, "true"))


def _cache_folder() -> Path:
    """By Mesa's own rule, which takes the home folder from the password file and not from HOME."""
    import pwd

    chosen = (os.environ.get(name) for name in ("MESA_SHADER_CACHE_DIR", "MESA_GLSL_CACHE_DIR", "XDG_CACHE_HOME"))
    return Path(next(filter(None, chosen), None) or f"{pwd.getpwuid(os.getuid()).pw_dir}/.cache", "mesa_shader_cache")
