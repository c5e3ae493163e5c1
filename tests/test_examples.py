import subprocess
import sys

import pytest

from tests.backends.devices import adapter
from tests.servers import Server
from tests.test_manual import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_resnet18_agrees_with_pytorch(backend):
    pytest.importorskip("torch")
    pytest.importorskip("huggingface_hub")
    adapter(f"{backend}:0")
    with Server("--backends", backend, "--request-seconds", 120) as server:
        command = [sys.executable, ROOT / "examples/resnet18.py", "--url", server.url, backend]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(f" {backend}:") == 20
    assert "all 40 results are within" in done.stdout
