"""The error measures that say how far the outputs of a rewritten model are from those of the original."""

from collections.abc import Callable, Container, Sequence

import numpy as np

RunOutputs = dict[str, list[np.ndarray]]
"""The outputs of one run of a model, by name. A tensor is a list of one array, and a sequence may have any length."""

ErrorMeasure = Callable[[RunOutputs, RunOutputs], dict[str, float]]
"""Takes the expected and the actual outputs of one run, and gives the error of each output that it can judge."""

_MIN_ROW_SHARE = 1e-2
"""A row counts as at least this share of the median row's length, so that a row near 0 does not dominate."""


def default_tolerance(half: bool) -> float:
    """The relative error that a rewrite may cause. `half` says whether the model has float16 or bfloat16 values."""
    return 1e-2 if half else 1e-4


def relative_error(expected: np.ndarray, actual: np.ndarray, min_peak: float = 0) -> float | None:
    """max |actual − expected| / max(|expected|, min_peak), over the positions where `expected` is finite.

    It is None if there is no such position, and infinite if the shapes differ or `actual` is not finite at one.
    """
    if expected.shape != actual.shape:
        return np.inf
    finite = np.isfinite(expected)
    if not finite.any():
        return None
    expected, actual = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    if not np.isfinite(actual).all():
        return np.inf
    return float(np.abs(actual - expected).max() / (max(np.abs(expected).max(), min_peak) or 1))


def peak_errors(expected: RunOutputs, actual: RunOutputs, unit_range: Container[str] = ()) -> dict[str, float]:
    """The `relative_error` of each output. Strings must be equal. Fold judges by this measure.

    The error of an output in `unit_range` is relative to 1, since a runtime's sigmoid is only accurate on that scale.
    """

    def error(name: str, right: np.ndarray, got: np.ndarray) -> float | None:
        if right.dtype.kind in "fbiu":
            return relative_error(right, got, float(name in unit_range))
        return 0 if np.array_equal(right, got) else np.inf

    errors = {}
    for name, arrays in expected.items():
        others = actual.get(name, [])
        if len(arrays) != len(others):
            errors[name] = np.inf
        elif found := [e for pair in zip(arrays, others, strict=True) if (e := error(name, *pair)) is not None]:
            errors[name] = max(found)
    return errors


def row_errors(expected: RunOutputs, actual: RunOutputs) -> dict[str, float]:
    """For each output, the largest ‖actual − expected‖ / ‖expected‖ of a row along the last axis.

    Inspect and repair judge by this measure, because a norm goes wrong one row at a time. Positions where `expected`
    is not finite are left out. Integer outputs count only if there is no float output, since a predicted class can
    flip on the smallest difference.
    """
    if shapes(expected) != shapes(actual):
        return dict.fromkeys(expected, np.inf)
    kinds = "f" if any(array.dtype.kind == "f" for arrays in expected.values() for array in arrays) else "biu"
    errors: dict[str, float] = {}
    for name, arrays in expected.items():
        for right, got in zip(arrays, actual[name], strict=True):
            if right.dtype.kind in kinds and (finite := np.isfinite(right)).any():
                error = _worst_row(*(np.where(finite, each, 0).astype(np.float32, copy=False) for each in (right, got)))
                errors[name] = max(errors.get(name, 0), error)
    return errors


def _worst_row(expected: np.ndarray, actual: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        lengths, distances = (
            np.sqrt(np.square(np.atleast_1d(each)).sum(axis=-1, dtype=np.float64))
            for each in (expected, actual - expected)
        )
        error = np.max(distances / np.maximum(lengths, _MIN_ROW_SHARE * np.median(lengths) or lengths.max() or 1))
    return float(error) if np.isfinite(error) else np.inf


def shapes(outputs: RunOutputs) -> dict[str, list[tuple[int, ...]]]:
    return {name: [array.shape for array in arrays] for name, arrays in outputs.items()}


def distance(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    """The Euclidean distance over all positions where `expected` is finite. A string that differs counts as 1.

    Unlike the largest difference, it tells one flipped rounding step from many.
    """
    if [each.shape for each in expected] != [each.shape for each in actual]:
        return np.inf
    total = 0.0
    for right, got in zip(expected, actual, strict=True):
        if right.dtype.kind not in "fbiu":
            total += np.count_nonzero(right != got)
            continue
        finite = np.isfinite(right)
        gap = np.subtract(right[finite], got[finite], dtype=np.float64)
        total += float(gap @ gap) if np.isfinite(gap).all() else np.inf
    return total**0.5
