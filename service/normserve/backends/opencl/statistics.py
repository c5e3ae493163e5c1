"""The dispatches of rows.cl, columns.cl and merge.cl. moments.cl explains the stages."""

from dataclasses import replace
from typing import NamedTuple

from normserve.backends.opencl.dispatch import (
    Arguments,
    Dispatch,
    GroupLimits,
    Role,
    Structure,
    ceil_log2,
    divisor,
    floats,
    quantization,
    uint,
    vector_lanes,
)
from normserve.backends.rescaling import tiny_mean_square
from normserve.kernels import Statistics
from normserve.tensors import DType, ceil_div

MOMENTS_BYTES = 16
ROW_TILES = [(256, 4), (256, 8), (512, 10), (512, 20)]
"""Tile sizes, as (work-items, vectors per work-item). A row uses the first tile that is large enough to hold it."""
DEEP_ROW_TILE = 128, 8
"""The tile for the pieces of a longer row. It also replaces ROW_TILES[0] for 8-bit types, whose vectors are 8 bytes."""
COLUMN_TILES = [(256, 16), (512, 32)]
"""Tile sizes for columns, in the same form as ROW_TILES. A column that fits in neither is cut into pieces."""
COLUMN_VECTOR_BYTES = 8
"""Columns use short vectors, because each lane has its own statistic to reduce. Half the lanes is half that work."""
SHORTEST_TEAM = 4
"""The fewest work-items that share a row. With fewer, a load would use only part of the memory that it fetches."""
LINE_BYTES, SECTOR_BYTES = 128, 32
"""A tile of columns should read LINE_BYTES of each row. It may read only SECTOR_BYTES if that saves a second pass."""
MERGE_TILE = 256, 32
APPLY_ROW_TEAM, APPLY_ROW_DEPTH, APPLY_COLUMN_DEPTH = 16, 1, 4
"""The APPLY stage sums nothing, so its tiles can be small. A work-group then spans several rows that share
coefficients.
"""


class LaunchGrid(NamedTuple):
    """How one launch of rows.cl or columns.cl covers the tensor."""

    structure: Structure
    items: int
    shape: Arguments
    parts: int
    """How many separate sets of moments the launch computes for each statistic."""


def dispatches(kernel: Statistics, limits: GroupLimits) -> list[Dispatch]:
    """One dispatch if each statistic is in one part, and else three."""
    grid_of = _rows if kernel.rows == 1 else _columns
    grid = grid_of(kernel, limits, measures=True)
    if grid.parts == 1:
        return [_stage(kernel, grid, "WHOLE")]
    return [
        _stage(kernel, grid, "MEASURE"),
        _merge(kernel, limits, grid.parts),
        _stage(kernel, grid_of(kernel, limits, measures=False), "APPLY"),
    ]


def _rows(kernel: Statistics, limits: GroupLimits, measures: bool) -> LaunchGrid:
    [deep] = _fitting([DEEP_ROW_TILE], limits, term_bytes=8)
    choices = _fitting([deep, *ROW_TILES[1:]] if kernel.dtype.is_integer else ROW_TILES, limits, term_bytes=8)
    lanes = vector_lanes(kernel)
    # Ragged edges need a work-item for each lane.
    if kernel.columns < SHORTEST_TEAM * lanes or choices[0][0] < lanes:
        lanes = vector_lanes(kernel, kernel.columns)
    count, (length, ragged) = kernel.outer * kernel.kept, divmod(kernel.columns, lanes)
    group, depth = next((tile for tile in choices if tile[0] * tile[1] >= length), deep)
    order = ceil_log2(min(max(ceil_div(length, depth), lanes if ragged else min(length, SHORTEST_TEAM)), group))
    if not measures:
        depth, order = APPLY_ROW_DEPTH, ceil_log2(min(APPLY_ROW_TEAM, group))
    elif length <= 2 << order:
        depth = 2
    tiles = ceil_div(length, depth << order)
    if kernel.repeat >= kernel.columns:
        table = "PER_ROW"
    elif kernel.repeat == 1 and not ragged:
        table = "PER_LANE"
    else:
        table = "PER_RUN" if kernel.repeat % lanes else "PER_VECTOR"
    macros = (table, "RAGGED") if ragged else (table,)
    structure = Structure(
        ("moments", "epilogue", "rows"), macros, kernel.dtype, kernel.output_dtype, lanes, group, depth
    )
    shape = divisor(count), *map(uint, (kernel.columns, order, tiles)), divisor(kernel.kept)
    return LaunchGrid(structure, count * tiles << order, shape, parts=tiles)


def _columns(kernel: Statistics, limits: GroupLimits, measures: bool) -> LaunchGrid:
    lanes = vector_lanes(kernel, kernel.kept * kernel.columns, COLUMN_VECTOR_BYTES // kernel.dtype.itemsize)
    line = kernel.kept * kernel.columns // lanes

    def tallest(group: int, nbytes: int) -> int:
        """The height, in work-items, of a tile that is `nbytes` wide and has `group` work-items."""
        return max(1, group >> ceil_log2(min(line, nbytes // (lanes * kernel.dtype.itemsize))))

    choices = _fitting(COLUMN_TILES, limits, term_bytes=4 * lanes)
    whole = [(g, d) for g, d in choices if kernel.columns == 1 and tallest(g, SECTOR_BYTES) * d >= kernel.rows]
    group, depth = (whole or choices)[0]
    if not whole and lanes <= 2:  # Fewer lanes leave registers for more rows.
        depth *= 2
    if not measures:
        depth = APPLY_COLUMN_DEPTH
    team = min(1 << ceil_log2(ceil_div(kernel.rows, depth)), tallest(group, SECTOR_BYTES if whole else LINE_BYTES))
    tiles = ceil_div(kernel.rows, team * depth)
    structure = Structure(
        ("moments", "epilogue", "columns"), ("COLUMNS",), kernel.dtype, kernel.output_dtype, lanes, group, depth
    )
    shape = (
        *map(uint, (kernel.outer, kernel.rows, ceil_log2(group // team))),
        *(divisor(line), divisor(tiles), uint(kernel.kept), divisor(kernel.columns)),
    )
    return LaunchGrid(structure, kernel.outer * tiles * line * team, shape, parts=tiles * kernel.columns)


def _fitting(tiles: list[tuple[int, int]], limits: GroupLimits, term_bytes: int) -> list[tuple[int, int]]:
    """The tiles that the device can run. The first is always kept, with fewer work-items if necessary."""
    most = limits.group_for(term_bytes)
    (group, depth), *larger = tiles
    return [(min(group, most), depth), *(tile for tile in larger if tile[0] <= most)]


def _stage(kernel: Statistics, grid: LaunchGrid, name: str) -> Dispatch:
    # MEASURE stores no result, so one program serves every epilogue and output type. It does store the sums.
    measures, adds = name == "MEASURE", kernel.residual and name != "APPLY"
    function = "IDENTITY" if measures else kernel.epilogue.function.name
    macros = *grid.structure.macros, name, kernel.statistic.name, function, *["RESIDUAL"] * adds
    structure = replace(grid.structure, macros=macros, output_dtype=kernel.dtype if measures else kernel.output_dtype)
    source = Role.SUM if kernel.residual and not adds else Role.SOURCE
    streams = (source, Role.RESIDUAL, Role.TARGET, Role.SUM) if kernel.rows == 1 else (source, Role.TARGET)
    arguments = (
        *(*streams, Role.TABLE, Role.SCRATCH, *grid.shape),
        *(divisor(kernel.repeat), uint(kernel.kept * kernel.columns // kernel.repeat)),
        *map(floats, (kernel.epsilon, tiny_mean_square(kernel), kernel.zero_point)),
        *(floats(kernel.epilogue.a), floats(kernel.epilogue.b), quantization(kernel)),
    )
    return Dispatch(structure, grid.items, arguments)


def _merge(kernel: Statistics, limits: GroupLimits, parts: int) -> Dispatch:
    count = kernel.outer * kernel.kept
    [(group, depth)] = _fitting([MERGE_TILE], limits, term_bytes=8)
    order = ceil_log2(min(parts, group))
    numbers = kernel.rows * kernel.columns, kernel.epsilon, tiny_mean_square(kernel)
    return Dispatch(
        Structure(("moments", "merge"), (kernel.statistic.name,), DType.FLOAT32, DType.FLOAT32, 1, group, depth),
        count << order,
        (Role.SCRATCH, *map(uint, (count, parts, order)), *map(floats, numbers)),
        scratch_bytes=count * (parts + 1) * MOMENTS_BYTES,
    )
