"""A fold candidate, and the draft of the graph edits that would fold it.

The rules add edits to the draft while they walk from the candidate to the layers that absorb it. The graph changes only
if every rule succeeds, so a candidate that cannot be folded leaves no trace.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx.affine import MAX_ELEMENTS
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import NORM, attribute, op, operand, operands
from normserve.models.onnx.shape_inference import Extents
from normserve.models.refusals import CannotRewrite
from normserve.models.rounding import check_fits, check_statistics
from normserve.operators.fuse_batch_normalization import fold_statistics
from normserve.pipeline.options import option
from normserve.tensors import DType

MAX_DEPTH = 64
"""The most nodes that a fold may cross. The limit keeps the time of a pass linear in the size of the model."""

DEFAULT_EPSILON = float(np.float32(1e-5))


class InputStatistics(NamedTuple):
    """The mean and standard deviation of a candidate's input. The arrays align with the tensor's first axes."""

    mean: np.ndarray
    deviation: np.ndarray


STANDARD_NORMAL = InputStatistics(np.zeros(()), np.ones(()))


@dataclass(frozen=True, eq=False)
class FoldCandidate:
    """A batch norm, or a chain of Mul, Add, Sub and Div nodes, that a fold tries to remove from the graph."""

    name: str
    nodes: tuple[ir.Node, ...]
    """The nodes in the order in which they run. Each is the only reader of the one before it."""
    data_index: int = 0
    """The position of the data among the inputs of the first node. In a chain, the constant may come first."""
    statistics: InputStatistics | None = None
    """The statistics of the input, if the caller knows them, as it does when it bakes in input normalization."""

    @property
    def is_norm(self) -> bool:
        return op(self.nodes[0]) == NORM

    @property
    def data(self) -> ir.Value:
        value = self.nodes[0].inputs[self.data_index]
        assert value is not None
        return value

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


class FoldDraft:
    """The edits that would fold one candidate, and helpers that read the graph or raise CannotRewrite."""

    def __init__(self, editor: Editor, candidate: FoldCandidate, excluded: set[ir.Node]) -> None:
        self.editor, self.constants = editor, editor.constants
        self.candidate = candidate
        self.nodes: dict[ir.Node, None] = {}
        """The candidate's nodes, then those that the fold crosses or changes. The dict is an ordered set."""
        self.targets: dict[ir.Node, None] = {}
        """The nodes whose constants absorb the scale and shift."""
        self.edits: list[Callable[[], object]] = []
        self.rounded_to: set[DType] = set()
        """The dtypes that the new constants are rounded to."""
        self.cast_to: set[DType] = set()
        """The narrower dtype of each Cast that the fold crosses."""
        self.added_nodes = 0
        """The number of Add nodes that the fold needs in order to give MatMuls a bias."""
        self.smallest_scale = 1.0
        """The smallest |scale| of any channel, apart from those that training has switched off with a tiny gamma."""
        self._excluded = excluded
        for node in candidate.nodes:
            self.visit(node, 0)

    def name(self, node: ir.Node) -> str:
        return self.editor.labels[node]

    def possessive(self, node: ir.Node) -> str:
        """The word that starts a message about a part of `node`: "its" for the candidate, or else "conv1's"."""
        return "its" if node in self.candidate.nodes else f"{self.name(node)}'s"

    def visit(self, node: ir.Node, depth: int) -> None:
        """Records that the fold reaches `node`, which is `depth` nodes from the candidate.

        Raises CannotRewrite if the fold may not cross or change that node.
        """
        name = "it" if not depth else self.name(node)
        if node in self._excluded:
            raise CannotRewrite(f"{name} is excluded")
        if node in self.nodes:
            raise CannotRewrite(f"it reaches {name} by two paths")
        if depth > MAX_DEPTH:
            raise CannotRewrite(f"no layer lies within {MAX_DEPTH} nodes of it")
        if not self.editor.is_valid(node):
            raise CannotRewrite(f"{name} is not a valid {node.op_type} at opset {self.editor.opset}")
        self.nodes[node] = None

    def statistics(self, norm: ir.Node) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns a batch norm's gamma, and the scale and shift that it applies."""
        training = attribute(norm, "training_mode") or (self.editor.opset < 7 and not attribute(norm, "is_test"))
        if training or any(output.name for output in norm.outputs[1:]):
            raise CannotRewrite(f"{self.possessive(norm)} statistics are computed from each batch (training mode)")
        roles = ("gamma", "beta", "mean", "var")
        gamma, beta, mean, var = (self.read_float64(norm, index, role) for index, role in enumerate(roles, 1))
        if not (gamma.shape == beta.shape == mean.shape == var.shape and gamma.ndim and gamma.size):
            raise CannotRewrite(f"{self.possessive(norm)} four parameters are not vectors of one length")
        scale, shift = fold_statistics(mean, var, attribute(norm, "epsilon", DEFAULT_EPSILON), gamma=gamma, beta=beta)
        if norm is self.candidate.nodes[0]:
            check_statistics(scale, shift)
        return gamma, scale, shift

    def check_broadcast(self, node: ir.Node) -> None:
        """Refuses an elementwise node from an opset so old that its broadcasting differs from NumPy's."""
        if self.editor.opset < (8 if op(node) == "Sum" else 7) and (
            attribute(node, "broadcast") or any(value in self.constants for value in node.inputs)
        ):
            raise CannotRewrite(f"{self.name(node)} does not broadcast as NumPy does at opset {self.editor.opset}")

    def constant(self, node: ir.Node, index: int, role: str) -> ir.Value:
        """The node's input at `index`, which must be a constant. `role` names it in the message if it is not."""
        value = operand(node, index)
        if value is None or value not in self.constants:
            default = value is not None and value.is_initializer()
            changeable = f"is also a model input, which a caller may change (see {option('freeze_initializers')})"
            why = changeable if default else "is not known until run time"
            raise CannotRewrite(f"{self.possessive(node)} {role} {why}")
        return value

    def read_float64(self, node: ir.Node, index: int, role: str) -> np.ndarray:
        """The values of a constant input in float64. If an earlier fold made them, they are not yet rounded."""
        return self.constants.exact(self.constant(node, index, role))

    def dtype(self, node: ir.Node, index: int) -> DType:
        """The dtype of the node's constant input at `index`, which must be a float type."""
        value = node.inputs[index]
        assert value is not None
        stored = self.constants.stored(value)
        kind = stored.dtype if stored else ir.DataType.from_numpy(self.constants.read(value).dtype)
        if kind not in FLOATS:
            raise CannotRewrite(f"{self.name(node)} works on {kind.name.lower()}, which is not a float type")
        return FLOATS[kind]

    def shape(self, value: ir.Value, node: ir.Node) -> Extents:
        if stored := self.constants.stored(value):
            return tuple(stored.shape.numpy())
        if value not in self.editor.shapes:
            raise CannotRewrite(f"the shapes at {self.name(node)} are not known")
        return self.editor.shapes[value]

    def new_constant(self, node: ir.Node, role: str, exact: np.ndarray, dtype: DType) -> ir.Value:
        """Makes a constant of `dtype` from float64 values, provided that they do not overflow it."""
        check_fits(exact, dtype, f"{self.name(node)}'s folded {role}")
        self.rounded_to.add(dtype)
        return self.constants.of_floats(exact, dtype)

    def set_constant(self, node: ir.Node, index: int, value: ir.Value) -> None:
        """Adds an edit that replaces the node's input at `index` with a new constant."""
        self.targets[node] = None
        self.edits.append(partial(self.editor.set_constant, node, index, value))

    def update_constant(self, node: ir.Node, index: int, scale: np.ndarray | float, shift: np.ndarray | float) -> None:
        """Adds an edit that replaces the node's constant input c with c · scale + shift, with broadcasting."""
        old = self.read_float64(node, index, "operand")
        if self.constants.is_quantized(operands(node)[index]) and old.size > max(old.shape, default=1):
            raise CannotRewrite(f"{self.name(node)}'s quantized operand would become float")
        if math.prod(np.broadcast_shapes(old.shape, np.shape(scale), np.shape(shift))) > max(old.size, MAX_ELEMENTS):
            raise CannotRewrite(f"{self.name(node)}'s constant would grow past {MAX_ELEMENTS:,} elements")
        new = np.asarray(old * scale + shift)
        while new.ndim > old.ndim and new.shape[0] == 1:
            new = new[0, ...]
        self.set_constant(node, index, self.new_constant(node, "constant", new, self.dtype(node, index)))
