"""What is known about a model's values before it runs: constants, dtypes, shapes, and numbers computed from shapes."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.file import read_tensor
from normserve.models.onnx.graph import attribute, op, operand, operands, subgraphs
from normserve.models.refusals import CannotRewrite

TRIALS = 3
"""Arithmetic on shapes is evaluated this many times, each time with other made-up sizes for the dynamic dimensions.

Two expressions that agree in every one of these trials are taken to be equal at all sizes.
"""
UNKNOWN_RANK = 16
"""The rank assumed where none is known. Axes counted from the front and from the end never meet in it."""

_MAX_SHAPE_NODES = 64
_SMALL = 64
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: a // b if a.dtype.kind == "i" else a / b,
    "Max": np.maximum,
    "Greater": np.greater,
    "Less": np.less,
    "Mod": np.mod,
    "Neg": np.negative,
    "Range": lambda *bounds: np.array(range(*(int(each.item()) for each in bounds))[:_SMALL], np.int64),
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Identity": np.asarray,
    "ReduceProd": lambda a, *_: np.prod(a),
    "Squeeze": lambda a, *_: a,
    "Unsqueeze": lambda a, *_: a,
    "Reshape": lambda a, *_: a,
    "Expand": lambda a, *_: a.reshape(1),
    "Concat": lambda *parts: np.concatenate(parts),
    "Gather": lambda a, indices: a[indices],
}
"""The operators that graphs use to compute with shapes. Scalars are held as vectors of one element."""


class GraphFacts:
    """Answers questions about the values of the model in an editor."""

    def __init__(self, editor: Editor) -> None:
        self.editor, self.constants, self.opset = editor, editor.constants, editor.opset
        self._dynamic_sizes: dict[Hashable, np.ndarray] = {}
        self.same_shape: dict[ir.Value, ir.Value] = {}
        """Maps a value to another that has the same shape, for cases that shape inference loses track of."""

    def small_constant(self, value: ir.Value | None) -> np.ndarray | None:
        """The value's array, if it is a small constant.

        The default of an input counts as a constant here, so that a norm whose epsilon can be overridden is still
        found.
        """
        if value is None:
            return None
        tensor = self.constants.stored(value) or (value.const_value if value.is_initializer() else None)
        if tensor is not None:
            return read_tensor(tensor) if tensor.size <= _SMALL else None
        shape = self.editor.shapes.get(value, ())
        if value in self.constants and np.prod([each for each in shape if isinstance(each, int)]) <= _SMALL:
            with suppress(CannotRewrite):
                return array if (array := self.constants.read(value)).size <= _SMALL else None
        return None

    def fixed_value(self, value: ir.Value | None) -> np.ndarray | None:
        """The value's array, if it is a small constant or is computed from dimensions that never change."""
        if (array := self.small_constant(value)) is not None:
            return array
        trials = self.from_shapes(value)
        return trials[0] if trials is not None and (trials == trials[0]).all() else None

    def scalar(self, value: ir.Value | None) -> float | None:
        array = self.small_constant(value)
        return float(array.item()) if array is not None and array.size == 1 and array.dtype.kind != "O" else None

    def integers(self, node: ir.Node, name: str, index: int) -> list[int] | None:
        """An argument such as `axes`, which is the attribute `name` in early opsets and input `index` later.

        The result is empty if the argument is absent, and None if it is not constant.
        """
        if name in node.attributes or operand(node, index) is None:
            return list(attribute(node, name, []))
        array = self.fixed_value(node.inputs[index])
        return None if array is None else [int(each) for each in array.ravel()]

    def bounds(self, clip: ir.Node) -> tuple[float | None, float | None]:
        """The lower and the upper bound of a Clip, with None for a bound that is not constant."""

        def bound(name: str, index: int, default: float) -> float | None:
            given = operand(clip, index)
            return attribute(clip, name, default) if given is None else self.scalar(given)

        return bound("min", 1, -np.inf), bound("max", 2, np.inf)

    def shape(self, value: ir.Value) -> tuple[int | str, ...] | None:
        tensor = self.constants.stored(value)
        return tuple(tensor.shape.numpy()) if tensor is not None else self.editor.shapes.get(value)

    def rank(self, value: ir.Value) -> int | None:
        shape = self.shape(value)
        return None if shape is None else len(shape)

    def trial_shapes(self, value: ir.Value) -> np.ndarray:
        """The value's shape in each trial, as an array of [TRIALS, rank]."""
        value = self.same_shape.get(value, value)
        shape: tuple[Hashable, ...] | None = self.shape(value)
        if shape is None:
            shape = tuple((value, axis) for axis in range(UNKNOWN_RANK))
        extents = np.empty((TRIALS, len(shape)))
        for axis, extent in enumerate(shape):
            if not isinstance(extent, int) and extent not in self._dynamic_sizes:
                random = np.random.default_rng(len(self._dynamic_sizes))
                self._dynamic_sizes[extent] = random.choice(90, TRIALS, replace=False) + 3
            extents[:, axis] = extent if isinstance(extent, int) else self._dynamic_sizes[extent]
        return extents

    def reshaped_from(self, value: ir.Value) -> ir.Value | None:
        """The input of the Reshape or Flatten that gives `value`, if there is one.

        As a side effect, the trial sizes of `value` are derived from those of that input, so that the two agree.
        """
        node, shape = value.producer(), self.shape(value)
        if node is None or op(node) not in ("Reshape", "Flatten") or not shape or not self.rank(operands(node)[0]):
            return None
        before = self.trial_shapes(source := operands(node)[0])
        if op(node) == "Flatten":
            after = np.stack([part.prod(axis=1) for part in np.hsplit(before, [attribute(node, "axis", 1)])], axis=1)
        elif (target := self.from_shapes(operand(node, 1))) is not None:
            after = np.stack([each if each.any() else before[:, axis] for axis, each in enumerate(target.T)], axis=1)
            after = np.where(after == -1, (before.prod(axis=1) / -after.prod(axis=1))[:, None], after)
        else:
            return source
        for extent, trials in zip(shape, after.T, strict=False):
            if not isinstance(extent, int) and (trials % 1 == 0).all():
                self._dynamic_sizes.setdefault(extent, trials)
        return source

    def from_shapes(self, value: ir.Value | None) -> np.ndarray | None:
        """The value in each trial, as [TRIALS, length], if it is computed from constants and shapes alone."""
        try:
            with np.errstate(all="ignore"):
                return np.array([self._evaluate(value, trial, {}) for trial in range(TRIALS)], np.float64)
        except (LookupError, ValueError, TypeError):
            return None

    def _evaluate(self, value: ir.Value | None, trial: int, known: dict[Any, Any]) -> np.ndarray:
        if value not in known:
            if value is None or len(known) > _MAX_SHAPE_NODES:
                raise LookupError
            known[value] = None
            result = self.small_constant(value)
            if result is None:
                result = self._apply(value.producer(), trial, known)
            known[value] = np.ravel(result).astype(np.int64 if result.dtype.kind in "iu" else np.float64)
        return known[value]

    def _apply(self, node: ir.Node | None, trial: int, known: dict[Any, Any]) -> np.ndarray:
        if node is None or op(node) not in (*_ARITHMETIC, "Shape", "Size", "Cast", "CastLike", "Slice"):
            raise LookupError
        if op(node) in ("Shape", "Size"):
            extents = self.trial_shapes(operands(node)[0])[trial].astype(np.int64)
            return extents.prod() if op(node) == "Size" else extents[attribute(node, "start") : attribute(node, "end")]
        first = self._evaluate(node.inputs[0], trial, known)
        if op(node) in ("Cast", "CastLike"):
            return first.astype(np.float64 if self.is_float(node.outputs[0]) else np.int64)
        if op(node) == "Slice":
            starts, ends, steps = (self.integers(node, *each) for each in (("starts", 1), ("ends", 2), ("steps", 4)))
            if not starts or not ends:
                raise LookupError
            return first[starts[0] : ends[0] : steps[0] if steps else 1]
        return _ARITHMETIC[op(node)](first, *(self._evaluate(each, trial, known) for each in operands(node)[1:]))

    def is_float(self, value: ir.Value | None) -> bool:
        return value is not None and self.dtypes.get(value) in FLOATS

    @cached_property
    def dtypes(self) -> dict[ir.Value, ir.DataType]:
        """The dtype of each tensor. Unlike ONNX's inference, this continues past operators that ONNX does not know."""
        dtypes = dict(self.constants.dtypes)
        self._propagate(self.editor.model.graph, dtypes)
        return dtypes

    def _propagate(self, graph: ir.Graph, dtypes: dict[ir.Value, ir.DataType]) -> None:
        def declare(value: ir.Value) -> None:
            tensor = self.constants.stored(value) or value.const_value
            if tensor is not None or isinstance(value.type, ir.TensorType):
                dtypes.setdefault(value, (tensor or value).dtype)  # type: ignore[arg-type]

        for value in (*graph.inputs, *graph.initializers.values()):
            declare(value)
        for node in graph:
            for inner in subgraphs(node):
                self._propagate(inner, dtypes)
            for index, value in enumerate(node.outputs):
                declare(value)
                with suppress(ValueError, IndexError, AttributeError, StopIteration):  # the node is invalid
                    if value not in dtypes and (found := self._output_type(node, index, dtypes)):
                        dtypes[value] = found

    def _output_type(self, node: ir.Node, index: int, dtypes: dict[ir.Value, ir.DataType]) -> ir.DataType | None:
        try:
            schema = onnx.defs.get_schema(op(node), self.opset)
        except onnx.defs.SchemaError:
            # ONNX Runtime's own operators return the dtype of their first float input. The exceptions are its quantized
            # operators, and side outputs such as a mask.
            if node.op_type.startswith("Q") and node.op_type != "QuickGelu" and node.op_type != "QAttention":
                return None
            if (node.op_type, index) == ("EmbedLayerNormalization", 1) or (index and "Norm" not in node.op_type):
                return None
            return next((dtypes[each] for each in operands(node) if dtypes.get(each) in FLOATS), None)
        if op(node) == "Cast":
            return ir.DataType(attribute(node, "to"))
        if op(node) == "ConstantOfShape":
            return attribute(node, "value").dtype if "value" in node.attributes else ir.DataType.FLOAT
        if op(node) in ("If", "Loop", "Scan"):
            return dtypes.get(next(subgraphs(node)).outputs[index + (op(node) == "Loop")])
        wanted = schema.outputs[min(index, len(schema.outputs) - 1)].type_str
        alike = (value for formal, value in zip(schema.inputs, node.inputs, strict=False) if formal.type_str == wanted)
        return next((dtypes[value] for value in alike if value in dtypes), None)
