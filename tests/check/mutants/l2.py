"""Wrong L2 normalization kernels."""

import numpy as np

from tests.check.mutants.arithmetic import f32, padded, row_mean, row_sum, sequential_sum
from tests.check.mutants.registry import mutant

L2 = "l2_normalization"


def divided(input, sum_of_squares, epsilon):
    return (f32(input) / np.maximum(np.sqrt(sum_of_squares), epsilon)).astype(input.dtype)


@mutant(L2, "float32", "epsilon_under_root", source="https://github.com/apple/axlearn/pull/21")
def l2_epsilon_added_under_root(input, epsilon):
    """Divides by sqrt(sum + epsilon)."""
    return input / np.sqrt(row_sum(input**2) + epsilon)


@mutant(L2, "bfloat16", "epsilon_under_root", also=("other_epsilon",))
def l2_epsilon_bounds_the_sum(input, epsilon):
    """Bounds the sum of squares by epsilon, as TensorFlow does, not the length."""
    return divided(input, np.maximum(row_sum(f32(input) ** 2), epsilon), 0)


@mutant(L2, "float32", None, also=("epsilon_outside_root",))
def l2_epsilon_added_to_length(input, epsilon):
    """Adds epsilon to the length, where it should take the larger of the two."""
    return input / (np.sqrt(row_sum(input**2)) + epsilon)


@mutant(L2, "float16", "other_epsilon")
def l2_without_epsilon(input, epsilon):
    """Divides by the bare length, so a row of zeros gives NaN."""
    return divided(input, row_sum(f32(input) ** 2), 0)


@mutant(L2, "float32", "tail_not_summed")
def l2_last_block_not_summed(input, epsilon):
    """Rounds the number of blocks down when it splits a row longer than 4,096."""
    width = input.shape[-1]
    summed = width if width <= 4096 else width // 4096 * 4096
    return divided(input, row_sum(input[:, :summed] ** 2), epsilon)


@mutant(L2, "float16", None)
def l2_last_value_summed_again(input, epsilon):
    """Clamps the index of a load past the row's end, where it should mask the load."""
    return divided(input, row_sum(padded(f32(input), 4, "edge") ** 2), epsilon)


@mutant(L2, "float16", "half_overflow", verdict="fragile")
def l2_squares_in_float16(input):
    """Squares in float16, which overflows from 256 on and gives 0 below 1.7e-4."""
    return divided(input, row_sum(f32(input * input)), 1e-12)


@mutant(L2, "bfloat16", "half_accumulation")
def l2_sums_in_bfloat16(input, epsilon):
    """Keeps the running sum in bfloat16."""
    return divided(input, f32(sequential_sum(input * input)), epsilon)


@mutant(L2, "float32", "other_axis")
def l2_over_columns(input, epsilon):
    """Normalizes along axis 0."""
    return divided(input, (input**2).sum(0, keepdims=True), epsilon)


@mutant(L2, "bfloat16", None)
def l2_is_rms(input, epsilon):
    """Takes the mean of the squares, not their sum."""
    return divided(input, row_mean(f32(input) ** 2), epsilon)
