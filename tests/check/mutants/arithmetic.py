"""Correct steps in float32 that the kernels share, so that a wrong kernel spells out little but its mistake."""

import numpy as np
from numpy.lib.stride_tricks import as_strided


def f32(array):
    return np.ascontiguousarray(array, dtype=np.float32)


def row_sum(x):
    return x.sum(-1, keepdims=True)


def row_mean(x):
    return x.mean(-1, keepdims=True)


def sequential_sum(x):
    """Adds each row's values one by one, rounding every partial sum to the dtype of `x`."""
    return np.add.accumulate(x, axis=-1, dtype=x.dtype)[..., -1:]


def centered(x):
    return x - row_mean(x)


def standardized(x, epsilon):
    """Gives each row a mean of 0 and a variance of 1."""
    deviation = centered(x)
    return deviation / np.sqrt(row_mean(deviation**2) + epsilon)


def rms_scaled(x, epsilon):
    return x / np.sqrt(row_mean(x * x) + epsilon)


def affine(normalized, gamma, beta, dtype):
    return (normalized * f32(gamma) + f32(beta)).astype(dtype)


def channel_affine(normalized, gamma, beta, like):
    """Gives `normalized` the NCHW shape and dtype of `like`, with each channel's gamma and beta applied."""
    return affine(normalized.reshape(like.shape), per_channel(gamma), per_channel(beta), like.dtype)


def per_channel(values):
    """Shapes a vector to broadcast over NCHW."""
    return f32(values).reshape(-1, 1, 1)


def along(values, axis, rank):
    """Shapes a vector to broadcast along one axis of a tensor of this rank."""
    shape = [1] * rank
    shape[axis] = -1
    return values.reshape(shape)


def as_groups(input, groups):
    """Reshapes NCHW to [items, groups, values], so that one statistic covers a row."""
    return f32(input).reshape(len(input), groups, -1)


def as_planes(input):
    return as_groups(input, input.shape[1])


def round_up(count, multiple):
    return -(-count // multiple) * multiple


def padded(x, multiple, mode="constant"):
    """Pads each row at its end, with zeros by default, to a multiple of this width."""
    extra = -x.shape[-1] % multiple
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)], mode)


def window_sum(x, before, after, axis=1, mode="constant"):
    """Sums each element with its neighbours along an axis. By default, positions outside the tensor add 0."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (before, after)
    extended = np.moveaxis(np.pad(x, widths, mode), axis, 0)
    total = sum(extended[start : start + x.shape[axis]] for start in range(before + after + 1))
    return np.moveaxis(total, 0, axis)


def memory(array, first, count):
    """Views `count` elements from index `first` of a contiguous array, with no bounds check, as a C pointer does."""
    bits = array.reshape(-1).view(f"u{array.itemsize}")
    return as_strided(bits, (first + count,), (array.itemsize,))[first:].view(array.dtype)
