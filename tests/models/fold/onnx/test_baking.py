"""Input normalization, judged against the formula written out in NumPy."""

import json

import numpy as np
import onnx
import pytest

from normserve.errors import Invalid
from normserve.models.fold.onnx import channel_order
from tests.models.onnx.models import Net, session

pytestmark = pytest.mark.usefixtures("in_process")
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SCALING = {"input_mean": MEAN, "input_std": STD, "input_rescale": "1/255"}
CAMERA = SCALING | {"input_dtype": "UINT8", "input_layout": "nhwc", "reverse_channels": True}
PADS = {"pads": [1] * 4}


def image(n):
    return n.input("N", 3, 6, 6)


def focus(n):
    x = image(n)
    parts = [n.Slice(x, [row, column], [6, 6], [2, 3], [2, 2]) for row in (0, 1) for column in (0, 1)]
    return n.conv(n.Concat(*parts, axis=1), 12, 4, **PADS)


def in_a_function(n):
    n.function("Layer", ["x", "w"], lambda: n.Conv("x", "w"))
    return n.Layer(image(n), n.normal(4, 3, 3, 3), domain="local")


MODELS = {
    "no padding": (lambda n: n.conv(image(n), 3, 4), ""),
    "padding": (lambda n: n.bn(n.conv(image(n), 3, 4, **PADS), 4), "Sub"),
    "a Pad": (lambda n: n.conv(n.Pad(image(n), [0, 0, 1, 1] * 2), 3, 4), "Sub"),
    "two layers": (lambda n: [n.conv(x := image(n), 3, 4), n.conv(x, 3, 2, (1, 1))], ""),
    "another reader": (lambda n: [n.conv(x := image(n), 3, 4), n.Tanh(x)], "Gather Sub Mul"),
    "a reader of its shape": (lambda n: n.Reshape(n.conv(x := image(n), 3, 3, (1, 1)), n.Shape(x)), ""),
    "depthwise": (lambda n: n.conv(image(n), 3, 3, group=3), "Gather"),
    "dense": (lambda n: n.Gemm(n.Flatten(image(n)), n.normal(5, 108), transB=1), ""),
    "space to depth": (lambda n: n.conv(n.SpaceToDepth(image(n), blocksize=2), 12, 4), ""),
    "slices and a Concat": (focus, "Sub"),
    "in a function": (in_a_function, ""),
}


def assert_takes_camera_pixels(original, folded, tolerance=1e-5, old_layout=(0, 3, 1, 2), dtype=np.float32):
    onnx.checker.check_model(folded, full_check=True)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 6, 6, 3), np.uint8)
    normalized = ((pixels[..., ::-1] / 255 - MEAN) / STD).transpose(old_layout).astype(dtype)
    outputs = session(original).run(None, {"x1": normalized}), session(folded).run(None, {"x1": pixels})
    for expected, actual in zip(*outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", MODELS)
def test_the_new_model_takes_raw_pixels(fold, name):
    build, stays = MODELS[name]
    net = Net(ir_version=10)
    original = net.model(build(net))
    report, folded = fold(original, verify=True, **CAMERA)
    stayed = [step.operator for step in report.input_normalization.stayed]
    assert stayed == ["Cast", "Transpose", *stays.split()]
    assert [node.op_type for node in folded.graph.node[: len(stayed)]] == stayed
    assert (report.verified, report.warnings) == ("model", [])
    assert_takes_camera_pixels(original, folded)


@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (11, 6), (21, 10)])
def test_normalization_is_baked_at_old_and_new_opsets(fold, opset, ir_version):
    net = Net(opset=opset, ir_version=ir_version)
    original = net.model(net.conv(image(net), 3, 3, group=3, **PADS))
    assert_takes_camera_pixels(original, fold(original, verify=True, **CAMERA)[1])


def test_an_nhwc_input_is_recognized(fold):
    net = Net()
    original = net.model(net.conv(net.Transpose(net.input("N", "H", "W", 3), perm=[0, 3, 1, 2]), 3, 4))
    _, folded = fold(original, verify=True, **CAMERA)
    assert [node.op_type for node in folded.graph.node] == ["Cast", "Transpose", "Conv"]
    assert_takes_camera_pixels(original, folded, old_layout=(0, 1, 2, 3))
    _, folded = fold(original, verify=True, **SCALING, input_layout="NCHW")
    assert [node.op_type for node in folded.graph.node] == ["Conv"]


@pytest.mark.parametrize(("size", "stays"), [(1, []), (1e-4, ["Sub", "Mul"])])
def test_float16_weights_absorb_the_scale_unless_they_would_lose_precision(fold, size, stays):
    net = Net(dtype=np.float16)
    original = net.model(net.Conv(image(net), net.floats(net.normal(4, 3, 3, 3) * size)))
    report, folded = fold(original, verify=True, **CAMERA)
    assert [step.operator for step in report.input_normalization.stayed[2:]] == stays
    assert_takes_camera_pixels(original, folded, 5e-3, dtype=np.float16)


def test_the_input_option_selects_one_of_several_inputs(fold):
    net = Net()
    original = net.model(net.Add(net.input("N", 4), net.Gemm(net.input("N", 2), net.normal(2, 4))))
    with pytest.raises(Invalid, match="'x1', 'x2'"):
        fold(original, input_mean="1")
    _, folded = fold(original, verify=True, input="x2", input_mean="[10, -20]", input_std="2 4")
    feed = {"x1": net.normal(3, 4), "x2": net.normal(3, 2)}
    [expected] = session(original).run(None, feed)
    [actual] = session(folded).run(None, feed | {"x2": feed["x2"] * net.floats([2, 4]) + net.floats([10, -20])})
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_samples_are_what_the_new_model_takes(fold, tmp_path):
    net = Net()
    original = net.model(net.conv(image(net), 3, 4))
    np.save(tmp_path / "old.npy", net.normal(1, 3, 6, 6))
    np.save(tmp_path / "new.npy", np.full((1, 6, 6, 3), 200, np.uint8))
    assert fold(original, verify=True, sample=[tmp_path / "new.npy"], **CAMERA)[0].verified == "model"
    with pytest.raises(Invalid, match=r"uint8 \[N, 6, 6, 3\]"):
        fold(original, sample=[tmp_path / "old.npy"], **CAMERA)


def test_a_wrong_channel_order_is_caught(fold, monkeypatch):
    monkeypatch.setattr(channel_order, "_reorder", lambda draft, layer, *_: draft.targets.update({layer: None}))
    net = Net()
    with pytest.raises(Invalid, match="At fault: \"the input's channel order"):
        fold(net.model(net.conv(image(net), 3, 4)), verify=True, **CAMERA)


TRANSFORMERS = {"image_mean": MEAN, "image_std": STD}


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (TRANSFORMERS, {}, (MEAN, STD, 1 / 255)),
        ({"image_processor": TRANSFORMERS | {"rescale_factor": 0.5}}, {}, (MEAN, STD, 0.5)),
        (TRANSFORMERS | {"do_rescale": False, "rescale_factor": 0.5}, {}, (MEAN, STD, 1)),
        (TRANSFORMERS | {"do_normalize": False}, {}, ([0], [1], 1 / 255)),
        (TRANSFORMERS, {"input_std": "2", "input_rescale": "1"}, (MEAN, [2], 1)),
        ({"architecture": "resnet18", "pretrained_cfg": {"mean": MEAN, "std": STD}}, {}, (MEAN, STD, 1 / 255)),
        ({"image_mean": 0.5, "image_std": 2, "rescale_offset": True, "include_top": True}, {}, ([1.5], [4], 1 / 255)),
        ({"image_mean": 0.5, "image_std": 2, "offset": True, "rescale_factor": 0.25}, {}, ([1.5], [2], 0.25)),
        (TRANSFORMERS | {"image_processor_type": "MobileViTImageProcessor"}, {}, ([0], [1], 1 / 255)),
        (TRANSFORMERS | {"do_flip_channel_order": True}, {}, (MEAN[::-1], STD[::-1], 1 / 255)),
    ],
)
def test_a_config_gives_the_constants(fold, config, flags, expected):
    net = Net()
    document = json.dumps(config, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    baked = fold(net.model(net.stem()), preprocessor_config=document, **flags)[0].input_normalization
    assert (baked.mean, baked.std, baked.rescale) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_mean": "0.5,0.5"}, "input_mean: it has 2 channels"),
        ({"input_mean": "1,2,3", "input_std": "1,2"}, "3 means and 2 deviations"),
        ({"input_mean": "0.5,,1"}, "not a number"),
        ({"input_mean": "nan"}, "finite number$"),
        ({"input_mean": []}, "at least one"),
        ({"input_std": "1,0,1"}, "greater than 0"),
        ({"input_std": "1e-60"}, "fit in float32"),
        ({"input_rescale": "1/0"}, "not a number"),
        ({"input_dtype": "int4"}, "uint8"),
        ({"input": "x", "input_mean": "1"}, "did you mean 'x1'"),
        ({"preprocessor_config": b"{"}, "not JSON"),
        ({"preprocessor_config": b'{"model_type": "resnet"}'}, "neither"),
        ({"preprocessor_config": b'{"image_mean": [0.5]}'}, "no image_std; give input_std"),
        ({"preprocessor_config": b'{"image_mean": "a", "image_std": 1}'}, "image_mean must be"),
        ({"preprocessor_config": b'{"image_mean": 123, "image_std": 58}'}, "give input_rescale"),
    ],
)
def test_bad_options_get_one_line(fold, tmp_path, options, message):
    net = Net()
    with pytest.raises(Invalid, match=message) as caught:
        fold(net.model(net.stem()), **options)
    assert ("\n" in caught.value.detail, (tmp_path / "out.onnx").exists()) == (False, False)


def test_normalizing_twice_is_refused_or_warned_of(fold):
    net = Net()
    original = net.model(net.stem(**PADS))
    assert "already" in fold(fold(original, **SCALING)[1], **SCALING)[0].warnings[0]
    with pytest.raises(Invalid, match="takes uint8"):
        fold(fold(original, **CAMERA)[1], **CAMERA)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"input_mean": MEAN, "input_dtype": "uint8"}, "1/255 missing"),
        ({"input_std": STD, "input_dtype": "uint8"}, "1/255 missing"),
        ({"input_mean": "0.5", "input_rescale": "255", "input_dtype": "uint8"}, "1/255 missing"),
        ({"input_mean": "124,116,104", "input_std": "58", "input_rescale": "1/255"}, "input_rescale be 1?"),
        ({"input_mean": "124", "preprocessor_config": json.dumps(TRANSFORMERS).encode()}, "input_rescale be 1?"),
        ({"input_mean": "124,116,104", "input_std": "58", "input_dtype": "uint8"}, None),
        ({"input_mean": MEAN, "input_std": STD}, None),
    ],
)
def test_numbers_for_another_range_of_pixels_are_warned_of(fold, options, warning):
    net = Net()
    warnings = fold(net.model(net.stem()), **options)[0].warnings
    assert [warning in each for each in warnings] == ([True] if warning else [])


def test_a_mean_of_the_wrong_length_is_not_put_on_a_dynamic_axis(fold):
    net = Net()
    model = net.model(net.MatMul(net.input("N", "T", 8), net.normal(8, 4)))
    with pytest.raises(Invalid, match=r"it has 3 channels.*has 8"):
        fold(model, input_mean="1,2,3")


def test_a_transpose_behind_a_cast_shows_the_layout(fold):
    net = Net()
    model = net.model(net.conv(net.Transpose(net.Cast(net.input("N", 4, 4, 3), to=1), perm=[0, 3, 1, 2]), 3, 4))
    assert fold(model, reverse_channels=True)[0].input_normalization.layout == "NHWC"
