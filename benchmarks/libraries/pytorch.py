"""PyTorch's operators as kernels for `normserve check --arrays torch`, or `torch:cuda`."""

import torch
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights


def _in_layout(layout, input, function):
    """PyTorch keeps NCHW shapes, and takes its channels-last kernels if the strides say so."""
    return function(input) if layout == "NCHW" else function(input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def layer_normalization(input, gamma, beta, epsilon):
    return functional.layer_norm(input, gamma.shape, gamma, beta, epsilon)


def rms_normalization(input, gamma, epsilon):
    return functional.rms_norm(input, gamma.shape, gamma, epsilon)


def l2_normalization(input, epsilon):
    return functional.normalize(input, dim=-1, eps=epsilon)


def batch_normalization(input, mean, var, gamma, beta, epsilon, layout):
    return _in_layout(layout, input, lambda x: functional.batch_norm(x, mean, var, gamma, beta, eps=epsilon))


def instance_normalization(input, gamma, beta, epsilon, layout):
    return _in_layout(layout, input, lambda x: functional.instance_norm(x, weight=gamma, bias=beta, eps=epsilon))


def group_normalization(input, gamma, beta, epsilon, groups, layout):
    return _in_layout(layout, input, lambda x: functional.group_norm(x, groups, gamma, beta, epsilon))


def local_response_normalization(input, size, alpha, beta, kappa, layout):
    return _in_layout(layout, input, lambda x: functional.local_response_norm(x, size, alpha, beta, kappa))


def fuse_batch_normalization(weights, bias, mean, var, gamma, beta, epsilon):
    return fuse_conv_bn_weights(weights, bias, mean, var, epsilon, gamma, beta)


def llama_rms_normalization(input, gamma, epsilon):
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    layer = LlamaRMSNorm(len(gamma), epsilon)
    layer.weight = torch.nn.Parameter(gamma)
    return layer(input)
