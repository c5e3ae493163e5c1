"""A sample of the case list, compiled as on a processor that has AVX2 and no AVX-512, whatever the host is.

It runs on the CPU back end and on the `pocl` extra's driver, and disassembles the kernels to confirm that they use no
AVX-512.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from normserve.backends.cpu import processor
from tests.backends import avx2

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not processor.VECTORS.startswith(("AVX2", "AVX-512")), reason="the host cannot run AVX2 code"),
    pytest.mark.skipif(not shutil.which("objdump"), reason="objdump is absent: apt install binutils"),
    pytest.mark.skipif(not find_spec("pocl_binary_distribution"), reason="the extra `pocl` is not installed"),
]

MACHINE_CODE = {"cpu": "numba/**/*.o", "opencl": "pocl/**/*.so"}
# Only AVX-512 has zmm registers, mask registers and more than 16 vector registers.
AVX_512 = re.compile(r"%(zmm\d+|k[0-7]|[xy]mm(1[6-9]|[23]\d))\b")


@pytest.mark.parametrize("backend", MACHINE_CODE)
def test_the_sample_is_right_with_avx2_alone(tmp_path, backend):
    environment = os.environ | avx2.environment(tmp_path) | {"REQUIRE_BACKENDS": backend}
    command = [sys.executable, "-m", avx2.__name__, backend]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout[-1000:] + child.stderr

    # The caches began empty, so they hold exactly the code that ran.
    files = list(tmp_path.glob(MACHINE_CODE[backend]))
    assert len(files) >= 15
    listing = subprocess.run(["objdump", "--disassemble", *files], capture_output=True, text=True, check=True).stdout
    assert re.search(r"vfmadd\d+ps\s.*%ymm", listing)
    assert not AVX_512.search(listing)
