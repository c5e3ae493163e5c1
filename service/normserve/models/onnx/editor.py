"""The graph editor that fold and repair share: an ONNX model, what is known about its values, and the edits to it.

An edit adds or rewires nodes at once, but it removes nothing. `Editor.sweep` removes what the edits left unread, in
one pass at the end. Until then an old value and its replacement are both in the graph, and can be compared.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normserve.models.onnx import inlining, shape_inference
from normserve.models.onnx.constants import Constants, lazy_constant
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.graph import (
    UniqueNames,
    ValueReplacer,
    detach,
    label,
    operand,
    operands,
    opset,
    remove,
    subgraphs,
)


class Editor:
    """A model that is open for editing."""

    def __init__(self, model: ir.Model, names: UniqueNames) -> None:
        self.model, self.names = model, names
        self.opset = opset(model)
        self.constants = Constants(model)
        self.shapes = shape_inference.infer(model, self.constants)
        self.labels = {node: label(node) for node in model.graph.all_nodes()}
        """The name of each node in reports. It stays the same when an edit renames the node."""
        self.touched: list[ir.Node] = []
        """The nodes that `add_node` put a new node in front of."""
        self.dropped: list[ir.Node] = []
        """The nodes that `sweep` will remove, or has removed."""
        self.new_constants: list[ir.Value] = []
        self.replacements: dict[ir.Value, ir.Value] = {}
        """Maps each value that `replace_value` replaced to the value that took its readers."""
        self._replacer = ValueReplacer()
        self._maybe_unread: list[ir.Value] = []
        self._originals: dict[ir.Value, ir.Value] = {}
        """Maps each changed copy of a constant to the constant in the file that it was made from."""
        self._shared_constants: dict[object, ir.Value] = {}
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

    # Constants

    def _add_constant(self, value: ir.Value, name: str, reader: ir.Node, original: ir.Value | None = None) -> ir.Value:
        """Stores `value` as an initializer that `reader` can see. `original` is the constant that it was made from."""
        value.name = self.names.fresh(name)
        graph = reader.graph if self.model.ir_version >= 4 else self.model.graph
        assert graph is not None
        graph.register_initializer(value)
        if self.model.ir_version < 4:  # IR 3 requires every initializer to be listed among the inputs
            graph.inputs.append(value)
        if original is not None:
            self._originals[value] = original
        self.new_constants.append(value)
        self._maybe_unread.append(value)
        return value

    def shared_constant(self, array: np.ndarray, name: str, reader: ir.Node) -> ir.Value:
        """A small constant for `reader`. Equal arrays in one graph are stored once."""
        key = reader.graph, array.dtype, array.shape, array.tobytes()
        if key not in self._shared_constants:
            value = lazy_constant(lambda: array, array.dtype, array.shape)
            self._shared_constants[key] = self._add_constant(value, name, reader)
        return self._shared_constants[key]

    def changed_constant(
        self, old: ir.Value, change: Callable[[np.ndarray], np.ndarray], name: str, reader: ir.Node
    ) -> ir.Value:
        """A new constant for `reader` that holds `change(old)`, in the dtype and shape of `old`."""
        stored = self.constants.stored(old) or ir.Tensor(self.constants.read(old))
        dtype, shape = stored.dtype.numpy(), tuple(stored.shape.numpy())
        value = lazy_constant(lambda: np.asarray(change(self.constants.read(old)), dtype), dtype, shape)
        return self._add_constant(value, name, reader, old)

    def set_constant(self, node: ir.Node, index: int, new: ir.Value, role: str = "bias") -> None:
        """Makes the constant `new` an input of the node. The old input is not changed, since others may read it.

        If the node had no such input, the constant is named after the node and its `role`.
        """
        old = operand(node, index)
        original = old and self._originals.get(old, old)
        name = f"{original.name}_folded" if original else f"{node.name or node.outputs[0].name}.{role}"
        self._set_input(node, index, self._add_constant(new, name, node, original))

    def _set_input(self, node: ir.Node, index: int, new: ir.Value | None) -> None:
        node.resize_inputs(max(len(node.inputs), index + 1))
        if (old := node.inputs[index]) is not None and old in self.constants:
            self._maybe_unread.append(old)
        node.replace_input_with(index, new)

    # Adding nodes

    def add_node(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any],
        *,
        name: str,
        output: str,
        like: ir.Node | None = None,
    ) -> ir.Node:
        """Inserts a node with one output in front of `before`. `sweep` removes it again if nothing reads it.

        The node takes the attributes, documentation and label of the node `like`, if one is given.
        """
        assert before.graph is not None
        attributes = {**(like.attributes if like else {}), **attributes}
        node = ir.node(op_type, inputs, attributes, name=name, outputs=[ir.Value(name=self.names.fresh(output))])
        if like:
            node.doc_string = like.doc_string
            node.metadata_props.update(like.metadata_props)
        before.graph.insert_before(before, node)
        self.labels[node] = self.labels[like] if like else name
        self.touched.append(before)
        self._maybe_unread.append(node.outputs[0])
        return node

    def insert_after(
        self, value: ir.Value, name: str, op_type: str, *constants: ir.Value, **attributes: Any
    ) -> ir.Node:
        """Inserts a node between a value of the main graph and all of its readers.

        The node's output is recorded with the dtype and shape of `value`. The caller corrects them if they differ.
        """
        graph, uses, producer = self.model.graph, list(value.uses()), value.producer()
        name = self.names.fresh(name)
        output = ir.Value(name=self.names.fresh(f"{name}_output"))
        node = ir.node(op_type, [value], attributes, name=name, outputs=[output])
        for reader, index in uses:
            reader.replace_input_with(index, output)
        if producer is None:
            graph.insert_before(graph[0], node)
        else:
            graph.insert_after(producer, node)
        self.labels[node] = name
        self.constants.dtypes[output] = self.constants.dtypes[value]
        if value in self.shapes:
            self.shapes[output] = self.shapes[value]
        for index, constant in enumerate(constants, 1):
            self.set_constant(node, index, constant, "constant")
        return node

    def requantize(
        self, layer: ir.Node, index: int, chain: list[ir.Node], axis: int | None, parts: list[ir.Value | None]
    ) -> None:
        """Gives input `index` of the layer its own copy of `chain`: a DequantizeLinear and the nodes that follow it.

        `parts` are new inputs for the DequantizeLinear, with None where the old one stays. `axis` is its new axis.
        """
        new = self._copy_constant_node(chain[0], layer, chain[0].inputs)
        if axis is not None:
            new.attributes["axis"] = ir.AttrInt64("axis", axis)
        for position, part in enumerate(parts):
            if part is not None:
                self.set_constant(new, position, part)
        for old in chain[1:]:
            new = self._copy_constant_node(old, layer, new.outputs)
        self._set_input(layer, index, new.outputs[0])

    def _copy_constant_node(self, old: ir.Node, before: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
        output = old.outputs[0]
        new = self.add_node(before, old.op_type, inputs, {}, name="", output=f"{output.name}_folded", like=old)
        self.constants.notice(new)
        self._originals[new.outputs[0]] = self._originals.get(output, output)
        return new

    def add_bias(self, matmul: ir.Node, bias: ir.Value) -> None:
        """Gives a MatMul a bias. A MatMul of matrices becomes a Gemm, and any other becomes a MatMul and an Add."""
        output = matmul.outputs[0]
        if len(self.shapes[output]) == 2 and self.opset >= 7:
            matmul.op_type = "Gemm"
            self.set_constant(matmul, 2, bias)
            return
        # The old node becomes the Add, so that its output keeps its readers and its name.
        product = self.add_node(matmul, "MatMul", matmul.inputs, {}, name="", output=f"{output.name}_product")
        self.shapes[product.outputs[0]], self.labels[product] = self.shapes[output], self.labels[matmul]
        product.name, matmul.name = matmul.name, self.names.fresh(f"{matmul.name or 'MatMul'}_bias")
        self.labels[matmul] = matmul.name
        self._turn_into(matmul, "Add", product.outputs[0])
        self.set_constant(matmul, 1, bias)

    # Replacing and removing

    def replace_value(self, old: ir.Value, new: ir.Value) -> None:
        """Gives the readers and the name of `old` to `new`, which is the output of a new node in the same graph."""
        self._replacer.replace(old, new)
        old.name = self.names.fresh(f"{old.name}_unread")
        self.replacements[old] = new
        self._maybe_unread.append(old)

    def current(self, value: ir.Value) -> ir.Value:
        """The value that has replaced `value`, or `value` itself if nothing has."""
        while value in self.replacements:
            value = self.replacements[value]
        return value

    def drop(self, nodes: Sequence[ir.Node], data: ir.Value, into_producer: bool) -> None:
        """Takes out a chain of nodes whose input is `data`, so that the readers of the chain read `data` instead.

        `into_producer` says that the producer of `data` now does the chain's work, so `data` takes the output's name.
        """
        last, output = nodes[-1], nodes[-1].outputs[0]
        self._disconnect(nodes)
        if into_producer and data.graph is last.graph:
            self._replacer.replace(output, data)
        elif output.is_graph_output() or any(node.graph is not last.graph for node in output.consumers()):
            # Keep an Identity node. A graph must produce its own outputs, and a subgraph that reads this value may
            # already use the name of `data` for something else.
            self._turn_into(last, "Identity", data)
            return
        else:
            output.replace_all_uses_with(data)
        self.dropped.append(last)

    def shorten(self, nodes: Sequence[ir.Node], data: ir.Value, op_type: str, constant: ir.Value) -> None:
        """Replaces a chain of nodes by the single node `op_type(data, constant)`, which keeps the chain's output."""
        self._disconnect(nodes)
        self._turn_into(nodes[-1], op_type, data)
        self.set_constant(nodes[-1], 1, constant, "shift")

    def _disconnect(self, nodes: Sequence[ir.Node]) -> None:
        """Clears the inputs of a chain of nodes, and drops all of them but the last."""
        for node in nodes:
            self._maybe_unread += [value for value in operands(node) if value in self.constants]
            detach(node)
        self.dropped += nodes[:-1]

    def _turn_into(self, node: ir.Node, op_type: str, data: ir.Value) -> None:
        node.op_type = op_type
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, data)

    def sweep(self) -> None:
        """Removes the nodes and initializers that the edits left unread. What was unread before the edits stays.

        A node that is removed here keeps its inputs, so that fold's check can still compute the original weights.
        """
        uses = Counter(value for node in self.model.graph.all_nodes() for value in operands(node))
        old_graphs = {old: old.graph for old in self._originals.values()}
        removed: set[ir.Value] = set()
        while self._maybe_unread:
            value = self._maybe_unread.pop()
            node = value.producer()
            outputs = node.outputs if node else [value]
            if value in removed or any(uses[each] or each.is_graph_output() for each in outputs):
                continue
            if node is not None and not any(True for _ in subgraphs(node)):
                self.dropped.append(node)
                uses.subtract(operands(node))
                self._maybe_unread += operands(node)
            elif value.is_initializer() and (not value.is_graph_input() or self.model.ir_version < 4):
                assert value.graph is not None
                del value.graph.initializers[value.name or ""]
            else:
                continue
            removed.update(outputs)
        inputs = self.model.graph.inputs
        inputs[:] = [value for value in inputs if value not in removed]
        remove(self.dropped)
        self._restore_names(removed, old_graphs)

    def _restore_names(self, removed: set[ir.Value], old_graphs: Mapping[ir.Value, ir.Graph | None]) -> None:
        """Gives each changed constant the name of its original, if that was removed from the same graph."""

        @cache
        def names_in_subgraphs(graph: ir.Graph) -> set[str | None]:
            return {name for inner in graph.subgraphs() for name in ir.convenience.create_value_mapping(inner)}

        for new, old in self._originals.items():
            if new in removed or old not in removed or new.graph is not old_graphs[old]:
                continue
            # A subgraph may reuse the name of a node's output that comes after it, but not that of an initializer.
            if old.producer() is None or old.name not in names_in_subgraphs(new.graph):
                new.name = old.name
                removed.remove(old)
                if (copy := new.producer()) is not None and (node := old.producer()) is not None:
                    copy.name = node.name


def open_editor(file: ModelFile, calls: set[inlining.Place] | None = None, *, freeze: bool = False) -> Editor:
    """Opens a fresh copy of the file's graph, and inlines the calls of local functions: all of them, or only `calls`.

    `freeze` removes the initializers from the model's inputs, which makes them constants.
    """
    model = file.model()
    if freeze and any(value.is_initializer() for value in model.graph.inputs):
        model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
        model.ir_version = max(model.ir_version, 4)  # IR 3 requires every initializer to be listed among the inputs
    names = UniqueNames(model, {tensor.values.name for tensor in file.proto.graph.sparse_initializer})
    if model.functions:
        inlining.inline(model, names, calls)
    return Editor(model, names)
