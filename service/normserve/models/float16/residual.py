"""Scales down a norm's input if that input itself is too large for float16, as T5's residual stream is.

A norm's output does not depend on the scale of its input. So the sums that make up the input, and the weights that
write to them, can all be multiplied by one power of two, which loses no precision. Any other reader of those values
gets the old scale back from a Mul.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from normserve.models.float16.probes import HEADROOM
from normserve.models.norms.builder import EditBuilder
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.formula import FLOAT16_MAX
from normserve.models.norms.guard import MAX_CONSTANT
from normserve.models.onnx.graph import op, operand, operands
from normserve.models.refusals import CannotRewrite

MAX_PEAK = FLOAT16_MAX / HEADROOM
"""A norm's input is scaled down if its largest magnitude is above this."""

_SCALE_ALL = ("Add", "Concat", "Max", "Mean", "Min", "Sub", "Sum")
"""To scale the output of one of these, all of its inputs are scaled."""
_SCALE_FIRST = frozenset(
    "Abs AveragePool Cast CastLike DepthToSpace Dropout Expand Flatten Gather GlobalAveragePool GlobalMaxPool Identity "  # noqa: SIM905
    "LeakyRelu MaxPool Neg PRelu ReduceMean Relu Reshape Slice SpaceToDepth Squeeze Tile Transpose Unsqueeze".split()
)
"""To scale the output of one of these, only its first input is scaled."""
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Mul", "Div")


@dataclass(frozen=True)
class ScaledValue:
    """A new value that holds the numbers of an old one, multiplied by `factor`."""

    value: ir.Value
    factor: float


def scale_down(
    facts: GraphFacts, peaks: Mapping[ir.Value, float], chosen: set[ir.Value]
) -> dict[ir.Value, ScaledValue]:
    """Adds a scaled-down version of each chosen value that needs one and can have one.

    `peaks` holds the largest magnitude of every value for which one was measured.
    """
    scaled: dict[ir.Value, ScaledValue] = {}
    small = {value for value, peak in peaks.items() if peak <= MAX_PEAK}
    for value, peak in sorted(peaks.items(), key=lambda item: -item[1]):
        if value in chosen and value not in small and value not in scaled and facts.editor.current(value) is value:
            stream = _Stream(facts, small, value)
            if stream.has_weights or (stream.nodes and peak > FLOAT16_MAX):
                scaled |= stream.scale(2.0 ** math.floor(math.log2(MAX_PEAK / peak)))
    return {value: new for value, new in scaled.items() if value not in small}


class _Stream:
    """The values that must be scaled together with `start`. It ends at weights, and at values known to be small."""

    def __init__(self, facts: GraphFacts, small: set[ir.Value], start: ir.Value) -> None:
        self.facts = facts
        self.nodes: dict[ir.Node, list[int]] = {}
        """Each node whose output is scaled, with the indices of the inputs that are scaled to achieve that."""
        pending = [start.producer()]
        while pending:
            node = pending.pop()
            if node is None or node in self.nodes or not (indices := self._passed_through(node) or self._weights(node)):
                continue
            self.nodes[node] = indices
            if self._passed_through(node):
                sources = (node.inputs[index] for index in indices)
                pending += [v.producer() for v in sources if v and v not in small and v not in self.facts.constants]
            if node.outputs[0] not in small:  # later sums of this value may be too large as well
                pending += [reader for reader, index in node.outputs[0].uses() if index in self._passed_through(reader)]

    @property
    def has_weights(self) -> bool:
        return any(self._is_weight(node.inputs[index]) for node, indices in self.nodes.items() for index in indices)

    def _passed_through(self, node: ir.Node) -> list[int]:
        """The inputs whose scale the node passes on to its output. Empty if the stream ends at this node."""
        if len([value for value in node.outputs if value.name]) != 1 or not self.facts.is_float(node.outputs[0]):
            return []
        indices = []
        if op(node) in _SCALE_ALL:
            indices = list(range(len(node.inputs)))
        elif op(node) == "Where":
            indices = [1, 2]
        elif op(node) in _SCALE_FIRST:
            indices = [0]
        # Scale the data and not the constant, since the data may overflow before this node.
        elif op(node) in ("Mul", "Div"):
            for index, (data, other) in enumerate([operands(node), operands(node)[::-1]][: 1 + (op(node) == "Mul")]):
                if other in self.facts.constants and op(data.producer()) in (*_LAYERS[:4], *_SCALE_ALL):
                    indices = [index]
        return indices if all(self.facts.is_float(operand(node, index)) for index in indices) else []

    def _weights(self, node: ir.Node) -> list[int]:
        """The inputs of a layer to scale: its weights and bias, or its data where the weights cannot be changed."""
        if op(node) not in _LAYERS or not self.facts.is_float(node.outputs[0]):
            return []
        factor = 1 if op(node) != "Div" and self._is_weight(operand(node, 1)) else 0
        return [factor, 2] if operand(node, 2) else [factor]

    def _is_weight(self, value: ir.Value | None) -> bool:
        constants = self.facts.constants
        if value is None or value not in constants or constants.is_quantized(value):
            return False
        try:
            return constants.stored(value) is not None or constants.read(value) is not None
        except CannotRewrite:
            return False

    def scale(self, factor: float) -> dict[ir.Value, ScaledValue]:
        """Adds a scaled copy of each node. Readers of an old value get the copy's output divided by `factor`."""
        facts = self.facts
        scaled: dict[ir.Value, ir.Value] = {}
        entries: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

        def scaled_input(value: ir.Value, build: EditBuilder) -> ir.Value:
            key = value, build.place.graph
            if value not in scaled and key not in entries:
                if self._is_weight(value):
                    entries[key] = build.changed_constant(value, lambda array: array * factor)
                else:
                    entries[key] = _times_in_steps(
                        EditBuilder(facts, build.place, build.scope, facts.dtypes[value]), value, factor
                    )
            return scaled.get(value) or entries[key]

        ordered = [node for node in facts.editor.model.graph.all_nodes() if node in self.nodes]
        builders = {
            node: EditBuilder(facts, node, node.name or "scaled", facts.dtypes[node.outputs[0]]) for node in ordered
        }
        for node, build in builders.items():
            inputs = {index: scaled_input(value, build) for index in self.nodes[node] if (value := node.inputs[index])}
            scaled[node.outputs[0]] = build.copy(node, inputs)
        for node, build in builders.items():
            build.replace(node.outputs[0], _times_in_steps(build, scaled[node.outputs[0]], 1 / factor))
        return {value: ScaledValue(new, factor) for value, new in scaled.items()}


def _times_in_steps(build: EditBuilder, value: ir.Value, factor: float) -> ir.Value:
    """Multiplies by `factor`, in several steps if float16 cannot hold it as a normal number."""
    while factor != 1:
        step = min(max(factor, 1 / MAX_CONSTANT), MAX_CONSTANT)
        value, factor = build("Mul", value, step), factor / step
    return value
