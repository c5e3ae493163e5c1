"""Hypothesis strategies for random tensors, and for damaged copies of the files that hold them."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from normserve.codecs.limits import TensorLimits
from normserve.tensors import DType

LIMITS = TensorLimits()
seeded = settings(derandomize=True, deadline=None)

_TOKENS = [
    *(bytes([mark]) for mark in b"-0129 ,:()[]{}'\"\\<>\0\xff"),
    *(b"e999", b"9" * 20, b".0", b"null", b"true", b"True", b"NaN", b"Infinity", b"f2", b"F16", b"\r\n", b"--"),
]


@st.composite
def tensors(draw, dtypes=tuple(DType)):
    """An array of arbitrary bit patterns, of rank 0 to 4, which may be empty."""
    dtype = draw(st.sampled_from(dtypes))
    shape = draw(st.lists(st.sampled_from([2, 1, 3, 2, 3, 0]), max_size=4))
    noise = np.random.default_rng(draw(st.integers(0, 2**32))).bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(noise, dtype.numpy).reshape(shape)


@st.composite
def mutated(draw, files):
    """A file with a few bytes replaced, inserted, removed or cut off."""
    data = draw(files)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        new = draw(st.sampled_from(_TOKENS) | st.binary(max_size=2))
        data = data[:at] + new + data[at + draw(st.sampled_from([len(new), len(new), 0, 1, len(data)])) :]
    return data


def body(data, misalign=0):
    """`data` as the server holds it: a slice of a larger buffer, with an earlier request's bytes around it."""
    pool = np.full(len(data) + 256, 0x41, np.uint8)
    start = -pool.ctypes.data % 64 + misalign
    pool[start : start + len(data)] = np.frombuffer(data, np.uint8)
    return pool[start : start + len(data)]


def assert_same(actual, expected):
    """Asserts that the arrays are equal bit for bit, and that the result is contiguous as kernels need."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()
    assert actual.flags.c_contiguous
    assert actual.dtype.isnative
    assert actual.size == 0 or actual.ctypes.data % actual.itemsize == 0
