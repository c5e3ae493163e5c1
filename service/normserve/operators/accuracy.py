"""The tolerance that our own kernels are held to, and the comparison of a result with its float64 reference."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from normserve.tensors import UNSCALED, DType, Quantization

TOLERANCE = 1e-5
STEP_TOLERANCE = 0.51
"""The tolerance of an integer result, in quantization steps: half a step of rounding, plus a margin for float32."""


@dataclass(frozen=True)
class ToleranceResult:
    errors: np.ndarray
    """|result − reference| / max(1, |reference|) for each element; infinite where only one of them is finite."""
    wrong: np.ndarray
    """A mask of the elements whose error is above the tolerance."""

    @property
    def max_error(self) -> float:
        return float(self.errors.max(initial=0))

    @property
    def passed(self) -> bool:
        return not self.wrong.any()


def grade(
    result: np.ndarray,
    reference: np.ndarray,
    shift: np.ndarray | float = 0.0,
    tolerance: float | None = None,
    quantization: Quantization | None = None,
) -> ToleranceResult:
    """Compares a result with its reference, element by element.

    Without a `tolerance`, an element may be off by 1e-5 · max(1, |reference|, |shift|), plus one unit in the last place
    of a half type. The reference holds real values, and `quantization` converts an integer result to those.
    """
    dtype = DType.of(result)
    if dtype.is_integer:
        return _grade_integers(result, reference, tolerance or 0.0, quantization or UNSCALED)
    info = ml_dtypes.finfo(dtype.numpy)
    with np.errstate(all="ignore"):
        actual = result.astype(np.float64)
        if dtype is not DType.FLOAT64 and np.isinf(actual).any():
            # Infinity is the right rounding of a finite value past the type's range.
            ceiling, overflowed = 2.0**info.maxexp, np.isinf(actual) & np.isfinite(reference)
            stand_in = np.copysign(np.maximum(np.abs(reference), ceiling), actual)
            actual = np.where(overflowed, stand_in, actual)
        size = np.maximum(1, np.abs(reference))
        errors = np.abs(actual - reference) / size
        same = (actual == reference) | (np.isnan(actual) & np.isnan(reference))
        errors = np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))
        if tolerance is not None:
            return ToleranceResult(errors, errors > tolerance)
        bound = TOLERANCE * np.fmax(size, np.abs(np.asarray(shift, np.float64)))
        if dtype is not dtype.compute:
            exponent = np.floor(np.log2(np.maximum(np.abs(reference), float(info.tiny))))
            bound = bound + np.exp2(exponent - info.nmant)
        return ToleranceResult(errors, np.isinf(errors) | (errors > bound / size))


def _grade_integers(
    result: np.ndarray, reference: np.ndarray, tolerance: float, quantization: Quantization
) -> ToleranceResult:
    """The reference is clamped to the dtype's range. An error within `STEP_TOLERANCE` passes any tolerance."""
    exact = quantization.steps(reference, DType.of(result))
    steps = np.abs(result.astype(np.float64) - quantization.zero_point - exact)
    errors = np.asarray(steps * quantization.scale / np.maximum(1, np.abs(exact) * quantization.scale))
    return ToleranceResult(errors, (steps > STEP_TOLERANCE) & (errors > tolerance))


def summarize(
    result: np.ndarray, reference: np.ndarray, shift: np.ndarray | float = 0.0, quantization: Quantization | None = None
) -> tuple[float, bool]:
    """Returns the largest error and whether the result passes. It works in pieces that fit in the CPU's cache."""
    largest, passed = 0.0, True
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for actual, expected, beta in np.nditer([result, reference, np.asarray(shift)], flags, buffersize=2**14):
        verdict = grade(actual, expected, beta, quantization=quantization)
        largest, passed = max(largest, verdict.max_error), passed and verdict.passed
    return largest, passed
