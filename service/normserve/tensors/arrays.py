"""The arrangement in memory that kernels need."""

from collections.abc import Callable

import numpy as np


def is_contiguous(array: np.ndarray) -> bool:
    """Whether it is in C order, aligned, and in the machine's byte order."""
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def as_contiguous(array: np.ndarray, reserve: Callable[[int], None]) -> np.ndarray:
    """The array itself, or a copy, whose size is passed to `reserve` first."""
    if is_contiguous(array):
        return array
    reserve(array.nbytes)
    return array.astype(array.dtype.type, order="C")


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The memory of a contiguous array as flat uint8, which bfloat16 needs to reach the buffer protocol."""
    return array.reshape(-1).view(np.uint8)
