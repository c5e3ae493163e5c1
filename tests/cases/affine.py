"""Batch normalization, its fusion into weights, and the activations."""

from itertools import cycle, product
from math import inf, nan

import numpy as np

from normserve.tensors import FLOATS, Layout
from tests.cases.case import (
    ACTIVATIONS,
    BF16,
    F16,
    F32,
    F64,
    FUSE,
    NCHW,
    Case,
    batch_norm,
    given,
    named,
    normal,
    per_channel,
    sprinkled,
)

# fmt: off
SHAPES = [
    (1, 1), (5, 1), (1, 7), (37, 3), (3, 1, 1), (2, 3, 1, 1), (2, 3, 2), (3, 5, 3), (2, 2, 4), (3, 4, 5), (2, 8, 7),
    (2, 9, 8), (1, 15, 17), (2, 17, 33), (1, 33, 65), (1, 1, 1031), (2, 3, 4, 5, 7), (2, 3, 2, 3, 2, 5),
    (1, 3, 131, 133), (3, 2049, 3),
]
# More items, channels or positions than a launch's axis or a shader's loop can count, and enough to split over threads.
LONG_SHAPES = [(70_001, 3), (2, 70_001), (1, 70_001, 5), (70_001, 2, 3), (1, 2, 1_100_003)]
WEIGHTS = [  # format, shape, groups, output channels
    ("OIHW", (7, 3, 3, 3), 1, 7), ("OIHW", (5, 5), 1, 5), ("OIHW", (9,), 1, 9), ("OIHW", (3, 2, 2, 3, 3, 2), 1, 3),
    ("OHWI", (6, 3, 3, 5), 1, 6),
    ("HWIO", (3, 3, 5, 7), 1, 7), ("HWIO", (5, 5), 1, 5), ("HWIO", (3, 3, 64, 128), 1, 128),
    ("HWIM", (3, 3, 5, 2), 1, 10), ("HWIM", (4, 1), 1, 4),
    ("IOHW", (4, 4, 3, 3), 1, 4), ("IOHW", (6, 5, 3, 3), 3, 15), ("IOHW", (6, 1, 2, 2), 6, 6),
    ("IOHW", (10, 3, 1, 1), 2, 6), ("IOHW", (12, 8), 3, 24), ("IOHW", (96, 67, 9, 9), 3, 201),
    ("HWOI", (3, 3, 5, 7), 1, 5), ("HWOI", (2, 2, 4, 4), 1, 4), ("HWOI", (3, 5, 1), 1, 5),
]
# fmt: on
OTHER_PARAMETERS = [
    *("elu", "tanh", "swish"),
    {"function": "bounded_relu", "upper": -1},
    {"function": "lu_bounded_relu", "lower": 2, "upper": 2},
    {"function": "leaky_relu", "slope": 0},
    {"function": "leaky_relu", "slope": -3},
    {"function": "elu", "scale": 1000},
    {"function": "tanh", "scale": -1000, "slope": 0.001},
    {"function": "linear", "slope": 0, "offset": 3},
    {"function": "linear", "slope": 100, "offset": -250},
    {"function": "swish", "slope": -2},
]


def wide_range(dtype):
    """Every value of a half type; else every size of number, and closely the range where functions bend."""
    if dtype.itemsize == 2:
        with np.errstate(invalid="ignore"):
            values = np.arange(2**16, dtype=np.uint16).view(dtype.numpy).astype(np.float64)
    else:
        sizes = np.concatenate([np.logspace(-37, 38, 751), np.linspace(0, 12, 1201), np.linspace(12, 120, 433)])
        values = np.concatenate([sizes, -sizes, [nan, inf, -inf]])
    # A GPU may take a subnormal float32 for 0.
    return values[~((values != 0) & (np.abs(values) < np.finfo(np.float32).tiny))]


def _activations():
    for activation, half in zip(ACTIVATIONS, cycle([F16, BF16])):
        for dtype in (F32, F64, half):
            tensors = {"input": given(wide_range(dtype))}
            yield Case(f"range-{named(activation)}", "activation", {"activation": activation}, tensors, dtype)
    for activation in OTHER_PARAMETERS:
        tensors = {"input": given(wide_range(F32))}
        yield Case(f"range-{named(activation)}", "activation", {"activation": activation}, tensors)
    for shape in [(), (1,), (3,), (0, 3), (2, 1, 3, 1, 5, 7), (1_100_003,)]:
        yield Case("shape", "activation", {"activation": "relu"}, {"input": (shape, normal())})
    fill = sprinkled([nan, inf, -inf, 0], normal(0, 3))
    for activation, layout in zip(ACTIVATIONS, cycle(Layout)):
        yield batch_norm(f"fused-{named(activation)}", (2, 19, 5, 7), F32, layout, fill=fill, activation=activation)


def _rounding():
    """Products that float32 holds exactly, so that only the last rounding can differ: ties, subnormals, overflow."""
    gammas = [1, 1.5, -1.375, 3 / 1024, 1 + 2**-11]
    vectors = {"mean": given([0] * 5), "var": given([1] * 5), "gamma": given(gammas)}
    for dtype, layout in product((F16, BF16), Layout):
        values = wide_range(dtype)
        values = np.tile(values[~((values != 0) & (np.abs(values) < 1e-30))], (1, 5, 1))
        fill = given(values if layout is NCHW else values.transpose(0, 2, 1))[1]
        options = {"tolerance": 0}
        yield batch_norm(
            "rounding", values.shape, dtype, layout, fill=fill, vectors=vectors, options=options, epsilon=0
        )


def _large_means(layout):
    means = np.array([1e3, -1e4, 1e5, 1e6, 12345.678]) + 0.001
    fill = normal(means if layout is not NCHW else means[:, None])
    vectors = {**per_channel(5, ("beta", "gamma")), "mean": given(means)}
    for held_as in (F32, F64):
        options = {"parameter_dtype": held_as}
        yield batch_norm(f"large_{held_as}_mean", (3, 5, 67), F32, layout, fill=fill, vectors=vectors, options=options)


def _odd_parameters(layout):
    shape, ordinary = (2, 5, 19), per_channel(5, ("beta", "gamma"))
    for label, vectors in {
        "nan_parameters": {"mean": given([nan, 0, inf, 0, 0]), "gamma": given([1, 1, 1, -inf, 0])},
        "tiny_variance": {"var": given([0, 1e-12, 1e-6, 1e6, 1e30])},
        "large_beta": {"beta": given([1e3, -1e3, 1e6, 0, 300]), "gamma": given([1e3, 1e3, 1e6, 1e3, 300])},
    }.items():
        yield batch_norm(label, shape, F32, layout, vectors=ordinary | vectors)
    for held_as in (F16, BF16):
        yield batch_norm(f"parameters_in_{held_as}", shape, F32, layout, options={"parameter_dtype": held_as})


def cases():
    yield from _activations()
    yield from _rounding()
    for layout in Layout:
        yield from _large_means(layout)
        yield from _odd_parameters(layout)
        yield batch_norm("empty", (0, 3, 4, 5), F32, layout)
    for shape, dtype, layout in product(SHAPES, FLOATS, Layout):
        yield batch_norm("shape", shape, dtype, layout)
    for shape, dtype, layout in product(LONG_SHAPES, (F32, F16), Layout):
        yield batch_norm("long", shape, dtype, layout)
    for dtype, layout in product(FLOATS, Layout):
        fill = sprinkled([nan, inf, -inf, nan, -0.0])
        yield batch_norm("nan-relu", (2, 5, 3, 7), dtype, layout, fill=fill, activation="relu")
    for (weights_format, shape, groups, channels), dtype in product(WEIGHTS, FLOATS):
        attributes = {"epsilon": 1e-5, "weights_format": weights_format, "groups": groups}
        tensors = {"weights": (shape, normal()), **per_channel(channels, ("bias", "beta", "gamma"))}
        yield Case(f"{weights_format}-groups{groups}", FUSE, attributes, tensors, dtype)
