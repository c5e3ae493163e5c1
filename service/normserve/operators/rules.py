"""Rules that several operators share. Each yields a problem for what is broken, and passes what is still open."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from normserve.errors import Problem
from normserve.tensors import OPEN, Descriptor, DType, extents_agree

_FLOAT32_MAX, _FLOAT32_TINY = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)


def check_number(field: str, value: float, dtype: DType | None = None, *, divisor: bool = False) -> Iterator[Problem]:
    """Finite, and if a kernel on `dtype` takes it, neither infinite there nor, for a divisor, lost."""
    if not math.isfinite(value):
        yield Problem("not_finite", field, f"{field} is {value}; it must be finite")
    elif (
        dtype is not None
        and dtype.compute is DType.FLOAT32
        and (abs(value) > _FLOAT32_MAX or (divisor and 0 < abs(value) < _FLOAT32_TINY))
    ):
        message = f"{field} is {value:g}, outside the range of float32, in which {dtype} is computed; use float64 data"
        yield Problem("out_of_range", field, message)


def check_epsilon(epsilon: float, dtype: DType | None = None) -> Iterator[Problem]:
    if epsilon < 0:
        yield Problem("out_of_range", "epsilon", f"epsilon is {epsilon:g}; it must not be negative")
    else:
        yield from check_number("epsilon", epsilon, dtype, divisor=True)


def check_gain(constants: Mapping[str, np.ndarray], epsilon: float, dtype: DType) -> Iterator[Problem]:
    """A constant gamma / sqrt(var + epsilon) exists, and fits the type that the kernel computes in."""
    if (var := constants.get("var")) is None or not 0 <= epsilon < math.inf:
        return
    with np.errstate(all="ignore"):
        spread = var.astype(np.float64) + epsilon
        gamma = constants["gamma"] if "gamma" in constants and constants["gamma"].shape == var.shape else 1.0
        gain = np.abs(gamma / np.sqrt(spread))
    if (bad := np.flatnonzero(~(spread > 0))).size:
        message = (
            f"var + epsilon ({epsilon:g}) must be positive, but is not in {bad.size} of {var.size} channels, "
            f"first at var[{bad[0]}]; check that mean and var are not swapped, or raise epsilon"
        )
        yield Problem("variance_not_positive", "var", message)
    elif dtype.compute is DType.FLOAT32 and (bad := np.flatnonzero(np.isfinite(gain) & (gain > _FLOAT32_MAX))).size:
        message = (
            f"gamma / sqrt(var + epsilon) is too large for float32 at var[{bad[0]}]; raise epsilon, or use float64"
        )
        yield Problem("out_of_range", "var", message)


def check_rank(field: str, tensor: Descriptor, least: int, purpose: str) -> Iterator[Problem]:
    if tensor.rank < least:
        message = f"{field} has rank {tensor.rank}, shape {list(tensor.shape)}, but needs {least} or more {purpose}"
        yield Problem("rank_mismatch", field, message)


def check_vectors(
    vectors: Mapping[str, Descriptor], channels: int, owner: str, would_fit: Mapping[int, str]
) -> Iterator[Problem]:
    """Each vector is 1-D with one value a channel. `would_fit` tells how other lengths would have been right."""
    first: tuple[str, int] | None = None
    for field, vector in vectors.items():
        if vector.rank != 1:
            message = f"{field} has shape {list(vector.shape)}, but must be 1-D with one value a channel"
            yield Problem("rank_mismatch", field, message)
        elif not extents_agree(length := vector.shape[0], channels):
            message = f"{field} has {length} values, but {owner}{would_fit.get(length, '')}"
            yield Problem("channel_mismatch", field, message)
        elif first and not extents_agree(length, first[1]):
            yield Problem("channel_mismatch", field, f"{field} has {length} values, but {first[0]} has {first[1]}")
        elif length != OPEN:
            first = first or (field, length)


REVERSED = (
    "the reversed shape {} would fit (shapes are outermost first; Arm Compute Library writes them innermost first)"
)


def check_channel_vectors(tensors: Mapping[str, Descriptor]) -> Iterator[Problem]:
    """All tensors but `input` have one value for each of its channels."""
    data = tensors["input"]
    axis, other, backwards = data.channel_axis, data.layout.other, data.shape[::-1]
    would_fit = {backwards[axis]: "; " + REVERSED.format(list(backwards))}
    if data.rank == 3 and data.shape[0] != OPEN:  # An open first extent is a batch, so none was left out.
        hint = (
            f"; the shape {[1, *backwards]} would fit, which is yours reversed, after a batch of 1 "
            "(Arm Compute Library writes shapes innermost first, and leaves out such a batch)"
        )
        would_fit.setdefault(backwards[0 if axis == 1 else -1], hint)
    swapped = data.shape[other.channel_axis(data.rank)]
    would_fit[swapped] = f'; "layout": "{other}" would fit' + would_fit.get(swapped, "")
    owner = f"input has {data.shape[axis]} channels (axis {axis}, {data.layout})"
    vectors = {field: tensor for field, tensor in tensors.items() if field != "input"}
    yield from check_vectors(vectors, data.shape[axis], owner, would_fit)


def check_axis(axis: int, data: Descriptor) -> Iterator[Problem]:
    if data.rank == 0:
        yield from check_rank("input", data, 1, "to have an axis")
    elif not -data.rank <= axis < data.rank:
        message = f"axis is {axis}, but input has rank {data.rank}; use {-data.rank} to {data.rank - 1}"
        yield Problem("out_of_range", "axis", message)
