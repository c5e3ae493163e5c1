"""The command, the HTTP route and both kinds of client must all have fold's safe defaults."""

import json
import subprocess
import sys

import httpx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from normserve.client import Client
from normserve.errors import Invalid
from tests.models.fold.checkpoint.states import resnet
from tests.servers import Server

pytestmark = pytest.mark.slow
MEAN, STD = np.array([0.1, 0.5, 0.9]), np.array([0.2, 0.4, 0.7])


def by_command(source, target, **options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "normserve", "fold", source, "-o", target, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Invalid(done.stderr.replace("-", "_"))


@pytest.fixture(scope="module", params=["command", "HTTP", "client", "client in process"])
def fold(request):
    """A function that folds one file into another, and raises Invalid if the fold is refused."""
    if request.param == "command":
        yield by_command
    elif request.param == "client in process":
        with Client.in_process() as client:
            yield client.fold
    else:
        with Server() as server, Client(server.url) as client:

            def by_form(source, target, preprocessor_config=None, **fields):
                paths = {"model": source, "preprocessor_config": preprocessor_config}
                files = {name: path.read_bytes() for name, path in paths.items() if path}
                reply = httpx.post(f"{server.url}/v1/models/fold", files=files, data=fields, timeout=120)
                if reply.status_code == 422:
                    raise Invalid(reply.text)
                target.write_bytes(reply.raise_for_status().content)

            yield by_form if request.param == "HTTP" else client.fold


def test_a_checkpoint_keeps_every_key_unless_remove_is_chosen(fold, tmp_path):
    save_file(state := resnet(), source := tmp_path / "in.safetensors")
    fold(source, target := tmp_path / "out.safetensors", epsilon=1e-5)
    assert load_file(target).keys() == state.keys()
    assert (load_file(target)["bn1.running_mean"] == 0).all()
    fold(source, target, epsilon=1e-5, batch_norm="remove")
    assert "bn1.running_mean" not in load_file(target)


def test_a_reversing_processors_numbers_land_on_the_right_channels_of_three_crops(fold, tmp_path):
    onnx, models = pytest.importorskip("onnx"), pytest.importorskip("tests.models.onnx.models")
    net = models.Net()
    original = net.model(net.conv(net.Reshape(net.input(1, 3, 3, 4, 4), [-1, 3, 4, 4]), 3, 2))
    onnx.save(original, source := tmp_path / "in.onnx")
    config = {"image_processor_type": "PPLCNetImageProcessor", "image_mean": list(MEAN), "image_std": list(STD)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    fold(source, target := tmp_path / "out.onnx", preprocessor_config=tmp_path / "config.json")

    bgr = np.random.default_rng(0).uniform(0, 255, (1, 3, 3, 4, 4)).astype(np.float32)
    normalized = (bgr / 255 - MEAN[::-1, None, None]) / STD[::-1, None, None]
    [expected] = models.session(original).run(None, {"x1": normalized.astype(np.float32)})
    np.testing.assert_allclose(models.session(onnx.load(target)).run(None, {"x1": bgr})[0], expected, atol=1e-4)


def test_an_ambiguous_channel_axis_is_refused_until_it_is_given(fold, tmp_path):
    onnx, models = pytest.importorskip("onnx"), pytest.importorskip("tests.models.onnx.models")
    net = models.Net()
    onnx.save(net.model(net.Abs(net.input(3, 3))), source := tmp_path / "in.onnx")
    with pytest.raises(Invalid, match="input_channel_axis"):
        fold(source, target := tmp_path / "out.onnx", input_mean="1,2,3")
    assert not target.exists()
    fold(source, target, input_mean="1,2,3", input_channel_axis=0)
    [result] = models.session(onnx.load(target)).run(None, {"x1": np.zeros((3, 3), np.float32)})
    assert result.tolist() == [[1] * 3, [2] * 3, [3] * 3]
