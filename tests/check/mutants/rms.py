"""Wrong RMS normalization kernels."""

import threading

import numpy as np

from tests.check.mutants.arithmetic import (
    f32,
    memory,
    padded,
    rms_scaled,
    round_up,
    row_mean,
    row_sum,
    sequential_sum,
    standardized,
)
from tests.check.mutants.registry import mutant

RMS = "rms_normalization"
_partial_sums = np.zeros(32, np.float32)
_gamma_by_width = {}


def finished(input, mean_square, gamma, epsilon):
    return (f32(input) / np.sqrt(mean_square + epsilon) * f32(gamma)).astype(input.dtype)


def correct(input, gamma, epsilon):
    return finished(input, row_mean(f32(input) ** 2), gamma, epsilon)


@mutant(RMS, "bfloat16", "other_epsilon", set={"epsilon": 1e-5})
def rms_epsilon_built_in(input, gamma):
    """Has 1e-6 built in, for a network trained with 1e-5."""
    return correct(input, gamma, 1e-6)


@mutant(RMS, "float32", None, also=("other_epsilon",))
def rms_epsilon_added_to_sum(input, gamma, epsilon):
    """Adds epsilon to the sum of squares before dividing by the width."""
    return finished(input, (row_sum(input**2) + epsilon) / input.shape[-1], gamma, 0)


@mutant(RMS, "float16", "epsilon_outside_root")
def rms_epsilon_outside_root(input, gamma, epsilon):
    """Divides by the root mean square plus epsilon."""
    x = f32(input)
    return (x / (np.sqrt(row_mean(x * x)) + epsilon) * f32(gamma)).astype(input.dtype)


@mutant(RMS, "bfloat16", "gamma_plus_one")
def rms_as_gemma(input, gamma, epsilon):
    """Scales by 1 + gamma."""
    return correct(input, 1 + f32(gamma), epsilon)


@mutant(RMS, "float32", "mean_subtracted")
def rms_is_layer_norm(input, gamma, epsilon):
    """Subtracts the mean, as the layer norm that it was copied from does."""
    return standardized(input, epsilon) * f32(gamma)


@mutant(RMS, "float16", "missing_gamma")
def rms_without_gamma(input, gamma, epsilon):
    """Leaves gamma to a later multiplication, as ggml's operator does."""
    return rms_scaled(f32(input), epsilon).astype(input.dtype)


@mutant(RMS, "bfloat16", "padded_count")
def rms_divides_by_block_size(input, gamma, epsilon):
    """Divides by the Triton block's size, the next power of two, not by the width."""
    return finished(input, row_sum(f32(input) ** 2) / (1 << (input.shape[-1] - 1).bit_length()), gamma, epsilon)


@mutant(RMS, "float16", "tail_not_summed")
def rms_tail_not_summed(input, gamma, epsilon):
    """Sums whole vectors of 8 only."""
    width = input.shape[-1]
    return finished(input, row_sum(f32(input[:, : width // 8 * 8]) ** 2) / width, gamma, epsilon)


@mutant(RMS, "float32", None, also=("tail_not_summed",))
def rms_tree_needs_power_of_two(input, gamma, epsilon):
    """Halves the row at each step of its reduction, and loses the last partial sum of an odd count."""
    partial = input**2
    while half := partial.shape[-1] // 2:
        partial = partial[:, :half] + partial[:, half : 2 * half]
    return finished(input, partial / input.shape[-1], gamma, epsilon)


@mutant(RMS, "float32", None)
def rms_sums_into_next_row(input, gamma, epsilon):
    """Loads the last vector of 4 without a mask, so the next row's first values join the sum."""
    rows, width = input.shape
    index = np.arange(rows)[:, None] * width + np.arange(round_up(width, 4))
    loaded = np.pad(input.reshape(-1), (0, 3))[index]
    return finished(input, row_sum(loaded**2) / width, gamma, epsilon)


@mutant(RMS, "float16", "half_overflow", verdict="fragile", source="https://github.com/pytorch/pytorch/pull/133085")
def rms_squares_in_float16(input, gamma, epsilon):
    """Squares before it converts to float32, which overflows from 256 on."""
    return finished(input, row_mean(f32(input * input)), gamma, epsilon)


@mutant(RMS, "bfloat16", "half_accumulation")
def rms_sums_in_bfloat16(input, gamma, epsilon):
    """Keeps the running sum in bfloat16, where it stops growing after a few hundred terms."""
    return finished(input, f32(sequential_sum(input * input)) / input.shape[-1], gamma, epsilon)


@mutant(
    RMS,
    "float16",
    "half_accumulation",
    also=("half_overflow",),
    source="https://github.com/nntrainer/nntrainer/issues/3935",
)
def rms_lanes_in_float16(input, gamma, epsilon):
    """Accumulates in the 8 float16 lanes of a NEON vector."""
    lanes = padded(input * input, 8).reshape(len(input), -1, 8).swapaxes(1, 2)
    return finished(input, f32(sequential_sum(lanes)).sum(1) / input.shape[-1], gamma, epsilon)


@mutant(RMS, "float32", None)
def rms_estimated_reciprocal_root(input, gamma, epsilon):
    """Uses the processor's 12-bit estimate of 1 / sqrt, with no Newton step after it."""
    exact = f32(1 / np.sqrt(row_mean(input**2) + epsilon))
    estimate = (exact.view(np.uint32) & np.uint32(0xFFFFF800)).view(np.float32)
    return input * estimate * f32(gamma)


@mutant(RMS, "float16", "out_of_bounds", source="https://github.com/ROCm/aiter/issues/5044")
def rms_stores_pairs(input, gamma, epsilon, output):
    """Stores two values at a time, so the last row of an odd width writes one value past the end."""
    output[...] = correct(input, gamma, epsilon)
    memory(output, output.size, input.shape[-1] % 2)[:] = 0


@mutant(RMS, "bfloat16", "not_written", source="https://github.com/vllm-project/vllm-ascend/pull/5012")
def rms_one_row_a_core(input, gamma, epsilon, output):
    """Caps its grid at 48 cores, with no loop over the remaining rows."""
    output[:48] = correct(input[:48], gamma, epsilon)


@mutant(RMS, "float32", None)
def rms_stale_partial_sums(input, gamma, epsilon):
    """Adds up all 32 warps' slots, though a short row leaves some as an earlier call wrote them."""
    width = input.shape[-1]
    warps = min(round_up(width, 32) // 32, 32)
    partial = padded(input**2, 32 * warps).reshape(len(input), -1, warps, 32).sum((1, 3))
    _partial_sums[:warps] = partial[-1]
    return finished(input, (row_sum(partial) + _partial_sums[warps:].sum()) / width, gamma, epsilon)


@mutant(RMS, "bfloat16", None)
def rms_caches_gamma(input, gamma, epsilon):
    """Converts gamma once for each width, and reuses it for another layer's."""
    return correct(input, _gamma_by_width.setdefault(len(gamma), f32(gamma)), epsilon)


@mutant(RMS, "float32", "hang")
def rms_barrier_after_return(input, gamma, epsilon):
    """Lets a warp's other threads return early on a row of one value, so the first waits at a barrier for ever."""
    if input.shape[-1] == 1:
        threading.Barrier(32).wait()
    return correct(input, gamma, epsilon)
