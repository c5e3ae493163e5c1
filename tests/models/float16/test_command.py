import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from normserve import cli
from tests.models.float16.jobs import rows
from tests.models.norms.spellings import SHAPE, model_of
from tests.models.onnx.models import Net

FILES = ["in.onnx", "large.npy", "small.npy"]


@pytest.fixture
def normserve(tmp_path, monkeypatch, capfd):
    """Runs a command in a folder that holds FILES; gives its exit code, its output and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    onnx.save(model_of("nodes"), "in.onnx")
    np.save("large.npy", rows(SHAPE, 700))
    np.save("small.npy", rows(SHAPE))

    def normserve(line):
        monkeypatch.setattr(sys, "argv", ["normserve", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capfd.readouterr()

    return normserve


def test_inspect_finds_what_repair_cures(normserve, tmp_path):
    status, printed, _ = normserve("inspect in.onnx --sample small.npy --sample large.npy --report report.json")
    [norm] = json.loads((tmp_path / "report.json").read_text())["norms"]
    assert status == 1
    assert (norm["kind"], norm["epsilon"], norm["nodes"]) == ("layer_normalization", 1e-5, 9)
    assert printed.splitlines()[1].split()[:5] == ["sqrt1", "layer", "1e-05", f"{norm['peak']:,.0f}", "overflows"]

    status, printed, _ = normserve("repair in.onnx -o out.onnx --sample large.npy")
    assert (status, printed.splitlines()[-1]) == (0, "Wrote out.onnx.")
    assert normserve("inspect out.onnx --sample large.npy")[0] == 0


@pytest.mark.slow
def test_a_model_that_is_still_wrong_is_written_and_a_dry_run_is_not(normserve):
    assert normserve("repair in.onnx --dry-run --sample large.npy")[0] == 0
    assert sorted(os.listdir()) == FILES
    status, printed, _ = normserve("repair in.onnx -o out.onnx --sample large.npy --exclude sqrt1")
    assert (status, os.path.exists("out.onnx")) == (1, True)
    assert "Still wrong in float16: sqrt1." in printed


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("inspect missing.onnx", "No such file"),
        ("inspect checkpoint", "export the model to ONNX"),
        ("inspect .", "is a folder; name an ONNX file"),
        ("repair in.onnx", "-o"),
        ("repair in.onnx -o in.onnx", "never changed"),
        ("repair in.onnx -o large.npy --sample large.npy", "never changed"),
        ("repair in.onnx -o out.onnx --max-error -1", "--max-error"),
        pytest.param(
            "repair in.onnx -o out.onnx --exclude sqrt", "--exclude: the model has no", marks=pytest.mark.slow
        ),
        pytest.param("repair cut.onnx -o out.onnx", "truncated", marks=pytest.mark.slow),
        pytest.param(
            "repair in.onnx -o out.onnx --sample flat.npy", "'x' as float32 [2, 6, 32]", marks=pytest.mark.slow
        ),
    ],
)
def test_bad_input_gets_one_line_and_nothing_is_written(normserve, tmp_path, line, words):
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "in.onnx").read_bytes()[:400])
    np.save("flat.npy", rows(32))
    save_file({"w": rows(4)}, "checkpoint")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, printed, errors = normserve(f"{line} --report report.json")
    assert (status, printed, errors.count("\n")) == (2, "", 1)
    assert words in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_external_data_stays_external(normserve):
    n = Net()
    model = n.model(n.LayerNormalization(n.MatMul(n.input(*SHAPE, name="x"), n.normal(32, 512)), n.normal(512)))
    onnx.save(model, "in.onnx", save_as_external_data=True, location="weights")
    assert normserve("repair in.onnx -o out.onnx --sample large.npy")[0] == 0
    os.remove("weights")
    assert os.path.getsize("out.onnx") < os.path.getsize("out.onnx.data")
    assert normserve("inspect out.onnx --sample large.npy")[0] == 0


@pytest.mark.slow
def test_a_terminal_gets_progress_and_no_control_character_from_a_name(normserve):
    model = model_of("LayerNormalization")
    model.graph.node[0].name = "[red]\x1b[2J"
    onnx.save(model, "in.onnx")
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "normserve", "inspect", "in.onnx", "--sample", "large.npy"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    assert b"Running in strict float16" in shown
    assert rb"[red]\x1b[2J" in shown
