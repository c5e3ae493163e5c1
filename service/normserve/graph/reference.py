"""Graphs and nodes computed by their operators' float64 references, and runs graded against those."""

import math
from collections.abc import Mapping

import numpy as np

from normserve.graph.model import Graph, Node, Visit
from normserve.operators.accuracy import summarize
from normserve.operators.activation import ActivationLayer
from normserve.tensors import raw_bytes

Values = Mapping[str, np.ndarray]


def _operands(visit: Visit, values: Values) -> dict[str, np.ndarray]:
    return {slot: values[value] for slot, value in visit.node.inputs.items()}


def _reference(visit: Visit, values: Values) -> Values:
    return visit.node.operator.reference(_operands(visit, values), visit.layout)


def _forget_unneeded(graph: Graph, node: Node, values: dict[str, np.ndarray], needed: set[str]) -> None:
    """Drop the values that no node after `node` reads."""
    for value in (*node.inputs.values(), *node.outputs.values()):
        if (graph.readers[value] or [node])[-1] is node and value not in needed:
            values.pop(value, None)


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
        values |= {visit.node.outputs[slot]: result for slot, result in _reference(visit, values).items()}
        _forget_unneeded(graph, visit.node, values, outputs)
    return {name: np.asarray(values[value], np.float64) for name, value in graph.outputs.items()}


def verify(asked: Graph, ran: Graph, values: Values) -> tuple[float, bool]:
    """The largest error of the outputs, and whether every node of `asked` kept its bound.

    `ran` is what the passes made of `asked`, and `values` has every value of `ran`. Only its results are used, never
    its nodes or its constants, so a wrong rewrite fails just as a wrong kernel does.
    """
    inputs = {name: values[name] for name in asked.inputs}
    returned = {value: values[ran.outputs[name]] for name, value in asked.outputs.items()}
    if any(array.shape != asked.descriptors[value].shape for value, array in returned.items()):
        return math.inf, False
    sources = {**asked.constants, **inputs}
    largest, passed = _grade_nodes(asked.live(), sources, {**values, **returned})
    for value in returned.keys() & sources.keys():
        passed = passed and np.array_equal(raw_bytes(returned[value]), raw_bytes(sources[value]))
    if len(asked.nodes) > 1:
        references = reference_graph(asked, inputs)
        largest = max(summarize(returned[asked.outputs[name]], expected)[0] for name, expected in references.items())
    return largest, passed


def _grade_nodes(graph: Graph, sources: Values, computed: Values) -> tuple[float, bool]:
    """Grade each node on the inputs that it really had, since later nodes may magnify an error within the bound.

    Where a pass joined two nodes, the run never had the value between them. Its reference then stands in for it, so
    that both nodes are graded together at the second one's output.
    """
    known, largest, passed = dict(sources), 0.0, True
    joined_shifts: dict[str, np.ndarray | float] = {}
    for visit in graph.walk:
        node = visit.node
        shifts = node.operator.shifts(_operands(visit, known), visit.layout)
        if isinstance(node.operator, ActivationLayer) and node.data in joined_shifts:
            shifts = {"output": joined_shifts[node.data]}  # A fused activation shares its producer's bound.
        for slot, reference in _reference(visit, known).items():
            value = node.outputs[slot]
            if value not in computed:
                known[value], joined_shifts[value] = reference, shifts[slot]
                continue
            known[value] = computed[value]
            if known[value].shape != reference.shape:
                return math.inf, False
            error, within = summarize(known[value], reference, shifts[slot])
            largest, passed = max(largest, error), passed and within
        _forget_unneeded(graph, node, known, set())
    return largest, passed
