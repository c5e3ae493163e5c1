"""Folds a candidate into the nodes that read its output.

Once the candidate is gone, its readers get x where they got s x + t, so each of them must apply the map itself. A layer
absorbs the map (layers.py), and a node without weights passes it on (pass_through.py). For a constant c:

  (s x + t) · c  =  x · (s c) + t c         c absorbs the scale, and the shift t c is carried further
  (x + t) + c    =  x + (t + c)             c absorbs the shift, provided that no scale is left
"""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx import layers
from normserve.models.fold.onnx.affine import AffineMap
from normserve.models.fold.onnx.draft import FoldDraft
from normserve.models.fold.onnx.pass_through import PASS_THROUGH, map_of_whole, maps_of_parts
from normserve.models.onnx.graph import NORM, op, operands, readers
from normserve.models.refusals import CannotRewrite

PendingOutputs = Iterator[tuple[ir.Value, AffineMap]]
"""The outputs of a node whose readers must still apply a map, each with that map."""

_DATA_INPUTS = {
    **dict.fromkeys(["Conv", NORM, "Split", *PASS_THROUGH], 1),
    **dict.fromkeys(["Gemm", "MatMul", "Mul", "Add"], 2),
}
"""For each operator, how many of its leading inputs can receive the map. The other inputs are parameters."""


def fold(draft: FoldDraft, affine: AffineMap) -> None:
    walk(draft, affine, step)


def walk(
    draft: FoldDraft, affine: AffineMap, visit: Callable[[FoldDraft, ir.Node, int, AffineMap], PendingOutputs]
) -> None:
    """Carries the map downstream from the candidate, and calls `visit` for each reader on the way.

    A Concat is crossed only when nothing else is pending, because the map may arrive on several of its inputs.
    """
    pending = [(draft.candidate.output, affine, draft.candidate.nodes[-1], 1)]
    concats: dict[ir.Node, tuple[AffineMap, int]] = {}
    while pending or concats:
        if not pending:
            concat = next(iter(concats))
            affine, depth = concats.pop(concat)
            draft.visit(concat, depth)
            pending.append((concat.outputs[0], affine, concat, depth + 1))
        value, affine, producer, depth = pending.pop()
        if value.is_graph_output():
            raise CannotRewrite(f"{draft.possessive(producer)} output is an output of the graph")
        for node, index in readers(value):
            if op(node) == "Concat":
                whole = map_of_whole(draft, node, affine, index)
                concats[node] = (whole.then(concats[node][0]) if node in concats else whole), depth
                continue
            if index >= _DATA_INPUTS.get(op(node), 0):
                raise blocked(draft, node)
            draft.visit(node, depth)
            pending += [(output, carried, node, depth + 1) for output, carried in visit(draft, node, index, affine)]
    if not draft.targets:
        raise CannotRewrite("nothing reads its output")


def blocked(draft: FoldDraft, node: ir.Node) -> CannotRewrite:
    return CannotRewrite(f"it comes before {draft.name(node)} ({node.op_type}), which it cannot cross")


def step(draft: FoldDraft, node: ir.Node, index: int, affine: AffineMap) -> PendingOutputs:
    """Lets one reader absorb the map or pass it on. `index` is the input on which the map arrives."""
    if op(node) == "Conv":
        layers.before_convolution(draft, node, affine)
    elif op(node) == NORM:
        layers.before_norm(draft, node, affine)
    elif op(node) in ("Gemm", "MatMul"):
        yield from _matrix_product(draft, node, index, affine)
    elif op(node) in PASS_THROUGH:
        yield node.outputs[0], PASS_THROUGH[op(node)](draft, node, affine, True)
    elif op(node) == "Split":
        yield from zip(node.outputs, maps_of_parts(draft, node, affine), strict=True)
    else:
        yield from _elementwise(draft, node, index, affine)


def _matrix_product(draft: FoldDraft, node: ir.Node, index: int, affine: AffineMap) -> PendingOutputs:
    """If a MatMul is followed only by the Add of its bias, that Add takes the shift, and no second bias is needed."""
    shift, output = layers.before_product(draft, node, index, affine), node.outputs[0]
    users = [] if op(node) == "Gemm" or output.is_graph_output() else [user for user, _ in readers(output)]
    if len(users) == 1 and op(users[0]) == "Add" and any(value in draft.constants for value in users[0].inputs):
        yield output, AffineMap(np.ones(()), np.array(shift, ndmin=len(draft.shape(output, node))))
    else:
        layers.add_to_bias(draft, node, shift, 1 - index)


def _elementwise(draft: FoldDraft, node: ir.Node, index: int, affine: AffineMap) -> PendingOutputs:
    other = 1 - index
    if node.inputs[other] not in draft.constants or (op(node) == "Add" and (affine.scale != 1).any()):
        raise blocked(draft, node)
    draft.check_broadcast(node)
    scale, shift = affine.at_rank(len(draft.shape(operands(node)[index], node)))
    if op(node) == "Add":
        draft.update_constant(node, other, 1, shift)
        return
    draft.update_constant(node, other, scale, 0)
    if affine.shifts:
        yield node.outputs[0], AffineMap(np.ones(()), shift * draft.read_float64(node, other, "operand"))
