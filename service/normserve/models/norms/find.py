"""Lists a model's norms in the order of its nodes, names them, and accounts for the square roots that are in none."""

from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from normserve.models.norms import guard
from normserve.models.norms.facts import Facts
from normserve.models.norms.formula import Kind
from normserve.models.norms.norm import Norm, OperatorNorm, SpelledBatchNorm, SpelledNorm
from normserve.models.norms.operators import InstanceNorm, NormOperator, operator_of
from normserve.models.norms.spelled import find_spelled
from normserve.models.norms.stored import find_stored, root_exponent
from normserve.models.norms.terms import Terms
from normserve.models.onnx.graph import op, operand, operands


@dataclass(frozen=True)
class Findings:
    facts: Facts
    norms: list[Norm]
    operators: dict[ir.Node, NormOperator]
    other_roots: dict[ir.Node, str]
    """Each square root that is in no norm, and what it is instead."""
    warnings: list[str]


def find_norms(facts: Facts) -> Findings:
    model, terms = facts.editor.model, Terms(facts)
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
        if norm := norm or find_stored(facts, node):
            _take_in_guard(facts, norm)
            _take_in_affine(terms, norm)
            norms.append(norm)
    _name(facts, norms)

    taken = {node for norm in norms for node in norm.nodes}
    roots = (node for node in nodes if node not in taken and (root_exponent(facts, node) or op(node) == "ReduceL2"))
    unread = Counter(node.op_type for node in nodes if node not in operators and _sounds_like_norm(node))
    warnings = [
        f"{count} {name} node(s) were left out: it is not known here what they square" for name, count in unread.items()
    ]
    called = {node.op_identifier() for node in nodes}
    warnings += [
        f"function {function.name} cannot be inlined, so its nodes were not searched"
        for key, function in model.functions.items()
        if key in called
    ]
    return Findings(facts, norms, operators, {node: _explain(terms, node) for node in roots}, warnings)


def _sounds_like_norm(node: ir.Node) -> bool:
    return "Norm" in node.op_type and "RandomNormal" not in node.op_type and op(node) != "StringNormalizer"


def _take_in_guard(facts: Facts, norm: Norm) -> None:
    """Makes an earlier repair's guard a part of the norm, so that the norm is judged by what it now takes."""
    rows, wrapping = norm.input, set()
    reshaped = isinstance(norm, OperatorNorm) and isinstance(norm.operator, InstanceNorm)
    if reshaped and (back := rows.producer()) is not None and op(back) == "Reshape":
        rows, wrapping = operands(back)[0], {back}
    found = guard.find(facts, rows) if not isinstance(norm, SpelledBatchNorm) else None
    if found is None or (isinstance(norm, OperatorNorm) and not norm.operator.is_standard):
        return
    source = found.input
    if wrapping:
        there = source.producer()
        if there is None or op(there) != "Reshape":
            return
        source, wrapping = operands(there)[0], wrapping | {there}
    norm.input, norm.guard = source, found
    norm.nodes |= found.nodes | wrapping
    if norm.epsilon is not None and norm.formula:
        norm.epsilon = norm.formula.for_input_times(1 / found.gain).epsilon


def _take_in_affine(terms: Terms, norm: Norm) -> None:
    """Counts the Mul by gamma and the Add of beta that follow, and lets the nodes around it correct the kind."""
    facts = terms.facts
    value = norm.result
    readers = list(value.consumers())
    if norm.kind in (Kind.INSTANCE, Kind.LAYER) and _splits_channels(facts, norm, readers):
        norm.kind = Kind.GROUP
    remaining = ["Mul", "Add"] if not isinstance(norm, OperatorNorm) else []
    while remaining and len(readers := list(value.consumers())) == 1 and not value.is_graph_output():
        [reader] = readers
        if not terms.passes_on(reader):
            parameters = [each for each in operands(reader) if each in facts.constants or each.is_initializer()]
            if op(reader) not in remaining or not parameters:
                break
            remaining = remaining[remaining.index(op(reader)) + 1 :]
            if isinstance(norm, SpelledNorm) and op(reader) == "Mul":
                _learn_from_gamma(facts, norm, parameters[0])
        norm.nodes.add(reader)
        value = reader.outputs[0]


def _learn_from_gamma(facts: Facts, norm: SpelledNorm, gamma: ir.Value) -> None:
    shape, rank = facts.shape(gamma) or (), facts.rank(norm.input)
    along = {axis - len(shape) for axis, extent in enumerate(shape) if extent != 1}
    if rank and along and norm.kind in (Kind.LAYER, Kind.INSTANCE):
        within_rows = along <= {axis % rank - rank for axis in norm.formula.axes}
        norm.kind = Kind.LAYER if within_rows else Kind.INSTANCE


def _splits_channels(facts: Facts, norm: Norm, readers: list[ir.Node]) -> bool:
    """Whether the norm works on a reshaped tensor that has its channels in groups, and is reshaped back."""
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


def _name(facts: Facts, norms: list[Norm]) -> None:
    """An operator goes by its own name, and a spelled norm by the scope that its nodes' names share."""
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


def _explain(terms: Terms, node: ir.Node) -> str:
    facts, radicand = terms.facts, operand(node, 0)
    if radicand in facts.constants or (radicand is not None and radicand.is_initializer()):
        return "the root of a constant"
    if _depends_on_extents_alone(facts, radicand):
        return "the root of an extent, such as the scale of attention"
    if any(term.root for term in terms.of(node.outputs[0])):
        return "a deviation or a length that does not divide the values that it measures"
    return "the root of something that is no mean or sum of squares along an axis"


def _depends_on_extents_alone(facts: Facts, value: ir.Value | None) -> bool:
    found = facts.from_extents(value)
    return found is not None and bool(np.size(found))
