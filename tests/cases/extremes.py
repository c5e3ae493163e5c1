"""Statistics whose squares, or even differences, overflow or vanish in the type that kernels compute in."""

from dataclasses import replace
from math import sqrt

import numpy as np

from tests.cases.case import BF16, F32, F64, L2, LAYER, RMS, given, normal, sprinkled, statistical, uniform
from tests.cases.statistics import with_rows


def _mixed_rows(sizes):
    """Each row has another size, so that a vector or a work-group meets ordinary and extreme rows together."""
    return lambda rng, shape: rng.normal(size=shape) * np.resize(sizes, (shape[0], 1))


def _either_sign(size):
    return lambda rng, shape: rng.choice([-size, size], shape)


def cases():
    for dtype, huge, tiny in ((F32, 1e30, 1e-30), (BF16, 1e30, 1e-30), (F64, 1e200, 1e-200)):
        for length in (6, 70, 100_002) if dtype is F32 else (70,):
            yield from with_rows("extreme-huge", 3, length, dtype, fill=normal(huge, huge))
            yield from with_rows("extreme-tiny", 3, length, dtype, fill=normal(tiny, tiny), epsilon=0)
            yield from with_rows("extreme-largest", 3, length, dtype, fill=_either_sign(dtype.highest))
            yield from with_rows("extreme-one_huge", 3, length, dtype, fill=sprinkled([huge]))
            yield from with_rows("extreme-constant", 3, length, dtype, fill=uniform(huge, huge))
        yield from with_rows("extreme-tiny_beside_epsilon", 3, 70, dtype, fill=normal(0, tiny))
        for operator in (LAYER, RMS, L2):
            fill = _mixed_rows([1, huge, tiny, 1e-3, sqrt(dtype.highest) / 4])
            yield statistical("extreme-mixed", operator, (37, 33), dtype, fill=fill, epsilon=0)
    yield from with_rows("extreme-tiny_as_epsilon", 3, 70, fill=normal(0, 1e-19), epsilon=2e-38)
    for dtype, size in ((F32, 1e30), (F32, 1e-30), (F64, 1e200), (F64, 1e-200)):
        for operator, expected in ((L2, sqrt(0.5)), (LAYER, 1), (RMS, 1)):
            shape, fill = given([size, -size])
            case = statistical(f"extreme-pair{size}", operator, shape, dtype, fill=fill, slots=(), epsilon=0)
            yield replace(case, published={"output": [expected, -expected]})
