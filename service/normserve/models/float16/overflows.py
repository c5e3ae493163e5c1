"""Finds the first node outside the norms that spoils a strict float16 run by overflowing."""

import math

import numpy as np
import onnx_ir as ir

from normserve.models.float16.trace import Trace, Weights
from normserve.models.norms.find import Findings
from normserve.models.norms.formula import FLOAT16_ROUNDS_TO_MAX
from normserve.models.onnx.comparator import RunInputs
from normserve.models.onnx.graph import op, operands, readers

_SATURATING = frozenset(
    "Clip Equal Erf Exp Gather Greater GreaterOrEqual HardSigmoid IsInf IsNaN Less LessOrEqual Max MaxPool Min "  # noqa: SIM905
    "ReduceMax ReduceMin Relu Sigmoid Sign Slice Softmax Tanh Where".split()
)
"""Where these turn an infinity into a finite number, it is the right one. Attention masks and GELU count on that."""
_MASK = 1e9
"""A constant from here on stands for infinity."""


def first_overflow(findings: Findings, weights: Weights, inputs: RunInputs) -> str | None:
    """The name of that node, or of an input that is itself too large."""
    facts, graph = findings.facts, findings.facts.editor.model.graph

    def probe(trace: Trace, node: ir.Node) -> None:
        for value in node.outputs:
            if facts.is_float(value) and (value, True) in trace.names and value.name:
                trace.probe(value, "ReduceL1", trace.strict.read(value))

    trace = Trace(findings, weights, strict=True, after_node=probe)
    infinite: set[ir.Value] = set()
    for feed in map(inputs.feed, range(inputs.runs)):
        trace.run(feed)
        for value in graph.inputs:
            if facts.is_float(value) and value.name in feed and _passes_range(feed[value.name], np.inf):
                infinite.add(value)
    infinite.update(value for value, total in trace.readings(inputs.runs).items() if not math.isfinite(total))

    harmful: set[ir.Value] = set()
    for value in reversed([*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]):
        if value in infinite and (
            value.is_graph_output() or any(_spoils(n, infinite, harmful) for n, _ in readers(value))
        ):
            harmful.add(value)
    for value in graph.inputs:
        if value in harmful:
            return value.name
    in_norms = {node for norm in findings.norms for node in norm.nodes}
    for node in graph.all_nodes():
        if node in in_norms or not infinite.isdisjoint(operands(node)):
            continue
        constants = (facts.small(value) for value in operands(node) if facts.is_float(value))
        saturated = op(node) not in _SATURATING and any(c is not None and _passes_range(c, _MASK) for c in constants)
        if saturated or not harmful.isdisjoint(node.outputs):
            return facts.editor.labels[node]
    return None


def _passes_range(array: np.ndarray, limit: float) -> bool:
    magnitudes = np.abs(array.astype(np.float32))
    return bool(np.any((magnitudes > FLOAT16_ROUNDS_TO_MAX) & (magnitudes < limit)))


def _spoils(reader: ir.Node, infinite: set[ir.Value], harmful: set[ir.Value]) -> bool:
    if infinite.isdisjoint(reader.outputs):
        return op(reader) not in _SATURATING
    return not harmful.isdisjoint(reader.outputs)
