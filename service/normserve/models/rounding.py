"""Scales weights in float64 and rounds them once, and refuses a fold whose results do not fit their dtype."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from normserve.models.refusals import CannotRewrite
from normserve.operators.fuse_batch_normalization import WeightsFormat, scale_weights, weights_view
from normserve.tensors import DType

Factors = Mapping[tuple[WeightsFormat, int], np.ndarray]
"""One factor for each channel, keyed by how the channels lie in the weights: their format and number of groups."""

_BLOCK = 2**15


def scaled(weights: np.ndarray, factors: Factors, dtype: DType) -> np.ndarray:
    """Multiplies the weights by their factors. It takes a few rows at a time, so that float64 values stay in cache."""
    views = {key: weights_view(weights.shape, *key) for key in factors}
    by_row = {key for key, view in views.items() if view[1:3] == (1, len(weights))}
    separable = all(groups == 1 and (outer > 1 or key in by_row) for key, (groups, outer, _, _) in views.items())
    step = max(1, _BLOCK // weights[0].size) if separable else len(weights)
    result = np.empty(weights.shape, dtype.numpy)
    for start in range(0, len(weights), step):
        rows = slice(start, start + step)
        block = weights[rows]
        for key, factor in factors.items():
            block = scale_weights(block, factor[rows] if separable and key in by_row else factor, *key)
        result[rows] = dtype.round(block)
    return result


def check_statistics(scale: np.ndarray, shift: np.ndarray) -> None:
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        raise CannotRewrite("its var + epsilon is not positive, or one of its parameters is not finite")


def largest(values: np.ndarray) -> float:
    """The largest magnitude, or NaN if there is one."""
    if values.itemsize == 2:
        # NumPy is slow on 16-bit floats. Without the sign bit, their bit patterns have the same order as their values.
        return float((values.view(np.uint16) & 0x7FFF).max(initial=0).view(values.dtype))
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))


def unit_roundoff(dtype: DType) -> float:
    """The largest relative error of rounding a normal number."""
    return float(ml_dtypes.finfo(dtype.numpy).eps) / 2


def fits(value: float, dtype: DType) -> bool:
    return bool(np.isfinite(dtype.round(np.array(value))))


def check_fits(values: np.ndarray, dtype: DType, what: str) -> None:
    peak = largest(values)
    if np.isnan(peak):
        raise CannotRewrite(f"{what} would hold a NaN")
    if not fits(peak, dtype):
        limit = float(ml_dtypes.finfo(dtype.numpy).max)
        raise CannotRewrite(f"{what} would reach {peak:.3g} and overflow {dtype}, whose largest value is {limit:.5g}")
