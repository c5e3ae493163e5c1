"""Mistakes whose size must be estimated from the result, such as a wrong epsilon or a sum that stops early."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from normserve.check.bound import roundoff, sum_error
from normserve.check.grading import Graded
from normserve.check.hypotheses import Hypothesis, predict
from normserve.check.mistakes import Mistake, other_epsilon
from normserve.check.statistical_mistakes import truncated_sum_mistakes
from normserve.kernels import Statistic
from normserve.operators.activation_functions import IDENTITY
from normserve.operators.base import Arrays
from normserve.tensors import UNSCALED, DType

_LEAST_EPSILON, _MOST_EPSILON = 1e-16, 1e4
_BISECTIONS = 16
"""Bisecting the twenty decades between those limits this often finds epsilon to within 0.07%."""
_LEAST_ROWS = 3
"""A fitted number can explain the scale of any single row, so it needs this many rows to count as evidence."""
_LEAST_CANCELLING_MEAN = 10
"""In deviations. With a smaller mean, a one-pass variance loses too few digits to be told from other small errors."""

ONE_PASS = Mistake(
    "one_pass_variance",
    "The result fits a variance taken as E[x²] − E[x]², which cancels when the mean is large; subtract the mean first.",
)
WRAPPED_SUM = Mistake(
    "integer_overflow", "The result fits a sum of squares that wraps around in 32 bits; accumulate in 64 bits."
)


def fitted_epsilons(cases: Sequence[Graded], others: Hypothesis) -> Iterator[Mistake]:
    """Epsilons that may explain the results together with `others`: 0, then the fits to one, two and three digits."""
    fitted = [(each, epsilon) for each in cases if (epsilon := _fit_epsilon(each, others))]
    rounded = [
        float(f"{epsilon:.{digits}e}") if _has_enough_rows(each) else 10.0 ** round(math.log10(epsilon))
        for digits in range(3)
        for each, epsilon in fitted
    ]
    # 1e-12 stands for an epsilon so small that its only effect is that a row of zeros gives no NaN.
    yield from map(other_epsilon, dict.fromkeys([0.0, *rounded, 1e-12]))


def _fit_epsilon(graded: Graded, others: Hypothesis) -> float | None:
    """Finds by bisection the epsilon that fits one result best."""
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
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        residuals = weights * (result - output(math.exp(middle)))
        low, high = (middle, high) if residuals[np.isfinite(residuals)].sum() > 0 else (low, middle)
    return math.exp(low) if high < math.log(_MOST_EPSILON) else None


def _has_enough_rows(graded: Graded) -> bool:
    return graded.record.divisor_count(graded.values, graded.layout) >= _LEAST_ROWS


def fitted_tails(cases: Sequence[Graded]) -> Iterator[Mistake]:
    """Sums that stop early. The position is estimated from how much each row of the largest case is scaled."""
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
    """Fits each row of the result, less beta, as a multiple of the row that the mistakes `others` predict.

    Returns the least-squares factors, and the predicted rows before beta and the activation.
    """
    record, shape = graded.record, graded.data.shape
    grouping, result = record.grouping(shape, graded.layout), graded.results["output"]
    shift = _shift(graded, others)
    unactivated = predict((*others, Mistake("", "", {"activation": None})), graded) or graded.references
    product = grouping.to_rows(unactivated["output"] - shift)
    # The factor can be read only from elements that the activation passes through unchanged.
    nudge, activation = 2.0**-6 * np.abs(result) + 1e-30, (record.activation or IDENTITY).reference
    visible = (activation(result - nudge) == result - nudge) & (activation(result + nudge) == result + nudge)
    if (output := graded.outputs["output"]).dtype.is_integer:  # Nor can it be read from an element that saturates.
        elements = np.rint(graded.in_elements("output", result))
        visible &= (output.dtype.lowest < elements) & (elements < output.dtype.highest)
    seen = product * grouping.to_rows(visible)
    numerator = (seen * grouping.to_rows(np.where(visible, result - shift, 0))).sum(axis=1, keepdims=True)
    return numerator / (seen * product).sum(axis=1, keepdims=True), product


def predict_one_pass(graded: Graded, others: Hypothesis) -> Arrays | None:
    """Of the results that a one-pass variance could give in some order of summation, the nearest to this one.

    Its exact errors cannot be reproduced, but they have a pattern. Each row is right up to one factor, and the variance
    that the factor implies is off by no more than the rounding of E[x²].
    """
    record, shape = graded.record, graded.data.shape
    if record.statistic is not Statistic.VARIANCE:
        return None
    if "output" not in graded.results or graded.outputs["output"].dtype.is_integer:
        return None
    grouping = record.grouping(shape, graded.layout)
    rows, result = grouping.to_rows(graded.data), grouping.to_rows(graded.results["output"])
    compute = DType.FLOAT64 if graded.outputs["output"].dtype is DType.FLOAT64 else DType.FLOAT32
    mean, squares = np.abs(rows.mean(axis=1, keepdims=True)), np.square(rows)
    # The variance has the errors of both sums, and of a few roundings of E[x²] and E[x]².
    max_error = (sum_error(squares, compute) + 2 * mean * sum_error(rows, compute)) / grouping.length
    max_error += 8 * roundoff(compute) * squares.mean(axis=1, keepdims=True)
    max_error *= mean > _LEAST_CANCELLING_MEAN * rows.std(axis=1, keepdims=True)
    radicand = rows.var(axis=1, keepdims=True) + record.epsilon
    scales, product = _row_scales(graded, others)
    scales = np.clip(np.nan_to_num(scales, nan=1), np.sqrt(radicand / (radicand + max_error)), np.inf)
    scales = np.where(max_error < radicand, np.minimum(scales, np.sqrt(radicand / (radicand - max_error))), scales)
    # A variance that comes out negative gives NaN, and one that is clamped to 0 magnifies the mean's error too.
    has_no_digits = (max_error >= radicand) & (~np.isfinite(result).all(axis=1, keepdims=True) | (scales > 4))
    shift = _shift(graded, others)
    output = (record.activation or IDENTITY).reference(grouping.from_rows(product * scales, shape) + shift)
    output = np.where(
        grouping.from_rows(np.broadcast_to(has_no_digits, rows.shape), shape), graded.results["output"], output
    )
    return {**graded.references, "output": output}


def predict_wrapped_sums(graded: Graded) -> Arrays | None:
    """Of the results that 32-bit sums of squares could give with any number of lanes, the nearest to this one.

    However the sum is split, each wrap loses exactly 2³² squared steps. So a row must be right up to one factor, and
    that factor must correspond to a sum of squares that is too small by a whole multiple of 2³².
    """
    record, shape, source = graded.record, graded.data.shape, graded.source
    if record.statistic is None or not source.dtype.is_integer or "output" not in graded.results:
        return None
    grouping = record.grouping(shape, graded.layout)
    rows, result = grouping.to_rows(graded.data), grouping.to_rows(graded.results["output"])
    # The kernel may square the elements as they are, or after it has subtracted the zero point.
    steps, zero_point = rows / source.step, (source.quantization or UNSCALED).zero_point
    sums = np.maximum(*(np.square(steps + offset).sum(axis=1, keepdims=True) for offset in (0, zero_point)))
    if not (can_wrap := sums >= 2**31).any():
        return None
    is_norm, is_variance = record.statistic is Statistic.NORM, record.statistic is Statistic.VARIANCE
    count = 1 if is_norm else grouping.length
    power = np.square(rows - rows.mean(axis=1, keepdims=True) * is_variance).sum(axis=1, keepdims=True) / count
    radicand, one_wrap = power + (0 if is_norm else record.epsilon), 2**32 * source.step**2 / count
    scales, product = _row_scales(graded, ())
    dtype, implied = graded.outputs["output"].dtype, radicand / np.square(scales)
    # An integer result is too coarse to show whether the loss is a whole number.
    precision = 0.5 if dtype.is_integer else 0.01 + 8 * roundoff(dtype) * implied / one_wrap
    factors = np.ones_like(scales)
    for sign in (-1, 1) if is_variance else (1,):  # Some kernels take the absolute value of a negative variance.
        lost = (radicand - sign * implied) / one_wrap
        is_whole = (np.abs(lost - np.rint(lost)) <= precision) & (lost > 0.5) & (lost < sums / 2**32 + 1)
        factors = np.where(is_whole, np.sqrt(radicand / np.abs(radicand - np.rint(lost) * one_wrap)), factors)
    # A sum or a variance that comes out negative gives NaN. If it is clamped to 0 the result is huge, and if it is
    # unsigned the result is almost beta.
    factors = np.where(can_wrap & is_variance & (np.abs(scales) < 1e-2), scales, factors)
    is_blank = np.ptp(result, axis=1, keepdims=True) == 0 if dtype.is_integer else False
    is_clamped = ~(scales < 30) | ((scales > 2) & (implied < 1.1 * (radicand - power)))
    is_negative = can_wrap & (is_clamped | np.isnan(result).all(axis=1, keepdims=True) | is_blank)
    output = (record.activation or IDENTITY).reference(
        grouping.from_rows(product * factors, shape) + _shift(graded, ())
    )
    any_value = grouping.from_rows(np.broadcast_to(is_negative, rows.shape), shape)
    return {**graded.references, "output": np.where(any_value, graded.results["output"], output)}
