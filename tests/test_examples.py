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


@pytest.mark.slow
def test_smollm2s_next_word_is_wrong_in_float16_until_it_is_repaired():
    pytest.importorskip("transformers")
    pytest.importorskip("tests.models.float16.real_runtimes").needs("webgpu")
    done = subprocess.run([sys.executable, ROOT / "examples/smollm2_float16.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    [row] = (line for line in done.stdout.splitlines() if line.startswith("Thank you very"))
    right, before, after = row.split("'")[1::2]
    assert before != right == after == " much"


def test_a_language_model_writes_the_same_text_with_its_norms_swapped():
    pytest.importorskip("transformers")
    done = subprocess.run([sys.executable, ROOT / "examples/swap_norms.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    own, swapped = (line.partition(":") for line in done.stdout.splitlines())
    assert swapped[0] == "61 of ours"
    assert "Paris" in own[2]
    assert own[2].strip() == swapped[2].strip()
