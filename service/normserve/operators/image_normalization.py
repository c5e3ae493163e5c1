"""output = (input · rescale − mean[c]) / std[c], after the channels are reversed if that is asked for"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field

from normserve.errors import Problem
from normserve.kernels import Affine, Image
from normserve.operators import rules
from normserve.operators.base import Arrays, Converting, Descriptors, Slot, along_channels
from normserve.operators.fields import Flag, Number
from normserve.tensors import Descriptor, DType, Layout

_TRANSPOSE_TO = {Layout.NCHW: (0, 3, 1, 2), Layout.NHWC: (0, 2, 3, 1)}
"""For each layout, the permutation that brings a tensor of the other layout into it."""


class ImageNormalization(Converting):
    """Turns images into a network's input: rescales, centres and scales each channel, and can reorder them."""

    operator = "image_normalization"
    family = Image
    slots = (
        Slot("input", "A batch of images, of rank 4. It is usually uint8 in the layout NHWC.", streamed=True),
        Slot("mean", "The mean that is subtracted after rescaling, one value for each channel of the output."),
        Slot("std", "The divisor, one value for each channel of the output. No value may be 0."),
    )
    example: ClassVar[dict[str, Any]] = {
        "input": {"data": [[[[255, 128, 0], [0, 64, 255]]]], "dtype": "uint8", "layout": "NHWC"},
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
        "rescale": 0.00392156862745098,
        "output_layout": "NCHW",
    }

    rescale: Number = Field(
        description="Multiplies the input first: 1/255 (0.00392156862745098) if mean and std are for values from 0 to "
        "1, and 1 if they are for 0 to 255. There is no default, because a forgotten 1/255 gives no error."
    )
    reverse_channels: Flag = Field(
        False, description="Reverse the input's channels first, as from BGR to RGB. mean and std follow the output."
    )
    output_layout: Layout | None = Field(None, description="The layout of the output. By default it is the input's.")

    def _check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        data = tensors["input"]
        if data.rank != 4:
            axes = "batch, channels, height, width" if data.layout is Layout.NCHW else "batch, height, width, channels"
            message = f"input has rank {data.rank}, shape {list(data.shape)}, but needs rank 4: {axes}"
            yield Problem("rank_mismatch", "input", message + ("; add the batch axis" if data.rank == 3 else ""))
        else:
            yield from rules.check_channel_vectors(tensors)
        yield from (broken := list(rules.check_number("rescale", self.rescale, data.dtype)))
        if "std" in constants:
            yield from self._check_std(constants["std"].astype(np.float64), 1.0 if broken else self.rescale, data)

    def _check_std(self, std: np.ndarray, rescale: float, data: Descriptor) -> Iterator[Problem]:
        if (zeros := np.flatnonzero(std == 0)).size:
            message = f"std must not be 0, but is in {zeros.size} of {std.size} channels, first at std[{zeros[0]}]"
            yield Problem("std_is_zero", "std", message)
            return
        with np.errstate(all="ignore"):
            gain = np.abs(rescale * data.step / std)
        if (large := np.flatnonzero(gain > data.dtype.compute.highest)).size:
            message = f"rescale / std is too large for {data.dtype.compute} at std[{large[0]}]"
            yield Problem("out_of_range", "std", message)

    def _changes_layout(self, layout: Layout) -> bool:
        return self.output_layout not in (None, layout)

    def for_channels_last(self, rank: int) -> Self:
        return self.replaced(output_layout=None)

    def in_place(self, tensors: Descriptors) -> bool:
        data = tensors["input"]
        moves = self.reverse_channels or self._changes_layout(data.layout)
        return not moves or data.shape[data.channel_axis] == 1

    def infer_outputs(self, tensors: Descriptors) -> dict[str, Descriptor]:
        output = super().infer_outputs(tensors)["output"]
        if output.rank == 4 and self._changes_layout(output.layout):
            layout = output.layout.other
            output = replace(output, shape=tuple(output.shape[a] for a in _TRANSPOSE_TO[layout]), layout=layout)
        return {"output": output}

    def lower(self, tensors: Descriptors) -> Affine | Image:
        data = tensors["input"]
        batch, channels = data.shape[0], data.shape[data.channel_axis]
        pixels, conversion = data.size // (batch * channels), self._conversion(data.dtype)
        if self.in_place(tensors):
            outer, inner = (batch, pixels) if data.layout is Layout.NCHW else (batch * pixels, 1)
            return Affine(data.dtype, 1, outer, channels, inner, conversion=conversion)
        layouts = data.layout, self.output_layout or data.layout
        return Image(data.dtype, batch, channels, pixels, *layouts, self.reverse_channels, conversion=conversion)

    def _reference(self, values: Arrays, layout: Layout) -> Arrays:
        x = np.flip(values["input"], layout.channel_axis(4)) if self.reverse_channels else values["input"]
        mean, std = (along_channels(values[slot], 4, layout) for slot in ("mean", "std"))
        y = (x * self.rescale - mean) / std
        return {"output": y.transpose(_TRANSPOSE_TO[layout.other]) if self._changes_layout(layout) else y}

    def _coefficients(self, parameters: Arrays, data: Descriptor) -> np.ndarray:
        mean, std = parameters["mean"], parameters["std"]
        # Subtracting mean / rescale before scaling cancels no digits, but that centre must fit in float32.
        centre = mean / self.rescale
        usable = np.abs(centre) < DType.FLOAT32.highest
        shift = np.where(usable, 0.0, -mean / std)
        return self._affine_coefficients(np.where(usable, centre, 0.0), self.rescale / std, shift, data)
