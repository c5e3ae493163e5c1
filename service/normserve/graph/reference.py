"""Graphs and nodes computed by their operators' float64 definitions."""

from collections.abc import Mapping

import numpy as np

from normserve.graph.model import Graph, Visit
from normserve.operators.accuracy import summarize

Values = Mapping[str, np.ndarray]

DEFINITION_BYTES = 40
"""The memory that a definition's float64 temporaries take, for each element."""


def _reference(visit: Visit, values: Values) -> dict[str, np.ndarray]:
    node = visit.node
    layout = next(iter(visit.tensors.values())).layout
    return dict(node.operator.reference({slot: values[value] for slot, value in node.inputs.items()}, layout))


def reference_node(visit: Visit, values: Values) -> dict[str, np.ndarray]:
    """A node's outputs by value name, each rounded once to its dtype, in memory of their own."""
    return {
        visit.node.outputs[slot]: np.array(visit.results[slot].dtype.round(result), order="C")
        for slot, result in _reference(visit, values).items()
    }


def reference_graph(graph: Graph, inputs: Values) -> dict[str, np.ndarray]:
    """The graph's outputs with no rounding anywhere."""
    graph = graph.live()
    values, outputs = {**graph.constants, **inputs}, set(graph.outputs.values())
    for visit in graph.walk:
        node = visit.node
        values |= {node.outputs[slot]: result for slot, result in _reference(visit, values).items()}
        for value in (*node.inputs.values(), *node.outputs.values()):
            if (graph.readers[value] or [node])[-1] is node and value not in outputs:
                values.pop(value, None)
    return {name: np.asarray(values[value], np.float64) for name, value in graph.outputs.items()}


def verify(asked: Graph, ran: Graph, values: Values) -> tuple[float, bool]:
    """The largest error of the outputs, and whether each node that ran kept its bound.

    The bound is a node's: later nodes may magnify an error that was within it. So `values` has every value of `ran`.
    """
    largest, passed = 0.0, True
    for visit in ran.walk:
        node = visit.node
        operands = {slot: values[value] for slot, value in node.inputs.items()}
        shifts = node.operator.shifts(operands, next(iter(visit.tensors.values())).layout)
        for slot, reference in _reference(visit, values).items():
            error, within = summarize(values[node.outputs[slot]], reference, shifts[slot])
            largest, passed = max(largest, error), passed and within
    if len(asked.nodes) == len(ran.nodes) == 1:
        return largest, passed
    references = reference_graph(asked, {name: values[name] for name in asked.inputs})
    return max(summarize(values[ran.outputs[name]], expected)[0] for name, expected in references.items()), passed
