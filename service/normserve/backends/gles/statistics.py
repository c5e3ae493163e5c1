"""The commands of a Statistics kernel.

A row that a work group can hold in registers takes one pass. Anything else is reduced to moments, along the rows and
then along the columns, and normalized in a second pass.
"""

from collections.abc import Iterator

from normserve.backends.gles.commands import (
    WIDTH,
    Command,
    Copy,
    DriverLimits,
    Range,
    Shader,
    ShaderDispatch,
    Tile,
    Uniform,
    channel_uniforms,
    divisor,
    epilogue_uniforms,
    over_tile,
    round_to_float32,
    storage_flags,
    table_flag,
    table_part,
    tiles,
)
from normserve.backends.rescaling import tiny_mean_square
from normserve.kernels import Statistic, Statistics
from normserve.tensors import ceil_div

ROW_QUADS = 4
WIDEST_GROUP = 1024
REDUCE_QUADS = 2
NORMALIZE_QUADS = 2
REDUCED_AT_ONCE = 64
"""The most items that one invocation reduces."""

_MOMENTS_BYTES = 16


def statistics_commands(kernel: Statistics, limits: DriverLimits) -> Iterator[Command]:
    widest = min(WIDEST_GROUP, 1 << limits.width.bit_length() - 1)
    if kernel.rows == 1 and kernel.columns % 4 == 0 and kernel.columns <= min(4 * ROW_QUADS * widest, limits.tile):
        yield from _in_registers(kernel, limits)
        return
    items = "source"
    for level, view in enumerate(_reductions(kernel)):
        partials = f"moments {level % 2}"
        yield from _reduce(kernel, view, items, partials, limits)
        items = partials
    yield from _normalize(kernel, items, limits)


def _in_registers(kernel: Statistics, limits: DriverLimits) -> Iterator[Command]:
    row_quads = kernel.columns // 4
    team_bits = max(1, (ceil_div(row_quads, ROW_QUADS) - 1).bit_length())
    shader = Shader("rows", _output_flags(kernel, limits), ROW_QUADS, max(WIDTH, 1 << team_bits))
    for tile in _tiles(kernel, limits):
        copies, table, uniforms = _output_arguments(kernel, tile, limits)
        rows = tile.size // kernel.columns
        uniforms |= {"team_bits": team_bits, "row_quads": row_quads, "row_count": rows}
        dispatch = over_tile(shader, tile, kernel, limits, {2: table}, uniforms)
        yield from copies
        yield dispatch._replace(groups=ceil_div(rows, shader.width >> team_bits))


def _reductions(kernel: Statistics) -> list[tuple[int, int, int]]:
    """The shape `[outer, length, inner]` of each reduction pass.

    Each pass reduces the result of the previous one, and the last leaves one set of moments per statistic.
    """
    views = []
    over_rows = (kernel.outer, kernel.rows, kernel.kept * kernel.columns)
    over_columns = (kernel.outer * kernel.kept, kernel.columns, 1)
    for outer, length, inner in (over_rows, over_columns):
        while length > 1:
            views.append((outer, length, inner))
            length = ceil_div(length, REDUCED_AT_ONCE)
    return views or [over_columns]


def _reduce(
    kernel: Statistics, view: tuple[int, int, int], items: str, partials: str, limits: DriverLimits
) -> Iterator[Command]:
    adds = kernel.residual and items == "source"
    storage = storage_flags(kernel.dtype, kernel.dtype, adds)
    if items == "source":
        centred = ("VARIANCE",) if kernel.statistic is Statistic.VARIANCE else ()
        shader = Shader("reduce", (*storage, "RAGGED", *centred), REDUCE_QUADS)
        itemsize = kernel.dtype.itemsize
    else:
        shader, itemsize = Shader("reduce", (*storage, "MERGE")), _MOMENTS_BYTES
    outer, length, inner = view
    plane, slots = length * inner, ceil_div(length, REDUCED_AT_ONCE) * inner
    # A plane is one `[length, inner]` slice. It is read in turns of `slots` items, and the last turn may be shorter.
    for tile in tiles((outer, ceil_div(plane, slots), slots), limits.tile):
        (first_plane, turn, slot), (planes, turns, tile_slots) = tile.origin, tile.shape
        offset = turn * slots + slot
        span = min(turns * tile_slots, plane - offset)
        if span <= 0:
            continue
        start, first, count = first_plane * plane + offset, first_plane * slots + slot, planes * tile_slots
        ranges = {
            0: limits.range(items, start, planes * span, itemsize),
            1: limits.range(partials, first, count, _MOMENTS_BYTES),
        }
        if adds:
            ranges[2] = ranges[0]._replace(role="residual")
        uniforms: dict[str, Uniform] = {
            **_moments_uniforms(kernel),
            "items_lead": limits.lead(start),
            "partial_lead": limits.lead(first),
            "partial_count": count,
            "plane": span,
            "slots": divisor(tile_slots),
            "resume": turn > 0,
        }
        yield ShaderDispatch(shader, ceil_div(count, shader.width), ranges, uniforms)


def _normalize(kernel: Statistics, partials: str, limits: DriverLimits) -> Iterator[Command]:
    aligned = ("ALIGNED",) if kernel.columns % 4 == 0 else ()
    shader = Shader("normalize", (*_output_flags(kernel, limits), *aligned), NORMALIZE_QUADS)
    for tile in _tiles(kernel, limits):
        (first_outer, _, first_kept, _, _), (outer, rows, kept, entries, repeat) = tile.origin, tile.shape
        first = first_outer * kernel.kept + first_kept
        copies, table, uniforms = _output_arguments(kernel, tile, limits)
        uniforms |= channel_uniforms(rows, kept, entries * repeat) | {"partial_lead": limits.lead(first)}
        ranges = {2: table, 5 if kernel.residual else 3: limits.range(partials, first, outer * kept, _MOMENTS_BYTES)}
        yield from copies
        yield over_tile(shader, tile, kernel, limits, ranges, uniforms)


def _tiles(kernel: Statistics, limits: DriverLimits) -> Iterator[Tile]:
    """The columns are viewed as `[entries, repeat]`, so that a tile begins with a table entry or lies within one."""
    repeat = min(kernel.repeat, kernel.columns)
    return tiles((kernel.outer, kernel.rows, kernel.kept, kernel.columns // repeat, repeat), limits.tile)


def _output_flags(kernel: Statistics, limits: DriverLimits) -> tuple[str, ...]:
    length = kernel.kept * kernel.columns // kernel.repeat
    # If a tile cannot hold the whole `kept` axis, it may begin at any index of that axis.
    period = kernel.kept * kernel.columns if kernel.kept * kernel.columns <= limits.tile else kernel.columns
    table = "ONE_ENTRY" if length == 1 else table_flag(kernel.repeat, period)
    storage = storage_flags(kernel.dtype, kernel.output_dtype, kernel.residual)
    return *storage, kernel.statistic.name, kernel.epilogue.function.name, table


def _output_arguments(
    kernel: Statistics, tile: Tile, limits: DriverLimits
) -> tuple[list[Copy], Range, dict[str, Uniform]]:
    """The copies, table range and uniforms that table.glsl, epilogue.glsl and normalized.glsl need."""
    (_, _, first_kept, first_entry, _), (_, _, kept, entries, repeat) = tile.origin, tile.shape
    length = kernel.kept * kernel.columns // kernel.repeat
    first, count = (first_kept * length // kernel.kept + first_entry, kept * entries) if length > 1 else (0, 1)
    copies, table, uniforms = table_part(2, length, first, count, limits)
    uniforms |= {"epsilon": round_to_float32(kernel.epsilon), "repeat": divisor(repeat), "entries": divisor(count)}
    return copies, table, uniforms | epilogue_uniforms(kernel.epilogue) | _moments_uniforms(kernel)


def _moments_uniforms(kernel: Statistics) -> dict[str, Uniform]:
    return {"tiny": tiny_mean_square(kernel), "zero_point": float(kernel.zero_point)}
