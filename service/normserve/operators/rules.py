"""Validation rules that several operators share.

Each function yields a problem for each broken rule. A rule that depends on an open (dynamic) extent is not applied.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from normserve.errors import Problem
from normserve.tensors import OPEN, Descriptor, DType, Quantization, extents_agree, shapes_agree

FLOAT32_MAX, FLOAT32_TINY = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)


def check_number(field: str, value: float, dtype: DType | None = None, *, divisor: bool = False) -> Iterator[Problem]:
    """Checks that a number is finite.

    If a kernel for `dtype` computes with it in float32, it must not overflow there, and a divisor must not underflow.
    """
    if not math.isfinite(value):
        yield Problem("not_finite", field, f"{field} is {value}; it must be finite")
    elif (
        dtype is not None
        and dtype.compute is DType.FLOAT32
        and (abs(value) > FLOAT32_MAX or (divisor and 0 < abs(value) < FLOAT32_TINY))
    ):
        message = f"{field} is {value:g}, outside the range of float32, in which {dtype} is computed; use float64 data"
        yield Problem("out_of_range", field, message)


def check_epsilon(epsilon: float, dtype: DType | None = None) -> Iterator[Problem]:
    if epsilon < 0:
        yield Problem("out_of_range", "epsilon", f"epsilon is {epsilon:g}; it must not be negative")
    else:
        yield from check_number("epsilon", epsilon, dtype, divisor=True)


def check_gain(constants: Mapping[str, np.ndarray], epsilon: float, data: Descriptor) -> Iterator[Problem]:
    """Checks, if var is known, that gamma / sqrt(var + epsilon) is defined and fits the kernel's compute type."""
    if (var := constants.get("var")) is None or not 0 <= epsilon < math.inf:
        return
    with np.errstate(all="ignore"):
        spread = var.astype(np.float64) + epsilon
        gamma = constants["gamma"] if "gamma" in constants and constants["gamma"].shape == var.shape else 1.0
        gain = np.abs(gamma / np.sqrt(spread) * data.step)
    if (bad := np.flatnonzero(~(spread > 0))).size:
        message = (
            f"var + epsilon ({epsilon:g}) must be positive, but is not in {bad.size} of {var.size} channels, "
            f"first at var[{bad[0]}]; check that mean and var are not swapped, or raise epsilon"
        )
        yield Problem("variance_not_positive", "var", message)
    elif (bad := np.flatnonzero(np.isfinite(gain) & (gain > data.dtype.compute.highest))).size:
        formula = "gamma / sqrt(var + epsilon)" + (", times the input's scale," if data.quantization else "")
        message = f"{formula} is too large for float32 at var[{bad[0]}]; raise epsilon, or use float64"
        yield Problem("out_of_range", "var", message)


def check_rank(field: str, tensor: Descriptor, least: int, purpose: str) -> Iterator[Problem]:
    if tensor.rank < least:
        message = f"{field} has rank {tensor.rank}, shape {list(tensor.shape)}, but needs {least} or more {purpose}"
        yield Problem("rank_mismatch", field, message)


def check_vectors(
    vectors: Mapping[str, Descriptor], channels: int, expected: str, would_fit: Mapping[int, str]
) -> Iterator[Problem]:
    """Checks that each vector is 1-D with one value per channel.

    `expected` says where the channel count comes from. `would_fit` has advice to add for particular wrong lengths.
    """
    first: tuple[str, int] | None = None
    for field, vector in vectors.items():
        if vector.rank != 1:
            message = f"{field} has shape {list(vector.shape)}, but must be 1-D with one value per channel"
            yield Problem("rank_mismatch", field, message)
        elif not extents_agree(length := vector.shape[0], channels):
            message = f"{field} has {length} values, but {expected}{would_fit.get(length, '')}"
            yield Problem("channel_mismatch", field, message)
        elif first and not extents_agree(length, first[1]):
            yield Problem("channel_mismatch", field, f"{field} has {length} values, but {first[0]} has {first[1]}")
        elif length != OPEN:
            first = first or (field, length)


REVERSED_SHAPE_ADVICE = (
    "the reversed shape {} would fit (shapes are outermost first; Arm Compute Library writes them innermost first)"
)


def check_channel_vectors(tensors: Mapping[str, Descriptor]) -> Iterator[Problem]:
    """Checks that every tensor but `input` has one value for each channel of `input`."""
    data = tensors["input"]
    axis, other, backwards = data.channel_axis, data.layout.other, data.shape[::-1]
    would_fit = {backwards[axis]: "; " + REVERSED_SHAPE_ADVICE.format(list(backwards))}
    if data.rank == 3 and data.shape[0] != OPEN:  # If the first extent is open, it is the batch axis already.
        hint = (
            f"; the shape {[1, *backwards]} would fit, which is yours reversed, after a batch of 1 "
            "(Arm Compute Library writes shapes innermost first, and leaves out such a batch)"
        )
        would_fit.setdefault(backwards[0 if axis == 1 else -1], hint)
    swapped = data.shape[other.channel_axis(data.rank)]
    would_fit[swapped] = f'; "layout": "{other}" would fit' + would_fit.get(swapped, "")
    expected = f"input has {data.shape[axis]} channels (axis {axis}, {data.layout})"
    vectors = {field: tensor for field, tensor in tensors.items() if field != "input"}
    yield from check_vectors(vectors, data.shape[axis], expected, would_fit)


def check_axis(axis: int, data: Descriptor) -> Iterator[Problem]:
    if data.rank == 0:
        yield from check_rank("input", data, 1, "to have an axis")
    elif not -data.rank <= axis < data.rank:
        message = f"axis is {axis}, but input has rank {data.rank}; use {-data.rank} to {data.rank - 1}"
        yield Problem("out_of_range", "axis", message)


def check_float(field: str, tensor: Descriptor, reason: str) -> Iterator[Problem]:
    if tensor.dtype.is_integer:
        yield Problem("unsupported_dtype", field, f"{field} is {tensor.dtype}, but {reason}; send its real values")


def check_quantization(field: str, quantization: Quantization, dtype: DType) -> Iterator[Problem]:
    if not dtype.is_integer:
        message = f'{field} is for uint8 and int8, but the tensor is {dtype}; state its "dtype", or leave this out'
        yield Problem("unexpected_quantization", field, message)
        return
    scale, zero_point = quantization.scale, quantization.zero_point
    if not math.isfinite(scale):
        yield from check_number(f"{field}.scale", scale)
    elif scale <= 0:
        yield Problem("out_of_range", f"{field}.scale", f"{field}.scale is {scale:g}; it must be positive")
    elif not FLOAT32_TINY <= scale <= 1 / FLOAT32_TINY:
        message = (
            f"{field}.scale is {scale:g}, but {dtype} is computed in float32, which must hold it and its reciprocal; "
            f"use {FLOAT32_TINY:.3g} to {1 / FLOAT32_TINY:.2g}"
        )
        yield Problem("out_of_range", f"{field}.scale", message)
    if not dtype.lowest <= zero_point <= dtype.highest:
        message = f"{field}.zero_point is {zero_point}, but {dtype} holds {dtype.lowest:g} to {dtype.highest:g}"
        other = DType.INT8 if dtype is DType.UINT8 else DType.UINT8
        if other.lowest <= zero_point <= other.highest:
            message += f"; it would fit {other}"
        yield Problem("out_of_range", f"{field}.zero_point", message)


def check_conversion(dtype: DType, result: DType, quantization: Quantization | None) -> Iterator[Problem]:
    """Checks that an input of `dtype` can give an output of the dtype `result` with this quantization."""
    if (dtype is DType.FLOAT64) != (result is DType.FLOAT64):
        message = f"output_dtype is {result} and input is {dtype}, but either both are float64 or neither is"
        yield Problem("dtype_mismatch", "output_dtype", message)
    elif result.is_integer and quantization:
        yield from check_quantization("output_quantization", quantization, result)
    elif result.is_integer:
        message = f'output_quantization is required for an output of {result}: {{"scale": s, "zero_point": z}}'
        yield Problem("missing_field", "output_quantization", message)
    elif quantization:
        message = f"output_quantization is given, but the output is {result}; set output_dtype to uint8 or int8"
        yield Problem("unexpected_quantization", "output_quantization", message)


def check_residual(data: Descriptor, residual: Descriptor) -> Iterator[Problem]:
    if data.dtype.is_integer:
        message = f"a residual is added to floats only, but input is {data.dtype}; send the real values of both"
        yield Problem("unsupported_dtype", "residual", message)
    elif residual.dtype is not data.dtype:
        message = f"residual is {residual.dtype}, but input is {data.dtype}; they must have one dtype"
        yield Problem("dtype_mismatch", "residual", message)
    if residual.layout is not data.layout:
        message = f"residual is {residual.layout}, but input is {data.layout}; they must have one layout"
        yield Problem("layout_mismatch", "residual", message)
    if not shapes_agree(residual.shape, data.shape):
        message = f"residual has shape {list(residual.shape)}, but input has {list(data.shape)}; it is not broadcast"
        yield Problem("shape_mismatch", "residual", message)
