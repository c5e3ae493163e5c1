"""Converts a model to float16. Only what ONNX's schemas demand, and arithmetic on positions, stays float32.

ONNX Runtime's converter and onnxconverter-common do not serve here. They choose by a fixed list of operators, round
to float16 between two nodes that they were told to keep, and need all weights in memory at once. This one reads each
operator's schema, and converts each weight only while the file is written.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normserve.errors import Invalid, quoted
from normserve.models.float16.positions import position_arithmetic
from normserve.models.float16.report import Float32Node
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.formula import FLOAT16_MAX, FLOAT16_SMALLEST
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.file import read_tensor
from normserve.models.onnx.graph import attribute, detach, op, operands, readers, remove
from normserve.pipeline.options import option

_HALF = ir.DataType.FLOAT16
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_FLOAT32_BY_DEFAULT = dict.fromkeys(("RandomNormal", "RandomUniform", "SequenceEmpty"), "dtype") | dict.fromkeys(
    ("BlackmanWindow", "HammingWindow", "HannWindow"), "output_datatype"
)
"""The operators that give float32 unless this attribute says otherwise."""
_POSITIONS = "it computes with positions or sizes, which float16 cannot hold precisely"


def computes_in_float16(facts: GraphFacts) -> bool:
    """Whether this is a float16 model. One that only stores its weights in float16, or casts a result to it, is not."""
    halves = (value for value, dtype in facts.dtypes.items() if dtype is _HALF and value not in facts.constants)
    return any(op(value.producer()) != "Cast" for value in halves)


def to_float16(editor: Editor, keep_io_types: bool) -> list[Float32Node]:
    """Converts the editor's model in place, and returns the nodes that still read or compute a wider float.

    The editor's knowledge of dtypes and constants is stale afterwards, so the model is fit only to be written.
    """
    return _Conversion(editor, keep_io_types).run()


class _Conversion:
    def __init__(self, editor: Editor, keep_io_types: bool) -> None:
        self.editor, self.model, self.keep_io_types = editor, editor.model, keep_io_types
        self.facts = GraphFacts(editor)
        self.old = self.facts.dtypes
        self.new = dict(self.old)
        self.nodes = list(self.model.graph.all_nodes())
        self.kept: dict[ir.Node, str] = {}
        """The nodes that keep all of their types, each with the reason."""
        self.casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def run(self) -> list[Float32Node]:
        self._choose_nodes_to_keep()
        listed = [Float32Node(name=self.editor.labels[node], reason=why) for node, why in self._reasons()]
        main = self.model.graph
        for graph in self.model.graphs():
            for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()]):
                is_interface = graph is main and value.is_graph_input() and value not in self.facts.constants
                if is_interface:
                    uses = [self._stays_wide(*use) for use in readers(value)]
                    stays = self._keeps_interface(value) or (bool(uses) and all(uses))
                else:
                    stays = value.is_initializer() and self._is_read_wide(value)
                if not stays:
                    self._narrow(value)
        for node in self.nodes:
            if node not in self.kept:
                self._narrow_outputs(node)
        for node in self.nodes:
            for index, read in enumerate(node.inputs):
                if read is not None and self.facts.is_float(read) and op(node) not in ("Cast", "Shape", "Size"):
                    wanted = self.old[read] if self._stays_wide(node, index) else _HALF
                    node.replace_input_with(index, self._cast(read, wanted))
        for graph in self.model.graphs():
            for index, value in enumerate(graph.outputs):
                stays = graph is main and self._keeps_interface(value)
                if self.facts.is_float(value):
                    self._cast_output(graph, index, self.old[value] if stays else _HALF)
        self._remove_idle_casts()
        self._split_comparisons()
        return listed

    # What stays as it is

    def _choose_nodes_to_keep(self) -> None:
        for node in self.nodes:  # A CastLike would follow its second input, whatever is decided for the node itself.
            if op(node) == "CastLike" and len(operands(node)) == 2 and (dtype := self.old.get(operands(node)[1])):
                node.op_type = "Cast"
                node.resize_inputs(1)
                node.attributes["to"] = ir.AttrInt64("to", dtype)
        positions, fixed = position_arithmetic(self.facts)
        for node in reversed(self.nodes):
            if self._schema(node) is None:
                self.kept[node] = f"ONNX Runtime has no schema that says which types {node.op_type} takes"
            elif node in positions:
                self.kept[node] = _POSITIONS
            elif op(node) != "Constant" and any(each in fixed and self._is_read_wide(each) for each in node.outputs):
                self.kept[node] = "it prepares an input for a node that stays float32"

    def _schema(self, node: ir.Node) -> Any:
        return _schema(node.domain, node.op_type, self.model.opset_imports.get(node.domain, self.editor.opset))

    def _stays_wide(self, node: ir.Node, index: int, side: str = "inputs") -> bool:
        """Whether the node's input or output at `index` keeps its type."""
        if node in self.kept:
            return True
        formals = getattr(self._schema(node), side, None)
        return not (formals and any("(float16)" in each for each in formals[min(index, len(formals) - 1)].types))

    def _is_read_wide(self, value: ir.Value) -> bool:
        return self.facts.is_float(value) and any(self._stays_wide(node, index) for node, index in readers(value))

    def _keeps_interface(self, value: ir.Value) -> bool:
        if self.keep_io_types and not isinstance(value.type, ir.TensorType) and value.dtype in FLOATS.keys() - {_HALF}:
            message = f"{option('keep_io_types')} needs tensors, but {quoted(value.name)} is a sequence or an optional"
            raise Invalid.at("keep_io_types", "invalid_value", message)
        return self.keep_io_types

    def _reasons(self) -> Iterator[tuple[ir.Node, str]]:
        for node in self.nodes:
            slots = ((side, *each) for side in ("inputs", "outputs") for each in enumerate(getattr(node, side)))
            for side, index, value in slots:
                is_wide = self.facts.is_float(value) and value.name and self.old[value] is not _HALF
                if is_wide and self._stays_wide(node, index, side):
                    formal = node not in self.kept and getattr(self._schema(node), side)[: index + 1][-1].name
                    yield node, self.kept.get(node, f"the schema of {node.op_type} allows no float16 for {formal}")
                    break

    # The changes

    def _narrow(self, value: ir.Value) -> None:
        if self.facts.is_float(value):
            self.new[value] = _HALF
        if value.dtype in FLOATS:
            value.type = _half_type(value.type)
        if value.is_initializer() and value.const_value is not None:
            value.const_value = _half_tensor(value.const_value)

    def _narrow_outputs(self, node: ir.Node) -> None:
        if op(node) == "Constant" and self._is_read_wide(node.outputs[0]):
            return
        narrowed = [each for index, each in enumerate(node.outputs) if not self._stays_wide(node, index, "outputs")]
        for value in narrowed:
            self._narrow(value)
        attributes = node.attributes
        for name in _TYPE_ATTRIBUTES if narrowed else ():
            if attribute(node, name, ir.DataType.FLOAT if _FLOAT32_BY_DEFAULT.get(op(node)) == name else 0) in FLOATS:
                attributes[name] = ir.AttrInt64(name, _HALF)
        if op(node) in ("Constant", "ConstantOfShape") and narrowed and self.facts.is_float(narrowed[0]):
            tensor = self.facts.constants.stored(narrowed[0]) if op(node) == "Constant" else attribute(node, "value")
            attributes.clear()
            attributes["value"] = ir.AttrTensor("value", _half_tensor(tensor or ir.Tensor(np.zeros(1, np.float16))))

    def _cast(self, value: ir.Value, dtype: ir.DataType, graph: ir.Graph | None = None) -> ir.Value:
        """The value in `dtype`. A new Cast comes right after the value, or at the end of `graph` if that is given."""
        if self.new[value] is dtype:
            return value
        if graph is None and (value, dtype) in self.casts:
            return self.casts[value, dtype]
        name = self.editor.names.fresh(f"{value.name}_as_{dtype.numpy().name}")
        output = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
        node = ir.node("Cast", [value], {"to": int(dtype)}, name=name, outputs=[output])
        self.new[output], producer, owner = dtype, value.producer(), value.graph
        assert owner is not None
        if graph is not None:
            graph.append(node)
            return output
        if producer is None and len(owner):
            owner.insert_before(owner[0], node)
        else:
            owner.insert_after(producer or owner[-1], node)
        return self.casts.setdefault((value, dtype), output)

    def _cast_output(self, graph: ir.Graph, index: int, dtype: ir.DataType) -> None:
        value = graph.outputs[index]
        if value.is_graph_input() and graph is self.model.graph:
            return  # An output that is also an input has the input's name, and so its type.
        if (cast := self._cast(value, dtype, graph)) is not value:
            graph.outputs[index] = cast
            own, name = self.editor.names.fresh(f"{value.name}_before_cast"), value.name
            value.name = own
            cast.name, cast.doc_string = name, value.doc_string

    def _remove_idle_casts(self) -> None:
        """Removes the exporter's Casts that now lead from float16 to float16."""
        casts = (node for node in self.nodes if op(node) == "Cast" and not node.outputs[0].is_graph_output())
        idle = [node for node in casts if self.new.get(operands(node)[0]) is self.new.get(node.outputs[0]) is _HALF]
        for node in idle:
            node.outputs[0].replace_all_uses_with(operands(node)[0])
            detach(node)
        remove(idle)

    def _split_comparisons(self) -> None:
        """Replaces LessOrEqual and GreaterOrEqual by their definitions, in the opsets that infer no shape for them.

        Attention masks use them. An NPU takes only nodes of known shape, so all later layers would run on the CPU.
        """
        for node in self.nodes if self.editor.opset < 16 else ():
            if op(node) in ("LessOrEqual", "GreaterOrEqual"):
                inputs = node.inputs
                for index, part in enumerate((node.op_type.removesuffix("OrEqual"), "Equal")):
                    name = self.editor.names.fresh(f"{self.editor.labels[node]}_{part}")
                    new = self.editor.add_node(node, part, inputs, {}, name=name, output=f"{name}_output")
                    node.replace_input_with(index, new.outputs[0])
                node.op_type = "Or"


@cache
def _schema(domain: str, op_type: str, version: int) -> Any:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        from onnxruntime.capi._pybind_state import get_all_operator_schema

        return next((each for each in get_all_operator_schema() if (each.domain, each.name) == (domain, op_type)), None)


def _half_type(kind: Any) -> Any:
    return ir.TensorType(_HALF) if isinstance(kind, ir.TensorType) else type(kind)(_half_type(kind.elem_type))


def _half_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype is _HALF or tensor.dtype not in FLOATS:
        return tensor
    return ir.LazyTensor(
        lambda: ir.Tensor(_rounded(read_tensor(tensor))), _HALF, ir.Shape(tensor.shape.numpy()), name=tensor.name
    )


def _rounded(array: np.ndarray) -> np.ndarray:
    """Rounds to float16. A finite number stays finite, for masks, and a scalar stays nonzero, for epsilons."""
    array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    with np.errstate(over="ignore"):
        half = array.astype(np.float16)
    np.clip(half, -FLOAT16_MAX, FLOAT16_MAX, out=half, where=np.isinf(half) & np.isfinite(array))
    if half.size == 1 and not half.any():
        half[...] = np.sign(array) * FLOAT16_SMALLEST
    return half
