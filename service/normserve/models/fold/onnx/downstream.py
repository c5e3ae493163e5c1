"""Folds a batch norm into what reads its output, by handing each reader the value unmapped.

Every reader must make up for that. Besides the layers and the pass-through operators, with c a constant:

(s x + t) · c  =  x · (s c) + t c         the shift goes on alone
(x + t) + c    =  x + (t + c)             once no scale is left
"""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx import layers
from normserve.models.fold.onnx.affine import Affine
from normserve.models.fold.onnx.move import Move
from normserve.models.fold.onnx.pass_through import PASS_THROUGH, to_parts, to_whole
from normserve.models.onnx.graph import NORM, op, operands, readers
from normserve.models.refusals import CannotRewrite

Pending = Iterator[tuple[ir.Value, Affine]]
"""The outputs that are still to be mapped."""

_DATA_INPUTS = {
    **dict.fromkeys(["Conv", NORM, "Split", *PASS_THROUGH], 1),
    **dict.fromkeys(["Gemm", "MatMul", "Mul", "Add"], 2),
}
"""On how many of its first inputs a node can take the map."""


def fold(move: Move, affine: Affine) -> None:
    walk(move, affine, step)


def walk(move: Move, affine: Affine, visit: Callable[[Move, ir.Node, int, Affine], Pending]) -> None:
    """Visits each reader on the way. A Concat waits, since the map may reach it on several of its inputs."""
    pending = [(move.subject.output, affine, move.subject.nodes[-1], 1)]
    joins: dict[ir.Node, tuple[Affine, int]] = {}
    while pending or joins:
        if not pending:
            join = next(iter(joins))
            affine, depth = joins.pop(join)
            move.enter(join, depth)
            pending.append((join.outputs[0], affine, join, depth + 1))
        value, affine, producer, depth = pending.pop()
        if value.is_graph_output():
            raise CannotRewrite(f"{move.whose(producer)} output is an output of the graph")
        for node, index in readers(value):
            if op(node) == "Concat":
                whole = to_whole(move, node, affine, index)
                joins[node] = (whole.then(joins[node][0]) if node in joins else whole), depth
                continue
            if index >= _DATA_INPUTS.get(op(node), 0):
                raise blocked(move, node)
            move.enter(node, depth)
            pending += [(output, carried, node, depth + 1) for output, carried in visit(move, node, index, affine)]
    if not move.into:
        raise CannotRewrite("nothing reads its output")


def blocked(move: Move, node: ir.Node) -> CannotRewrite:
    return CannotRewrite(f"it comes before {move.name(node)} ({node.op_type}), which it cannot cross")


def step(move: Move, node: ir.Node, index: int, affine: Affine) -> Pending:
    if op(node) == "Conv":
        layers.before_convolution(move, node, affine)
    elif op(node) == NORM:
        layers.before_norm(move, node, affine)
    elif op(node) in ("Gemm", "MatMul"):
        yield from _matrix_product(move, node, index, affine)
    elif op(node) in PASS_THROUGH:
        yield node.outputs[0], PASS_THROUGH[op(node)](move, node, affine, True)
    elif op(node) == "Split":
        yield from zip(node.outputs, to_parts(move, node, affine), strict=True)
    else:
        yield from _elementwise(move, node, index, affine)


def _matrix_product(move: Move, node: ir.Node, index: int, affine: Affine) -> Pending:
    shift, output = layers.before_product(move, node, index, affine), node.outputs[0]
    users = [] if op(node) == "Gemm" or output.is_graph_output() else [user for user, _ in readers(output)]
    if len(users) == 1 and op(users[0]) == "Add" and any(value in move.constants for value in users[0].inputs):
        yield output, Affine(np.ones(()), np.array(shift, ndmin=len(move.shape(output, node))))
    else:
        layers.add_to_bias(move, node, shift, 1 - index)


def _elementwise(move: Move, node: ir.Node, index: int, affine: Affine) -> Pending:
    other = 1 - index
    if node.inputs[other] not in move.constants or (op(node) == "Add" and (affine.scale != 1).any()):
        raise blocked(move, node)
    move.check_broadcast(node)
    scale, shift = affine.at_rank(len(move.shape(operands(node)[index], node)))
    if op(node) == "Add":
        move.update(node, other, 1, shift)
        return
    move.update(node, other, scale, 0)
    if affine.shifts:
        yield node.outputs[0], Affine(np.ones(()), shift * move.exact(node, other, "operand"))
