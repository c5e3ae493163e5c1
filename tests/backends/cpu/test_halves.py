"""Every half value is loaded exactly, and results round as NumPy and ml_dtypes round them."""

import ml_dtypes
import numpy as np
import pytest

from normserve.kernels import Affine, Epilogue, EpilogueFunction
from tests.backends.devices import run
from tests.cases.case import BF16, F16

BACKENDS = ("cpu",)
pytestmark = pytest.mark.parametrize("dtype", [F16, BF16], ids=str)


def every(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype.numpy)


def assert_identical(result, expected):
    with np.errstate(invalid="ignore"):
        nan = np.isnan(expected)
        assert np.array_equal(np.isnan(result), nan)
    assert np.array_equal(result.view(np.uint16)[~nan], expected.view(np.uint16)[~nan])


@pytest.mark.parametrize("length", [2**16, 2**16 - 3])
def test_every_value_comes_back(device, dtype, length):
    data = every(dtype)[:length]
    launch = device.compile(Affine(dtype, 1, 1, 1, length))
    assert_identical(run(device, launch, data, np.float32([0, 1, -0.0])), data)


def test_rounding_at_every_tie_and_on_either_side(device, dtype):
    with np.errstate(all="ignore"):
        values = every(dtype)[: 2**15].astype(np.float64)
        values = values[np.isfinite(values)]
        gaps = np.diff(values)
        ties = (values + np.append(gaps, gaps[-1]) / 2).astype(np.float32).view(np.uint32)
        full_nans = np.uint32([0x7FFFFFFF, 0x7F800001])  # Rounding would carry out of one, and cut the other short.
        bits = np.concatenate([ties - 1, ties, ties + 1, full_nans])
        wanted = np.concatenate([bits, bits | 0x80000000]).view(np.float32)
        expected = wanted.astype(dtype.numpy)

    # 1 · wanted is the only way to a result that the data's own type cannot hold.
    table = np.stack([np.zeros_like(wanted), wanted, -np.zeros_like(wanted)])
    launch = device.compile(Affine(dtype, 1, 1, wanted.size, 1))
    assert_identical(run(device, launch, np.ones(wanted.size, dtype.numpy), table), expected)


@pytest.mark.parametrize("shape", [(1, 1, 1, 256), (1, 8, 32, 1)], ids=["runs", "columns"])
def test_a_subnormal_result_is_kept_whatever_makes_it(device, dtype, shape):
    tiny = float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)
    data = np.ones(shape, dtype.numpy)
    for coefficients, epilogue in (
        ([0, 3 * tiny, 0], Epilogue()),
        ([0, 259 * tiny, -256 * tiny], Epilogue()),
        ([0, 1, 1], Epilogue(EpilogueFunction.CLAMP, 0, 3 * tiny)),
    ):
        table = np.float32(coefficients).repeat(shape[2])
        result = run(device, device.compile(Affine(dtype, *shape, epilogue)), data, table)
        assert_identical(result, np.full(shape, 3 * tiny).astype(dtype.numpy))


@pytest.mark.parametrize("shape", [(1, 1, 7, 41), (1, 9, 70, 1)], ids=["runs", "columns"])
def test_a_subnormal_result_is_kept_in_any_one_channel(device, dtype, shape):
    tiny, launch = float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal), device.compile(Affine(dtype, *shape))
    for channel in range(shape[2]):
        table = np.float32([[0], [1], [1]]).repeat(shape[2], 1)
        table[:, channel] = 0, 3 * tiny, 0
        expected = np.broadcast_to(table.sum(0)[:, None], shape).astype(dtype.numpy)
        assert_identical(run(device, launch, np.ones(shape, dtype.numpy), table), expected)
