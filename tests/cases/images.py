"""Image normalization."""

from itertools import product
from math import inf, nan

from normserve.tensors import Layout
from tests.cases.case import BF16, F16, F32, F64, I8, NCHW, NHWC, U8, image, sprinkled, uniform

EXTENTS = [(1, 1, 1), (2, 1, 7), (3, 5, 3), (2, 17, 31), (1, 131, 133)]  # batch, height, width


def _shapes(channels, extents=EXTENTS):
    return [(batch, channels, height, width) for batch, height, width in extents]


def cases():
    for channels, reverse in product((1, 2, 3, 4, 5, 37), (False, True)):
        for shape in _shapes(channels):
            yield image("shape", shape, output_layout="NCHW", reverse_channels=reverse)
    for channels, source, target, reverse in product((1, 3, 4, 7), Layout, Layout, (False, True)):
        for shape in _shapes(channels, EXTENTS[2:4]):
            yield image("order", shape, U8, source, output_layout=target.value, reverse_channels=reverse)

    planar = {"output_layout": "NCHW"}
    for shape in _shapes(3):
        yield image("shape", shape, **planar).converting(F16)
        yield image("shape", shape, **planar).converting(I8, 0.02, -14)
    for shape in _shapes(4, EXTENTS[2:4]):
        yield image("shape", shape, **planar).converting(BF16)
    odd = (2, 3, 17, 31)
    yield image("quantized", odd, fill=uniform(0, 1), rescale=1, **planar).quantized(I8, 1 / 255, -128)
    yield image("floats", odd, F32, fill=sprinkled([nan, inf, -inf], uniform(0, 255)), **planar)
    yield image("floats", odd, F16, NCHW, output_layout="NHWC", reverse_channels=True)
    yield image("floats", odd, F64, **planar)
    for rescale in (0, 1, -2.5, 1e-30):
        yield image(f"rescale{rescale}", odd, rescale=rescale, **planar)
    yield image("many_items", (70_001, 3, 1, 2), **planar)
    yield image("many_channels", (1, 2051, 3, 5), U8, NHWC, **planar)
    yield image("large", (3, 3, 613, 617), **planar)
    yield image("empty", (0, 3, 4, 5), **planar)
