"""output = f(input)"""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from normserve.errors import Problem
from normserve.kernels import Affine
from normserve.operators.activation_functions import Activation
from normserve.operators.base import Activated, Arrays, Descriptors, Slot
from normserve.tensors import DType, Layout


class ActivationLayer(Activated):
    """Applies one of 16 functions to each element."""

    operator = "activation"
    family = Affine
    slots = (Slot("input", "Of any shape.", streamed=True),)
    example: ClassVar[dict[str, Any]] = {
        "input": [[-2, 0.5], [3, 8]],
        "activation": {"function": "bounded_relu", "upper": 6},
    }

    activation: Activation = Field(description='A name such as "relu", or {"function": name} with its parameters.')

    def check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        return self.activation.check(tensors["input"].dtype)

    def lower(self, tensors: Descriptors) -> Affine:
        data = tensors["input"]
        return Affine(data.dtype, 1, 1, 1, math.prod(data.shape), self.activation.epilogue(data.dtype))

    def _reference(self, values: Arrays, layout: Layout) -> Arrays:
        return {"output": self.applied.reference(values["input"])}

    def _coefficients(self, parameters: Arrays, dtype: DType) -> np.ndarray:
        return self._affine_rows(np.zeros(1), np.ones(1), -np.zeros(1), dtype)
