"""The input's channel axis: found from the first layers, refused where it is ambiguous, and tested by a run."""

import json

import numpy as np
import pytest

from normserve.errors import Invalid
from normserve.models.fold.onnx import model_input
from tests.models.onnx.models import Net, session

pytestmark = pytest.mark.usefixtures("in_process")
MEAN, STD = np.array([0.1, 0.5, 0.9]), np.array([0.2, 0.4, 0.7])
PER_CHANNEL = {"input_mean": MEAN.tolist(), "input_std": STD.tolist()}


def conv3d(n, clips):
    return n.conv(clips, 3, 4, (2, 2, 2))


def crops(n, *shape):
    return conv3d(n, n.Reshape(n.input(*shape), [-1, 3, 4, 6, 6]))


def frames_in_the_batch(n):
    """As PyTorch exports x.reshape(-1, c, h, w) when every dimension is dynamic."""
    x = n.input("N", "T", "C", "H", "W")
    return n.conv(n.Reshape(x, n.Concat([-1], n.Slice(n.Shape(x), [2], [5]), axis=0)), 3, 4)


def patches(n):
    tiles = n.Reshape(n.input("N", 3, 3, 6, 6), [-1, 3, 3, 2, 3, 2])
    return n.MatMul(n.Reshape(n.Transpose(tiles, perm=[0, 2, 4, 1, 3, 5]), [-1, 9, 12]), n.normal(12, 5))


def in_a_function(n):
    n.function("Stem", ["x", "w"], lambda: n.Conv(n.Transpose("x", perm=[0, 2, 1, 3, 4]), "w"))
    return n.Stem(n.input(1, 3, 3, 6, 6), n.normal(4, 3, 2, 2, 2), domain="local")


def quantized(n):
    integers, _, zero = n.DynamicQuantizeLinear(n.Transpose(n.input(1, 3, 3, 3), perm=[0, 3, 1, 2]), outputs=3)
    return n.Cast(n.ConvInteger(integers, n.random.integers(0, 9, (4, 3, 1, 1), np.uint8), zero), to=1)


def two_layers_that_disagree(n):
    x = n.input(2, 3, 6, 3)
    return [n.conv(x, 3, 4), n.conv(n.Transpose(x, perm=[0, 3, 1, 2]), 3, 4)]


# Each entry has the model, the shape of an input to run it on, and its channel axis.
CLEAR = {
    "three crops": (lambda n: crops(n, 1, 3, 3, 4, 6, 6), (1, 3, 3, 4, 6, 6), 2),
    "one crop": (lambda n: crops(n, 1, 1, 3, 4, 6, 6), (1, 1, 3, 4, 6, 6), 2),
    "any number of crops": (lambda n: crops(n, "N", "crops", 3, 4, 6, 6), (2, 5, 3, 4, 6, 6), 2),
    "frames in the batch": (frames_in_the_batch, (2, 4, 3, 6, 6), 2),
    "frames before channels": (
        lambda n: conv3d(n, n.Transpose(n.input("N", "T", "C", "H", "W"), perm=[0, 2, 1, 3, 4])),
        (1, 4, 3, 6, 6),
        2,
    ),
    "one crop picked out": (lambda n: n.conv(n.Gather(n.input(1, 3, 3, 6, 6), 1, axis=1), 3, 4), (1, 3, 3, 6, 6), 2),
    "the mean of the frames": (
        lambda n: n.conv(n.ReduceMean(n.input(1, 3, 3, 6, 6), axes=[1], keepdims=0), 3, 4),
        (1, 3, 3, 6, 6),
        2,
    ),
    "NHWC behind a Pad and a Clip": (
        lambda n: n.conv(
            n.Transpose(n.Clip(n.Pad(n.input("N", 3, 3, 3), [0, 1, 1, 0] * 2), n.floats(-9)), perm=[0, 3, 1, 2]), 3, 4
        ),
        (2, 3, 3, 3),
        3,
    ),
    "no batch axis": (lambda n: n.conv(n.Unsqueeze(n.input(3, 3, 3), [0]), 3, 4), (3, 3, 3), 0),
    "NHCW": (lambda n: n.conv(n.Transpose(n.input(1, 3, 3, 3), perm=[0, 2, 1, 3]), 3, 4), (1, 3, 3, 3), 2),
    "patches": (patches, (2, 3, 3, 6, 6), 2),
    "points": (lambda n: n.MatMul(n.input("N", 3, 3), n.normal(3, 5)), (2, 3, 3), 2),
    "weights on the left": (lambda n: n.MatMul(n.normal(5, 3), n.input("N", 3, 3)), (2, 3, 3), 1),
    "a recurrent layer": (
        lambda n: n.RNN(n.input("T", 3, 3), n.normal(1, 2, 3), n.normal(1, 2, 2), hidden_size=2),
        (4, 3, 3),
        2,
    ),
    "frames stacked as channels": (
        lambda n: n.conv(n.Reshape(n.input("N", 2, 3, 6, 6), [-1, 6, 6, 6]), 6, 4),
        (2, 2, 3, 6, 6),
        2,
    ),
    "a function": (in_a_function, (1, 3, 3, 6, 6), 2),
    "colours mixed before the layer": (
        lambda n: n.conv(n.Einsum(n.input("N", 3, 6, 6), n.normal(3, 3), equation="nchw,dc->ndhw"), 3, 4),
        (2, 3, 6, 6),
        1,
    ),
    "no layer, and one axis of size 3": (lambda n: n.Tanh(n.input("N", "H", "W", 3)), (2, 4, 5, 3), 3),
}
AMBIGUOUS = {
    "two layers that disagree": (two_layers_that_disagree, (2, 3, 6, 3)),
    "a dense layer": (lambda n: n.Gemm(n.Flatten(n.input("N", 3, 6, 3)), n.normal(54, 4)), (2, 3, 6, 3)),
    "no layer": (lambda n: n.Tanh(n.input("N", 3, 6, 3)), (2, 3, 6, 3)),
    "no layer and no sizes": (lambda n: n.Tanh(n.input("N", "A", "B", "C")), (2, 3, 6, 3)),
    "a layer that reads another size": (
        lambda n: n.MatMul(n.input("N", 3, 8, 3, "W"), n.normal(6, 2)),
        (2, 3, 8, 3, 6),
    ),
}


def build(make):
    net = Net(ir_version=10)
    return net.model(make(net))


def assert_normalizes_along(axis, original, folded, shape, reverse=False):
    raw = np.random.default_rng(0).random(shape, np.float32)
    channels_last = np.moveaxis(np.flip(raw, axis) if reverse else raw, axis, -1)
    normalized = np.moveaxis((channels_last - MEAN) / STD, -1, axis).astype(np.float32, order="C")
    outputs = session(original).run(None, {"x1": normalized}), session(folded).run(None, {"x1": raw})
    for expected, actual in zip(*outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", CLEAR)
def test_the_first_layers_show_the_axis(fold, name, reverse):
    make, shape, axis = CLEAR[name]
    report, folded = fold(original := build(make), verify=True, reverse_channels=reverse, **PER_CHANNEL)
    assert_normalizes_along(axis, original, folded, shape, reverse)
    assert (report.input_normalization.channel_axis, report.verified, report.warnings) == (axis, "model", [])


def test_a_quantized_layer_shows_the_axis(fold):
    assert fold(build(quantized), **PER_CHANNEL)[0].input_normalization.channel_axis == 3


def test_a_grey_image_that_is_reshaped_to_nchw_was_nhwc(fold):
    model = build(lambda n: n.conv(n.Reshape(n.input("N", 6, 6, 1), [-1, 1, 6, 6]), 1, 4))
    _, folded = fold(model, verify=True, input_layout="NCHW")
    assert session(folded).get_inputs()[0].shape == ["N", 1, 6, 6]


@pytest.mark.parametrize("options", [PER_CHANNEL, {"reverse_channels": True}])
@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_axis_is_refused(fold, tmp_path, name, options):
    with pytest.raises(Invalid, match=r"cannot tell which axis.*input_channel_axis") as caught:
        fold(build(AMBIGUOUS[name][0]), **options)
    assert [problem.field for problem in caught.value.problems] == ["input_channel_axis"]
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("axis", [1, 3, -1])
@pytest.mark.parametrize("name", list(AMBIGUOUS)[:4])
def test_the_option_settles_an_ambiguous_axis(fold, name, axis):
    make, shape = AMBIGUOUS[name]
    report, folded = fold(original := build(make), verify=True, input_channel_axis=axis, **PER_CHANNEL)
    assert_normalizes_along(axis, original, folded, shape)
    assert (report.verified, report.warnings) == ("model", [])


def test_axis_0_can_be_given(fold):
    original = build(lambda n: n.Tanh(n.input(3, 3, 3)))
    assert_normalizes_along(0, original, fold(original, input_channel_axis=0, **PER_CHANNEL)[1], (3, 3, 3))


@pytest.mark.parametrize("mean", ["0.5", "0.5,0.5,0.5"])
def test_no_axis_is_needed_where_all_channels_are_treated_alike(fold, mean):
    report, folded = fold(build(AMBIGUOUS["no layer and no sizes"][0]), verify=True, input_mean=mean)
    raw = np.ones((2, 4, 5, 6), np.float32)
    np.testing.assert_allclose(session(folded).run(None, {"x1": raw})[0], np.tanh(raw - 0.5), 1e-6)
    assert (report.input_normalization.channel_axis, report.input_normalization.layout) == (None, None)


def test_a_given_axis_that_the_layers_contradict_is_used_with_a_warning(fold):
    make, shape, _ = CLEAR["three crops"]
    report, folded = fold(original := build(make), verify=True, input_channel_axis=1, **PER_CHANNEL)
    assert_normalizes_along(1, original, folded, shape)
    assert "conv1 reads axis 2 as its 3 input channels" in report.warnings[0]


@pytest.mark.parametrize(("axis", "message"), [(6, "no axis 6"), (-7, "no axis -7"), (3, "has 4 on axis 3")])
def test_a_given_axis_must_fit_the_input(fold, axis, message):
    with pytest.raises(Invalid, match=message):
        fold(build(CLEAR["three crops"][0]), input_channel_axis=axis, **PER_CHANNEL)


@pytest.mark.parametrize("options", [PER_CHANNEL, {"reverse_channels": True}])
@pytest.mark.parametrize("name", ["three crops", "patches", "NHCW", "points", "a function"])
def test_verification_catches_a_wrongly_inferred_axis(fold, monkeypatch, tmp_path, name, options):
    monkeypatch.setattr(model_input, "find_channel_axis", lambda *_: 1)
    with pytest.raises(Invalid, match=r"not written: axis 1 .* read axis 2 as their channels"):
        fold(build(CLEAR[name][0]), verify=True, report=tmp_path / "report.json", **options)
    assert json.loads((tmp_path / "report.json").read_text())["verified"] == "none"
    assert not (tmp_path / "out.onnx").exists()
