"""Recognizes a kernel that truncates to a half type where it should round.

Truncation is only a few times the bound, so many mistakes would match it within their tolerance. It is therefore named
only if it reproduces the results bit for bit.
"""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from normserve.check.grading import Graded
from normserve.check.hypotheses import Hypothesis
from normserve.check.mistakes import Mistake
from normserve.operators.activation_functions import IDENTITY
from normserve.operators.statistical import Statistical
from normserve.tensors import DType

_LARGEST_ERROR = 16
"""In bounds. A few truncations in a row stay well below this."""
_LEAST_EQUAL_SHARE = 0.97
"""The kernel's float32 value may lie on the other side of a boundary than the exact one, so a few elements differ."""

Conversion = Callable[[np.ndarray, DType], np.ndarray]


def _kept(values: np.ndarray, dtype: DType) -> np.ndarray:
    return values


def _rounded(values: np.ndarray, dtype: DType) -> np.ndarray:
    return dtype.round(values).astype(np.float64)


def _truncated(values: np.ndarray, dtype: DType) -> np.ndarray:
    nearest = dtype.round(values)
    is_too_large = np.abs(nearest.astype(np.float64)) > np.abs(values.astype(np.float32))
    return np.asarray(nearest.view(np.uint16) - is_too_large, np.uint16).view(dtype.numpy).astype(np.float64)


def explain_truncation(failing: Sequence[Graded]) -> Hypothesis:
    dtype = next(iter(failing[0].outputs.values())).dtype
    if dtype.itemsize != 2 or any(each.worst > _LARGEST_ERROR for each in failing):
        return ()
    any_way, stored = (_kept, _rounded, _truncated), (_truncated, _rounded)
    inner = any_way if isinstance(failing[0].operator, Statistical) else any_way[:1]
    for steps in product(any_way if "residual" in failing[0].values else any_way[:1], inner, inner, stored):
        if _truncated in steps and all(_reproduces(each.worst_items or each, dtype, *steps) for each in failing):
            message = f"The result fits values cut off to {dtype} towards zero; round to the nearest instead."
            return (Mistake("truncated_store", message),)
    return ()


def _reproduces(
    graded: Graded, dtype: DType, total: Conversion, normalized: Conversion, scaled: Conversion, stored: Conversion
) -> bool:
    """Whether the result is what a kernel gives that converts its intermediate values in these four ways.

    They apply in turn to input + residual, the normalized value, its product with gamma, and the output.
    """
    operator, layout, values, exact = graded.operator, graded.layout, dict(graded.values), dict(graded.references)
    if isinstance(operator, Statistical):
        exact["sum"] = values["input"] + values.pop("residual", 0)
        bare = operator.replaced(activation=None).reference({"input": total(exact["sum"], dtype)}, layout)["output"]
        output = scaled(normalized(bare, dtype) * operator.scale(values, layout), dtype)
        exact["output"] = (operator.activation or IDENTITY).reference(output + operator.shift(values, layout))
    for slot, result in graded.results.items():
        is_wrong = graded.errors[slot] > 1
        if graded.outputs[slot].dtype is not dtype:
            if is_wrong.any():
                return False
            continue
        equal = result == (total if slot == "sum" and total is not _kept else stored)(exact[slot], dtype)
        # Nearly all elements must have the predicted bits, and so must at least half of those outside the bound.
        if (~equal).sum() > 1 + (1 - _LEAST_EQUAL_SHARE) * equal.size or 2 * equal[is_wrong].sum() < is_wrong.sum():
            return False
    return True
