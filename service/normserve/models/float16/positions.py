"""Finds the float arithmetic on token positions and tensor sizes, which a conversion to float16 must leave alone.

Float16 holds whole numbers exactly only up to 2,048, and it holds a rotary angle of 1,000 radians to within 0.25.
No short sample shows that, so these nodes are found from the graph. They start where an integer is cast to a float,
and they end at a sine or a cosine, or where the result meets an activation.
"""

import numpy as np
import onnx_ir as ir

from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.formula import MASK_VALUE
from normserve.models.onnx.graph import REARRANGING, op, operands, readers

_MOVING = frozenset({*REARRANGING, "Concat", "Expand", "Split", "Tile"}) - {"Resize"}
_ARITHMETIC = _MOVING | frozenset(
    "Abs Add Ceil Clip ConstantOfShape Cos CumSum Div Einsum Equal Exp Floor Greater GreaterOrEqual Less LessOrEqual "  # noqa: SIM905
    "Log MatMul Max Min Mod Mul Neg Pow Range Reciprocal ReduceMax ReduceMin ReduceProd Round ScatterND Sin Sqrt Sub "
    "Where".split()
)
_LARGE_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT32, ir.DataType.UINT64)


def position_arithmetic(facts: GraphFacts) -> tuple[set[ir.Node], set[ir.Value]]:
    """The nodes that compute with positions or sizes, and the values that no activation has a part in.

    Those values are computed from constants, integers and positions alone.
    """
    graph = facts.editor.model.graph
    masks = {value for value in graph.inputs if "mask" in (value.name or "").lower()}
    positions = {value for value in graph.inputs if "position_id" in (value.name or "") and facts.is_float(value)}
    fixed = {value for each in facts.editor.model.graphs() for value in each.initializers.values()}
    nodes: list[ir.Node] = []
    for node in graph.all_nodes():
        inputs = operands(node)
        floats = [value for value in inputs if facts.is_float(value)]
        if op(node) in _MOVING and inputs and (inputs[0] in masks or facts.dtypes.get(inputs[0]) is ir.DataType.BOOL):
            masks.update(node.outputs)
        if op(node) == "Constant":
            fixed.update(node.outputs)
        if op(node) not in _ARITHMETIC or not all(each in positions or each in fixed for each in floats):
            continue
        if _reads_weights_or_mask_value(facts, node):
            continue
        from_integer = op(node) == "Cast" and facts.dtypes.get(inputs[0]) in _LARGE_INTEGERS and inputs[0] not in masks
        if op(node) in ("Sin", "Cos"):
            nodes.append(node)
        elif from_integer or op(node) == "Range" or not positions.isdisjoint(floats):
            nodes.append(node)
            positions.update(filter(facts.is_float, node.outputs))
        else:
            fixed.update(node.outputs)

    # A node that only moves numbers loses nothing in float16, unless a later node computes with them.
    kept = set(nodes)
    for node in reversed(nodes):
        needed = any(reader in kept or op(reader) == "Resize" for each in node.outputs for reader, _ in readers(each))
        if op(node) in _MOVING and facts.is_float(node.outputs[0]) and not needed:
            kept.remove(node)
    return kept, fixed | positions


def _reads_weights_or_mask_value(facts: GraphFacts, node: ir.Node) -> bool:
    """Such a node must be converted. If a mask's constant stayed float32, a later Cast would make it infinite."""
    for value in filter(facts.is_float, operands(node)):
        tensor, small = facts.constants.stored(value), facts.small_constant(value)
        is_matrix = tensor is not None and sum(extent > 1 for extent in tensor.shape.numpy()) > 1
        if is_matrix and op(node) in ("MatMul", "Einsum", "Gather"):
            return True
        if small is not None and op(node) in ("Mul", "Where") and np.any(np.abs(np.float64(small)) >= MASK_VALUE):
            return True
    return False
