"""The record of local response normalization (LRN)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from normserve.check.bound import ADDEND_ERROR, PRODUCT_ERROR, RANDOM_WALK_ERROR, ErrorTerms, roundoff
from normserve.check.mistakes import HALF_OVERFLOW, LayoutMixup, Mistake, layout_mistakes
from normserve.check.recipes import Recipe, Values
from normserve.check.records.base import OperatorRecord, Settings, in_turn
from normserve.check.values import Sampler
from normserve.operators.base import Arrays
from normserve.operators.local_response_normalization import LocalResponseNormalization, WindowType, window_sum
from normserve.tensors import Descriptor, DType, Layout


class LocalResponseRecord(OperatorRecord[LocalResponseNormalization]):
    @classmethod
    def attributes(cls, recipe: Recipe, index: int, settings: Settings) -> dict[str, float]:
        return {
            "size": in_turn((4, 3, 2, 5, 6, 1, 8) if settings.get("even_window") else (5, 3, 7, 1, 9, 3, 11), index),
            "alpha": in_turn((1.0, 0.5, 2.0, 1e-4), index),
            "beta": in_turn((0.75, 0.5, 1.0, 0.6, 1.25), index),
            "kappa": in_turn((1.0, 2.0, 0.5), index),
        }

    def draw(self, sampler: Sampler) -> dict[str, np.ndarray]:
        operator, kind = self.operator, sampler.recipe.values
        if kind.hard:
            deviation = min(sampler.magnitude(), 1e9)
        else:
            # At this deviation the window's sum counts as much as kappa, so an error in either of them shows.
            weight = abs(operator.coeff) * operator.size ** len(operator.axes(4, sampler.data.layout))
            deviation = math.sqrt(abs(operator.kappa) / weight) if weight and operator.kappa else 1
            # The limit keeps the squares of a window within float16's range.
            deviation = min(
                deviation * (4 if kind is Values.WIDE else 1), 32 if sampler.dtype is DType.FLOAT16 else 1e6
            )
        return {"input": sampler.with_zeros_or_nans(deviation * sampler.noise(sampler.shape))}

    def error_terms(self, values: Arrays, data: Descriptor, compute: DType) -> dict[str, ErrorTerms]:
        operator, x, u = self.operator, values["input"], roundoff(compute)
        axes = operator.axes(x.ndim, data.layout)
        total = operator.sum_of_squares(x, data.layout)
        # A running window, as in Caffe, adds and subtracts at each step along the axis, and keeps every rounding error.
        squared = np.square(np.where(np.isfinite(total), total, 0))
        running = sum(np.sqrt(2 * np.cumsum(squared, axis)) for axis in axes)
        total_error = RANDOM_WALK_ERROR * u * (operator.size ** (len(axes) / 2) * total + running)
        base = operator.kappa + operator.coeff * total
        kappa_error = RANDOM_WALK_ERROR * u * abs(operator.kappa) * math.sqrt(2 * x.shape[axes[0]])
        base_error = (abs(operator.coeff) * total_error + kappa_error) / np.abs(base)
        # Computed as exp(−beta · log base), the power turns its exponent's absolute error into a relative error.
        log_error = ADDEND_ERROR * u * (1 + np.abs(np.log(np.abs(base))))
        relative = abs(operator.beta) * (base_error + log_error) + PRODUCT_ERROR * u
        product = x / base**operator.beta
        return {"output": ErrorTerms(product, relative * np.abs(product))}

    @property
    def grading_bytes(self) -> int:
        return 108

    def mistakes(self, values: Arrays, layout: Layout) -> Iterator[Mistake]:
        flipped, rank = not self.operator.is_scaled, values["input"].ndim
        message = f"The result fits is_scaled: {str(flipped).lower()}, where alpha is{'' if flipped else ' not'} "
        message += "divided by the window's size."
        yield Mistake("is_scaled_flipped", message, {"is_scaled": flipped}, warn_as="alpha scaled the other way")
        for shift, words in (
            (1, "shifted by one towards the higher index"),
            (-1, "shifted by one towards the lower index"),
            ("forward", "that starts at its own element, where it should be centred"),
            ("backward", "that ends at its own element, where it should be centred"),
        ):
            message, warn_as = f"The result fits a window {words}.", "a shifted window" if shift == 1 else ""
            yield Mistake("window_shifted", message, formula={"shift": shift}, warn_as=warn_as)
        along_axis: dict[tuple[int, ...], Mistake] = {
            (axis,): Mistake(
                "other_axis",
                f"The result fits a window along axis {axis}.",
                formula={"axes": (axis,)},
                mixes_items=axis == 0,
            )
            for axis in range(rank if self.operator.type is not WindowType.IN_MAP_2D else 0)
        }
        # Taking the shape for the other layout's is the same computation as using that layout's axis.
        same_computation = along_axis.pop(self.operator.axes(rank, layout.other), None)
        for mistake in layout_mistakes(layout):
            yield (
                replace(mistake, symptom=same_computation)
                if mistake.layout_mixup is LayoutMixup.SAME_SHAPE
                else mistake
            )
        yield from along_axis.values()
        yield HALF_OVERFLOW

    def wrong_outputs(self, values: Arrays, layout: Layout, **formula: Any) -> Arrays:
        operator, data, (before, after) = self.operator, values["input"], self.operator.reach
        shift = formula.get("shift", 0)
        shift = {"forward": before, "backward": -after}.get(shift, shift)
        total = np.square(data)
        if "half_squares" in formula:
            total = DType.FLOAT16.round(total).astype(np.float64)
        for axis in formula.get("axes") or operator.axes(data.ndim, layout):
            total = window_sum(total, axis, before - shift, after + shift)
        return {"output": data / (operator.kappa + operator.coeff * total) ** operator.beta}
