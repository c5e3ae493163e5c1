"""The few nodes around one fold, before and after it, as two small float32 models for the check.

Each model computes its nodes twice: as they are, and on the magnitudes of its inputs and constants. The nodes are
linear or take a maximum, so the second result bounds every term of the first, and with that its rounding error.
A last output counts the terms of its averages, whose error grows with their length.
"""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from normserve.models.fold.onnx.subjects import STANDARD, Statistics
from normserve.models.fold.onnx.trials import Probe, Trial
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import NORM, op
from normserve.models.onnx.shape_inference import Extents
from normserve.models.refusals import CannotRewrite
from normserve.tensors import DType

_MAX_BYTES = 2**30
_OPSETS = range(7, 22)
"""Those that ONNX Runtime runs. The operators that a fold touches mean the same just outside them."""
_DROPPED_ATTRIBUTES = ("is_test", "consumed_inputs", "broadcast")
"""Opset 7 lacks these."""
_ON_ALL_INPUTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Sum", "Mul", "Div", "Concat", NORM)
"""The other operators have their data first, and then settings."""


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

    def attribute(self, name: str) -> Any:
        return next((each.value for each in self.attributes if each.name == name), None)


@dataclass(frozen=True)
class Excerpt:
    name: str
    before: list[Snapshot]
    after: list[Snapshot]
    original_names: dict[ir.Value, str]
    """Under which the original model computes the values that these nodes read and write."""
    data: ir.Value
    statistics: Statistics
    """Of `data`, the subject's input."""
    dtypes: frozenset[DType]
    """Those that the fold rounds to."""

    @property
    def outputs(self) -> list[ir.Value]:
        read = {value for step in self.before for value in step.inputs}
        return [value for step in self.before for value in step.outputs if value not in read]

    def trial(self, editor: Editor, tappable: set[str]) -> Trial:
        """`tappable` names the values that a run of the original can give."""
        names: dict[ir.Value, str] = {}
        before, after = (_Builder(editor, steps, names) for steps in (self.before, self.after))
        probes = []
        for value in before.inputs:
            tap = self.original_names.get(value)
            statistics = self.statistics if value is self.data else STANDARD
            shape = self._shape(editor, value)
            probes.append(Probe(names[value], shape, tap if tap in tappable else None, *statistics))
        outputs = self.outputs
        return Trial(before.model(outputs), after.model(outputs), probes, self.dtypes, len(self.before))

    def _shape(self, editor: Editor, value: ir.Value) -> tuple[int | str | None, ...]:
        """Where the model does not tell the channels of the subject's input, its statistics do."""
        shape: tuple[int | str | None, ...] = editor.shapes.get(value, (None,))
        if value is not self.data:
            return shape
        own = self.statistics.mean.shape
        shape += (None,) * (len(own) - len(shape))
        return (
            *(known if known > 1 else extent for known, extent in zip(own, shape, strict=False)),
            *shape[len(own) :],
        )


class _Builder:
    """The value `v3` has its magnitude in `v3+`."""

    def __init__(self, editor: Editor, steps: list[Snapshot], names: dict[ir.Value, str]) -> None:
        self._editor, self._names = editor, names
        self._graph = onnx.GraphProto(name="excerpt")
        self._defined = {value for step in steps for value in step.outputs}
        self._bytes = 0
        self._averaged = [self._store("none", np.zeros(()))]
        """For each average, the name of its number of terms."""
        self.inputs: list[ir.Value] = []
        for step in steps:
            self._add(step)

    def model(self, outputs: list[ir.Value]) -> bytes:
        for suffix in ("", "+"):
            self._graph.output.extend(onnx.ValueInfoProto(name=self._name(value) + suffix) for value in outputs)
        self._graph.node.add(op_type="Sum", input=self._averaged, output=["averaged"])
        self._graph.output.add(name="averaged")
        opset = helper.make_opsetid("", min(max(self._editor.opset, _OPSETS[0]), _OPSETS[-1]))
        return onnx.ModelProto(graph=self._graph, ir_version=10, opset_import=[opset]).SerializeToString()

    def _name(self, value: ir.Value) -> str:
        return self._names.setdefault(value, f"v{len(self._names)}")

    def _add(self, step: Snapshot) -> None:
        kind, values, attributes = step.op_type, step.inputs, step.attributes
        outputs = [self._name(value) for value in step.outputs]
        count = len(values) if kind in _ON_ALL_INPUTS else 1
        data = [self._operand(value) if value else "" for value in values[:count]]
        settings = self._settings(step, values[count:])
        if kind == "Cast" or settings is None:  # a Slice or a Resize by run-time values leaves the channels alone
            self._round(step, data[0], outputs[0])
            self._graph.node.add(op_type="Identity", input=[f"{data[0]}+"], output=[f"{outputs[0]}+"])
            return
        node = self._graph.node.add(op_type=kind, input=data + settings, output=outputs)
        node.attribute.extend(map(ir.serde.serialize_attribute, attributes))

        magnitudes = [name and f"{name}+" for name in data]
        if kind == NORM:  # |x| − (−|mean|), over the variance itself
            self._graph.node.add(op_type="Neg", input=[magnitudes[3]], output=[f"{outputs[0]}_mean"])
            magnitudes[3:] = f"{outputs[0]}_mean", data[4]
        elif kind == "Resize" and step.attribute("mode") == "cubic":
            # Its weights have both signs, so magnitudes could cancel. On top of twice the largest, they cannot.
            peak, raised = f"{outputs[0]}_peak", f"{outputs[0]}_raised"
            self._graph.node.add(op_type="ReduceMax", input=magnitudes, output=[peak])
            self._graph.node.add(op_type="Sum", input=[*magnitudes, peak, peak], output=[raised])
            magnitudes = [raised]
        elif kind in ("AveragePool", "GlobalAveragePool", "ReduceMean"):
            self._count_terms(step, data[0], outputs[0])
        twin = self._graph.node.add(op_type="Add" if kind == "Sub" else kind, input=magnitudes + settings)
        twin.output.extend(f"{name}+" for name in outputs)
        twin.attribute.extend(node.attribute)
        for each in twin.attribute:
            if each.name in ("alpha", "beta"):
                each.f = abs(each.f)

    def _count_terms(self, step: Snapshot, source: str, target: str) -> None:
        self._averaged.append(terms := f"{target}_terms")
        if kernel := step.attribute("kernel_shape"):
            self._store(terms, np.array(math.prod(kernel), np.float32))
            return
        for name, side in ((source, "in"), (target, "out")):
            self._graph.node.add(op_type="Size", input=[name], output=[f"{terms}_{side}_size"])
            cast = helper.make_node("Cast", [f"{terms}_{side}_size"], [f"{terms}_{side}"], to=onnx.TensorProto.FLOAT)
            self._graph.node.append(cast)
        self._graph.node.add(op_type="Div", input=[f"{terms}_in", f"{terms}_out"], output=[terms])

    def _round(self, step: Snapshot, source: str, target: str) -> None:
        """A Cast from or to float16 rounds as it does in the model, and may overflow."""
        kinds = (self._editor.constants.dtypes.get(value) for value in (step.inputs[0], step.outputs[0]) if value)
        if step.op_type != "Cast" or ir.DataType.FLOAT16 not in kinds:
            self._graph.node.add(op_type="Identity", input=[source], output=[target])
            return
        self._graph.node.append(helper.make_node("Cast", [source], [f"{target}_half"], to=onnx.TensorProto.FLOAT16))
        self._graph.node.append(helper.make_node("Cast", [f"{target}_half"], [target], to=onnx.TensorProto.FLOAT))

    def _operand(self, value: ir.Value) -> str:
        name = self._name(value)
        if value in self._defined:
            return name
        self._defined.add(value)
        if value in self._editor.constants:
            array = self._editor.constants.read(value)
            self._store(name, array)
            # Below the smallest normal number, the rounding error no longer shrinks with the value.
            least = self._store(f"{name}_least", np.array(ml_dtypes.finfo(array.dtype).smallest_normal))
            self._graph.node.add(op_type="Abs", input=[name], output=[f"{name}_abs"])
            self._graph.node.add(op_type="Add", input=[f"{name}_abs", least], output=[f"{name}+"])
        else:
            self.inputs.append(value)
            self._graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
            self._graph.node.add(op_type="Abs", input=[name], output=[f"{name}+"])
        return name

    def _settings(self, step: Snapshot, values: tuple[ir.Value | None, ...]) -> list[str] | None:
        """None where the model computes them as it runs, and the shapes do not tell them."""
        names, shapes = [], self._editor.shapes
        for index, value in enumerate(values, 1):
            name = f"{self._name(step.outputs[0])}_setting{index}"
            if value is None:
                names.append("")
            elif value in self._editor.constants:
                names.append(self._store(name, self._editor.constants.read(value)))
            elif step.op_type == "Reshape" and step.inputs[0] in shapes and step.outputs[0] in shapes:
                data = step.inputs[0]
                names.append(self._reshape_target(name, self._name(data), shapes[data], shapes[step.outputs[0]]))
            else:
                return None
        return names

    def _reshape_target(self, name: str, data: str, old: Extents, new: Extents) -> str:
        """Computes a target that gives the shape `new`, picking each extent from the data's shape or from constants.

        The fold holds for any value of an open extent that the data lacks. The last such is left to the Reshape, and
        the others are those of the data's same axes where these are open too, as they are in attention, or else 1.
        """
        unknown = [axis for axis, extent in enumerate(new) if isinstance(extent, str) and extent not in old]
        fixed = [extent if isinstance(extent, int) else 1 for extent in new]
        picks = [len(old) + axis for axis in range(len(new))]
        for axis, extent in enumerate(new):
            if axis in unknown[-1:]:
                fixed[axis] = -1
            elif axis in unknown:
                picks[axis] = axis if axis < len(old) and isinstance(old[axis], str) else picks[axis]
            elif isinstance(extent, str):
                picks[axis] = old.index(extent)
        constants = [self._store(f"{name}_{i}", np.array(each, np.int64)) for i, each in enumerate((fixed, picks))]
        self._graph.node.add(op_type="Shape", input=[data], output=[f"{name}_old"])
        self._graph.node.append(helper.make_node("Concat", [f"{name}_old", constants[0]], [f"{name}_all"], axis=0))
        self._graph.node.add(op_type="Gather", input=[f"{name}_all", constants[1]], output=[name])
        return name

    def _store(self, name: str, array: np.ndarray) -> str:
        with np.errstate(over="ignore"):
            array = array.astype(np.float32, copy=False) if ir.DataType.from_numpy(array.dtype) in FLOATS else array
        self._bytes += array.nbytes
        if self._bytes > _MAX_BYTES:
            raise CannotRewrite(f"their weights pass {_MAX_BYTES >> 30} GiB")
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name
