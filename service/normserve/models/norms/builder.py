"""Writes plain ONNX nodes, in the form that the model's opset requires.

The same formulas are written to two places. `EditBuilder` adds them to the model for a repair, and the builder in
float16/trace.py adds them to a copy of the model that is only run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.formula import Formula, SquareStatistic
from normserve.models.onnx.constants import FLOATS

Ref = Any
"""A value in the graph that is being written. Each builder has its own type for it."""


class NodeBuilder(ABC):
    """Adds nodes to some graph: `build("Mul", x, 0.5)` adds a Mul and returns its output."""

    def __init__(self, opset: int, dtype: np.dtype) -> None:
        self.opset, self.dtype = opset, dtype

    @abstractmethod
    def node(self, op_type: str, inputs: Sequence[Ref], attributes: dict[str, Any]) -> Ref:
        """Adds a standard node with one output."""

    @abstractmethod
    def constant(self, array: np.ndarray) -> Ref: ...

    def __call__(self, op_type: str, *inputs: Ref, **attributes: Any) -> Ref:
        """Like `node`, but a float input becomes a constant of the builder's dtype, and a tuple one of int64."""
        return self.node(op_type, [self._operand(each) for each in inputs], attributes)

    def _operand(self, given: Ref) -> Ref:
        if isinstance(given, tuple):
            return self.constant(np.array(given, np.int64))
        return self.constant(np.array(given, self.dtype)) if isinstance(given, float) else given

    def along(self, op_type: str, x: Ref, axes: Sequence[int], **attributes: Any) -> Ref:
        """Adds a reduction, Squeeze or Unsqueeze. Their axes are an attribute in early opsets, and an input later."""
        as_input = self.opset >= (13 if op_type in ("ReduceSum", "Squeeze", "Unsqueeze") else 18)
        if as_input:
            return self(op_type, x, tuple(axes), **attributes)
        return self(op_type, x, axes=list(axes), **attributes)

    def clip(self, x: Ref, low: float | None, high: float | None) -> Ref:
        if self.opset >= 11:
            return self("Clip", x, low) if high is None else self("Clip", x, low, high)
        return self("Clip", x, **{name: bound for name, bound in (("min", low), ("max", high)) if bound is not None})

    def cast(self, value: Ref) -> Ref:
        """Casts a float value to the builder's dtype."""
        return value

    def times(self, x: Ref, factor: float) -> Ref:
        return x if factor == 1 else self("Mul", x, float(factor))

    def at_least(self, x: Ref, low: float) -> Ref:
        return self("Max", x, low) if self.opset >= 8 else self("Clip", x, min=low)  # Max broadcasts from opset 8 on

    def affine(self, x: Ref, gamma: Ref | None, beta: Ref | None) -> Ref:
        x = x if gamma is None else self("Mul", x, gamma)
        return x if beta is None else self("Add", x, beta)

    def by_channel(self, vector: Ref | None, rank: int) -> Ref | None:
        """Reshapes a vector with one value for each channel, so that it broadcasts along axis 1 at this rank."""
        return vector if vector is None or rank <= 2 else self("Reshape", vector, (-1, *[1] * (rank - 2)))


class EditBuilder(NodeBuilder):
    """Adds nodes to the model itself, through its editor. The nodes go in front of `place` and compute in `dtype`."""

    def __init__(self, facts: GraphFacts, place: ir.Node, scope: str, dtype: ir.DataType | None) -> None:
        """The name of each new node begins with `scope`."""
        self.type = dtype or ir.DataType.FLOAT
        super().__init__(facts.opset, self.type.numpy())
        self.editor, self.dtypes, self.place, self.scope = facts.editor, facts.dtypes, place, scope
        self.renamable: set[ir.Value] = set()
        """The outputs of the new nodes that have not yet taken the name of an old value."""

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], like: ir.Node | None = None
    ) -> ir.Value:
        editor, name = self.editor, self.editor.names.fresh(f"{self.scope}/{op_type}")
        inputs = [value and editor.current(value) for value in inputs]
        node = editor.add_node(self.place, op_type, inputs, attributes, name=name, output=f"{name}_output", like=like)
        output, data = node.outputs[0], inputs[1 if op_type == "Where" else 0]
        if dtype := ir.DataType.INT64 if op_type == "Shape" else attributes.get("to") or self.dtypes.get(data):  # type: ignore[arg-type]
            self.dtypes[output] = ir.DataType(dtype)
        self.renamable.add(output)
        return output

    def copy(self, node: ir.Node, inputs: Mapping[int, ir.Value], **attributes: float) -> ir.Value:
        """Adds a copy of `node` with some inputs and attributes changed. The copy takes the node's name."""
        all_inputs = [inputs.get(index, value) for index, value in enumerate(node.inputs)]
        output = self.node(node.op_type, all_inputs, {key: float(value) for key, value in attributes.items()}, node)
        copy = output.producer()
        assert copy is not None
        copy.domain = node.domain
        copy.name, node.name = node.name or copy.name, copy.name
        return output

    def constant(self, array: np.ndarray) -> ir.Value:
        return self._with_dtype(self.editor.shared_constant(array, "repair_constant", self.place))

    def changed_constant(self, old: ir.Value, change: Callable[[np.ndarray], np.ndarray]) -> ir.Value:
        return self._with_dtype(self.editor.changed_constant(old, change, f"{old.name}_repaired", self.place))

    def _with_dtype(self, constant: ir.Value) -> ir.Value:
        assert constant.dtype is not None
        self.dtypes[constant] = constant.dtype
        return constant

    def cast(self, value: ir.Value, dtype: ir.DataType | None = None) -> ir.Value:
        """Casts a float value to `dtype`, or by default to the builder's dtype. Other values are left as they are."""
        own, dtype = self.dtypes.get(value), dtype or self.type
        return self("Cast", value, to=int(dtype)) if own in FLOATS and own is not dtype else self.editor.current(value)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Gives the readers and the name of `old` to `new`, cast to the dtype of `old`."""
        old = self.editor.current(old)
        new = self.cast(new, self.dtypes.get(old))
        if new not in self.renamable:  # other nodes know it by its name, or it lies in another graph
            new = self("Identity", new)
        self.renamable.discard(new)
        self.editor.replace_value(old, new)


def spell_out(build: NodeBuilder, x: Ref, formula: Formula) -> tuple[Ref, Ref]:
    """Writes the formula as it stands, with no guard. Returns its output and its square root."""
    inner, outer, axes = formula.inner, formula.outer, formula.axes
    deviation = build("Sub", x, build.along("ReduceMean", x, axes)) if formula.centred else x
    reduction = "ReduceSum" if formula.statistic is SquareStatistic.SUM else "ReduceMean"
    square = build.along(reduction, build("Pow", deviation, 2.0), axes)
    if inner:
        square = build("Add", square, inner.value)
    spread = root = build("Sqrt", square)
    if outer:
        spread = build("Add", root, outer.value) if outer.added else build.at_least(root, outer.value)
    return build("Div", deviation, spread), root


def unbiased(build: NodeBuilder, mean: Ref, x: Ref, formula: Formula) -> Ref:
    """Turns a mean of squares into their sum divided by n − 1, where n is only known at run time."""
    count = build("ReduceProd", build("Gather", build("Shape", x), formula.axes))
    others = build("Sub", build("Cast", count, to=int(ir.DataType.from_numpy(build.dtype))), 1.0)
    # mean · n / (n − 1), in a form that stays right when n overflows float16.
    return build("Mul", mean, build("Add", build("Reciprocal", others), 1.0))
