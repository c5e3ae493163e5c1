"""Limits on the tensors and JSON that a codec will decode, so that a small request cannot use unbounded memory."""

from collections.abc import Callable
from dataclasses import dataclass

from normserve.errors import Invalid, TooLarge
from normserve.tensors import Shape, span

MAX_TENSORS = 8192
"""The most tensors in one request body. It is more than the largest allowed graph can use."""
TEXT_BYTES = 32
"""The most memory that Python's objects take for each byte of JSON text that is parsed."""

Reserve = Callable[[int], None]
"""A codec calls this with a number of bytes before it allocates them. It raises if the memory budget has no room."""


@dataclass(frozen=True)
class TensorLimits:
    max_rank: int = 6
    max_elements: int = 2**40
    max_json_bytes: int = 32 * 2**20
    max_json_values: int = 4_000_000
    max_json_lists: int = 1_000_000
    max_tensors: int = MAX_TENSORS

    def check_shape(self, field: str, shape: Shape) -> None:
        if len(shape) > self.max_rank:
            raise Invalid.at(field, "rank_too_high", f"{field} has rank {len(shape)}; the limit is {self.max_rank}")
        if span(shape) > self.max_elements:
            message = f"{field}'s extents multiply to more than the limit of {self.max_elements:,} elements"
            raise TooLarge.at(field, "too_many_elements", message)
