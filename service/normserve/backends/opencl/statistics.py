"""The launches of rows.cl, columns.cl and merge.cl. moments.cl explains the stages."""

from dataclasses import replace

from normserve.backends.opencl.dispatch import (
    Arguments,
    Dispatch,
    GroupLimits,
    Role,
    Structure,
    ceil_div,
    ceil_log2,
    divisor,
    floats,
    lanes_dividing,
    uint,
)
from normserve.kernels import Statistics
from normserve.tensors import DType

MOMENTS_BYTES = 16
ROW_TILES = [(256, 4), (256, 8), (512, 10), (512, 20)]
"""(work-items, vectors for each). A row takes the first that holds it, or else is cut into tiles of the first."""
COLUMN_TILES = {
    1: [(256, 16), (512, 32)],
    2: [(256, 16), (512, 32)],
    4: [(256, 8), (512, 16)],
    8: [(256, 16), (512, 16)],
}
"""Likewise, by lanes."""
SHORTEST_TEAM = 4
"""With fewer work-items, a load would use only part of the memory that it fetches."""
LINE_BYTES, SECTOR_BYTES = 128, 32
"""What a tile of columns should read from each row, and the least that is worth it to read the tensor only once."""
MERGE_TILE = 1024, 16


def dispatches(kernel: Statistics, limits: GroupLimits) -> list[Dispatch]:
    return _rows(kernel, limits) if kernel.rows == 1 else _columns(kernel, limits)


def _rows(kernel: Statistics, limits: GroupLimits) -> list[Dispatch]:
    lanes, choices = lanes_dividing(kernel.dtype), _fitting(ROW_TILES, limits, term_bytes=8)
    # Ragged edges need a work-item for each lane.
    if kernel.columns < SHORTEST_TEAM * lanes or choices[0][0] < lanes:
        lanes = lanes_dividing(kernel.dtype, kernel.columns)
    count, (length, ragged) = kernel.outer * kernel.kept, divmod(kernel.columns, lanes)
    group, depth = next((shape for shape in choices if shape[0] * shape[1] >= length), choices[0])
    order = ceil_log2(min(max(ceil_div(length, depth), lanes if ragged else min(length, SHORTEST_TEAM)), group))
    if length <= 2 << order:
        depth = 2
    tiles = ceil_div(length, depth << order)
    if kernel.repeat >= kernel.columns:
        table = "PER_ROW"
    elif kernel.repeat == 1 and not ragged:
        table = "PER_LANE"
    else:
        table = "PER_RUN" if kernel.repeat % lanes else "PER_VECTOR"
    macros = (table, "RAGGED") if ragged else (table,)
    structure = Structure(("moments", "epilogue", "rows"), macros, kernel.dtype, lanes, group, depth)
    shape = *map(uint, (count, kernel.columns, order)), divisor(tiles), divisor(kernel.kept)
    return _stages(kernel, limits, structure, count * tiles << order, shape, parts=tiles)


def _columns(kernel: Statistics, limits: GroupLimits) -> list[Dispatch]:
    lanes = lanes_dividing(kernel.dtype, kernel.kept * kernel.columns)
    line = kernel.kept * kernel.columns // lanes

    def tallest(group: int, nbytes: int) -> int:
        """How many work-items can stand above each other in a tile that is `nbytes` wide."""
        return max(1, group >> ceil_log2(min(line, nbytes // (lanes * kernel.dtype.itemsize))))

    choices = _fitting(COLUMN_TILES[lanes], limits, term_bytes=4 * lanes)
    whole = [(g, d) for g, d in choices if kernel.columns == 1 and tallest(g, SECTOR_BYTES) * d >= kernel.rows]
    group, depth = (whole or choices)[0]
    team = min(1 << ceil_log2(ceil_div(kernel.rows, depth)), tallest(group, SECTOR_BYTES if whole else LINE_BYTES))
    tiles = ceil_div(kernel.rows, team * depth)
    structure = Structure(("moments", "epilogue", "columns"), ("COLUMNS",), kernel.dtype, lanes, group, depth)
    shape = (
        *map(uint, (kernel.outer, kernel.rows, ceil_log2(group // team))),
        *(divisor(line), divisor(tiles), uint(kernel.kept), divisor(kernel.columns)),
    )
    return _stages(kernel, limits, structure, kernel.outer * tiles * line * team, shape, parts=tiles * kernel.columns)


def _fitting(tiles: list[tuple[int, int]], limits: GroupLimits, term_bytes: int) -> list[tuple[int, int]]:
    """The first tile, shrunk if it must be, and those of the others that the device can run."""
    most = limits.group_for(term_bytes)
    (group, depth), *larger = tiles
    return [(min(group, most), depth), *(tile for tile in larger if tile[0] <= most)]


def _stages(
    kernel: Statistics, limits: GroupLimits, structure: Structure, items: int, shape: Arguments, parts: int
) -> list[Dispatch]:
    """One launch if each statistic is in one part, and else three."""
    epsilon = floats(kernel.epsilon)
    arguments = (
        *Role,
        *shape,
        *(divisor(kernel.repeat), uint(kernel.kept * kernel.columns // kernel.repeat)),
        *(epsilon, floats(kernel.epilogue.a), floats(kernel.epilogue.b)),
    )

    def stage(name: str, function: str) -> Dispatch:
        macros = *structure.macros, name, kernel.statistic.name, function
        return Dispatch(replace(structure, macros=macros), items, arguments)

    if parts == 1:
        return [stage("WHOLE", kernel.epilogue.function.name)]
    count, elements = kernel.outer * kernel.kept, kernel.rows * kernel.columns
    [(group, depth)] = _fitting([MERGE_TILE], limits, term_bytes=8)
    order = ceil_log2(min(ceil_div(parts, depth), group))
    merge = Dispatch(
        Structure(("moments", "merge"), (kernel.statistic.name,), DType.FLOAT32, 1, group, depth),
        count << order,
        (Role.SCRATCH, *map(uint, (count, parts, order)), floats(elements), epsilon),
        scratch_bytes=count * (parts + 1) * MOMENTS_BYTES,
    )
    return [stage("MEASURE", "IDENTITY"), merge, stage("APPLY", kernel.epilogue.function.name)]
