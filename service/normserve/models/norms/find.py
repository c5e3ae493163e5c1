"""Finds all the norms of a model, in graph order, and names them. It also explains each square root that is no norm."""

from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from normserve.models.norms import existing_guard
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.formula import Kind
from normserve.models.norms.frozen_batch_norm import find_frozen_batch_norm, root_exponent
from normserve.models.norms.norm import Norm, OperatorNorm, SpelledNorm
from normserve.models.norms.operators import InstanceNorm, NormOperator, operator_of
from normserve.models.norms.spelled import find_spelled
from normserve.models.norms.sums_of_squares import RootGroup, find_root_groups
from normserve.models.norms.terms import TermTable
from normserve.models.onnx.graph import op, operand, operands


@dataclass(frozen=True)
class Findings:
    """The result of `find_norms`."""

    facts: GraphFacts
    norms: list[Norm]
    operators: dict[ir.Node, NormOperator]
    """Each node that is a norm operator, with the object that can spell it out."""
    other_roots: dict[ir.Node, str]
    """Each square root that is not part of a norm, with a description of what it is instead."""
    root_groups: list[RootGroup]
    """Those of the other roots that are taken of a sum of squares, in the groups that a repair protects together."""
    warnings: list[str]


def find_norms(facts: GraphFacts) -> Findings:
    model, terms = facts.editor.model, TermTable(facts)
    nodes = list(model.graph.all_nodes())
    spelled = {norm.anchor: norm for norm in find_spelled(terms)}
    operators = {node: found for node in nodes if (found := operator_of(facts, node))}
    norms: list[Norm] = []
    for node in nodes:
        norm: Norm | None = spelled.get(node)
        if norm is None and node in operators:
            found = operators[node]
            x = operands(node)[0]
            norm = OperatorNorm(
                kind=found.kind,
                input=x,
                epsilon=found.epsilon,
                nodes={node},
                anchor=node,
                result=node.outputs[0],
                formula=found.formula,
                operator=found,
            )
        if norm := norm or find_frozen_batch_norm(facts, node):
            _include_guard(facts, norm)
            _include_gamma_and_beta(terms, norm)
            norms.append(norm)
    guards = {node for norm in norms if norm.guard for node in norm.guard.nodes}
    norms = [norm for norm in norms if norm.anchor not in guards]  # a guard may itself divide by an L2 length
    _name(facts, norms)

    taken = {node for norm in norms for node in norm.nodes}
    roots = [node for node in nodes if node not in taken and (root_exponent(facts, node) or op(node) == "ReduceL2")]
    unknown = Counter(node.op_type for node in nodes if node not in operators and _is_named_like_a_norm(node))
    warnings = [
        f"{count} {name} node(s) were not inspected, because normserve does not know what they compute"
        for name, count in unknown.items()
    ]
    called = {node.op_identifier() for node in nodes}
    warnings += [
        f"function {function.name} cannot be inlined, so its nodes were not searched"
        for key, function in model.functions.items()
        if key in called
    ]
    groups = find_root_groups(facts, roots, taken)
    explained = {node: _explain(terms, node, any(node in group.roots for group in groups)) for node in roots}
    return Findings(facts, norms, operators, explained, groups, warnings)


def _is_named_like_a_norm(node: ir.Node) -> bool:
    return "Norm" in node.op_type and "RandomNormal" not in node.op_type and op(node) != "StringNormalizer"


def _include_guard(facts: GraphFacts, norm: Norm) -> None:
    """Makes an earlier repair's guard part of the norm, so that the norm is judged together with its guard."""
    rows, wrapping = norm.input, set()
    operator = norm.operator if isinstance(norm, OperatorNorm) else None
    # The guard of an operator may lie between a Reshape into rows and a Reshape back.
    if operator and operator.reshapes and (back := rows.producer()) is not None and op(back) == "Reshape":
        rows, wrapping = operands(back)[0], {back}
    found = existing_guard.find(facts, rows) if norm.formula else None
    if found is None or (operator and operator.sum_output is not None):
        return
    source = found.input
    if wrapping:
        there = source.producer()
        if there is None or op(there) not in ("Reshape", "Flatten"):
            return
        source, wrapping = operands(there)[0], wrapping | {there}
    norm.input, norm.guard = source, found
    norm.nodes |= found.nodes | wrapping
    if norm.epsilon is not None and norm.formula:
        norm.epsilon = norm.formula.for_input_times(1 / found.gain).epsilon


def _include_gamma_and_beta(terms: TermTable, norm: Norm) -> None:
    """Adds the Mul by gamma and the Add of beta to the norm's nodes. The nodes around it may correct its kind."""
    facts = terms.facts
    value = norm.result
    readers = list(value.consumers())
    if norm.kind in (Kind.INSTANCE, Kind.LAYER) and _splits_channels(facts, norm, readers):
        norm.kind = Kind.GROUP
    remaining = ["Mul", "Add"] if not isinstance(norm, OperatorNorm) else []
    while remaining and len(readers := list(value.consumers())) == 1 and not value.is_graph_output():
        [reader] = readers
        if not terms.keeps_values(reader):
            parameters = [each for each in operands(reader) if each in facts.constants or each.is_initializer()]
            if op(reader) not in remaining or not parameters:
                break
            remaining = remaining[remaining.index(op(reader)) + 1 :]
            if isinstance(norm, SpelledNorm) and op(reader) == "Mul":
                _learn_from_gamma(facts, norm, parameters[0])
        norm.nodes.add(reader)
        value = reader.outputs[0]


def _learn_from_gamma(facts: GraphFacts, norm: SpelledNorm, gamma: ir.Value) -> None:
    """Tells a layer norm from an instance norm: only a layer norm's gamma varies within a row."""
    shape, rank = facts.shape(gamma) or (), facts.rank(norm.input)
    along = {axis - len(shape) for axis, extent in enumerate(shape) if extent != 1}
    if rank and along and norm.kind in (Kind.LAYER, Kind.INSTANCE):
        within_rows = along <= {axis % rank - rank for axis in norm.formula.axes}
        norm.kind = Kind.LAYER if within_rows else Kind.INSTANCE


def _splits_channels(facts: GraphFacts, norm: Norm, readers: list[ir.Node]) -> bool:
    """Whether the norm is really a group norm: its input was reshaped so that the channels lie in groups."""
    there = norm.input.producer()
    if there is None or op(there) != "Reshape":
        return False
    back = bool(readers) and all(op(reader) == "Reshape" for reader in readers)
    if isinstance(norm, OperatorNorm):
        return back and type(norm.operator) is InstanceNorm
    before, after = facts.shape(operands(there)[0]), facts.shape(norm.input)
    if before is None or after is None or not isinstance(norm, SpelledNorm) or len(after) < 3:
        return False
    kept = [axis for axis in range(1, len(after)) if axis not in [each % len(after) for each in norm.formula.axes]]
    if len(kept) != 1 or not isinstance(groups := after[kept[0]], int) or groups < 1:
        return False
    channels = before[1:2] if kept == [1] else before[-1:]
    return (back or len(after) > len(before)) and any(
        isinstance(count, int) and count > groups and count % groups == 0 for count in channels
    )


def _name(facts: GraphFacts, norms: list[Norm]) -> None:
    """Gives each norm a unique name.

    An operator has its node's name. A spelled-out norm has the prefix that its nodes' names share, such as `h.0/ln_1`,
    or the name of its root if that prefix is empty or ambiguous.
    """
    labels = facts.editor.labels

    def scope(norm: Norm) -> str:
        paths = [(node.name or "").split("/")[:-1] for node in norm.nodes if op(node) not in ("Cast", "Identity")]
        shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        return "" if isinstance(norm, OperatorNorm) else "/".join(parts[0] for parts in shared).strip("/")

    scopes = [scope(norm) for norm in norms]
    repeats, taken = Counter(scopes), Counter[str]()
    for norm, name in zip(norms, scopes, strict=True):
        name = name if name and repeats[name] == 1 else labels[norm.anchor]
        taken[name] += 1
        norm.name = name if taken[name] == 1 else f"{name} ({taken[name]})"


def _explain(terms: TermTable, node: ir.Node, of_squares: bool) -> str:
    """Says what a square root is, given that it is not part of a norm."""
    facts, radicand = terms.facts, operand(node, 0)
    if radicand in facts.constants or (radicand is not None and radicand.is_initializer()):
        return "the root of a constant"
    if _depends_only_on_shapes(facts, radicand):
        return "the root of a dimension's size, such as the scale of attention"
    if any(term.root for term in terms.of(node.outputs[0])):
        return "a standard deviation or an L2 length that does not divide the values that it was taken from"
    if of_squares:
        return "the root of a sum of squares"
    return "the root of something that is not a mean or a sum of squares along an axis"


def _depends_only_on_shapes(facts: GraphFacts, value: ir.Value | None) -> bool:
    found = facts.from_shapes(value)
    return found is not None and bool(np.size(found))
