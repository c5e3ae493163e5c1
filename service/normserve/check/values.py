"""Draws the values of a case, in float64. Each operator's record combines these draws into its tensors.

The values are chosen so that every term of the formula, and every position of the input, affects some result. They are
the same on every machine: NumPy has frozen the stream of this generator, and only operations that IEEE 754 defines
exactly are applied to it (so no logarithm and no power).
"""

import math
from dataclasses import dataclass

import numpy as np

from normserve.check.recipes import Recipe, Values
from normserve.operators.activation_functions import Activation
from normserve.tensors import Descriptor, DType, Shape

_LARGE_MEANS = {
    DType.FLOAT32: ((100, 0.5), (1000, 1), (-1000, 1), (10_000, 1)),
    DType.FLOAT64: ((1e4, 0.5), (1e6, 1), (-1e7, 1), (1e8, 1)),
    DType.FLOAT16: ((50, 0.05), (200, 0.12), (-100, 0.06), (240, 0.06)),
    DType.BFLOAT16: ((100, 0.25), (240, 0.3), (-1000, 1), (1000, 1)),
}
"""A mean and a deviation for each level. In a half type, a smaller deviation would round to a constant row."""
_DEVIATIONS = {Values.LARGE: (2000, 1e6, 1e12), Values.TINY: (1e-6, 1e-12)}
"""The deviation for each level of large and tiny magnitudes. Float32 can hold the squares of all of them."""
_FLOAT16_DEVIATIONS = {Values.LARGE: (300, 1500, 4000), Values.TINY: (2e-4, 1e-4)}
"""The same for float16, in which squares overflow from 256 up, and the values themselves from 65,504."""
_NEAR_EPSILON_FACTORS = (1, 4, 0.25, 2, 0.5, 8, 1.5, 0.125, 3, 0.75, 16, 1)
"""The deviations of successive rows or channels, as multiples of the deviation whose variance equals epsilon."""
_LEAST_NEAR_EPSILON_DIVISORS = (0, 0, 1e-4, 2e-3)
"""The least sqrt(epsilon) that each level's deviations are scaled to.

If the right epsilon is tiny, the last two levels still reveal a kernel that uses a common one, such as 1e-5.
"""
_INTEGER_DEVIATION = 32
"""In quantization steps. With it, the widest rows reach both ends of the integer range."""
TALLEST_SPIKE = 64
"""In deviations. Its square is 4% of the longest row's sum of squares, and still fits in float16."""


@dataclass(frozen=True)
class Sampler:
    """The source of one case's values. Each draw advances the generator, so their order decides the values."""

    random: np.random.RandomState
    recipe: Recipe
    data: Descriptor
    activation: Activation | None

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    def uniform(self, least: float, most: float, shape: int | Shape) -> np.ndarray:
        """NumPy's own `uniform` is avoided, because a fused multiply-add changes its rounding on some processors."""
        return least + (most - least) * self.random.random_sample(shape)

    def noise(self, shape: Shape) -> np.ndarray:
        """The sum of three uniform values, which is bell-shaped, has deviation 1, and lies between −3 and 3."""
        total = self.uniform(-1, 1, shape)
        total += self.uniform(-1, 1, shape)
        total += self.uniform(-1, 1, shape)
        return total

    def signed(self, shape: int | Shape, least: float, most: float, negative: float = 0.5) -> np.ndarray:
        """Uniform magnitudes, each of which is negative with the probability `negative`."""
        return self.uniform(least, most, shape) * np.where(self.random.random_sample(shape) < negative, -1, 1)

    def pixel_range(self) -> np.ndarray:
        """The real values of the lowest and the highest element of an integer dtype, or 0 and 255 for a float one."""
        ends = [self.dtype.lowest, self.dtype.highest] if self.dtype.is_integer else [0.0, 255.0]
        return self.data.to_real(np.array(ends))

    def pixels(self) -> np.ndarray:
        """Random picks from the 256 values of `pixel_range`. The case `wide-range` gets each of them in turn."""
        if self.recipe.values is Values.WIDE:
            steps = np.arange(self.data.size).reshape(self.shape) % 256
        else:
            steps = self.random.randint(0, 256, self.shape)
        return self.pixel_range()[0] + self.data.step * steps

    def magnitude(self) -> float:
        """The deviation of a case of large or tiny magnitudes, and 1 for any other case."""
        by_level = (_FLOAT16_DEVIATIONS if self.dtype is DType.FLOAT16 else _DEVIATIONS).get(self.recipe.values)
        return by_level[self.recipe.level] if by_level else 1

    def activation_range(self) -> float:
        """A magnitude beyond every threshold of the activation."""
        parameters = self.activation.parameters.values() if self.activation else ()
        return min(max([8, *(2 * abs(value) for value in parameters)]), 1000)

    def gamma_and_beta(self, shape: int | Shape) -> dict[str, np.ndarray]:
        gamma, beta = self.signed(shape, 0.5, 2, negative=0.25), self.signed(shape, 0.02, 1)
        beta.flat[3::4] = 0  # Adding 0 needs no rounding, so these elements have a tighter bound.
        if self.recipe.values is Values.WIDE:
            gamma *= np.ldexp(self.activation_range(), -self.random.randint(0, 10, shape))
            gamma.flat[1::5] = 0
        return {"gamma": gamma, "beta": beta}

    def means_and_deviations(
        self, count: int, divisor: float, length: int = 1, limits: tuple[float, float] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """A mean and a deviation for each of `count` rows or channels.

        `divisor` is what the operator divides a row of zeros by, such as sqrt(epsilon). An operator that sums the
        squares of a row without averaging them gives the row's `length`. `limits` are the least deviation of a case
        near epsilon, and the greatest of a case of large magnitudes.
        """
        kind, level = self.recipe.values, self.recipe.level
        is_integer, step = self.dtype.is_integer, self.data.step
        # Below this deviation the dtype cannot tell values apart, or float32 cannot hold their squares.
        resolution = step / 4 if is_integer else 2.0**-24 if self.dtype is DType.FLOAT16 else 1e-15
        least, most = limits or (resolution, math.inf)
        magnitude = _INTEGER_DEVIATION * step if is_integer else min(self.magnitude(), most)
        deviation = self.uniform(0.5, 2, count) * magnitude
        if kind is Values.NEAR_EPSILON:
            divisor = max(divisor or 1e-3, _LEAST_NEAR_EPSILON_DIVISORS[level])
            deviation = np.maximum(np.resize(_NEAR_EPSILON_FACTORS, count) * divisor / math.sqrt(length), least)
        elif kind is Values.WIDE and not is_integer:
            deviation *= np.ldexp(1.0, self.random.randint(-4, 4, count))
        # The mean is large enough to show if it is not subtracted, and small enough that no formula cancels digits.
        mean = deviation * self.signed(count, 0.25, 0.5)
        if is_integer and kind is Values.LARGE_MEAN:
            lowest, highest = self.pixel_range()
            mean = np.resize([highest - 4 * step, lowest + 4 * step], count)
            deviation = np.full(count, step * (4 - level) / 3)
        elif is_integer and kind not in (Values.NEAR_EPSILON, Values.ZEROS):
            mean += self.pixel_range().mean()
        elif kind is Values.LARGE_MEAN:
            means = _LARGE_MEANS[self.dtype]
            centre, size = means[level] if level < len(means) else (means[0][0], 0)  # The last level is `constant`.
            mean, deviation = centre * self.uniform(0.9, 1, count), np.full(count, float(size))
            mean = self.dtype.round(mean).astype(np.float64)
        return mean, deviation

    def with_zeros_or_nans(self, x: np.ndarray) -> np.ndarray:
        """Overwrites some elements of `x` in the cases `zeros` and `nan`."""
        if self.recipe.values is Values.ZEROS:
            x.flat[::3] = 0
        elif self.recipe.values is Values.NAN:
            x.flat[::7] = np.nan
        return x

    def input_and_residual(self, total: np.ndarray) -> dict[str, np.ndarray]:
        """Splits values into two tensors that add up to them, so that the sum still tests what the case is for."""
        if self.recipe.values.hard:
            # If the residual is between half and all of the total, the subtraction and the addition are exact.
            total, shares = self.dtype.round(total).astype(np.float64), self.uniform(0.5, 1, self.shape)
        else:
            shares = self.uniform(-1, 2, self.shape)
        residual = self.dtype.round(np.nan_to_num(total * shares)).astype(np.float64)
        return {"input": total - residual, "residual": residual}
