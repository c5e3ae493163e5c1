"""Finds the batch norms that are spelled out with a stored variance, which is how frozen batch norms are exported."""

import onnx_ir as ir

from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.formula import Kind
from normserve.models.norms.norm import SpelledBatchNorm
from normserve.models.onnx.graph import op, operand, operands

_MAX_STEPS = 8
_RESHAPES = ("Reshape", "Unsqueeze", "Squeeze", "Expand", "Transpose", "Identity", "Cast", "CastLike")


def root_exponent(facts: GraphFacts, node: ir.Node) -> float | None:
    """0.5 for a square root, −0.5 for an inverse one, and None for any other node."""
    exponent = facts.scalar(operand(node, 1)) if op(node) == "Pow" else 0.5 if op(node) == "Sqrt" else None
    return exponent if exponent in (0.5, -0.5) and node.outputs and operand(node, 0) else None


def find_frozen_batch_norm(facts: GraphFacts, root: ir.Node) -> SpelledBatchNorm | None:
    """The batch norm whose square root is the node `root`, if there is one.

    It follows the root through arithmetic on constants, until a node divides the data by it.
    """
    exponent = root_exponent(facts, root)
    if exponent is None or not _is_stored(facts, root.outputs[0], _MAX_STEPS):
        return None
    nodes, epsilon, radicand = {root}, None, operands(root)[0]
    if (total := radicand.producer()) is not None and op(total) == "Add" and len(operands(total)) == 2:
        for var, other in (operands(total), operands(total)[::-1]):
            if facts.scalar(var) is None and (epsilon := facts.scalar(other)) is not None:
                nodes.add(total)
                break
    if facts.scalar(radicand) is not None:  # such as attention's 1 / sqrt(width)
        return None

    # Each path is a constant computed from the root, whether it holds the root's inverse, and the nodes so far.
    paths = [(root.outputs[0], exponent < 0, nodes)]
    for scale, inverse, nodes in paths:
        for reader, index in scale.uses():
            divisor = op(reader) == "Reciprocal" or (op(reader), index) == ("Div", 1)
            passes = op(reader) in ("Mul", "Div", "Reciprocal") or (op(reader) in _RESHAPES and index == 0)
            if not passes or len(nodes) > _MAX_STEPS or len(paths) > _MAX_STEPS**2:
                continue
            if _is_stored(facts, reader.outputs[0], _MAX_STEPS):
                paths.append((reader.outputs[0], inverse != divisor, nodes | {reader}))
                continue
            scales_data = op(reader) in ("Mul", "Div") and inverse != divisor and len(operands(reader)) == 2
            if scales_data and (found := _applied(facts, reader, operands(reader)[1 - index], epsilon)):
                x, applied = found
                return SpelledBatchNorm(
                    kind=Kind.BATCH,
                    input=x,
                    epsilon=epsilon,
                    nodes=nodes | applied,
                    anchor=root,
                    result=reader.outputs[0],
                    scale=scale,
                )
    return None


def _is_stored(facts: GraphFacts, value: ir.Value, depth: int) -> bool:
    """Whether the value is computed from constants and initializers alone, even ones that a caller may override."""
    if value in facts.constants or value.is_initializer():
        return True
    node = value.producer()
    plain = op(node) in (*_RESHAPES, "Add", "Mul", "Div", "Sqrt", "Pow", "Reciprocal")
    return node is not None and depth > 0 and plain and all(_is_stored(facts, v, depth - 1) for v in operands(node))


def _applied(
    facts: GraphFacts, node: ir.Node, data: ir.Value, epsilon: float | None
) -> tuple[ir.Value, set[ir.Node]] | None:
    """The norm's input, and the nodes that work on it up to `node`.

    The result is None if there is neither a mean nor an epsilon, because the nodes are then just a scale.
    """
    nodes, source = {node}, data.producer()
    if source is not None and op(source) == "Mul":  # gamma · (x − mean)
        inner = [each.producer() for each in operands(source) if not _is_stored(facts, each, _MAX_STEPS)]
        if len(inner) == 1 and op(inner[0]) == "Sub":
            nodes, source = {node, source}, inner[0]
    if source is not None and op(source) == "Sub" and _is_stored(facts, operands(source)[-1], _MAX_STEPS):
        return operands(source)[0], nodes | {source}
    return None if epsilon is None else (data, {node})
