"""What the report says about the wrong elements of one result. It is kept after the float64 arrays have been freed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from normserve import messages
from normserve.check.grading import Graded, json_number
from normserve.tensors import DType


@dataclass(frozen=True)
class WrongElements:
    masks: Mapping[str, np.ndarray]
    """For each output, which of its elements are outside the bound."""
    dtype: DType
    """The dtype of the first output."""
    times_bound: float
    """The largest error, as a multiple of its bound."""
    relative_error: float
    all_nan: bool
    all_zero: bool
    worst: messages.WrongElement
    sentence: str
    """How many elements are wrong, and what the worst one should be."""

    @classmethod
    def of(cls, graded: Graded) -> Self:
        """Describes a result that has failed. The caller must silence NumPy's floating-point warnings."""
        masks = {slot: errors > 1 for slot, errors in graded.errors.items()}
        slot = max(graded.errors, key=lambda name: graded.errors[name].max())
        index = np.unravel_index(graded.errors[slot].argmax(), masks[slot].shape)
        expected, actual = (graded.in_elements(slot, each[slot][index]) for each in (graded.references, graded.results))
        bound = graded.bounds[slot][index] / graded.outputs[slot].step
        worst = messages.WrongElement(
            output=slot,
            index=[int(each) for each in index],
            expected=json_number(expected),
            actual=json_number(actual),
            bound=json_number(bound),
        )
        sentence = (
            f"{np.count_nonzero(masks[slot]):,} of {masks[slot].size:,} elements are wrong: "
            f"{slot}{worst['index']} is {actual:.9g}, and should be {expected:.9g} ± {bound:.2g}."
        )
        return cls(
            masks=masks,
            dtype=next(iter(graded.outputs.values())).dtype,
            times_bound=graded.worst,
            relative_error=graded.relative_error,
            all_nan=all(np.isnan(graded.results[name][mask]).all() for name, mask in masks.items()),
            all_zero=not any(graded.results[name][mask].any() for name, mask in masks.items()),
            worst=worst,
            sentence=sentence,
        )
