"""Pieces of models that several cases and tests use."""

import numpy as np
import onnx
from onnx import helper

from tests.models.onnx.models import NORM, Net


def normed(n, *shape):
    return n.bn(n.input(*shape), shape[1])


def wide(n, channels, **given):
    return {key: np.asarray(value, np.float32) for key, value in (n.statistics(channels) | given).items()}


def quantized(n, shape, axis, dtype=np.int8, zero=0, per_channel=True, lowest=False):
    limits, channels = np.iinfo(dtype), (shape[axis],) * per_channel
    integers = n.random.integers(limits.min + 1, limits.max, shape, endpoint=True).astype(dtype)
    integers.flat[::5] = limits.min + (not lowest)
    steps = n.floats(n.random.uniform(0.002, 0.01, channels))
    zeros = [] if zero is None else [np.full(channels, zero, dtype)]
    return n.DequantizeLinear(integers, steps, *zeros, axis=axis if per_channel else None)


def quantized_conv(n, bias=(), **options):
    y = n.Conv(n.input(2, 3, 5, 5), quantized(n, (4, 3, 3, 3), **{"axis": 0} | options), *bias)
    return n.bn(y, 4, gamma=n.floats([1.2, -0.8, 0, -1.7]))


def either(n, then, otherwise):
    return n.If(n.input(dtype=bool), then_branch=n.subgraph(then), else_branch=n.subgraph(otherwise))


def define_norm(n):
    """local.Norm, whose epsilon is the attribute eps."""

    def body():
        y = n.node(NORM, "x", "g", "b", "m", "v")
        n.nodes[-1].attribute.add(name="epsilon", ref_attr_name="eps", type=onnx.AttributeProto.FLOAT)
        return y

    n.function("Norm", list("xgbmv"), body, defaults=[helper.make_attribute("eps", 0.2)])
    return lambda x, channels, **attributes: n.Norm(x, *n.statistics(channels).values(), domain="local", **attributes)


def endless():
    """A model that folds, and whose run never ends."""
    net = Net()
    inputs = [net.info("i", [], np.int64), net.info("go", [], bool), net.info("state", [2, 4, 4, 4])]
    body = net.subgraph(lambda: [net.Identity("go"), net.Neg("state")], inputs)
    return net.model(net.Loop(2**60 * np.ones((), np.int64), np.array(True), net.bn(net.stem(), 4), body=body))
