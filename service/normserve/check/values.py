"""The values of a case, in float64, chosen so that each term of the formula and each position decides some result.

They come from a generator whose stream NumPy has frozen, through operations that IEEE 754 defines exactly (no
logarithm or power), so they are the same on every machine.
"""

import math
from dataclasses import dataclass

import numpy as np

from normserve.check.recipes import Recipe, Values
from normserve.kernels import Statistic
from normserve.operators.base import Activated, Operator, along_channels
from normserve.operators.batch_normalization import BatchNormalization
from normserve.operators.fuse_batch_normalization import FuseBatchNormalization
from normserve.operators.image_normalization import ImageNormalization
from normserve.operators.l2_normalization import L2Normalization
from normserve.operators.local_response_normalization import LocalResponseNormalization
from normserve.operators.statistical import OverLastAxes, Statistical
from normserve.tensors import Descriptor, DType, Shape

# Pairs of a mean and a deviation. A half type has too few digits for more: its rows differ only in the last place.
_LARGE_MEANS = {
    DType.FLOAT32: ((100, 0.5), (1000, 1), (-1000, 1), (10_000, 1)),
    DType.FLOAT64: ((1e4, 0.5), (1e6, 1), (-1e7, 1), (1e8, 1)),
    DType.FLOAT16: ((50, 0.05), (200, 0.12), (-100, 0.06), (240, 0.06)),
    DType.BFLOAT16: ((100, 0.25), (240, 0.3), (-1000, 1), (1000, 1)),
}
# Deviations. Squares overflow float16 from 256 up, and values from 65,504; none of these squares leaves float32.
_Sizes = dict[DType | None, tuple[float, ...]]
_LARGE: _Sizes = {DType.FLOAT16: (300, 1500, 4000), None: (2000, 1e6, 1e12)}
_TINY: _Sizes = {DType.FLOAT16: (2e-4, 1e-4), None: (1e-6, 1e-12)}
_AROUND_EPSILON = (1, 4, 0.25, 2, 0.5, 8, 1.5, 0.125, 3, 0.75, 16, 1)
"""Deviations of successive rows or channels, in units of the one at which epsilon halves the divisor's square."""
_HALF_L2_DEVIATIONS = (2.0**-18, 500)
"""A sound kernel may round a length, or its reciprocal, to float16. Between these deviations both keep digits."""
_USUAL_ROOTS = (0, 0, 1e-4, 2e-3)
"""By level, the least divisor of a case near epsilon. Where epsilon is tiny, these measure a usual one in its place."""
_INTEGER_DEVIATION = 32
"""In steps: the widest rows then reach both ends of the range."""
_TALLEST_SPIKE = 64
"""In deviations: a twenty-fifth of the squares of the longest row, and yet its own square fits float16."""


@dataclass(frozen=True)
class Draw:
    """Draws the tensors of one case."""

    random: np.random.RandomState
    operator: Operator
    recipe: Recipe
    data: Descriptor

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    def tensors(self, with_residual: bool) -> dict[str, np.ndarray]:
        """Every parameter that the operator can take, so that leaving one out does not change the others."""
        tensors = self._without_residual()
        if with_residual:
            # The sum keeps the values that were drawn. With a share of a half to 1 the addition is even exact.
            is_hard = self.recipe.values.hard
            total = self.dtype.round(tensors["input"]).astype(np.float64) if is_hard else tensors["input"]
            shares = self._uniform(0.5, 1, self.shape) if is_hard else self._uniform(-1, 2, self.shape)
            residual = self.dtype.round(np.nan_to_num(total * shares)).astype(np.float64)
            tensors |= {"input": total - residual, "residual": residual}
        return tensors

    def _without_residual(self) -> dict[str, np.ndarray]:
        match operator := self.operator:
            case Statistical():
                return self._for_statistics(operator)
            case BatchNormalization():
                vectors = self._statistics(self.shape[self.data.channel_axis], operator.epsilon)
                mean, deviation = (along_channels(vectors[name], 4, self.data.layout) for name in ("mean", "deviation"))
                return {"input": self._with_specials(mean + deviation * self._noise(self.shape)), **vectors}
            case FuseBatchNormalization():
                vectors = self._statistics(self.recipe.channels, operator.epsilon)
                bias = vectors["mean"] + vectors["deviation"] * self._signed(self.recipe.channels, 0.5, 2)
                return {"weights": self._with_specials(self._noise(self.shape) / 4), "bias": bias, **vectors}
            case LocalResponseNormalization():
                return {"input": self._with_specials(self._window_deviation(operator) * self._noise(self.shape))}
            case ImageNormalization():
                return self._for_images(operator.rescale or 1)
            case _:
                return {"input": self._pixels() if self.dtype.is_integer else self._for_activation()}

    def _for_images(self, rescale: float) -> dict[str, np.ndarray]:
        """With about ImageNet's mean and deviation, as shares of the range."""
        (lowest, highest), channels = self._range(), self.recipe.channels
        mean = lowest + (highest - lowest) * self._uniform(0.3, 0.6, channels)
        std = (highest - lowest) * self._uniform(0.15, 0.35, channels)
        return {"input": self._pixels(), "mean": rescale * mean, "std": abs(rescale) * std}

    def _range(self) -> np.ndarray:
        """The real values of an integer type's ends. Float pixels go from 0 to 255."""
        ends = [self.dtype.lowest, self.dtype.highest] if self.dtype.is_integer else [0.0, 255.0]
        return self.data.to_real(np.array(ends))

    def _pixels(self) -> np.ndarray:
        """Any of the range's 256 values, or in a wide range each of them in turn."""
        if self.recipe.values is Values.WIDE:
            steps = np.arange(self.data.size).reshape(self.shape) % 256
        else:
            steps = self.random.randint(0, 256, self.shape)
        return self._range()[0] + self.data.step * steps

    def _uniform(self, least: float, most: float, shape: int | Shape) -> np.ndarray:
        """NumPy's own `uniform` is compiled to a fused multiply-add on some processors, and rounds otherwise there."""
        return least + (most - least) * self.random.random_sample(shape)

    def _noise(self, shape: Shape) -> np.ndarray:
        """Bell-shaped, with deviation 1 and nothing past 3: the sum of three uniform values."""
        total = self._uniform(-1, 1, shape)
        total += self._uniform(-1, 1, shape)
        total += self._uniform(-1, 1, shape)
        return total

    def _signed(self, shape: int | Shape, least: float, most: float, negative: float = 0.5) -> np.ndarray:
        return self._uniform(least, most, shape) * np.where(self.random.random_sample(shape) < negative, -1, 1)

    def _magnitude(self) -> float:
        table = {Values.LARGE: _LARGE, Values.TINY: _TINY}.get(self.recipe.values)
        size = table.get(self.dtype, table[None])[self.recipe.level] if table else 1
        return min(size, _HALF_L2_DEVIATIONS[1]) if self._is_half_l2 else size

    @property
    def _is_half_l2(self) -> bool:
        return self.dtype is DType.FLOAT16 and isinstance(self.operator, L2Normalization)

    def _reach(self) -> float:
        """A size past every threshold of the activation."""
        parameters = self.operator.applied.parameters.values() if isinstance(self.operator, Activated) else ()
        return min(max([8, *(2 * abs(value) for value in parameters)]), 1000)

    def _parameters(self, shape: int | Shape) -> dict[str, np.ndarray]:
        gamma, beta = self._signed(shape, 0.5, 2, negative=0.25), self._signed(shape, 0.02, 1)
        beta.flat[3::4] = 0  # with nothing to add there is one rounding fewer, and so a tighter bound
        if self.recipe.values is Values.WIDE:
            gamma *= np.ldexp(self._reach(), -self.random.randint(0, 10, shape))
            gamma.flat[1::5] = 0
        return {"gamma": gamma, "beta": beta}

    def _spread(self, count: int, divisor: float, length: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """A mean and a deviation for each of `count` rows or channels.

        `divisor` is what epsilon alone would divide by. An L2 norm adds up `length` squares, and takes no mean of them.
        """
        kind, level = self.recipe.values, self.recipe.level
        is_integer, step = self.dtype.is_integer, self.data.step
        deviation = self._uniform(0.5, 2, count) * (_INTEGER_DEVIATION * step if is_integer else self._magnitude())
        if kind is Values.NEAR_EPSILON:
            deviation = (
                np.resize(_AROUND_EPSILON, count) * max(divisor or 1e-3, _USUAL_ROOTS[level]) / math.sqrt(length)
            )
            # Below these, the type holds no difference between values, or float32 no square.
            least = step / 4 if is_integer else 2.0**-24 if self.dtype is DType.FLOAT16 else 1e-15
            deviation = np.maximum(deviation, _HALF_L2_DEVIATIONS[0] if self._is_half_l2 else least)
        elif kind is Values.WIDE and not is_integer:
            deviation *= np.ldexp(1.0, self.random.randint(-4, 4, count))
        # Large enough to show if it is not subtracted, and small enough that no formula cancels digits.
        mean = deviation * self._signed(count, 0.25, 0.5)
        if is_integer and kind is Values.LARGE_MEAN:
            lowest, highest = self._range()
            mean, deviation = (
                np.resize([highest - 4 * step, lowest + 4 * step], count),
                np.full(count, step * (4 - level) / 3),
            )
        elif is_integer and kind not in (Values.NEAR_EPSILON, Values.ZEROS):
            mean += self._range().mean()
        elif kind is Values.LARGE_MEAN:
            means = _LARGE_MEANS[self.dtype]
            centre, size = means[level] if level < len(means) else (means[0][0], 0)
            mean, deviation = centre * self._uniform(0.9, 1, count), np.full(count, float(size))
            mean = self.dtype.round(mean).astype(np.float64)
        return mean, deviation

    def _for_statistics(self, operator: Statistical) -> dict[str, np.ndarray]:
        grouping, kind = operator.grouping(self.shape, self.data.layout), self.recipe.values
        length = grouping.length
        count = math.prod(self.shape) // length
        rows = self._noise((count, length))
        if kind is Values.NOISE:
            # Values grow along the row, and some rows end or start with a spike, so that no part stands for the whole.
            rows *= 0.6 + 0.8 * np.arange(length) / length
            spike = min(math.sqrt(length) / 2, _TALLEST_SPIKE) + 1
            rows[1::3, -1], rows[2::3, 0] = spike, -spike
        elif kind is Values.SPIKES:
            rows[_spike_positions(count, length)] = 4 * _TALLEST_SPIKE
        if operator.statistic is Statistic.VARIANCE and length > 4:
            # Sound kernels subtract a row's first value to keep their sums small, and count on its being a usual one.
            rows[:, 1] = np.where(np.abs(rows[:, 0]) > np.abs(rows[:, 1]), rows[:, 0], rows[:, 1])
            rows[:, 0] = rows[:, 1:].mean(axis=1) + self._signed(count, 0.2, 0.4)
        if length > 1:
            rows -= rows.mean(axis=1, keepdims=True)
            rows /= np.sqrt(np.square(rows).mean(axis=1, keepdims=True))

        if operator.statistic is Statistic.NORM:
            mean, deviation = self._spread(count, operator.epsilon, length)
        else:
            mean, deviation = self._spread(count, math.sqrt(operator.epsilon))
        rows = mean[:, None] + deviation[:, None] * rows
        if kind is Values.ZEROS:
            rows[::3], rows[1::3, ::2] = 0, 0
        elif kind is Values.EXTREMES:
            # Mostly one end, so that a sum of squares passes 32 bits.
            is_high = self.random.random_sample(rows.shape) < np.resize([0.9, 0.1], (count, 1))
            rows = self._range()[is_high.astype(int)]

        tensors = {"input": grouping.from_rows(rows, self.shape)}
        if isinstance(operator, OverLastAxes):
            return tensors | self._parameters(self.shape[operator.axis :])
        return tensors | self._parameters(self.shape[self.data.channel_axis])

    def _statistics(self, channels: int, epsilon: float) -> dict[str, np.ndarray]:
        """A batch norm's vectors, and the deviation of the data that they describe."""
        mean, deviation = self._spread(channels, math.sqrt(epsilon))
        if self.recipe.values is Values.LARGE and self.dtype is DType.FLOAT16:
            mean, deviation = mean / deviation * 240, np.full(channels, 240.0)  # the variance must fit too
        var = np.square(deviation)
        if self.recipe.values is Values.ZEROS:
            # Dead channels, as pruned networks have.
            mean[::3], var[::3], deviation[::3] = 0, 0, math.sqrt(epsilon)
        if epsilon < 1e-7 and self.dtype is DType.FLOAT16:
            var = np.maximum(var, 2.0**-24)
        return {"mean": mean, "var": var, "deviation": deviation, **self._parameters(channels)}

    def _window_deviation(self, operator: LocalResponseNormalization) -> float:
        """The size at which the window's sum weighs as much as kappa, as far as float16 holds a window's squares."""
        if self.recipe.values.hard:
            return min(self._magnitude(), 1e9)
        weight = abs(operator.coeff) * operator.size ** len(operator.axes(4, self.data.layout))
        even = math.sqrt(abs(operator.kappa) / weight) if weight and operator.kappa else 1
        most = 32 if self.dtype is DType.FLOAT16 else 1e6
        return min(even * (4 if self.recipe.values is Values.WIDE else 1), most)

    def _for_activation(self) -> np.ndarray:
        assert isinstance(self.operator, Activated)
        activation, size = self.operator.applied, math.prod(self.shape)
        x = 3 * self._noise(self.shape)
        if self.recipe.values is Values.WIDE:
            x = (self._reach() * (2 * np.arange(size) / size - 1)).reshape(self.shape)
            thresholds = [0, 3, -3, 6, -6, *(np.clip(value, -1000, 1000) for value in activation.parameters.values())]
            x.flat[: len(thresholds)] = thresholds[:size]
        elif self.recipe.values.hard:
            # Every binade up to the magnitude, since an exponential overflows from 12 in float16 and 89 in float32.
            binades = self.random.randint(0, 8, self.shape) if self.recipe.values is Values.LARGE else 0
            x *= np.ldexp(self._magnitude() / 2, -binades)
        if activation.function == "sqrt" and self.recipe.values is not Values.NAN:
            x = np.abs(x)
        return self._with_specials(x)

    def _with_specials(self, x: np.ndarray) -> np.ndarray:
        if self.recipe.values is Values.ZEROS:
            x.flat[::3] = 0
        elif self.recipe.values is Values.NAN:
            x.flat[::7] = np.nan
        return x


def _spike_positions(count: int, length: int) -> np.ndarray:
    """A mask that gives every position a spike in some row or, if the rows are too few, each side of every block."""
    positions = np.arange(length)
    if length <= 16 * count:
        return positions % max(count, 2) == np.arange(count)[:, None]
    edges = [edge - side for edge in (2**power for power in range(2, 17)) for side in (1, 0) if edge < length]
    return positions == np.resize([0, length - 1, *reversed(edges)], count)[:, None]
