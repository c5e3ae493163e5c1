"""The commands in each C example's opening comment work as typed, and find the bug that the example can switch on."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.test_manual import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")]


@pytest.mark.parametrize("example", ["layer_norm_ctypes.py", "run_cases.c"])
@pytest.mark.parametrize(
    ("flags", "status", "printed"), [("", 0, "right: "), ("-DSKIP_TAIL", 1, "tail_not_summed: the result fits sums")]
)
def test_a_c_kernel(tmp_path, example, flags, status, printed):
    shutil.copytree(ROOT / "examples/check", tmp_path, dirs_exist_ok=True)
    commands = re.findall(r"^[ *]{4,}(\(?(?:cc|cd|normserve) .*)", (tmp_path / example).read_text(), re.MULTILINE)
    script = "\n".join(['normserve() { "$PYTHON" -m normserve "$@"; }', *commands]).replace("cc -O2", f"cc -O2 {flags}")
    environment = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, "")
    assert printed in done.stdout
