"""What a decoder may be asked to build."""

from collections.abc import Callable
from dataclasses import dataclass

from normserve.errors import Invalid, TooLarge
from normserve.tensors import Shape, span

MAX_TENSORS = 8192
"""In one body: more than the largest graph has slots."""
TEXT_BYTES = 32
"""The most that Python's objects take for each byte of parsed JSON."""

Reserve = Callable[[int], None]
"""Is told of memory before it is allocated, and raises if that cannot be had."""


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
