"""The changes of a repair. New nodes are written beside the old ones and take their readers. Unread nodes then go."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from normserve.models.norms.builder import Builder
from normserve.models.norms.facts import Facts
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.graph import Outputs, detach, operands, remove, subgraphs


class Edits:
    def __init__(self, facts: Facts) -> None:
        self.facts, self.model, self.names = facts, facts.editor.model, facts.editor.names
        self.touched: list[ir.Node] = []
        """The model's own nodes that new ones were written beside."""
        self.successors: dict[ir.Value, ir.Value] = {}
        """Each value that was replaced, and what took its readers."""
        self._outputs = Outputs()
        self._maybe_unread: list[ir.Value] = []
        self._small_constants: dict[Any, ir.Value] = {}
        self._heirs: list[tuple[ir.Value, ir.Value]] = []

    def before(self, node: ir.Node, scope: str, dtype: ir.DataType | None) -> "NodeWriter":
        """A builder whose nodes go in front of `node`, have names that begin with `scope`, and compute in `dtype`."""
        self.touched.append(node)
        return NodeWriter(self, node, scope, dtype or ir.DataType.FLOAT)

    def current(self, value: ir.Value) -> ir.Value:
        """What stands in the place of a value of the model as it was."""
        while value in self.successors:
            value = self.successors[value]
        return value

    def replace(self, old: ir.Value, new: ir.Value, build: "NodeWriter") -> None:
        old = self.current(old)
        new = build.cast(new, self.facts.dtypes.get(old))
        if new not in build.unnamed:  # it has a name that others know, or lies in another graph
            new = build("Identity", new)
        build.unnamed.discard(new)
        self._outputs.take_over(old, new)
        old.name = self.names.fresh(f"{old.name}_unread")
        self.successors[old] = new
        self._maybe_unread.append(old)

    def made(self, value: ir.Value) -> None:
        self._maybe_unread.append(value)

    def constant(self, array: np.ndarray, place: ir.Node) -> ir.Value:
        key = place.graph, array.dtype, array.shape, array.tobytes()
        if key not in self._small_constants:
            name = self.names.fresh("repair_constant")
            self._small_constants[key] = self._store(ir.Tensor(array, name=name), place)
        return self._small_constants[key]

    def changed_constant(self, old: ir.Value, compute: Callable[[np.ndarray], np.ndarray], place: ir.Node) -> ir.Value:
        """A copy of a constant with other numbers. It is computed when it is written, and takes no memory till then."""
        constants = self.facts.constants
        stored = constants.stored(old) or ir.Tensor(constants.read(old))

        def tensor() -> ir.Tensor:
            return ir.Tensor(np.asarray(compute(constants.read(old)), stored.dtype.numpy()))

        name = self.names.fresh(f"{old.name}_repaired")
        new = self._store(ir.LazyTensor(tensor, stored.dtype, ir.Shape(stored.shape.numpy()), name=name), place)
        self._heirs.append((new, old))
        return new

    def _store(self, tensor: ir.TensorProtocol, place: ir.Node) -> ir.Value:
        assert place.graph is not None
        value = ir.Value(name=tensor.name)
        if self.model.ir_version < 4:  # which lists every initializer among the inputs
            node = ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)], outputs=[value], name=tensor.name)
            place.graph.insert_before(place.graph[0], node)
        else:
            value.const_value, value.type = tensor, ir.TensorType(tensor.dtype)
            value.shape = ir.Shape(tensor.shape.numpy())
            place.graph.register_initializer(value)
        self.facts.dtypes[value] = tensor.dtype
        self.made(value)
        return value

    def sweep(self) -> None:
        """Removes what the edits left unread, and gives each changed constant the name of the one that it replaced."""
        uses = Counter(value for node in self.model.graph.all_nodes() for value in operands(node))
        dead: set[ir.Value] = set()
        nodes = []
        while self._maybe_unread:
            value = self._maybe_unread.pop()
            node = value.producer()
            group = node.outputs if node else [value]
            if value in dead or any(uses[each] or each.is_graph_output() for each in group):
                continue
            if node is not None and not any(True for _ in subgraphs(node)):
                nodes.append(node)
                uses.subtract(operands(node))
                self._maybe_unread += operands(node)
                detach(node)
            elif value.is_initializer() and (not value.is_graph_input() or self.model.ir_version < 4):
                assert value.graph is not None
                if value.is_graph_input():
                    value.graph.inputs.remove(value)
                del value.graph.initializers[value.name or ""]
            else:
                continue
            dead.update(group)
        remove(nodes)
        if any(True for _ in self.model.graph.subgraphs()):
            return  # where an old name could shadow, or be shadowed
        for new, old in self._heirs:
            if old in dead and new not in dead:
                new.name = old.name
                dead.remove(old)


class NodeWriter(Builder):
    def __init__(self, edits: Edits, place: ir.Node, scope: str, dtype: ir.DataType) -> None:
        super().__init__(edits.facts.opset, dtype.numpy())
        self.edits, self.place, self.scope, self.type = edits, place, scope, dtype
        self.unnamed: set[ir.Value] = set()
        """The values written here that have not taken an old value's name."""

    def node(self, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]) -> ir.Value:
        edits, dtypes = self.edits, self.edits.facts.dtypes
        name = edits.names.fresh(f"{self.scope}/{op_type}")
        output = ir.Value(name=edits.names.fresh(f"{name}_output"))
        current = [value and edits.current(value) for value in inputs]
        assert self.place.graph is not None
        self.place.graph.insert_before(self.place, ir.node(op_type, current, attributes, outputs=[output], name=name))
        source = current[op_type == "Where"]
        dtype = ir.DataType.INT64 if op_type == "Shape" else attributes.get("to") or dtypes.get(source)  # type: ignore[arg-type]
        dtypes.update({output: ir.DataType(dtype)} if dtype else {})
        edits.made(output)
        self.unnamed.add(output)
        return output

    def copy(self, node: ir.Node, inputs: Mapping[int, ir.Value], **attributes: float) -> ir.Value:
        """The first output of a node like this one, with some inputs and attributes changed. It takes the name."""
        output = self.node(node.op_type, [inputs.get(index, value) for index, value in enumerate(node.inputs)], {})
        copy = output.producer()
        assert copy is not None
        copy.attributes.update(node.attributes)
        copy.attributes.update({name: ir.AttrFloat32(name, value) for name, value in attributes.items()})
        copy.name, node.name = node.name or copy.name, copy.name
        copy.doc_string = node.doc_string
        copy.metadata_props.update(node.metadata_props)
        return output

    def constant(self, array: np.ndarray) -> ir.Value:
        return self.edits.constant(array, self.place)

    def cast(self, value: ir.Value, dtype: ir.DataType | None = None) -> ir.Value:
        """A float as `dtype`, or as the type that this builder computes in."""
        own, dtype = self.edits.facts.dtypes.get(value), dtype or self.type
        return self("Cast", value, to=int(dtype)) if own in FLOATS and own is not dtype else self.edits.current(value)
