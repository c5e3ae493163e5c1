"""How far a result is from its float64 reference, and how far it may be."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from normserve.tensors import UNSCALED, DType, Quantization

TOLERANCE = 1e-5
STEP_TOLERANCE = 0.51
"""For an integer result, in steps of its scale: half a step of rounding, and a margin for float32 arithmetic."""


@dataclass(frozen=True)
class Grade:
    errors: np.ndarray
    """|result − reference| / max(1, |reference|) for each element; infinite where only one of them is finite."""
    wrong: np.ndarray
    """Where the error is past the bound."""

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
) -> Grade:
    """The bound is `tolerance`, or else 1e-5 · max(1, |reference|, |shift|), plus a last place of a half type.

    The reference holds real values. `quantization` says which of those an integer result stands for.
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
            return Grade(errors, errors > tolerance)
        bound = TOLERANCE * np.fmax(size, np.abs(np.asarray(shift, np.float64)))
        if dtype is not dtype.compute:
            exponent = np.floor(np.log2(np.maximum(np.abs(reference), float(info.tiny))))
            bound = bound + np.exp2(exponent - info.nmant)
        return Grade(errors, np.isinf(errors) | (errors > bound / size))


def _grade_integers(result: np.ndarray, reference: np.ndarray, tolerance: float, quantization: Quantization) -> Grade:
    """The reference is clamped to what the dtype holds. No tolerance can ask for less than the rounding itself."""
    exact = quantization.steps(reference, DType.of(result))
    steps = np.abs(result.astype(np.float64) - quantization.zero_point - exact)
    errors = np.asarray(steps * quantization.scale / np.maximum(1, np.abs(exact) * quantization.scale))
    return Grade(errors, (steps > STEP_TOLERANCE) & (errors > tolerance))


def summarize(
    result: np.ndarray, reference: np.ndarray, shift: np.ndarray | float = 0.0, quantization: Quantization | None = None
) -> tuple[float, bool]:
    """The largest error and the verdict, graded in pieces that stay in the cache."""
    largest, passed = 0.0, True
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for actual, expected, beta in np.nditer([result, reference, np.asarray(shift)], flags, buffersize=2**14):
        verdict = grade(actual, expected, beta, quantization=quantization)
        largest, passed = max(largest, verdict.max_error), passed and verdict.passed
    return largest, passed
