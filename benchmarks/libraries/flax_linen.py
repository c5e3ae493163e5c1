"""Flax's norms, with their default settings, as kernels for `normserve check`. Feature maps are NHWC."""

import jax
from flax import linen


def _through(layer, input, **parameters):
    return jax.jit(layer.apply)({"params": parameters}, input)


def layer_normalization(input, gamma, beta, epsilon):
    return _through(linen.LayerNorm(epsilon), input, scale=gamma, bias=beta)


def rms_normalization(input, gamma, epsilon):
    return _through(linen.RMSNorm(epsilon), input, scale=gamma)


def instance_normalization(input, gamma, beta, epsilon):
    return _through(linen.InstanceNorm(epsilon), input, scale=gamma, bias=beta)


def group_normalization(input, gamma, beta, epsilon, groups):
    return _through(linen.GroupNorm(groups, epsilon=epsilon), input, scale=gamma, bias=beta)
