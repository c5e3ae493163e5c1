import ml_dtypes
import numpy as np
import pytest

from normserve.models.rounding import largest, scaled
from normserve.operators.fuse_batch_normalization import WeightsFormat
from normserve.tensors import DType


@pytest.mark.parametrize(
    ("form", "groups", "shape", "spread"),
    [
        ("OIHW", 1, (60, 60, 20), lambda s: s[:60, None, None]),
        ("HWIO", 1, (300, 300), lambda s: s[:300]),
        ("HWIO", 1, (1, 40_000), lambda s: s[:40_000]),
        ("HWOI", 1, (300, 300), lambda s: s[:300, None]),
        ("HWIM", 1, (200, 200), lambda s: s[:40_000].reshape(200, 200)),
        ("IOHW", 1, (60, 60, 20), lambda s: s[:60, None]),
        ("IOHW", 2, (60, 30, 40), lambda s: np.repeat(s[:60].reshape(2, 30, 1), 30, axis=0)),
    ],
)
def test_weights_larger_than_a_block_are_scaled_along_their_channels(form, groups, shape, spread):
    random = np.random.default_rng(0)
    weights, factor = random.standard_normal(shape, np.float32), spread(random.standard_normal(40_000))
    vector = factor[:: len(factor) // groups] if groups > 1 else factor
    actual = scaled(weights, {(WeightsFormat(form), groups): vector.ravel()}, DType.FLOAT32)
    np.testing.assert_array_equal(actual, (weights * factor).astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_largest_magnitude(dtype):
    assert largest(np.array([1.5, -96, 0, 3], dtype)) == 96
    assert np.isnan(largest(np.array([1, np.nan, -np.inf], dtype)))
