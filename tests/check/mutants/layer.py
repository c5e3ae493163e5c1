"""Wrong layer normalization kernels."""

import os

import numpy as np

from tests.check.mutants.arithmetic import (
    affine,
    centered,
    f32,
    padded,
    rms_scaled,
    round_up,
    row_mean,
    row_sum,
    standardized,
)
from tests.check.mutants.registry import mutant

LAYER = "layer_normalization"
_first_call = {}


@mutant(LAYER, "bfloat16", "sample_variance")
def layer_sample_variance(input, gamma, beta, epsilon):
    """Divides by n − 1, which bfloat16's rounding hides in all but short rows."""
    deviation = centered(f32(input))
    variance = row_sum(deviation**2) / max(input.shape[-1] - 1, 1)
    return affine(deviation / np.sqrt(variance + epsilon), gamma, beta, input.dtype)


@mutant(LAYER, "float32", "other_epsilon")
def layer_without_epsilon(input, gamma, beta, epsilon):
    """Never adds epsilon."""
    return affine(standardized(input, 0), gamma, beta, input.dtype)


@mutant(LAYER, "float32", "other_epsilon")
def layer_keeps_first_epsilon(input, gamma, beta, epsilon):
    """Compiles epsilon in at the first call, and leaves it out of the cache's key."""
    return affine(standardized(input, _first_call.setdefault("epsilon", epsilon)), gamma, beta, input.dtype)


@mutant(LAYER, "float32", "one_pass_variance", verdict="fragile")
def layer_one_pass_variance(input, gamma, beta, epsilon):
    """Takes E[x²] − E[x]², clamped at 0 so that no NaN gives it away."""
    mean = row_mean(input)
    variance = np.maximum(row_mean(input * input) - mean * mean, 0)
    return affine((input - mean) / np.sqrt(variance + epsilon), gamma, beta, input.dtype)


@mutant(LAYER, "float16", "half_overflow", verdict="fragile", source="https://github.com/xlite-dev/LeetCUDA/pull/335")
def layer_squares_in_float16(input, gamma, beta, epsilon):
    """Squares the deviations in float16, which overflows from 256 on."""
    deviation = centered(f32(input))
    variance = row_mean(f32((deviation**2).astype(np.float16)))
    return affine(deviation / np.sqrt(variance + epsilon), gamma, beta, input.dtype)


@mutant(LAYER, "float16", "mean_not_subtracted")
def layer_is_rms(input, gamma, beta, epsilon):
    """Takes the RMS branch of a kernel that serves both norms."""
    return affine(rms_scaled(f32(input), epsilon), gamma, beta, input.dtype)


@mutant(LAYER, "bfloat16", "missing_beta")
def layer_without_beta(input, gamma, beta, epsilon):
    """Never adds beta."""
    return (standardized(f32(input), epsilon) * f32(gamma)).astype(input.dtype)


@mutant(LAYER, "float32", None, also=("padded_count",))
def layer_padding_in_variance(input, gamma, beta, epsilon):
    """Subtracts the mean from a Triton block's masked zeros too, so each adds mean² to the variance."""
    width = input.shape[-1]
    mean = row_mean(input)
    block = padded(input, 1 << (width - 1).bit_length())
    return affine((input - mean) / np.sqrt(row_sum((block - mean) ** 2) / width + epsilon), gamma, beta, input.dtype)


@mutant(LAYER, "float32", "padded_count")
def layer_counts_whole_tiles(input, gamma, beta, epsilon):
    """Takes its statistics over the row padded with zeros to whole tiles of 32."""
    return affine(standardized(padded(input, 32), epsilon)[:, : input.shape[-1]], gamma, beta, input.dtype)


@mutant(LAYER, "float16", "not_written", source="https://github.com/NVIDIA/apex/issues/411")
def layer_grid_limit(input, gamma, beta, epsilon, output):
    """Launches one block a row, and at most 65,535 blocks."""
    output[:65535] = affine(standardized(f32(input[:65535]), epsilon), gamma, beta, input.dtype)


@mutant(LAYER, "float32", None, source="https://github.com/pytorch/pytorch/issues/181555")
def layer_row_offset_wraps(input, gamma, beta, epsilon):
    """Reads a row at an offset that overflows, here in 16 bits where the report has 32."""
    rows, width = input.shape
    start = (np.arange(rows) * width).astype(np.uint16)
    x = input.reshape(-1)[start[:, None] + np.arange(width)]
    return affine(standardized(x, epsilon), gamma, beta, input.dtype)


@mutant(LAYER, "bfloat16", None)
def layer_gamma_by_thread(input, gamma, beta, epsilon):
    """Indexes gamma by the thread within a block of 1,024, not by the column."""
    return affine(standardized(f32(input), epsilon), gamma[np.arange(len(gamma)) % 1024], beta, input.dtype)


@mutant(LAYER, "float32", None)
def layer_blocks_weighted_equally(input, gamma, beta, epsilon):
    """Averages the means of blocks of 256, though the last block may be shorter."""
    width = input.shape[-1]
    counts = np.minimum(width - np.arange(0, round_up(width, 256), 256), 256)
    deviation = input - row_mean(padded(input, 256).reshape(len(input), -1, 256).sum(-1) / f32(counts))
    return affine(deviation / np.sqrt(row_mean(deviation**2) + epsilon), gamma, beta, input.dtype)


@mutant(LAYER, "float32", "other_axis")
def layer_over_columns(input, gamma, beta, epsilon):
    """Takes its statistics along axis 0."""
    return affine(standardized(f32(input.T), epsilon).T, gamma, beta, input.dtype)


@mutant(LAYER, "float32", "input_overwritten")
def layer_centers_in_place(input, gamma, beta, epsilon):
    """Uses the input as scratch space for the deviations."""
    input -= row_mean(input)
    return affine(input / np.sqrt(row_mean(input**2) + epsilon), gamma, beta, input.dtype)


@mutant(LAYER, "float32", "crash")
def layer_row_exceeds_shared_memory(input, gamma, beta, epsilon):
    """Dies, as a failed assertion in C does, when a row does not fit 48 KiB of shared memory."""
    if input[0].nbytes > 48 * 1024:
        os.abort()
    return affine(standardized(input, epsilon), gamma, beta, input.dtype)
