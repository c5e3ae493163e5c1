"""The calling conventions that `--with` asks for, such as strided or unaligned arrays.

A convention is tested by variants of a *control*, which is an ordinary case. A variant has its control's values, but is
passed to the kernel in another way. So if the control passes and the variant fails, the convention is the cause.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from normserve.check.worker import Placement
from normserve.tensors import Choice, Descriptor, Layout, Shape, ceil_div


class Convention(Choice):
    STRIDES = "strides"
    HIGHER_RANK = "higher-rank"
    UNALIGNED = "unaligned"
    IN_PLACE = "in-place"
    EMPTY = "empty"
    FLOAT32_PARAMETERS = "float32-parameters"
    BATCH_INVARIANCE = "batch-invariance"


EVERY_CONVENTION = "conventions"
"""The word for `--with` that asks for every convention that suits the operator and the kernel."""
MEMORY_CONVENTIONS = (Convention.STRIDES, Convention.UNALIGNED, Convention.IN_PLACE)
"""These concern where arrays lie in memory, which a file cannot express."""

_GAP_MULTIPLE = 16
"""Gaps between rows are a multiple of this many elements, so that they change the strides but not the alignment."""
_LARGE_CONTROL = 2**18
"""In elements. To save time, a larger control gets only the first variant of most conventions."""
_SMALLER_BATCHES = (4, 16, 64, 128, 255)
"""The sizes of the partial batches. They lie between the row counts at which kernels often change their block size."""


@dataclass(frozen=True)
class Variant:
    """How a case differs from its control."""

    name: str
    """The case's name is this, followed by its control's name."""
    words: str
    """How the report describes the variant. The text completes "With …, the kernel fails"."""
    conventions: tuple[Convention, ...]
    leading: Shape = ()
    """If set, the data's first axis is split into these axes."""
    items: range | None = None
    """If set, the case has only these items of its control's batch."""
    moved: tuple[str, ...] = ()
    """The roles of the arrays that are strided or unaligned: data, residual, parameter or output."""
    sliced_axis: int | None = None
    """The axis along which those arrays are slices of wider buffers."""
    memory_order: tuple[int, ...] = ()
    """Their axes from the outermost in memory to the innermost, if that is not the order of their shape."""

    def shape(self, control: Shape) -> Shape:
        return (*(self.leading or [control[0] if self.items is None else len(self.items)]), *control[1:])

    def placements(self, shapes: Mapping[str, Shape], roles: Mapping[str, str]) -> dict[str, Placement]:
        """Where each array lies that is not contiguous and aligned."""
        moved = [name for name in shapes if roles[name] in self.moved]
        if Convention.UNALIGNED in self.conventions:
            return {name: Placement(offset=1) for name in moved}
        return {name: Placement(self._strides(shapes[name], index)) for index, name in enumerate(moved)}

    def _strides(self, shape: Shape, index: int) -> tuple[int, ...]:
        """In elements. Each array has another gap, to reveal a kernel that uses one array's stride for another."""
        strides, stride = [0] * len(shape), 1
        for axis in reversed(self.memory_order or range(len(shape))):
            strides[axis], stride = stride, stride * shape[axis]
            if axis == self.sliced_axis:
                stride += _GAP_MULTIPLE * (ceil_div(stride, 2 * _GAP_MULTIPLE) + index)
        return tuple(strides)


def variants(asked: Collection[Convention], data: Descriptor, is_image: bool, single_items: int) -> Iterator[Variant]:
    """The variants of a control that has this data. `single_items` of its items are also run one at a time."""
    shape = data.shape
    ranks = list(_higher_ranks(shape)) if Convention.HIGHER_RANK in asked else []
    strided = list(_strided(len(shape), data.layout if is_image else None))
    in_place = Variant("in-place", "an output that is the input", (Convention.IN_PLACE,))
    # Real models combine conventions: an attention layer normalizes the heads of a fused QKV buffer, often in place.
    combined = [_combined(rank, each) for rank in ranks for each in _strided(len(rank.shape(shape)), None)]
    combined += [_combined(in_place, strided[0])] if Convention.IN_PLACE in asked else []
    by_convention = {
        Convention.STRIDES: strided + combined,
        Convention.HIGHER_RANK: ranks,
        Convention.UNALIGNED: list(_unaligned()),
        Convention.IN_PLACE: [in_place],
        Convention.FLOAT32_PARAMETERS: [Variant("float32", "float32 parameters", (Convention.FLOAT32_PARAMETERS,))],
    }
    for convention, found in by_convention.items():
        if convention in asked:
            yield from found[:1] if data.size > _LARGE_CONTROL else found
    if Convention.EMPTY in asked and len(shape) > 1:
        yield Variant("empty", "no rows", (Convention.EMPTY,), items=range(0))
    if Convention.BATCH_INVARIANCE in asked and len(shape) > 1 and shape[0] > 1:
        yield from _parts_of_batch(shape[0], single_items)


def _strided(rank: int, layout: Layout | None) -> Iterator[Variant]:
    """The sliced and transposed variants. `layout` is a feature map's layout, or None if the data is a set of rows."""
    words, inputs, last = "rows that are a slice of a wider buffer", ("data", "residual"), rank - 1
    plain = Variant("", "", (Convention.STRIDES,), moved=inputs)
    yield replace(plain, name="sliced", words=words, sliced_axis=last)
    if rank > 1:
        order = (*range(rank - 2), last, last - 1)
        yield replace(plain, name="transposed", words="a transposed view", memory_order=order)
        words = "an output that is a slice of a wider buffer"
        yield replace(plain, name="sliced-output", words=words, sliced_axis=last, moved=(*inputs, "output"))
    if rank > 2:
        axis = 1 if layout else last - 1
        yield replace(plain, name="sliced-outer", words=f"a slice along axis {axis}", sliced_axis=axis)
        order = (*range(rank - 3), last - 1, last - 2, last)
        if layout:
            order = (0, 2, 3, 1) if layout is Layout.NCHW else (0, 3, 1, 2)
        yield replace(plain, name="permuted", words="a view with permuted axes", memory_order=order)


def _combined(other: Variant, strided: Variant) -> Variant:
    name, words = f"{strided.name}-{other.name}", f"{other.words} and {strided.words}"
    return replace(
        strided, name=name, words=words, conventions=strided.conventions + other.conventions, leading=other.leading
    )


def _higher_ranks(shape: Shape) -> Iterator[Variant]:
    def smallest_factor(count: int) -> int:
        return next((factor for factor in range(2, math.isqrt(count) + 1) if count % factor == 0), 1)

    if len(shape) == 2:
        batch = smallest_factor(shape[0])
        tokens = smallest_factor(shape[0] // batch)
        for leading in ((batch, shape[0] // batch), (batch, tokens, shape[0] // batch // tokens)):
            rank = len(leading) + 1
            yield Variant(f"rank{rank}", f"rank {rank}", (Convention.HIGHER_RANK,), leading)


def _unaligned() -> Iterator[Variant]:
    """Many kernels test the alignment of some of their pointers, and forget the others."""
    for name, words, moved in (
        ("unaligned", "unaligned arrays", ("data", "residual", "parameter", "output")),
        ("unaligned-input", "an unaligned input", ("data",)),
        ("unaligned-parameters", "an unaligned parameter or residual", ("parameter", "residual")),
        ("unaligned-output", "an unaligned output", ("output",)),
    ):
        yield Variant(name, words, (Convention.UNALIGNED,), moved=moved)


def _parts_of_batch(count: int, single_items: int) -> Iterator[Variant]:
    plain = Variant("", "rows taken out of a larger batch", (Convention.BATCH_INVARIANCE,))
    for item in sorted({index * (count - 1) // (single_items - 1) for index in range(single_items)}):
        yield replace(plain, name=f"alone-{item}", items=range(item, item + 1))
    for size in (each for each in _SMALLER_BATCHES if each < count):
        yield replace(plain, name=f"last-{size}", items=range(count - size, count))
