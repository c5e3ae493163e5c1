"""The formula that every norm of rows computes, however its nodes are written:

    deviation = x − mean(x) if the norm is centred, else x
    spread    = sqrt(statistic(deviation²) ⊕ inner) ⊕ outer
    output    = deviation / spread

`inner` and `outer` are epsilons, and either may be absent. ⊕ is a sum or a maximum. Gamma and beta come afterwards.
"""

from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import Self

FLOAT16_MAX = 65504.0
FLOAT16_ROUNDS_TO_MAX = FLOAT16_MAX + 16
"""A value up to half a step above float16's largest one rounds down to it, and does not overflow."""
FLOAT16_SMALLEST_NORMAL = 2.0**-14
FLOAT16_SMALLEST = 2.0**-24
MASK_VALUE = 1e9
"""A constant of at least this size stands for infinity, as in an attention mask, so it may be clamped to 65,504."""
NO_BOUND = 1e38
"""An upper bound above this is meant as no bound at all."""


class Kind(StrEnum):
    """The kind of a norm, by the name of the normserve operator that computes it."""

    BATCH = "batch_normalization"
    GROUP = "group_normalization"
    INSTANCE = "instance_normalization"
    L2 = "l2_normalization"
    LAYER = "layer_normalization"
    LOCAL_RESPONSE = "local_response_normalization"
    RMS = "rms_normalization"


class SquareStatistic(Enum):
    """How the squares of a row are combined into one number."""

    MEAN = auto()
    SUM = auto()
    UNBIASED = auto()
    """The sum divided by n − 1, as in torch.var."""


@dataclass(frozen=True)
class Epsilon:
    value: float
    added: bool = True
    """True for `value + epsilon`, and False for `max(value, epsilon)`."""


@dataclass(frozen=True)
class Formula:
    axes: tuple[int, ...]
    """The axes that one row spans. They count from the end if the rank is not known."""
    count: int | None
    """The number of elements in a row, or None if that depends on a dynamic dimension."""
    centred: bool
    statistic: SquareStatistic = SquareStatistic.MEAN
    inner: Epsilon | None = None
    outer: Epsilon | None = None
    extents: tuple[int | None, ...] = ()
    """The length of each of the axes, with None for a dynamic one. It is empty for a norm operator."""

    @property
    def epsilon(self) -> float | None:
        """The epsilon to report. If there are two, this is the one with the larger effect."""
        inner, outer = self.inner, self.outer
        found = outer if outer and (not inner or outer.value**2 > inner.value) else inner
        return found.value if found else None

    def for_input_times(self, factor: float) -> Self:
        """The formula that gives the same output from an input `factor` times as large."""
        return replace(
            self,
            inner=self.inner and replace(self.inner, value=self.inner.value * factor**2),
            outer=self.outer and replace(self.outer, value=self.outer.value * factor),
        )
