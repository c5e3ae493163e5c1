"""Folds a batch norm into what reads its output, by handing each reader the value unmapped.

Every reader must make up for that. Besides the layers and the pass-through operators, with c a constant:

(s x + t) · c  =  x · (s c) + t c         the shift goes on alone
(x + t) + c    =  x + (t + c)             once no scale is left
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx import layers
from normserve.models.fold.onnx.affine import Affine
from normserve.models.fold.onnx.move import Move
from normserve.models.fold.onnx.pass_through import PASS_THROUGH, to_parts, to_whole
from normserve.models.fold.onnx.upstream import check_broadcast
from normserve.models.onnx.graph import NORM, op, operands, readers
from normserve.models.refusals import CannotRewrite

Pending = Iterator[tuple[ir.Value, Affine]]
"""The outputs that are still to be mapped."""

_DATA_INPUTS = {
    **dict.fromkeys(["Conv", NORM, "Split", *PASS_THROUGH], 1),
    **dict.fromkeys(["Gemm", "MatMul", "Mul", "Add"], 2),
    "Concat": math.inf,
}
"""On how many of its first inputs a node can take the map."""


def fold(move: Move) -> None:
    pending = [(move.norm.outputs[0], move.affine, move.norm, 1)]
    while pending:
        value, affine, producer, depth = pending.pop()
        if value.is_graph_output():
            raise CannotRewrite(f"{move.whose(producer)} output is an output of the graph")
        for node, index in readers(value):
            if index >= _DATA_INPUTS.get(op(node), 0):
                raise _blocked(move, node)
            move.enter(node, depth)
            pending += [(output, carried, node, depth + 1) for output, carried in _step(move, node, index, affine)]
    if not move.into:
        raise CannotRewrite("nothing reads its output")


def _blocked(move: Move, node: ir.Node) -> CannotRewrite:
    return CannotRewrite(f"it comes before {move.name(node)} ({node.op_type}), which it cannot cross")


def _step(move: Move, node: ir.Node, index: int, affine: Affine) -> Pending:
    if op(node) == "Conv":
        layers.before_convolution(move, node, affine)
    elif op(node) == NORM:
        layers.before_norm(move, node, affine)
    elif op(node) in ("Gemm", "MatMul"):
        yield from _matrix_product(move, node, index, affine)
    elif op(node) in PASS_THROUGH:
        yield node.outputs[0], PASS_THROUGH[op(node)](move, node, affine, True)
    elif op(node) == "Concat":
        yield node.outputs[0], to_whole(move, node, affine, index)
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
        raise _blocked(move, node)
    check_broadcast(move, node)
    scale, shift = affine.at_rank(len(move.shape(operands(node)[index], node)))
    if op(node) == "Add":
        move.update(node, other, 1, shift)
        return
    move.update(node, other, scale, 0)
    if affine.shifts:
        yield node.outputs[0], Affine(np.ones(()), shift * move.exact(node, other, "operand"))
