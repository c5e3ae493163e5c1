"""The record of image normalization."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from normserve.check.bound import ErrorTerms, affine_terms, dequantization_offset
from normserve.check.mistakes import Mistake, layout_mistakes
from normserve.check.recipes import Recipe, image_recipes
from normserve.check.records.base import OperatorRecord, Settings
from normserve.check.values import Sampler
from normserve.operators.base import Arrays, along_channels
from normserve.operators.image_normalization import ImageNormalization
from normserve.tensors import Descriptor, DType, Layout


class ImageRecord(OperatorRecord[ImageNormalization]):
    def recipes(self, settings: Settings) -> Iterator[Recipe]:
        return image_recipes()

    def aligned_extent(self, layout: Layout) -> str:
        return "width"

    def draw(self, sampler: Sampler) -> dict[str, np.ndarray]:
        """As fractions of the pixels' range, mean and std are close to ImageNet's."""
        (lowest, highest), channels = sampler.pixel_range(), sampler.recipe.channels
        mean = lowest + (highest - lowest) * sampler.uniform(0.3, 0.6, channels)
        std = (highest - lowest) * sampler.uniform(0.15, 0.35, channels)
        rescale = self.operator.rescale or 1
        return {"input": sampler.pixels(), "mean": rescale * mean, "std": abs(rescale) * std}

    def error_terms(self, values: Arrays, data: Descriptor, compute: DType) -> dict[str, ErrorTerms]:
        operator, layout = self.operator, data.layout
        mean, std = (along_channels(values[slot], 4, operator.output_layout or layout) for slot in ("mean", "std"))
        rescaled = operator.reference({**values, "mean": np.zeros(1), "std": np.ones(1)}, layout)["output"]
        offset = dequantization_offset(data) * abs(operator.rescale)
        return {"output": affine_terms(rescaled, mean, 1 / std, None, compute, offset)}

    def mistakes(self, values: Arrays, layout: Layout) -> Iterator[Mistake]:
        operator = self.operator
        if operator.rescale != 1:
            message = f"The result fits the formula without rescale, {operator.rescale:g}."
            yield Mistake("missing_rescale", message, {"rescale": 1.0}, warn_as="a forgotten rescale")
        message = f"The result fits reverse_channels: {str(not operator.reverse_channels).lower()}."
        yield Mistake("channels_reversed", message, {"reverse_channels": not operator.reverse_channels})
        message = "The result fits mean and std in the reverse order; they follow the output's channels."
        yield Mistake("parameters_reversed", message, tensors={"mean": np.flip, "std": np.flip})
        if operator.output_layout is layout.other:
            message = f"The result holds the right values in {layout} order, not {layout.other}."
            yield Mistake("other_layout", message, formula={"layout_kept": True})
        else:
            yield from layout_mistakes(layout)

    def wrong_outputs(self, values: Arrays, layout: Layout, **formula: Any) -> Arrays:
        """The only wrong formula gives the output its new shape without moving the elements."""
        output = self.operator.replaced(output_layout=None).reference(values, layout)["output"]
        shape = np.moveaxis(output, layout.channel_axis(4), layout.other.channel_axis(4)).shape
        return {"output": output.reshape(shape)}
