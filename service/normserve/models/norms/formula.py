"""What a norm computes, whichever nodes spell it:

    deviation = x − mean(x) if the norm is centred, else x
    spread    = sqrt(statistic(deviation²) ⊕ inner) ⊕ outer
    output    = deviation / spread

where ⊕ is a sum or a maximum, and either epsilon may be absent. Gamma and beta come after that.
"""

from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import Self

FLOAT16_MAX = 65504.0
FLOAT16_ROUNDS_TO_MAX = FLOAT16_MAX + 16
"""Up to half a step past the largest value rounds down to it."""
FLOAT16_LEAST_NORMAL = 2.0**-14
FLOAT16_LEAST = 2.0**-24


class Kind(StrEnum):
    """The names of the project's operators."""

    BATCH = "batch_normalization"
    GROUP = "group_normalization"
    INSTANCE = "instance_normalization"
    L2 = "l2_normalization"
    LAYER = "layer_normalization"
    LOCAL_RESPONSE = "local_response_normalization"
    RMS = "rms_normalization"


class Statistic(Enum):
    MEAN = auto()
    SUM = auto()
    UNBIASED = auto()
    """The sum over one less than the count, as torch.var has it."""


@dataclass(frozen=True)
class Epsilon:
    value: float
    added: bool = True
    """If not, it is a lower bound."""


@dataclass(frozen=True)
class Formula:
    axes: tuple[int, ...]
    """The axes that one row spans. They count from the end where the rank is not known."""
    count: int | None
    """The elements in a row, if every run has the same number."""
    centred: bool
    statistic: Statistic = Statistic.MEAN
    inner: Epsilon | None = None
    outer: Epsilon | None = None

    @property
    def epsilon(self) -> float | None:
        """Of two, the one that matters."""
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
