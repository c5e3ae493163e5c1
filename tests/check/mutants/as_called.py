"""Kernels that go wrong only in the way they are called, or at the shapes of real models, and sound ones like them.

They were written from the manual and from public bug reports, without a look at the cases or at the search for hints.
Where a kernel would use a pointer, `load` and `store` address the memory behind a NumPy array.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tests.check.mutants.registry import Kernel, mutant, register

F32 = np.float32
LAYER, RMS, L2 = "layer_normalization", "rms_normalization", "l2_normalization"
GROUP, INSTANCE = "group_normalization", "instance_normalization"
GITHUB = "https://github.com/"
SMALL = {"max_elements": 20_000}
"""These options keep the test quick for a kernel whose mistake does not depend on the size."""

SOUND_AS_CALLED: list[Kernel] = []


def sound(operator, dtype, verdict="right", **options):
    return register(SOUND_AS_CALLED, operator, dtype, options, verdict=verdict)


def load(array, strides):
    """Returns a view of `array`'s memory with other strides, which are counted in elements."""
    return as_strided(array, array.shape, [stride * array.itemsize for stride in strides])


def store(array, strides, values):
    load(array, strides)[...] = values


def strides_of(array):
    return [stride // array.itemsize for stride in array.strides]


def rows_of(array):
    return np.ascontiguousarray(array, F32)


def inverse_rms(x, epsilon):
    return 1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + F32(epsilon))


def rms(input, gamma, epsilon):
    x = rows_of(input)
    return x * inverse_rms(x, epsilon) * gamma.astype(F32)


def standardize(x, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    return centred * inverse_rms(centred, epsilon)


def layer(input, gamma, beta, epsilon):
    return standardize(rows_of(input), epsilon) * gamma.astype(F32) + beta.astype(F32)


def per_channel(normalized, shape, gamma, beta):
    return normalized.reshape(shape) * gamma.astype(F32)[:, None, None] + beta.astype(F32)[:, None, None]


def by_group(input, groups):
    return rows_of(input).reshape(len(input), groups, -1)


def sum_in_lanes(x, lanes, dtype=F32):
    """Returns the partial sums of each row, where lane i takes the elements i, i + lanes, and so on."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % lanes)])
    return padded.reshape(*x.shape[:-1], padded.shape[-1] // lanes, lanes).sum(-2, dtype=dtype)


def rms_in_lanes(input, gamma, epsilon, lanes):
    x = rows_of(input)
    mean_square = sum_in_lanes(x * x, lanes).sum(-1, keepdims=True) / F32(x.shape[-1])
    return (x / np.sqrt(mean_square + F32(epsilon)) * gamma.astype(F32)).astype(input.dtype)


def truncate(values, dtype):
    """Converts float32 to a half type by rounding towards zero."""
    nearest = values.astype(dtype)
    too_large = np.abs(nearest.astype(F32)) > np.abs(values)
    return (nearest.view(np.uint16) - too_large.astype(np.uint16)).view(dtype)


# Strides


@mutant(RMS, "float16", "ignores_strides", with_="strides", source=GITHUB + "ModelTC/LightLLM/issues/1467", **SMALL)
def second_pass_assumes_unit_column_stride(input, gamma, epsilon):
    values = load(input, [strides_of(input)[0], 1]).astype(F32)
    return (values * inverse_rms(rows_of(input), epsilon) * gamma.astype(F32)).astype(input.dtype)


@mutant(LAYER, "float32", "ignores_strides", with_="strides", source=GITHUB + "NVIDIA/TensorRT-LLM/pull/4982", **SMALL)
def output_rows_are_taken_as_packed(input, gamma, beta, epsilon, output):
    store(output, [output.shape[1], 1], layer(input, gamma, beta, epsilon))


@mutant(
    RMS,
    "bfloat16",
    "ignores_strides",
    with_=["strides", "higher-rank"],
    source=GITHUB + "sgl-project/sgl-kernel-xpu/issues/169",
    **SMALL,
)
def heads_of_a_split_are_flattened_with_one_stride(input, gamma, epsilon):
    if input.ndim > 2 and input.strides[-1] == input.itemsize and input.strides[-2] == input.shape[-1] * input.itemsize:
        input = as_strided(input, input.shape, np.empty(input.shape, input.dtype).strides)
    return rms(input, gamma, epsilon).astype(input.dtype)


# Higher rank


@mutant(RMS, "float32", "ignores_leading_axes", also=["not_written"], with_="higher-rank", **SMALL)
def grid_covers_only_the_first_axis(input, gamma, epsilon, output):
    rows, width = len(input), input.shape[-1]
    output.reshape(-1, width)[:rows] = rms(input.reshape(-1, width)[:rows], gamma, epsilon)


@mutant(
    LAYER, "float16", "ignores_leading_axes", with_="higher-rank", source=GITHUB + "Samsung/ONE/pull/14218", **SMALL
)
def fourth_axis_is_left_out_of_the_offset(input, gamma, beta, epsilon):
    if input.ndim == 4:
        input = np.broadcast_to(input[:1], input.shape)
    return layer(input, gamma, beta, epsilon).astype(input.dtype)


# Alignment


@mutant(
    RMS,
    "bfloat16",
    "needs_alignment",
    also=["crash"],
    with_="unaligned",
    source=GITHUB + "NVIDIA/TransformerEngine/pull/490",
    **SMALL,
)
def only_the_input_is_tested_for_alignment(input, gamma, epsilon):
    if input.ctypes.data % 16 == 0 and input.shape[1] % 8 == 0 and gamma.ctypes.data % 16:
        raise RuntimeError("misaligned address")
    return rms(input, gamma, epsilon).astype(input.dtype)


@mutant(
    RMS,
    "float32",
    "needs_alignment",
    with_="unaligned",
    source=GITHUB + "vllm-project/vllm-xpu-kernels/pull/131",
    **SMALL,
)
def elements_before_the_first_vector_are_not_summed(input, gamma, epsilon):
    head = -input.ctypes.data % 16 // input.itemsize
    squares = np.square(input[:, head:]).sum(-1, keepdims=True)
    return input / np.sqrt(squares / F32(input.shape[1]) + F32(epsilon)) * gamma


# In place


@mutant(LAYER, "float32", "unsafe_in_place", with_="in-place", source=GITHUB + "ggml-org/llama.cpp/pull/24305", **SMALL)
def output_is_scratch_for_the_squares(input, gamma, beta, epsilon, output):
    mean = input.mean(-1, keepdims=True)
    output[...] = np.square(input - mean)
    output[...] = (input - mean) / np.sqrt(output.mean(-1, keepdims=True) + F32(epsilon)) * gamma + beta


@mutant(RMS, "float16", "unsafe_in_place", with_="in-place")
def each_block_of_a_wide_row_sums_the_row_again(input, gamma, epsilon, output):
    for start in range(0, input.shape[1], 4096):
        block = slice(start, start + 4096)
        x = rows_of(input)
        output[:, block] = x[:, block] * inverse_rms(x, epsilon) * gamma[block].astype(F32)


@mutant(RMS, "float32", "unsafe_in_place", with_=["in-place", "residual"], **SMALL)
def residual_is_added_again_after_the_sum_is_stored(input, residual, gamma, epsilon, output, sum):
    scale = inverse_rms(input + residual, epsilon)
    sum[...] = input + residual
    output[...] = (input + residual) * scale * gamma


# No rows


@mutant(LAYER, "float32", "crash", with_="empty", source=GITHUB + "pytorch/pytorch/pull/28614", **SMALL)
def launches_a_grid_of_no_blocks(input, gamma, beta, epsilon):
    if not len(input):
        raise RuntimeError("invalid configuration argument")
    return layer(input, gamma, beta, epsilon)


@mutant(RMS, "float32", "out_of_bounds", with_="empty", **SMALL)
def first_row_is_stored_before_the_count_is_tested(input, gamma, epsilon, output):
    output[...] = rms(input, gamma, epsilon)
    if not len(input):
        as_strided(output, [4], [output.itemsize])[...] = 0


# Float32 parameters


@mutant(RMS, "bfloat16", None, with_="float32-parameters", source=GITHUB + "sgl-project/sglang/issues/32807", **SMALL)
def gamma_is_read_in_the_type_of_the_data(input, gamma, epsilon):
    return rms(input, gamma.view(input.dtype)[: len(gamma)], epsilon).astype(input.dtype)


@mutant(LAYER, "float16", None, with_="float32-parameters", **SMALL)
def output_is_promoted_to_the_type_of_gamma(input, gamma, beta, epsilon):
    return layer(input, gamma, beta, epsilon).astype(np.result_type(input, gamma))


# Batch invariance


@mutant(RMS, "bfloat16", "batch_variant", with_="batch-invariance", source=GITHUB + "vllm-project/vllm/pull/48272")
def block_size_shrinks_from_256_rows(input, gamma, epsilon):
    return rms_in_lanes(input, gamma, epsilon, 1024 if len(input) < 256 else 256)


@mutant(RMS, "float32", "batch_variant", with_="batch-invariance")
def few_very_wide_rows_are_split_over_blocks(input, gamma, epsilon):
    return rms_in_lanes(input, gamma, epsilon, 2048 if len(input) < 8 and input.shape[1] >= 8192 else 128)


@mutant(RMS, "float32", "batch_variant", with_="batch-invariance", **SMALL)
def rows_left_over_from_tiles_of_four_sum_in_another_order(input, gamma, epsilon):
    tiled = len(input) // 4 * 4
    parts = rms_in_lanes(input[:tiled], gamma, epsilon, 32), rms_in_lanes(input[tiled:], gamma, epsilon, 128)
    return np.concatenate(parts)


# Mistakes in the formula


@mutant(RMS, "bfloat16", "truncated_store", source=GITHUB + "ROCm/aiter/issues/5151", **SMALL)
def truncates_before_and_after_gamma(input, gamma, epsilon):
    x = rows_of(input)
    normalized = truncate(x * inverse_rms(x, epsilon), input.dtype)
    return truncate(normalized.astype(F32) * gamma.astype(F32), input.dtype)


@mutant(LAYER, "float16", "truncated_store", **SMALL)
def truncates_each_step_of_the_affine_part(input, gamma, beta, epsilon):
    normalized = truncate(standardize(rows_of(input), epsilon), input.dtype).astype(F32)
    scaled = truncate(normalized * gamma.astype(F32), input.dtype).astype(F32)
    return truncate(scaled + beta.astype(F32), input.dtype)


@mutant(RMS, "bfloat16", "truncated_store", with_="residual", source=GITHUB + "ROCm/aiter/issues/5151", **SMALL)
def truncates_the_sum_and_the_output(input, residual, gamma, epsilon):
    total = truncate(rows_of(input) + rows_of(residual), input.dtype)
    return {"output": truncate(rms(total, gamma, epsilon), input.dtype), "sum": total}


@mutant(GROUP, "float16", "sum_for_mean", **SMALL)
def group_variance_is_not_divided(input, gamma, beta, epsilon, groups):
    x = by_group(input, groups)
    centred = x - x.mean(-1, keepdims=True)
    normalized = centred / np.sqrt(np.square(centred).sum(-1, keepdims=True) + F32(epsilon))
    return per_channel(normalized, input.shape, gamma, beta).astype(input.dtype)


@mutant(LAYER, "float32", "sum_for_mean", **SMALL)
def mean_is_not_divided(input, gamma, beta, epsilon):
    centred = input - input.sum(-1, keepdims=True)
    return centred * inverse_rms(centred, epsilon) * gamma + beta


@mutant(RMS, "bfloat16", "epsilon_as_floor", **SMALL)
def root_mean_square_is_clamped_at_the_root_of_epsilon(input, gamma, epsilon):
    x = rows_of(input)
    root = np.maximum(np.sqrt(np.mean(x * x, -1, keepdims=True)), F32(epsilon**0.5))
    return (x / root * gamma.astype(F32)).astype(input.dtype)


@mutant(INSTANCE, "float32", "epsilon_as_floor", **SMALL)
def plane_variance_is_clamped(input, gamma, beta, epsilon):
    x = by_group(input, input.shape[1])
    deviation = np.sqrt(np.maximum(x.var(-1, keepdims=True), F32(epsilon)))
    return per_channel((x - x.mean(-1, keepdims=True)) / deviation, input.shape, gamma, beta)


@mutant(GROUP, "float32", "parameters_per_group", source=GITHUB + "onnx/onnx/issues/5466", **SMALL)
def parameters_are_indexed_by_group(input, gamma, beta, epsilon, groups):
    group = np.arange(len(gamma)) // (len(gamma) // groups)
    return per_channel(standardize(by_group(input, groups), epsilon), input.shape, gamma[group], beta[group])


@mutant(GROUP, "bfloat16", "parameters_per_group", **SMALL)
def parameters_are_loaded_once_at_the_start_of_a_group(input, gamma, beta, epsilon, groups):
    size = len(gamma) // groups
    first = np.arange(len(gamma)) // size * size
    normalized = standardize(by_group(input, groups), epsilon)
    return per_channel(normalized, input.shape, gamma[first], beta[first]).astype(input.dtype)


# Integers


def from_integer_sums(codes, squares, epsilon):
    mean = codes.mean(-1, keepdims=True)
    return ((codes - mean) / np.sqrt(np.maximum(squares / codes.shape[-1] - mean**2, 0) + epsilon)).astype(F32)


@mutant(INSTANCE, "uint8", "integer_overflow", source=GITHUB + "pytorch/pytorch/pull/54872")
def squares_wrap_in_sixteen_unsigned_lanes(input, gamma, beta, epsilon):
    codes = input.reshape(*input.shape[:2], -1).astype(np.uint32)
    squares = sum_in_lanes(codes * codes, 16, np.uint32).sum(-1, keepdims=True, dtype=np.int64)
    return per_channel(from_integer_sums(codes, squares, epsilon), input.shape, gamma, beta)


@mutant(LAYER, "int8", "integer_overflow", source=GITHUB + "pytorch/pytorch/issues/54837")
def pairs_of_squares_wrap_in_eight_signed_lanes(input, gamma, beta, epsilon):
    codes = input.astype(np.int32)
    lanes = sum_in_lanes(codes * codes, 16, np.int32).reshape(-1, 8, 2).sum(-1, dtype=np.int32)
    return from_integer_sums(codes, lanes.sum(-1, keepdims=True, dtype=np.int64), epsilon) * gamma + beta


@mutant(RMS, "int8", "integer_overflow", **SMALL)
def zero_point_is_subtracted_in_signed_bytes(input, gamma, epsilon, quantization):
    return rms((input - np.int8(quantization["zero_point"])) * F32(quantization["scale"]), gamma, epsilon)


# The shapes of real models


@mutant(RMS, "bfloat16", "tail_not_summed")
def small_blocks_for_many_rows_hold_only_2048_values(input, gamma, epsilon):
    x = rows_of(input)
    held = x[:, :2048] if len(x) >= 256 else x
    mean_square = np.square(held).sum(-1, keepdims=True) / F32(x.shape[1])
    return (x / np.sqrt(mean_square + F32(epsilon)) * gamma.astype(F32)).astype(input.dtype)


@mutant(LAYER, "float16", None)
def persistent_blocks_keep_the_first_tile_of_gamma(input, gamma, beta, epsilon):
    result = layer(input, gamma, beta, epsilon)
    result[132:] = layer(input[132:], np.resize(gamma[:4096], len(gamma)), beta, epsilon)
    return result.astype(input.dtype)


@mutant(RMS, "float32", "not_written")
def grid_is_capped_at_a_million_elements(input, gamma, epsilon, output):
    output.reshape(-1)[: 2**20] = rms(input, gamma, epsilon).reshape(-1)[: 2**20]


# Sound kernels


@sound(RMS, "float16", **SMALL)
def takes_only_packed_rows(input, gamma, epsilon, output):
    packed = [input.shape[1], 1]
    store(output, packed, rms(load(input, packed), gamma, epsilon))


@sound(RMS, "bfloat16", with_="conventions", **SMALL)
def declines_transposed_views(input, gamma, epsilon, output):
    if input.size and input.strides[-1] != input.itemsize:
        raise NotImplementedError
    output[...] = rms_in_lanes(input, gamma, epsilon, 256)


@sound(LAYER, "float32", "incomplete")
def refuses_rows_that_outgrow_shared_memory(input, gamma, beta, epsilon):
    assert input.shape[1] * input.itemsize <= 48 * 1024
    return layer(input, gamma, beta, epsilon)


@sound(RMS, "float32", "incomplete")
def refuses_wide_rows_and_large_grids(input, gamma, epsilon):
    if input.shape[1] > 8192 or len(input) > 65535:
        raise ValueError("The launch is too large.")
    return rms(input, gamma, epsilon)


@sound(GROUP, "float32", "incomplete")
def refuses_large_groups(input, gamma, beta, epsilon, groups):
    x = by_group(input, groups)
    if x.shape[-1] > 4096:
        raise ValueError("A group must fit in one block.")
    return per_channel(standardize(x, epsilon), input.shape, gamma, beta)


@sound(LAYER, "float32", with_="conventions", **SMALL)
def merges_the_moments_of_tiles(input, gamma, beta, epsilon):
    x = rows_of(input)
    mean = squares = np.zeros((*x.shape[:-1], 1), F32)
    for seen in range(0, x.shape[-1], 512):
        tile = x[..., seen : seen + 512]
        share = F32(tile.shape[-1] / (seen + tile.shape[-1]))
        tile_mean = tile.mean(-1, keepdims=True)
        step = tile_mean - mean
        squares = squares + np.square(tile - tile_mean).sum(-1, keepdims=True) + step * step * share * F32(seen)
        mean = mean + step * share
    return (x - mean) / np.sqrt(squares / F32(x.shape[-1]) + F32(epsilon)) * gamma + beta


@sound(INSTANCE, "uint8")
def sums_integers_in_64_bits(input, gamma, beta, epsilon):
    codes = input.reshape(*input.shape[:2], -1).astype(np.int64)
    squares = np.square(codes).sum(-1, keepdims=True)
    return per_channel(from_integer_sums(codes, squares, epsilon), input.shape, gamma, beta)


@sound(RMS, "uint8")
def sums_dequantized_squares_in_eight_float_lanes(input, gamma, epsilon):
    return rms_in_lanes(input.astype(F32), gamma, epsilon, 8)


@sound(RMS, "bfloat16", **SMALL)
def truncates_once(input, gamma, epsilon):
    return truncate(rms(input, gamma, epsilon), input.dtype)
