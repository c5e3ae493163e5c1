"""How the GPU kernels keep a statistic's squares within float32's range.

If the squares overflow or underflow, the values are multiplied by a power of two, which is exact, and the statistic is
computed again. Two factors are enough. SHRINK, which is 2^-82, brings a sum of squares of 2^100 or more into the range
from 2^-64 to 2^126. GROW, which is 2^90, brings a mean square below 2^-100 into the range from 2^-118 to 2^80. If the
mean is 2^-20 or more, values near it differ by 0 or by at least 2^-44, so they never need GROW. Only float32 and
bfloat16 have a wide enough range to need either factor.
"""

from normserve.kernels import Statistic, Statistics
from normserve.tensors import DType

_TINY = 2.0**-100
"""A GPU may flush a square below 2^-126 to 0. If the mean square is at least this, that loses less than rounding
does.
"""


def tiny_mean_square(kernel: Statistics) -> float:
    """The mean square below which a statistic is measured again. It is 0 if epsilon outweighs any such statistic."""
    if kernel.dtype not in (DType.FLOAT32, DType.BFLOAT16):
        return 0.0
    if kernel.statistic is Statistic.NORM:
        return 0.0 if kernel.epsilon >= (_TINY * kernel.rows * kernel.columns) ** 0.5 else _TINY
    return 0.0 if kernel.epsilon >= _TINY else _TINY
