"""Folds seeded random graphs of every operator that has a rule. Dimensions are often equal, to expose a wrong axis."""

import math

import numpy as np
import pytest

from normserve.models.fold.onnx.driver import INCONSISTENT
from tests.models.onnx.models import NORM, Net, assert_equivalent, count


class Grower:
    """Each method adds nodes after a value, and returns the new value and shape, or None if it does not apply."""

    def __init__(self, seed):
        self.net = Net(opset=18, seed=seed)
        self.random = self.net.random

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def norm(self, x, shape):
        gamma = self.net.normal(shape[1])
        return self.net.bn(x, shape[1], gamma=self.pick(gamma, np.abs(gamma))), shape

    def conv(self, x, shape):
        if not 3 <= len(shape) <= 5:
            return None
        groups = self.pick(*(g for g in (1, 1, 2, shape[1]) if shape[1] % g == 0))
        outputs, spatial = groups * self.pick(1, 2, 4), len(shape) - 2
        kernel, pad = self.pick(1, min(2, *shape[2:])), self.pick(0, 0, 1)
        if self.random.random() < 0.25:
            weights = self.net.normal(shape[1], outputs // groups, *[kernel] * spatial)
            return self.net.ConvTranspose(x, weights, group=groups), (
                shape[0],
                outputs,
                *(e + kernel - 1 for e in shape[2:]),
            )
        y = self.net.conv(
            x, shape[1], outputs, [kernel] * spatial, self.pick(0, 1), group=groups, pads=[pad] * 2 * spatial
        )
        return y, (shape[0], outputs, *(e + 2 * pad - kernel + 1 for e in shape[2:]))

    def product(self, x, shape):
        n, width = self.net, self.pick(2, 4)
        if len(shape) == 2 and self.pick(0, 1):
            flip_a, flip_b = self.pick(0, 0, 1), self.pick(0, 1)
            rows, depth = shape[::-1] if flip_a else shape
            weights = n.normal(width, depth) if flip_b else n.normal(depth, width)
            bias = self.pick([], [n.normal(width)], [n.normal(rows, 1)])
            return n.Gemm(x, weights, *bias, transA=flip_a, transB=flip_b, alpha=0.5, beta=2.0), (rows, width)
        if self.pick(0, 1):
            return n.MatMul(n.normal(width, shape[-2]), x), (*shape[:-2], width, shape[-1])
        return n.MatMul(x, n.normal(shape[-1], width)), (*shape[:-1], width)

    def transpose(self, x, shape):
        order = self.random.permutation(len(shape)).tolist()
        return self.net.Transpose(x, perm=order), tuple(shape[axis] for axis in order)

    def reshape(self, x, shape):
        kept = self.pick(0, 1, 1, 2)
        new, rest = list(shape[:kept]), math.prod(shape[kept:])
        for _ in range(self.pick(0, 1, 2) + (kept == 0)):
            new.append(self.pick(*(d for d in range(1, 9) if rest % d == 0)))
            rest //= new[-1]
        return self.net.Reshape(x, [0] * kept + new[kept:] + [-1]), (*new, rest)

    def elementwise(self, x, shape):
        extents = [self.pick(1, 1, extent if extent > 1 else 2) for extent in shape][self.pick(0, 1, len(shape)) :]
        constant = self.net.floats(self.random.uniform(0.5, 2, extents) * self.pick(1, -1))
        kind = self.pick("Add", "Add", "Sub", "Mul", "Div")
        inputs = (x, constant) if kind == "Div" or self.pick(0, 1) else (constant, x)
        return self.net.node(kind, *inputs), np.broadcast_shapes(shape, constant.shape)

    def chain(self, x, shape):
        axis = self.pick(1, 1, 1, len(shape) - 1)
        for _ in range(self.pick(1, 2, 2, 3, 4)):
            extents = self.pick((), (1,), *[(shape[axis], *[1] * (len(shape) - 1 - axis))] * 2)
            constant = self.net.floats(self.random.uniform(0.5, 2, extents) * self.pick(1, 1, -1))
            kind = self.pick("Add", "Sub", "Mul", "Div")
            x = self.net.node(kind, *((x, constant) if kind == "Div" or self.pick(0, 1) else (constant, x)))
        return x, shape

    def resample(self, x, shape):
        if len(shape) != 4:
            return None
        n, c, h, w = shape
        if c % 4 == 0 and self.pick(0, 1):
            return self.net.DepthToSpace(x, blocksize=2, mode=self.pick("DCR", "CRD")), (n, c // 4, 2 * h, 2 * w)
        if h % 2 == w % 2 == 0 and self.pick(0, 1):
            return self.net.SpaceToDepth(x, blocksize=2), (n, 4 * c, h // 2, w // 2)
        return self.net.Resize(x, "", "", [n, c, h + 1, w], mode=self.pick("nearest", "linear")), (n, c, h + 1, w)

    def join(self, x, shape):
        source = self.pick(x, self.net.input(*shape), self.net.input(*shape))
        other = self.pick(self.norm, self.norm, self.relu)(source, shape)[0]
        inputs = self.pick((x, other), (other, x))
        if self.pick(0, 1):
            return self.net.node(self.pick("Add", "Sub", "Sum"), *inputs), shape
        axis = self.pick(1, 1, -1, 0)
        return self.net.Concat(*inputs, axis=axis), self.with_extent(shape, axis, 2 * shape[axis])

    def cut(self, x, shape):
        axis = self.pick(1, 1, -1, 0)
        if shape[axis] < 2:
            return None
        rest = self.with_extent(shape, axis, shape[axis] - 1)
        if self.pick(0, 1):
            return self.net.Slice(x, [1], [99], [axis]), rest
        first, second = self.net.Split(x, [1, shape[axis] - 1], axis=axis, outputs=2)
        self.outputs.append(self.pick(self.product, self.norm)(first, self.with_extent(shape, axis, 1))[0])
        return second, rest

    def pad(self, x, shape):
        axis = self.pick(1, -1, -1)
        y = self.net.Pad(x, [1, 0], "", [axis], mode=self.pick("edge", "constant"))
        return y, self.with_extent(shape, axis, shape[axis] + 1)

    def pool(self, x, shape):
        if len(shape) < 3:
            return None
        if len(shape) > 5 or self.pick(0, 1):
            axis, keep = self.pick(*range(len(shape))), self.pick(0, 1)
            return self.net.ReduceMean(x, [axis], keepdims=keep), (*shape[:axis], *[1] * keep, *shape[axis + 1 :])
        spatial = len(shape) - 2
        kind, extra = self.pick(("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}))
        return self.net.node(kind, x, kernel_shape=[2] * spatial, pads=[1] * spatial + [0] * spatial, **extra), shape

    def relu(self, x, shape):
        return self.net.LeakyRelu(x, alpha=0.3), shape

    @staticmethod
    def with_extent(shape, axis, extent):
        return tuple(extent if index == axis % len(shape) else old for index, old in enumerate(shape))

    def model(self):
        shape = tuple(self.pick(1, 2, 2, 4, 4) for _ in range(self.pick(2, 3, 4)))
        x, self.outputs = self.net.input(*shape), []
        steps = (
            [self.norm, self.chain] * 3
            + [self.resample]
            + [self.conv, self.product, self.transpose, self.reshape, self.elementwise] * 2
        )
        for _ in range(12):
            x, shape = self.pick(*steps, self.join, self.cut, self.pad, self.pool, self.relu)(x, shape) or (x, shape)
            if self.random.random() < 0.04 and self.net.nodes:
                self.outputs.append(x)
        return self.net.model(list(dict.fromkeys([*self.outputs, x])))


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(6))
def test_random_graphs_are_never_folded_wrongly(fold, batch):
    folds = chains = 0
    for seed in range(50 * batch, 50 * batch + 50):
        original = Grower(seed).model()
        report, folded = fold(original)
        assert_equivalent(original, folded, 1e-4)
        assert count(folded, NORM) == report.kept
        assert not any(INCONSISTENT in (each.reason or "") for each in report.batch_norms + report.chains), seed
        assert report.nodes_after == len(folded.graph.node)
        if not report.folded:
            assert report.nodes_after <= report.nodes_before, seed
        again, _ = fold(folded)
        assert (again.folded, again.nodes_after) == (0, report.nodes_after), seed
        chains += sum(each.folded for each in report.chains)
        folds += report.folded
    assert min(folds, chains) > 20  # otherwise the test would prove little


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_verification_accepts_every_correctly_folded_random_graph(fold):
    for seed in range(1000, 1040):
        report, _ = fold(Grower(seed).model(), verify=True)
        assert report.verified == "model", seed
        assert not [warning for warning in report.warnings if "int8" not in warning], seed
