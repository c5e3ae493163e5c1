"""Chooses the operator that computes a norm, and writes the fields of its request."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from normserve.models.norms.formula import Formula, Kind, SquareStatistic
from normserve.models.onnx.graph import op
from normserve.models.plans.extraction import Extents, NoPlan, NormReading, as_typed
from normserve.tensors import OPEN, DType

Choice = tuple[dict[str, Any], list[int]]
"""An operator with its attributes, and the axes of the data along which its gamma and beta run."""

_NEGLIGIBLE_EPSILON = 1e-12
"""For an epsilon up to this size, x / (‖x‖ + epsilon) is treated as x / max(‖x‖, epsilon)."""


def operator_fields(reading: NormReading, shape: Extents, dtype: DType) -> dict[str, Any]:
    """The request of one operator. `shape` is that of the norm's input in the model. Weights are bare arrays."""
    rank, formula, scale = len(shape), reading.formula, reading.scale
    fields: dict[str, Any]
    if formula is None:  # a batch norm or LRN
        fields, weight_axes = {"operator": reading.kind.value}, [reading.channel_axis % rank]
    elif (floor := _length_floor(reading, formula)) is not None:
        fields, weight_axes = {"operator": Kind.L2.value, "axis": formula.axes[0] % rank - rank, "epsilon": floor}, []
    else:
        # sqrt(k · mean(x²) + epsilon) = sqrt(k) · sqrt(mean(x²) + epsilon / k)
        k = _multiple_of_mean_square(formula)
        scale = scale if k == 1 else (np.ones(()) if scale is None else scale) / math.sqrt(k)
        fields, weight_axes = _statistical_operator(reading, formula, shape)
        fields["epsilon"] = as_typed(formula.inner.value / k if formula.inner else 0)

    extents = list(shape)
    for slot, weights in (("gamma", scale), ("beta", reading.shift)):
        if weights is not None:
            if (along := _along(weights, weight_axes, rank)) is None:
                raise NoPlan(
                    f"no operator of normserve has both its axes and a {slot} of the shape {list(weights.shape)}"
                )
            fields[slot] = along
            for axis, extent in zip(weight_axes, along.shape, strict=True):
                extents[axis] = extent if extent > 1 else extents[axis]
    for slot in ("gamma", "beta"):
        if slot in fields:
            if any(extents[axis] == OPEN for axis in weight_axes):
                raise NoPlan(f"its {slot} would have to be repeated along an axis whose size is dynamic")
            fields[slot] = np.broadcast_to(fields[slot], [extents[axis] for axis in weight_axes])
    fields |= {name: value for name, value in reading.attributes.items() if value is not None}
    for slot, value in fields.items():
        fields[slot] = value.astype(dtype.compute.numpy) if isinstance(value, np.ndarray) else value

    if fields.get("axis") != -rank:  # If the statistics span axis 0, it is not a batch axis, and keeps its size.
        extents[0] = OPEN
    by_channel = fields["operator"] in (Kind.BATCH, Kind.INSTANCE, Kind.GROUP)
    layout = "NHWC" if by_channel and weight_axes != [1] else "NCHW"
    return fields | {"input": {"shape": extents, "dtype": dtype.value, "layout": layout}}


def _length_floor(reading: NormReading, formula: Formula) -> float | None:
    """The epsilon of l2_normalization, if the norm is x / max(‖x‖, epsilon) along one axis, with no weights."""
    if formula.statistic is not SquareStatistic.SUM or formula.centred or len(formula.axes) > 1:
        return None
    inner, outer = formula.inner, formula.outer
    if reading.scale is not None or reading.shift is not None or (inner and outer):
        return None
    if op(reading.output.producer()) == "LpNormalization":  # It has no epsilon, but gives 0 for a row of zeros.
        return _NEGLIGIBLE_EPSILON
    if inner:
        return None if inner.added else as_typed(math.sqrt(inner.value))
    floor = as_typed(outer.value if outer else 0)
    return floor if floor <= _NEGLIGIBLE_EPSILON or (outer and not outer.added) else None


def _multiple_of_mean_square(formula: Formula) -> float:
    """The factor k by which the norm's statistic exceeds the mean square that our operators take."""
    if formula.outer or (formula.inner and not formula.inner.added):
        raise NoPlan("its epsilon is not added under the square root, as that of normserve's operator is")
    if formula.statistic is SquareStatistic.MEAN:
        return 1
    if not formula.count:
        raise NoPlan("its result depends on the length of a row, which the model leaves open")
    return formula.count if formula.statistic is SquareStatistic.SUM else formula.count / (formula.count - 1)


def _statistical_operator(reading: NormReading, formula: Formula, shape: Extents) -> Choice:
    """Chooses among layer, RMS, instance and group norm.

    The operator must take its statistics over the same axes as the norm. If several do, the best is the one that can
    take the norm's gamma and beta as they are.
    """
    rank = len(shape)
    if "groups" in reading.attributes:
        return {"operator": Kind.GROUP.value}, [reading.channel_axis % rank]
    covered = {axis % rank for axis in formula.axes}
    if len(covered) > 1 and shape[0] == 1:
        covered.discard(0)
    choices: list[Choice] = []
    last_axes = list(range(min(covered), rank))
    if all(axis in covered or shape[axis] == 1 for axis in last_axes):
        kind = Kind.LAYER if formula.centred else Kind.RMS
        choices.append(({"operator": kind.value, "axis": min(covered) - rank}, last_axes))
    for channels in (1, rank - 1) if formula.centred and rank > 2 else ():
        if covered == set(range(1, rank)) - {channels}:
            choices.append(({"operator": Kind.INSTANCE.value}, [channels]))
        elif covered == set(range(1, rank)):
            choices.append(({"operator": Kind.GROUP.value, "groups": 1}, [channels]))
    if not choices:
        raise NoPlan(f"no operator of normserve takes its statistics over axes {sorted(covered)} of {rank}")
    weights = [each for each in (reading.scale, reading.shift) if each is not None]

    def drawbacks(choice: Choice) -> tuple[bool, bool, bool]:
        found = [_along(each, choice[1], rank) for each in weights]
        must_repeat = any(each is not None and 1 in each.shape for each in found)
        return any(each is None for each in found), must_repeat, choice[0]["operator"] != reading.kind

    return min(choices, key=drawbacks)


def _along(weights: np.ndarray, axes: Collection[int], rank: int) -> np.ndarray | None:
    """The weights with only these axes of the data, or None if they vary along another."""
    if weights.ndim > rank:
        return None
    weights = weights.reshape((1,) * (rank - weights.ndim) + weights.shape)
    first = weights[tuple(slice(None) if axis in axes else slice(1) for axis in range(rank))]
    same = np.array_equal(np.broadcast_to(first, weights.shape), weights, equal_nan=True)
    return first.reshape([first.shape[axis] for axis in axes]) if same else None
