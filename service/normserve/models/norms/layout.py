"""Follows the axes of a tensor through reductions, transposes and reshapes.

A statistic makes a norm only if it meets the rows that it was taken from. On a square matrix, a mean without keepdims
broadcasts along the other axis, and no runtime complains.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from normserve.models.norms.builder import NodeBuilder, Ref
from normserve.models.norms.facts import OPEN_RANK, Facts
from normserve.models.onnx.graph import attribute, op, operand

MOVES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile")

Axes = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    axes: Axes | None
    """The base's axis that each axis runs along, or None where it runs along none. None if they cannot be followed."""
    extents: tuple[int | None, ...]
    """The base's, where they are fixed."""
    steps: tuple[ir.Node | tuple[int, ...], ...] = ()
    """The nodes that led here, and the axes that reductions dropped on the way."""

    @classmethod
    def of(cls, facts: Facts, base: ir.Value) -> Self:
        shape = facts.shape(base)
        extents = (None,) * OPEN_RANK if shape is None else tuple(e if isinstance(e, int) else None for e in shape)
        return cls(tuple(range(len(extents))), extents)

    def public(self, axis: int) -> int:
        """The axis as a node must name it: from the end, if it lies near the end of an unknown rank."""
        return axis - OPEN_RANK if len(self.extents) == OPEN_RANK and axis >= OPEN_RANK // 2 else axis

    def reduce(self, given: list[int], keep: bool) -> tuple[frozenset[int], Self] | None:
        """The base's axes that a reduction over `given` covers, and the layout of its result."""
        if self.axes is None or any(isinstance(step, ir.Node) and op(step) != "Transpose" for step in self.steps):
            return None
        places = sorted({range(len(self.axes))[axis] for axis in given})
        covered = frozenset(axis for place in places if (axis := self.axes[place]) is not None)
        axes = tuple(None if i in places else axis for i, axis in enumerate(self.axes) if keep or i not in places)
        steps = self.steps if keep else (*self.steps, tuple(given))
        return (covered, replace(self, axes=axes, steps=steps)) if covered else None

    def before_reshape(
        self, facts: Facts, reduced: frozenset[int], base: ir.Value, source: ir.Value
    ) -> tuple[frozenset[int], Self] | None:
        """What `reduce` gave for a base, in the axes of the source that the base was reshaped from.

        The reshape must have changed only the reduced axes, as in x.view(N, C, -1).var(2).
        """
        if self.axes is None or any(isinstance(step, ir.Node) for step in self.steps):
            return None
        mine, theirs = facts.trial_extents(base), facts.trial_extents(source)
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

    def after(self, facts: Facts, node: ir.Node) -> Self:
        return replace(
            self, axes=self.axes if self.axes is None else self._moved(facts, node), steps=(*self.steps, node)
        )

    def _moved(self, facts: Facts, node: ir.Node) -> Axes | None:
        assert self.axes is not None
        kind, axes = op(node), self.axes
        open_rank = len(self.extents) == OPEN_RANK
        if kind in ("Squeeze", "Unsqueeze"):
            given = facts.integers(node, "axes", 1)
            if not given:  # it drops every extent of 1, and an open one may be that
                return () if given == [] and set(axes) == {None} else None
            if kind == "Squeeze":
                return tuple(axis for i, axis in enumerate(axes) if i not in given and i - len(axes) not in given)
            rank, rest = len(axes) + len(given), iter(axes)
            return tuple(None if i in given or i - rank in given else next(rest, None) for i in range(rank))
        if kind == "Expand":
            shape = facts.shape(node.outputs[0])
            return axes if shape is None or open_rank else (None,) * (len(shape) - len(axes)) + axes
        if open_rank:
            return None
        if kind == "Transpose":
            return tuple(axes[axis] for axis in attribute(node, "perm", range(len(axes))[::-1]))
        if kind == "Tile":
            repeats = facts.from_extents(operand(node, 1))
            along_rows = repeats is not None and all(a is None or r == 1 for a, r in zip(axes, repeats[0], strict=True))
            return axes if along_rows else None
        return self._reshaped(facts, node)

    def _reshaped(self, facts: Facts, node: ir.Node) -> Axes | None:
        """A reshape can be followed if it only adds and drops extents of 1."""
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
        if self.axes is None or len(self.axes) > rank:
            return None
        padded = (None,) * (rank - len(self.axes)) + self.axes
        return tuple(None if axis is None or self.extents[axis] == 1 else axis for axis in padded)

    def broadcasts_to(self, other: "Layout") -> bool:
        """Whether an elementwise node would bring each of these statistics to its own row of `other`."""
        rank = len(other.axes or ())
        mine, theirs = self._significant(rank), other._significant(rank)
        return (
            mine is not None and theirs is not None and all(a in (None, b) for a, b in zip(mine, theirs, strict=True))
        )

    def same(self, other: "Layout") -> bool:
        return self.broadcasts_to(other) and other.broadcasts_to(self)

    def replay(self, build: NodeBuilder, statistic: Ref) -> Ref:
        """Takes a statistic that was reduced with keepdims from the base itself to this layout."""
        for step in self.steps:
            if isinstance(step, tuple):
                statistic = build.along("Squeeze", statistic, step)
            else:
                attributes = {name: each.value for name, each in step.attributes.items()}
                statistic = build.node(step.op_type, [statistic, *step.inputs[1:]], attributes)
        return statistic


def _target(facts: Facts, node: ir.Node, before: tuple[int | str, ...] | None) -> tuple[int | str, ...] | None:
    """The extents that a Reshape is asked for, where they are made from other extents."""
    found = facts.from_extents(operand(node, 1)) if op(node) == "Reshape" else None
    if found is None:
        return None
    fixed = (int(column[0]) if np.ptp(column) == 0 else -1 for column in found.T)
    return tuple(e if e > 0 else before[axis] if e == 0 and before else "open" for axis, e in enumerate(fixed))
