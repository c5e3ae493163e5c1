"""A normalization that was found in a model, in each of the three forms that one can take."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from normserve.models.norms.formula import Formula, Kind
from normserve.models.norms.guard import Found
from normserve.models.norms.layout import Layout
from normserve.models.onnx.graph import operands

if TYPE_CHECKING:
    from normserve.models.norms.operators import NormOperator


@dataclass(eq=False, kw_only=True)
class Norm:
    kind: Kind
    input: ir.Value
    """What is normalized. Where an earlier repair left a guard, this is the guard's input."""
    epsilon: float | None
    """In the units of `input`."""
    nodes: set[ir.Node]
    """With the guard, gamma and beta."""
    anchor: ir.Node
    """The operator, or the node that takes the root."""
    result: ir.Value
    """What it gives. A spelled norm's gamma and beta may follow."""
    formula: Formula | None = None
    """Of the nodes behind the guard, if there is one. None where the statistics are not those of rows."""
    guard: Found | None = None
    name: str = ""

    def needed_nodes(self) -> set[ir.Node]:
        """Those of its nodes that the result depends on."""
        pending, needed = [self.result.producer()], set()
        while pending:
            if (node := pending.pop()) is not None and node in self.nodes and node not in needed:
                needed.add(node)
                pending += [value.producer() for value in operands(node) if value is not self.input]
        return needed


@dataclass(eq=False, kw_only=True)
class OperatorNorm(Norm):
    operator: "NormOperator"


@dataclass(frozen=True)
class Result:
    """A value that equals the formula's output · gain · factors + offsets."""

    value: ir.Value
    gain: float
    layout: Layout
    factors: tuple[tuple[ir.Value, bool], ...] = ()
    """Each with whether it divides."""
    offsets: tuple[tuple[ir.Value, bool], ...] = ()
    """Each with whether it is subtracted."""
    by_channel: bool = False
    """Whether the factors and offsets are vectors along axis 1."""


@dataclass(frozen=True)
class Root:
    """A value that equals gain · (the formula's square root) ^ ±1."""

    value: ir.Value
    gain: float
    inverse: bool
    layout: Layout


@dataclass(eq=False, kw_only=True)
class SpelledNorm(Norm):
    formula: Formula
    results: list[Result]
    """More than one where several nodes apply the same statistics."""
    root: Root | None
    one_pass: bool
    """Whether its variance is mean(x²) − mean(x)², which loses digits on rows that lie far from 0."""


@dataclass(eq=False, kw_only=True)
class SpelledBatchNorm(Norm):
    """(x − mean) / sqrt(var + epsilon) with stored statistics, whose root nobody computed in advance."""

    scale: ir.Value
    """The last constant on the way from the variance to the data."""
