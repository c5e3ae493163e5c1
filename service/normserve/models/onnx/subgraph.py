"""Cuts a few nodes out of a model as a small model of their own, so that they can be run and compared in isolation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from normserve.models.onnx.editor import Editor
from normserve.models.onnx.runtime import RunnableModel


@dataclass(frozen=True)
class NodeSnapshot:
    """A node's operator, attributes, inputs and outputs at one moment. Later edits to the node do not change it."""

    op_type: str
    attributes: tuple[ir.Attr, ...]
    inputs: tuple[ir.Value | None, ...]
    outputs: tuple[ir.Value, ...]
    domain: str = ""

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        return cls(node.op_type, tuple(node.attributes.values()), tuple(node.inputs), tuple(node.outputs), node.domain)

    def attribute(self, name: str) -> Any:
        return next((each.value for each in self.attributes if each.name == name), None)


class Subgraph:
    """A copy of some nodes. The constants that they read are stored in it, and the other values become its inputs."""

    def __init__(self, editor: Editor, nodes: Sequence[NodeSnapshot], names: dict[ir.Value, str] | None = None) -> None:
        """Subgraphs that share a `names` dict name their values alike, so they can run on the same inputs."""
        self.editor, self.names = editor, {} if names is None else names
        self.graph = onnx.GraphProto(name="subgraph")
        self.inputs: list[ir.Value] = []
        self._defined = {value for node in nodes for value in node.outputs}
        for node in nodes:
            self.add_node(node)

    def model(self, outputs: Iterable[str], opsets: Mapping[str, int] | None = None) -> RunnableModel:
        """The subgraph as a model with the named outputs. By default it has the opsets of the whole model."""
        imports = [helper.make_opsetid(*each) for each in (opsets or self.editor.model.opset_imports).items()]
        proto = onnx.ModelProto(graph=self.graph, ir_version=10, opset_import=imports)
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return RunnableModel(proto.SerializeToString())

    def name(self, value: ir.Value) -> str:
        return self.names.setdefault(value, f"v{len(self.names)}")

    def read(self, value: ir.Value | None) -> str:
        """The name of a node's input. The first use of a value from outside adds it as a constant or as an input."""
        if value is None:
            return ""
        if value not in self._defined:
            self._defined.add(value)
            if value in self.editor.constants:
                self.add_constant(self.name(value), self.editor.constants.read(value))
            else:
                self.inputs.append(value)
                self.add_input(self.name(value), self.editor.constants.dtypes.get(value, ir.DataType.FLOAT))
        return self.name(value)

    def copy(self, node: NodeSnapshot, inputs: Iterable[str]) -> onnx.NodeProto:
        outputs = [self.name(value) if value.name else "" for value in node.outputs]
        proto = self.graph.node.add(op_type=node.op_type, domain=node.domain, input=inputs, output=outputs)
        proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes))
        return proto

    # A subclass overrides these three to add nodes of its own, or to change dtypes.

    def add_node(self, node: NodeSnapshot) -> None:
        self.copy(node, [self.read(value) for value in node.inputs])

    def add_constant(self, name: str, array: np.ndarray) -> None:
        self.graph.initializer.append(numpy_helper.from_array(array, name))

    def add_input(self, name: str, dtype: ir.DataType) -> None:
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, None))
