"""The usual ways to get an operator wrong. Each operator lists its own; those that several share are here.

A mistake is a set of changes to the right computation, so two mistakes that change different things can be combined.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

from normserve.tensors import Layout


class Misread(Enum):
    """A way to take a tensor for one of the other layout."""

    SAME_SHAPE = auto()
    CHANNELS_MOVED = auto()
    OUTPUT_TRANSPOSED = auto()


@dataclass(frozen=True)
class Mistake:
    code: str
    message: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Attributes that the kernel has in place of the right ones."""
    tensors: Mapping[str, Callable[[np.ndarray], np.ndarray]] = field(default_factory=dict)
    """What the kernel makes of a tensor before it uses it."""
    formula: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments of the operator's `variant`."""
    misread: Misread | None = None
    usual: str = ""
    """If set, `compare` warns of an input that would hide this mistake, and calls it by these words."""
    rare: bool = False
    """One of a long series, such as every block size. It is tried only where a small input can rule it out first."""
    mixes_items: bool = False
    """Whether an item's result then depends on the other items of the batch."""

    @property
    def changes(self) -> set[str]:
        return {self.code, *self.attributes, *self.tensors, *self.formula}


def other_epsilon(epsilon: float, usual: str = "") -> Mistake:
    message = f"The result fits epsilon {epsilon:.3g}." if epsilon else "The result fits a formula with no epsilon."
    return Mistake("other_epsilon", message, {"epsilon": epsilon}, usual=usual)


def epsilon_mistakes(epsilon: float) -> Iterator[Mistake]:
    """Any other value than this neighbour is found by fitting it to the result."""
    yield other_epsilon(epsilon / 10 if epsilon else 1e-5, "a wrong or missing epsilon")
    message = "The result fits sqrt(var) + epsilon; add epsilon under the root."
    yield Mistake("epsilon_outside_root", message, formula={"epsilon_moved": True}, usual="epsilon outside the root")


def parameter_mistakes(values: Mapping[str, np.ndarray]) -> Iterator[Mistake]:
    if "gamma" in values:
        message = "The result fits the formula without gamma."
        yield Mistake("missing_gamma", message, tensors={"gamma": np.ones_like}, usual="a missing gamma")
        message = "The result fits a scale of 1 + gamma, as Gemma stores it."
        yield Mistake("gamma_plus_one", message, tensors={"gamma": lambda gamma: 1 + gamma})
    if "beta" in values:
        message = "The result fits the formula without beta."
        yield Mistake("missing_beta", message, tensors={"beta": np.zeros_like}, usual="a missing beta")
    if "residual" in values:
        message = "The output fits the input normalized alone, without the residual."
        yield Mistake("missing_residual", message, tensors={"residual": np.zeros_like}, usual="a missing residual")


def layout_mistakes(layout: Layout) -> Iterator[Mistake]:
    other = layout.other
    for misread, message in {
        Misread.CHANNELS_MOVED: f"The result fits the input's memory read in {other} order, but it is {layout}.",
        Misread.SAME_SHAPE: f"The result fits the input's shape taken for {other}, but it is {layout}.",
        Misread.OUTPUT_TRANSPOSED: f"The result holds the right values in {other} order, not {layout}.",
    }.items():
        yield Mistake("other_layout", message, misread=misread)


HALF_OVERFLOW = Mistake(
    "half_overflow",
    "The result fits squares taken in float16, which overflow from 256 up and vanish below 2e-4; widen first.",
    formula={"half_squares": True},
)
