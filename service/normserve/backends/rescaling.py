"""How the GPU kernels keep a statistic's squares within float32's range.

If the squares overflow or vanish, the values are multiplied by a power of two, which is exact, and measured again. Two
factors are enough. SHRINK, 2^-82, brings a sum of squares of 2^100 or more into 2^-64 … 2^126. GROW, 2^90, brings a
mean square below 2^-100 into 2^-118 … 2^80. Values around a mean of 2^-20 or more differ by 0 or by 2^-44 or more, so
they never need GROW. Only float32 and bfloat16 have the range to need either.
"""

from normserve.kernels import Statistic, Statistics
from normserve.tensors import DType

_TINY = 2.0**-100
"""A square below 2^-126 may be flushed to 0. Beside this mean square, that loss is below the rounding."""


def tiny_mean_square(kernel: Statistics) -> float:
    """The mean square below which a statistic is measured again. It is 0 if epsilon outweighs any such statistic."""
    if kernel.dtype not in (DType.FLOAT32, DType.BFLOAT16):
        return 0.0
    if kernel.statistic is Statistic.NORM:
        return 0.0 if kernel.epsilon >= (_TINY * kernel.rows * kernel.columns) ** 0.5 else _TINY
    return 0.0 if kernel.epsilon >= _TINY else _TINY
