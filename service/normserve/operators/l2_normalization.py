"""output = activation(input / max(‖input‖, epsilon)), along one axis"""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from pydantic import Field

from normserve.errors import Problem
from normserve.kernels import Statistic
from normserve.operators import rules
from normserve.operators.base import Descriptors, Slot
from normserve.operators.fields import Integer, Number
from normserve.operators.statistical import Statistical, View
from normserve.tensors import Descriptor


class L2Normalization(Statistical):
    """Scales each vector along an axis to length 1."""

    operator = "l2_normalization"
    statistic = Statistic.NORM
    slots = (Slot("input", "The data to normalize, of rank 1 or more.", streamed=True),)
    example: ClassVar[dict[str, Any]] = {"input": [[3, 4], [5, 12]]}

    epsilon: Number = Field(
        1e-12,
        description="A lower limit on the divisor: a shorter vector is divided by epsilon, not by its length.",
        json_schema_extra={"minimum": 0},
    )
    axis: Integer = Field(-1, description="The axis along which the vectors lie. A negative axis counts from the end.")

    def _check_shapes(self, tensors: Descriptors) -> Iterator[Problem]:
        return rules.check_axis(self.axis, tensors["input"])

    def for_channels_last(self, rank: int) -> Self:
        return self.replaced(axis=(0, *range(2, rank), 1).index(self.axis % rank))

    def view(self, data: Descriptor) -> View:
        axis = self.axis % data.rank
        outer, length, inner = math.prod(data.shape[:axis]), data.shape[axis], math.prod(data.shape[axis + 1 :])
        return (outer, 1, 1, length) if inner == 1 else (outer, length, inner, 1)
