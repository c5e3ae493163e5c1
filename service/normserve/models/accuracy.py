"""How far one result is from another."""

import numpy as np


def default_bar(half: bool) -> float:
    """How far a rewrite may move a result, in a model with half types or without."""
    return 1e-2 if half else 1e-4


def relative_error(expected: np.ndarray, actual: np.ndarray, least: float = 0) -> float | None:
    """The largest difference over the largest finite value of `expected`, or over `least`. None if none is finite."""
    if expected.shape != actual.shape:
        return np.inf
    finite = np.isfinite(expected)
    if not finite.any():
        return None
    expected, actual = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    if not np.isfinite(actual).all():
        return np.inf
    return float(np.abs(actual - expected).max() / (max(np.abs(expected).max(), least) or 1))
