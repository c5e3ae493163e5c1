"""output = activation((input − mean[c]) · gamma[c] / sqrt(var[c] + epsilon) + beta[c])"""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from normserve.errors import Problem
from normserve.kernels import Affine
from normserve.operators import rules
from normserve.operators.base import RESIDUAL, Activated, Arrays, Descriptors, Epsilon, Slot, along_channels
from normserve.tensors import Descriptor, Layout

MEAN = Slot("mean", "The running mean, one value per channel.")
VAR = Slot("var", "The running variance, one value per channel.")
BETA = Slot("beta", "The shift, one value per channel. It is 0 if absent.", optional=True)
GAMMA = Slot("gamma", "The scale, one value per channel. It is 1 if absent.", optional=True)


def gain(var: np.ndarray, epsilon: float, gamma: np.ndarray | None) -> np.ndarray:
    """The factor by which a batch norm scales each channel: gamma / sqrt(var + epsilon)."""
    return (1.0 if gamma is None else gamma) / np.sqrt(var + epsilon)


class BatchNormalization(Activated):
    """Centres and scales each channel by given statistics, as a trained network does at inference."""

    operator = "batch_normalization"
    family = Affine
    follows_layout = True
    slots = (
        Slot("input", "The data to normalize, of rank 2 or more.", streamed=True),
        MEAN,
        VAR,
        BETA,
        GAMMA,
        RESIDUAL,
    )
    results = ("output", "sum")
    example: ClassVar[dict[str, Any]] = {
        "input": [[[1, 2, 3], [4, 6, 8]]],
        "mean": [2, 6],
        "var": [1, 4],
        "gamma": [1, 2],
        "beta": [0, 0.5],
        "epsilon": 1e-5,
        "activation": "relu",
    }

    epsilon: Epsilon

    def _check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        data = tensors["input"]
        yield from rules.check_rank("input", data, 2, "for a batch and channels")
        if data.rank >= 2:
            yield from rules.check_channel_vectors(tensors)
        yield from rules.check_epsilon(self.epsilon)
        yield from rules.check_gain(constants, self.epsilon, data)
        yield from self.applied.check(data.dtype)

    def lower(self, tensors: Descriptors) -> Affine:
        data = tensors["input"]
        shape, axis = data.shape, data.channel_axis
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        epilogue, conversion = self.applied.epilogue(data.dtype), self._conversion(data.dtype)
        residual = "residual" in tensors
        return Affine(data.dtype, 1, outer, shape[axis], inner, epilogue, conversion=conversion, residual=residual)

    def shift(self, values: Arrays, layout: Layout) -> np.ndarray | float:
        return along_channels(values["beta"], values["input"].ndim, layout) if "beta" in values else 0.0

    def _reference(self, values: Arrays, layout: Layout) -> Arrays:
        x = values["input"]
        mean = along_channels(values["mean"], x.ndim, layout)
        scale = along_channels(gain(values["var"], self.epsilon, values.get("gamma")), x.ndim, layout)
        return {"output": self.applied.reference((x - mean) * scale + self.shift(values, layout))}

    def _coefficients(self, parameters: Arrays, data: Descriptor) -> np.ndarray:
        mean = parameters["mean"]
        scale = gain(parameters["var"], self.epsilon, parameters.get("gamma"))
        return self._activated_coefficients(mean, scale, parameters.get("beta", np.zeros_like(mean)), data)
