"""Wrong kernels that fuse a batch normalization into weights."""

import numpy as np

from tests.check.mutants.arithmetic import along, f32
from tests.check.mutants.registry import mutant

FUSE = "fuse_batch_normalization"
OIHW = {"weights_format": "OIHW"}


def scale_of(gamma, var, epsilon):
    return f32(gamma) / np.sqrt(f32(var) + epsilon)


def scaled(weights, scale, axis=0):
    return (f32(weights) * along(scale, axis, weights.ndim)).astype(weights.dtype)


def bias_of(bias, mean, scale, beta):
    return (f32(bias) - f32(mean)) * scale + f32(beta)


@mutant(FUSE, "float32", "bias_not_scaled", set=OIHW, source="https://github.com/ultralytics/yolov3/issues/807")
def fuse_bias_not_scaled(weights, mean, var, bias, gamma, beta, epsilon):
    """Adds the convolution's own bias without scaling it."""
    scale = scale_of(gamma, var, epsilon)
    return scaled(weights, scale), f32(bias) - f32(mean) * scale + f32(beta)


@mutant(
    FUSE,
    "float32",
    "other_axis",
    set={"weights_format": "IOHW"},
    source="https://github.com/ultralytics/ultralytics/pull/25364",
)
def fuse_transposed_along_inputs(weights, mean, var, bias, gamma, beta, epsilon):
    """Scales a transposed convolution along axis 0, which holds its input channels."""
    scale = scale_of(gamma, var, epsilon)
    return scaled(weights, np.resize(scale, len(weights))), bias_of(bias, mean, scale, beta)


@mutant(
    FUSE,
    "float16",
    None,
    set={"weights_format": "IOHW", "groups": 2},
    source="https://github.com/pytorch/pytorch/issues/180995",
)
def fuse_ignores_groups(weights, mean, var, bias, gamma, beta, epsilon):
    """Scales every group of a transposed convolution with the first group's channels."""
    scale = scale_of(gamma, var, epsilon)
    return scaled(weights, scale[: weights.shape[1]], axis=1), bias_of(bias, mean, scale, beta)


@mutant(FUSE, "float32", None, also=("other_axis",), set={"weights_format": "HWIM"})
def fuse_depthwise_multiplier_first(weights, mean, var, bias, gamma, beta, epsilon):
    """Numbers a depthwise output channel m · inputs + i, not i · multiplier + m."""
    scale = scale_of(gamma, var, epsilon)
    return weights * scale.reshape(weights.shape[-1], -1).T, bias_of(bias, mean, scale, beta)


@mutant(FUSE, "bfloat16", "other_epsilon", set={"weights_format": "HWIO"})
def fuse_default_epsilon(weights, mean, var, bias, gamma, beta, epsilon):
    """Uses 1e-5 whatever the layer's epsilon is."""
    scale = scale_of(gamma, var, 1e-5)
    return scaled(weights, scale, axis=-1), bias_of(bias, mean, scale, beta)


@mutant(FUSE, "float32", None, set=OIHW)
def fuse_drops_bias(weights, mean, var, bias, gamma, beta, epsilon):
    """Assumes that a convolution before a batch normalization has no bias."""
    scale = scale_of(gamma, var, epsilon)
    return scaled(weights, scale), f32(beta) - f32(mean) * scale


@mutant(FUSE, "float16", "missing_beta", set={"weights_format": "OHWI"})
def fuse_drops_beta(weights, mean, var, bias, gamma, beta, epsilon):
    """Leaves beta out of the fused bias."""
    scale = scale_of(gamma, var, epsilon)
    return scaled(weights, scale), (f32(bias) - f32(mean)) * scale


@mutant(FUSE, "float32", "input_overwritten", set=OIHW)
def fuse_scales_shared_weights(weights, mean, var, bias, gamma, beta, epsilon):
    """Scales the caller's weights in place, though another layer may share them."""
    scale = scale_of(gamma, var, epsilon)
    weights *= along(scale, 0, weights.ndim)
    return weights.copy(), bias_of(bias, mean, scale, beta)
