"""Liger-Kernel's Triton norms as kernels for `normserve check --arrays torch:cuda --max-width 65536`.

Without a GPU they run under Triton's interpreter, with `--arrays torch`.
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined.
    import triton.language as tl
    from triton.language.extra import libdevice

    libdevice.rsqrt = lambda x: tl.rsqrt(x)  # The interpreter lacks NVIDIA's math library.

from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction


def layer_normalization(input, gamma, beta, epsilon):
    return LigerLayerNormFunction.apply(input, gamma, beta, epsilon)


def rms_normalization(input, gamma, epsilon):
    return LigerRMSNormFunction.apply(input, gamma, epsilon)
