"""The lists of default cases. A recipe gives a case's name, its extents and its kind of values, but no values yet.

A case's position in its list decides its attributes. New recipes therefore go at the end, so that a folder of cases
from an earlier release can still be graded.

What the cases test:

    odd-N, even-N, plane-HxW, channels-N: sizes on both sides of the usual vector, warp and block sizes, and the widths
        of common models. The values grow along a row, and some rows have a spike near one end, so that a kernel which
        skips part of a row gets a different result.
    rows-N, batch-N, cube-N: the limits of a GPU's grid, and one axis that is mistaken for another.
    matrix-RxW, volume-...: code that runs only when several extents are large at once, as in real models.
    spikes-N: a single position that is left out of a sum.
    near-epsilon-N, zeros: the value of epsilon and its place in the formula, in every dtype.
    wide-range: the thresholds of an activation.
    extremes, bright: integer sums that overflow 32 bits. `bright` has 2.5 million values in one row or plane, so that
        even a kernel which splits the sum among 16 accumulators overflows them.
    again-N: state that is left over from an earlier call with the same shape.
    large-mean-N, constant, large-N, tiny-N, nan: the hard values, which can only make a kernel `fragile`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import cycle
from typing import Any

from normserve.tensors import Choice, Shape, ceil_div


class Values(Choice):
    """The kinds of values that a case can have. The report's summary calls them by these texts."""

    NOISE = "noise"
    SPIKES = "spikes"
    NEAR_EPSILON = "variances near epsilon"
    ZEROS = "zeros"
    WIDE = "a wide range of values"
    EXTREMES = "values at the ends of the integer range"
    LARGE_MEAN = "a large mean"
    LARGE = "large magnitudes"
    TINY = "tiny magnitudes"
    NAN = "NaN"

    @property
    def hard(self) -> bool:
        """Whether the values are numerically hard. A kernel that fails only on hard values is `fragile`."""
        return self in (Values.LARGE_MEAN, Values.LARGE, Values.TINY, Values.NAN)


COMMON_VALUES = (Values.NOISE, Values.ZEROS, Values.WIDE, Values.LARGE, Values.TINY)
"""The kinds that test every operator. An operator's record names the other kinds that test it."""


class Purpose(Enum):
    """Why a recipe is there. That decides when it is used, and how large it may be."""

    BASIC = auto()
    MODEL = auto()
    """It is as large as a tensor of a real model."""
    CONTROL = auto()
    """It is used only if a calling convention is tested, as the control for that convention's cases."""
    REQUESTED = auto()
    """It has a shape that the user gave with `--shape`."""


@dataclass(frozen=True)
class Recipe:
    """The extents of a case. A matrix is `[items, width]`; a feature map has `groups · group_size` channels."""

    name: str
    """A template, which is filled in with the extents once they have been fitted to the options."""
    items: int
    width: int
    height: int = 1
    groups: int = 1
    group_size: int = 1
    values: Values = Values.NOISE
    level: int = 0
    """An index among the cases with the same kind of values. For example, it selects how large a large mean is."""
    fixed: tuple[str, ...] = ()
    """The extents that must not shrink when the case is fitted to a size limit."""
    purpose: Purpose = Purpose.BASIC
    shape: Shape = ()
    """The data's shape, if the user gave it."""

    @property
    def channels(self) -> int:
        return self.groups * self.group_size

    @property
    def size(self) -> int:
        return self.items * self.channels * self.height * self.width

    @property
    def is_bright(self) -> bool:
        """Whether it is the huge row of integers that makes 32-bit sums overflow."""
        return self.values is Values.EXTREMES and self.purpose is Purpose.MODEL

    @property
    def title(self) -> str:
        parity = "odd" if self.width % 2 else "even"
        return self.name.format(parity=parity, channels=self.channels, **vars(self))

    def with_groups(self, groups: int) -> "Recipe":
        """The recipe for an operator whose number of groups is fixed."""
        if groups <= 1:
            return replace(self, groups=1, group_size=self.channels)
        # A case that tests a channel count keeps about that count. Any other case keeps the size of its groups.
        size = ceil_div(self.channels, groups) if self.name.startswith("channels") else self.group_size
        return replace(self, groups=groups, group_size=size, fixed=("groups",))

    def fitted(self, limit: int, aligned: str, multiple: int) -> "Recipe | None":
        """The recipe with the extent `aligned` rounded up to a multiple, and halved to at most `limit` elements.

        Returns None if so small a case would no longer test what the recipe is for.
        """
        # A case that tests a shape can lose only items. One that tests values can shrink along any extent.
        shrinkable = ["items"] if self.values is Values.NOISE else ["items", "height", "width", "groups", "group_size"]
        shrinkable = [extent for extent in shrinkable if extent not in self.fixed]
        if aligned == "group_size":
            # It is the channel count, groups · group_size, that must be a multiple.
            multiple //= math.gcd(multiple, self.groups)
            shrinkable = [extent for extent in shrinkable if extent != "groups" or multiple == 1]
        # While it shrinks, the aligned extent is counted in multiples.
        in_multiples: dict[str, Any] = {aligned: ceil_div(getattr(self, aligned), multiple)}
        recipe = replace(self, **in_multiples)
        while recipe.size > limit // multiple:
            extent = max(shrinkable, key=lambda name: getattr(recipe, name))
            if getattr(recipe, extent) == 1:
                return None
            recipe = replace(recipe, **{extent: getattr(recipe, extent) // 2})
        return replace(recipe, **{aligned: getattr(recipe, aligned) * multiple})

    def limited(self, measure: Callable[["Recipe"], int], most: int, aligned: str, multiple: int) -> "Recipe | None":
        """The recipe with its largest extents cut until `measure` gives at most `most`, or None if it cannot."""
        units = dict.fromkeys(("items", "height", "width", "group_size", "groups"), 1) | {aligned: multiple}
        if aligned == "group_size" and multiple > 1:
            units |= {"group_size": multiple // math.gcd(multiple, self.groups), "groups": self.groups}
        recipe = self
        while (size := measure(recipe)) > most:
            smaller: list[tuple[int, Recipe]] = []
            for name in (each for each in units if each not in self.fixed):
                extent, unit = getattr(recipe, name), units[name]
                cut: dict[str, Any] = {name: max(extent * most // size // unit, 1) * unit}
                if measure(candidate := replace(recipe, **cut)) < size:
                    smaller.append((extent, candidate))
            if not smaller:
                return None
            recipe = max(smaller, key=lambda each: each[0])[1]
        return recipe


def _around(*limits: int) -> list[int]:
    return [limit + step for limit in limits for step in (-1, 0, 1)]


_SMALL_EXTENTS = (1, 2, 3, 4, 5, 6, *_around(8), 12, *_around(16), 24, *_around(32, 64), 96, 100, *_around(128, 256))
_WIDTHS = sorted(
    [
        *_SMALL_EXTENTS,
        *_around(512, 1024, 2048, 4096, 8192),
        # The widths of common models.
        *(192, 320, 384, 640, 768, 896, 1000, 1152, 1280, 1536, 2560, 3072, 3584, 5120, 7168, 12288),
        *(16384, 16385, 32769, 65536, 65537, 100_000),
    ]
)
_CHANNELS = (*_SMALL_EXTENTS, 320, 513, 640, *_around(1024), 2049, 4100)
_PLANES = (
    *((1, 2), (1, 3), (2, 2), (1, 5), (7, 1), (2, 4), (3, 3), (3, 5), (4, 4), (1, 17), (1, 31), (4, 8), (3, 11)),
    *((7, 7), (9, 7), (8, 8), (5, 13), (10, 10), (1, 127), (8, 16), (43, 3), (14, 14), (15, 17), (16, 16), (1, 257)),
    *((19, 27), (28, 28), (31, 33), (32, 32), (25, 41), (2, 1025), (56, 56), (64, 64), (17, 241)),
)
_LARGE_PLANES = ((129, 127, 2, 2, 2), (257, 256, 2, 1, 2), (250, 400, 1, 2, 1))
"""Height, width, items, groups and group size. Kernels often have a separate path that splits a large plane, and that
path too must keep items and groups apart."""
_BATCHES = (7, 33, 130, 1025)
_GRID_LIMIT = 65536
"""One more than a CUDA grid holds along its second and third axes."""
_BRIGHT_PLANE = (1536, 1600)
"""The height and width of the case `bright`. Even split over 16 lanes, its sum of squares overflows 32 bits."""
_VOLUME = "volume-{items}x{channels}x{height}x{width}"

_VALUE_CASES = (
    *((f"near-epsilon-{level + 1}", Values.NEAR_EPSILON, level) for level in range(4)),
    ("zeros", Values.ZEROS, 0),
    ("wide-range", Values.WIDE, 0),
    *((f"large-mean-{level + 1}", Values.LARGE_MEAN, level) for level in range(4)),
    ("constant", Values.LARGE_MEAN, 4),
    *((f"large-{level + 1}", Values.LARGE, level) for level in range(3)),
    *((f"tiny-{level + 1}", Values.TINY, level) for level in range(2)),
    ("nan", Values.NAN, 0),
)


def _row_shape(values: Values, level: int) -> tuple[int, int]:
    """Height and width of a row that is long enough to average out rounding, but keeps a running sum accurate."""
    if values is Values.LARGE_MEAN:
        return ((6, 8), (10, 24), (25, 40), (10, 24), (3, 8))[level]
    return (16, 32) if values is Values.NEAR_EPSILON else (10, 24)


def matrix_recipes() -> Iterator[Recipe]:
    """Matrices of shape `[rows, width]`."""
    for width in _WIDTHS:
        yield Recipe("{parity}-{width}", 1 if width == 3 else 4 if width < 1000 else 3 if width < 4000 else 2, width)
    for items, width in zip((*_BATCHES, _GRID_LIMIT), (40, 33, 24, 16, 4), strict=True):
        yield Recipe("rows-{items}", items, width)
    yield Recipe("one-row", 1, 200)
    for width in (67, 1031, 4099):
        yield Recipe("spikes-{width}", 67 if width < 4000 else 24, width, values=Values.SPIKES)
    for name, values, level in _VALUE_CASES:
        yield Recipe(name, 12, math.prod(_row_shape(values, level)), values=values, level=level)
    yield Recipe("extremes", 2, 100_000, values=Values.EXTREMES)
    # These repeat earlier shapes with other values, to reveal state that a kernel keeps between calls.
    for width in (64, 5):
        yield Recipe("again-{width}", 4, width)
    # This gives a kernel's path for wide rows more rows than a large GPU has multiprocessors.
    yield Recipe("matrix-{items}x{width}", 133, 1024)
    # A prefill of a language model, and row counts that leave a partial tile at other common widths.
    for items, width in ((512, 4096), (1027, 768), (259, 1100), (35, 12288), (2051, 128)):
        yield Recipe("matrix-{items}x{width}", items, width, purpose=Purpose.MODEL)
    yield Recipe("bright", 1, math.prod(_BRIGHT_PLANE), values=Values.EXTREMES, purpose=Purpose.MODEL)
    for items, width in ((16, 8), (30, 33), (24, 64), (30, 128), (12, 1000), (132, 1024), (12, 4096), (6, 16384)):
        yield Recipe("matrix-{items}x{width}", items, width, purpose=Purpose.CONTROL)
    # Kernels switch to other code above 256 rows, and above a width of 4,096 or 8,192. This case is above all three.
    yield Recipe("matrix-{items}x{width}", 259, 8320, purpose=Purpose.MODEL)


def feature_map_recipes() -> Iterator[Recipe]:
    """Tensors of rank 4, as convolutional networks have."""
    splits = cycle(((2, 2, 3), (1, 3, 2), (3, 1, 4), (2, 5, 1), (2, 2, 2)))
    for (height, width), (items, groups, group_size) in zip(_PLANES, splits, strict=False):
        yield Recipe("plane-{height}x{width}", items, width, height, groups, group_size)
    for height, width, items, groups, group_size in _LARGE_PLANES:
        yield Recipe("plane-{height}x{width}", items, width, height, groups, group_size)
    for channels in _CHANNELS:
        groups = usual_groups(channels)
        yield Recipe("channels-{channels}", 2, 3, 2, groups, channels // groups)
    yield Recipe("one-pixel", 3, 1, 1, 2, 6)
    # With equal extents, a kernel that takes one axis for another gives wrong numbers where it would otherwise raise.
    for groups, group_size in ((2, 2), (2, 3), (2, 4)):
        extent = groups * group_size
        yield Recipe("cube-{channels}", extent, extent, extent, groups, group_size)
    for items in _BATCHES:
        yield Recipe("batch-{items}", items, 3, 2, 2, 2)
    yield Recipe("batch-{items}", _GRID_LIMIT, 3)
    for height, width in ((1, 67), (13, 79)):
        yield Recipe("spikes-{height}x{width}", 17, width, height, 4, values=Values.SPIKES)
    for name, values, level in _VALUE_CASES:
        height, width = _row_shape(values, level)
        yield Recipe(name, 2, width // 2, height, 6, 2, values, level)
    yield Recipe("extremes", 1, 400, 250, 2, values=Values.EXTREMES)
    yield Recipe("again-{height}x{width}", 2, 2, 1, 2, 3)
    yield Recipe("again-{height}x{width}", 2, 8, 8, 2, 3)
    # A tiled kernel needs several tiles here, both along the channels and along the positions.
    yield Recipe("volume-{channels}x{height}x{width}", 1, 32, 33, 32, 3)
    # A block of Stable Diffusion's U-Net, and a batch in the middle of a ResNet.
    yield Recipe(_VOLUME, 2, 64, 64, 32, 10, purpose=Purpose.MODEL)
    yield Recipe(_VOLUME, 9, 14, 14, 32, 8, purpose=Purpose.MODEL)
    height, width = _BRIGHT_PLANE
    yield Recipe("bright", 1, width, height, values=Values.EXTREMES, purpose=Purpose.MODEL)
    for extents in ((4, 4, 4, 2, 2), (3, 5, 3, 2, 3), (6, 16, 8, 4, 4), (33, 7, 7, 4, 8), (3, 64, 32, 2, 4)):
        yield Recipe(_VOLUME, *extents, purpose=Purpose.CONTROL)


def image_recipes() -> Iterator[Recipe]:
    """Images of one to four channels, most of them of three."""
    channels = cycle((3, 3, 1, 3, 4, 3, 2))
    for index, (height, width) in enumerate((*_PLANES, (129, 127), (224, 224), (2, 1921), (1081, 2))):
        yield Recipe("plane-{height}x{width}", 1 + index % 3, width, height, 1, next(channels))
    for count in (1, 2, 3, 4):
        yield Recipe("channels-{channels}", 2, 67, 5, 1, count)
    yield Recipe("cube-3", 3, 3, 3, 1, 3)
    for items in (*_BATCHES, _GRID_LIMIT):
        yield Recipe("batch-{items}", items, 1 if items == _GRID_LIMIT else 2, 1, 1, 3)
    yield Recipe("wide-range", 2, 32, 16, 1, 3, Values.WIDE, fixed=("group_size",))
    yield Recipe("again-{height}x{width}", 2, 8, 8, 1, 3)
    yield Recipe(_VOLUME, 2, 640, 480, 1, 3, purpose=Purpose.MODEL)
    for extents in ((3, 3, 3, 1, 3), (5, 33, 7, 1, 3), (6, 64, 16, 1, 4), (3, 128, 96, 1, 3)):
        yield Recipe(_VOLUME, *extents, purpose=Purpose.CONTROL)


def weights_recipe() -> Recipe:
    """The weights of a late convolution in a ResNet."""
    return Recipe(_VOLUME, 512, 3, 3, 32, 16, purpose=Purpose.MODEL)


def requested_recipes(recipe: Recipe) -> Iterator[Recipe]:
    """The cases of a shape that the user gave. Kernels choose their code by shape, so it gets other values too."""
    name = "shape-" + "x".join(map(str, recipe.shape))
    yield (recipe := replace(recipe, name=name, purpose=Purpose.REQUESTED))
    if recipe.size <= 2**22:
        yield replace(recipe, name=f"{name}-near-epsilon", values=Values.NEAR_EPSILON)
        yield replace(recipe, name=f"{name}-large-mean", values=Values.LARGE_MEAN, level=1)
    yield replace(recipe, name=f"{name}-extremes", values=Values.EXTREMES)


def usual_groups(channels: int) -> int:
    """A number of groups that divides the channels, and leaves several in each group if it can."""
    return next((count for count in (32, 3, 4, 5, 2) if channels % count == 0 and count < channels), 1)
