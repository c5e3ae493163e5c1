"""Correct kernels, spelled in the many ways that real ones are. `check` must call each right, and give no hint."""

import numpy as np

from tests.check.mutants.arithmetic import (
    affine,
    along,
    as_groups,
    as_planes,
    centered,
    channel_affine,
    f32,
    padded,
    per_channel,
    rms_scaled,
    row_mean,
    row_sum,
    sequential_sum,
    standardized,
    window_sum,
)
from tests.check.mutants.registry import Kernel, register

SOUND: list[Kernel] = []


def sound(operator, dtype, **options):
    return register(SOUND, operator, dtype, options, verdict="right")


def lane_sum(x, lanes):
    """Keeps one running sum in each SIMD lane, and adds the lanes at the end."""
    by_lane = padded(x, lanes).reshape(*x.shape[:-1], -1, lanes).swapaxes(-1, -2)
    return row_sum(sequential_sum(by_lane)[..., 0])


def block_sum(x, size):
    """Sums each block, and then the blocks one by one."""
    size = min(size, x.shape[-1])
    return sequential_sum(padded(x, size).reshape(*x.shape[:-1], -1, size).sum(-1))


def tree_sum(x):
    """Adds neighbours in pairs until one value is left."""
    while x.shape[-1] > 1:
        x = padded(x, 2)
        x = x[..., ::2] + x[..., 1::2]
    return x


def welford(x, threads=256):
    """Returns each row's mean and variance: Welford's update in each thread, then Chan's merge of the threads."""
    width = x.shape[-1]
    threads = min(threads, width)
    count = np.zeros(threads, np.float32)
    mean = np.zeros((*x.shape[:-1], threads), np.float32)
    squares = np.zeros_like(mean)
    for start in range(0, width, threads):
        values = x[..., start : start + threads]
        active = np.s_[..., : values.shape[-1]]
        count[active] += 1
        delta = values - mean[active]
        mean[active] += delta / count[active]
        squares[active] += delta * (values - mean[active])
    while threads > 1:
        half = (threads + 1) // 2
        low, high = np.s_[..., : threads - half], np.s_[..., half:threads]
        delta = mean[high] - mean[low]
        share = count[high] / (count[low] + count[high])
        mean[low] += delta * share
        squares[low] += squares[high] + delta * delta * count[low] * share
        count[low] += count[high]
        threads = half
    return mean[..., :1], squares[..., :1] / width


@sound("layer_normalization", "float32")
def layer_sequential(input, gamma, beta, epsilon):
    """Makes two passes, and adds the values one by one, as a plain C loop does."""
    width = input.shape[-1]
    deviation = input - sequential_sum(input) / width
    return affine(deviation / np.sqrt(sequential_sum(deviation**2) / width + epsilon), gamma, beta, input.dtype)


@sound("layer_normalization", "float32")
def layer_welford(input, gamma, beta, epsilon):
    """Makes one pass with Welford's update, and multiplies by a reciprocal root, as CUDA kernels do."""
    mean, variance = welford(input)
    return f32(gamma) * ((input - mean) * (1 / np.sqrt(variance + epsilon))) + f32(beta)


@sound("layer_normalization", "float16")
def layer_masked_block(input, gamma, beta, epsilon, output):
    """Loads a block padded to a power of two, and masks the padding, as Triton kernels do."""
    width = input.shape[-1]
    block = padded(f32(input), 1 << (width - 1).bit_length())
    deviation = np.where(np.arange(block.shape[-1]) < width, block - tree_sum(block) / width, 0)
    normalized = deviation * (tree_sum(deviation**2) / width + epsilon) ** -0.5
    output[...] = affine(normalized[:, :width], gamma, beta, input.dtype)


@sound("layer_normalization", "bfloat16")
def layer_two_roundings(input, gamma, beta, epsilon):
    """Rounds the normalized values to bfloat16, and again after gamma and beta."""
    return affine(f32(standardized(f32(input), epsilon).astype(input.dtype)), gamma, beta, input.dtype)


@sound("layer_normalization", "float32", set={"epsilon": 1e-5})
def layer_plain_in_float64(input):
    """Has neither gamma nor beta, has its epsilon built in, and computes in float64."""
    return standardized(input.astype(np.float64), 1e-5).astype(input.dtype)


@sound("rms_normalization", "bfloat16")
def rms_as_llama(input, gamma, epsilon):
    """Rounds to bfloat16 before multiplying by gamma, and again after."""
    return (f32(rms_scaled(f32(input), epsilon).astype(input.dtype)) * f32(gamma)).astype(input.dtype)


@sound("rms_normalization", "float16")
def rms_eight_lanes(input, gamma, epsilon, output):
    """Sums in 8 float32 lanes, multiplies by 1 / width, rounds once, and returns the array that it filled."""
    x = f32(input)
    scale = 1 / np.sqrt(lane_sum(x * x, 8) * np.float32(1 / x.shape[-1]) + epsilon)
    output[...] = x * (scale * f32(gamma))
    return output


@sound("rms_normalization", "float32")
def rms_newton_reciprocal_root(input, gamma, epsilon):
    """Refines an 8-bit estimate of 1 / sqrt by two Newton steps, as NEON kernels do."""
    mean_square = block_sum(input * input, 128) / input.shape[-1] + epsilon
    scale = (f32(1 / np.sqrt(mean_square)).view(np.uint32) & np.uint32(0xFFFF8000)).view(np.float32)
    for _ in range(2):
        scale = scale * ((3 - mean_square * scale * scale) / 2)
    return input * scale * f32(gamma)


@sound("l2_normalization", "float32")
def l2_sequential(input, epsilon):
    """Adds the squares one by one, and multiplies by the reciprocal of the length."""
    return input * (1 / np.maximum(np.sqrt(sequential_sum(input * input)), epsilon))


@sound("l2_normalization", "float16")
def l2_scaled_by_largest(input):
    """Divides by the largest magnitude before squaring, as BLAS's nrm2 does."""
    x = f32(input)
    largest = np.maximum(np.abs(x).max(-1, keepdims=True), 1e-30)
    return (x / np.maximum(largest * np.sqrt(tree_sum((x / largest) ** 2)), 1e-12)).astype(input.dtype)


@sound("instance_normalization", "float32")
def instance_folded(input, gamma, beta, epsilon):
    """Folds the statistics, gamma and beta into one scale and shift a plane, as PyTorch and ONNX Runtime do."""
    x = as_planes(input)
    scale = f32(gamma)[:, None] / np.sqrt(row_mean(centered(x) ** 2) + epsilon)
    return (x * scale + (f32(beta)[:, None] - row_mean(x) * scale)).reshape(input.shape)


@sound("instance_normalization", "bfloat16", layout="NHWC", set={"activation": "relu"})
def instance_channels_last(input, gamma, beta, epsilon):
    """Adds the pixels of each channel one by one, and applies the fused relu before rounding."""
    x = f32(input).reshape(len(input), -1, input.shape[-1])
    deviation = x - x.mean(1, keepdims=True)
    normalized = deviation / np.sqrt((deviation**2).mean(1, keepdims=True) + epsilon)
    return np.maximum(normalized * f32(gamma) + f32(beta), 0).astype(input.dtype).reshape(input.shape)


@sound("group_normalization", "float16")
def group_welford(input, gamma, beta, epsilon, groups):
    """Makes one pass with Welford's update."""
    x = as_groups(input, groups)
    mean, variance = welford(x)
    return channel_affine((x - mean) / np.sqrt(variance + epsilon), gamma, beta, input)


@sound("group_normalization", "float32")
def group_one_pass_in_float64(input, gamma, beta, epsilon, groups):
    """Takes E[x²] − E[x]² in float64, after subtracting the group's first value so that little cancels."""
    x = as_groups(input, groups).astype(np.float64)
    x -= x[..., :1].copy()
    mean = row_mean(x)
    return channel_affine(f32((x - mean) / np.sqrt(row_mean(x * x) - mean * mean + epsilon)), gamma, beta, input)


@sound("batch_normalization", "float32")
def batch_folded_in_float64(input, mean, var, gamma, beta, epsilon):
    """Folds everything into one scale and shift, in float64 so that a large mean costs nothing."""
    scale = per_channel(gamma) / np.sqrt(per_channel(var).astype(np.float64) + epsilon)
    return (input * scale + (per_channel(beta) - per_channel(mean) * scale)).astype(input.dtype)


@sound("batch_normalization", "float16", layout="NHWC", set={"activation": {"function": "bounded_relu", "upper": 6}})
def batch_channels_last(input, mean, var, gamma, beta, epsilon, output):
    """Subtracts the mean, then multiplies by gamma folded with the reciprocal root."""
    scale = f32(gamma) * (f32(var) + epsilon) ** -0.5
    output[...] = np.clip((f32(input) - f32(mean)) * scale + f32(beta), 0, 6)


@sound("fuse_batch_normalization", "float32", set={"weights_format": "OIHW"})
def fuse_as_pytorch(weights, mean, var, bias, gamma, beta, epsilon):
    """Multiplies by the reciprocal root and by gamma in turn, and returns a tuple."""
    reciprocal = 1 / np.sqrt(var + epsilon)
    return weights * along(gamma * reciprocal, 0, weights.ndim), (bias - mean) * reciprocal * gamma + beta


@sound("fuse_batch_normalization", "bfloat16", set={"weights_format": "HWIO"})
def fuse_without_bias(weights, mean, var, gamma, beta, epsilon):
    """Serves layers that have no bias, and returns a dict."""
    scale = f32(gamma) / np.sqrt(f32(var) + epsilon)
    return {"fused_weights": (f32(weights) * scale).astype(weights.dtype), "fused_bias": f32(beta) - f32(mean) * scale}


@sound("local_response_normalization", "float32", set={"even_window": "high"})
def lrn_negative_power(input, size, alpha, beta, kappa):
    """Multiplies by a negative power, as Caffe does, and takes even windows too."""
    return input * (kappa + alpha / size * window_sum(input * input, (size - 1) // 2, size // 2)) ** -beta


@sound("local_response_normalization", "float16", layout="NHWC")
def lrn_exp_of_log(input, size, alpha, beta, kappa):
    """Takes the power as exp(beta · log), as SIMD kernels do."""
    x = f32(input)
    base = kappa + alpha * (window_sum(x * x, size // 2, size // 2, axis=3) / size)
    return (x / np.exp(beta * np.log(base))).astype(input.dtype)


@sound("activation", "float32", set={"activation": "soft_relu"})
def soft_relu_stable(input):
    """Takes the exponential of a negative number only."""
    return np.maximum(input, 0) + np.log1p(np.exp(-np.abs(input)))


@sound("activation", "bfloat16", set={"activation": "hard_swish"})
def hard_swish_by_reciprocal(input, output):
    """Multiplies by 1/6 in place of dividing by 6."""
    x = f32(input)
    output[...] = x * (np.clip(x + 3, 0, 6) * np.float32(1 / 6))
