"""Follows the axes of a tensor through reductions, transposes and reshapes.

A mean or a variance is part of a norm only if it is broadcast back onto the rows that it was taken from. That needs
checking: on a square matrix, a mean without keepdims broadcasts along the other axis, and no runtime complains.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from normserve.models.norms.builder import NodeBuilder, Ref
from normserve.models.norms.facts import UNKNOWN_RANK, GraphFacts
from normserve.models.onnx.graph import attribute, op, operand

AXIS_OPERATORS = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile")

Axes = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class AxisLayout:
    """How the axes of a derived tensor, such as a mean, line up with those of the base tensor that it came from."""

    axes: Axes | None
    """For each axis, the axis of the base that it runs along, or None if it was reduced or inserted.

    The whole tuple is None if the axes could not be followed.
    """
    extents: tuple[int | None, ...]
    """The shape of the base tensor, with None for a dynamic dimension."""
    steps: tuple[ir.Node | tuple[int, ...], ...] = ()
    """The steps from the base to this layout: nodes, and tuples of the axes that a reduction dropped."""

    @classmethod
    def of(cls, facts: GraphFacts, base: ir.Value) -> Self:
        """The layout of the base tensor itself."""
        shape = facts.shape(base)
        extents = (None,) * UNKNOWN_RANK if shape is None else tuple(e if isinstance(e, int) else None for e in shape)
        return cls(tuple(range(len(extents))), extents)

    def node_axis(self, axis: int) -> int:
        """The number that a node must use for an axis of the base. With an unknown rank, late axes are negative."""
        return axis - UNKNOWN_RANK if len(self.extents) == UNKNOWN_RANK and axis >= UNKNOWN_RANK // 2 else axis

    def reduce(self, given: list[int], keep: bool) -> tuple[frozenset[int], Self] | None:
        """The axes of the base that a reduction over `given` covers, and the layout of its result.

        `keep` is the reduction's keepdims. The result is None if the reduction cannot be followed.
        """
        if self.axes is None or any(isinstance(step, ir.Node) and op(step) != "Transpose" for step in self.steps):
            return None
        places = sorted({range(len(self.axes))[axis] for axis in given})
        covered = frozenset(axis for place in places if (axis := self.axes[place]) is not None)
        axes = tuple(None if i in places else axis for i, axis in enumerate(self.axes) if keep or i not in places)
        steps = self.steps if keep else (*self.steps, tuple(given))
        return (covered, replace(self, axes=axes, steps=steps)) if covered else None

    def before_reshape(
        self, facts: GraphFacts, reduced: frozenset[int], base: ir.Value, source: ir.Value
    ) -> tuple[frozenset[int], Self] | None:
        """Restates the result of `reduce` in the axes of `source`, the tensor that `base` was reshaped from.

        That works only if the reshape changed nothing but the reduced axes, as in x.view(N, C, -1).var(2).
        """
        if self.axes is None or any(isinstance(step, ir.Node) for step in self.steps):
            return None
        mine, theirs = facts.trial_shapes(base), facts.trial_shapes(source)
        start, stop = min(reduced), max(reduced) + 1
        own_stop, ones = stop + theirs.shape[1] - mine.shape[1], self.axes.count(None)
        if len(reduced) != stop - start or own_stop - start < max(ones, 1):
            return None
        if (mine[:, :start] != theirs[:, :start]).any() or (mine[:, stop:] != theirs[:, own_stop:]).any():
            return None
        axes = (*range(start), *[None] * ones, *range(own_stop, theirs.shape[1]))
        dropped = tuple(range(start + ones, own_stop))
        layout = replace(self.of(facts, source), axes=axes, steps=(dropped,) if dropped else ())
        return frozenset(range(start, own_stop)), layout

    def after(self, facts: GraphFacts, node: ir.Node) -> Self:
        """The layout of the output of `node`, which is one of the `AXIS_OPERATORS`."""
        return replace(
            self, axes=self.axes if self.axes is None else self._moved(facts, node), steps=(*self.steps, node)
        )

    def _moved(self, facts: GraphFacts, node: ir.Node) -> Axes | None:
        assert self.axes is not None
        kind, axes = op(node), self.axes
        unknown_rank = len(self.extents) == UNKNOWN_RANK
        if kind in ("Squeeze", "Unsqueeze"):
            given = facts.integers(node, "axes", 1)
            if not given:  # a Squeeze without axes drops every dimension of size 1, which a dynamic one may be
                return () if given == [] and set(axes) == {None} else None
            if kind == "Squeeze":
                return tuple(axis for i, axis in enumerate(axes) if i not in given and i - len(axes) not in given)
            rank, rest = len(axes) + len(given), iter(axes)
            return tuple(None if i in given or i - rank in given else next(rest, None) for i in range(rank))
        if kind == "Expand":
            shape = facts.shape(node.outputs[0])
            return axes if shape is None or unknown_rank else (None,) * (len(shape) - len(axes)) + axes
        if unknown_rank:
            return None
        if kind == "Transpose":
            return tuple(axes[axis] for axis in attribute(node, "perm", range(len(axes))[::-1]))
        if kind == "Tile":
            repeats = facts.from_shapes(operand(node, 1))
            along_rows = repeats is not None and all(a is None or r == 1 for a, r in zip(axes, repeats[0], strict=True))
            return axes if along_rows else None
        return self._reshaped(facts, node)

    def _reshaped(self, facts: GraphFacts, node: ir.Node) -> Axes | None:
        """The axes after a reshape, which can be followed only if it just adds and drops dimensions of size 1."""
        before, after = facts.shape(node.inputs[0]), facts.shape(node.outputs[0])  # type: ignore[arg-type]
        if after is None or not all(isinstance(extent, int) for extent in after):
            after = _target(facts, node, before) or after
        assert self.axes is not None
        kept = [axis for axis in self.axes if axis is not None and self.extents[axis] != 1]
        if after is None or sum(extent != 1 for extent in after) != len(kept):
            return None
        rest = iter(kept)
        axes = tuple(None if extent == 1 else next(rest) for extent in after)
        fixed = ((self.extents[axis], extent) for axis, extent in zip(axes, after, strict=True) if axis is not None)
        return axes if all(old in (None, new) or not isinstance(new, int) for old, new in fixed) else None

    def _significant(self, rank: int) -> Axes | None:
        """The axes as broadcasting to `rank` aligns them, with None for each dimension of size 1."""
        if self.axes is None or len(self.axes) > rank:
            return None
        padded = (None,) * (rank - len(self.axes)) + self.axes
        return tuple(None if axis is None or self.extents[axis] == 1 else axis for axis in padded)

    def broadcasts_to(self, other: "AxisLayout") -> bool:
        """Whether broadcasting would pair each statistic in this layout with its own row of `other`."""
        rank = len(other.axes or ())
        mine, theirs = self._significant(rank), other._significant(rank)
        return (
            mine is not None and theirs is not None and all(a in (None, b) for a, b in zip(mine, theirs, strict=True))
        )

    def same(self, other: "AxisLayout") -> bool:
        return self.broadcasts_to(other) and other.broadcasts_to(self)

    def replay(self, build: NodeBuilder, statistic: Ref) -> Ref:
        """Adds the nodes that bring a statistic into this layout.

        The statistic was reduced from the base with keepdims.
        """
        for step in self.steps:
            if isinstance(step, tuple):
                statistic = build.along("Squeeze", statistic, step)
            else:
                attributes = {name: each.value for name, each in step.attributes.items()}
                statistic = build.node(step.op_type, [statistic, *step.inputs[1:]], attributes)
        return statistic


def _target(facts: GraphFacts, node: ir.Node, before: tuple[int | str, ...] | None) -> tuple[int | str, ...] | None:
    """The shape that a Reshape asks for, if the graph computes it from constants and other shapes."""
    found = facts.from_shapes(operand(node, 1)) if op(node) == "Reshape" else None
    if found is None:
        return None
    fixed = (int(column[0]) if np.ptp(column) == 0 else -1 for column in found.T)
    return tuple(e if e > 0 else before[axis] if e == 0 and before else "open" for axis, e in enumerate(fixed))
