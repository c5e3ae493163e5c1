"""Compares the result of one call with the float64 reference, and measures each error against its bound."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import ml_dtypes
import numpy as np

from normserve import messages
from normserve.check.bound import element_bounds, residual_terms
from normserve.check.records import record_for
from normserve.check.records.base import OperatorRecord
from normserve.interrupt_safe import cached_property
from normserve.operators.base import Arrays, Descriptors, Operator, widen
from normserve.tensors import Descriptor, DType, Layout

WORST_ITEMS_ELEMENTS = 2**13
"""About how many elements `Graded.worst_items` keeps."""
MAX_ROUNDING_ERROR = 0.03
"""The relative error of a few roundings to bfloat16. The usual wrong formulas give larger errors than this."""
LARGE_CASE = 2**18
"""In elements. Of a larger case, only the worst items are searched for a mistake."""


@dataclass(frozen=True)
class Graded:
    """A kernel's result, together with its inputs, its reference and its bound.

    Every array holds real (dequantized) values in float64. The caller must silence NumPy's floating-point warnings.
    """

    operator: Operator
    values: Arrays
    """The input tensors."""
    layout: Layout
    references: Arrays
    results: Arrays
    """The kernel's outputs, which may be fewer than the operator's."""
    bounds: Arrays
    outputs: Mapping[str, Descriptor]
    """Each result's descriptor, with the dtype that the kernel returned."""
    source: Descriptor
    """The descriptor of the data tensor."""

    @classmethod
    def of(cls, operator: Operator, tensors: Arrays, descriptors: Descriptors, results: Arrays) -> Self:
        data, inferred = descriptors[operator.slots[0].name], operator.infer_outputs(descriptors)
        outputs = {slot: replace(inferred[slot], dtype=DType.of(result)) for slot, result in results.items()}
        values = {slot: descriptors[slot].to_real(tensor) for slot, tensor in tensors.items()}
        references, values = operator.reference(values, data.layout), widen(values)
        # A kernel is expected to compute in float64 only if both its data and its results are float64.
        is_float64 = {each.dtype for each in outputs.values()} == {DType.FLOAT64}
        compute = data.dtype.compute if is_float64 else DType.FLOAT32
        bounds = {slot: np.zeros(result.shape) for slot, result in results.items() if result.size == 0}
        if len(bounds) < len(results):
            record = record_for(operator)
            error_terms = partial(record.error_terms, data=data, compute=compute)
            terms = residual_terms(error_terms, values, data.dtype) if "residual" in values else error_terms(values)
            for slot in results.keys() - bounds.keys():
                activation = record.activation if slot == "output" else None
                bounds[slot] = element_bounds(terms.pop(slot), activation, data.dtype, compute, outputs[slot])
        real = widen({slot: outputs[slot].to_real(result) for slot, result in results.items()})
        return cls(operator, values, data.layout, references, real, bounds, outputs, data)

    @property
    def record(self) -> OperatorRecord:
        return record_for(self.operator)

    @property
    def data(self) -> np.ndarray:
        """The tensor that is normalized: the data, or the sum of the data and the residual."""
        return self.references.get("sum", self.values[self.operator.slots[0].name])

    def in_elements(self, slot: str, real: np.ndarray) -> np.ndarray:
        """Converts real values to an integer output's quantized units, unrounded. A float output needs no change."""
        output = self.outputs[slot]
        if not output.quantization:
            return real
        return output.quantization.steps(real, output.dtype) + output.quantization.zero_point

    def gap(self, slot: str, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """|one − other|, after both are clamped to the output's range. It is infinite where only one is NaN."""
        output = self.outputs[slot]
        gap = np.asarray(np.abs(self.in_elements(slot, one) - self.in_elements(slot, other)))
        if output.quantization:
            return gap * output.step
        if not np.isfinite(gap).all():
            # Infinity is the right rounding of whatever lies past the type's range.
            ceiling = 2.0 ** min(ml_dtypes.finfo(output.dtype.numpy).maxexp, 1023)
            clipped = np.abs(np.clip(one, -ceiling, ceiling) - np.clip(other, -ceiling, ceiling))
            gap = np.where(np.isfinite(gap), gap, clipped)
            gap = np.where(np.isnan(one) & np.isnan(other), 0, np.where(np.isnan(gap), np.inf, gap))
        return gap

    def over_bound(self, slot: str, gap: np.ndarray) -> np.ndarray:
        """`gap` as a multiple of the bound. Where the reference is NaN or infinite, only a gap of 0 passes."""
        ratio = np.asarray(gap / self.bounds[slot])
        if np.isnan(ratio).any() or not np.isfinite(self.bounds[slot]).all():
            infinite = np.isinf(self.references[slot])
            unbounded = np.isinf(self.bounds[slot]) & ~infinite
            ratio = np.where((gap == 0) | unbounded, 0, np.where(np.isnan(ratio) | infinite, np.inf, ratio))
        return ratio

    @cached_property
    def errors(self) -> dict[str, np.ndarray]:
        """Each element's error as a multiple of its bound. An element is wrong if this is above 1."""
        return {
            slot: self.over_bound(slot, self.gap(slot, result, self.references[slot]))
            for slot, result in self.results.items()
        }

    @cached_property
    def worst(self) -> float:
        return max((float(errors.max(initial=0)) for errors in self.errors.values()), default=0.0)

    @cached_property
    def relative_error(self) -> float:
        """The largest error, as a share of the element's magnitude plus the mean magnitude.

        The mean is added because a value near 0 carries the errors of terms that cancelled.
        """
        shares = [0.0]
        for slot, result in self.results.items():
            if (magnitudes := np.abs(np.nan_to_num(self.references[slot]))).size:
                scale = magnitudes + magnitudes.mean() + np.finfo(np.float64).tiny
                shares.append(np.max(self.gap(slot, result, self.references[slot]) / scale))
        return float(np.max(shares))

    @property
    def passed(self) -> bool:
        return self.worst <= 1

    @cached_property
    def worst_items(self) -> Self | None:
        """Only the items of the batch with the largest errors, on which most mistakes can be ruled out cheaply.

        It is None if the batch is small already, or if its items depend on each other.
        """
        data = self.data
        if data.size <= 2 * WORST_ITEMS_ELEMENTS or data.ndim < 2 or "output" not in self.results:
            return None
        if self.record.mixes_items(data.ndim):
            return None
        count = max(1, WORST_ITEMS_ELEMENTS * len(data) // data.size)
        if count == len(data):
            return None
        items = np.argsort(-self.errors["output"].reshape(len(data), -1).max(axis=1))[:count]

        def cut(arrays: Arrays) -> Arrays:
            return {slot: array[items] if array.ndim == data.ndim else array for slot, array in arrays.items()}

        fields = ("values", "references", "results", "bounds")
        return replace(self, **{name: cut(getattr(self, name)) for name in fields})  # type: ignore[arg-type]

    @property
    def sample(self) -> Self:
        """The worst items of a large case, and the whole of any other."""
        return (self.worst_items if self.data.size > LARGE_CASE else None) or self


def is_degenerate(output: np.ndarray) -> bool:
    """Whether an output is mostly NaN or infinite, or is constant. Many different mistakes give such an output."""
    return output.size > 0 and bool(np.isfinite(output).mean() < 0.5 or (output.size > 1 and np.ptp(output) == 0))


def json_number(value: float | np.ndarray) -> messages.Figure:
    """JSON has no NaN or infinity, so those become strings."""
    words: dict[str, messages.Figure] = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
    return words.get(repr(float(value)), float(value))
