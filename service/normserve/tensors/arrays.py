"""Puts NumPy arrays into the memory layout that kernels need: C order, aligned, and in native byte order."""

from collections.abc import Callable

import numpy as np


def is_contiguous(array: np.ndarray) -> bool:
    """Whether the array is in C order, aligned, and in the machine's byte order."""
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def as_contiguous(array: np.ndarray, reserve: Callable[[int], None]) -> np.ndarray:
    """Returns the array if it is contiguous, and otherwise a copy. `reserve` is called with the copy's size first."""
    if is_contiguous(array):
        return array
    reserve(array.nbytes)
    return array.astype(array.dtype.type, order="C")


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """A flat uint8 view of a contiguous array. Python's buffer protocol cannot take a bfloat16 array directly."""
    return array.reshape(-1).view(np.uint8)
