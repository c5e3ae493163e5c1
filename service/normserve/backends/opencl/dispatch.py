"""A dispatch is one call of a program: which code, how many work-items, and what arguments. No driver is needed."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from normserve.kernels import Kernel
from normserve.tensors import DType

VECTOR_BYTES = 16
MAX_LANES = 8
"""The most lanes in a vector. With more, neighbouring work-items would load coefficients from different cache lines."""
MAX_ELEMENTS = 2**30
"""The largest tensor. Kernels use 32-bit indices that can pass the tensor's end, and divide exactly only below 2^31."""


class Role(IntEnum):
    """An argument that is a buffer."""

    SOURCE = 0
    RESIDUAL = 1
    TARGET = 2
    SUM = 3
    TABLE = 4
    SCRATCH = 5


Arguments = tuple[Role | np.ndarray, ...]


@dataclass(frozen=True)
class GroupLimits:
    group: int
    """The most work-items in a group: a power of two."""
    local_bytes: int
    subnormals: bool = True
    """Whether float32 arithmetic keeps subnormal numbers, which OpenCL leaves optional."""

    def group_for(self, local_bytes_each: int) -> int:
        """The largest work-group that fits in local memory. It leaves 1 KiB, since a driver may keep arguments
        there.
        """
        return min(self.group, power_of_two_within((self.local_bytes - 1024) // local_bytes_each))


@dataclass(frozen=True)
class Structure:
    """Identifies a compiled program. Each field has only a few possible values, whatever the tensor's shape."""

    files: tuple[str, ...]
    """The .cl files to concatenate. The last one has the same name as the entry point."""
    macros: tuple[str, ...]
    dtype: DType
    output_dtype: DType
    lanes: int
    group: int
    """Work-items in a work-group."""
    depth: int = 1
    """Vectors for each work-item."""


@dataclass(frozen=True)
class Dispatch:
    """One call of a program. A program touches no memory if all its arguments are 0, which is how it is warmed up."""

    structure: Structure
    items: int
    arguments: Arguments
    scratch_bytes: int = 0


def vector_lanes(kernel: Kernel, *extents: int) -> int:
    """The lanes of the widest vector that cuts each extent evenly, and fits 16 bytes in the input and the output."""
    return math.gcd(MAX_LANES, VECTOR_BYTES // max(kernel.dtype.itemsize, kernel.output_dtype.itemsize), *extents)


def power_of_two_within(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1


def ceil_log2(count: int) -> int:
    return (count - 1).bit_length()


def uint(value: int) -> np.ndarray:
    return np.array([value], np.uint32)


def floats(*values: float) -> np.ndarray:
    return DType.FLOAT32.round(np.array(values, np.float64))


def quantization(kernel: Kernel) -> np.ndarray:
    return floats(kernel.conversion.multiplier, kernel.conversion.zero_point) if kernel.conversion else floats(1, 0)


def divisor(value: int) -> np.ndarray:
    """Granlund and Montgomery: n // value = (mul_hi(n, multiplier) + n) >> shift."""
    shift = ceil_log2(value)
    return np.array([value, 2**32 * (2**shift - value) // value + 1, shift, 0], np.uint32)
