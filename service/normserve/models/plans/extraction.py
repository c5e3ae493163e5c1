"""Reads from the graph what a plan needs of a norm: where it begins and ends, and its weights.

The constants that are applied after the division by sqrt(variance + epsilon) are merged into one scale and one shift.
The result, a `NormReading`, is only one interpretation of the nodes, which `check.py` accepts or rejects by running
them.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from normserve.models.norms import operators as forms
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.formula import Formula, Kind
from normserve.models.norms.norm import Norm, OperatorNorm, SpelledBatchNorm, SpelledNorm
from normserve.models.onnx.graph import attribute, op, operand, operands, readers

Extents = tuple[int, ...]
"""A shape in which -1 is an open extent."""

_CASTS = ("Cast", "CastLike", "Identity")


class NoPlan(Exception):
    """Why a norm gets no plan. The message is about the norm, as in "its gamma is computed at run time"."""


@dataclass(frozen=True)
class NormReading:
    """output = normalize(input + bias + residual) · scale + shift. The arrays broadcast over the output."""

    kind: Kind
    input: ir.Value
    output: ir.Value
    formula: Formula | None = None
    scale: np.ndarray | None = None
    shift: np.ndarray | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    """Fields of the request that need no more translation, such as a group count or a batch norm's mean."""
    channel_axis: int = 1
    residual: ir.Value | None = None
    bias: np.ndarray | None = None
    sum_output: ir.Value | None = None
    """The tensor in which the model's node also gives input + bias + residual, if it does."""

    def times(self, factor: np.ndarray) -> "NormReading":
        scale, shift = factor if self.scale is None else self.scale * factor, self.shift
        return replace(self, scale=scale, shift=None if shift is None else shift * factor)

    def plus(self, offset: np.ndarray) -> "NormReading":
        return replace(self, shift=offset if self.shift is None else self.shift + offset)


class NormReader:
    def __init__(self, facts: GraphFacts, shape_of: Callable[[ir.Value], Extents]) -> None:
        """`shape_of` raises NoPlan for a tensor whose rank cannot be found."""
        self._facts, self._shape_of = facts, shape_of

    def readings(self, norm: Norm) -> Iterator[NormReading]:
        """The ways to read the norm, starting with the one that covers the most of its nodes."""
        if isinstance(norm, OperatorNorm):
            reading = self._operator(norm)
        elif isinstance(norm, SpelledNorm):
            reading = self._with_later_weights(self._spelled(norm))
        else:
            assert isinstance(norm, SpelledBatchNorm)
            reading = self._frozen_batch_norm(norm)
        with suppress(NoPlan, ValueError):
            yield self._outside_reshapes(reading)
        if norm.kind is not Kind.GROUP or "groups" in reading.attributes:
            yield reading
        else:
            raise NoPlan("it is a group norm whose reshapes could not be followed")

    def _constant(self, value: ir.Value, role: str) -> np.ndarray:
        if value not in self._facts.constants:
            raise NoPlan(f"its {role} is computed at run time")
        return self._facts.constants.read(value).astype(np.float64)

    def _operand(self, node: ir.Node, index: int | None, role: str) -> np.ndarray | None:
        value = None if index is None else operand(node, index)
        return None if value is None else self._constant(value, role)

    def _along_channels(self, vector: np.ndarray | None, value: ir.Value, axis: int = 1) -> np.ndarray | None:
        rank = len(self._shape_of(value))
        return None if vector is None else vector.reshape(-1, *[1] * (rank - 1 - axis % rank))

    def _operator(self, norm: OperatorNorm) -> NormReading:
        form, node = norm.operator, norm.anchor
        reading = NormReading(form.kind, norm.input, norm.result, _unguarded(norm))
        if isinstance(form, forms.EmbedLayerNorm | forms.SkipGroupNorm):
            raise NoPlan(f"its node, {node.op_type}, also does work that no operator of normserve does")
        if isinstance(form, forms.LocalResponseNorm):
            size = attribute(node, "size")
            attributes = {"size": size, "even_window": None if size % 2 else "high"}
            for ours, theirs, default in (("alpha", "alpha", 1e-4), ("beta", "beta", 0.75), ("kappa", "bias", 1.0)):
                attributes[ours] = as_typed(attribute(node, theirs, default))
            return replace(reading, attributes=attributes)
        is_batch_norm = isinstance(form, forms.BatchNorm)
        gamma = self._operand(node, 1 if is_batch_norm else form.gamma, "gamma")
        beta = self._operand(node, 2 if is_batch_norm else form.beta, "beta")
        if isinstance(form, forms.BatchNorm):
            if form.is_training or not attribute(node, "spatial", 1):
                raise NoPlan("it is in training mode" if form.is_training else "it has statistics for each position")
            statistics = {"mean": self._operand(node, 3, "mean"), "var": self._operand(node, 4, "variance")}
            reading = replace(reading, attributes=statistics | {"epsilon": as_typed(norm.epsilon or 0)})
        elif isinstance(form, forms.SkipLayerNorm):
            bias, total = self._operand(node, form.bias, "bias"), dict(enumerate(node.outputs)).get(form.sum_output)
            reading = replace(reading, residual=node.inputs[1], bias=bias, sum_output=total)
        elif isinstance(form, forms.GroupNorm):
            axis = -1 if getattr(form, "channels_last", False) else 1
            attributes = {"groups": form.groups, "activation": "swish" if attribute(node, "activation") else None}
            reading = replace(reading, attributes=attributes, channel_axis=axis)
            channels = self._shape_of(norm.input)[axis]
            gamma, beta = (_repeated(each, channels) for each in (gamma, beta))
        if is_batch_norm or isinstance(form, forms.InstanceNorm):
            gamma, beta = (self._along_channels(each, norm.input, reading.channel_axis) for each in (gamma, beta))
        return replace(reading, scale=gamma, shift=beta)

    def _spelled(self, norm: SpelledNorm) -> NormReading:
        if len(norm.results) > 1:
            raise NoPlan("several nodes normalize with its statistics")
        (result,), data, formula = norm.results, norm.input, _unguarded(norm)
        assert formula is not None
        if result.layout.steps and result.layout.axes:
            # The norm works on a transposed input, so the plan takes the transposed tensor.
            last = result.layout.steps[-1]
            if not isinstance(last, ir.Node) or op(last) != "Transpose":
                raise NoPlan("its result has another shape than its input")
            axes = (result.layout.axes.index(axis % len(result.layout.axes)) for axis in formula.axes)
            data, formula = last.outputs[0], replace(formula, axes=tuple(axes))
        reading = NormReading(norm.kind, data, result.value, formula)
        reading = reading if result.gain == 1 else reading.times(np.array(result.gain))

        def weights(value: ir.Value, role: str) -> Any:
            array = self._constant(value, role)
            return self._along_channels(array, data) if result.by_channel else array

        for value, divides in result.factors:
            reading = reading.times(weights(value, "gamma") ** (-1 if divides else 1))
        for value, subtracted in result.offsets:
            reading = reading.plus(weights(value, "beta") * (-1 if subtracted else 1))
        return reading

    def _frozen_batch_norm(self, norm: SpelledBatchNorm) -> NormReading:
        """Reads a batch norm that is written as arithmetic with constants, such as torchvision's FrozenBatchNorm2d.

        The nodes multiply the data by gamma / sqrt(var + epsilon), so gamma is that product times the square root.
        """
        radicand = operands(norm.anchor)[0]
        total = radicand.producer()
        stored = [radicand] if norm.epsilon is None or total is None else operands(total)
        var = max((self._constant(each, "variance") for each in stored), key=np.size).ravel()
        reading, mean = NormReading(Kind.BATCH, norm.input, norm.input), np.zeros(var.size)
        while node := next((each for each, _ in readers(reading.output) if each in norm.nodes), None):
            if op(node) == "Sub" and reading.scale is None:
                mean = self._constant(operands(node)[1], "mean").ravel()
                reading = replace(reading, output=node.outputs[0])
            elif extended := self._through(node, reading):
                reading = extended
            else:
                raise NoPlan("its weights are computed at run time")
        scale, epsilon = reading.scale, as_typed(norm.epsilon or 0)
        if scale is None or scale.size != var.size:
            raise NoPlan("it has no single scale for each channel")
        with np.errstate(invalid="ignore"):
            gamma = scale * np.sqrt(var + epsilon).reshape(scale.shape)
        attributes = {"mean": mean, "var": var, "epsilon": epsilon}
        return replace(reading, scale=gamma, attributes=attributes, channel_axis=-1 if scale.shape[-1] > 1 else 1)

    def _through(self, node: ir.Node, reading: NormReading) -> NormReading | None:
        """The reading extended by `node`, if that is a cast, or arithmetic with a constant."""
        extended = replace(reading, output=node.outputs[0])
        if op(node) in _CASTS:
            return extended if self._facts.is_float(extended.output) else None
        others = [each for each in operands(node) if each is not reading.output]
        if op(node) not in ("Mul", "Div", "Add") or len(others) != 1 or others[0] not in self._facts.constants:
            return None
        constant = self._constant(others[0], "weights")
        if op(node) == "Div":
            return extended.times(1 / constant) if node.inputs[1] is others[0] else None
        return extended.times(constant) if op(node) == "Mul" else extended.plus(constant)

    def _with_later_weights(self, reading: NormReading) -> NormReading:
        """Extends the reading by a Mul by gamma and then an Add of beta, if they follow, and by casts among them."""
        wanted = [] if reading.shift is not None and reading.shift.any() else ["Mul", "Add"]
        while (node := _only_reader(reading.output)) and op(node) in (*wanted, *_CASTS):
            extended = self._through(node, reading)
            if extended is None:
                break
            if op(node) in wanted:
                # A constant that is larger than gamma, such as a position embedding, belongs to the next layer.
                sizes = [each.size for each in (extended.scale, extended.shift) if each is not None]
                if reading.scale is not None and 1 < reading.scale.size < max(sizes):
                    break
                wanted = wanted[wanted.index(op(node)) + 1 :]
            reading = extended
        return reading

    def _outside_reshapes(self, inner: NormReading) -> NormReading:
        """Reads Reshape, norm, Reshape as one group norm or layer norm of the tensor before the first Reshape.

        PyTorch exports a group norm that way, and tf2onnx a layer norm. Gamma and beta follow the second reshape.
        """
        there, back = inner.input.producer(), _only_reader(inner.output)
        if there is None or op(there) != "Reshape" or inner.formula is None or not inner.formula.centred:
            raise NoPlan
        if back is None or op(back) != "Reshape" or inner.attributes:
            raise NoPlan
        data = operands(there)[0]
        outer, rows = self._shape_of(data), self._shape_of(inner.input)
        reading = replace(inner, input=data, output=back.outputs[0], scale=None, shift=None)
        covered = {axis % len(rows) for axis in inner.formula.axes}
        kept = [axis for axis in range(1, len(rows)) if axis not in covered]
        if len(kept) == 1 and 0 not in covered and (groups := rows[kept[0]]) > 0:
            axis = 1 if kept == [1] else -1
            reading = replace(reading, kind=Kind.GROUP, attributes={"groups": groups}, channel_axis=axis)
        elif inner.formula.count in (outer[-1], None):
            axis = -1
            reading = replace(reading, kind=Kind.LAYER, formula=replace(inner.formula, axes=(-1,)))
        else:
            raise NoPlan

        def outside(weights: np.ndarray | None, neutral: int) -> np.ndarray | None:
            if weights is None or (weights == neutral).all():
                return None
            return self._along_channels(_repeated(weights, outer[axis]), data, axis)

        return self._with_later_weights(replace(reading, scale=outside(inner.scale, 1), shift=outside(inner.shift, 0)))


def as_typed(number: float) -> float:
    """The number that was typed before ONNX stored it as float32: 1e-05, and not 9.999999747378752e-06."""
    return float(str(np.float32(number)))


def _unguarded(norm: Norm) -> Formula | None:
    """The norm's formula in terms of `norm.input`.

    `repair` may have put a guard after that tensor, which rescales it so that its squares fit in float16. The epsilon
    in the model was then scaled to match, and this undoes that.
    """
    formula = norm.formula
    if norm.guard is None or formula is None or not formula.epsilon or not norm.epsilon:
        return formula
    ratio = norm.epsilon / formula.epsilon
    is_inner = formula.inner is not None and formula.inner.value == formula.epsilon
    return formula.for_input_times(ratio**0.5 if is_inner else ratio)


def _only_reader(value: ir.Value) -> ir.Node | None:
    found = {node for node, _ in readers(value)}
    return found.pop() if len(found) == 1 and not value.is_graph_output() else None


def _repeated(weights: np.ndarray | None, channels: int) -> np.ndarray | None:
    """Weights with one value for each group, or for each channel, as one value for each channel."""
    return None if weights is None else np.repeat(weights.ravel(), max(1, channels // weights.size))
