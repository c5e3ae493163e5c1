"""Checks a C kernel through ctypes. In this folder:

    cc -O2 -shared -fPIC layer_norm.c -o layer_norm.so -lm
    normserve check layer_normalization layer_norm_ctypes.py:layer_norm

With -DSKIP_TAIL the kernel is `wrong`, with the hint `tail_not_summed`.
"""

import ctypes
from pathlib import Path

import numpy as np

library = ctypes.CDLL(Path(__file__).with_name("layer_norm.so"))
floats = np.ctypeslib.ndpointer(np.float32, flags="C_CONTIGUOUS")
library.layer_norm.argtypes = [floats, floats, floats, floats, ctypes.c_long, ctypes.c_long, ctypes.c_float]


def layer_norm(input, gamma, beta, epsilon, output):
    """Since it names `output`, check gives it a poisoned array between guard bytes, and sees any stray store."""
    library.layer_norm(input, gamma, beta, output, *input.shape, epsilon)
