"""Kernels that are wrong only for large shapes, integers or a calling convention, and some further wrong formulas."""

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

from tests.check.mutants.arithmetic import (
    affine,
    as_groups,
    centered,
    channel_affine,
    f32,
    padded,
    per_channel,
    rms_scaled,
    row_mean,
    row_sum,
    standardized,
)
from tests.check.mutants.registry import mutant

RMS, LAYER = "rms_normalization", "layer_normalization"
BATCH, INSTANCE, GROUP = "batch_normalization", "instance_normalization", "group_normalization"
QUICK = {"max_elements": 2**15}
"""The large shapes take most of a check's time, and few of these mistakes need them."""


def rms(input, gamma, epsilon):
    return (rms_scaled(f32(input), epsilon) * f32(gamma)).astype(input.dtype)


def layer(input, gamma, beta, epsilon):
    return affine(standardized(f32(input), epsilon), gamma, beta, input.dtype)


def strided(array, strides=None, shape=None):
    """Views the memory at an array's address with other strides in bytes, by default those of a contiguous array."""
    shape = shape or array.shape
    strides = strides or np.empty(shape, array.dtype).strides
    return as_strided(array.view(f"u{array.itemsize}"), shape, strides).view(array.dtype)


def is_aligned(*arrays):
    return all(array.ctypes.data % 16 == 0 for array in arrays)


def aligned_down(array):
    """What a vector load reads if it ignores the lowest bits of the address."""
    before = array.ctypes.data % 16 // array.itemsize
    return strided(strided(array, (-array.itemsize,), (before + 1,))[before:], shape=array.shape)


def truncated(x, dtype):
    if dtype == ml_dtypes.bfloat16:
        return (f32(x).view(np.uint32) >> 16).astype(np.uint16).view(dtype)
    nearest = x.astype(dtype)
    return np.where(np.abs(nearest) > np.abs(x), np.nextafter(nearest, dtype.type(0)), nearest)


def lane_total(squares, lanes, dtype):
    """Sums in 32-bit lanes, and adds the lanes in 64 bits."""
    by_lane = padded(squares.astype(dtype), lanes).reshape(*squares.shape[:-1], -1, lanes)
    return row_sum(by_lane.sum(-2, dtype=dtype).astype(np.int64))


@mutant(RMS, "bfloat16", "tail_not_summed")
def prefill_sums_one_block(input, gamma, epsilon):
    """Takes smaller blocks when there are many rows, but still gives each thread only eight values."""
    x = f32(input)
    summed = x[:, :2048] if len(x) >= 256 else x
    return (x / np.sqrt(row_sum(summed**2) / x.shape[1] + epsilon) * f32(gamma)).astype(input.dtype)


@mutant(LAYER, "float16", "not_written")
def wide_rows_in_whole_tiles(input, gamma, beta, epsilon, output):
    """Its path for many wide rows takes four at a time, and drops those that are left over."""
    rows = len(input) // 4 * 4 if len(input) > 200 and input.shape[1] > 512 else len(input)
    output[:rows] = layer(input[:rows], gamma, beta, epsilon)


@mutant(GROUP, "float16", None)
def large_groups_share_a_workspace(input, gamma, beta, epsilon, groups):
    """Its path for many large groups keeps the variances of only one item."""
    x = centered(as_groups(input, groups))
    variance = row_mean(x * x)
    variance = variance[:1] if groups >= 32 and x.shape[-1] > 8192 else variance
    return channel_affine(x / np.sqrt(variance + epsilon), gamma, beta, input)


@mutant(RMS, "bfloat16", "ignores_strides", with_="strides", **QUICK)
def rows_taken_as_contiguous(input, gamma, epsilon):
    return rms(strided(input), gamma, epsilon)


@mutant(LAYER, "float32", "ignores_strides", with_="strides", **QUICK)
def only_the_row_stride_is_used(input, gamma, beta, epsilon):
    return layer(strided(input, (input.strides[0], input.itemsize)), gamma, beta, epsilon)


@mutant(RMS, "float16", "ignores_strides", with_="strides")
def output_written_with_the_inputs_strides(input, gamma, epsilon, output):
    strided(output, input.strides)[...] = rms(input, gamma, epsilon)


@mutant(RMS, "float32", "ignores_strides", with_="strides", **QUICK)
def output_taken_as_contiguous(input, gamma, epsilon, output):
    strided(output)[...] = rms(input, gamma, epsilon)


@mutant(RMS, "float16", "ignores_strides", with_="strides", **QUICK)
def residual_read_with_the_inputs_strides(input, residual, gamma, epsilon):
    total = input + strided(residual, input.strides)
    return rms(total, gamma, epsilon), total


@mutant(RMS, "bfloat16", "ignores_strides", with_="strides,higher-rank", **QUICK)
def heads_taken_as_evenly_spaced_rows(input, gamma, epsilon):
    """Has one row stride for all leading axes, which fails for the heads of a fused QKV buffer."""
    rows = strided(input, input.strides[-2:], (input.size // gamma.size, gamma.size))
    return rms(rows, gamma, epsilon).reshape(input.shape)


@mutant(GROUP, "float32", "ignores_strides", with_="strides", **QUICK)
def channels_last_view_taken_as_planar(input, gamma, beta, epsilon, groups):
    x = strided(input) if input.strides[1] == input.itemsize else input
    return channel_affine(standardized(as_groups(x, groups), epsilon), gamma, beta, input)


@mutant(LAYER, "bfloat16", None, with_="strides", **QUICK)
def strided_fallback_is_less_accurate(input, gamma, beta, epsilon):
    """Reads the right elements, so it does not ignore strides."""
    x = standardized(f32(input), epsilon)
    return affine(x if input.flags.c_contiguous else x * 1.015, gamma, beta, input.dtype)


@mutant(RMS, "float16", "crash", with_="strides", **QUICK)
def refuses_strided_rows(input, gamma, epsilon):
    assert input.flags.c_contiguous
    return rms(input, gamma, epsilon)


@mutant(RMS, "bfloat16", "ignores_leading_axes", with_="higher-rank", **QUICK)
def rows_counted_on_the_first_axis(input, gamma, epsilon, output):
    rows = input.reshape(-1, gamma.size)[: len(input)]
    output.reshape(-1, gamma.size)[: len(input)] = rms(rows, gamma, epsilon)


@mutant(LAYER, "float32", "ignores_leading_axes", with_="higher-rank", **QUICK)
def heads_normalized_together(input, gamma, beta, epsilon):
    """Takes everything after batch and tokens for one row."""
    x = input.reshape(*input.shape[:2], -1) if input.ndim > 3 else input
    return affine(standardized(x, epsilon).reshape(input.shape), gamma, beta, input.dtype)


@mutant(RMS, "float16", "needs_alignment", with_="unaligned", **QUICK)
def vector_loads_round_the_address_down(input, gamma, epsilon):
    return rms(aligned_down(input), gamma, epsilon)


@mutant(RMS, "bfloat16", "needs_alignment", with_="unaligned", **QUICK)
def gammas_address_is_not_tested(input, gamma, epsilon):
    return rms(input, aligned_down(gamma) if is_aligned(input) and gamma.size % 8 == 0 else gamma, epsilon)


@mutant(LAYER, "float32", "needs_alignment", also=("crash",), with_="unaligned", **QUICK)
def vector_stores_fault(input, gamma, beta, epsilon, output):
    if is_aligned(input, gamma, beta) and not is_aligned(output):
        raise RuntimeError("misaligned address")
    output[...] = layer(input, gamma, beta, epsilon)


@mutant(LAYER, "float32", "unsafe_in_place", with_="in-place", **QUICK)
def output_holds_the_squares(input, gamma, beta, epsilon, output):
    mean = row_mean(input)
    output[...] = (input - mean) ** 2
    output[...] = affine((input - mean) / np.sqrt(row_mean(output) + epsilon), gamma, beta, input.dtype)


@mutant(RMS, "float32", "unsafe_in_place", with_="conventions", **QUICK)
def residual_added_again_after_the_sum_is_stored(input, residual, gamma, epsilon, output, sum):
    sum[...] = input + residual
    output[...] = rms(input + residual, gamma, epsilon)


@mutant(RMS, "float16", "out_of_bounds", with_="empty", **QUICK)
def always_writes_one_row(input, gamma, epsilon, output):
    """Has a do-while loop over the rows."""
    strided(output, shape=(max(len(input), 1), gamma.size))[...] = rms(input, gamma, epsilon) if len(input) else 0


@mutant(LAYER, "float32", "crash", with_="empty", **QUICK)
def divides_by_the_row_count(input, gamma, beta, epsilon):
    width = input.size // len(input)
    return layer(input.reshape(-1, width), gamma, beta, epsilon)


@mutant(RMS, "bfloat16", None, with_="float32-parameters", **QUICK)
def gamma_read_as_the_inputs_dtype(input, gamma, epsilon):
    return rms(input, gamma.view(input.dtype)[: gamma.size], epsilon)


@mutant(LAYER, "float16", None, with_="float32-parameters", **QUICK)
def output_promoted_to_gammas_dtype(input, gamma, beta, epsilon):
    return affine(standardized(f32(input), epsilon), gamma, beta, gamma.dtype)


def rms_in_parts(input, gamma, epsilon, parts):
    x = f32(input)
    total = row_sum(padded(x * x, parts).reshape(len(x), -1, parts).sum(1))
    return (x / np.sqrt(total / gamma.size + epsilon) * f32(gamma)).astype(input.dtype)


@mutant(RMS, "bfloat16", "batch_variant", with_="batch-invariance")
def block_size_follows_the_row_count(input, gamma, epsilon):
    return rms_in_parts(input, gamma, epsilon, 1024 if len(input) < 256 else 32)


@mutant(RMS, "float32", "batch_variant", with_="batch-invariance", **QUICK)
def a_single_row_is_split(input, gamma, epsilon):
    return rms_in_parts(input, gamma, epsilon, 64 if len(input) == 1 else 8)


@mutant(RMS, "bfloat16", "truncated_store")
def llama_with_truncating_casts(input, gamma, epsilon):
    return truncated(f32(truncated(rms_scaled(f32(input), epsilon), input.dtype)) * f32(gamma), input.dtype)


@mutant(LAYER, "float16", "truncated_store", **QUICK)
def stored_towards_zero(input, gamma, beta, epsilon):
    return truncated(affine(standardized(f32(input), epsilon), gamma, beta, np.float32), input.dtype)


@mutant(RMS, "bfloat16", "truncated_store", **QUICK)
def sum_truncated(input, residual, gamma, epsilon):
    total = truncated(f32(input) + f32(residual), input.dtype)
    return rms(total, gamma, epsilon), total


@mutant(BATCH, "bfloat16", "truncated_store", **QUICK)
def batch_keeps_the_upper_half(input, mean, var, gamma, beta, epsilon):
    scale = per_channel(gamma) / np.sqrt(per_channel(var) + epsilon)
    return truncated((f32(input) - per_channel(mean)) * scale + per_channel(beta), input.dtype)


@mutant(RMS, "bfloat16", "sum_for_mean")
def squares_not_averaged(input, gamma, epsilon):
    x = f32(input)
    return (x / np.sqrt(row_sum(x * x) + epsilon) * f32(gamma)).astype(input.dtype)


@mutant(INSTANCE, "float32", "sum_for_mean", **QUICK)
def welfords_sum_taken_for_the_variance(input, gamma, beta, epsilon):
    x = centered(as_groups(input, input.shape[1]))
    return channel_affine(x / np.sqrt(row_sum(x * x) + epsilon), gamma, beta, input)


@mutant(LAYER, "float16", "epsilon_as_floor", **QUICK)
def variance_clamped_to_epsilon(input, gamma, beta, epsilon):
    x = centered(f32(input))
    return affine(x / np.sqrt(np.maximum(row_mean(x * x), epsilon)), gamma, beta, input.dtype)


@mutant(BATCH, "float32", "epsilon_as_floor", **QUICK)
def running_variance_clamped(input, mean, var, gamma, beta, epsilon):
    x = (input - per_channel(mean)) / np.sqrt(np.maximum(per_channel(var), epsilon))
    return channel_affine(x, gamma, beta, input)


@mutant(GROUP, "bfloat16", "parameters_per_group", **QUICK)
def parameters_loaded_once_for_each_group(input, gamma, beta, epsilon, groups):
    size = len(gamma) // groups
    gamma, beta = (np.repeat(each[::size], size) for each in (gamma, beta))
    return channel_affine(standardized(as_groups(input, groups), epsilon), gamma, beta, input)


@mutant(INSTANCE, "uint8", "integer_overflow")
def plane_summed_in_16_unsigned_lanes(input, gamma, beta, epsilon):
    q = input.reshape(*input.shape[:2], -1).astype(np.int64)
    mean = row_mean(q)
    variance = lane_total(q * q, 16, np.uint32) / q.shape[-1] - mean * mean
    x = (q - mean) / np.sqrt(np.maximum(variance, 0) + epsilon)
    return channel_affine(x, gamma, beta, np.empty(input.shape, np.float32))


@mutant(INSTANCE, "uint8", "integer_overflow")
def plane_summed_in_one_int32(input, quantization, gamma, beta, epsilon):
    q, scale = input.reshape(*input.shape[:2], -1).astype(np.int64), quantization["scale"]
    variance = np.maximum(lane_total(q * q, 1, np.int32) / q.shape[-1] - row_mean(q) ** 2, 0) * scale**2
    return channel_affine(centered(q) * scale / np.sqrt(variance + epsilon), gamma, beta, f32(input))


@mutant(RMS, "int8", "integer_overflow")
def row_summed_in_16_signed_lanes(input, quantization, gamma, epsilon):
    q, scale = input.astype(np.int64) - quantization["zero_point"], quantization["scale"]
    return f32(q * scale / np.sqrt(lane_total(q * q, 16, np.int32) * scale**2 / gamma.size + epsilon) * gamma)


@mutant(RMS, "uint8", None)
def huge_row_summed_in_part(input, gamma, epsilon):
    """Loses a part of its sum on the same case as an overflow does, but not a multiple of 2³²."""
    x = input.astype(np.float64)
    return f32(x / np.sqrt(row_sum(x[:, : 2**20] ** 2) / gamma.size + epsilon) * gamma)


@mutant(LAYER, "uint8", "integer_overflow")
def wrapped_variance_made_positive(input, gamma, beta, epsilon):
    q = input.astype(np.int64)
    variance = np.abs(lane_total(q * q, 8, np.uint32) / gamma.size - row_mean(q) ** 2)
    return affine(centered(q) / np.sqrt(variance + epsilon), gamma, beta, np.float32)


@mutant(RMS, "uint8", "integer_overflow", **QUICK)
def zero_point_subtracted_in_uint8(input, quantization, gamma, epsilon):
    return rms(f32(input - np.uint8(quantization["zero_point"])) * quantization["scale"], gamma, epsilon)


@mutant(BATCH, "int8", "integer_overflow", **QUICK)
def zero_point_subtracted_in_int8(input, quantization, mean, var, epsilon):
    x = f32(input - np.int8(quantization["zero_point"])) * quantization["scale"]
    return (x - per_channel(mean)) / np.sqrt(per_channel(var) + epsilon)
