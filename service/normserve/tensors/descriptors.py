"""Shapes, layouts and descriptors. A descriptor holds everything about a tensor except its values."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from normserve import messages
from normserve.tensors.dtypes import UNSCALED, Choice, DType, Quantization

OPEN = -1
"""Stands in a shape for a dynamic dimension, whose extent each run chooses."""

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
    """A tensor's shape, dtype, layout and quantization. The shape lists the outermost dimension first."""

    shape: Shape
    dtype: DType = DType.FLOAT32
    layout: Layout = Layout.NCHW
    quantization: Quantization | None = None
    """Only an integer tensor can have one. With None, each element stands for its own value."""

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
    def is_planar(self) -> bool:
        """Whether the tensor is NCHW with two or more spatial axes. A caller may store such a tensor channels-last."""
        return self.layout is Layout.NCHW and len(self.shape) >= 4

    @property
    def size(self) -> int:
        """The number of elements, with each open extent taken as 1."""
        return abs(math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def step(self) -> float:
        """The quantization scale: the difference between the real values of two adjacent integers."""
        return (self.quantization or UNSCALED).scale

    def to_real(self, elements: np.ndarray) -> np.ndarray:
        """Dequantizes the elements of an integer tensor. A float tensor's elements are returned unchanged."""
        return (self.quantization or UNSCALED).dequantize(elements) if self.dtype.is_integer else elements

    def from_real(self, values: np.ndarray) -> np.ndarray:
        """Rounds real values to this tensor's dtype, and quantizes them if that is an integer type."""
        if self.dtype.is_integer:
            return (self.quantization or UNSCALED).quantize(values, self.dtype)
        return self.dtype.round(values)

    def to_json(self) -> messages.DescriptorJson:
        described = messages.DescriptorJson(shape=list(self.shape), dtype=self.dtype.value, layout=self.layout.value)
        if self.quantization:
            described["quantization"] = {"scale": self.quantization.scale, "zero_point": self.quantization.zero_point}
        return described


def extents_agree(one: int, other: int) -> bool:
    """Whether two extents can be equal at run time. An open extent agrees with any other."""
    return one == other or OPEN in (one, other)


def shapes_agree(one: Shape, other: Shape) -> bool:
    return len(one) == len(other) and all(map(extents_agree, one, other))


def ceil_div(count: int, size: int) -> int:
    """`count / size`, rounded up: how many pieces of `size` it takes to hold `count`."""
    return -(-count // size)


def span(shape: Shape) -> int:
    """The number of elements, counting each empty or open axis as 1.

    Size limits apply to this number, because an empty tensor can still be costly: `[10**9, 0]` is 10⁹ lists in JSON.
    """
    return math.prod([extent for extent in shape if extent > 1])
