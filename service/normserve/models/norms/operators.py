"""The norm operators of ONNX and of ONNX Runtime. Each class can spell its operator out as plain nodes.

The float16 simulation runs those nodes in place of the operator, and a repair writes them if it cannot keep it.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import onnx_ir as ir

from normserve.models.norms.builder import EditBuilder, NodeBuilder, Ref, spell_out
from normserve.models.norms.facts import UNKNOWN_RANK, GraphFacts
from normserve.models.norms.formula import FLOAT16_SMALLEST, Epsilon, Formula, Kind, SquareStatistic
from normserve.models.onnx.graph import attribute, op, operand

Inputs = Sequence[Ref | None]
"""A node's inputs as values of a builder, padded to `MAX_INPUTS`. An absent input is None."""

MAX_INPUTS = 9


class NormOperator:
    """One norm node, as four steps: `source`, `rows`, the formula, and `finish`."""

    kind: Kind
    formula: Formula | None = None
    """None for a batch norm or LRN, which take no statistics of rows."""
    since_opset: ClassVar[int | None] = None
    """The first opset in which this is a standard ONNX operator. None for ONNX Runtime's own operators."""
    sum_output: ClassVar[int | None] = None
    """For an operator that adds tensors before it normalizes, the index of the output that gives their sum."""
    statistics_outputs: ClassVar[dict[int, str]] = {}
    """The optional outputs that give the "mean" or the "inverse" of the root, by index."""
    gamma: ClassVar[int | None] = 1
    beta: ClassVar[int | None] = 2
    """`gamma` and `beta` are the indices of the inputs that `finish` multiplies by and adds."""
    narrow_sum: ClassVar[bool] = False
    """Whether some runtimes expand the operator into nodes, and so round the sum of its squares to float16."""
    reshapes = False
    """Whether `rows` changes the shape of the source."""

    def __init__(self, facts: GraphFacts, node: ir.Node) -> None:
        self.facts, self.node = facts, node
        self.shape = facts.shape(node.inputs[0])  # type: ignore[arg-type]
        self.epsilon: float | None = float(attribute(node, "epsilon", 1e-5))

    @property
    def is_standard(self) -> bool:
        return self.since_opset is not None and self.facts.opset >= self.since_opset and not self.node.domain

    def output_is_used(self, output: int) -> bool:
        return any(value.uses() or value.is_graph_output() for value in self.node.outputs[output : output + 1])

    def source(self, build: NodeBuilder, inputs: Inputs) -> Ref:
        """The tensor that is normalized. A fused operator computes it as a sum of several inputs."""
        return inputs[0]

    def rows(self, build: NodeBuilder, x: Ref) -> Ref:
        """Reshapes the source so that the formula's axes span one row."""
        return x

    def finish(self, build: NodeBuilder, normalized: Ref, x: Ref, inputs: Inputs) -> Ref:
        """Restores the shape of the source `x`, and applies gamma and beta."""
        return build.affine(normalized, *(index and inputs[index] for index in (self.gamma, self.beta)))

    def other_outputs(self, build: NodeBuilder, x: Ref, root: Ref, inputs: Inputs) -> dict[int, Ref]:
        """The outputs after the first, by index."""
        outputs = {} if self.sum_output is None else {self.sum_output: x}
        for index, what in self.statistics_outputs.items():
            if self.output_is_used(index) and self.formula:
                mean = what == "mean"
                rows = self.rows(build, x)
                outputs[index] = (
                    build.along("ReduceMean", rows, self.formula.axes) if mean else build("Reciprocal", root)
                )
        return outputs

    def write_fused(self, build: EditBuilder, x: ir.Value, inputs: Inputs, epsilon: float | None) -> ir.Value:
        """Writes one operator that normalizes the source `x`, with a new epsilon, and returns its output."""
        return build.copy(self.node, {0: x}, **({} if epsilon is None else {"epsilon": epsilon}))

    def normalize(self, build: NodeBuilder, x: Ref, inputs: Inputs) -> tuple[Ref, Ref]:
        """The normalized rows of the source `x`, and the root that they were divided by."""
        assert self.formula is not None
        return spell_out(build, self.rows(build, x), self.formula)

    def spell(self, build: NodeBuilder, inputs: Inputs) -> dict[int, Ref]:
        """Writes the operator as plain nodes, and returns its outputs by index."""
        x = self.source(build, inputs)
        normalized, root = self.normalize(build, x, inputs)
        return {0: self.finish(build, normalized, x, inputs), **self.other_outputs(build, x, root, inputs)}

    def _count(self, axes: Sequence[int]) -> int | None:
        return None if self.shape is None else _product([self.shape[axis] for axis in axes])

    def _parameter_shape(self) -> tuple[int | str, ...] | None:
        gamma = operand(self.node, self.gamma or 1)
        return None if gamma is None else self.facts.shape(gamma)


def _product(extents: Sequence[int | str] | None) -> int | None:
    """The number of elements in a shape, or None if the shape is unknown, empty or dynamic."""
    fixed = [extent for extent in extents or () if isinstance(extent, int)]
    return math.prod(fixed) if extents and len(fixed) == len(extents) else None


class LayerNorm(NormOperator):
    kind = Kind.LAYER
    since_opset: ClassVar[int | None] = 17
    statistics_outputs: ClassVar = {1: "mean", 2: "inverse"}

    def __init__(self, facts: GraphFacts, node: ir.Node) -> None:
        super().__init__(facts, node)
        first, parameters = attribute(node, "axis", -1), self._parameter_shape()
        self.reshapes = first >= 0 and self.shape is None  # without the rank, the axes cannot be listed
        axes = (-1,) if self.reshapes else tuple(range(first if first < 0 else first - len(self.shape or ()), 0))
        count = self._count(axes)
        if not count and not self.reshapes and len(parameters or ()) == len(axes) and 1 not in (parameters or ()):
            count = _product(parameters)
        self.formula = Formula(axes, count, self.kind is Kind.LAYER, inner=Epsilon(self.epsilon or 0))

    def rows(self, build: NodeBuilder, x: Ref) -> Ref:
        return build("Flatten", x, axis=attribute(self.node, "axis")) if self.reshapes else x

    def finish(self, build: NodeBuilder, normalized: Ref, x: Ref, inputs: Inputs) -> Ref:
        normalized = build("Reshape", normalized, build("Shape", x)) if self.reshapes else normalized
        return super().finish(build, normalized, x, inputs)

    def other_outputs(self, build: NodeBuilder, x: Ref, root: Ref, inputs: Inputs) -> dict[int, Ref]:
        outputs = super().other_outputs(build, x, root, inputs)
        if not (self.reshapes and outputs):
            return outputs
        shape, axis = build("Shape", x), attribute(self.node, "axis")
        kept, reduced = build("Slice", shape, (0,), (axis,)), build("Slice", shape, (axis,), (UNKNOWN_RANK,))
        shape = build("Concat", kept, build("Div", reduced, reduced), axis=0)
        return {index: build("Reshape", statistic, shape) for index, statistic in outputs.items()}


class RmsNorm(LayerNorm):
    kind, beta = Kind.RMS, None
    since_opset: ClassVar[int | None] = 23
    statistics_outputs: ClassVar = {}
    narrow_sum: ClassVar[bool] = True


class SimplifiedLayerNorm(RmsNorm):
    since_opset, narrow_sum = None, False
    statistics_outputs: ClassVar = {1: "inverse"}


class SkipLayerNorm(LayerNorm):
    since_opset, sum_output, gamma = None, 3, 2
    beta: ClassVar[int | None] = 3
    bias: ClassVar[int] = 4

    def __init__(self, facts: GraphFacts, node: ir.Node) -> None:
        NormOperator.__init__(self, facts, node)
        self.epsilon = float(attribute(node, "epsilon", 1e-12))
        count = _product(self._parameter_shape())
        self.formula = Formula((-1,), count, self.kind is Kind.LAYER, inner=Epsilon(self.epsilon))

    def source(self, build: NodeBuilder, inputs: Inputs) -> Ref:
        return build("Add", build.affine(inputs[0], None, inputs[self.bias]), inputs[1])

    def write_fused(self, build: EditBuilder, x: ir.Value, inputs: Inputs, epsilon: float | None) -> ir.Value:
        # ONNX Runtime has both of these operators in every opset.
        op_type = "LayerNormalization" if self.kind is Kind.LAYER else "SimplifiedLayerNormalization"
        parameters = [inputs[index] for index in (self.gamma, self.beta) if index and inputs[index]]
        return build(op_type, x, *parameters, axis=-1, epsilon=epsilon)


class SkipSimplifiedLayerNorm(SkipLayerNorm):
    kind, beta, bias = Kind.RMS, None, 3


class EmbedLayerNorm(SkipLayerNorm):
    sum_output, gamma, beta = 2, 5, 6
    statistics_outputs: ClassVar = {}

    def source(self, build: NodeBuilder, inputs: Inputs) -> Ref:
        ids, segment_ids, words, positions, segments, _, _, _, position_ids = inputs
        if position_ids is None:
            placed = build("Slice", positions, (0,), build("Gather", build("Shape", ids), (1,)))
        else:
            placed = build("Gather", positions, position_ids)
        total = build("Add", build("Gather", words, ids), placed)
        return total if segment_ids is None else build("Add", total, build("Gather", segments, segment_ids))

    def other_outputs(self, build: NodeBuilder, x: Ref, root: Ref, inputs: Inputs) -> dict[int, Ref]:
        outputs = super().other_outputs(build, x, root, inputs)
        if self.output_is_used(1):  # the number of tokens that the mask keeps
            mask = build("Sub", inputs[0], inputs[0]) if inputs[7] is None else inputs[7]
            outputs[1] = build.along("ReduceSum", mask, [1], keepdims=0)
        return outputs


class InstanceNorm(NormOperator):
    kind = Kind.INSTANCE
    since_opset: ClassVar[int | None] = 1
    reshapes = True

    def __init__(self, facts: GraphFacts, node: ir.Node) -> None:
        super().__init__(facts, node)
        axes = (2,) if self.shape is None else tuple(range(2, len(self.shape)))
        self.formula = Formula(axes, self._count(axes), True, inner=Epsilon(self.epsilon or 0))

    def rows(self, build: NodeBuilder, x: Ref) -> Ref:
        return build("Reshape", x, (0, 0, -1)) if self.shape is None else x

    def finish(self, build: NodeBuilder, normalized: Ref, x: Ref, inputs: Inputs) -> Ref:
        rank = 3 if self.shape is None else len(self.shape)
        y = build.affine(normalized, build.by_channel(inputs[1], rank), build.by_channel(inputs[2], rank))
        return build("Reshape", y, build("Shape", x)) if self.shape is None else y


class GroupNorm(InstanceNorm):
    kind = Kind.GROUP
    since_opset: ClassVar[int | None] = 18

    def __init__(self, facts: GraphFacts, node: ir.Node) -> None:
        NormOperator.__init__(self, facts, node)
        self.groups = int(attribute(node, "num_groups") or attribute(node, "groups"))
        elements = None if self.shape is None else _product(self.shape[1:])
        self.formula = Formula((2,), elements and elements // self.groups, True, inner=Epsilon(self.epsilon or 0))

    def rows(self, build: NodeBuilder, x: Ref) -> Ref:
        return build("Reshape", x, (0, self.groups, -1))

    def finish(self, build: NodeBuilder, normalized: Ref, x: Ref, inputs: Inputs) -> Ref:
        if self.is_standard and self.facts.opset < 21:  # before opset 21, gamma and beta have one value a group
            normalized = build.affine(normalized, build.by_channel(inputs[1], 3), build.by_channel(inputs[2], 3))
            return build("Reshape", normalized, build("Shape", x))
        y = build("Reshape", normalized, build("Shape", x))
        return super().finish(build, InstanceNorm.rows(self, build, y), x, inputs)


class RuntimeGroupNorm(GroupNorm):
    """ONNX Runtime's GroupNorm. Its channels come last by default, and it may end in a SiLU."""

    since_opset = None

    def __init__(self, facts: GraphFacts, node: ir.Node) -> None:
        super().__init__(facts, node)
        self.channels_last = bool(attribute(node, "channels_last", 1))
        if self.channels_last:
            assert self.formula is not None
            self.formula = Formula((1, 3), self.formula.count, True, inner=self.formula.inner)

    def rows(self, build: NodeBuilder, x: Ref) -> Ref:
        if not self.channels_last:
            return super().rows(build, x)
        width = build("Div", build("Gather", build("Shape", x), (3,)), (self.groups,))
        return build("Reshape", x, build("Concat", (0, -1, self.groups), width, axis=0))

    def finish(self, build: NodeBuilder, normalized: Ref, x: Ref, inputs: Inputs) -> Ref:
        if self.channels_last:
            y = build.affine(build("Reshape", normalized, build("Shape", x)), inputs[1], inputs[2])
        else:
            y = super().finish(build, normalized, x, inputs)
        return build("Mul", y, build("Sigmoid", y)) if attribute(self.node, "activation") else y


class SkipGroupNorm(RuntimeGroupNorm):
    sum_output = 1

    def source(self, build: NodeBuilder, inputs: Inputs) -> Ref:
        skip, bias = inputs[3], inputs[4]
        if self.facts.rank(self.node.inputs[3]) == 2:  # type: ignore[arg-type]
            skip = build.along("Unsqueeze", skip, [1, 2] if self.channels_last else [2, 3])
        return build(
            "Add", build.affine(inputs[0], None, bias if self.channels_last else build.by_channel(bias, 4)), skip
        )

    def write_fused(self, build: EditBuilder, x: ir.Value, inputs: Inputs, epsilon: float | None) -> ir.Value:
        output = super().write_fused(build, x, inputs, epsilon)
        node = output.producer()
        assert node is not None
        node.op_type = "GroupNorm"
        node.resize_inputs(3)
        return output


class L2Norm(NormOperator):
    kind, since_opset, gamma, beta = Kind.L2, 1, None, None

    def __init__(self, facts: GraphFacts, node: ir.Node) -> None:
        super().__init__(facts, node)
        axes = (attribute(node, "axis", -1),)
        # The operator has no epsilon, but gives 0 for a row of zeros. The smallest possible lower bound does the same.
        self.epsilon = None
        self.formula = Formula(
            axes, self._count(axes), False, SquareStatistic.SUM, outer=Epsilon(FLOAT16_SMALLEST, added=False)
        )


class MeanVarianceNorm(L2Norm):
    since_opset = 9

    def __init__(self, facts: GraphFacts, node: ir.Node) -> None:
        NormOperator.__init__(self, facts, node)
        self.epsilon = float(attribute(node, "epsilon", 1e-9))
        axes = tuple(attribute(node, "axes", (0, 2, 3)) or range(len(self.shape or ())))
        self.kind = centred_kind(axes, self.shape)
        self.formula = Formula(axes, self._count(axes), True, outer=Epsilon(self.epsilon))


class BatchNorm(NormOperator):
    kind, since_opset, gamma, beta = Kind.BATCH, 1, None, None

    @property
    def is_training(self) -> bool:
        return bool(attribute(self.node, "training_mode")) or any(value.name for value in self.node.outputs[1:])

    def normalize(self, build: NodeBuilder, x: Ref, inputs: Inputs) -> tuple[Ref, Ref]:
        rank = 3 if self.shape is None else len(self.shape)
        rows = build("Reshape", x, (0, 0, -1)) if self.shape is None else x
        spatial = attribute(self.node, "spatial", 1)
        gamma, beta, mean, var = (build.by_channel(each, rank if spatial else 0) for each in inputs[1:5])
        if self.is_training:
            formula = Formula((0, *range(2, rank)), None, True, inner=Epsilon(self.epsilon or 0))
            normalized, root = spell_out(build, rows, formula)
        else:
            root = build("Sqrt", build("Add", var, self.epsilon))
            normalized = build("Div", build("Sub", rows, mean), root)
        y = build.affine(normalized, gamma, beta)
        return build("Reshape", y, build("Shape", x)) if self.shape is None else y, root


class LocalResponseNorm(NormOperator):
    kind, since_opset, gamma, beta = Kind.LOCAL_RESPONSE, 1, None, None

    def __init__(self, facts: GraphFacts, node: ir.Node) -> None:
        super().__init__(facts, node)
        self.epsilon = None

    def normalize(self, build: NodeBuilder, x: Ref, inputs: Inputs) -> tuple[Ref, Ref]:
        size = attribute(self.node, "size")
        squares = build.along("Unsqueeze", build("Reshape", build("Mul", x, x), (0, 0, -1)), [1])
        window = {"kernel_shape": [size, 1], "pads": [(size - 1) // 2, 0, size // 2, 0], "count_include_pad": 1}
        mean = build("Reshape", build("AveragePool", squares, **window), build("Shape", x))
        alpha, beta, bias = (attribute(self.node, *each) for each in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0)))
        root = build("Pow", build("Add", build("Mul", mean, alpha), bias), beta)
        return build("Div", x, root), root


_OPERATORS: dict[tuple[str, str], tuple[type[NormOperator], int]] = {
    ("", "BatchNormalization"): (BatchNorm, 5),
    ("", "GroupNormalization"): (GroupNorm, 3),
    ("", "InstanceNormalization"): (InstanceNorm, 3),
    ("", "LayerNormalization"): (LayerNorm, 2),
    ("", "LpNormalization"): (L2Norm, 1),
    ("", "LRN"): (LocalResponseNorm, 1),
    ("", "MeanVarianceNormalization"): (MeanVarianceNorm, 1),
    ("", "RMSNormalization"): (RmsNorm, 2),
    ("", "SimplifiedLayerNormalization"): (SimplifiedLayerNorm, 2),
    ("com.microsoft", "EmbedLayerNormalization"): (EmbedLayerNorm, 1),
    ("com.microsoft", "GroupNorm"): (RuntimeGroupNorm, 3),
    ("com.microsoft", "SkipGroupNorm"): (SkipGroupNorm, 4),
    ("com.microsoft", "SkipLayerNormalization"): (SkipLayerNorm, 3),
    ("com.microsoft", "SkipSimplifiedLayerNormalization"): (SkipSimplifiedLayerNorm, 3),
}
"""By domain and operator: the class, and the number of inputs that the operator requires."""


def operator_of(facts: GraphFacts, node: ir.Node) -> NormOperator | None:
    """The node as a norm operator. None if it is another operator, or has invalid inputs or attributes."""
    form, required = _OPERATORS.get((node.domain, node.op_type), (None, 0))
    if form is None or not node.outputs or any(operand(node, index) is None for index in range(required)):
        return None
    if op(node) == "LpNormalization" and attribute(node, "p", 2) != 2:
        return None
    try:
        found = form(facts, node)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        return None
    sound = 0 <= (found.epsilon or 0) < math.inf and (found.formula is None or found.formula.axes)
    return found if sound else None


def centred_kind(axes: Sequence[int], shape: tuple[int | str, ...] | None) -> Kind:
    """The usual name for a norm that subtracts the mean over these axes."""
    if shape is None:
        return Kind.LAYER
    rank = len(shape)
    covered = {axis % rank for axis in axes}
    if 0 in covered and len(covered) < rank and shape[0] != 1:
        return Kind.BATCH
    spatial = rank > 3 and 0 not in covered and len(covered) == rank - 2
    # The number of features is always fixed. So a dynamic last axis after a fixed channel axis must be time.
    over_time = rank == 3 and covered == {2} and isinstance(shape[1], int) and not isinstance(shape[2], int)
    return Kind.INSTANCE if spatial or (over_time and shape[1] != 1) else Kind.LAYER
