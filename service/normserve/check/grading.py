"""One result held against the reference and the bound."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import ml_dtypes
import numpy as np

from normserve import messages
from normserve.check.bound import element_bounds, output_terms
from normserve.operators.base import Arrays, Operator, widen
from normserve.tensors import DType, Layout


@dataclass(frozen=True)
class Graded:
    """Every array is float64. IEEE warnings are the caller's to silence."""

    operator: Operator
    values: Arrays
    layout: Layout
    references: Arrays
    results: Arrays
    """The kernel's outputs, which may be fewer than the operator's."""
    bounds: Arrays
    dtypes: Mapping[str, DType]
    """The dtype in which each result came."""

    @classmethod
    def of(cls, operator: Operator, values: Arrays, layout: Layout, results: Arrays) -> Self:
        data = DType.of(values[operator.slots[0].name])
        dtypes = {slot: DType.of(result) for slot, result in results.items()}
        values = widen(values)
        references = operator.reference(values, layout)
        # The textbook computes in float64 only from float64 to float64.
        compute = data.compute if set(dtypes.values()) == {DType.FLOAT64} else DType.FLOAT32
        bounds = {slot: np.zeros(result.shape) for slot, result in results.items() if result.size == 0}
        if len(bounds) < len(results):
            terms = output_terms(operator, values, layout, compute)
            for slot in results.keys() - bounds.keys():
                bounds[slot] = element_bounds(operator, terms.pop(slot), compute, dtypes[slot])
        return cls(operator, values, layout, references, widen(results), bounds, dtypes)

    @property
    def data(self) -> np.ndarray:
        return self.values[self.operator.slots[0].name]

    def gap(self, slot: str, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """|one − other| as far as the result's dtype can tell them apart; infinite where only one is NaN."""
        gap = np.asarray(np.abs(one - other))
        if not np.isfinite(gap).all():
            # Infinity is the right rounding of whatever lies past the type's range.
            ceiling = 2.0 ** min(ml_dtypes.finfo(self.dtypes[slot].numpy).maxexp, 1023)
            clipped = np.abs(np.clip(one, -ceiling, ceiling) - np.clip(other, -ceiling, ceiling))
            gap = np.where(np.isfinite(gap), gap, clipped)
            gap = np.where(np.isnan(one) & np.isnan(other), 0, np.where(np.isnan(gap), np.inf, gap))
        return gap

    def in_bounds(self, slot: str, gap: np.ndarray) -> np.ndarray:
        """`gap` as a multiple of the bound. Where the reference is not finite there is no bound, and only 0 passes."""
        ratio = np.asarray(gap / self.bounds[slot])
        if np.isnan(ratio).any() or not np.isfinite(self.bounds[slot]).all():
            infinite = np.isinf(self.references[slot])
            unbounded = np.isinf(self.bounds[slot]) & ~infinite
            ratio = np.where((gap == 0) | unbounded, 0, np.where(np.isnan(ratio) | infinite, np.inf, ratio))
        return ratio

    @cached_property
    def errors(self) -> dict[str, np.ndarray]:
        """Each element's error as a multiple of its bound: past 1 it is wrong."""
        return {
            slot: self.in_bounds(slot, self.gap(slot, result, self.references[slot]))
            for slot, result in self.results.items()
        }

    @cached_property
    def worst(self) -> float:
        return max((float(errors.max(initial=0)) for errors in self.errors.values()), default=0.0)

    @property
    def passed(self) -> bool:
        return self.worst <= 1


def json_number(value: float) -> messages.Figure:
    words: dict[str, messages.Figure] = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
    return words.get(repr(float(value)), float(value))
