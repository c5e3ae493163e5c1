"""The edits that would fold one batch norm or chain, gathered while the rules walk away from it."""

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
from normserve.models.option_names import option
from normserve.models.refusals import CannotRewrite
from normserve.models.rounding import check_fits, check_statistics
from normserve.operators.fuse_batch_normalization import fold_statistics
from normserve.tensors import DType

MAX_DEPTH = 64
"""How far a batch norm is carried. It keeps a pass linear in the size of the model."""

DEFAULT_EPSILON = float(np.float32(1e-5))


class InputStatistics(NamedTuple):
    """Of the values that a candidate reads. Like an AffineMap's, the arrays line up with the tensor's first axes."""

    mean: np.ndarray
    deviation: np.ndarray


STANDARD_NORMAL = InputStatistics(np.zeros(()), np.ones(()))


@dataclass(frozen=True, eq=False)
class FoldCandidate:
    name: str
    nodes: tuple[ir.Node, ...]
    """Each is the only reader of the one before it."""
    data_index: int = 0
    """Which input of the first node is the data."""
    statistics: InputStatistics | None = None
    """For a chain whose input is known from elsewhere."""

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
    def __init__(self, editor: Editor, candidate: FoldCandidate, excluded: set[ir.Node]) -> None:
        self.editor, self.constants = editor, editor.constants
        self.candidate = candidate
        self.nodes: dict[ir.Node, None] = {}
        """The candidate's own, and those that it passes or ends in."""
        self.targets: dict[ir.Node, None] = {}
        self.edits: list[Callable[[], object]] = []
        self.rounded_to: set[DType] = set()
        """The types of the constants that it writes."""
        self.cast_to: set[DType] = set()
        """The narrower type of each Cast that it crosses."""
        self.added_nodes = 0
        self.smallest_scale = 1.0
        """Among the channels that training has not switched off."""
        self._excluded = excluded
        for node in candidate.nodes:
            self.visit(node, 0)

    def name(self, node: ir.Node) -> str:
        return self.editor.labels[node]

    def possessive(self, node: ir.Node) -> str:
        return "its" if node in self.candidate.nodes else f"{self.name(node)}'s"

    def visit(self, node: ir.Node, depth: int) -> None:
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
        """A batch norm's gamma, and the scale and shift that it amounts to."""
        training = attribute(norm, "training_mode") or (self.editor.opset < 7 and not attribute(norm, "is_test"))
        if training or any(output.name for output in norm.outputs[1:]):
            raise CannotRewrite(f"{self.possessive(norm)} statistics are those of each batch (training mode)")
        roles = ("gamma", "beta", "mean", "var")
        gamma, beta, mean, var = (self.read_float64(norm, index, role) for index, role in enumerate(roles, 1))
        if not (gamma.shape == beta.shape == mean.shape == var.shape and gamma.ndim and gamma.size):
            raise CannotRewrite(f"{self.possessive(norm)} four parameters are not vectors of one length")
        scale, shift = fold_statistics(mean, var, attribute(norm, "epsilon", DEFAULT_EPSILON), gamma=gamma, beta=beta)
        if norm is self.candidate.nodes[0]:
            check_statistics(scale, shift)
        return gamma, scale, shift

    def check_broadcast(self, node: ir.Node) -> None:
        if self.editor.opset < (8 if op(node) == "Sum" else 7) and (
            attribute(node, "broadcast") or any(value in self.constants for value in node.inputs)
        ):
            raise CannotRewrite(f"{self.name(node)} does not broadcast as NumPy does at opset {self.editor.opset}")

    def constant(self, node: ir.Node, index: int, role: str) -> ir.Value:
        value = operand(node, index)
        if value is None or value not in self.constants:
            default = value is not None and value.is_initializer()
            changeable = f"is also a model input, which a caller may change (see {option('freeze_initializers')})"
            why = changeable if default else "is not known until run time"
            raise CannotRewrite(f"{self.possessive(node)} {role} {why}")
        return value

    def read_float64(self, node: ir.Node, index: int, role: str) -> np.ndarray:
        return self.constants.exact(self.constant(node, index, role))

    def dtype(self, node: ir.Node, index: int) -> DType:
        """Of a constant input."""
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
        check_fits(exact, dtype, f"{self.name(node)}'s folded {role}")
        self.rounded_to.add(dtype)
        return self.constants.of_floats(exact, dtype)

    def set_constant(self, node: ir.Node, index: int, value: ir.Value) -> None:
        self.targets[node] = None
        self.edits.append(partial(self.editor.set_constant, node, index, value))

    def update_constant(self, node: ir.Node, index: int, scale: np.ndarray | float, shift: np.ndarray | float) -> None:
        """Plans `constant · scale + shift`, broadcast, for one of a node's inputs."""
        old = self.read_float64(node, index, "operand")
        if self.constants.is_quantized(operands(node)[index]) and old.size > max(old.shape, default=1):
            raise CannotRewrite(f"{self.name(node)}'s quantized operand would become float")
        if math.prod(np.broadcast_shapes(old.shape, np.shape(scale), np.shape(shift))) > max(old.size, MAX_ELEMENTS):
            raise CannotRewrite(f"{self.name(node)}'s constant would grow past {MAX_ELEMENTS:,} elements")
        new = np.asarray(old * scale + shift)
        while new.ndim > old.ndim and new.shape[0] == 1:
            new = new[0, ...]
        self.set_constant(node, index, self.new_constant(node, "constant", new, self.dtype(node, index)))
