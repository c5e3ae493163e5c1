"""What the operators that take their statistics from the input have in common."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import numpy as np
from pydantic import Field

from normserve.errors import Problem
from normserve.kernels import Statistic, Statistics
from normserve.operators import rules
from normserve.operators.base import Activated, Arrays, Descriptors, Epsilon, Mistake, along_channels, widen
from normserve.operators.fields import Integer
from normserve.tensors import Descriptor, DType, Layout, shapes_agree

View = tuple[int, int, int, int]


class Statistical(Activated):
    family = Statistics
    statistic: ClassVar[Statistic] = Statistic.VARIANCE

    epsilon: Epsilon

    @abstractmethod
    def _check_shapes(self, tensors: Descriptors) -> Iterator[Problem]: ...

    @abstractmethod
    def _view(self, data: Descriptor) -> View:
        """The data as `[outer, rows, kept, columns]`, where each statistic covers the rows and columns."""

    def _spread(self, parameter: np.ndarray, rank: int, layout: Layout) -> np.ndarray:
        """gamma or beta, ready to broadcast over the data."""
        return parameter

    def check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        dtype = tensors["input"].dtype
        yield from self._check_shapes(tensors)
        yield from rules.check_epsilon(self.epsilon, dtype)
        yield from self.applied.check(dtype)

    def lower(self, tensors: Descriptors) -> Statistics:
        data = tensors["input"]
        outer, rows, kept, columns = self._view(data)
        parameter = tensors.get("gamma") or tensors.get("beta")
        repeat = kept * columns // (math.prod(parameter.shape) if parameter else 1)
        epilogue = self.applied.epilogue(data.dtype)
        return Statistics(data.dtype, self.statistic, outer, rows, kept, columns, repeat, self.epsilon, epilogue)

    def shift(self, values: Arrays, layout: Layout) -> np.ndarray | float:
        return self._spread(values["beta"], values["input"].ndim, layout) if "beta" in values else 0.0

    def mistakes(self, values: Arrays, layout: Layout) -> Iterator[Mistake]:
        yield from self._other_epsilon(self.epsilon, values, layout)
        if self.statistic is Statistic.NORM:
            code, message = (
                "epsilon_under_root",
                "The result fits sqrt(max(Σ x², epsilon)), as Arm Compute Library has.",
            )
        else:
            code, message = "epsilon_outside_root", "The result fits sqrt(var) + epsilon; add epsilon under the root."
        yield Mistake(code, message, partial(self._normalize, widen(values), layout, misplaced=True))
        yield from super().mistakes(values, layout)

    def _normalize(self, values: Arrays, layout: Layout, *, misplaced: bool = False) -> Arrays:
        data = values["input"]
        if data.size == 0:
            return {"output": data}
        x, reduced = data.reshape(self._view(Descriptor.of(data, layout))), (1, 3)
        if self.statistic is Statistic.VARIANCE:
            x = x - x[:, :1, :, :1]  # a constant row is then exactly 0
            x -= x.mean(reduced, keepdims=True)
        if self.statistic is Statistic.NORM:
            total = np.square(x).sum(reduced, keepdims=True)
            divisor = np.maximum(np.sqrt(total), math.sqrt(self.epsilon) if misplaced else self.epsilon)
        else:
            power = np.square(x).mean(reduced, keepdims=True)
            divisor = np.sqrt(power) + self.epsilon if misplaced else np.sqrt(power + self.epsilon)
        gamma = self._spread(values["gamma"], data.ndim, layout) if "gamma" in values else 1.0
        return {
            "output": self.applied.reference((x / divisor).reshape(data.shape) * gamma + self.shift(values, layout))
        }

    def _reference(self, values: Arrays, layout: Layout) -> Arrays:
        return self._normalize(values, layout)

    def _coefficients(self, parameters: Arrays, dtype: DType) -> np.ndarray:
        gamma, beta = parameters.get("gamma", np.ones(1)), parameters.get("beta", np.zeros(1))
        return np.stack(np.broadcast_arrays(*self.applied.absorb(gamma.ravel(), beta.ravel())))


class OverChannels(Statistical):
    """Statistics over groups of an item's channels, with gamma and beta for each channel."""

    def _grouped(self, data: Descriptor, groups: int) -> View:
        channels = data.shape[data.channel_axis]
        positions = math.prod(data.shape[1:]) // channels
        if data.layout is Layout.NCHW:
            return data.shape[0], 1, groups, channels // groups * positions
        return data.shape[0], positions, groups, channels // groups

    def _spread(self, parameter: np.ndarray, rank: int, layout: Layout) -> np.ndarray:
        return along_channels(parameter, rank, layout)

    def mistakes(self, values: Arrays, layout: Layout) -> Iterator[Mistake]:
        yield from super().mistakes(values, layout)
        yield from self._other_layout(values, layout)


class OverLastAxes(Statistical):
    """Statistics over the axes from `axis` on, with gamma and beta of those axes' shape."""

    axis: Integer = Field(-1, description="The first of the axes that are normalized; negative counts from the end.")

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
                    message += "; " + rules.REVERSED.format(list(data.shape[::-1]))
                yield Problem("shape_mismatch", field, message)
            elif field in tensors:
                wanted = tuple(map(max, wanted, shape))

    def _view(self, data: Descriptor) -> View:
        return math.prod(data.shape[: self.axis]), 1, 1, math.prod(data.shape[self.axis :])
