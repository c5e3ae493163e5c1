"""Infers the shapes that a rewrite may rely on.

Inference runs on a copy without the weights, so the model's own annotations stay as they were. For an operator that
ONNX knows, only the annotated rank is trusted, because editing a model often leaves stale dimensions behind. Two
dynamic dimensions are never taken to be equal because they share a name: exporters call them all "None" or "?".
"""

import sys
from contextlib import suppress
from itertools import count

import numpy as np
import onnx
import onnx_ir as ir

from normserve.models.onnx.constants import Constants
from normserve.models.onnx.graph import NORM, attribute, op, operand, opset
from normserve.models.refusals import CannotRewrite

Extent = int | str
"""The size of one dimension: a number, or a symbol for a dynamic size. Different symbols may differ in size."""
Extents = tuple[Extent, ...]

_HAVE_SHAPE_INPUTS = (
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "Split",
    "Pad",
    "Expand",
    "Tile",
    "ReduceMean",
    "Resize",
)
"""The operators whose output shape depends on the values of their inputs after the first."""
_SMALL = 64
_FOLLOWS_SHAPES = 15
"""From this opset on, ONNX's inference follows sizes through Shape, Gather and Concat into a Reshape."""


def infer(model: ir.Model, constants: Constants) -> dict[ir.Value, Extents]:
    """The shape of each value whose rank is known. It also fills in `constants.dtypes`."""
    inference = _InferenceGraph(model, constants)
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]
    functions = [ir.serde.serialize_function(function) for function in model.functions.values()]
    proto = onnx.helper.make_model(inference.main, opset_imports=imports, functions=functions)
    if opset(model) < _FOLLOWS_SHAPES and any(op(node) == "Shape" for node in model.graph.all_nodes()):
        with suppress(RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
            proto = onnx.version_converter.convert_version(proto, _FOLLOWS_SHAPES)
    # If the model contradicts itself, only the shapes of its inputs and those that its weights imply are known.
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)

    shapes: dict[ir.Value, Extents] = {}
    graphs, symbols = [proto.graph], count()
    while graphs:
        graph = graphs.pop()
        graphs += [g for node in graph.node for a in node.attribute for g in (a.g, *a.graphs) if g.node]
        for info in (*graph.input, *graph.value_info):
            value, kind = inference.values.get(info.name), info.type.tensor_type
            if value is not None and kind.elem_type:
                constants.dtypes[value] = ir.DataType(kind.elem_type)
            if value is not None and kind.HasField("shape"):
                shapes[value] = tuple(
                    dim.dim_value if dim.HasField("dim_value") else dim.dim_param or f"open{next(symbols)}"
                    for dim in kind.shape.dim
                )
    _record_fixed_shapes(model, constants, shapes)
    return shapes


def _record_fixed_shapes(model: ir.Model, constants: Constants, shapes: dict[ir.Value, Extents]) -> None:
    """Records a Shape of fixed dimensions, and what is computed from it, as constants.

    Exporters do this to build a gamma of ones for a norm that has none.
    """
    for node in model.graph.all_nodes():
        if not node.outputs or node.outputs[0] in constants:
            continue
        data, bounds = operand(node, 0), (attribute(node, "start", 0), attribute(node, "end", sys.maxsize))
        if op(node) == "Shape" and data in shapes and all(isinstance(bound, int) for bound in bounds):
            extents = shapes[data][slice(*bounds)]
            if all(isinstance(extent, int) for extent in extents):
                constants.record(node.outputs[0], np.array(extents, np.int64))
        else:
            constants.notice(node)


class _InferenceGraph:
    """The copy of the graph that inference runs on. Values are numbered, and large constants become inputs."""

    def __init__(self, model: ir.Model, constants: Constants) -> None:
        self._constants = constants
        self._names: dict[ir.Value, str] = {}
        self._numbers = count()
        self._weights: dict[ir.Value, onnx.ValueInfoProto] = {}
        self._implied: dict[ir.Value, tuple[ir.DataType, list[int | None]]] = {}
        for node in reversed(list(model.graph.all_nodes())):
            self._learn_from_weights(node)
        self.main = self._graph(model.graph)
        self.main.input.extend(self._weights.values())
        self.values = {name: value for value, name in self._names.items()}

    def _learn_from_weights(self, node: ir.Node) -> None:
        """Notes the rank and channels that a layer's weights imply for its input and output.

        These are known even after an operator that ONNX does not know.
        """
        data, weights = operand(node, 0), operand(node, 1)
        if data is None or weights is None or not node.outputs:
            return
        tensor, groups = self._constants.stored(weights), attribute(node, "group", 1)
        dims = tensor.shape.numpy() if tensor is not None and isinstance(groups, int) else ()
        sides: list[list[int | None]]
        if op(node) in ("Conv", "ConvTranspose") and len(dims) > 2:
            channels = (dims[1] * groups, dims[0]) if op(node) == "Conv" else (dims[0], dims[1] * groups)
            sides = [[None, each] + [None] * (len(dims) - 2) for each in channels]
        elif op(node) == "Gemm" and len(dims) == 2 and not attribute(node, "transA"):
            sides = [[None, each] for each in (dims[::-1] if attribute(node, "transB") else dims)]
        else:
            if op(node) == NORM and node.outputs[0] in self._implied and data.graph is node.graph:
                self._implied.setdefault(data, self._implied[node.outputs[0]])
            return
        assert tensor is not None
        self._implied[node.outputs[0]] = tensor.dtype, sides[1]
        # A layer inside a branch says nothing about an outer value, because the branch may run only for some shapes.
        if data.graph is node.graph:
            self._implied[data] = tensor.dtype, sides[0]

    def _name(self, value: ir.Value) -> str:
        return self._names.setdefault(value, f"v{len(self._names)}")

    def _describe(self, value: ir.Value, trust_sizes: bool) -> onnx.ValueInfoProto:
        name = self._name(value)
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            return onnx.helper.make_value_info(name, ir.serde.serialize_value(value).type)
        dtype, implied = self._implied.get(value, (value.dtype, None))
        extents: list[int | str | None] | None = [*implied] if implied else None
        if value.shape is not None:
            declared = [d if trust_sizes and isinstance(d, int) and d >= 0 else None for d in value.shape]
            fits = implied and len(implied) == len(declared)
            extents = [implied[axis] if implied and fits and d is None else d for axis, d in enumerate(declared)]
        if extents and value.is_graph_input():
            extents = [f"{name}_{axis}" if extent is None else extent for axis, extent in enumerate(extents)]
        return onnx.helper.make_tensor_value_info(name, dtype, extents) if dtype else onnx.ValueInfoProto(name=name)

    def _input(self, value: ir.Value | None, graph: onnx.GraphProto, gives_shape: bool = False) -> str:
        if value is None:
            return ""
        tensor = self._constants.stored(value)
        if tensor is not None and tensor.size > _SMALL:
            if value not in self._weights:
                dims = tensor.shape.numpy()
                self._weights[value] = onnx.helper.make_tensor_value_info(self._name(value), tensor.dtype, dims)
        elif tensor is not None or (gives_shape and value in self._constants):
            # Inference does not see the data of an outer graph's constants, so each use gets a copy.
            with suppress(CannotRewrite):
                graph.initializer.append(onnx.numpy_helper.from_array(self._constants.read(value)))
                graph.initializer[-1].name = f"c{next(self._numbers)}"
                return graph.initializer[-1].name
        return self._name(value)

    def _squeezed_shape(self, node: ir.Node) -> ir.Value | None:
        """If the node is Reshape(Squeeze(s), [−1]) of a shape s, returns s.

        PyTorch exports this round trip, and ONNX's inference cannot follow it.
        """
        source: ir.Value | None = node.outputs[0] if node.outputs else None
        for step in ("Reshape", "Squeeze"):
            producer = source.producer() if source else None
            source = operand(producer, 0) if producer is not None and op(producer) == step else None
        target = operand(node, 1)
        if source and op(source.producer()) == "Shape" and target and self._constants.stored(target):
            return source if self._constants.read(target).tolist() == [-1] else None
        return None

    def _graph(self, graph: ir.Graph) -> onnx.GraphProto:
        proto = onnx.GraphProto(name="inference")
        proto.input.extend(self._describe(value, True) for value in graph.inputs if value not in self._constants)
        for node in graph:
            if op(node) == "Constant" and node.outputs and node.outputs[0] in self._constants:
                continue
            if source := self._squeezed_shape(node):
                axis = onnx.helper.make_attribute("axis", 0)
                names = {"input": [self._input(source, proto)], "output": [self._name(node.outputs[0])]}
                proto.node.add(op_type="Concat", attribute=[axis], **names)
                continue
            copy = proto.node.add(op_type=node.op_type, domain=node.domain, overload=node.overload)
            gives_shape = op(node) in _HAVE_SHAPE_INPUTS
            copy.input.extend(self._input(v, proto, gives_shape and i > 0) for i, v in enumerate(node.inputs))
            copy.output.extend(self._name(value) if value.name else "" for value in node.outputs)
            for each in node.attributes.values():
                if each.is_ref():
                    continue
                if each.type is ir.AttributeType.GRAPH:
                    copy.attribute.append(onnx.helper.make_attribute(each.name, self._graph(each.as_graph())))
                elif each.type is not ir.AttributeType.GRAPHS:
                    copy.attribute.append(ir.serde.serialize_attribute(each))
            known = bool(op(node)) and onnx.defs.has(node.op_type)
            described = (self._describe(value, not known) for value in node.outputs if value.name)
            proto.value_info.extend(info for info in described if info.HasField("type"))
        for value in graph.outputs:
            name = f"out{next(self._numbers)}"
            proto.node.add(op_type="Identity", input=[self._input(value, proto)], output=[name])
            proto.output.add(name=name)
        return proto
