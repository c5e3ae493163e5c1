"""A model that is open for changes, and the changes that a fold makes. Those of a repair are in float16/edits.py.

A fold's rules only plan them, so a batch norm that turns out not to fold leaves no trace.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from normserve.models.onnx import inlining, shape_inference
from normserve.models.onnx.constants import Constants
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.graph import Names, Outputs, detach, label, operand, operands, opset, remove


class Editor:
    """A model, what is known about it, and the changes made so far."""

    def __init__(self, model: ir.Model, names: Names) -> None:
        self.model = model
        self.opset = opset(model)
        self.constants = Constants(model)
        self.shapes = shape_inference.infer(model, self.constants)
        self.labels = {node: label(node) for node in model.graph.all_nodes()}
        """As the nodes were called before any was renamed."""
        self.dropped: list[ir.Node] = []
        self.written: list[ir.Value] = []
        """The new constants."""
        self.names = names
        self._outputs = Outputs()
        self._released: list[ir.Value] = []
        self._heirs: dict[ir.Value, ir.Value] = {}
        """Each new constant, and the file's own that it stands in for."""
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version = onnx.IR_VERSION
        self._context.opset_imports = {"": self.opset}

    def is_valid(self, node: ir.Node) -> bool:
        """Whether the node has the inputs and attributes that its schema asks for."""
        try:
            onnx.checker.check_node(ir.serde.serialize_node(node), self._context)
        except (onnx.checker.ValidationError, ir.serde.SerdeError, UnicodeDecodeError):
            return False
        return not any(each.is_ref() for each in node.attributes.values())

    def set_constant(self, node: ir.Node, index: int, new: ir.Value, role: str = "bias") -> None:
        """Gives the node a constant of its own, since others may read the one that it has."""
        old = operand(node, index)
        original = old and self._heirs.get(old, old)
        stem = original.name if original is not None else f"{node.name or node.outputs[0].name}.{role}"
        new.name = self.names.fresh(f"{stem}_folded" if original else f"{stem}")
        if original is not None:
            self._heirs[new] = original
        graph = node.graph if self.model.ir_version >= 4 else self.model.graph
        assert graph is not None
        graph.register_initializer(new)
        self.written.append(new)
        if self.model.ir_version < 4:
            graph.inputs.append(new)
        self._set_input(node, index, new)

    def _set_input(self, node: ir.Node, index: int, new: ir.Value) -> None:
        node.resize_inputs(max(len(node.inputs), index + 1))
        self._released += filter(None, [node.inputs[index]])
        node.replace_input_with(index, new)

    def requantize(
        self, layer: ir.Node, index: int, chain: list[ir.Node], axis: int | None, parts: list[ir.Value | None]
    ) -> None:
        """Gives the layer its own copy of a DequantizeLinear and the nodes after it; `parts` replace its inputs."""
        new = self._copy(chain[0], layer, list(chain[0].inputs))
        if axis is not None:
            new.attributes["axis"] = ir.AttrInt64("axis", axis)
        for position, part in enumerate(parts):
            if part is not None:
                self.set_constant(new, position, part)
        for old in chain[1:]:
            new = self._copy(old, layer, [new.outputs[0]])
        self._set_input(layer, index, new.outputs[0])

    def _copy(self, old: ir.Node, before: ir.Node, inputs: list[ir.Value | None]) -> ir.Node:
        """Of a node that gives a constant."""
        output = old.outputs[0]
        new = self._insert(before, old.op_type, inputs, self.labels[old], f"{output.name}_folded")
        new.attributes.update(old.attributes)
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)
        self.constants.notice(new)
        self._heirs[new.outputs[0]] = self._heirs.get(output, output)
        return new

    def add_bias(self, matmul: ir.Node, bias: ir.Value) -> None:
        """MatMul becomes Gemm on matrices, and otherwise MatMul and Add."""
        if len(self.shapes[matmul.outputs[0]]) == 2 and self.opset >= 7:
            matmul.op_type = "Gemm"
            self.set_constant(matmul, 2, bias)
            return
        # The node itself becomes the Add, so that its output keeps its readers and its name.
        product = self._insert(
            matmul, "MatMul", list(matmul.inputs), self.labels[matmul], f"{matmul.outputs[0].name}_product"
        )
        self.shapes[product.outputs[0]] = self.shapes[matmul.outputs[0]]
        product.name, matmul.name = matmul.name, self.names.fresh(f"{matmul.name or 'MatMul'}_bias")
        matmul.op_type, self.labels[matmul] = "Add", matmul.name
        detach(matmul)
        matmul.replace_input_with(0, product.outputs[0])
        self.set_constant(matmul, 1, bias)

    def _insert(
        self, before: ir.Node, op_type: str, inputs: list[ir.Value | None], known_as: str, output: str
    ) -> ir.Node:
        assert before.graph is not None
        node = ir.Node("", op_type, inputs, name="", outputs=[ir.Value(name=self.names.fresh(output))])
        before.graph.insert_before(before, node)
        self.labels[node] = known_as
        return node

    def insert_after(
        self, value: ir.Value, name: str, op_type: str, *constants: ir.Value, **attributes: Any
    ) -> ir.Node:
        """Puts a node between a value of the main graph and its readers. Its result starts with the value's type."""
        graph, uses, producer = self.model.graph, list(value.uses()), value.producer()
        name = self.names.fresh(name)
        node = ir.node(
            op_type, [value], attributes, name=name, outputs=[ir.Value(name=self.names.fresh(f"{name}_output"))]
        )
        for reader, index in uses:
            reader.replace_input_with(index, node.outputs[0])
        if producer is None:
            graph.insert_before(graph[0], node)
        else:
            graph.insert_after(producer, node)
        self.labels[node] = name
        self.constants.dtypes[node.outputs[0]] = self.constants.dtypes[value]
        if value in self.shapes:
            self.shapes[node.outputs[0]] = self.shapes[value]
        for index, constant in enumerate(constants, 1):
            self.set_constant(node, index, constant, "constant")
        return node

    def drop(self, nodes: Sequence[ir.Node], data: ir.Value, into_producer: bool) -> None:
        """Takes out a run of nodes that starts at `data`, and whose work is now done elsewhere."""
        last, output = nodes[-1], nodes[-1].outputs[0]
        self._release(nodes)
        self.dropped += nodes[:-1]
        if into_producer and data.graph is last.graph:
            self._outputs.take_over(output, data)
        elif output.is_graph_output() or any(node.graph is not last.graph for node in output.consumers()):
            # A subgraph must compute its outputs itself, and may use the name of `data` for something else.
            self._become(last, "Identity", data)
            return
        else:
            output.replace_all_uses_with(data)
        self.dropped.append(last)

    def shorten(self, nodes: Sequence[ir.Node], data: ir.Value, op_type: str, constant: ir.Value) -> None:
        """Replaces a run of nodes that starts at `data` by its last, which now applies `constant` to the data."""
        self._release(nodes)
        self.dropped += nodes[:-1]
        self._become(nodes[-1], op_type, data)
        self.set_constant(nodes[-1], 1, constant, "shift")

    def _release(self, nodes: Sequence[ir.Node]) -> None:
        for node in nodes:
            self._released += operands(node)
            detach(node)

    def _become(self, node: ir.Node, op_type: str, data: ir.Value) -> None:
        node.op_type = op_type
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, data)

    def sweep(self) -> None:
        """Removes the constants that folding left unread, and lets their replacements have their names.

        Removed nodes keep their inputs, so that the check by layers can still compute the original weights.
        """
        uses = Counter(value for node in self.model.graph.all_nodes() for value in operands(node))
        homes = {old: old.graph for old in self._heirs.values()}
        dead: set[ir.Value] = set()
        while self._released:
            value = self._released.pop()
            node = value.producer()
            group = node.outputs if node else [value]
            if value in dead or value not in self.constants or any(uses[v] or v.is_graph_output() for v in group):
                continue
            dead.update(group)
            if node is None:
                assert value.graph is not None
                del value.graph.initializers[value.name or ""]
            else:
                self.dropped.append(node)
                uses.subtract(operands(node))
                self._released += operands(node)
        inputs = self.model.graph.inputs
        inputs[:] = [value for value in inputs if value not in dead]
        remove(self.dropped)
        for new, old in self._heirs.items():
            if new not in dead and old in dead and new.graph is homes[old]:
                new.name = old.name
                dead.remove(old)
                if (copy := new.producer()) is not None and (node := old.producer()) is not None:
                    copy.name = node.name


def open_editor(file: ModelFile, calls: set[inlining.Place] | None = None, *, freeze: bool = False) -> Editor:
    """A fresh copy of the file's graph, with the calls of local functions inlined: all of them, or only `calls`.

    `freeze` takes the initializers out of the inputs, so that they are constants.
    """
    model = file.model()
    if freeze and any(value.is_initializer() for value in model.graph.inputs):
        model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
        model.ir_version = max(model.ir_version, 4)  # IR 3 had to list them
    names = Names(model, {tensor.values.name for tensor in file.proto.graph.sparse_initializer})
    if model.functions:
        inlining.inline(model, names, calls)
    return Editor(model, names)
