"""MLX's norms as kernels for `normserve check`. Making an MLX array copies the data, so strides never reach them."""

import mlx.core as mx
import numpy as np
from mlx import nn


def layer_normalization(input, gamma, beta, epsilon):
    return np.array(mx.fast.layer_norm(mx.array(input), mx.array(gamma), mx.array(beta), epsilon))


def rms_normalization(input, gamma, epsilon):
    return np.array(mx.fast.rms_norm(mx.array(input), mx.array(gamma), epsilon))


def _through(layer, input, gamma, beta):
    layer.weight, layer.bias = mx.array(gamma), mx.array(beta)
    return np.array(layer(mx.array(input)))


def instance_normalization(input, gamma, beta, epsilon):
    """MLX's layers take NHWC."""
    return _through(nn.InstanceNorm(len(gamma), epsilon, affine=True), input, gamma, beta)


def group_normalization(input, gamma, beta, epsilon, groups):
    return _through(nn.GroupNorm(groups, len(gamma), epsilon), input, gamma, beta)
