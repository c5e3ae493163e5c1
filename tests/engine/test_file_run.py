"""`normserve run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

from normserve.cli.commands import app
from normserve.codecs import safetensors
from normserve.codecs.limits import TensorLimits
from normserve.engine.file_run.job import split_tensor

X = np.float32([[3, 3], [-2, 2]])
EXPECTED = [[1, 2], [-1, 2]]
RMS = "rms_normalization x.npy gamma=plans/model.safetensors:norm.weight --set epsilon=0"
PLAN = {
    "operator": "rms_normalization",
    "input": {"shape": [-1, 2]},
    "gamma": {"file": "model.safetensors", "key": "norm.weight"},
    "epsilon": 0,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    os.mkdir("plans")
    weights = {"norm.weight": np.array([1, 2], ml_dtypes.bfloat16), "x": X.astype(ml_dtypes.bfloat16)}
    Path("plans/model.safetensors").write_bytes(b"".join(safetensors.write(weights)))
    Path("plans/rms.json").write_text(json.dumps(PLAN))


def run(words):
    return CliRunner().invoke(app, ["run", *words.split()])


def test_the_command_loads_no_server_and_no_compiler():
    command = [sys.executable, "-X", "importtime", "-m", "normserve", "run", *RMS.split(), "-o", "y.npy"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Wrote y.npy from cpu:0: output is float32 [2, 2].\n")
    assert np.load("y.npy").tolist() == EXPECTED
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert ("numpy" in loaded, loaded & {"fastapi", "httpx", "numba", "onnx", "pyopencl"}) == (True, set())


def test_a_plan_file_finds_its_tensors_beside_it_and_each_format_is_written():
    assert "Verified" in run("plans/rms.json x.npy -o y.json --verify --device cpu").stdout
    assert json.loads(Path("y.json").read_text())["outputs"]["output"]["data"] == EXPECTED
    assert run("plans/rms.json plans/model.safetensors:x --set activation=relu6 -o y.safetensors").exit_code == 0
    output = safetensors.read(np.fromfile("y.safetensors", np.uint8), TensorLimits())[0]["output"]
    assert (output.dtype, output.astype(float).tolist()) == (ml_dtypes.bfloat16, [[1, 2], [0, 2]])


def test_a_graph_and_a_layout():
    node = {"name": "y", "operator": "activation", "input": "data", "activation": "abs"}
    Path("graph.json").write_text(
        json.dumps({"inputs": {"data": {"shape": [-1, 2]}}, "nodes": [node], "outputs": ["y"]})
    )
    run("graph.json x.npy -o y.npy")
    assert np.load("y.npy").tolist() == [[3, 3], [2, 2]]
    np.save("images.npy", X[None])
    run("batch_normalization images.npy --set mean=[1,0] --set var=[1,1] --set epsilon=0 --layout nhwc -o y.npy")
    assert np.load("y.npy").tolist() == [[[2, 3], [-3, 2]]]


def test_a_preprocessor_config():
    Path("config.json").write_text('{"image_mean": 0.5, "image_std": 0.5, "do_flip_channel_order": true}')
    np.save("image.npy", np.uint8([[[[0, 51, 255]]]]))
    run("config.json image.npy -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), [[[[1]], [[-0.6]], [[-1]]]], atol=1e-6)


def test_one_norm_of_a_model():
    onnx = pytest.importorskip("onnx")
    from tests.models.onnx.models import Net

    n = Net(23, ir_version=10)
    onnx.save(n.model(n.bn(n.RMSNormalization(n.input(1, 2), n.floats([1, 2]), epsilon=0.0), 2)), "model.onnx")
    assert "choose one with --norm: 'rmsnormalization1', 'bn1'" in run("model.onnx x.npy -o y.npy").stderr
    run("model.onnx x.npy --norm rmsnormalization1 -o y.npy")
    assert np.load("y.npy").tolist() == EXPECTED


def test_a_norms_name_wins_over_another_norms_id():
    onnx = pytest.importorskip("onnx")
    from tests.models.onnx.models import Net

    n = Net(23, ir_version=10)
    first = n.RMSNormalization(n.input(1, 2), n.floats([7, 7]), epsilon=0.0)
    model = n.model(n.RMSNormalization(first, n.floats([1, 2]), epsilon=0.0))
    for node, name in zip(model.graph.node, ("a/b", "a.b"), strict=True):
        node.name = name
    onnx.save(model, "model.onnx")
    run("model.onnx x.npy --norm a.b -o y.npy")
    assert np.load("y.npy").tolist() == EXPECTED


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (f"{RMS} -o x.npy", "is part of the input"),
        (f"{RMS} -o plans/model.safetensors", "is part of the input"),
        ("plans/rms.json x.npy -o plans/../plans/model.safetensors", "is part of the input"),
        ("plans/rms.json x.npy -o plans/rms.json", "is part of the input"),
        (f"{RMS} -o y.csv", "must end in .npy"),
        (f"{RMS} residual=x.npy -o y.npy", "cannot hold the outputs"),
        (f"{RMS} x.npy -o y.npy", "input is given twice"),
        (f"{RMS} --device tpu -o y.npy", "device must be"),
        (f"{RMS} epsilon=1e-5 -o y.npy", "write --set epsilon=1e-5"),
        (f"{RMS.replace(':norm.', ':nrom.')} -o y.npy", "did you mean 'norm.weight'?"),
        ("rmsnorm x.npy -o y.npy", "did you mean 'rms_normalization'?"),
        ("rms_normalization x.npy -o y.npy", "epsilon is required"),
        ("plans/rms.json absent.npz:x -o y.npy", "'absent.npz': No such file"),
        ("x.npy -o y.npy", "name an operator or a plan file before it"),
        ("absent.json x.npy -o y.npy", "'absent.json': No such file"),
    ],
)
def test_what_cannot_run_gives_code_2_and_changes_no_file(tmp_path, words, cause):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    result = run(words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_a_result_that_fails_verify_gives_code_1_and_is_not_written(monkeypatch):
    monkeypatch.setattr("normserve.graph.reference.verify", lambda *_: (0.5, False))
    assert (run(f"{RMS} --verify -o y.npy").exit_code, os.path.exists("y.npy")) == (1, False)


@pytest.mark.parametrize(
    ("word", "parts"),
    [
        (r"gamma=C:\models\a.safetensors:norm.weight", ("gamma", r"C:\models\a.safetensors", "norm.weight")),
        (r"C:\data\x.npy", (None, r"C:\data\x.npy", None)),
        ("bn:gamma=w.npz:dense/gamma:0", ("bn:gamma", "w.npz", "dense/gamma:0")),
        ("lr=0.1 at 12:00", (None, "lr=0.1 at 12:00", None)),
        ("gamma=lr=0.1 at 12:00:a:b", ("gamma", "lr=0.1 at 12:00", "a:b")),
        ("gamma=plans:norm.weight", ("gamma", "plans", "norm.weight")),
    ],
)
def test_paths_and_keys_may_hold_colons(word, parts):
    Path("lr=0.1 at 12:00").touch()
    assert split_tensor(word) == parts
