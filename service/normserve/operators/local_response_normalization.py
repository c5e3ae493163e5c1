"""output = input / (kappa + coeff · Σ x² over the window)^beta
coeff  = alpha / (the number of elements in the window) if is_scaled, else alpha
"""

import math
from collections.abc import Iterator
from enum import auto
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from normserve.errors import Problem
from normserve.kernels import Window
from normserve.operators import rules
from normserve.operators.base import Arrays, Descriptors, Operator, Slot
from normserve.operators.fields import Flag, Integer, Number
from normserve.tensors import Choice, Layout

MAX_SIZE = 255


class WindowType(Choice):
    CROSS_MAP = auto()
    IN_MAP_1D = "in_map_1d"
    IN_MAP_2D = "in_map_2d"


class EvenWindow(Choice):
    HIGH = auto()
    LOW = auto()


def window_sum(squares: np.ndarray, axis: int, before: int, after: int) -> np.ndarray:
    """Sums each element with its neighbours before and after it along an axis. Positions outside the array add 0."""
    source = np.moveaxis(squares, axis, 0)
    total, extent = np.zeros_like(source), len(source)
    for offset in range(max(-before, 1 - extent), min(after, extent - 1) + 1):
        total[max(0, -offset) : extent - max(0, offset)] += source[max(0, offset) : extent + min(0, offset)]
    return np.moveaxis(total, 0, axis)


class LocalResponseNormalization(Operator):
    """Divides each element by a power of the sum of squares around it: Arm Compute Library's normalization layer."""

    operator = "local_response_normalization"
    family = Window
    follows_layout = True
    slots = (
        Slot(
            "input",
            "The data, of rank 2 or more for cross_map, 3 or more for in_map_1d, and 4 for in_map_2d.",
            streamed=True,
        ),
    )
    example: ClassVar[dict[str, Any]] = {"input": [[1, 2, 3, 4]], "size": 3, "alpha": 1, "beta": 1}

    size: Integer = Field(
        description=f"The window's length, from 1 to {MAX_SIZE}. To match TensorFlow, use 2 · depth_radius + 1.",
        json_schema_extra={"minimum": 1, "maximum": MAX_SIZE},
    )
    alpha: Number = Field(
        description="The factor on the sum of squares. There is no default, because frameworks disagree."
    )
    beta: Number = Field(description="The exponent of the divisor. There is no default, because frameworks disagree.")
    kappa: Number = Field(
        1.0, description="The constant that is added to the scaled sum. PyTorch calls it k, and ONNX bias."
    )
    type: WindowType = Field(
        WindowType.CROSS_MAP,
        description="Where the window lies: across channels (cross_map), along the width (in_map_1d), or over "
        "height and width (in_map_2d).",
    )
    is_scaled: Flag = Field(True, description="Whether alpha is divided by the window's element count.")
    even_window: EvenWindow | None = Field(
        None, description="Where an even window has its extra element: high as in ONNX, or low as in PyTorch."
    )

    @property
    def coeff(self) -> float:
        """The factor on the sum of squares: alpha, divided by the size of the window if `is_scaled`."""
        count = self.size**2 if self.type is WindowType.IN_MAP_2D else self.size
        return self.alpha / count if self.is_scaled else self.alpha

    @property
    def reach(self) -> tuple[int, int]:
        """How many positions the window covers before and after its centre."""
        short, long = (self.size - 1) // 2, self.size // 2
        return (long, short) if self.even_window is EvenWindow.LOW else (short, long)

    def axes(self, rank: int, layout: Layout) -> tuple[int, ...]:
        """The axes along which the window extends."""
        if self.type is WindowType.CROSS_MAP:
            return (layout.channel_axis(rank),)
        width = rank - 1 if layout is Layout.NCHW else rank - 2
        return (width,) if self.type is WindowType.IN_MAP_1D else (width - 1, width)

    def _check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        data = tensors["input"]
        if self.type is WindowType.CROSS_MAP:
            yield from rules.check_rank("input", data, 2, "for a batch and channels")
        elif self.type is WindowType.IN_MAP_1D:
            yield from rules.check_rank("input", data, 3, "for a batch, channels and a width")
        elif data.rank != 4:
            message = f"input has rank {data.rank}, but in_map_2d needs rank 4: a batch, channels, height and width"
            yield Problem("rank_mismatch", "input", message)
        if not 1 <= self.size <= MAX_SIZE:
            yield Problem("out_of_range", "size", f"size is {self.size}; it must be 1 to {MAX_SIZE}")
        elif self.size % 2 == 0 and self.even_window is None:
            message = (
                f"size {self.size} is even, so the window has no centre; set even_window to high "
                "(the extra element on the higher index, as in ONNX) or low (as in PyTorch)"
            )
            yield Problem("even_window_required", "even_window", message)
        yield from rules.check_number("alpha", self.alpha, data.dtype, divisor=True)
        yield from rules.check_number("beta", self.beta, data.dtype)
        yield from rules.check_number("kappa", self.kappa, data.dtype, divisor=True)

    def lower(self, tensors: Descriptors) -> Window:
        data = tensors["input"]
        shape, axes = data.shape, self.axes(data.rank, data.layout)
        height = shape[axes[0]] if len(axes) == 2 else 1
        view = math.prod(shape[: axes[0]]), height, shape[axes[-1]], math.prod(shape[axes[-1] + 1 :])
        return Window(data.dtype, *view, *self.reach, self.kappa, self.coeff, self.beta)

    def sum_of_squares(self, data: np.ndarray, layout: Layout) -> np.ndarray:
        """Σ x² over the window around each element."""
        total = np.square(data)
        for axis in self.axes(data.ndim, layout):
            total = window_sum(total, axis, *self.reach)
        return total

    def _reference(self, values: Arrays, layout: Layout) -> Arrays:
        data = values["input"]
        if (np.abs(np.frexp(data)[1]) > 480).any():  # Its squares would overflow or vanish in float64.
            data = data.astype(np.longdouble)
        output = data / (self.kappa + self.coeff * self.sum_of_squares(data, layout)) ** self.beta
        return {"output": output.astype(np.float64, copy=False)}
