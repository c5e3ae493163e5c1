"""The few nodes around one fold, before and after it, as two small float32 models for the check by layers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import NORM, op

_OPSETS = range(7, 22)
"""Those that ONNX Runtime runs. The operators that a fold touches mean the same just outside them."""
_DROPPED_ATTRIBUTES = ("is_test", "consumed_inputs", "broadcast", "allowzero")
"""Those that opset 7 lacks, and the one that would keep a 0 in a Reshape's target from copying an open extent."""


@dataclass(frozen=True)
class Snapshot:
    """A node as it is at one moment."""

    op_type: str
    attributes: tuple[ir.Attr, ...]
    inputs: tuple[ir.Value | None, ...]
    outputs: tuple[ir.Value, ...]

    @classmethod
    def of(cls, node: ir.Node) -> "Snapshot":
        attributes = tuple(each for each in node.attributes.values() if each.name not in _DROPPED_ATTRIBUTES)
        outputs = node.outputs if op(node) == "Split" else node.outputs[:1]
        return cls(node.op_type, attributes, tuple(node.inputs), tuple(outputs))

    def bypassed(self) -> "Snapshot":
        return Snapshot("Identity", (), self.inputs[:1], self.outputs)


@dataclass(frozen=True)
class Excerpt:
    norm: str
    nested: bool
    """In a subgraph, which a run of the whole model may never enter."""
    before: list[Snapshot]
    after: list[Snapshot]

    def write(self, editor: Editor, stem: Path) -> tuple[Path, Path]:
        names: dict[ir.Value, str] = {}
        read = {value for step in self.before for value in step.inputs}
        outputs = [value for step in self.before for value in step.outputs if value not in read]
        paths = stem.with_suffix(".before"), stem.with_suffix(".after")
        for path, steps in zip(paths, (self.before, self.after), strict=True):
            path.write_bytes(self._model(editor, steps, outputs, names).SerializeToString())
        return paths

    def _model(
        self, editor: Editor, steps: list[Snapshot], outputs: list[ir.Value], names: dict[ir.Value, str]
    ) -> onnx.ModelProto:
        def name(value: ir.Value | None) -> str:
            return "" if value is None else names.setdefault(value, f"v{len(names)}")

        graph = onnx.GraphProto(name="excerpt")
        defined = {None, *(value for step in steps for value in step.outputs)}
        for step in steps:
            node = graph.node.add(op_type=step.op_type, input=map(name, step.inputs), output=map(name, step.outputs))
            node.attribute.extend(map(ir.serde.serialize_attribute, step.attributes))
            for index, value in enumerate(step.inputs):
                if value is None or value in defined:
                    continue
                defined.add(value)
                if value in editor.constants:
                    array = editor.constants.read(value)
                    array = array.astype(np.float32) if ir.DataType.from_numpy(array.dtype) in FLOATS else array
                    graph.initializer.append(onnx.numpy_helper.from_array(array, name(value)))
                elif (step.op_type, index) == ("Reshape", 1):
                    graph.initializer.append(onnx.numpy_helper.from_array(_target(editor, step), name(value)))
                else:
                    shape = self._shape(editor, value)
                    graph.input.append(onnx.helper.make_tensor_value_info(name(value), onnx.TensorProto.FLOAT, shape))
        graph.output.extend(onnx.ValueInfoProto(name=name(value)) for value in outputs)
        opset = min(max(editor.opset, _OPSETS[0]), _OPSETS[-1])
        return onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", opset)])

    def _shape(self, editor: Editor, value: ir.Value) -> tuple[int | str | None, ...] | None:
        """Where the model does not tell the channels of a batch norm's input, its parameters do."""
        shape = editor.shapes.get(value)
        for step in self.before:
            if step.op_type == NORM and step.inputs[0] is value and step.inputs[1] is not None:
                channels, known = editor.constants.read(step.inputs[1]).shape, shape or (None,)
                return (*known[:1], *channels, *known[1 + len(channels) :])
        return shape


def _target(editor: Editor, reshape: Snapshot) -> np.ndarray:
    """A constant in place of a shape that the model computes as it runs."""
    assert reshape.inputs[0] is not None
    old, new = editor.shapes[reshape.inputs[0]], editor.shapes[reshape.outputs[0]]
    extents = [e if isinstance(e, int) else 0 if old[axis : axis + 1] == (e,) else -1 for axis, e in enumerate(new)]
    return np.array(extents, np.int64)
