"""The map x → x · scale + shift that a batch norm or a chain applies.

When a fold carries the map across a node that rearranges a tensor, such as a Reshape or a Concat, the scale and the
shift must be rearranged in the same way. The methods here do that.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from normserve.models.onnx.shape_inference import Extents

MAX_ELEMENTS = 2**24
"""The most elements that the scale or the shift may grow to."""


class AffineMap:
    """A scale and a shift for the elements of one tensor.

    Unlike in NumPy's broadcasting, the arrays align with the tensor's first axes, so a batch norm's shape (1, C) fits a
    tensor of any rank. An axis along which neither array varies is reduced to size 1.
    """

    def __init__(self, scale: np.ndarray, shift: np.ndarray) -> None:
        table = np.stack(np.broadcast_arrays(scale, shift))
        for axis in range(1, table.ndim):
            first = table.take([0], axis)
            table = first if (table == first).all() else table
        while table.ndim > 1 and table.shape[-1] == 1:
            table = table[..., 0]
        self.scale, self.shift = table[0, ...], table[1, ...]
        self.extents = {axis: extent for axis, extent in enumerate(self.scale.shape) if extent > 1}
        """The size of each axis along which the scale or the shift varies, by axis number."""

    @property
    def shifts(self) -> bool:
        """Whether any element of the shift is not zero."""
        return bool(self.shift.any())

    def at_rank(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the shift with trailing axes of size 1 added, so that they have `rank` axes."""
        if rank < self.scale.ndim:
            raise ValueError("the map has more axes than the tensor")
        shape = self.scale.shape + (1,) * (rank - self.scale.ndim)
        return self.scale.reshape(shape), self.shift.reshape(shape)

    def then(self, other: "AffineMap") -> "AffineMap":
        """The map that applies this one first, and `other` second."""
        rank = max(self.scale.ndim, other.scale.ndim)
        (scale, shift), (outer_scale, outer_shift) = self.at_rank(rank), other.at_rank(rank)
        if np.broadcast(scale, outer_scale).size > MAX_ELEMENTS:
            raise ValueError("the map would be too large")
        return AffineMap(scale * outer_scale, shift * outer_scale + outer_shift)

    def rearranged(self, rank: int, rearrange: Callable[[np.ndarray], np.ndarray]) -> "AffineMap":
        """Applies `rearrange` to both the scale and the shift, once they have `rank` axes."""
        return AffineMap(*map(rearrange, self.at_rank(rank)))

    def along(self, axis: int, extent: int) -> tuple[np.ndarray, np.ndarray] | None:
        """One scale and one shift for each index of `axis`, or None if they vary along any other axis."""
        if self.extents not in ({}, {axis: extent}):
            return None
        return np.broadcast_to(self.scale.ravel(), extent), np.broadcast_to(self.shift.ravel(), extent)

    def split(self, axis: int, extents: Sequence[int]) -> list["AffineMap"]:
        """Cuts `axis` into consecutive parts of the given sizes, and returns the map of each part."""
        if self.extents[axis] != sum(extents):
            raise ValueError("the parts do not add up")
        # An empty part has no elements, so any map will do for it. It gets that of index 0.
        bounds = ((start, stop) if stop > start else (0, 1) for start, stop in pairwise([0, *accumulate(extents)]))
        parts = ((slice(None),) * axis + (slice(start, stop),) for start, stop in bounds)
        return [AffineMap(self.scale[part], self.shift[part]) for part in parts]

    def padded(self, rank: int, axis: int, before: int, extent: int, after: int) -> "AffineMap":
        """Extends `axis` by `before` and `after` elements, which get scale 1 and shift 0."""
        scale, shift = self.at_rank(rank)
        shape = (*scale.shape[:axis], extent, *scale.shape[axis + 1 :])
        if math.prod(shape) // max(extent, 1) * (before + extent + after) > MAX_ELEMENTS:
            raise ValueError("the map would be too large")
        widths = [(before, after) if each == axis else (0, 0) for each in range(rank)]
        return AffineMap(
            np.pad(np.broadcast_to(scale, shape), widths, constant_values=1),
            np.pad(np.broadcast_to(shift, shape), widths),
        )

    def reshaped(self, old: Extents, new: Extents) -> "AffineMap | None":
        """The map of the same elements after a reshape, or None if dynamic dimensions make that unknowable.

        In memory order, the map is a block of values. Each value repeats for the axes after the block, and the whole
        block repeats for the axes before it. The search looks for the shortest run of new axes that holds a whole
        number of blocks. A run qualifies if the product of the new axes before it divides the product of the old axes
        before the block. The same test on the axes after it also suffices, because both shapes have the same number of
        elements.
        """
        if not self.extents:
            return self
        first, last = min(self.extents), max(self.extents) + 1
        scale, shift = self.at_rank(len(old))
        block = tuple(self.extents.get(axis, old[axis]) for axis in range(first, last))
        length, new = _quotient(block, ()), _with_inferred_size(new, (*old[:first], *block, *old[last:]))
        if length is None:
            return None
        for start, stop in sorted(
            ((a, b + 1) for b in range(len(new)) for a in range(b + 1)), key=lambda r: r[1] - r[0]
        ):
            size = _quotient(new[start:stop], ())
            tiles, repeats = _quotient(old[:first], new[:start]), _quotient(old[last:], new[stop:])
            if size and size <= MAX_ELEMENTS and (tiles or repeats) and size % (length * (tiles or repeats or 1)) == 0:
                tiles = tiles or size // (length * (repeats or 1))
                spread = (tiles, *block, size // (length * tiles))
                arrays = (each.reshape(1, *each.shape[first:last], 1) for each in (scale, shift))
                shape = (1,) * start + new[start:stop]
                return AffineMap(*(np.broadcast_to(each, spread).reshape(shape) for each in arrays))  # type: ignore[arg-type]
        return None


def _factors(extents: Extents) -> tuple[int, Counter[str]]:
    """The product of the fixed dimensions, and how often each dynamic dimension occurs."""
    return math.prod(e for e in extents if isinstance(e, int)), Counter(e for e in extents if isinstance(e, str))


def _quotient(above: Extents, below: Extents) -> int | None:
    """prod(above) / prod(below), if that is one positive integer for all values of the dynamic dimensions."""
    (top, top_symbols), (bottom, bottom_symbols) = _factors(above), _factors(below)
    return top // bottom if top_symbols == bottom_symbols and top > 0 and bottom > 0 and top % bottom == 0 else None


def _with_inferred_size(extents: Extents, same_size: Extents) -> Extents:
    """Replaces a dynamic dimension by a number, if having as many elements as `same_size` determines it."""
    for axis, extent in enumerate(extents):
        if isinstance(extent, str) and (value := _quotient(same_size, extents[:axis] + extents[axis + 1 :])):
            return (*extents[:axis], value, *extents[axis + 1 :])
    return extents
