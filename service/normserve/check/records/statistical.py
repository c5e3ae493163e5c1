"""The records of the norms that compute their statistics from the input: layer, RMS, L2, instance and group."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from normserve.check.bound import ADDEND_ERROR, PRODUCT_ERROR, ErrorTerms, dequantization_offset, roundoff, sum_error
from normserve.check.conventions import Convention
from normserve.check.mistakes import Mistake, layout_mistakes, parameter_mistakes
from normserve.check.recipes import Recipe, Values, matrix_recipes
from normserve.check.records.base import OperatorRecord, Settings
from normserve.check.statistical_mistakes import (
    Grouping,
    axis_mistakes,
    channel_grouping_mistakes,
    standardize,
    statistic_mistakes,
)
from normserve.check.values import TALLEST_SPIKE, Sampler
from normserve.kernels import Statistic
from normserve.operators.base import Arrays
from normserve.operators.group_normalization import GroupNormalization
from normserve.operators.instance_normalization import InstanceNormalization
from normserve.operators.l2_normalization import L2Normalization
from normserve.operators.statistical import OverLastAxes, Statistical
from normserve.tensors import Descriptor, DType, Layout, Shape

StatisticalT = TypeVar("StatisticalT", bound=Statistical)


class StatisticalRecord(OperatorRecord[StatisticalT]):
    """What these norms have in common. A row is a set of elements that share a statistic."""

    extra_values = (Values.SPIKES, Values.NEAR_EPSILON, Values.LARGE_MEAN, Values.EXTREMES)

    @property
    def statistic(self) -> Statistic:
        return self.operator.statistic

    def grouping(self, shape: Shape, layout: Layout) -> Grouping:
        return Grouping(self.operator.view(Descriptor(shape, layout=layout)), (1, 3))

    def width(self, recipe: Recipe, layout: Layout) -> int:
        return recipe.group_size * recipe.height * recipe.width

    def divisor_count(self, values: Arrays, layout: Layout) -> int:
        return values["input"].size // self.grouping(values["input"].shape, layout).length

    def draw(self, sampler: Sampler) -> dict[str, np.ndarray]:
        grouping, kind = self.grouping(sampler.shape, sampler.data.layout), sampler.recipe.values
        count, length = sampler.data.size // grouping.length, grouping.length
        rows = sampler.noise((count, length))
        if kind is Values.NOISE:
            # Values grow along the row, and some rows start or end with a spike. So no part of a row has the same
            # statistics as the whole row, and a kernel that skips a part gets a wrong result.
            rows *= 0.6 + 0.8 * np.arange(length) / length
            spike = min(math.sqrt(length) / 2, TALLEST_SPIKE) + 1
            rows[1::3, -1], rows[2::3, 0] = spike, -spike
        elif kind is Values.SPIKES:
            rows[_spike_positions(count, length)] = 4 * TALLEST_SPIKE
        if self.statistic is Statistic.VARIANCE and length > 4:
            # Some sound kernels subtract a row's first value to keep their sums small, so it must not be an outlier.
            rows[:, 1] = np.where(np.abs(rows[:, 0]) > np.abs(rows[:, 1]), rows[:, 0], rows[:, 1])
            rows[:, 0] = rows[:, 1:].mean(axis=1) + sampler.signed(count, 0.2, 0.4)
        if length > 1:
            rows -= rows.mean(axis=1, keepdims=True)
            rows /= np.sqrt(np.square(rows).mean(axis=1, keepdims=True))

        mean, deviation = self._means_and_deviations(sampler, count, length)
        rows = mean[:, None] + deviation[:, None] * rows
        if kind is Values.ZEROS:
            rows[::3], rows[1::3, ::2] = 0, 0
        elif kind is Values.EXTREMES:
            # Most of a row is at one end of the integer range, so that its sum of squares needs more than 32 bits.
            is_high = sampler.random.random_sample(rows.shape) < np.resize([0.9, 0.1], (count, 1))
            rows = sampler.pixel_range()[is_high.astype(int)]
        parameters = sampler.gamma_and_beta(self.parameter_shape(sampler.recipe))
        return {"input": grouping.from_rows(rows, sampler.shape), **parameters}

    def _means_and_deviations(self, sampler: Sampler, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        return sampler.means_and_deviations(count, math.sqrt(self.operator.epsilon))

    def error_terms(self, values: Arrays, data: Descriptor, compute: DType) -> dict[str, ErrorTerms]:
        operator, layout, u, offset = self.operator, data.layout, roundoff(compute), dequantization_offset(data)
        shape, grouping = data.shape, self.grouping(data.shape, layout)
        rows, length = grouping.to_rows(values["input"]), grouping.length
        is_norm = self.statistic is Statistic.NORM
        floor = operator.epsilon if is_norm else math.sqrt(operator.epsilon)
        # Scaling a row by a power of 2 changes no rounding, and keeps its squares in range.
        exponent = np.frexp(np.maximum(np.abs(rows).max(axis=1, keepdims=True), floor))[1]
        rows, floor_squared = np.ldexp(rows, -exponent), np.square(np.ldexp(floor, -exponent))
        input_error = np.ldexp(ADDEND_ERROR * u * offset, -exponent)

        if self.statistic is Statistic.VARIANCE:
            mean = rows.mean(axis=1, keepdims=True)
            # The term 2u · |mean| allows the sum to be multiplied by a rounded 1 / n.
            mean_error = sum_error(rows, compute) / length + 2 * u * np.abs(mean) + input_error
            centring_error = mean_error + ADDEND_ERROR * u * (np.abs(rows) + np.abs(mean))
            rows -= mean
        else:
            mean, mean_error, centring_error = 0.0, input_error, input_error
        squares, count = np.square(rows), 1 if is_norm else length
        power = squares.sum(axis=1, keepdims=True) / count
        # A mean that is off by e adds e² to a two-pass variance, and up to about e · deviation to Welford's.
        power_error = sum_error(squares, compute) / count + mean_error * (mean_error + np.sqrt(power * length / count))
        del squares
        radicand = np.maximum(power, floor_squared) if is_norm else power + floor_squared
        reciprocal = 1 / np.sqrt(radicand)
        rows *= reciprocal
        error = np.abs(rows) * (PRODUCT_ERROR * u + power_error / (2 * radicand)) + centring_error * reciprocal

        gamma = operator.scale(values, layout)
        shift = np.asarray(operator.shift(values, layout)) if "beta" in values else None
        shift_error = 0 if shift is None else ADDEND_ERROR * u * np.abs(shift)
        error = grouping.from_rows(error, shape) * np.abs(gamma) + shift_error
        terms = ErrorTerms(grouping.from_rows(rows, shape) * gamma, error, shift, np.maximum(1, np.abs(gamma)))
        if data.dtype.itemsize == 2 and self.statistic is Statistic.VARIANCE:
            # A kernel may store the mean in the half type, as long as the mean is no larger than the deviation.
            harmless = np.broadcast_to(np.minimum(np.abs(mean) * reciprocal, 1), rows.shape)
            terms = replace(terms, mean=grouping.from_rows(harmless, shape) * np.abs(gamma))
        return {"output": terms}

    def mistakes(self, values: Arrays, layout: Layout) -> Iterator[Mistake]:
        data = values["input"]
        yield from statistic_mistakes(self.statistic, self.operator.epsilon, self.grouping(data.shape, layout).length)
        yield from parameter_mistakes(values)
        yield from self._axis_mistakes(data.ndim, layout)
        yield from super().mistakes(values, layout)

    def _axis_mistakes(self, rank: int, layout: Layout) -> Iterator[Mistake]:
        yield from channel_grouping_mistakes(rank, layout)
        yield from layout_mistakes(layout)

    def wrong_outputs(self, values: Arrays, layout: Layout, **formula: Any) -> Arrays:
        operator, data, regroup = self.operator, values["input"], formula.pop("regroup", None)
        grouping = regroup(data.shape, self.grouping) if regroup else self.grouping(data.shape, layout)
        rows = standardize(grouping.to_rows(data), self.statistic, operator.epsilon, **formula)
        scaled = grouping.from_rows(rows, data.shape) * operator.scale(values, layout)
        return {"output": operator.applied.reference(scaled + operator.shift(values, layout))}


def _spike_positions(count: int, length: int) -> np.ndarray:
    """A mask that gives each position a spike in some row. Very long rows get spikes only around the powers of 2."""
    positions = np.arange(length)
    if length <= 16 * count:
        return positions % max(count, 2) == np.arange(count)[:, None]
    edges = [edge - side for edge in (2**power for power in range(2, 17)) for side in (1, 0) if edge < length]
    return positions == np.resize([0, length - 1, *reversed(edges)], count)[:, None]


class InstanceRecord(StatisticalRecord[InstanceNormalization]):
    def recipes(self, settings: Settings) -> Iterator[Recipe]:
        return (recipe.with_groups(1) for recipe in super().recipes(settings))

    def suits(self, recipe: Recipe, settings: Settings) -> bool:
        return recipe.height * recipe.width > 1  # PyTorch refuses a statistic of a single value.

    def width(self, recipe: Recipe, layout: Layout) -> int:
        return recipe.height * recipe.width


class GroupRecord(StatisticalRecord[GroupNormalization]):
    @classmethod
    def attributes(cls, recipe: Recipe, index: int, settings: Settings) -> dict[str, float]:
        return super().attributes(recipe, index, settings) | {"groups": recipe.groups}

    def recipes(self, settings: Settings) -> Iterator[Recipe]:
        for recipe in super().recipes(settings):
            yield recipe.with_groups(self.operator.groups) if "groups" in settings else recipe

    def suits(self, recipe: Recipe, settings: Settings) -> bool:
        return recipe.group_size * recipe.height * recipe.width > 1  # PyTorch refuses a statistic of a single value.

    def extents(self, recipe: Recipe) -> dict[str, int]:
        return super().extents(recipe) | {
            "channels per group": recipe.group_size,
            "values per group": recipe.group_size * recipe.height * recipe.width,
        }

    def mistakes(self, values: Arrays, layout: Layout) -> Iterator[Mistake]:
        yield from super().mistakes(values, layout)
        present = tuple(slot for slot in ("gamma", "beta") if slot in values)
        for slots in dict.fromkeys([present, *zip(present)] if present else []):
            for by_number, words in ((True, "the group's number"), (False, "the group's first channel")):
                message = f"The result fits {' and '.join(slots)} indexed by {words}; each channel has its own."
                yield Mistake("parameters_per_group", message, formula={"per_group": (slots, by_number)})

    def wrong_outputs(self, values: Arrays, layout: Layout, **formula: Any) -> Arrays:
        slots, by_number = formula.pop("per_group", ((), False))
        for slot in slots:
            size = len(values[slot]) // self.operator.groups
            values = {**values, slot: values[slot][np.arange(len(values[slot])) // size * (1 if by_number else size)]}
        return super().wrong_outputs(values, layout, **formula)


class MatrixRecord(StatisticalRecord[OverLastAxes | L2Normalization]):
    """Layer and RMS norms, whose cases are matrices of shape `[rows, width]`."""

    is_feature_map = False

    def recipes(self, settings: Settings) -> Iterator[Recipe]:
        return matrix_recipes()

    def suits(self, recipe: Recipe, settings: Settings) -> bool:
        return recipe.width > 1 or bool(settings.get("epsilon", 1))  # Without epsilon, one value can give 0 / 0.

    def aligned_extent(self, layout: Layout) -> str:
        return "width"

    def shape(self, recipe: Recipe, layout: Layout) -> Shape:
        return recipe.shape or (recipe.items, recipe.width)

    def recipe_of(self, shape: Shape, layout: Layout, settings: Settings) -> Recipe:
        return Recipe("", math.prod(shape[:-1]), shape[-1], shape=shape)

    def conventions(self) -> set[Convention]:
        if self.mixes_items(2):
            return super().conventions() - {Convention.EMPTY, Convention.BATCH_INVARIANCE}
        # At a higher rank, an axis that counts from the start would no longer be the last one.
        return set(Convention) if self.operator.axis == -1 else super().conventions()

    def parameter_shape(self, recipe: Recipe) -> Shape:
        return self.shape(recipe, Layout.NCHW)[self.operator.axis :]

    def extents(self, recipe: Recipe) -> dict[str, int]:
        return {"widths": recipe.width, "row counts": recipe.items}

    def _axis_mistakes(self, rank: int, layout: Layout) -> Iterator[Mistake]:
        return axis_mistakes(rank)

    def mixes_items(self, rank: int) -> bool:
        return self.operator.axis % rank == 0


class L2Record(MatrixRecord):
    """An L2 norm has the same matrices, but its epsilon is a lower limit on the length of a row."""

    epsilon_power = 1

    @classmethod
    def attributes(cls, recipe: Recipe, index: int, settings: Settings) -> dict[str, float]:
        by_level = {Values.NEAR_EPSILON: (0.02, 0.05, 0.5, 4.0), Values.ZEROS: (1e-6,)}.get(recipe.values)
        return {"epsilon": by_level[recipe.level] if by_level else 1e-12}

    def shape(self, recipe: Recipe, layout: Layout) -> Shape:
        return recipe.shape or (recipe.items, recipe.width)[:: -1 if self.operator.axis in (0, -2) else 1]

    def recipe_of(self, shape: Shape, layout: Layout, settings: Settings) -> Recipe:
        length = shape[self.operator.axis % len(shape)]
        return Recipe("", math.prod(shape) // length, length, shape=shape)

    def parameter_shape(self, recipe: Recipe) -> Shape:
        return (0,)  # An L2 norm has no parameters.

    def _means_and_deviations(self, sampler: Sampler, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        # A sound kernel may round a length, or its reciprocal, to float16. Within these limits both stay precise.
        limits = (2.0**-18, 500) if sampler.dtype is DType.FLOAT16 else None
        return sampler.means_and_deviations(count, self.operator.epsilon, length, limits)
