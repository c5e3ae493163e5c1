"""The records that describe a norm found in a model: one operator, a spelled-out norm, or a spelled-out batch norm."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from normserve.models.norms.existing_guard import ExistingGuard
from normserve.models.norms.formula import Formula, Kind
from normserve.models.norms.layout import AxisLayout
from normserve.models.onnx.graph import operands

if TYPE_CHECKING:
    from normserve.models.norms.operators import NormOperator


@dataclass(eq=False, kw_only=True)
class Norm:
    """What all three forms of a norm have in common."""

    kind: Kind
    input: ir.Value
    """The tensor that is normalized. If an earlier repair put a guard before the norm, this is the guard's input."""
    epsilon: float | None
    """The epsilon as it applies to `input`, that is, without the scaling of any guard."""
    nodes: set[ir.Node]
    """All of the norm's nodes, including a guard and the nodes that apply gamma and beta."""
    anchor: ir.Node
    """The node that identifies the norm: the operator, or the node that takes the square root."""
    result: ir.Value
    """The normalized tensor. In a spelled-out norm, gamma and beta may be applied after it."""
    formula: Formula | None = None
    """What the norm computes, after any guard. None for a batch norm or LRN, which take no statistics of rows."""
    guard: ExistingGuard | None = None
    name: str = ""

    def needed_nodes(self) -> set[ir.Node]:
        """The norm's nodes that `result` depends on."""
        pending, needed = [self.result.producer()], set()
        while pending:
            if (node := pending.pop()) is not None and node in self.nodes and node not in needed:
                needed.add(node)
                pending += [value.producer() for value in operands(node) if value is not self.input]
        return needed


@dataclass(eq=False, kw_only=True)
class OperatorNorm(Norm):
    """A norm that is one node, such as LayerNormalization."""

    operator: "NormOperator"


@dataclass(frozen=True)
class NormResult:
    """An output of a spelled-out norm. It equals the formula's output · gain · factors + offsets."""

    value: ir.Value
    gain: float
    layout: AxisLayout
    factors: tuple[tuple[ir.Value, bool], ...] = ()
    """Tensors such as gamma, each with True if it divides instead of multiplying."""
    offsets: tuple[tuple[ir.Value, bool], ...] = ()
    """Tensors such as beta, each with True if it is subtracted instead of added."""
    by_channel: bool = False
    """Whether the factors and offsets are vectors along axis 1."""


@dataclass(frozen=True)
class NormRoot:
    """The value in a spelled-out norm that holds the root: gain · root, or gain / root if `inverse`."""

    value: ir.Value
    gain: float
    inverse: bool
    layout: AxisLayout


@dataclass(eq=False, kw_only=True)
class SpelledNorm(Norm):
    """A norm that is written as arithmetic nodes, and takes its statistics from its input."""

    formula: Formula
    results: list[NormResult]
    """There is more than one if several nodes normalize with the same statistics."""
    root: NormRoot | None
    one_pass: bool
    """Whether the variance is mean(x²) − mean(x)², which loses precision on rows with a large mean."""


@dataclass(eq=False, kw_only=True)
class SpelledBatchNorm(Norm):
    """(x − mean) / sqrt(var + epsilon) with stored statistics, where the graph still computes the root."""

    scale: ir.Value
    """The constant that is computed from the variance, and that the data is multiplied or divided by."""
