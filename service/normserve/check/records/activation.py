"""The record of the activation operator."""

import numpy as np

from normserve.check.bound import ADDEND_ERROR, ErrorTerms, dequantization_offset, roundoff
from normserve.check.recipes import Values
from normserve.check.records.base import OperatorRecord
from normserve.check.values import Sampler
from normserve.operators.activation import ActivationLayer
from normserve.operators.base import Arrays
from normserve.tensors import Descriptor, DType


class ActivationRecord(OperatorRecord[ActivationLayer]):
    extra_values = (Values.NAN,)

    def draw(self, sampler: Sampler) -> dict[str, np.ndarray]:
        if sampler.dtype.is_integer:
            return {"input": sampler.pixels()}
        activation, kind, size = self.operator.activation, sampler.recipe.values, sampler.data.size
        x = 3 * sampler.noise(sampler.shape)
        if kind is Values.WIDE:
            x = (sampler.activation_range() * (2 * np.arange(size) / size - 1)).reshape(sampler.shape)
            thresholds = [0, 3, -3, 6, -6, *(np.clip(value, -1000, 1000) for value in activation.parameters.values())]
            x.flat[: len(thresholds)] = thresholds[:size]
        elif kind.hard:
            # Large values span eight powers of 2, since an exponential overflows from 12 in float16 and 89 in float32.
            halvings = sampler.random.randint(0, 8, sampler.shape) if kind is Values.LARGE else 0
            x *= np.ldexp(sampler.magnitude() / 2, -halvings)
        if activation.function == "sqrt" and kind is not Values.NAN:
            x = np.abs(x)
        return {"input": sampler.with_zeros_or_nans(x)}

    def error_terms(self, values: Arrays, data: Descriptor, compute: DType) -> dict[str, ErrorTerms]:
        x = values["input"]
        error = roundoff(compute) * (np.abs(x) + ADDEND_ERROR * dequantization_offset(data))
        return {"output": ErrorTerms(x, error, gamma=0.0)}
