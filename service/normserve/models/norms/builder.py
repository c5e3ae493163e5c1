"""Writes nodes in the spelling of one opset. A repair adds them to the model, and a trace to a copy that it runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from normserve.models.norms.formula import Formula, Statistic

Ref = Any
"""A value in the graph that is being written. Its type is the builder's own affair."""


class Builder(ABC):
    def __init__(self, opset: int, dtype: np.dtype) -> None:
        self.opset, self.dtype = opset, dtype

    @abstractmethod
    def node(self, op_type: str, inputs: Sequence[Ref], attributes: dict[str, Any]) -> Ref:
        """Adds a standard node with one output."""

    @abstractmethod
    def constant(self, array: np.ndarray) -> Ref: ...

    def __call__(self, op_type: str, *inputs: Ref, **attributes: Any) -> Ref:
        """Like `node`, but a float becomes a constant of the builder's dtype, and a tuple one of int64."""
        return self.node(op_type, [self._operand(each) for each in inputs], attributes)

    def _operand(self, given: Ref) -> Ref:
        if isinstance(given, tuple):
            return self.constant(np.array(given, np.int64))
        return self.constant(np.array(given, self.dtype)) if isinstance(given, float) else given

    def along(self, op_type: str, x: Ref, axes: Sequence[int], **attributes: Any) -> Ref:
        """A reduction, Squeeze or Unsqueeze. Their axes were an attribute, and became an input."""
        as_input = self.opset >= (13 if op_type in ("ReduceSum", "Squeeze", "Unsqueeze") else 18)
        if as_input:
            return self(op_type, x, tuple(axes), **attributes)
        return self(op_type, x, axes=list(axes), **attributes)

    def clip(self, x: Ref, low: float, high: float) -> Ref:
        return self("Clip", x, low, high) if self.opset >= 11 else self("Clip", x, min=low, max=high)

    def at_least(self, x: Ref, low: float) -> Ref:
        return self("Max", x, low) if self.opset >= 8 else self("Clip", x, min=low)  # Max broadcasts from opset 8 on

    def affine(self, x: Ref, gamma: Ref | None, beta: Ref | None) -> Ref:
        x = x if gamma is None else self("Mul", x, gamma)
        return x if beta is None else self("Add", x, beta)

    def by_channel(self, vector: Ref | None, rank: int) -> Ref | None:
        """One value a channel, shaped to meet axis 1 of a tensor of this rank."""
        return vector if vector is None or rank <= 2 else self("Reshape", vector, (-1, *[1] * (rank - 2)))


def spell_out(build: Builder, x: Ref, formula: Formula, shrink: Ref | None = None) -> tuple[Ref, Ref]:
    """The formula's output and its square root, in the nodes that runtimes know how to fuse.

    `shrink` is a further factor that each row was multiplied by. Added epsilons are scaled to match it.
    """
    inner, outer, axes = formula.inner, formula.outer, formula.axes
    deviation = build("Sub", x, build.along("ReduceMean", x, axes)) if formula.centred else x
    reduction = "ReduceSum" if formula.statistic is Statistic.SUM else "ReduceMean"
    square = build.along(reduction, build("Pow", deviation, 2.0), axes)
    if formula.statistic is Statistic.UNBIASED:
        square = _unbiased(build, square, x, formula)
    if inner and inner.added and shrink is not None:
        # The reduction cannot be fused now: ONNX Runtime would put its default in the place of an epsilon that varies.
        # Its fusions look for an Add, so the same sum is written as a subtraction.
        square = build("Sub", square, build("Mul", build("Mul", shrink, -inner.value), shrink))
    elif inner:
        square = build("Add", square, inner.value) if inner.added else build.at_least(square, inner.value)
    spread = root = build("Sqrt", square)
    if outer and outer.added and shrink is not None:
        spread = build("Sub", root, build("Mul", shrink, -outer.value))
    elif outer:
        spread = build("Add", root, outer.value) if outer.added else build.at_least(root, outer.value)
    return build("Div", deviation, spread), root


def _unbiased(build: Builder, mean: Ref, x: Ref, formula: Formula) -> Ref:
    if formula.count is not None:
        return build("Mul", mean, formula.count / (formula.count - 1))
    count = build("ReduceProd", build("Gather", build("Shape", x), formula.axes))
    others = build("Sub", build("Cast", count, to=int(ir.DataType.from_numpy(build.dtype))), 1.0)
    # mean · n / (n − 1), in a form that stays right when n overflows float16.
    return build("Mul", mean, build("Add", build("Reciprocal", others), 1.0))
