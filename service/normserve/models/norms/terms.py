"""Works out, node by node, which values are means, variances or standard deviations of which other values.

A `Term` describes a value as such a statistic of a base tensor. One value may have several descriptions: x − mean(x) is
the deviation of x, and also a tensor in its own right that a later norm may start from. So each value gets a short list
of terms, and spelled.py looks for the terms that make up a norm.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from normserve.models.norms import existing_guard, layout
from normserve.models.norms.facts import TRIALS, GraphFacts
from normserve.models.norms.formula import FLOAT16_SMALLEST_NORMAL, NO_BOUND
from normserve.models.norms.layout import AxisLayout
from normserve.models.norms.selection import Selection, equalities, is_zero, selection
from normserve.models.onnx.graph import attribute, op, operand, operands

_MAX_TERMS = 8
"""This and the next two limits keep the search linear in the size of the graph."""
_MAX_NODES = 48
_MAX_FACTORS = 3
_NEGLIGIBLE = 1e-30
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2", "GlobalAveragePool")


@dataclass(frozen=True, eq=False)
class TrialEpsilon:
    """An epsilon divided by the scale of its term, with one number for each trial (see `facts.TRIALS`)."""

    value: np.ndarray
    added: bool


@dataclass(frozen=True, eq=False)
class Term:
    """Describes a value in terms of the tensor `base`:

        scale · (mean(deviation ^ degree) ⊕ inner) ^ power · factors

    The deviation is the base, minus its mean over the axes `centre` if there are any. With no `reduced` axes, no mean
    is taken. ⊕ adds an epsilon or takes the maximum with it, and a square root may be followed by ⊕ outer.
    """

    base: ir.Value
    layout: AxisLayout
    scale: np.ndarray = field(default_factory=lambda: np.ones(TRIALS))
    """One number for each trial, since the scale may depend on dynamic dimensions, as that of a sum does."""
    centre: frozenset[int] = frozenset()
    """The axes of the mean that was subtracted from the base."""
    one_pass: bool = False
    """Whether the mean was subtracted after squaring, as in mean(x²) − mean(x)²."""
    degree: int = 1
    reduced: frozenset[int] = frozenset()
    """The axes that the mean was taken over."""
    power: float = 1
    inner: TrialEpsilon | None = None
    outer: TrialEpsilon | None = None
    root: "tuple[ir.Node, Term] | None" = None
    """The node that took the square root, and the term of its result."""
    factors: tuple[tuple[ir.Value, bool], ...] = ()
    """Other tensors such as gamma, each with True if it divides instead of multiplying."""
    nodes: frozenset[ir.Node] = frozenset()
    """The nodes that compute the value from the base."""

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return replace(self, **changes)

    @property
    def is_elements(self) -> bool:
        """Whether the value is the base or its deviation, element by element, with nothing squared or reduced."""
        return self.degree == 1 and not self.reduced

    @property
    def is_mean(self) -> bool:
        return self.degree == 1 and bool(self.reduced) and self.power == 1

    @property
    def is_mean_square(self) -> bool:
        return self.degree == 2 and bool(self.reduced) and self.power == 1


class TermTable:
    """The terms of every value in a model."""

    def __init__(self, facts: GraphFacts) -> None:
        self.facts = facts
        self._derived: dict[ir.Value, list[Term]] = {}
        self._own: dict[ir.Value, Term] = {}
        for node in facts.editor.model.graph.all_nodes():
            data = [value for value in operands(node) if value not in facts.constants]
            if not (op(node) and data and len(node.outputs) == 1 and node.inputs[0] is not None):
                continue
            try:
                with np.errstate(all="ignore"):
                    found = [term.but(nodes=term.nodes | {node}) for term in self._derive(node)]
            except (ValueError, IndexError, TypeError):  # the node has invalid axes or attributes
                continue
            found = [term for term in found if len(term.nodes) <= _MAX_NODES and np.isfinite(term.scale).all()]
            if found:
                found.sort(key=lambda term: (not term.centre, len(term.nodes)))
                self._derived[node.outputs[0]] = found[:_MAX_TERMS]
                if not found[0].reduced and not found[0].layout.steps:
                    facts.same_shape[node.outputs[0]] = facts.same_shape.get(found[0].base, found[0].base)

    def of(self, value: ir.Value | None) -> list[Term]:
        """The terms of a value, with the most informative one first. The last treats the value as a base itself."""
        if value is None or value in self.facts.constants:
            return []
        derived = self._derived.get(value, [])
        if derived and self.keeps_values(value.producer()):
            return derived
        if value not in self._own:
            self._own[value] = Term(value, AxisLayout.of(self.facts, value))
        return [*derived, self._own[value]]

    def keeps_values(self, node: ir.Node | None) -> bool:
        """Whether the node passes floats on unchanged, apart from rounding."""
        if node is None or op(node) not in ("Identity", "Cast", "CastLike"):
            return False
        return self.facts.is_float(operand(node, 0)) and self.facts.is_float(node.outputs[0])

    def same_scale(self, one: np.ndarray, other: np.ndarray | float, where: ir.Value) -> bool:
        """Whether two scales are equal, to the precision of a constant in the dtype of `where`."""
        coarse = self.facts.dtypes.get(where, ir.DataType.FLOAT).bitwidth < 32
        return bool(np.all(np.abs(one - other) <= (1e-3 if coarse else 1e-6) * np.abs(other)))

    def _derive(self, node: ir.Node) -> Iterator[Term]:
        """The terms of the node's output, from the terms of its inputs."""
        kind, first = op(node), node.inputs[0]
        if self.keeps_values(node):
            yield from self.of(first)
        elif choice := selection(node):
            yield from (term.but(nodes=term.nodes | choice.nodes) for term in self._selected(choice))
        elif kind in layout.AXIS_OPERATORS:
            for term in self.of(first):
                if not term.factors and (term.reduced or kind == "Transpose"):
                    yield term.but(layout=term.layout.after(self.facts, node))
        elif kind in _REDUCTIONS:
            source = first.producer() if first and kind in ("ReduceSumSquare", "ReduceL2") else None
            if source is not None and op(source) == "Abs":  # |x|² is x²
                terms = [term.but(nodes=term.nodes | {source}) for term in self.of(source.inputs[0])]
            else:
                terms = self.of(first)
            means = [mean for term in terms if (mean := self._reduce(term, node))]
            means += [each for mean in means for each in self._before_reshape(mean)]
            yield from filter(None, (_raised(mean, 0.5, node) if kind == "ReduceL2" else mean for mean in means))
        elif kind in ("Sqrt", "Reciprocal", "Pow"):
            exponent = {"Sqrt": 0.5, "Reciprocal": -1}.get(kind) or self.facts.scalar(operand(node, 1))
            yield from filter(None, (_raised(term, exponent, node) for term in self.of(first)))
        elif kind == "Neg":
            yield from (term.but(scale=-term.scale) for term in self.of(first))
        elif kind in ("Relu", "Abs"):  # exporters add these so that a one-pass variance cannot round to below zero
            yield from (term for term in self.of(first) if term.is_mean_square and term.scale[0] > 0)
        elif kind == "Clip":
            low, high = self.facts.bounds(node)
            if low is not None and high is not None and high > NO_BOUND:
                yield from filter(None, (self._bounded_below(term, low) for term in self.of(first)))
        elif kind == "Min" and len(operands(node)) == 2:  # Keras clips to [0, ∞] before it takes a root
            for mine, other in (operands(node), operands(node)[::-1]):
                if (self.facts.scalar(other) or 0) > NO_BOUND:
                    yield from (term for term in self.of(mine) if term.degree == 2 and term.reduced)
        elif len(node.inputs) == 2 and node.inputs[1] is not None:
            if kind in ("Mul", "Div"):
                yield from self._products(node)
            elif kind in ("Add", "Sum", "Sub", "Max"):
                yield from self._sums(node)
        if kind in ("Pow", "Mul"):
            yield from self._squares(node)

    def _bounded_below(self, term: Term, low: float) -> Term | None:
        """The term after a Clip. The bound that a repair adds against 0 / 0 is not an epsilon of the norm."""
        if term.root and low == FLOAT16_SMALLEST_NORMAL and existing_guard.find(self.facts, term.base):
            return term
        return _with_epsilon(term, 0 if low == -np.inf else low, added=False)

    def _selected(self, choice: Selection) -> Iterator[Term]:
        """The terms of a selection's result, if one branch always gives that result.

        Either the condition never changes, or one branch is 0 and is taken only where the other is 0 too.
        """
        always = self.facts.from_shapes(choice.condition)
        if always is not None and always.all() == always.any():
            yield from self.of(choice.if_true if always.all() else choice.if_false)
        elif is_zero(self.facts, choice.if_true):
            pairs = list(equalities(choice.condition))
            yield from (term for term in self.of(choice.if_false) if any(self._vanishes(term, *p) for p in pairs))

    def _vanishes(self, term: Term, one: ir.Value, other: ir.Value) -> bool:
        """Whether the term is 0 wherever `one` equals `other`.

        That holds for a deviation where a row's minimum equals its maximum, and for a root where its mean square is 0.
        """
        low, high = one.producer(), other.producer()
        if term.is_elements and low is not None and high is not None:
            of_base = operand(low, 0) is operand(high, 0) is term.base
            extremes = of_base and (op(low), op(high)) == ("ReduceMin", "ReduceMax")
            rows = (term.layout.reduce(self.facts.integers(node, "axes", 1) or [], True) for node in (low, high))
            return extremes and all(found and found[0] == term.centre for found in rows)
        negligible = not term.outer and (not term.inner or bool(term.inner.value.max() < _NEGLIGIBLE))
        squares = ((each.base, each.reduced, each.centre) for each in self.of(one) if each.is_mean_square)
        same = (term.base, term.reduced, term.centre) in squares
        return term.power == 0.5 and negligible and same and is_zero(self.facts, other)

    def _reduce(self, term: Term, node: ir.Node) -> Term | None:
        """The term of a reduction's output, given the term of its input."""
        kind, rank = op(node), len(term.layout.axes or ())
        if kind in ("ReduceSumSquare", "ReduceL2"):
            if not term.is_elements:
                return None
            term = term.but(degree=2, scale=term.scale**2)
        given = list(range(2, rank)) if kind == "GlobalAveragePool" else self.facts.integers(node, "axes", 1)
        if given is None or term.power != 1 or term.inner or (not given and attribute(node, "noop_with_empty_axes")):
            return None
        if term.reduced and term.centre == term.reduced:  # a mean of variances is not a variance
            return None
        if (not given or kind == "GlobalAveragePool") and self.facts.rank(term.base) is None:
            return None
        found = term.layout.reduce(given or list(range(rank)), bool(attribute(node, "keepdims", 1)))
        if found is None:
            return None
        axes, after = found
        self.facts.reshaped_from(term.base)  # ties the trial sizes of a reshaped base to those of its source
        count = self.facts.trial_shapes(term.base)[:, sorted(axes)].prod(axis=1)
        scale = term.scale if kind in ("ReduceMean", "GlobalAveragePool") else term.scale * count
        return term.but(reduced=term.reduced | axes, layout=after, scale=scale)

    def _before_reshape(self, mean: Term) -> Iterator[Term]:
        """Restates a statistic of a reshaped tensor as one of the tensor before the reshape.

        AdaIN needs this: it takes its statistics from a flattened view, and applies them to the original tensor.
        """
        source = self.facts.reshaped_from(mean.base)
        if source is None or mean.centre not in (frozenset(), mean.reduced):
            return
        if (found := mean.layout.before_reshape(self.facts, mean.reduced, mean.base, source)) is None:
            return
        axes, after = found
        for term in self.of(source):
            if term.reduced or term.layout.steps or term.centre not in (frozenset(), axes):
                continue
            if term.is_elements or (mean.degree == 1 and not mean.centre):
                yield term.but(
                    layout=after,
                    scale=mean.scale * term.scale**mean.degree,
                    centre=axes if mean.centre else term.centre,
                    degree=mean.degree * term.degree,
                    reduced=axes,
                    nodes=mean.nodes | term.nodes | {mean.base.producer()},
                )

    def _squares(self, node: ir.Node) -> Iterator[Term]:
        """The terms of x · x and of Pow(x, 2)."""
        sides = operands(node)
        if op(node) == "Pow":
            sides = [sides[0]] * 2 if self.facts.scalar(operand(node, 1)) == 2 else []
        if len(sides) != 2:
            return
        absolute = sides[0].producer()
        extra: set[ir.Node] = set()
        if sides[0] is sides[1] and absolute is not None and op(absolute) == "Abs":
            sides, extra = operands(absolute) * 2, {absolute}
        for one, other in product(self.of(sides[0]), self.of(sides[1])):
            alike = (one.base, one.centre, one.reduced) == (other.base, other.centre, other.reduced)
            if not alike or one.layout.axes != other.layout.axes or one.factors or other.factors:
                continue
            both = one.but(scale=one.scale * other.scale, nodes=one.nodes | other.nodes | extra)
            if one.is_elements and other.is_elements:
                yield both.but(degree=2)
            elif one.is_mean and other.is_mean:
                yield both.but(power=2)
            elif one is other and one.power == 0.5 and not one.outer:
                yield both.but(power=1, root=None)

    def _products(self, node: ir.Node) -> Iterator[Term]:
        """The terms of a Mul or a Div, whose other operand is a number or a factor such as gamma."""
        left, right = operands(node)
        for mine, other, divides_mine, divides_other in (
            (left, right, False, op(node) == "Div"),
            (right, left, op(node) == "Div", False),
        ):
            terms = self.of(mine)
            if divides_mine:
                terms = [inverse for term in terms if (inverse := _raised(term, -1, node))]
            number = self._number(other, any(term.reduced for term in terms)) if terms else None
            for term in terms:
                if number is not None:
                    yield term.but(scale=term.scale / number if divides_other else term.scale * number)
                elif term.root and len(term.factors) < _MAX_FACTORS:
                    yield term.but(factors=(*term.factors, (other, divides_other)))

    def _number(self, value: ir.Value, may_count: bool) -> np.ndarray | None:
        """The value in each trial, if it is a single number that does not depend on the data.

        With `may_count`, it may be computed from shapes, as the length of a row is.
        """
        if (number := self.facts.scalar(value)) is not None:
            return np.full(TRIALS, number) if number else None
        found = self.facts.from_shapes(value) if may_count else None
        return found[:, 0] if found is not None and found.shape[1] == 1 else None

    def _sums(self, node: ir.Node) -> Iterator[Term]:
        """The terms of an Add, Sub or Max that applies an epsilon or subtracts a mean."""
        left, right = operands(node)
        sign = -1 if op(node) == "Sub" else 1
        for mine, other in ((left, right), (right, left))[: 1 if op(node) == "Sub" else 2]:
            for term in self.of(mine):
                if term.degree == 2 and term.reduced and (found := self._epsilon(term, other)):
                    number, nodes = found
                    result = _with_epsilon(term, sign * number, added=op(node) != "Max")
                    yield from [result.but(nodes=result.nodes | nodes)] if result else []
        if op(node) == "Max":
            return
        for one, two in product(self.of(left), [term.but(scale=sign * term.scale) for term in self.of(right)]):
            yield from filter(None, (self._subtract_mean(one, two, node), self._subtract_mean(two, one, node)))

    def _epsilon(self, term: Term, value: ir.Value) -> tuple[float, set[ir.Node]] | None:
        """Reads `value` as an epsilon: a constant, or the per-row epsilon of an earlier repair and its nodes."""
        if (number := self.facts.fixed_value(value)) is not None and number.size == 1:
            return float(number.item()), set()
        found = existing_guard.find(self.facts, term.base)
        return existing_guard.varying_epsilon(self.facts, value, found) if found else None

    def _subtract_mean(self, term: Term, mean: Term, node: ir.Node) -> Term | None:
        """The term of `term + mean`, if that is x − mean(x) or the variance mean(x²) − mean(x)².

        The scale of `mean` carries the minus sign.
        """
        if mean.degree != 1 or not mean.reduced or not self.same_scale(term.scale, -mean.scale, node.outputs[0]):
            return None
        nodes = term.nodes | mean.nodes
        if (
            term.is_elements
            and mean.is_mean
            and term.centre == mean.centre
            and term.centre in (frozenset(), mean.reduced)
        ):
            if term.base is mean.base and mean.layout.broadcasts_to(term.layout):
                return term.but(centre=mean.reduced, nodes=nodes)
            if mean.layout.axes is None and not term.nodes and _reshapes(mean.base, term.base):
                # Flax's group norm takes the mean of a reshaped input, and repeats it to the input's own shape.
                return Term(mean.base, mean.layout, term.scale, centre=mean.reduced, nodes=nodes)
        alike = (term.base, term.reduced, term.centre) == (mean.base, mean.reduced, mean.centre)
        if term.is_mean_square and mean.power == 2 and alike and not term.inner and term.layout.same(mean.layout):
            variance = term.but(centre=term.reduced, one_pass=not term.centre, nodes=nodes)
            return variance if term.centre in (frozenset(), term.reduced) else None
        return None


def _reshapes(value: ir.Value, source: ir.Value) -> bool:
    node = value.producer()
    return node is not None and op(node) == "Reshape" and node.inputs[0] is source


def _raised(term: Term, exponent: float | None, node: ir.Node) -> Term | None:
    """The term of a mean square after a reciprocal, a square root or an inverse square root."""
    if exponent is None or term.degree != 2 or not term.reduced:
        return None
    if exponent == -1:
        factors = tuple((value, not divides) for value, divides in term.factors)
        return term.but(power=-term.power, scale=1 / term.scale, factors=factors)
    if abs(exponent) != 0.5 or abs(term.power) != 1 or term.scale[0] < 0:
        return None
    result = term.but(power=term.power * exponent, scale=term.scale**exponent)
    return result.but(root=(node, result))


def _with_epsilon(term: Term, epsilon: float, added: bool) -> Term | None:
    """The term after an epsilon is applied: inside the root for a mean square, and outside it for a root."""
    if term.degree != 2 or not term.reduced or term.factors or term.scale[0] < 0 or not 0 <= epsilon < np.inf:
        return None
    if epsilon == 0 and not added and term.power > 0:
        return term
    bound = TrialEpsilon(epsilon / term.scale, added)
    if term.power == 1 and not term.inner:
        return term.but(inner=bound)
    return term.but(outer=bound) if term.power == 0.5 and not term.outer else None
