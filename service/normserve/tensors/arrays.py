"""Puts NumPy arrays into the memory layout that kernels need: C order, aligned, and in native byte order."""

from collections.abc import Callable
from ctypes import c_size_t

import numpy as np

CACHE_LINE = 64  # bytes

_DATA_FIELD = object.__basicsize__
_word_at = c_size_t.from_address


def address_of(array: np.ndarray) -> int:
    """The address of the array's first element.

    This reads the field that `PyArray_DATA` reads, whose place is fixed by NumPy's ABI. `array.ctypes.data` gives the
    same number, but takes as long as a small kernel.
    """
    return _word_at(id(array) + _DATA_FIELD).value


def aligned_bytes(nbytes: int) -> np.ndarray:
    """An uninitialized flat uint8 array that starts on a cache line, so that no vector of a kernel spans two lines."""
    memory = np.empty(nbytes + CACHE_LINE, np.uint8)
    start = -address_of(memory) % CACHE_LINE
    return memory[start : start + nbytes]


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
