"""Shapes, layouts, and the descriptor that says all about a tensor but its values."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from normserve import messages
from normserve.tensors.choice import Choice
from normserve.tensors.dtypes import DType
from normserve.tensors.quantization import UNSCALED, Quantization

OPEN = -1
"""An extent that is chosen at run time."""

Shape = tuple[int, ...]


class Layout(Choice):
    NCHW = "NCHW"
    NHWC = "NHWC"

    def channel_axis(self, rank: int) -> int:
        return 1 if self is Layout.NCHW else rank - 1

    @property
    def other(self) -> "Layout":
        return Layout.NHWC if self is Layout.NCHW else Layout.NCHW


@dataclass(frozen=True)
class Descriptor:
    """All about a tensor but its values. The shape is outermost first."""

    shape: Shape
    dtype: DType = DType.FLOAT32
    layout: Layout = Layout.NCHW
    quantization: Quantization | None = None
    """Only for an integer type, and optional there."""

    @classmethod
    def of(cls, array: np.ndarray, layout: Layout = Layout.NCHW) -> Self:
        return cls(array.shape, DType.of(array), layout)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def channel_axis(self) -> int:
        return self.layout.channel_axis(self.rank)

    @property
    def size(self) -> int:
        """The number of elements, with each open extent taken as 1."""
        return abs(math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def step(self) -> float:
        """How much the real value grows when an element grows by 1."""
        return (self.quantization or UNSCALED).scale

    def to_real(self, elements: np.ndarray) -> np.ndarray:
        """The values that its elements stand for. Floats stand for themselves."""
        return (self.quantization or UNSCALED).dequantize(elements) if self.dtype.is_integer else elements

    def from_real(self, values: np.ndarray) -> np.ndarray:
        """The nearest elements to real values."""
        if self.dtype.is_integer:
            return (self.quantization or UNSCALED).quantize(values, self.dtype)
        return self.dtype.round(values)

    def to_json(self) -> messages.Descriptor:
        described = messages.Descriptor(shape=list(self.shape), dtype=self.dtype.value, layout=self.layout.value)
        if self.quantization:
            described["quantization"] = {"scale": self.quantization.scale, "zero_point": self.quantization.zero_point}
        return described


def extents_agree(one: int, other: int) -> bool:
    return one == other or OPEN in (one, other)


def shapes_agree(one: Shape, other: Shape) -> bool:
    return len(one) == len(other) and all(map(extents_agree, one, other))


def ceil_div(count: int, size: int) -> int:
    """`count / size`, rounded up: how many pieces of `size` it takes to hold `count`."""
    return -(-count // size)


def span(shape: Shape) -> int:
    """The element count with empty and open axes taken as 1. Limits bound this: `[10**9, 0]` is 10⁹ lists in JSON."""
    return math.prod([extent for extent in shape if extent > 1])
