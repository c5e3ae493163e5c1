"""Describes a mistake in a kernel, and lists the mistakes that several operators share.

A mistake is a set of changes to the right computation, so two mistakes that change different things can be combined.
Each operator's record lists the mistakes that apply to it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

from normserve.tensors import DType, Layout


class LayoutMixup(Enum):
    """The ways in which a kernel can confuse NCHW with NHWC."""

    SAME_SHAPE = auto()
    """It takes the input's shape as it is, but looks for the channels on the other layout's axis."""
    CHANNELS_MOVED = auto()
    """It has the right extents, but reads the input's memory in the other layout's order."""
    OUTPUT_TRANSPOSED = auto()
    """It computes the right values, but writes them in the other layout's order."""


@dataclass(frozen=True)
class Mistake:
    """One way to get an operator wrong, with enough detail to recompute the wrong result."""

    code: str
    """The hint's code, as docs/check.md lists it."""
    message: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Attributes that the kernel uses in place of the right ones."""
    tensors: Mapping[str, Callable[[np.ndarray], np.ndarray]] = field(default_factory=dict)
    """For each input that the kernel gets wrong, a function from the right tensor to the one that it uses."""
    formula: Mapping[str, Any] = field(default_factory=dict)
    """Changes to the formula, as keyword arguments of the record's `wrong_outputs`."""
    layout_mixup: LayoutMixup | None = None
    wraps_to: DType | None = None
    """The 8-bit type in which the kernel holds an element minus the zero point."""
    warn_as: str = ""
    """If set, `compare` warns when an input would hide this mistake, and calls the mistake by these words."""
    one_of_many: bool = False
    """Whether it belongs to a long series, such as one for each block size. Those are tried only on small inputs."""
    mixes_items: bool = False
    """Whether it makes the result for one item of the batch depend on the other items."""
    symptom: "Mistake | None" = None
    """Another mistake with exactly the same result, such as a wrong axis for a wrong layout. Both hints are given."""

    @property
    def changes(self) -> set[str]:
        """The names of all that it changes. Two mistakes can be combined if they have none in common."""
        return {self.code, *self.attributes, *self.tensors, *self.formula}


def hints_for(mistakes: Iterable[Mistake]) -> dict[str, str]:
    """The messages of the hints that name these mistakes, by code."""
    return {each.code: each.message for mistake in mistakes for each in (mistake.symptom, mistake) if each}


def other_epsilon(epsilon: float, warn_as: str = "") -> Mistake:
    message = f"The result fits epsilon {epsilon:.3g}." if epsilon else "The result fits a formula with no epsilon."
    return Mistake("other_epsilon", message, {"epsilon": epsilon}, warn_as=warn_as)


def epsilon_mistakes(epsilon: float) -> Iterator[Mistake]:
    """Lists only one wrong epsilon, for `compare`'s warning. The search for hints fits the value to the result."""
    yield other_epsilon(epsilon / 10 if epsilon else 1e-5, "a wrong or missing epsilon")
    message = "The result fits sqrt(var) + epsilon; add epsilon under the root."
    yield Mistake("epsilon_outside_root", message, formula={"epsilon_moved": True}, warn_as="epsilon outside the root")
    message = "The result fits sqrt(max(var, epsilon)); add epsilon to the variance instead."
    yield Mistake("epsilon_as_floor", message, formula={"epsilon_moved": "floor"})


def parameter_mistakes(values: Mapping[str, np.ndarray]) -> Iterator[Mistake]:
    if "gamma" in values:
        message = "The result fits the formula without gamma."
        yield Mistake("missing_gamma", message, tensors={"gamma": np.ones_like}, warn_as="a missing gamma")
        message = "The result fits a scale of 1 + gamma, as Gemma stores it."
        yield Mistake("gamma_plus_one", message, tensors={"gamma": lambda gamma: 1 + gamma})
    if "beta" in values:
        message = "The result fits the formula without beta."
        yield Mistake("missing_beta", message, tensors={"beta": np.zeros_like}, warn_as="a missing beta")
    if "residual" in values:
        message = "The output fits the input normalized alone, without the residual."
        yield Mistake("missing_residual", message, tensors={"residual": np.zeros_like}, warn_as="a missing residual")


def layout_mistakes(layout: Layout) -> Iterator[Mistake]:
    other = layout.other
    for layout_mixup, message in {
        LayoutMixup.CHANNELS_MOVED: f"The result fits the input's memory read in {other} order, but it is {layout}.",
        LayoutMixup.SAME_SHAPE: f"The result fits the input's shape taken for {other}, but it is {layout}.",
        LayoutMixup.OUTPUT_TRANSPOSED: f"The result holds the right values in {other} order, not {layout}.",
    }.items():
        yield Mistake("other_layout", message, layout_mixup=layout_mixup)


def zero_point_mistakes() -> Iterator[Mistake]:
    for dtype in (DType.UINT8, DType.INT8):
        message = f"The result fits the zero point subtracted in {dtype}, where the difference wraps; widen first."
        yield Mistake("integer_overflow", message, wraps_to=dtype)


HALF_OVERFLOW = Mistake(
    "half_overflow",
    "The result fits squares taken in float16, which overflow from 256 up and vanish below 2e-4; widen first.",
    formula={"half_squares": True},
)
