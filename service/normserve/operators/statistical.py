"""The base classes of the norms that compute their statistics from the input: layer, RMS, L2, instance and group."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from pydantic import Field

from normserve.errors import Problem
from normserve.kernels import Statistic, Statistics
from normserve.operators import rules
from normserve.operators.base import Activated, Arrays, Descriptors, Epsilon, along_channels
from normserve.operators.fields import Integer
from normserve.tensors import UNSCALED, Descriptor, Layout, shapes_agree

View = tuple[int, int, int, int]

_MAX_INTEGER_EPSILON = 2.0**60
"""The cap on epsilon for integer inputs, in quantization steps. Any statistic of 8-bit data is negligible beside it."""


class Statistical(Activated):
    """A norm that computes its statistics from the input.

    A subclass sets `statistic` and implements `_check_shapes` and `view`. This class derives `_check`, `_reference` and
    `lower` from those.
    """

    family = Statistics
    statistic: ClassVar[Statistic] = Statistic.VARIANCE

    epsilon: Epsilon

    @abstractmethod
    def _check_shapes(self, tensors: Descriptors) -> Iterator[Problem]: ...

    @abstractmethod
    def view(self, data: Descriptor) -> View:
        """The data as `[outer, rows, kept, columns]`, where each statistic covers the rows and columns."""

    def _broadcastable(self, parameter: np.ndarray, rank: int, layout: Layout) -> np.ndarray:
        """Reshapes gamma or beta so that it broadcasts over the data."""
        return parameter

    def _check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        dtype = tensors["input"].dtype
        yield from self._check_shapes(tensors)
        yield from rules.check_epsilon(self.epsilon, dtype)
        yield from self.applied.check(dtype)

    def lower(self, tensors: Descriptors) -> Statistics:
        data = tensors["input"]
        outer, rows, kept, columns = self.view(data)
        parameter = tensors.get("gamma") or tensors.get("beta")
        repeat = kept * columns // (math.prod(parameter.shape) if parameter else 1)
        quantization = data.quantization or UNSCALED
        return Statistics(
            data.dtype,
            self.statistic,
            *(outer, rows, kept, columns, repeat),
            self._epsilon_for(data)[0],
            self.applied.epilogue(data.dtype),
            0 if self.statistic is Statistic.VARIANCE else quantization.zero_point,
            shifts_differ="beta" in tensors,
            conversion=self._conversion(data.dtype),
            residual="residual" in tensors,
        )

    def _epsilon_for(self, data: Descriptor) -> tuple[float, float]:
        """Returns the epsilon that the kernel uses, and a factor to multiply gamma by.

        The kernel normalizes an integer input without dequantizing it. The input's scale cancels everywhere except in
        epsilon, which is therefore converted to quantization steps, and may then leave float32's range. An epsilon that
        is too small is raised to the smallest normal float32, which is negligible beside any nonzero statistic of
        integers. An epsilon that is too large is capped. The divisor then depends on epsilon alone, so scaling gamma
        corrects exactly for the cap.
        """
        if not (data.dtype.is_integer and self.epsilon):
            return self.epsilon, 1.0
        power = 1 if self.statistic is Statistic.NORM else 2
        epsilon = max(self.epsilon / data.step**power, rules.FLOAT32_TINY)
        capped = min(epsilon, _MAX_INTEGER_EPSILON)
        return capped, (capped / epsilon) ** (1 / power)

    def shift(self, values: Arrays, layout: Layout) -> np.ndarray | float:
        return self._broadcastable(values["beta"], values["input"].ndim, layout) if "beta" in values else 0.0

    def scale(self, values: Arrays, layout: Layout) -> np.ndarray | float:
        """Gamma, shaped to broadcast over the output, or 1 without gamma."""
        return self._broadcastable(values["gamma"], values["input"].ndim, layout) if "gamma" in values else 1.0

    def _reference(self, values: Arrays, layout: Layout) -> Arrays:
        data = values["input"]
        if data.size == 0:
            return {"output": data}
        x, reduced = data.reshape(self.view(Descriptor.of(data, layout))), (1, 3)
        # Each statistic's elements are brought near 1 by a power of two, so that no square overflows or vanishes.
        exponent = -np.frexp(np.maximum(x.max(reduced, keepdims=True), -x.min(reduced, keepdims=True)))[1]
        x = np.ldexp(x, exponent)
        if self.statistic is Statistic.VARIANCE:
            x -= x[:, :1, :, :1].copy()  # Subtracting its first value makes a constant row exactly 0.
            x -= x.mean(reduced, keepdims=True)
        is_norm = self.statistic is Statistic.NORM
        floor = np.ldexp(self.epsilon if is_norm else math.sqrt(self.epsilon), exponent)
        # The scaled epsilon must not underflow to 0, or a constant row would give 0 / 0.
        floor = np.maximum(floor, min(self.epsilon, math.ulp(0)))
        if is_norm:
            divisor = np.maximum(np.sqrt(np.square(x).sum(reduced, keepdims=True)), floor)
        else:
            root_mean_square = np.sqrt(np.square(x).mean(reduced, keepdims=True))
            divisor = np.hypot(root_mean_square, floor)
        scaled = (x / divisor).reshape(data.shape) * self.scale(values, layout)
        return {"output": self.applied.reference(scaled + self.shift(values, layout))}

    def _coefficients(self, parameters: Arrays, data: Descriptor) -> np.ndarray:
        gamma, beta = parameters.get("gamma", np.ones(1)), parameters.get("beta", np.zeros(1))
        gamma = gamma * self._epsilon_for(data)[1]
        return np.stack(np.broadcast_arrays(*self.applied.absorb(gamma.ravel(), beta.ravel())))


class OverChannels(Statistical):
    """A norm whose statistics cover groups of channels in one batch item. Gamma and beta are per channel."""

    follows_layout = True

    def _grouped(self, data: Descriptor, groups: int) -> View:
        channels = data.shape[data.channel_axis]
        positions = math.prod(data.shape[1:]) // channels
        if data.layout is Layout.NCHW:
            return data.shape[0], 1, groups, channels // groups * positions
        return data.shape[0], positions, groups, channels // groups

    def _broadcastable(self, parameter: np.ndarray, rank: int, layout: Layout) -> np.ndarray:
        return along_channels(parameter, rank, layout)


class OverLastAxes(Statistical):
    """A norm whose statistics cover the axes from `axis` on. Gamma and beta have the shape of those axes."""

    axis: Integer = Field(
        -1, description="The first of the axes that are normalized. A negative axis counts from the end."
    )

    def _check_shapes(self, tensors: Descriptors) -> Iterator[Problem]:
        data = tensors["input"]
        if broken := list(rules.check_axis(self.axis, data)):
            yield from broken
            return
        wanted = data.shape[self.axis :]
        for field in ("gamma", "beta"):
            if field in tensors and not shapes_agree(shape := tensors[field].shape, wanted):
                message = f"{field} has shape {list(shape)}, but input has {list(wanted)} from axis {self.axis} on"
                if shape and shapes_agree(shape, data.shape[-len(shape) :]):
                    message += f'; "axis": {-len(shape)} would fit'
                elif shapes_agree(shape, data.shape[::-1][self.axis :]):
                    message += "; " + rules.REVERSED_SHAPE_ADVICE.format(list(data.shape[::-1]))
                yield Problem("shape_mismatch", field, message)
            elif field in tensors:
                wanted = tuple(map(max, wanted, shape))

    def view(self, data: Descriptor) -> View:
        return math.prod(data.shape[: self.axis]), 1, 1, math.prod(data.shape[self.axis :])
