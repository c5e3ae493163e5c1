"""Finds the norms that are spelled out: the places where a tensor is divided by the root of its own mean square.

The tensor may first have its mean subtracted. terms.py says what each value is, and this module pairs a numerator with
a root that was taken from the same rows.

The variance may take one pass or two. The epsilon may be inside or outside the root, and may be added or be a lower
bound. The statistics may be those of a reshaped view, as in AdaIN.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import onnx_ir as ir

from normserve.models.norms.formula import Epsilon, Formula, Kind, SquareStatistic
from normserve.models.norms.norm import NormResult, NormRoot, SpelledNorm
from normserve.models.norms.operators import centred_kind
from normserve.models.norms.terms import Term, TermTable, TrialEpsilon
from normserve.models.onnx.graph import NORM, attribute, op, operands

_MAX_DEPTH = 3
"""How many levels of a product or a sum are taken apart."""

Signed = tuple[tuple[ir.Value, bool], ...]
"""Factors or summands, each with True if it divides or is subtracted."""


def find_spelled(terms: TermTable) -> list[SpelledNorm]:
    norms: dict[ir.Node, SpelledNorm] = {}
    applications: set[ir.Node] = set()
    for node in terms.facts.editor.model.graph.all_nodes():
        if op(node) == NORM and len(operands(node)) == 5 and len(node.outputs) == 1:
            found = next(_with_computed_statistics(terms, node), None)
        elif op(node) in ("Mul", "Div") and len(operands(node)) == 2 and node.outputs:
            found = next((each for each in _applied(terms, node) if applications.isdisjoint(each.nodes)), None)
        else:
            continue
        if found is None:
            continue
        applications.add(node)
        first = norms.setdefault(found.anchor, found)
        same_graph = first.results[0].value.graph is found.results[0].value.graph
        if first is not found and same_graph and (first.input, first.formula) == (found.input, found.formula):
            first.results += found.results
            first.nodes |= found.nodes
    return list(norms.values())


def _applied(terms: TermTable, node: ir.Node) -> Iterator[SpelledNorm]:
    """The norms whose last step, the division by the root, could be this Mul or Div."""
    left, right = operands(node)
    divides = op(node) == "Div"
    for data, scale in [(left, right)] if divides else [(left, right), (right, left)]:
        for spread in terms.of(scale):
            if spread.power != (0.5 if divides else -0.5) or spread.centre not in (frozenset(), spread.reduced):
                continue
            own = tuple((value, inverted != divides) for value, inverted in spread.factors)
            for elements, factors, nodes in _numerators(terms, data, _MAX_DEPTH):
                if not _lines_up(spread, elements):
                    continue
                offsets: Signed = ()
                value, nodes = node.outputs[0], nodes | elements.nodes | spread.nodes | {node}
                if spread.centre and not elements.centre:
                    centred = None if divides or factors else _centred_afterwards(terms, node, scale, elements, spread)
                    if centred is None:
                        continue
                    value, offsets, nodes = centred[0], centred[1], nodes | centred[2]
                elif spread.centre != elements.centre:
                    continue
                gain = elements.scale / spread.scale if divides else elements.scale * spread.scale
                result = NormResult(value, 1, elements.layout, (*factors, *own), offsets)
                yield from _norm(terms, spread, gain, result, nodes)


def _lines_up(spread: Term, elements: Term) -> bool:
    """Whether the root was taken from the same tensor as the elements, and is broadcast onto the right rows."""
    if elements.base is not spread.base:
        return False
    if elements.layout.axes is None:  # a group norm that repeats its statistics to the shape of the input
        return spread.layout.axes is None and bool(elements.centre)
    return spread.layout.broadcasts_to(elements.layout)


def _numerators(terms: TermTable, value: ir.Value, depth: int) -> Iterator[tuple[Term, Signed, frozenset[ir.Node]]]:
    """Each way to read the value as elements times other factors, as in gamma · (x − mean), with its nodes."""
    yield from ((term, (), frozenset()) for term in terms.of(value) if term.is_elements)
    node = value.producer()
    if depth and node is not None and op(node) == "Mul" and len(operands(node)) == 2:
        for mine, other in (operands(node), operands(node)[::-1]):
            for term, factors, nodes in _numerators(terms, mine, depth - 1):
                yield term, (*factors, (other, False)), nodes | {node}


def _centred_afterwards(
    terms: TermTable, node: ir.Node, scale: ir.Value, elements: Term, spread: Term
) -> tuple[ir.Value, Signed, frozenset[ir.Node]] | None:
    """Matches x · scale + (beta − mean · scale), which is how Keras subtracts the mean.

    `node` is the product x · scale. Returns the sum's value, its other summands such as beta, and its nodes.
    """
    sums = [reader for reader in node.outputs[0].consumers() if op(reader) in ("Add", "Sub")]
    sums += [reader for first in sums for reader in first.outputs[0].consumers() if op(reader) in ("Add", "Sub")]
    for total in sums:
        nodes: set[ir.Node] = set()
        summands = list(_summands(terms, total.outputs[0], False, nodes, _MAX_DEPTH))
        if summands.count((node.outputs[0], False)) != 1:
            continue
        for value, subtracted in summands:
            times = value.producer()
            if times is None or op(times) != "Mul" or scale not in operands(times):
                continue
            for mean in (term for each in operands(times) if each is not scale for term in terms.of(each)):
                same = mean.is_mean and (mean.base, mean.reduced) == (spread.base, spread.reduced) and not mean.centre
                cancels = terms.same_scale(mean.scale if subtracted else -mean.scale, elements.scale, value)
                if same and cancels and mean.layout.broadcasts_to(elements.layout):
                    summands.remove((node.outputs[0], False))
                    summands.remove((value, subtracted))
                    return total.outputs[0], tuple(summands), mean.nodes | nodes | {times}
    return None


def _summands(
    terms: TermTable, value: ir.Value, negated: bool, nodes: set[ir.Node], depth: int
) -> Iterator[tuple[ir.Value, bool]]:
    """Takes a sum apart into its summands, each with True if it is subtracted. It adds the sum's nodes to `nodes`."""
    node = value.producer()
    if not depth or node is None or op(node) not in ("Add", "Sub", "Neg") or value in terms.facts.constants:
        yield value, negated
        return
    nodes.add(node)
    for index, each in enumerate(operands(node)):
        flips = op(node) == "Neg" or (op(node) == "Sub" and index == 1)
        yield from _summands(terms, each, negated != flips, nodes, depth - 1)


def _with_computed_statistics(terms: TermTable, node: ir.Node) -> Iterator[SpelledNorm]:
    """Matches a BatchNormalization that is fed its input's own mean and variance, as tf2onnx writes a layer norm."""
    x, gamma, beta, mean_value, var_value = operands(node)
    for elements, mean, var in product(terms.of(x), terms.of(mean_value), terms.of(var_value)):
        if not (elements.is_elements and mean.is_mean and var.is_mean_square) or elements.centre or var.inner:
            continue
        channel = (elements.layout.axes or ())[1:2]
        fixed = [axis for axis in channel if axis is not None and elements.layout.extents[axis] == 1]
        along_channels = all(term.layout.axes in (channel, *[(None,)] * len(fixed)) for term in (mean, var))
        same = elements.base is mean.base is var.base and mean.reduced == var.reduced == var.centre and not mean.centre
        if same and along_channels and terms.same_scale(mean.scale, elements.scale, x) and var.scale[0] > 0:
            inner = TrialEpsilon(attribute(node, "epsilon", 1e-5) / var.scale, added=True)
            spread = var.but(power=0.5, scale=np.sqrt(var.scale), inner=inner)
            result = NormResult(node.outputs[0], 1, elements.layout, ((gamma, False),), ((beta, False),), True)
            nodes = elements.nodes | mean.nodes | var.nodes | {node}
            for norm in _norm(terms, spread, elements.scale / spread.scale, result, nodes):
                norm.kind = Kind.LAYER if elements.layout.extents[0] == 1 else Kind.BATCH
                yield norm


def _norm(
    terms: TermTable, spread: Term, gain: np.ndarray, result: NormResult, nodes: frozenset[ir.Node]
) -> Iterator[SpelledNorm]:
    """Yields the norm, if it has one formula at every size of the input.

    The squares may be combined as a mean, a sum or an unbiased variance. One of these must make the gain and the
    epsilons the same in every trial.
    """
    facts, layout = terms.facts, spread.layout
    counts = facts.trial_shapes(spread.base)[:, sorted(spread.reduced)].prod(axis=1)
    count = int(counts[0]) if np.ptp(counts) == 0 else None
    if count == 1:
        return
    axes = tuple(sorted(map(layout.node_axis, spread.reduced)))
    extents = tuple(layout.extents[axis] for axis in sorted(spread.reduced, key=layout.node_axis))
    options = []
    for statistic, ratio in (
        (SquareStatistic.MEAN, np.ones_like(counts)),
        (SquareStatistic.SUM, counts),
        (SquareStatistic.UNBIASED, counts / (counts - 1)),
    ):
        root_ratio = np.sqrt(ratio)
        gains = gain * root_ratio
        inner, outer = _fixed_epsilon(spread.inner, ratio), _fixed_epsilon(spread.outer, root_ratio)
        if not _is_fixed(gains) or (spread.inner and not inner) or (spread.outer and not outer):
            continue
        formula, own_gain = Formula(axes, count, bool(spread.centre), statistic, inner, outer, extents), float(gains[0])
        root = None
        if spread.root:
            node, term = spread.root
            root_gain = term.scale / root_ratio if term.power > 0 else term.scale * root_ratio
            root = NormRoot(node.outputs[0], float(root_gain[0]), term.power < 0, term.layout)
            root = root if _is_fixed(root_gain) else None
        is_one = terms.same_scale(np.array(abs(own_gain)), 1.0, result.value)
        options.append((abs(np.log(abs(own_gain))), formula, np.sign(own_gain) if is_one else own_gain, root))
    if not options:
        return
    # If several statistics fit, the intended one is that whose gain is nearest to 1.
    _, formula, own_gain, root = min(options, key=lambda option: option[0])
    anchor = spread.root[0] if spread.root else result.value.producer()
    assert anchor is not None
    yield SpelledNorm(
        kind=_kind(terms, spread, formula, result),
        input=spread.base,
        epsilon=formula.epsilon,
        nodes=set(nodes),
        anchor=anchor,
        result=result.value,
        formula=formula,
        results=[replace(result, gain=float(own_gain))],
        root=root,
        one_pass=spread.one_pass,
    )


def _is_fixed(trials: np.ndarray) -> bool:
    return bool(np.allclose(trials, trials[0], rtol=1e-9, atol=0))


def _fixed_epsilon(bound: TrialEpsilon | None, unit: np.ndarray) -> Epsilon | None:
    """The epsilon multiplied by `unit`, if that is the same number in every trial."""
    if bound is None or not _is_fixed(trials := bound.value * unit):
        return None
    return Epsilon(float(trials[0]), bound.added)


def _kind(terms: TermTable, spread: Term, formula: Formula, result: NormResult) -> Kind:
    if formula.statistic is SquareStatistic.SUM:
        return Kind.L2
    if not formula.centred:
        return Kind.RMS
    return Kind.GROUP if result.layout.axes is None else centred_kind(formula.axes, terms.facts.shape(spread.base))
