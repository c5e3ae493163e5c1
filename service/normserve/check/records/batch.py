"""The records of batch normalization, and of fusing one into a layer's weights. Both are given their statistics."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from normserve.check.bound import PRODUCT_ERROR, ErrorTerms, affine_terms, dequantization_offset, roundoff
from normserve.check.conventions import Convention
from normserve.check.mistakes import Mistake, epsilon_mistakes, layout_mistakes, parameter_mistakes
from normserve.check.recipes import Purpose, Recipe, Values, weights_recipe
from normserve.check.records.base import OperatorRecord, Settings
from normserve.check.statistical_mistakes import divisor
from normserve.check.values import Sampler
from normserve.operators.base import Arrays, along_channels
from normserve.operators.batch_normalization import BatchNormalization, gain
from normserve.operators.fuse_batch_normalization import FuseBatchNormalization, WeightsFormat, scale_weights
from normserve.tensors import Descriptor, DType, Layout, Shape, ceil_div

_AXES_OF_WEIGHTS = {"HWIM": "HWGK", "IOHW": "IKHW"}
"""The formats whose axes are not as their names spell them. G counts the groups, and K the outputs of one group."""


def _draw_statistics(sampler: Sampler, epsilon: float) -> dict[str, np.ndarray]:
    """Draws mean, var, gamma and beta. The extra entry `deviation` is for drawing data that has these statistics."""
    channels, kind, is_float16 = sampler.recipe.channels, sampler.recipe.values, sampler.dtype is DType.FLOAT16
    mean, deviation = sampler.means_and_deviations(channels, math.sqrt(epsilon))
    if kind is Values.LARGE and is_float16:
        mean, deviation = mean / deviation * 240, np.full(channels, 240.0)  # The variance must fit in float16 too.
    var = np.square(deviation)
    if kind is Values.ZEROS:
        # Pruned networks have dead channels like these.
        mean[::3], var[::3], deviation[::3] = 0, 0, math.sqrt(epsilon)
    if epsilon < 1e-7 and is_float16:
        var = np.maximum(var, 2.0**-24)
    return {"mean": mean, "var": var, "deviation": deviation, **sampler.gamma_and_beta(channels)}


def _statistics_mistakes(values: Arrays, epsilon: float) -> Iterator[Mistake]:
    yield from epsilon_mistakes(epsilon)
    yield from parameter_mistakes(values)
    message = "The result fits the formula without the mean."
    yield Mistake("mean_not_subtracted", message, tensors={"mean": np.zeros_like}, warn_as="a mean that is left in")


class BatchRecord(OperatorRecord[BatchNormalization]):
    extra_values = (Values.NEAR_EPSILON, Values.LARGE_MEAN, Values.NAN)

    def draw(self, sampler: Sampler) -> dict[str, np.ndarray]:
        vectors = _draw_statistics(sampler, self.operator.epsilon)
        mean, deviation = (along_channels(vectors[name], 4, sampler.data.layout) for name in ("mean", "deviation"))
        return {"input": sampler.with_zeros_or_nans(mean + deviation * sampler.noise(sampler.shape)), **vectors}

    def error_terms(self, values: Arrays, data: Descriptor, compute: DType) -> dict[str, ErrorTerms]:
        x, offset = values["input"], dequantization_offset(data)
        vectors = {slot: along_channels(each, x.ndim, data.layout) for slot, each in values.items() if each.ndim == 1}
        scale = gain(vectors["var"], self.operator.epsilon, vectors.get("gamma"))
        return {"output": affine_terms(x, vectors["mean"], scale, vectors.get("beta"), compute, offset)}

    def mistakes(self, values: Arrays, layout: Layout) -> Iterator[Mistake]:
        yield from _statistics_mistakes(values, self.operator.epsilon)
        yield from layout_mistakes(layout)
        yield from super().mistakes(values, layout)

    def wrong_outputs(self, values: Arrays, layout: Layout, **formula: Any) -> Arrays:
        """The only wrong formula has epsilon in another place."""
        var = np.square(divisor(values["var"], self.operator.epsilon, **formula))
        return self.operator.replaced(epsilon=0.0).reference({**values, "var": var}, layout)


class FuseRecord(OperatorRecord[FuseBatchNormalization]):
    """A recipe's channels are the layer's output channels, and its items are the input channels."""

    extra_values = (Values.NEAR_EPSILON,)

    @classmethod
    def attributes(cls, recipe: Recipe, index: int, settings: Settings) -> dict[str, float]:
        has_groups = str(settings.get("weights_format")).upper() == WeightsFormat.IOHW
        return super().attributes(recipe, index, settings) | ({"groups": recipe.groups} if has_groups else {})

    @property
    def _axes(self) -> str:
        return _AXES_OF_WEIGHTS.get(self.operator.weights_format, self.operator.weights_format)

    def recipes(self, settings: Settings) -> Iterator[Recipe]:
        is_transposed = self.operator.weights_format is WeightsFormat.IOHW
        for recipe in super().recipes(settings):
            if recipe.purpose is Purpose.MODEL and recipe.values is Values.NOISE:
                recipe = weights_recipe()
            if "groups" in settings:
                recipe = recipe.with_groups(self.operator.groups)
            elif is_transposed and recipe.name.startswith("cube"):
                recipe = recipe.with_groups(1)  # With more groups, the weights would no longer be a cube.
            # In IOHW, a recipe's items are the input channels of one group.
            yield replace(recipe, items=ceil_div(recipe.items, recipe.groups)) if is_transposed else recipe

    def aligned_extent(self, layout: Layout) -> str:
        return {"I": "items", "W": "width"}.get(self._axes[-1], "group_size")

    def shape(self, recipe: Recipe, layout: Layout) -> Shape:
        inputs = recipe.items * (recipe.groups if self.operator.weights_format is WeightsFormat.IOHW else 1)
        channels = {"I": inputs, "O": recipe.channels, "G": recipe.groups, "K": recipe.group_size}
        return tuple((channels | {"H": recipe.height, "W": recipe.width})[axis] for axis in self._axes)

    def recipe_of(self, shape: Shape, layout: Layout, settings: Settings) -> Recipe:
        axes = self._named_extents(shape, self.operator.weights_format)
        recipe = Recipe("", axes["I"], axes["W"], axes["H"], shape=shape)
        if self.operator.weights_format is WeightsFormat.HWIM:
            return replace(recipe, items=1, groups=axes["I"], group_size=axes["M"])
        if self.operator.weights_format is WeightsFormat.IOHW:
            inputs = self._grouped(recipe, axes["I"], settings)
            return replace(inputs, items=inputs.group_size, group_size=axes["O"])
        return self._grouped(recipe, axes["O"], settings)

    def conventions(self) -> set[Convention]:
        return super().conventions() - {Convention.EMPTY, Convention.BATCH_INVARIANCE}

    def extents(self, recipe: Recipe) -> dict[str, int]:
        names = {"channel counts": "output channel counts", "batch sizes": "input channel counts"}
        return {names.get(name, name): extent for name, extent in super().extents(recipe).items()}

    def draw(self, sampler: Sampler) -> dict[str, np.ndarray]:
        vectors = _draw_statistics(sampler, self.operator.epsilon)
        bias = vectors["mean"] + vectors["deviation"] * sampler.signed(sampler.recipe.channels, 0.5, 2)
        return {"weights": sampler.with_zeros_or_nans(sampler.noise(sampler.shape) / 4), "bias": bias, **vectors}

    def error_terms(self, values: Arrays, data: Descriptor, compute: DType) -> dict[str, ErrorTerms]:
        scale = gain(values["var"], self.operator.epsilon, values.get("gamma"))
        weights = scale_weights(values["weights"], scale, self.operator.weights_format, self.operator.groups)
        bias = values.get("bias", np.zeros_like(scale))
        return {
            "fused_weights": ErrorTerms(weights, PRODUCT_ERROR * roundoff(compute) * np.abs(weights)),
            "fused_bias": affine_terms(bias, values["mean"], scale, values.get("beta"), compute),
        }

    def mistakes(self, values: Arrays, layout: Layout) -> Iterator[Mistake]:
        yield from _statistics_mistakes(values, self.operator.epsilon)
        for unscaled, wrong in (("bias", "bias − mean · s + beta"), ("both", "bias − mean + beta")):
            message = f"fused_bias fits {wrong}; it should be (bias − mean) · s + beta."
            warn_as = "a bias that is not scaled" if unscaled == "bias" and "bias" in values else ""
            yield Mistake("bias_not_scaled", message, formula={"unscaled": unscaled}, warn_as=warn_as)
        # The format's own output axis is the right one, so only the other axes are listed as mistakes.
        weights_format, rank = self.operator.weights_format, values["weights"].ndim
        own = {"OIHW": 0, "OHWI": 0, "IOHW": 1, "HWOI": -2, "HWIO": -1}.get(weights_format)
        for axis in (each for each in (0, 1, -2, -1) if own is None or (each - own) % rank):
            message = f"fused_weights fits scaling along axis {axis}, not as {weights_format} asks."
            yield Mistake("other_axis", message, formula={"axis": axis})
        for order, example in (("first", "OIHW"), ("last", "HWIO")):
            message = f"fused_weights fits memory with the channel {order}, as in {example}, not {weights_format}."
            yield Mistake("other_axis", message, formula={"axis": order})

    def wrong_outputs(self, values: Arrays, layout: Layout, **formula: Any) -> Arrays:
        operator, weights, mean, bias = self.operator, values["weights"], values["mean"], values.get("bias", 0.0)
        scale = gain(values["var"], operator.epsilon, values.get("gamma"))
        if "epsilon_moved" in formula:
            scale = values.get("gamma", 1.0) / divisor(values["var"], operator.epsilon, formula["epsilon_moved"])
        centred = {None: (bias - mean) * scale, "bias": bias - mean * scale, "both": bias - mean}
        match formula.get("axis"):
            case "first":
                fused = weights.reshape(scale.size, -1) * scale[:, None]
            case "last":
                fused = weights.reshape(-1, scale.size) * scale
            case int(axis):
                axis %= weights.ndim
                # If that axis is longer than the vector of scales, the kernel's index is assumed to wrap around.
                fused = weights * np.resize(scale, weights.shape[axis]).reshape(-1, *[1] * (weights.ndim - 1 - axis))
            case _:
                fused = scale_weights(weights, scale, operator.weights_format, operator.groups)
        fused_bias = centred[formula.get("unscaled")] + values.get("beta", 0.0)
        return {"fused_weights": fused.reshape(weights.shape), "fused_bias": fused_bias}
