"""output = f(input)"""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from normserve.errors import Problem
from normserve.kernels import Affine, Lookup
from normserve.operators.activation_functions import Activation
from normserve.operators.base import Activated, Arrays, Descriptors, Slot
from normserve.tensors import Descriptor, DType, Layout


class ActivationLayer(Activated):
    """Applies one of 16 functions to each element."""

    operator = "activation"
    family = Affine
    follows_layout = True
    slots = (Slot("input", "The data, of any shape.", streamed=True),)
    example: ClassVar[dict[str, Any]] = {
        "input": [[-2, 0.5], [3, 8]],
        "activation": {"function": "bounded_relu", "upper": 6},
    }

    activation: Activation = Field(description='A name such as "relu", or {"function": name} with its parameters.')

    def _check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        return self.activation.check(tensors["input"].dtype)

    def _looks_up(self, dtype: DType) -> bool:
        """Whether the kernel is a table lookup. From 8 bits to 8 bits, the host computes all 256 results."""
        return dtype.is_integer and self.result_dtype(dtype).is_integer

    def lower(self, tensors: Descriptors) -> Affine | Lookup:
        data = tensors["input"]
        conversion = self._conversion(data.dtype)
        if self._looks_up(data.dtype):
            return Lookup(data.dtype, data.size, conversion=conversion)
        return Affine(data.dtype, 1, 1, 1, data.size, self.activation.epilogue(data.dtype), conversion=conversion)

    def _reference(self, values: Arrays, layout: Layout) -> Arrays:
        return {"output": self.applied.reference(values["input"])}

    def _coefficients(self, parameters: Arrays, data: Descriptor) -> np.ndarray:
        if self._looks_up(data.dtype):
            every_value = data.to_real(np.arange(256, dtype=np.uint8).view(data.dtype.numpy))
            return self.infer_outputs({"input": data})["output"].from_real(self.applied.reference(every_value))
        return self._activated_coefficients(np.zeros(1), np.ones(1), -np.zeros(1), data)
