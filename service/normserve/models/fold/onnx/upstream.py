"""Folds a candidate into the nodes that produce its input, so that they produce s x + t in place of x.

That changes every tensor on the way, so no other node may read one of them. A layer absorbs the map (layers.py), and a
node without weights passes it on (pass_through.py). For a constant c:

  s · (x ± y) + t  =  (s x + t) ± (s y)         the shift goes to a constant operand if there is one
  s · (x · c)      =  x · (s c)                 c absorbs the scale, provided that no shift is left
  s · (x · c) + t  =  (s x + t / c) · c         the map is carried further, and likewise for x / c
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx import layers
from normserve.models.fold.onnx.affine import MAX_ELEMENTS, AffineMap
from normserve.models.fold.onnx.chains import GELU, fused_pattern
from normserve.models.fold.onnx.draft import FoldDraft
from normserve.models.fold.onnx.pass_through import PASS_THROUGH, map_of_operand, map_of_whole, maps_of_parts
from normserve.models.onnx.graph import NORM, op, operands, readers
from normserve.models.refusals import CannotRewrite

PendingInputs = Iterator[tuple[ir.Value, AffineMap]]
"""The inputs of a node whose producers must still apply a map, each with that map."""

_LAYERS: dict[str, Callable[[FoldDraft, ir.Node, AffineMap], None]] = {
    "Conv": layers.after_convolution,
    "ConvTranspose": layers.after_convolution,
    "Gemm": layers.after_product,
    "MatMul": layers.after_product,
    NORM: layers.after_norm,
}


def fold(draft: FoldDraft, affine: AffineMap) -> None:
    pending = [(draft.candidate.data, affine, draft.candidate.nodes[0], 1)]
    while pending:
        value, affine, reader, depth = pending.pop()
        node = _changeable_producer(draft, value, reader)
        draft.visit(node, depth)
        pending += [(source, carried, node, depth + 1) for source, carried in _step(draft, node, value, affine)][::-1]


def _changeable_producer(draft: FoldDraft, value: ir.Value, reader: ir.Node) -> ir.Node:
    """The node that produces `value`, provided that a rule covers it and that only `reader` uses the value."""
    node = value.producer()
    if node is None or value in draft.constants:
        origin = "a constant" if value in draft.constants else "an input of the graph"
        raise CannotRewrite(f"{draft.possessive(reader)} input is {origin}")
    name = draft.name(node)
    if op(node) not in (*_LAYERS, *PASS_THROUGH, *_ELEMENTWISE, "Concat", "Split") or (
        value.index() and op(node) != "Split"
    ):
        raise CannotRewrite(f"it comes after {name} ({node.op_type}), which it cannot cross")
    if value.is_graph_output():
        raise CannotRewrite(f"{name}'s output is also an output of the graph")
    if len(uses := list(islice(readers(value), 2))) > 1:
        other = next((user for user, _ in uses if user is not reader), None)
        raise CannotRewrite(f"{name}'s output is " + (f"also read by {draft.name(other)}" if other else "read twice"))
    return node


def _step(draft: FoldDraft, node: ir.Node, value: ir.Value, affine: AffineMap) -> PendingInputs:
    """Lets the producer of `value` absorb the map or pass it on."""
    if op(node) in _LAYERS:
        _LAYERS[op(node)](draft, node, affine)
    elif op(node) in PASS_THROUGH:
        yield operands(node)[0], PASS_THROUGH[op(node)](draft, node, affine, False)
    elif op(node) == "Split":
        yield operands(node)[0], map_of_whole(draft, node, affine, value.index() or 0)
    elif op(node) == "Concat":
        for index, (part, carried) in enumerate(zip(operands(node), maps_of_parts(draft, node, affine), strict=True)):
            if part in draft.constants:
                draft.update_constant(node, index, *carried.at_rank(len(draft.shape(part, node))))
            else:
                yield part, carried
    else:
        draft.check_broadcast(node)
        yield from _ELEMENTWISE[op(node)](draft, node, *affine.at_rank(len(draft.shape(value, node))))


def _sum(draft: FoldDraft, node: ir.Node, scale: np.ndarray, shift: np.ndarray) -> PendingInputs:
    terms = operands(node)
    shifted_term = next((index for index, term in enumerate(terms) if term in draft.constants), 0)
    for index, term in enumerate(terms):
        share = shift * (index == shifted_term) * (-1 if (op(node), index) == ("Sub", 1) else 1)
        if term in draft.constants:
            draft.update_constant(node, index, scale, share)
        else:
            yield term, map_of_operand(draft, node, term, AffineMap(scale, share))


def _product(draft: FoldDraft, node: ir.Node, scale: np.ndarray, shift: np.ndarray) -> PendingInputs:
    if not any(value in draft.constants for value in node.inputs):
        raise CannotRewrite(f"it comes after {draft.name(node)} ({node.op_type}), which has no constant to absorb it")
    if not draft.candidate.is_norm and fused_pattern(draft.editor, node) == GELU:
        raise CannotRewrite(f"it comes after {draft.name(node)}, which ends a GELU")
    index = int(op(node) == "Div" or node.inputs[1] in draft.constants)
    factor = draft.read_float64(node, index, "other operand")
    if op(node) == "Mul" and not shift.any():
        draft.update_constant(node, index, scale, 0)
        return
    if not (factor.all() and np.isfinite(factor).all()) or np.broadcast(factor, shift).size > MAX_ELEMENTS:
        raise CannotRewrite(f"the shift cannot be carried across {draft.name(node)}'s constant")
    data = operands(node)[1 - index]
    yield (
        data,
        map_of_operand(draft, node, data, AffineMap(scale, shift / factor if op(node) == "Mul" else shift * factor)),
    )


_ELEMENTWISE = {"Add": _sum, "Sub": _sum, "Sum": _sum, "Mul": _product, "Div": _product}
