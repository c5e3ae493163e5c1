"""Compares the float64 references with PyTorch in float64, on the values of the shared case list."""

import re

import numpy as np
import pytest

from normserve.operators import OPERATORS
from tests.cases import CASES
from tests.cases.case import BATCH, F32, FUSE, GROUP, IMAGE, INSTANCE, L2, LAYER, LRN, NCHW, NHWC, RMS

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
F = torch.nn.functional

FUNCTIONS = {
    "relu": F.relu,
    "bounded_relu": lambda x, upper: x.clamp(0, upper),
    "lu_bounded_relu": lambda x, lower, upper: x.clamp(lower, upper),
    "leaky_relu": lambda x, slope: F.leaky_relu(x, slope),
    "elu": lambda x, scale=1: F.elu(x, scale),
    "soft_relu": lambda x: F.softplus(x, threshold=50),
    "logistic": torch.sigmoid,
    "tanh": lambda x, scale=1, slope=1: scale * torch.tanh(slope * x),
    "linear": lambda x, slope, offset: slope * x + offset,
    "hard_swish": F.hardswish,
    "swish": lambda x, slope=1: F.silu(slope * x) / slope,
    "gelu": F.gelu,
    "abs": torch.abs,
    "square": torch.square,
    "sqrt": torch.sqrt,
    "identity": lambda x: x,
}


def along_channels(x, size, even_window, **numbers):
    """PyTorch's even window is `low`, and mirrored it is `high`."""
    flips = [1] if even_window == "high" else []
    return F.local_response_norm(x.flip(flips).reshape(*x.shape[:2], -1), size, **numbers).reshape(x.shape).flip(flips)


def lrn(x, size, alpha, beta, kappa=1, type="cross_map", is_scaled=True, even_window=None):
    if type == "in_map_2d":
        padding = ((size - 1) // 2, size // 2)[:: -1 if even_window == "low" else 1]
        mean = F.avg_pool2d(F.pad(x * x, padding * 2), size, stride=1, divisor_override=None if is_scaled else 1)
        return x / (kappa + alpha * mean) ** beta
    axis, alpha = -1 if type == "in_map_1d" else 1, alpha if is_scaled else alpha * size
    return along_channels(x.transpose(1, axis), size, even_window, alpha=alpha, beta=beta, k=kappa).transpose(1, axis)


def image(x, mean, std, rescale, reverse_channels=False):
    """torchvision's ToTensor and Normalize, which is a batch norm with the variance std²."""
    x = x.flip(1) if reverse_channels else x
    return torch.batch_norm(x * rescale, None, None, mean, std * std, False, 0, 0, False)


# torch.NAME where the functional form refuses a statistic of one element or an epsilon of 0.
TWINS = {
    "activation": lambda x: x,
    BATCH: lambda x, mean, var, epsilon, gamma=None, beta=None: torch.batch_norm(
        x, gamma, beta, mean, var, False, 0, epsilon, False
    ),
    LRN: lrn,
    IMAGE: image,
    INSTANCE: lambda x, epsilon, gamma=None, beta=None: torch.instance_norm(
        x, gamma, beta, None, None, True, 0, epsilon, False
    ),
    GROUP: lambda x, groups, epsilon, gamma=None, beta=None: torch.group_norm(
        x, groups, torch.ones(x.shape[1], dtype=x.dtype) if gamma is None else gamma, beta, epsilon
    ),
    LAYER: lambda x, epsilon, axis=-1, gamma=None, beta=None: F.layer_norm(x, x.shape[axis:], gamma, beta, epsilon),
    RMS: lambda x, epsilon, axis=-1, gamma=None: F.rms_norm(x, x.shape[axis:], gamma, epsilon),
    L2: lambda x, epsilon=1e-12, axis=-1: F.normalize(x, dim=axis, eps=epsilon),
}


def pytorch(case, values):
    """The real values of the outputs. PyTorch itself adds the residual, in the data's own dtype."""
    tensors = {slot: torch.tensor(array.astype(np.float64)) for slot, array in values.items()}
    outputs, kind = {}, getattr(torch, case.dtype)
    if "residual" in tensors:
        tensors["input"] = outputs["sum"] = (tensors["input"].to(kind) + tensors.pop("residual").to(kind)).double()
    arguments = {name: value for name, value in case.attributes.items() if not name.startswith("output_")} | tensors
    x, activation = arguments.pop("input"), arguments.pop("activation", None) or "identity"
    parameters = {"function": activation} if isinstance(activation, str) else dict(activation)
    has_channels = case.operator in (BATCH, LRN, INSTANCE, GROUP, IMAGE)
    x = x.movedim(-1, 1).contiguous() if has_channels and case.layout is NHWC else x
    y = TWINS[case.operator](x, **arguments)
    y = y.movedim(1, -1) if has_channels and case.attributes.get("output_layout", case.layout) == NHWC else y
    return outputs | {"output": FUNCTIONS[parameters.pop("function")](y, **parameters)}


def _is_compared(case):
    # PyTorch multiplies before it subtracts, so infinities and constant rows come out otherwise.
    if (
        re.search("nan_parameters|zeros_without_epsilon|extreme-constant|group-extreme-largest", case.id)
        or not 0 < case.size < 20_000
    ):
        return False
    return case.dtype is F32 or case.dtype.is_integer or "residual" in case.tensors


@pytest.mark.parametrize("operator", [name for name in OPERATORS if name != FUSE])
def test_definition(operator):
    cases = [case for case in CASES if case.operator == operator and _is_compared(case)]
    assert len(cases) > 20
    for case in cases:
        values = {slot: np.where(np.isinf(array), np.nan, array) for slot, array in case.real(case.values()).items()}
        if "residual" in values:
            values |= {slot: case.dtype.round(values[slot]) for slot in ("input", "residual")}
        ours, theirs = case.model.reference(values, case.layout), pytorch(case, values)
        assert ours.keys() == theirs.keys()
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name].numpy(), rtol=1e-8, atol=1e-8, err_msg=case.id)


def convolution(groups=1):
    return lambda x, weights, bias: F.conv2d(x, weights, bias, groups=groups)


def transposed(groups=1):
    return lambda x, weights, bias: F.conv_transpose2d(x, weights, bias, groups=groups)


# The format and groups, the weights' shape, how PyTorch wants them, and the layer. All take 6 channels.
LAYERS = {
    "convolution": ("OIHW", 1, (6, 6, 6, 6), lambda w: w, convolution()),
    "grouped": ("OIHW", 1, (4, 3, 3, 3), lambda w: w, convolution(2)),
    "linear": ("OIHW", 1, (6, 6), lambda w: w, lambda x, w, b: F.linear(x[:, :, 0, 0], w, b)),
    "channels last": ("OHWI", 1, (6, 6, 6, 6), lambda w: w.permute(0, 3, 1, 2), convolution()),
    "keras": ("HWIO", 1, (6, 6, 6, 6), lambda w: w.permute(3, 2, 0, 1), convolution()),
    "keras dense": ("HWIO", 1, (6, 6), lambda w: w, lambda x, w, b: F.linear(x[:, :, 0, 0], w.T, b)),
    "tflite depthwise": ("HWIO", 1, (1, 3, 3, 12), lambda w: w.permute(3, 0, 1, 2), convolution(6)),
    "keras depthwise": ("HWIM", 1, (3, 3, 6, 6), lambda w: w.permute(2, 3, 0, 1).reshape(36, 1, 3, 3), convolution(6)),
    "transposed": ("IOHW", 1, (6, 6, 6, 6), lambda w: w, transposed()),
    "transposed grouped": ("IOHW", 3, (6, 2, 3, 3), lambda w: w, transposed(3)),
    "transposed depthwise": ("IOHW", 6, (6, 1, 3, 3), lambda w: w, transposed(6)),
    "keras transposed": ("HWOI", 1, (6, 6, 6, 6), lambda w: w.permute(3, 2, 0, 1), transposed()),
}


@pytest.mark.parametrize("optional", [(), ("bias",), ("gamma", "beta"), ("bias", "gamma", "beta")], ids="-".join)
@pytest.mark.parametrize(("weights_format", "groups", "shape", "as_pytorch", "layer"), LAYERS.values(), ids=LAYERS)
def test_a_fused_layer_equals_the_layer_followed_by_its_batch_norm(
    weights_format, groups, shape, as_pytorch, layer, optional
):
    rng = np.random.default_rng(0)
    x, weights = torch.tensor(rng.normal(size=(2, 6, 7, 8))), torch.tensor(rng.normal(size=shape))
    channels = layer(x, as_pytorch(weights), None).shape[1]
    given = {slot: torch.tensor(rng.uniform(0.1, 2, channels)) for slot in ("mean", "var", *optional)}
    before = layer(x, as_pytorch(weights), given.get("bias"))
    expected = F.batch_norm(before, given["mean"], given["var"], given.get("gamma"), given.get("beta"), eps=1e-3)

    operator = OPERATORS[FUSE](epsilon=1e-3, weights_format=weights_format, groups=groups)
    fused = operator.reference({slot: value.numpy() for slot, value in {"weights": weights, **given}.items()}, NCHW)
    actual = layer(x, as_pytorch(torch.tensor(fused["fused_weights"])), torch.tensor(fused["fused_bias"]))
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)
