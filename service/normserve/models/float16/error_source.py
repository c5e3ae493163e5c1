"""Finds the node at which most of a float16 run's error enters, in the simulation or on a real target.

The model is cut after some node. The part before the cut runs in float16, and its values are fed to the part after it,
which runs in float32. A bisection finds the first cut at which the outputs have half of their final error. Comparing
each value with its float32 version would be simpler, but it would also blame errors that later layers make harmless.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from normserve.models.accuracy import RunOutputs, row_errors
from normserve.models.float16.trace import Trace, Weights
from normserve.models.norms.find import Findings
from normserve.models.onnx.comparator import Baseline
from normserve.models.onnx.graph import op, operand, operands, subgraphs
from normserve.models.onnx.runtime import Runner

OpenRunner = Callable[[Sequence[str]], Runner]
"""Loads the model in float16, so that a run gives the named values of the main graph beside the model's outputs."""

_CUTS_PER_RUN = 15
"""One float16 run gives the values of this many cuts, since loading a model on a target is slow."""
_MAX_ERROR = 2.0
"""Every error above this counts as the same, so that the search finds where the outputs were first lost."""


def error_source(findings: Findings, weights: Weights, baseline: Baseline, open_runner: OpenRunner) -> str | None:
    """The name of the node, or of the norm that it is in. Raises Unrunnable if a run fails."""
    facts, graph = findings.facts, findings.facts.editor.model.graph

    def uncast(value: ir.Value) -> ir.Value:
        """The value before any Casts between floats, which a conversion to float16 removes."""
        node = value.producer()
        is_cast = node is not None and op(node) in ("Cast", "CastLike") and facts.is_float(operand(node, 0))
        return uncast(operands(node)[0]) if node is not None and is_cast and facts.is_float(value) else value

    nodes = list(graph)
    position = {node: index for index, node in enumerate(nodes)}
    last_read = {uncast(value): len(nodes) for value in graph.outputs}
    for index, node in enumerate(nodes):
        for reader in (node, *(each for inner in subgraphs(node) for each in inner.all_nodes())):
            last_read |= {value: max(index, last_read.get(value, 0)) for value in map(uncast, operands(reader))}
    computed = {
        value: index
        for index, node in enumerate(nodes)
        for value in node.outputs
        if facts.is_float(value) and value not in facts.constants and value in last_read
    }

    # No cut lies within a norm, since a runtime could then no longer fuse it.
    names = {index: facts.editor.labels[nodes[index]] for index in computed.values()}
    for norm in findings.norms:
        if places := sorted(position[node] for node in norm.nodes if node in position):
            for place in places:
                names.pop(place, None)
            names[places[-1]] = norm.name
    cuts = sorted(names)

    def crossing(cut: int) -> list[ir.Value]:
        return [value for value, index in computed.items() if index <= cut < last_read[value]]

    def error(run: int, outputs: RunOutputs) -> float:
        expected = baseline.outputs[run]
        return min(
            max(row_errors(expected, {name: outputs[name] for name in expected}).values(), default=0), _MAX_ERROR
        )

    runs, low, high, total = range(baseline.inputs.runs), 0, len(cuts) - 1, 0.0
    while low < high:
        tried = sorted(set(np.linspace(low, high - 1, _CUTS_PER_RUN, dtype=int).tolist()))
        runner = open_runner(list({value.name or "": None for index in tried for value in crossing(cuts[index])}))
        results = ((run, runner.run(baseline.inputs.feed(run))) for run in runs)
        run, values = max(results, key=lambda result: error(*result))
        runs, total = range(run, run + 1), total or error(run, values)
        while tried:
            middle = tried[len(tried) // 2]
            given = {value: values[value.name or ""][0] for value in crossing(cuts[middle]) if value.name in values}
            if error(run, _rest_in_float32(findings, weights, given).run(baseline.inputs.feed(run))) >= total / 2:
                high, tried = middle, tried[: len(tried) // 2]
            else:
                low, tried = middle + 1, tried[len(tried) // 2 + 1 :]
    return names[cuts[high]] if cuts else None


def simulated(findings: Findings, weights: Weights, names: Sequence[str]) -> Runner:
    """The `OpenRunner` of strict float16."""
    graph, wanted = findings.facts.editor.model.graph, set(names)
    values = [value for node in graph for value in node.outputs if value.name in wanted and not value.is_graph_output()]
    graph.outputs.extend(values)
    try:
        return Trace(findings, weights, strict=True)
    finally:
        for _ in values:
            graph.outputs.pop()


def _rest_in_float32(findings: Findings, weights: Weights, given: Mapping[ir.Value, np.ndarray]) -> Runner:
    """The model in float32, with the `given` arrays in place of those values."""

    def substitute(trace: Trace, node: ir.Node) -> None:
        for value in node.outputs:
            if value in given:
                trace.names[value, False] = trace.weight(ir.Tensor(given[value].astype(np.float32)))

    return Trace(findings, weights, strict=False, after_node=substitute)
