"""Computes nodes and graphs with their operators' float64 references, and verifies a run's results against those."""

import math
from collections.abc import Mapping

import numpy as np

from normserve.graph.model import Graph, Node, Visit
from normserve.operators.accuracy import summarize
from normserve.operators.activation import ActivationLayer
from normserve.tensors import Descriptor, DType, raw_bytes

Values = Mapping[str, np.ndarray]


def _operands(visit: Visit, values: Values) -> dict[str, np.ndarray]:
    """The node's inputs by slot, with integer arrays dequantized. A float array is used as it is, whatever its
    descriptor says.
    """
    return {slot: _real(visit.tensors[slot], values[value]) for slot, value in visit.node.inputs.items()}


def _real(tensor: Descriptor, array: np.ndarray) -> np.ndarray:
    return tensor.to_real(array) if DType.of(array).is_integer else array


def _as_next_input(tensor: Descriptor, reference: np.ndarray) -> np.ndarray:
    """The form of a reference result that later nodes read.

    An integer tensor is quantized, because the graph asks for that. A float tensor stays in float64, because its
    rounding is part of the error that is being measured.
    """
    return tensor.from_real(reference) if tensor.dtype.is_integer else reference


def _reference(visit: Visit, values: Values) -> Values:
    return visit.node.operator.reference(_operands(visit, values), visit.layout)


def _forget_unneeded(graph: Graph, node: Node, values: dict[str, np.ndarray]) -> None:
    """Drop the values that no node after `node` reads."""
    for value in (*node.inputs.values(), *node.outputs.values()):
        if (graph.readers[value] or [node])[-1] is node:
            values.pop(value, None)


def reference_node(visit: Visit, values: Values) -> dict[str, np.ndarray]:
    """Computes a node's outputs, by value name. Each is a new array that is rounded once to its dtype."""
    return {
        visit.node.outputs[slot]: np.array(visit.results[slot].from_real(result), order="C")
        for slot, result in _reference(visit, values).items()
    }


def reference_graph(graph: Graph, inputs: Values) -> dict[str, np.ndarray]:
    """Computes the graph's outputs in float64. Only integer tensors between nodes, and residual sums, are rounded on
    the way.
    """
    graph = graph.live()
    values, wanted = {**graph.constants, **inputs}, set(graph.outputs.values())
    found = {value: _real(graph.descriptors[value], values[value]) for value in wanted & values.keys()}
    for visit in graph.walk:
        for slot, result in _reference(visit, values).items():
            value = visit.node.outputs[slot]
            values[value] = _as_next_input(visit.results[slot], result)
            if value in wanted:
                found[value] = result
        _forget_unneeded(graph, visit.node, values)
    return {name: np.asarray(found[value], np.float64) for name, value in graph.outputs.items()}


def verify(asked: Graph, ran: Graph, values: Values) -> tuple[float, bool]:
    """Returns the largest error of the outputs, and whether every node of `asked` stayed within its tolerance.

    `asked` is the graph as it was requested, `ran` is the optimized graph that was run, and `values` holds every value
    of that run. The expected results come from `asked` alone, so a wrong optimization fails just as a wrong kernel
    does.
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
        references, tensors = reference_graph(asked, inputs), asked.output_descriptors
        largest = max(
            summarize(returned[value], references[name], quantization=tensors[name].quantization)[0]
            for name, value in asked.outputs.items()
        )
    return largest, passed


def _grade_nodes(graph: Graph, sources: Values, computed: Values) -> tuple[float, bool]:
    """Checks each node against the reference for the inputs that it really had in the run.

    Checking only the graph's outputs would be unfair, because later nodes can magnify an acceptable error. Where a pass
    merged two nodes, the run has no value between them. The reference's value is used there, so the pair is checked
    together at the second node's output.
    """
    known, largest, passed = dict(sources), 0.0, True
    joined_shifts: dict[str, np.ndarray | float] = {}
    for visit in graph.walk:
        node = visit.node
        operands = _operands(visit, known)
        shifts = node.operator.shifts(operands, visit.layout)
        if isinstance(node.operator, ActivationLayer) and node.data in joined_shifts:
            shifts = {"output": joined_shifts[node.data]}  # A fused activation has the same tolerance as its producer.
        for slot, reference in node.operator.reference(operands, visit.layout).items():
            value = node.outputs[slot]
            if value not in computed:
                known[value], joined_shifts[value] = _as_next_input(visit.results[slot], reference), shifts[slot]
                continue
            known[value] = computed[value]
            if known[value].shape != reference.shape:
                return math.inf, False
            error, within = summarize(known[value], reference, shifts[slot], visit.results[slot].quantization)
            largest, passed = max(largest, error), passed and within
        _forget_unneeded(graph, node, known)
    return largest, passed
