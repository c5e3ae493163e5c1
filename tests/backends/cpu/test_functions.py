"""The fitted polynomials against the C library, densely where they curve and over the whole range of exponents."""

import numpy as np
import pytest

from normserve.kernels import Affine, Epilogue, EpilogueFunction, Window
from normserve.operators.accuracy import grade
from normserve.operators.activation_functions import Activation
from tests.backends.devices import run
from tests.cases.case import F32, F64

BACKENDS = ("cpu",)
pytestmark = pytest.mark.parametrize("dtype", [F32, F64])

TOLERANCES = {F32: 2e-6, F64: 1e-12}
ACTIVATIONS = [
    *("soft_relu", "logistic", "gelu", "tanh", "elu", "swish"),
    {"function": "tanh", "scale": 1e6, "slope": 0.3},
    {"function": "elu", "scale": -1e6},
    {"function": "swish", "slope": -1e-3},
]


def sweep(dtype):
    info = np.finfo(dtype.numpy)
    sizes = np.exp2(np.linspace(info.minexp - 10, info.maxexp - 1.01, 10_000))
    sizes = np.concatenate([sizes, np.linspace(0, 12, 30_000), np.linspace(12, 800, 10_000), [np.inf, np.nan]])
    return np.concatenate([sizes, -sizes]).astype(dtype.numpy)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activation(device, dtype, activation):
    model, data = Activation.model_validate(Activation.expand(activation)), sweep(dtype)
    launch = device.compile(Affine(dtype, 1, 1, 1, data.size, model.epilogue(dtype)))
    result = run(device, launch, data, np.array([0, 1, 0], dtype.numpy))
    with np.errstate(all="ignore"):
        assert grade(result, model.reference(data.astype(np.float64))).max_error < TOLERANCES[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_alone_gives_the_same_bits_as_after_a_norm(device, dtype, activation):
    """A shift of −0 selects the loop that skips the scale and the shift. One of +0 does not."""
    model, data = Activation.model_validate(Activation.expand(activation)), sweep(dtype)
    data = data[data != 0]
    launch = device.compile(Affine(dtype, 1, 1, 1, data.size, model.epilogue(dtype)))
    alone, general = (run(device, launch, data, np.array([0, 1, shift], dtype.numpy)) for shift in (-0.0, 0.0))
    np.testing.assert_array_equal(alone, general)


@pytest.mark.slow
def test_tanh_saturates_at_exactly_one(device, dtype):
    data = sweep(dtype)
    data = data[~np.isnan(data)]
    launch = device.compile(Affine(dtype, 1, 1, 1, data.size, Epilogue(EpilogueFunction.TANH, 1, 1)))
    result, large = run(device, launch, data, np.array([0, 1, 0], dtype.numpy)), abs(data) > 20
    assert abs(result).max() == 1
    np.testing.assert_array_equal(result[large], np.sign(data[large]))


@pytest.mark.parametrize("beta", [0.75, 0.5, 1, 0.6, 2, 7.3, 0.01, 0, -0.75, -3])
@pytest.mark.parametrize("coeff", [1, -1, 0])
def test_power_has_a_small_relative_error_and_the_special_cases_of_pow(device, dtype, coeff, beta):
    data = np.append(np.exp2(np.linspace(-60, 60, 20_000)), [0, np.inf, np.nan]).astype(dtype.numpy)
    result = run(device, device.compile(Window(dtype, 1, 1, 1, data.size, 0, 0, 0, coeff, beta)), data, None)
    with np.errstate(all="ignore"):
        x = data.astype(np.float64)
        expected = dtype.round(x / (0 + coeff * x * x) ** beta)
    np.testing.assert_allclose(result, expected, rtol=2 * TOLERANCES[dtype], atol=np.finfo(dtype.numpy).tiny)
