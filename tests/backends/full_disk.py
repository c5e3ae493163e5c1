"""Run by test_cache_disk.py, with the drivers' caches on a small disk: `python -m tests.backends.full_disk NAME`."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from normserve.backends.opencl.pocl import PoclCompiler
from normserve.errors import Unavailable
from normserve.runtime.devices.managed import Timeouts
from tests.graph.nodes import act, graph
from tests.runtime.running import open_pool, plan_of, run
from tests.servers import wait_for

DISK = Path(os.environ["XDG_CACHE_HOME"])
FILLER = DISK / "filler"


def fill(leave=0):
    FILLER.write_bytes(bytes(shutil.disk_usage(DISK).free - leave))


def start(backend):
    return open_pool(enabled=[backend], timeouts=Timeouts(first_retry=0.1, longest_retry=0.2))


def assert_runs(pool, function, expected):
    plan = plan_of(graph(act("y", "x", function)))
    np.testing.assert_allclose(run(pool, "auto", plan, {"x": np.float32([[-2, 3]])})["y"], [expected], rtol=1e-6)


def gles():
    pool = start("gles")
    fill()
    assert_runs(pool, "abs", [2, 3])


def gles_full_at_the_start():
    fill()
    assert_runs(start("gles"), "abs", [2, 3])


def opencl():
    """The disk fills just after the check for room, so PoCL's own write fails."""
    pool, ask = start("opencl"), PoclCompiler._ask
    for leave, function, expected in ((8192, "abs", [2, 3]), (0, "square", [4, 9])):
        PoclCompiler._ask = lambda *arguments, leave=leave: (fill(leave), ask(*arguments))[1]
        with pytest.raises(Unavailable, match="No space left on device"):
            assert_runs(pool, function, expected)
        PoclCompiler._ask = ask
        FILLER.unlink()
        wait_for(lambda: pool.devices[0].session, 60)
        assert_runs(pool, function, expected)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
