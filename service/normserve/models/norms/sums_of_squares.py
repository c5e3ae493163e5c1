"""Finds the roots of sums of squares that are in no norm: as in GRN, cosine similarity, or a norm over a mask.

There is no pattern for each of these. Each root is grouped with the sums before it and with the nodes after them, and
factoring.py rewrites the whole group.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from normserve.models.norms import existing_guard, guard
from normserve.models.norms.builder import EditBuilder, NodeBuilder, Ref
from normserve.models.norms.factoring import (
    BOUNDS,
    PASS_THROUGH,
    RESHAPES,
    SUMS,
    Factoring,
    SumOfProducts,
    multiplied_out,
)
from normserve.models.norms.facts import GraphFacts
from normserve.models.onnx.graph import attribute, op, operands

_SQUARING = ("ReduceL2", "ReduceSumSquare")
_STEPS = (*SUMS, *PASS_THROUGH, *RESHAPES, *BOUNDS, "Div", "Mul", "Reciprocal")
_MAX_DEPTH = 8


@dataclass(eq=False)
class RootGroup:
    """Some square roots, with all the nodes that are rewritten together to protect them."""

    roots: list[ir.Node]
    nodes: list[ir.Node]
    """In the graph's order."""
    sums: dict[ir.Node, SumOfProducts]
    floor: float
    multiplies: bool
    """Whether two sums, or their roots, are multiplied. The guard then scales each further down, so that they fit."""
    guarded: bool
    """Whether an earlier repair has protected it."""

    def protect(self, facts: GraphFacts) -> None:
        root, factoring, builders = self.roots[0], Factoring(facts, self.sums, self.floor, self.multiplies), {}
        for node in self.nodes:
            builders[node] = EditBuilder(facts, node, facts.editor.labels[root], facts.dtypes.get(root.outputs[0]))
            factoring.step(builders[node], node)
        for node, build in builders.items():
            build.replace(node.outputs[0], multiplied_out(build, factoring.values[node.outputs[0]]))


def find_root_groups(facts: GraphFacts, roots: Sequence[ir.Node], taken: set[ir.Node]) -> list[RootGroup]:
    """The groups of those `roots` that can be protected. The nodes in `taken` belong to norms."""
    order = [node for node in facts.editor.model.graph.all_nodes() if node not in taken and node.outputs]
    sums: dict[ir.Node, SumOfProducts] = {}
    links: list[tuple[ir.Node, ir.Node]] = []
    for root in roots:
        for node, found in list(_sums_before(facts, root.outputs[0] if op(root) == "ReduceL2" else root.inputs[0])):
            if found.factors[0] is found.factors[-1] and len(found.factors) == 2 and node not in taken:
                means = {each: mean for each, mean in _means_in(facts, found.factors[0]) if each not in taken}
                sums |= {node: found} | means
                links += [(node, each) for each in means]
    squared = {each.factors[0] for each in sums.values() if len(each.factors) == 2}
    for node in order if sums else ():  # the dot product of a cosine similarity
        if op(node) in SUMS and (dot := _sum(facts, node)) and len(dot.factors) == 2 and set(dot.factors) <= squared:
            sums.setdefault(node, dot)

    # A trial that writes nothing shows which nodes take part, and how large the floor must be.
    trial, build = Factoring(facts, sums, 1.0, False), _NoBuilder(facts.opset, np.dtype(np.float32))
    members: dict[ir.Node, set[ir.Node]] = {}
    for node in order if sums else ():
        if trial.step(build, node):
            members[node] = {node}
            links += [(node, v.producer()) for v in operands(node) if node not in sums and trial.is_factored(v)]  # type: ignore[misc]
    for one, other in links:
        if one in members and other in members and members[one] is not members[other]:
            members[other] |= members[one]
            members |= dict.fromkeys(members[one], members[other])
    groups, position = [], {node: index for index, node in enumerate(order)}
    for nodes in {id(members[root]): members[root] for root in roots if root in members}.values():
        own = {node: sums[node] for node in nodes if node in sums}
        groups.append(
            RootGroup(
                [root for root in roots if root in nodes],
                sorted(nodes, key=position.__getitem__),
                own,
                guard.floor_for(max(trial.floors.get(node, 0) for node in nodes)),
                not trial.products.isdisjoint(nodes),
                any(_is_guarded(facts, each) for each in own.values()),
            )
        )
    return groups


def _is_guarded(facts: GraphFacts, summed: SumOfProducts) -> bool:
    found = existing_guard.find(facts, summed.factors[0])
    return found is not None and not found.outdated


def _sums_before(
    facts: GraphFacts, value: ir.Value | None, depth: int = _MAX_DEPTH
) -> Iterator[tuple[ir.Node, SumOfProducts]]:
    """The sums that the value is computed from by a few simple steps."""
    node = value.producer() if value is not None and value not in facts.constants else None
    if node is None or not depth or not operands(node):
        return
    found = _sum(facts, node)
    earlier = operands(node) if op(node) in _STEPS and not (found and len(found.factors) == 2) else []
    inner = [each for v in earlier if facts.is_float(v) for each in _sums_before(facts, v, depth - 1)]
    if found and not any(each.axes for _, each in inner):
        yield node, found
    else:
        yield from inner


def _sum(facts: GraphFacts, node: ir.Node) -> SumOfProducts | None:
    """Reads the node as a sum, or as a square."""
    if not operands(node) or not facts.is_float(x := operands(node)[0]):
        return None
    if op(node) not in (*SUMS, *_SQUARING):
        factors = _factors(facts, node.outputs[0], 1)
        return SumOfProducts(factors, ()) if len(factors) == 2 and factors[0] is factors[1] else None
    axes = facts.integers(node, "axes", 1)
    if axes == [] and not attribute(node, "noop_with_empty_axes"):
        axes = list(range(facts.rank(x) or 0))
    if not axes:
        return None
    factors = (x, x) if op(node) in _SQUARING else _factors(facts, x, 3)
    for each in factors:
        if factors.count(each) == 2:
            return SumOfProducts((each, each), tuple(axes), tuple(other for other in factors if other is not each))
    return SumOfProducts(factors if len(factors) == 2 else (x,), tuple(axes))


def _factors(facts: GraphFacts, value: ir.Value, depth: int) -> tuple[ir.Value, ...]:
    """Takes a product apart until it finds a square."""
    node = value.producer()
    if node is None or not depth or len(operands(node)) != 2 or value in facts.constants:
        return (value,)
    left, right = operands(node)
    if (op(node) == "Pow" and facts.scalar(right) == 2) or (op(node) == "Mul" and left is right):
        return left, left
    if op(node) != "Mul":
        return (value,)
    deeper = _factors(facts, left, depth - 1) + _factors(facts, right, depth - 1)
    return deeper if len(set(deeper)) < len(deeper) else (left, right)


def _means_in(facts: GraphFacts, deviation: ir.Value) -> Iterator[tuple[ir.Node, SumOfProducts]]:
    """The sums behind the mean in x − mean, or in (x − mean) · mask, since those can overflow too."""
    for value in _factors(facts, deviation, 1):
        if (node := value.producer()) is not None and op(node) == "Sub" and len(operands(node)) == 2:
            x, mean = operands(node)
            for total, found in _sums_before(facts, mean):
                if op(total) in SUMS and x in (*found.factors, *operands(total)):
                    yield total, SumOfProducts((operands(total)[0],), found.axes)


class _NoBuilder(NodeBuilder):
    """A builder that adds nothing to any graph, for a trial of the rewrite."""

    def node(self, op_type: str, inputs: Sequence[Ref], attributes: dict[str, Any]) -> Ref:
        return object()

    def constant(self, array: np.ndarray) -> Ref:
        return object()
