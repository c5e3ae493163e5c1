"""output = activation((input − mean) / sqrt(var + epsilon) · gamma[c] + beta[c]), over each item's group of channels"""

from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from normserve.errors import Problem
from normserve.operators import rules
from normserve.operators.base import Descriptors, Slot
from normserve.operators.batch_normalization import BETA, GAMMA
from normserve.operators.fields import Integer
from normserve.operators.statistical import OverChannels, View
from normserve.tensors import OPEN, Descriptor


class GroupNormalization(OverChannels):
    """Normalizes each group of channels of each item by its own mean and variance."""

    operator = "group_normalization"
    slots = (Slot("input", "The data to normalize, of rank 2 or more.", streamed=True), GAMMA, BETA)
    example: ClassVar[dict[str, Any]] = {"input": [[[1, 2], [3, 4], [5, 7], [9, 11]]], "groups": 2, "epsilon": 1e-5}

    groups: Integer = Field(
        description="How many groups the channels are split into.", json_schema_extra={"minimum": 1}
    )

    def _check_shapes(self, tensors: Descriptors) -> Iterator[Problem]:
        data = tensors["input"]
        yield from rules.check_rank("input", data, 2, "for a batch and channels")
        if self.groups < 1:
            yield Problem("out_of_range", "groups", f"groups is {self.groups}; it must be 1 or more")
        if data.rank < 2:
            return
        yield from rules.check_channel_vectors(tensors)
        channels = data.shape[data.channel_axis]
        if channels == OPEN:
            channels = max((tensor.shape[0] for tensor in tensors.values() if tensor.rank == 1), default=OPEN)
        if self.groups >= 1 and channels != OPEN and channels % self.groups:
            message = f"groups is {self.groups}, which does not divide input's {channels} channels ({data.layout})"
            other = data.layout.other
            if (swapped := data.shape[other.channel_axis(data.rank)]) != OPEN and swapped % self.groups == 0:
                message += f'; "layout": "{other}" would fit'
            yield Problem("groups_mismatch", "groups", message)

    def view(self, data: Descriptor) -> View:
        return self._grouped(data, self.groups)
