"""Predicts what a kernel with given mistakes would return, and measures how well that fits an actual result."""

import math
from dataclasses import dataclass

import numpy as np

from normserve.check.bound import roundoff
from normserve.check.grading import Graded, is_degenerate
from normserve.check.mistakes import LayoutMixup, Mistake
from normserve.check.records import record_for
from normserve.operators.base import Arrays, Operator
from normserve.tensors import Descriptor, DType, Layout

Hypothesis = tuple[Mistake, ...]
"""A set of mistakes that a kernel may have made together. The empty tuple stands for the right formula."""

_MATCH_TOLERANCE = 3
"""A result matches a prediction within this many bounds, because a buggy kernel often rounds carelessly too."""
_LEFTOVER_SHARE = 0.001
"""The share of a mistake's effect that may stay unexplained, because the wrong formula has rounding errors too."""


def predict(hypothesis: Hypothesis, graded: Graded) -> Arrays | None:
    """The float64 outputs of a kernel with these mistakes, or None if they are impossible for this shape."""
    attributes = {name: value for mistake in hypothesis for name, value in mistake.attributes.items()}
    operator = graded.operator.replaced(**attributes) if attributes else graded.operator
    formula = {name: value for mistake in hypothesis for name, value in mistake.formula.items()}
    values, layout, data = dict(graded.values), graded.layout, graded.data
    for mistake in hypothesis:
        values |= {slot: change(values[slot]) for slot, change in mistake.tensors.items()}
        if mistake.wraps_to:
            lowest, step = mistake.wraps_to.lowest, graded.source.step
            values["input"] = data = ((np.rint(data / step) - lowest) % 256 + lowest) * step
    if (residual := values.pop("residual", None)) is not None:
        values["input"] = data = data if residual is graded.values["residual"] else values["input"] + residual

    def evaluate(values: Arrays, layout: Layout) -> Arrays:
        if formula:
            return record_for(operator).wrong_outputs(values, layout, **formula)
        return operator.reference(values, layout)

    mixup = next((mistake.layout_mixup for mistake in hypothesis if mistake.layout_mixup), None)
    if mixup is None:
        return {**graded.references, **evaluate(values, layout)}
    if data.ndim < 3:
        return None
    axes = layout.channel_axis(data.ndim), layout.other.channel_axis(data.ndim)
    if mixup is LayoutMixup.OUTPUT_TRANSPOSED:
        output = np.moveaxis(evaluate(values, layout)["output"], *axes)
    else:
        values["input"] = data if mixup is LayoutMixup.SAME_SHAPE else data.reshape(np.moveaxis(data, *axes).shape)
        if not _is_valid(operator, values, layout.other):
            return None
        output = evaluate(values, layout.other)["output"]
    return {**graded.references, "output": output.reshape(graded.references["output"].shape)}


def _is_valid(operator: Operator, values: Arrays, layout: Layout) -> bool:
    return not any(operator.check({slot: Descriptor.of(value, layout) for slot, value in values.items()}, {}))


@dataclass(frozen=True)
class Fit:
    """How well a hypothesis predicts a result.

    The unit of distance for an element is its bound, plus a small share of its error against the reference.
    """

    matches: bool
    """Whether every element is as the hypothesis predicts."""
    residual: float
    """The root mean square of the distances from the result to the prediction."""
    error: float
    """The root mean square of the distances from the result to the reference."""
    log_distance: float
    """The mean logarithm of the distances to the prediction. It ranks hypotheses that explain only part of an error."""
    degenerate: bool = False
    """Whether the prediction is NaN or constant, and the reference is not. A match is then only weak evidence."""

    @property
    def explains_most(self) -> bool:
        """Whether the hypothesis accounts for most of the error. A barely failing result matches almost any."""
        return self.residual < self.error / 2


_MAX_DISTANCE = 1e4
"""Distances are capped at this, which is also the distance between a NaN and a number."""


def fit(graded: Graded, prediction: Arrays | None) -> Fit:
    if prediction is None:
        return Fit(False, math.inf, 0, math.inf)
    matches, squares, log_distance, degenerate = True, np.zeros(2), 0.0, False
    for slot, result in graded.results.items():
        predicted, reference, dtype = prediction[slot], graded.references[slot], graded.outputs[slot].dtype
        share = _LEFTOVER_SHARE + (2 * roundoff(dtype) if dtype in (DType.FLOAT16, DType.BFLOAT16) else 0)
        error = graded.gap(slot, result, reference)
        unit = np.nan_to_num(graded.bounds[slot], nan=0) + share * np.where(np.isfinite(error), error, 0) + 1e-300
        error, residual = (np.fmin(gap / unit, _MAX_DISTANCE) for gap in (error, graded.gap(slot, result, predicted)))
        # An integer's bound is almost entirely its final rounding, which a wrong formula does not enlarge.
        close = residual <= (1 if dtype.is_integer else _MATCH_TOLERANCE)
        if (undefined := ~np.isfinite(predicted) & np.isfinite(reference)).any():
            # Kernels guard a division by 0 in too many ways to predict, so any value matches there.
            close |= undefined
            residual = np.where(undefined, np.minimum(residual, error) * np.isfinite(result), residual)
        matches = matches and bool(close.all())
        degenerate = (
            degenerate
            or (is_degenerate(predicted) and not is_degenerate(reference))
            or bool(undefined.any() and undefined.all())
        )
        if result.size:
            squares += np.square(residual).mean(), np.square(error).mean()
            log_distance += float(np.log1p(residual).mean())
    residual, error = np.sqrt(squares)
    return Fit(matches, float(residual), float(error), log_distance, degenerate)
