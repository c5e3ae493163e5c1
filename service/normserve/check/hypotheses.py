"""What a kernel with some mistakes would return, and how well that fits what a kernel did return."""

import math
from dataclasses import dataclass

import numpy as np

from normserve.check.bound import roundoff
from normserve.check.grading import Graded, is_blank
from normserve.check.mistakes import LayoutMixup, Mistake
from normserve.check.records import record_for
from normserve.operators.base import Arrays, Operator
from normserve.tensors import Descriptor, DType, Layout

Hypothesis = tuple[Mistake, ...]
"""Mistakes made together. The empty one is the right formula."""

_BOUNDS = 3
"""How many bounds a result may lie from a hypothesis: a kernel with one mistake is often careless in rounding too."""
_UNEXPLAINED = 0.001
"""The share of a mistake's own effect that may be left over, since the wrong formula has rounding errors too."""


def predict(hypothesis: Hypothesis, graded: Graded) -> Arrays | None:
    """The outputs in float64, or None if no kernel could make these mistakes on this shape."""
    attributes = {name: value for mistake in hypothesis for name, value in mistake.attributes.items()}
    operator = graded.operator.replaced(**attributes) if attributes else graded.operator
    formula = {name: value for mistake in hypothesis for name, value in mistake.formula.items()}
    values, layout, data = dict(graded.values), graded.layout, graded.data
    for mistake in hypothesis:
        values |= {slot: change(values[slot]) for slot, change in mistake.tensors.items()}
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
    """How a result lies to a hypothesis. An element's distance is counted in its bound, plus a share of its error."""

    matches: bool
    """Whether every element is as the hypothesis predicts."""
    residual: float
    """The root mean square of the distances from the result to the prediction."""
    error: float
    """The same from the result to the reference."""
    remoteness: float
    """The mean logarithm of the distances to the prediction, which ranks hypotheses that explain only a part."""
    blank: bool = False
    """Whether the prediction is blank, though the reference is not. A match then says little for this hypothesis."""

    @property
    def telling(self) -> bool:
        """Whether the hypothesis accounts for most of the error. A result that barely fails matches many that don't."""
        return self.residual < self.error / 2


_FAR = 1e4
"""The distance of a NaN from a number."""


def fit(graded: Graded, prediction: Arrays | None) -> Fit:
    if prediction is None:
        return Fit(False, math.inf, 0, math.inf)
    matches, squares, remoteness, blank = True, np.zeros(2), 0.0, False
    for slot, result in graded.results.items():
        predicted, reference, dtype = prediction[slot], graded.references[slot], graded.outputs[slot].dtype
        share = _UNEXPLAINED + (2 * roundoff(dtype) if dtype in (DType.FLOAT16, DType.BFLOAT16) else 0)
        error = graded.gap(slot, result, reference)
        unit = np.nan_to_num(graded.bounds[slot], nan=0) + share * np.where(np.isfinite(error), error, 0) + 1e-300
        error, residual = (np.fmin(gap / unit, _FAR) for gap in (error, graded.gap(slot, result, predicted)))
        # An integer's bound is nearly all its last rounding, which is the same whatever the formula.
        close = residual <= (1 if dtype.is_integer else _BOUNDS)
        if (undefined := ~np.isfinite(predicted) & np.isfinite(reference)).any():
            # Kernels guard a division by 0 in too many ways to predict, so any value matches there.
            close |= undefined
            residual = np.where(undefined, np.minimum(residual, error) * np.isfinite(result), residual)
        matches = matches and bool(close.all())
        blank = blank or (is_blank(predicted) and not is_blank(reference)) or bool(undefined.any() and undefined.all())
        if result.size:
            squares += np.square(residual).mean(), np.square(error).mean()
            remoteness += float(np.log1p(residual).mean())
    residual, error = np.sqrt(squares)
    return Fit(matches, float(residual), float(error), remoteness, blank)
