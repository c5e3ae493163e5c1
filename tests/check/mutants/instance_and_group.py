"""Wrong instance and group normalization kernels."""

import numpy as np

from tests.check.mutants.arithmetic import (
    affine,
    as_groups,
    as_planes,
    centered,
    channel_affine,
    f32,
    round_up,
    row_mean,
    row_sum,
    sequential_sum,
    standardized,
)
from tests.check.mutants.registry import mutant

INSTANCE = "instance_normalization"
GROUP = "group_normalization"


@mutant(INSTANCE, "float32", "sample_variance", source="https://github.com/digantamisra98/EvoNorm/pull/5")
def instance_sample_variance(input, gamma, beta, epsilon):
    """Divides by n − 1, as torch.var does by default, which also gives NaN for one pixel."""
    deviation = centered(as_planes(input))
    variance = row_sum(deviation**2) / (deviation.shape[-1] - 1)
    return channel_affine(deviation / np.sqrt(variance + epsilon), gamma, beta, input)


@mutant(INSTANCE, "float32", None, also=("other_axis",))
def instance_shares_statistics(input, gamma, beta, epsilon):
    """Measures a channel over the whole batch, which is right for one item only."""
    by_channel = as_planes(input).swapaxes(0, 1)
    x = standardized(f32(by_channel).reshape(input.shape[1], -1), epsilon)
    return channel_affine(x.reshape(by_channel.shape).swapaxes(0, 1), gamma, beta, input)


@mutant(INSTANCE, "float16", "half_accumulation", also=("half_overflow",))
def instance_sums_in_float16(input, gamma, beta, epsilon):
    """Keeps both running sums in float16."""
    x = as_planes(input)
    deviation = x - f32(sequential_sum(x.astype(np.float16))) / x.shape[-1]
    variance = f32(sequential_sum((deviation**2).astype(np.float16))) / x.shape[-1]
    return channel_affine(deviation / np.sqrt(variance + epsilon), gamma, beta, input)


@mutant(INSTANCE, "bfloat16", "other_layout", also=("other_axis",), layout="NHWC")
def instance_assumes_channels_first(input, gamma, beta, epsilon):
    """Reads and writes NHWC memory as if it were NCHW."""
    items, height, width, channels = input.shape
    x = input.reshape(items, channels, height, width)
    return channel_affine(standardized(as_planes(x), epsilon), gamma, beta, x).reshape(input.shape)


@mutant(INSTANCE, "float32", None)
def instance_gamma_by_plane(input, gamma, beta, epsilon):
    """Indexes gamma by item · channels + channel, clamped, so later items get the last channel's."""
    items, channels = input.shape[:2]
    plane = np.arange(items * channels).reshape(items, channels, 1)
    x = standardized(as_planes(input), epsilon)
    return affine(x, gamma.take(plane, mode="clip"), beta[:, None], input.dtype).reshape(input.shape)


@mutant(INSTANCE, "float16", "padded_count")
def instance_counts_padding(input, gamma, beta, epsilon):
    """Divides its sums by the plane's size rounded up to 4."""
    x = as_planes(input)
    count = round_up(x.shape[-1], 4)
    deviation = x - row_sum(x) / count
    return channel_affine(deviation / np.sqrt(row_sum(deviation**2) / count + epsilon), gamma, beta, input)


@mutant(INSTANCE, "bfloat16", "epsilon_as_floor")
def instance_epsilon_as_floor(input, gamma, beta, epsilon):
    """Takes the larger of the variance and epsilon, not their sum."""
    deviation = centered(as_planes(input))
    return channel_affine(deviation / np.sqrt(np.maximum(row_mean(deviation**2), epsilon)), gamma, beta, input)


@mutant(
    GROUP,
    "float32",
    "one_pass_variance",
    verdict="fragile",
    source="https://github.com/PaddlePaddle/Paddle/issues/16654",
)
def group_one_pass_variance(input, gamma, beta, epsilon, groups):
    """Takes E[x²] − E[x]², which can come out negative at a large mean."""
    x = as_groups(input, groups)
    mean = row_mean(x)
    return channel_affine((x - mean) / np.sqrt(row_mean(x * x) - mean * mean + epsilon), gamma, beta, input)


@mutant(GROUP, "float32", "parameters_per_group")
def group_gamma_by_group(input, gamma, beta, epsilon, groups):
    """Indexes gamma and beta by group, as ONNX did before opset 21."""
    group = np.arange(input.shape[1]) // (input.shape[1] // groups)
    return channel_affine(standardized(as_groups(input, groups), epsilon), gamma[group], beta[group], input)


@mutant(GROUP, "float16", None, also=("other_axis", "other_layout"), layout="NHWC")
def group_interleaves_channels(input, gamma, beta, epsilon, groups):
    """Puts channel c in group c mod groups, not in a run of neighbours."""
    by_group = f32(input.reshape(len(input), -1, groups).swapaxes(1, 2))
    x = standardized(by_group, epsilon).swapaxes(1, 2).reshape(input.shape)
    return affine(x, gamma, beta, input.dtype)


@mutant(GROUP, "bfloat16", None)
def group_averages_channel_variances(input, gamma, beta, epsilon, groups):
    """Merges the channels' variances without the spread between their means."""
    variance = row_mean(row_mean(centered(as_planes(input)) ** 2).reshape(len(input), groups, -1))
    return channel_affine(centered(as_groups(input, groups)) / np.sqrt(variance + epsilon), gamma, beta, input)


@mutant(GROUP, "float32", "tail_not_summed")
def group_tail_not_summed(input, gamma, beta, epsilon, groups):
    """Sums whole vectors of 4 only."""
    x = as_groups(input, groups)
    count = x.shape[-1]
    summed = count // 4 * 4
    deviation = x - row_sum(x[..., :summed]) / count
    variance = row_sum(deviation[..., :summed] ** 2) / count
    return channel_affine(deviation / np.sqrt(variance + epsilon), gamma, beta, input)


@mutant(GROUP, "float16", "epsilon_outside_root")
def group_epsilon_outside_root(input, gamma, beta, epsilon, groups):
    """Divides by the standard deviation plus epsilon."""
    x = as_groups(input, groups)
    return channel_affine(centered(x) / (x.std(-1, keepdims=True) + epsilon), gamma, beta, input)


@mutant(GROUP, "bfloat16", "missing_activation", set={"activation": "swish"})
def group_without_swish(input, gamma, beta, epsilon, groups):
    """Ignores the fused swish of a diffusion model's block."""
    return channel_affine(standardized(as_groups(input, groups), epsilon), gamma, beta, input)
