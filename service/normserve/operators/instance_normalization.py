"""output = activation((input − mean) / sqrt(var + epsilon) · gamma[c] + beta[c]), over each item's channel"""

from collections.abc import Iterator
from typing import Any, ClassVar

from normserve.errors import Problem
from normserve.operators import rules
from normserve.operators.base import Descriptors, Slot
from normserve.operators.batch_normalization import BETA, GAMMA
from normserve.operators.statistical import OverChannels, View
from normserve.tensors import Descriptor


class InstanceNormalization(OverChannels):
    """Normalizes each channel of each item by its own mean and variance."""

    operator = "instance_normalization"
    slots = (Slot("input", "The data to normalize, of rank 3 or more.", streamed=True), GAMMA, BETA)
    example: ClassVar[dict[str, Any]] = {"input": [[[1, 2, 3], [4, 6, 8]]], "gamma": [1, 2], "epsilon": 1e-5}

    def _check_shapes(self, tensors: Descriptors) -> Iterator[Problem]:
        yield from rules.check_rank("input", tensors["input"], 3, "for a batch, channels and positions")
        if tensors["input"].rank >= 2:
            yield from rules.check_channel_vectors(tensors)

    def view(self, data: Descriptor) -> View:
        return self._grouped(data, data.shape[data.channel_axis])
