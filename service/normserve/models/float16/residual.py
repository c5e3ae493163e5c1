"""Scales down a norm's input if that input itself is too large for float16, as T5's residual stream is.

A norm's output does not depend on the scale of its input. So the sums that make up the input, and the weights that
write to them, can all be multiplied by one power of two, which loses no precision. A layer that reads those values
takes the scale back in its own weights, and any other reader gets it back from a Mul.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from normserve.models import rounding
from normserve.models.float16.probes import HEADROOM, LAYERS
from normserve.models.norms.builder import EditBuilder
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.formula import FLOAT16_MAX
from normserve.models.norms.guard import MAX_CONSTANT
from normserve.models.onnx.graph import op, operand, operands, readers
from normserve.models.refusals import CannotRewrite

MAX_PEAK = FLOAT16_MAX / HEADROOM
"""A norm's input is scaled down if its largest magnitude is above this."""

_SCALE_ALL = ("Add", "Clip", "Concat", "Max", "Mean", "Min", "Sub", "Sum")
"""To scale the output of one of these, all of its inputs are scaled."""
_SCALE_FIRST = frozenset(
    "Abs AveragePool Cast CastLike DepthToSpace Dropout Expand Flatten Gather GlobalAveragePool GlobalMaxPool Identity "  # noqa: SIM905
    "LeakyRelu MaxPool Neg PRelu ReduceMean Relu Reshape Resize Slice SpaceToDepth Squeeze Tile Transpose "
    "Unsqueeze Upsample".split()
)
"""To scale the output of one of these, only its first input is scaled."""


@dataclass(frozen=True)
class ScaledValue:
    """A new value that holds the numbers of an old one, multiplied by `factor`."""

    value: ir.Value
    factor: float


class Scaling:
    """Scales down the streams of one model."""

    def __init__(self, facts: GraphFacts, peaks: Mapping[ir.Value, float]) -> None:
        """`peaks` holds the largest magnitude of every value for which one was measured."""
        self.facts, self.peaks = facts, peaks
        self.small = {value for value, peak in peaks.items() if peak <= MAX_PEAK}
        self.scaled: dict[ir.Value, ScaledValue] = {}
        self.weights: dict[ir.Value, ScaledValue] = {}
        """Maps each scaled copy of some weights to the weights in the file, and to the factor that it has."""

    def scale_norm_inputs(self, chosen: set[ir.Value]) -> dict[ir.Value, ScaledValue]:
        """Adds a scaled-down version of each chosen value that needs one and can have one."""
        for value, peak in sorted(self.peaks.items(), key=lambda item: -item[1]):
            if value in chosen and value not in self.small and self.facts.editor.current(value) is value:
                stream = _Stream(self, value)
                if stream.has_weights or (stream.nodes and peak > FLOAT16_MAX):
                    self.scaled |= stream.scale(_factor(peak))
        return {value: new for value, new in self.scaled.items() if value not in self.small}

    def scale_layers(self, peaks: Mapping[str, float]) -> list[str]:
        """Scales down the named outputs of layers, if later weights can take the scale back. Returns those layers."""
        editor, names = self.facts.editor, []
        layers = [node for node in editor.model.graph.all_nodes() if op(node) in (*LAYERS, "Mul") and node.outputs]
        for node in sorted(layers, key=lambda node: -peaks.get(node.outputs[0].name or "", 0)):
            # Scaling gives an output's name to its replacement, so a layer that is already scaled is not found again.
            if peak := peaks.get(node.outputs[0].name or ""):
                stream = _Stream(self, node.outputs[0], ends_here=True)
                values = [each.outputs[0] for each in stream.nodes]
                ends = [use for value in values for use in readers(value) if use[0] not in stream.nodes]
                restorable = all(self._restoring_weights(*use, _factor(peak)) is not None for use in ends)
                if stream.has_weights and restorable and not any(value.is_graph_output() for value in values):
                    self.scaled |= stream.scale(_factor(peak))
                    names.append(editor.labels[node])
        return names

    def let_weights_restore(self) -> None:
        """Makes each layer that reads a scaled stream take the scale back, since a Mul before it could overflow."""
        editor = self.facts.editor
        for old, new in self.scaled.items():
            for layer, index in list(readers(editor.current(old))):
                place = self._restoring_weights(layer, index, new.factor)
                if place is not None and layer.outputs[0] not in editor.replacements:
                    build = EditBuilder(self.facts, layer, layer.name or "scaled", self.facts.dtypes[old])
                    weights = self.times(build, operands(layer)[place], 1 / new.factor)
                    build.replace(layer.outputs[0], build.copy(layer, {index: new.value, place: weights}))

    def _restoring_weights(self, layer: ir.Node, index: int, factor: float) -> int | None:
        """The index of the weights that can undo `factor` on input `index`, if the node has such weights."""
        if op(layer) not in (*LAYERS, "Mul") or index > 1 or not self.is_weight(weights := operand(layer, 1 - index)):
            return None
        origin = self.weights.get(weights) or ScaledValue(weights, 1)  # type: ignore[arg-type]
        peak = rounding.largest(self.facts.constants.read(origin.value)) * origin.factor / factor
        return 1 - index if peak <= MAX_CONSTANT else None

    def is_weight(self, value: ir.Value | None) -> bool:
        constants = self.facts.constants
        if value is None or value not in constants or constants.is_quantized(value):
            return value in self.weights
        try:
            return constants.stored(value) is not None or constants.read(value) is not None
        except CannotRewrite:
            return False

    def times(self, build: EditBuilder, weights: ir.Value, factor: float) -> ir.Value:
        """New weights, which are always made from those in the file."""
        origin = self.weights.get(weights) or ScaledValue(weights, 1)
        total = origin.factor * factor
        new = build.changed_constant(origin.value, lambda array: array * total)
        self.weights[new] = ScaledValue(origin.value, total)
        return new


def _factor(peak: float) -> float:
    return 2.0 ** math.floor(math.log2(MAX_PEAK / peak))


class _Stream:
    """The values that must be scaled together with `start`. It ends at weights, and at values known to be small."""

    def __init__(self, scaling: Scaling, start: ir.Value, ends_here: bool = False) -> None:
        """With `ends_here`, the scale goes into the weights of the node that gives `start`, and not further back."""
        self.scaling, self.facts, small = scaling, scaling.facts, scaling.small
        self.nodes: dict[ir.Node, list[int]] = {}
        """Each node whose output is scaled, with the indices of the inputs that are scaled to achieve that."""
        pending = [first := start.producer()]
        if ends_here and first is not None:
            self.nodes[first] = self._weights(first)
            pending = self._later_sums(start)
        while pending:
            node = pending.pop()
            if node is None or node in self.nodes or not (indices := self._passed_through(node) or self._weights(node)):
                continue
            self.nodes[node] = indices
            if self._passed_through(node):
                sources = (node.inputs[index] for index in indices)
                pending += [v.producer() for v in sources if v and v not in small and v not in self.facts.constants]
            if node.outputs[0] not in small:  # later sums of this value may be too large as well
                pending += self._later_sums(node.outputs[0])

    def _later_sums(self, value: ir.Value) -> list[ir.Node | None]:
        return [node for node, index in value.uses() if index in self._passed_through(node) and op(node) != "Mul"]

    @property
    def has_weights(self) -> bool:
        return any(
            self.scaling.is_weight(node.inputs[index]) for node, indices in self.nodes.items() for index in indices
        )

    def _passed_through(self, node: ir.Node) -> list[int]:
        """The inputs whose scale the node passes on to its output. Empty if the stream ends at this node."""
        if len([value for value in node.outputs if value.name]) != 1 or not self.facts.is_float(node.outputs[0]):
            return []
        indices = []
        if op(node) in _SCALE_ALL and not (op(node) == "Clip" and node.attributes):
            indices = [index for index, value in enumerate(node.inputs) if value is not None]
        elif op(node) == "Where":
            indices = [1, 2]
        elif op(node) in _SCALE_FIRST:
            indices = [0]
        # Scale the data and not the constant, since the data may overflow before this node.
        elif op(node) in ("Mul", "Div"):
            for index, (data, other) in enumerate([operands(node), operands(node)[::-1]][: 1 + (op(node) == "Mul")]):
                if other in self.facts.constants and op(data.producer()) in (*LAYERS, *_SCALE_ALL):
                    indices = [index]
        return indices if all(self.facts.is_float(operand(node, index)) for index in indices) else []

    def _weights(self, node: ir.Node) -> list[int]:
        """The inputs of a layer to scale: its weights and bias, or its data where the weights cannot be changed."""
        if op(node) not in (*LAYERS, "Mul", "Div") or not self.facts.is_float(node.outputs[0]):
            return []
        factor = 1 if op(node) != "Div" and self.scaling.is_weight(operand(node, 1)) else 0
        return [factor, 2] if operand(node, 2) else [factor]

    def scale(self, factor: float) -> dict[ir.Value, ScaledValue]:
        """Adds a scaled copy of each node. Readers of an old value get the copy's output divided by `factor`."""
        facts = self.facts
        scaled: dict[ir.Value, ir.Value] = {}
        entries: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

        def scaled_input(value: ir.Value, build: EditBuilder) -> ir.Value:
            key = value, build.place.graph
            if value not in scaled and key not in entries:
                if self.scaling.is_weight(value):
                    entries[key] = self.scaling.times(build, value, factor)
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
