"""Mistakes with a number that is estimated from the result: another epsilon, a tail's length, a one-pass variance."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from normserve.check.bound import roundoff
from normserve.check.grading import Graded
from normserve.check.hypotheses import Hypothesis, predict
from normserve.check.mistakes import Mistake, other_epsilon
from normserve.check.statistical_mistakes import truncated_sum_mistakes
from normserve.kernels import Statistic
from normserve.operators.activation_functions import IDENTITY
from normserve.operators.base import Arrays
from normserve.tensors import DType

_LEAST_EPSILON, _MOST_EPSILON = 1e-16, 1e4
_HALVINGS = 16
"""Of the twenty decades between them, which leaves 0.07%."""
_LEAST_ROWS = 3
"""A fitted number explains any one scale, so it takes several rows to bear it out."""

ONE_PASS = Mistake(
    "one_pass_variance",
    "The result fits a variance taken as E[x²] − E[x]², which cancels when the mean is large; subtract the mean first.",
)


def fitted_epsilons(cases: Sequence[Graded], others: Hypothesis) -> Iterator[Mistake]:
    """The epsilons that best explain each result beside the `others`: as 0, then to one, two and three digits."""
    fitted = [(each, epsilon) for each in cases if (epsilon := _fit_epsilon(each, others))]
    rounded = [
        float(f"{epsilon:.{digits}e}") if _has_enough_rows(each) else 10.0 ** round(math.log10(epsilon))
        for digits in range(3)
        for each, epsilon in fitted
    ]
    # 1e-12 is for a kernel whose epsilon shows only in that it gives no NaN for a row of zeros.
    yield from map(other_epsilon, dict.fromkeys([0.0, *rounded, 1e-12]))


def _fit_epsilon(graded: Graded, others: Hypothesis) -> float | None:
    slot = next(iter(graded.results))
    result, bound = graded.in_elements(slot, graded.results[slot]), graded.bounds[slot]

    def output(epsilon: float) -> np.ndarray | None:
        prediction = predict((*others, other_epsilon(epsilon)), graded)
        return graded.in_elements(slot, prediction[slot]) if prediction else None

    smallest, largest = output(_LEAST_EPSILON), output(_MOST_EPSILON)
    if smallest is None or largest is None:
        return None
    # Each output moves one way as epsilon grows, so this weighted sum of residuals changes its sign once.
    weights = np.sign(largest - smallest) / bound
    low, high = math.log(_LEAST_EPSILON), math.log(_MOST_EPSILON)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        residuals = weights * (result - output(math.exp(middle)))
        low, high = (middle, high) if residuals[np.isfinite(residuals)].sum() > 0 else (low, middle)
    return math.exp(low) if high < math.log(_MOST_EPSILON) else None


def _has_enough_rows(graded: Graded) -> bool:
    return graded.record.divisor_count(graded.values, graded.layout) >= _LEAST_ROWS


def fitted_tails(cases: Sequence[Graded]) -> Iterator[Mistake]:
    """Sums that stop at whatever place the scales of the longest case's rows point to."""
    graded = max(cases, key=lambda each: each.data.size)
    record = graded.record
    if record.statistic is None or not _has_enough_rows(graded) or "output" not in graded.results:
        return
    rows = record.grouping(graded.data.shape, graded.layout).to_rows(graded.data)
    if record.statistic is Statistic.VARIANCE:
        rows = rows - rows.mean(axis=1, keepdims=True)
    sums = np.cumsum(np.square(rows), axis=1)
    shares = 1 / np.square(_row_scales(graded, ())[0])
    end = 1 + int(np.nansum(np.square(sums / sums[:, -1:] - shares), axis=0).argmin())
    if (short := rows.shape[1] - end) > 0:
        yield from truncated_sum_mistakes(
            record.statistic, f"{short:,} before the end", lambda length: max(length - short, 0)
        )


def _shift(graded: Graded, others: Hypothesis) -> np.ndarray | float:
    """The beta that a kernel with the mistakes `others` adds."""
    is_left_out = any("beta" in each.tensors for each in others)
    return 0.0 if is_left_out else graded.operator.shift(graded.values, graded.layout)


def _row_scales(graded: Graded, others: Hypothesis) -> tuple[np.ndarray, np.ndarray]:
    """By least squares, what each row of the result is scaled by beyond the `others`; and the rows that it scales."""
    record, shape = graded.record, graded.data.shape
    grouping, result = record.grouping(shape, graded.layout), graded.results["output"]
    shift = _shift(graded, others)
    bare = predict((*others, Mistake("", "", {"activation": None})), graded) or graded.references
    product = grouping.to_rows(bare["output"] - shift)
    # An activation hides the scale, except where it passes its argument through.
    nudge, activation = 2.0**-6 * np.abs(result) + 1e-30, (record.activation or IDENTITY).reference
    visible = (activation(result - nudge) == result - nudge) & (activation(result + nudge) == result + nudge)
    seen = product * grouping.to_rows(visible)
    numerator = (seen * grouping.to_rows(np.where(visible, result - shift, 0))).sum(axis=1, keepdims=True)
    return numerator / (seen * product).sum(axis=1, keepdims=True), product


def predict_one_pass(graded: Graded, others: Hypothesis) -> Arrays | None:
    """The nearest result that a one-pass variance could give, in whatever order it summed.

    Its errors cannot be reproduced, but they have a form: each row is right up to one factor, and the variance that
    the factor implies is off by no more than the rounding of E[x²].
    """
    record, shape = graded.record, graded.data.shape
    if record.statistic is not Statistic.VARIANCE:
        return None
    if "output" not in graded.results or graded.outputs["output"].dtype.is_integer:
        return None
    grouping = record.grouping(shape, graded.layout)
    rows, result = grouping.to_rows(graded.data), grouping.to_rows(graded.results["output"])
    u = roundoff(DType.FLOAT64 if graded.outputs["output"].dtype is DType.FLOAT64 else DType.FLOAT32)
    # Nearly equal terms round the same way, so these sums can lose as much as the worst case allows.
    lost = u * (grouping.length + 8) * np.square(rows).mean(axis=1, keepdims=True)
    radicand = rows.var(axis=1, keepdims=True) + record.epsilon
    scales, product = _row_scales(graded, others)
    scales = np.clip(np.nan_to_num(scales, nan=1), np.sqrt(radicand / (radicand + lost)), np.inf)
    scales = np.where(lost < radicand, np.minimum(scales, np.sqrt(radicand / (radicand - lost))), scales)
    # A variance that comes out negative gives NaN, and one that is clamped to 0 magnifies the mean's error too.
    swamped = (lost >= radicand) & (~np.isfinite(result).all(axis=1, keepdims=True) | (scales > 4))
    shift = _shift(graded, others)
    output = (record.activation or IDENTITY).reference(grouping.from_rows(product * scales, shape) + shift)
    output = np.where(grouping.from_rows(np.broadcast_to(swamped, rows.shape), shape), graded.results["output"], output)
    return {**graded.references, "output": output}
