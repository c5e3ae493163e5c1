"""Cuts out the nodes around one fold as a float32 model that also computes a bound on its own rounding error.

The model computes each node twice: as it is, and on the magnitudes of its inputs and constants. The nodes that a fold
touches are linear or take a maximum, so the second result bounds the sum of the magnitudes of all terms in the first.
The rounding error is at most a small multiple of that. The magnitude of the value `v3` is named `v3+`.

The error of an average also grows with its length, so one more output counts the terms of all averages.
"""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx import TensorProto, helper

from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import NORM, op
from normserve.models.onnx.runtime import RunnableModel
from normserve.models.onnx.shape_inference import Extents
from normserve.models.onnx.subgraph import NodeSnapshot, Subgraph
from normserve.models.refusals import CannotRewrite

AVERAGED_TERMS = "averaged_terms"
"""The name of the output that counts the terms of all averages."""

_MAX_BYTES = 2**30
_OPSETS = range(7, 22)
"""The opsets that ONNX Runtime runs.

A model's opset is clamped to this range, which does not change the meaning of the operators that a fold touches.
"""
_PRE_OPSET_7_ATTRIBUTES = ("is_test", "consumed_inputs", "broadcast")
_ALL_INPUTS_ARE_DATA = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Sum", "Mul", "Div", "Concat", NORM)
"""Operators whose inputs are all data. In any other, only the first input is, and the rest are settings such as axes.
"""


def snapshot(node: ir.Node) -> NodeSnapshot:
    """The node as it is now, without the attributes of early opsets and without side outputs such as Dropout's mask."""
    whole = NodeSnapshot.of(node)
    attributes = tuple(each for each in whole.attributes if each.name not in _PRE_OPSET_7_ATTRIBUTES)
    return replace(whole, attributes=attributes, outputs=whole.outputs if op(node) == "Split" else whole.outputs[:1])


def magnitude_of(name: str) -> str:
    return name and f"{name}+"


class MagnitudeSubgraph(Subgraph):
    """A subgraph in float32 that computes the magnitude of each value beside the value itself."""

    def __init__(self, editor: Editor, nodes: list[NodeSnapshot], names: dict[ir.Value, str]) -> None:
        self._bytes = 0
        self._term_counts: list[str] = []
        """For each average, the name of the value that holds its number of terms."""
        super().__init__(editor, nodes, names)
        self._add("Sum", [self._store("zero", np.zeros(())), *self._term_counts], AVERAGED_TERMS)

    def with_magnitudes(self, outputs: list[ir.Value]) -> RunnableModel:
        """A model that gives the outputs, their magnitudes, and `AVERAGED_TERMS`."""
        names, opset = list(map(self.name, outputs)), min(max(self.editor.opset, _OPSETS[0]), _OPSETS[-1])
        return self.model([*names, *map(magnitude_of, names), AVERAGED_TERMS], {"": opset})

    def add_input(self, name: str, dtype: ir.DataType) -> None:
        super().add_input(name, ir.DataType.FLOAT)
        self._add("Abs", [name], magnitude_of(name))

    def add_constant(self, name: str, array: np.ndarray) -> None:
        self._store(name, array)
        # Below the smallest normal number, the rounding error no longer shrinks with the value.
        smallest = self._store(f"{name}_smallest", np.array(ml_dtypes.finfo(array.dtype).smallest_normal))
        self._add("Add", [self._add("Abs", [name], f"{name}_abs"), smallest], magnitude_of(name))

    def add_node(self, node: NodeSnapshot) -> None:
        kind, output = node.op_type, self.name(node.outputs[0])
        count = len(node.inputs) if kind in _ALL_INPUTS_ARE_DATA else 1
        data, settings = [self.read(value) for value in node.inputs[:count]], self._settings(node, count)
        magnitudes = list(map(magnitude_of, data))
        if kind == "Cast" or settings is None:
            # If the settings of a Slice or a Resize are known only at run time, replace it with a copy. That is safe
            # because a fold crosses such a node only if the node does not change the channels.
            self._pass_on(node, data[0], output)
            self._add("Identity", magnitudes[:1], magnitude_of(output))
            return
        copy = self.copy(node, data + settings)

        # A batch norm subtracts its mean, so passing −|mean| gives |x| + |mean|. The variance is unchanged.
        if kind == NORM:
            magnitudes[3:] = self._add("Neg", [magnitudes[3]], f"{output}_mean"), data[4]
        elif kind == "Resize" and node.attribute("mode") == "cubic":
            # Cubic weights have both signs, so magnitudes could cancel. Adding twice the largest one prevents that.
            peak = self._add("ReduceMax", magnitudes, f"{output}_peak")
            magnitudes = [self._add("Sum", [*magnitudes, peak, peak], f"{output}_raised")]
        elif kind in ("AveragePool", "GlobalAveragePool", "ReduceMean"):
            self._term_counts.append(self._count_terms(node, data[0], output))
        bound = self.graph.node.add(op_type="Add" if kind == "Sub" else kind, input=magnitudes + settings)
        bound.output.extend(map(magnitude_of, copy.output))
        bound.attribute.extend(copy.attribute)
        for each in bound.attribute:
            if each.name in ("alpha", "beta"):
                each.f = abs(each.f)

    def _count_terms(self, average: NodeSnapshot, source: str, target: str) -> str:
        if kernel := average.attribute("kernel_shape"):
            return self._store(f"{target}_terms", np.array(math.prod(kernel), np.float32))
        sizes = [self._add("Size", [name], f"{target}_size{side}") for side, name in enumerate((source, target))]
        sizes = [self._add("Cast", [size], f"{size}_float", to=TensorProto.FLOAT) for size in sizes]
        return self._add("Div", sizes, f"{target}_terms")

    def _pass_on(self, node: NodeSnapshot, source: str, target: str) -> None:
        """Copies `source` to `target`. A Cast from or to float16 rounds, and may overflow, as it does in the model."""
        dtypes = (self.editor.constants.dtypes.get(value) for value in (node.inputs[0], node.outputs[0]) if value)
        if node.op_type == "Cast" and ir.DataType.FLOAT16 in dtypes:
            source = self._add("Cast", [source], f"{target}_half", to=TensorProto.FLOAT16)
        self._add("Cast", [source], target, to=TensorProto.FLOAT)

    def _settings(self, node: NodeSnapshot, first: int) -> list[str] | None:
        """The names of the node's inputs from `first` on. None if one of them is known only at run time."""
        names, shapes, data = [], self.editor.shapes, node.inputs[0]
        for index, value in enumerate(node.inputs[first:], first):
            name = f"{self.name(node.outputs[0])}_setting{index}"
            if value is None:
                names.append("")
            elif value in self.editor.constants:
                names.append(self._store(name, self.editor.constants.read(value)))
            elif node.op_type == "Reshape" and data in shapes and node.outputs[0] in shapes:
                names.append(self._reshape_target(name, self.name(data), shapes[data], shapes[node.outputs[0]]))
            else:
                return None
        return names

    def _reshape_target(self, name: str, data: str, old: Extents, new: Extents) -> str:
        """Adds nodes that compute the shape `new`, taking each dimension from the data's shape `old` or a constant.

        `new` may have dynamic dimensions that `old` lacks. The fold holds for any size of those, so they can be chosen
        freely. The last of them becomes −1. Each other one copies the same axis of the data if that is dynamic too, as
        it is in attention, and otherwise becomes 1.
        """
        unknown = [axis for axis, extent in enumerate(new) if isinstance(extent, str) and extent not in old]
        fixed = [extent if isinstance(extent, int) else 1 for extent in new]
        picks = [len(old) + axis for axis in range(len(new))]  # indices into the data's shape followed by `fixed`
        for axis, extent in enumerate(new):
            if axis in unknown[-1:]:
                fixed[axis] = -1
            elif axis in unknown:
                picks[axis] = axis if axis < len(old) and isinstance(old[axis], str) else picks[axis]
            elif isinstance(extent, str):
                picks[axis] = old.index(extent)
        parts = [self._add("Shape", [data], f"{name}_old"), self._store(f"{name}_fixed", np.array(fixed, np.int64))]
        choices = self._add("Concat", parts, f"{name}_choices", axis=0)
        return self._add("Gather", [choices, self._store(f"{name}_picks", np.array(picks, np.int64))], name)

    def _add(self, op_type: str, inputs: list[str], output: str, **attributes: int) -> str:
        self.graph.node.append(helper.make_node(op_type, inputs, [output], **attributes))  # type: ignore[arg-type]
        return output

    def _store(self, name: str, array: np.ndarray) -> str:
        with np.errstate(over="ignore"):
            array = array.astype(np.float32, copy=False) if ir.DataType.from_numpy(array.dtype) in FLOATS else array
        self._bytes += array.nbytes
        if self._bytes > _MAX_BYTES:
            raise CannotRewrite(f"their weights pass {_MAX_BYTES >> 30} GiB")
        super().add_constant(name, array)
        return name
