"""Wrong batch normalization kernels."""

import numpy as np

from tests.check.mutants.arithmetic import affine, channel_affine, f32, per_channel
from tests.check.mutants.registry import mutant

BATCH = "batch_normalization"


def normalized(input, mean, var, epsilon):
    return (f32(input) - per_channel(mean)) / np.sqrt(per_channel(var) + epsilon)


def with_channels(channel, input, mean, var, gamma, beta, epsilon):
    """Normalizes each element with the parameters of the channel that `channel` gives for it."""
    x = (f32(input) - f32(mean)[channel]) / np.sqrt(f32(var)[channel] + epsilon)
    return affine(x, gamma[channel], beta[channel], input.dtype)


@mutant(BATCH, "float32", "epsilon_outside_root")
def batch_epsilon_outside_root(input, mean, var, gamma, beta, epsilon):
    """Adds epsilon to the standard deviation, not to the variance."""
    x = (input - per_channel(mean)) / (np.sqrt(per_channel(var)) + epsilon)
    return channel_affine(x, gamma, beta, input)


@mutant(BATCH, "float16", "other_epsilon", set={"epsilon": 1e-3})
def batch_pytorch_epsilon(input, mean, var, gamma, beta):
    """Has PyTorch's 1e-5 built in, for a network trained with Keras's 1e-3."""
    return channel_affine(normalized(input, mean, var, 1e-5), gamma, beta, input)


@mutant(BATCH, "float32", "other_layout", also=("other_axis",), layout="NHWC")
def batch_assumes_channels_first(input, mean, var, gamma, beta, epsilon):
    """Finds an element's channel as in NCHW, though the data is NHWC."""
    _, height, width, channels = input.shape
    channel = np.arange(input.size).reshape(input.shape) // (height * width) % channels
    return with_channels(channel, input, mean, var, gamma, beta, epsilon)


@mutant(BATCH, "float32", None)
def batch_vector_crosses_channels(input, mean, var, gamma, beta, epsilon):
    """Looks up one channel for each vector of 4, which may reach into the next plane."""
    _, channels, height, width = input.shape
    vector_start = np.arange(input.size).reshape(input.shape) // 4 * 4
    return with_channels(vector_start // (height * width) % channels, input, mean, var, gamma, beta, epsilon)


@mutant(BATCH, "bfloat16", None, layout="NHWC")
def batch_table_of_256_channels(input, mean, var, gamma, beta, epsilon):
    """Keeps the channel index in one byte."""
    return with_channels(np.arange(input.shape[-1]).astype(np.uint8), input, mean, var, gamma, beta, epsilon)


@mutant(BATCH, "bfloat16", "missing_activation", set={"activation": "relu"})
def batch_without_activation(input, mean, var, gamma, beta, epsilon):
    """Ignores the fused relu."""
    return channel_affine(normalized(input, mean, var, epsilon), gamma, beta, input)


@mutant(BATCH, "float32", None, set={"activation": "relu"})
def batch_relu_before_affine(input, mean, var, gamma, beta, epsilon):
    """Applies the fused relu before gamma and beta."""
    return channel_affine(np.maximum(normalized(input, mean, var, epsilon), 0), gamma, beta, input)


@mutant(BATCH, "float16", "missing_gamma")
def batch_fixed_gamma(input, mean, var, gamma, beta, epsilon):
    """Takes gamma for 1, as MXNet's fix_gamma does."""
    return (normalized(input, mean, var, epsilon) + per_channel(beta)).astype(input.dtype)


@mutant(BATCH, "float32", None)
def batch_in_training_mode(input, mean, var, gamma, beta, epsilon):
    """Measures the batch, and ignores the given statistics."""
    x = normalized(input, input.mean((0, 2, 3)), input.var((0, 2, 3)), epsilon)
    return channel_affine(x, gamma, beta, input)


@mutant(BATCH, "float16", "not_written")
def batch_first_item_only(input, mean, var, gamma, beta, epsilon, output):
    """Has no loop over the batch."""
    output[:1] = channel_affine(normalized(input[:1], mean, var, epsilon), gamma, beta, input[:1])
