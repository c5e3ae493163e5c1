"""Optimization passes, which make a graph cheaper to run without changing its results.

Each pass records what it changed, and why it left a candidate unchanged.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from normserve.graph.model import Graph, Node, Visit
from normserve.graph.reference import reference_node
from normserve.operators.activation import ActivationLayer
from normserve.operators.base import Activated, Operator, widen
from normserve.operators.batch_normalization import BatchNormalization, gain
from normserve.operators.fields import QuantizationFields
from normserve.tensors import Descriptor, DType

MAX_FOLDED_ELEMENTS = 2**22
"""The most elements that configure computes for constant nodes. It uses the float64 references, which are slow."""


@dataclass(frozen=True)
class RewriteRecord:
    """What one pass did to some nodes, or why it did nothing."""

    rule: str
    nodes: tuple[str, ...]
    applied: bool
    reason: str


RecordRewrite = Callable[[tuple[str, ...], bool, str], None]


def drop_dead_nodes(graph: Graph, report: RecordRewrite) -> Graph:
    live = graph.live()
    kept = set(live.nodes)
    for node in graph.nodes:
        if node not in kept:
            report((node.name,), True, "no output depends on it")
    return live


def constant_nodes(graph: Graph) -> dict[Node, bool]:
    """Finds the nodes that read only constants, and says whether each is small enough to compute at configure."""
    constants, allowance, found = set(graph.constants), MAX_FOLDED_ELEMENTS, {}
    for node in graph.nodes:
        if constants.issuperset(node.inputs.values()):
            size = math.prod(graph.descriptors[node.data].shape)
            found[node] = size <= allowance
            if found[node]:
                allowance -= size
                constants.update(node.outputs.values())
    return found


def compute_constants(graph: Graph, report: RecordRewrite) -> Graph:
    """Replace nodes that read only constants by their results.

    Nodes beyond `MAX_FOLDED_ELEMENTS` in total stay in the graph, and the device computes them at each run.
    """
    sources, constants, kept = dict(graph.sources), dict(graph.constants), []
    small_enough = constant_nodes(graph)
    for visit in graph.walk:
        node = visit.node
        if node not in small_enough or not all(value in constants for value in node.inputs.values()):
            kept.append(node)
        elif not small_enough[node]:
            report(
                (node.name,), False, f"its {math.prod(sources[node.data].shape):,} elements are computed at each run"
            )
            kept.append(node)
        elif any(node.operator.check(visit.tensors, {slot: constants[value] for slot, value in node.inputs.items()})):
            kept.append(node)  # `Plan.problems` reports the broken rule.
        else:
            constants |= reference_node(visit, constants)
            sources |= {node.outputs[slot]: result for slot, result in visit.results.items()}
            report((node.name,), True, "all its inputs are constants")
    return Graph(sources, constants, tuple(kept), graph.outputs)


def _join_pairs(
    graph: Graph, report: RecordRewrite, matches: Callable[[Node, Node], bool], join: Callable[[Node, Node], Node | str]
) -> tuple[Node, ...]:
    """Returns the graph's nodes, with each matching pair of a producer and its only consumer merged into one.

    `join` returns the merged node, or a string that says why the pair cannot be merged.
    """
    nodes: list[Node] = []
    places: dict[str, int] = {}
    outputs = set(graph.outputs.values())
    for node in graph.nodes:
        place = places.get(node.data)
        if place is not None and matches(producer := nodes[place], node):
            joined: Node | str
            if node.data in outputs:
                joined = f"{node.data} is an output of the graph"
            elif len(graph.readers[node.data]) > 1:
                joined = f"{node.data} is read {len(graph.readers[node.data])} times"
            else:
                joined = join(producer, node)
            done = isinstance(joined, Node)
            report(
                (producer.name, node.name),
                done,
                "one kernel computes both in a single pass over memory" if done else str(joined),
            )
            if isinstance(joined, Node):
                nodes[place], places[node.result] = joined, place
                continue
        places[node.result] = len(nodes)
        nodes.append(node)
    return tuple(nodes)


def _with_output(operator: Operator, graph: Graph, data: str, result: str) -> Any:
    """Sets a merged node's operator to convert from the dtype of the value `data` to that of the value `result`."""
    source, target = graph.descriptors[data], graph.descriptors[result]
    quantization = target.quantization and QuantizationFields(**asdict(target.quantization))
    output_dtype = None if target.dtype is source.dtype else target.dtype
    return operator.replaced(output_dtype=output_dtype, output_quantization=quantization)


def merge_batch_norms(graph: Graph, report: RecordRewrite) -> Graph:
    """Merges two batch norms in a row. With mean m, scale s and shift b:

    ((x − m₁) · s₁ + b₁ − m₂) · s₂ + b₂ = (x − m₁) · s₁s₂ + ((b₁ − m₂) · s₂ + b₂)

    Two batch norms stay apart if either has a residual, if an activation or a rounding to a narrower type lies between
    them, if their parameters are not constants, or if the merged node would miss the promised accuracy.
    """
    sources, constants = dict(graph.sources), dict(graph.constants)

    def mean_scale_shift(node: Node) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        assert isinstance(node.operator, BatchNormalization)
        given = widen({slot: constants[value] for slot, value in node.parameters.items()})
        scale = gain(given["var"], node.operator.epsilon, given.get("gamma"))
        return given["mean"], scale, given.get("beta", np.zeros_like(scale))

    def join(first: Node, second: Node) -> Node | str:
        dtype = graph.descriptors[second.data].dtype
        if "residual" in first.inputs or "residual" in second.inputs:
            return "a residual is added"
        if isinstance(first.operator, Activated) and first.operator.activation:
            return f"{first.name}'s activation comes between them"
        if not all(value in constants for node in (first, second) for value in node.parameters.values()):
            return "their statistics are not all constants"
        if dtype is not dtype.compute:
            return f"rounding to {dtype} between them is part of the result"
        with np.errstate(all="ignore"):
            (mean, scale1, beta1), (mean2, scale2, beta2) = mean_scale_shift(first), mean_scale_shift(second)
            if mean.shape != mean2.shape:
                return "their channel counts differ"
            scale, beta = scale1 * scale2, (beta1 - mean2) * scale2 + beta2
        in_range = (np.abs(scale) < 1e30) & ((np.abs(scale) > 1e-30) | (scale1 == 0) | (scale2 == 0))
        # float32's error is about 2e-7 of the merged shift, while the tolerance is 1e-5 of the second norm's shift.
        if not (in_range.all() and (np.abs(beta) <= 16 * np.maximum(1, np.abs(beta2))).all()):
            return "the merged scale or shift would be too large to stay within the tolerance"
        inputs = {"input": first.data}
        for slot, values in (("mean", mean), ("var", np.ones_like(mean)), ("beta", beta), ("gamma", scale)):
            inputs[slot] = name = f"{second.name}:merged_{slot}"
            sources[name], constants[name] = Descriptor(values.shape, DType.FLOAT64), values
        operator = _with_output(second.operator.replaced(epsilon=0.0), graph, first.data, second.result)
        return replace(second, operator=operator, inputs=inputs)

    def matches(first: Node, second: Node) -> bool:
        return isinstance(first.operator, BatchNormalization) and isinstance(second.operator, BatchNormalization)

    nodes = _join_pairs(graph, report, matches, join)
    return Graph(sources, constants, nodes, graph.outputs)


def fuse_activations(graph: Graph, report: RecordRewrite) -> Graph:
    """Move each activation into the node that produces its input.

    An activation stays if that node already has one or accepts none. It also stays if the tensor between them is an
    integer type, or a half type other than the result's, because that rounding is part of the result.
    """

    def join(producer: Node, node: Node) -> Node | str:
        assert isinstance(node.operator, ActivationLayer)
        if not isinstance(producer.operator, Activated):
            return f"{producer.operator.operator} takes no activation"
        if producer.operator.activation:
            return f"{producer.name} already ends in {producer.operator.activation}"
        between, result = graph.descriptors[node.data].dtype, graph.descriptors[node.result].dtype
        # Fusing skips the rounding between the nodes. That is acceptable for a 16-bit type only if the output has the
        # same type, so that the result is still rounded to it once and stays within its tolerance.
        if between.is_integer or between not in (between.compute, result):
            return f"rounding to {between} between them is part of the result"
        operator = producer.operator.replaced(activation=node.operator.activation)
        operator = _with_output(operator, graph, producer.data, node.result)
        return replace(producer, operator=operator, outputs={**producer.outputs, **node.outputs})

    nodes = _join_pairs(graph, report, lambda _, node: isinstance(node.operator, ActivationLayer), join)
    return replace(graph, nodes=nodes)


def plan_buffers(graph: Graph, report: RecordRewrite) -> Graph:
    """Marks the inputs that a node may overwrite. A run still preserves those that it needs to verify or retry."""
    outputs, nodes = set(graph.outputs.values()), []

    def why_not(visit: Visit, source: str, result: str) -> str:
        node, last_reader = visit.node, graph.readers[source][-1]
        if not node.operator.in_place(visit.tensors):
            return "its kernel reads other positions than the one it writes"
        if graph.descriptors[source].dtype.itemsize != graph.descriptors[result].dtype.itemsize:
            return f"{source} and {result} differ in size"
        if source in graph.constants:
            return f"later runs need the constant {source}"
        if source in outputs:
            return f"{source} is an output of the graph"
        if last_reader is not node:
            return f"{last_reader.name} reads {source} later"
        return f"it reads {source} twice" if node.streamed.count(source) > 1 else ""

    for visit in graph.walk:
        node, overwrites = visit.node, set()
        for source, result in zip(node.streamed, node.written, strict=True):
            reason = why_not(visit, source, result)
            report((node.name,), not reason, reason or f"it writes over {source}, which no later node reads")
            if not reason:
                overwrites.add(source)
        nodes.append(replace(node, overwrites=frozenset(overwrites)))
    return replace(graph, nodes=tuple(nodes))


PASSES = (drop_dead_nodes, compute_constants, merge_batch_norms, fuse_activations, plan_buffers)


def optimize(graph: Graph) -> tuple[Graph, list[RewriteRecord]]:
    """Runs every pass, and returns the optimized graph with the passes' records."""
    rewrites: list[RewriteRecord] = []

    def report(rule: str, nodes: tuple[str, ...], applied: bool, reason: str) -> None:
        rewrites.append(RewriteRecord(rule, nodes, applied, reason))

    for rule in PASSES:
        graph = rule(graph, partial(report, rule.__name__))
    return graph, rewrites
