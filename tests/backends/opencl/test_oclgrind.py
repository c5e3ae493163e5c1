"""No kernel strays out of its buffers or races. oclgrind exits with 0 whatever it finds, so its log must be empty."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from normserve.backends import opencl
from normserve.backends.opencl.device import dispatches_of
from normserve.backends.opencl.dispatch import GroupLimits
from normserve.tensors import DType
from tests.backends.devices import lowered
from tests.backends.opencl.simulated import unlike_the_jobs
from tests.backends.opencl.variants import ACTIVATIONS, JOBS

pytestmark = pytest.mark.slow

needs_oclgrind = pytest.mark.skipif(not shutil.which("oclgrind"), reason="oclgrind is absent: apt install oclgrind")

FAULTY = """
import numpy as np, pyopencl as cl
context = cl.Context(cl.get_platforms()[0].get_devices())
kernel = cl.Program(context, "kernel void faulty(global int *x) { %s; }").build().faulty
kernel(cl.CommandQueue(context), (4,), (4,), cl.Buffer(context, cl.mem_flags.READ_WRITE, 16)).wait()
"""


def grind(folder, *arguments, group=1024, local_bytes=32768):
    log = folder / "oclgrind.log"
    limits = "--max-wgsize", str(group), "--local-mem-size", str(local_bytes)
    command = ["oclgrind", "--data-races", "--uniform-writes", *limits, "--log", log, sys.executable, *arguments]
    environment = os.environ | {"PYOPENCL_NO_CACHE": "1"}
    child = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout[-200:] + child.stderr
    return child.stdout, log.read_text()


@needs_oclgrind
@pytest.mark.parametrize(("dtype", "group", "local_bytes"), [("float32", 64, 8192), ("bfloat16", 1024, 49152)])
def test_every_variant_is_clean(tmp_path, dtype, group, local_bytes):
    output, log = grind(tmp_path, "-m", "tests.backends.opencl.simulated", dtype, group=group, local_bytes=local_bytes)
    assert output.count("Oclgrind") >= len(JOBS)
    assert log == ""


@needs_oclgrind
@pytest.mark.slow
def test_conversions_residuals_and_rescaling_are_clean(tmp_path):
    output, log = grind(tmp_path, "-m", "tests.backends.opencl.simulated", "cases", group=32, local_bytes=8192)
    assert output.count("Oclgrind") > 100
    assert log == ""


@needs_oclgrind
@pytest.mark.parametrize(
    ("statement", "finding"), [("x[get_global_id(0) + 1] = 1", "Invalid write"), ("*x = get_global_id(0)", "data race")]
)
def test_a_faulty_kernel_fills_the_log(tmp_path, statement, finding):
    assert finding in grind(tmp_path, "-c", FAULTY % statement)[1]


def test_the_jobs_reach_every_file_and_every_macro():
    limits = GroupLimits(32, 8192)
    kernels = [job.lower(dtype) for job in JOBS + ACTIVATIONS for dtype in (DType.FLOAT32, DType.BFLOAT16)]
    kernels += map(lowered, unlike_the_jobs(limits))
    dispatches = [dispatch for kernel in kernels for dispatch in dispatches_of(kernel, limits)]
    sources = {path.stem: path.read_text("utf-8") for path in Path(opencl.__file__).parent.glob("*.cl")}
    assert {name for dispatch in dispatches for name in dispatch.structure.files} == set(sources) - {"vectors"}
    for name in set(sources) - {"vectors"}:
        tested = set(re.findall(r"(?:#ifn?def |defined\()(\w+)", sources[name]))
        structures = [dispatch.structure for dispatch in dispatches if name in dispatch.structure.files]
        assert tested <= {macro.partition("=")[0] for structure in structures for macro in structure.macros}
