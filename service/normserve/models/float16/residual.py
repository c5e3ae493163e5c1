"""Scales down a norm's input where that input itself is too large for float16, as T5's residual stream is.

A norm does not see the scale of its input. So the sums that make up the input, and the weights that write to them,
can all be multiplied by one power of two, which changes no digit. Any other reader gets the old scale back from a Mul.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from normserve.models.float16.probes import HEADROOM
from normserve.models.norms.builder import EditBuilder
from normserve.models.norms.facts import Facts
from normserve.models.norms.formula import FLOAT16_MAX
from normserve.models.onnx.graph import op, operand, operands
from normserve.models.refusals import CannotRewrite

MAX_PEAK = FLOAT16_MAX / HEADROOM

_SCALE_ALL = ("Add", "Concat", "Max", "Mean", "Min", "Sub", "Sum")
_SCALE_FIRST = frozenset(
    "Abs AveragePool Cast CastLike DepthToSpace Dropout Expand Flatten Gather GlobalAveragePool GlobalMaxPool Identity "  # noqa: SIM905
    "LeakyRelu MaxPool Neg PRelu ReduceMean Relu Reshape Slice SpaceToDepth Squeeze Tile Transpose Unsqueeze".split()
)
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Mul", "Div")


@dataclass(frozen=True)
class Twin:
    """Stands in for a value, and holds its numbers times `factor`."""

    value: ir.Value
    factor: float


def scale_down(facts: Facts, peaks: Mapping[ir.Value, float], chosen: set[ir.Value]) -> dict[ir.Value, Twin]:
    """A smaller twin for each of the chosen values that needs one and can have it. `peaks` are all that are known."""
    twins: dict[ir.Value, Twin] = {}
    small = {value for value, peak in peaks.items() if peak <= MAX_PEAK}
    for value, peak in sorted(peaks.items(), key=lambda item: -item[1]):
        if value in chosen and value not in small and value not in twins and facts.editor.current(value) is value:
            stream = _Stream(facts, small, value)
            if stream.has_weights or (stream.nodes and peak > FLOAT16_MAX):
                twins |= stream.scale(2.0 ** math.floor(math.log2(MAX_PEAK / peak)))
    return {value: twin for value, twin in twins.items() if value not in small}


class _Stream:
    """The values that must be scaled together. It ends where a norm has shown a value to be small."""

    def __init__(self, facts: Facts, small: set[ir.Value], start: ir.Value) -> None:
        self.facts = facts
        self.nodes: dict[ir.Node, list[int]] = {}
        """Each node whose result is scaled, and the inputs that are scaled to that end."""
        pending = [start.producer()]
        while pending:
            node = pending.pop()
            if node is None or node in self.nodes or not (indices := self._carried(node) or self._weights(node)):
                continue
            self.nodes[node] = indices
            if self._carried(node):
                sources = (node.inputs[index] for index in indices)
                pending += [v.producer() for v in sources if v and v not in small and v not in self.facts.constants]
            if node.outputs[0] not in small:  # what it is added to may be too large as well
                pending += [reader for reader, index in node.outputs[0].uses() if index in self._carried(reader)]

    @property
    def has_weights(self) -> bool:
        return any(self._is_weight(node.inputs[index]) for node, indices in self.nodes.items() for index in indices)

    def _carried(self, node: ir.Node) -> list[int]:
        """The inputs whose scale comes out as the result's scale, in a node that has no weights to take it."""
        if len([value for value in node.outputs if value.name]) != 1 or not self.facts.is_float(node.outputs[0]):
            return []
        indices = []
        if op(node) in _SCALE_ALL:
            indices = list(range(len(node.inputs)))
        elif op(node) == "Where":
            indices = [1, 2]
        elif op(node) in _SCALE_FIRST:
            indices = [0]
        elif op(node) in ("Mul", "Div"):  # a layer's result may overflow before a constant multiplies it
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

    def scale(self, factor: float) -> dict[ir.Value, Twin]:
        facts = self.facts
        twins: dict[ir.Value, ir.Value] = {}
        entries: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

        def twin(value: ir.Value, build: EditBuilder) -> ir.Value:
            key = value, build.place.graph
            if value not in twins and key not in entries:
                if self._is_weight(value):
                    entries[key] = build.changed_constant(value, lambda array: array * factor)
                else:
                    entries[key] = _times_in_steps(
                        EditBuilder(facts, build.place, build.scope, facts.dtypes[value]), value, factor
                    )
            return twins.get(value) or entries[key]

        ordered = [node for node in facts.editor.model.graph.all_nodes() if node in self.nodes]
        builders = {
            node: EditBuilder(facts, node, node.name or "scaled", facts.dtypes[node.outputs[0]]) for node in ordered
        }
        for node, build in builders.items():
            scaled = {index: twin(value, build) for index in self.nodes[node] if (value := node.inputs[index])}
            twins[node.outputs[0]] = build.copy(node, scaled)
        for node, build in builders.items():
            build.replace(node.outputs[0], _times_in_steps(build, twins[node.outputs[0]], 1 / factor))
        return {value: Twin(new, factor) for value, new in twins.items()}


def _times_in_steps(build: EditBuilder, value: ir.Value, factor: float) -> ir.Value:
    """In steps that float16 holds as normal numbers."""
    while factor != 1:
        step = min(max(factor, 2.0**-14), 2.0**14)
        value, factor = build("Mul", value, step), factor / step
    return value
