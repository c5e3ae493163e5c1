"""Finds the first node, outside the norms, whose overflow makes the outputs of a strict float16 run wrong."""

import math

import numpy as np
import onnx_ir as ir

from normserve.models.float16.trace import Trace, Weights
from normserve.models.norms.find import Findings
from normserve.models.norms.formula import FLOAT16_MAX, FLOAT16_ROUNDS_TO_MAX, MASK_VALUE
from normserve.models.onnx.comparator import RunInputs
from normserve.models.onnx.graph import op, operands, readers

_SATURATING = frozenset(
    "Clip Equal Erf Exp Gather Greater GreaterOrEqual HardSigmoid IsInf IsNaN Less LessOrEqual Max MaxPool Min "  # noqa: SIM905
    "ReduceMax ReduceMin Relu Sigmoid Sign Slice Softmax Tanh Where".split()
)
"""If one of these turns an infinity into a finite number, that number is right. Masks and GELU rely on this."""
_BOUNDS = ("Clip", "Max", "Min")
"""If one of these turns an infinity into 65,504, its bound was larger than that, and it only hides the overflow."""


def first_overflow(findings: Findings, weights: Weights, inputs: RunInputs) -> str | None:
    """The name of the first node that overflows harmfully, or of an input that is itself too large for float16."""
    facts, graph = findings.facts, findings.facts.editor.model.graph

    def probe(trace: Trace, node: ir.Node) -> None:
        for value in node.outputs:
            if facts.is_float(value) and (value, True) in trace.names and value.name:
                trace.probe(value, "ReduceL1", trace.strict.read(value))
                if op(node) in _BOUNDS:
                    trace.probe(node, "ReduceMax", trace.fp32("Abs", trace.strict.read(value)))

    trace = Trace(findings, weights, strict=True, after_node=probe)
    infinite: set[ir.Value] = set()
    for feed in map(inputs.feed, range(inputs.runs)):
        trace.run(feed)
        for value in graph.inputs:
            if facts.is_float(value) and value.name in feed and _passes_range(feed[value.name], np.inf):
                infinite.add(value)
    readings = trace.readings(inputs.runs)
    for node in graph.all_nodes():
        hides = readings.get(node) == FLOAT16_MAX and not infinite.isdisjoint(operands(node))
        infinite.update(value for value in node.outputs if hides or not math.isfinite(readings.get(value, 0)))

    # Walk backwards, to find the infinities that reach an output or are turned into a wrong finite number.
    harmful: set[ir.Value] = set()
    for value in reversed([*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]):
        if value in infinite and (
            value.is_graph_output() or any(_does_harm(n, infinite, harmful) for n, _ in readers(value))
        ):
            harmful.add(value)
    for value in graph.inputs:
        if value in harmful:
            return value.name
    in_norms = {node for norm in findings.norms for node in norm.nodes}
    for node in graph.all_nodes():
        if node in in_norms or not infinite.isdisjoint(operands(node)):
            continue
        arrays = (facts.small_constant(value) for value in operands(node) if facts.is_float(value))
        clipped = any(array is not None and _passes_range(array, MASK_VALUE) for array in arrays)
        if (clipped and op(node) not in _SATURATING) or not harmful.isdisjoint(node.outputs):
            return facts.editor.labels[node]
    return None


def _passes_range(array: np.ndarray, limit: float) -> bool:
    """Whether some magnitude is too large for float16, but below `limit`."""
    magnitudes = np.abs(array.astype(np.float32))
    return bool(np.any((magnitudes > FLOAT16_ROUNDS_TO_MAX) & (magnitudes < limit)))


def _does_harm(reader: ir.Node, infinite: set[ir.Value], harmful: set[ir.Value]) -> bool:
    """Whether the reader of an infinite value makes a wrong finite number of it, or passes it on to one that does."""
    if infinite.isdisjoint(reader.outputs):
        return op(reader) not in _SATURATING
    return not harmful.isdisjoint(reader.outputs)
