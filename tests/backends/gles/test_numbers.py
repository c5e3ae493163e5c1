"""Where GLSL leaves a result open: rounding, NaN, infinity, powers, and the order of sums."""

import numpy as np
import pytest

from normserve.kernels import Affine
from normserve.operators import OPERATORS
from normserve.tensors import DType, Layout
from tests.backends.gles.running import assert_right, run

SPECIAL = [0, -0.0, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
@pytest.mark.parametrize("scale", [1, 1.5, 0.5, 1.001])
def test_every_half_rounds_to_nearest_even(device, dtype, scale):
    data = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = data.astype(np.float32)
        exact = wide * np.float32(scale)
        expected = exact.astype(dtype.numpy).astype(np.float32)
        normal = ~(np.abs(wide) < 2.0**-125)  # a GPU may flush what is subnormal in float32
        result = run(device, Affine(dtype, 1, 1, 1, data.size), data, np.float32([0, scale, 0])).astype(np.float32)
    np.testing.assert_array_equal(result[normal], expected[normal])


@pytest.mark.slow
@pytest.mark.parametrize(
    "activation",
    [
        *["identity", "relu", "soft_relu", "logistic", "hard_swish", "swish", "gelu", "abs", "square", "sqrt", "tanh"],
        {"function": "lu_bounded_relu", "lower": -1, "upper": 6},
        {"function": "leaky_relu", "slope": 0},
        {"function": "elu", "scale": 1e4},
        {"function": "tanh", "scale": 1e4, "slope": -3},
        {"function": "tanh", "slope": 0},
        {"function": "swish", "slope": 0},
        {"function": "swish", "slope": -1e-6},
    ],
    ids=str,
)
def test_functions_hold_over_all_of_float32(device, activation):
    powers = np.logspace(-37, 38, 20_000)
    data = np.concatenate([SPECIAL, powers, -powers, np.linspace(-110, 110, 40_000)]).astype(np.float32)
    assert_right(device, OPERATORS["activation"](activation=activation), {"input": data})


@pytest.mark.parametrize("beta", [0, 0.5, 0.75, 1, 2, 3, -1, -2, -0.3, 1.7])
@pytest.mark.parametrize(("kappa", "alpha"), [(1, 1), (0, 1), (-1, -1), (0, -1), (1, 0), (-2, 0), (0, 0), (1e-9, 1e-9)])
def test_powers_follow_ieee(device, kappa, alpha, beta):
    powers = np.logspace(-4, 4, 1000)
    data = np.concatenate([SPECIAL, powers, -powers]).astype(np.float32)
    operator = OPERATORS["local_response_normalization"](size=1, kappa=kappa, alpha=alpha, beta=beta)
    assert_right(device, operator, {"input": data[None]})


@pytest.mark.parametrize(("kappa", "beta"), [(1e-30, 1.1), (1e30, -1.2), (0.9, 25), (1.1, -25)])
def test_powers_keep_their_digits_far_from_1(device, kappa, beta):
    data = np.random.default_rng(0).uniform(1, 2, (1, 5000)).astype(np.float32)
    operator = OPERATORS["local_response_normalization"](size=1, kappa=kappa, alpha=kappa / 20, beta=beta)
    assert_right(device, operator, {"input": data})


def awkward_rows(length):
    rng = np.random.default_rng(length)
    rows = rng.normal(size=(9, length))
    rows[0] += 1e4
    rows[1] = 0.1
    rows[2] = 0
    rows[3, 0] = 1e6
    rows[4] += 1e6
    rows[4, 0] = 0
    rows[5, -1] = np.nan
    rows[6, 0] = np.inf
    rows[7, length // 2] = -np.inf
    rows[8] = np.linspace(-1e3, 1e5, length)
    return rows.astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [0, 1e-5])
@pytest.mark.parametrize("length", [1, 4, 63, 768, 4096, 16384, 200_000])
@pytest.mark.parametrize("name", ["layer_normalization", "rms_normalization", "l2_normalization"])
def test_awkward_rows(device, name, length, epsilon):
    assert_right(device, OPERATORS[name](epsilon=epsilon), {"input": awkward_rows(length)})


def test_awkward_columns(device):
    data = np.ascontiguousarray(awkward_rows(200_000).T[None])
    assert_right(device, OPERATORS["instance_normalization"](epsilon=0), {"input": data}, Layout.NHWC)
