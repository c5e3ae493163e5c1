"""Which routine runs a kernel, and how its tensor is cut into units that threads can take in any order."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from normserve.backends.cpu.loader import Structure
from normserve.kernels import Affine, Kernel, Statistic, Statistics, Window

# All in elements.
VECTOR = 16  # The widest; every narrower one divides it.
TILE = 1024  # Coefficients or moments that a unit keeps on its stack, in the first-level cache.
PITCH = TILE + 2 * VECTOR  # From one such array to the next. A whole page would make them collide in that cache.
BATCH = 4096  # What is read twice in a row, the second time from that cache.
STAGE = 16 * 1024  # A window's sums on the stack: room for four times the widest halo, one vector deep.
TAPS = 16  # The most terms of a window that are added in a row.
SHARE = 16 * 1024  # The least that repays a thread's help.
UNIT = 64 * 1024  # The most in a unit, where there is a choice: what one thread may be left waiting for.

AHEAD = 2048  # Bytes to prefetch ahead, since the processor's own prefetcher stops at each page.
CACHED = 4 * 2**20  # Bytes of a tensor that is likely in some cache, where prefetching only takes load slots.

MEASURE, APPLY = 1, 2


class Runs(NamedTuple):
    """Affine, where a channel's run is at least a vector long. A unit is `step` elements."""

    size: int
    step: int
    outer: int
    channels: int
    inner: int
    entries: int
    a: float
    b: float
    ahead: int


class Columns(NamedTuple):
    """Affine, each group as rows of `span` elements. A unit is `rows` of those by `tile` columns."""

    group_size: int
    span: int
    rows: int
    blocks: int
    tile: int
    tiles: int
    channels: int
    inner: int
    entries: int
    a: float
    b: float
    ahead: int


class Windows(NamedTuple):
    """Window, over `lines` of `[width, inner]`. A unit is `block` lines by `span` positions by `depth` of inner."""

    lines: int
    height: int
    width: int
    inner: int
    before: int
    after: int
    left: int  # `before` and `after`, cut to what the width can hold.
    right: int
    block: int
    batch: int
    span: int
    spans: int
    depth: int
    depths: int
    kappa: float
    coeff: float
    beta: float
    least: float  # The bases for which the quick power is accurate.
    most: float


class Moments(NamedTuple):
    """Statistics. A unit is one of `parts` of the elements of `tile` statistics."""

    phases: int
    outer: int
    rows: int
    kept: int
    columns: int
    repeat: int
    entries: int
    tile: int
    tiles: int
    part: int
    parts: int
    batch: int  # Statistics measured before any is applied; or, across columns, rows taken as one.
    centred: int
    weight: float  # The divisor is max(sqrt(weight · Σ + epsilon), floor).
    epsilon: float
    floor: float
    a: float
    b: float
    ahead: int


@dataclass(frozen=True)
class Tiling:
    structure: Structure
    units: int
    threads: int
    passes: tuple[tuple, ...]
    """The numbers of each pass over the units. A pass ends before the next begins."""
    scratch_bytes: int = 0


def tile(kernel: Kernel, threads: int) -> Tiling:
    threads = max(1, min(threads, kernel.size // SHARE))
    step = _even(kernel.size, min(UNIT, max(SHARE, kernel.size // (4 * threads))), 4 * VECTOR, threads)
    match kernel:
        case Affine():
            return _affine(kernel, threads, step)
        case Window():
            return _window(kernel, threads, step)
        case Statistics():
            return _statistics(kernel, threads, step)
    raise NotImplementedError(kernel)


def _count(total: int, piece: int) -> int:
    return -(-total // piece)


def _even(total: int, most: int, multiple: int = 1, among: int = 1) -> int:
    """The size of equal pieces of about `most` at most, in a number that `among` threads share evenly."""
    pieces = _count(_count(total, max(most, 1)), among) * among
    return min(total, _count(_count(total, pieces), multiple) * multiple)


def _ahead(kernel: Kernel) -> int:
    return AHEAD // kernel.dtype.itemsize if kernel.size * kernel.dtype.itemsize > CACHED else 0


def _fold(width: int, rows: int) -> int:
    """How many narrow rows to take as one, so that it is several vectors long, and whole vectors if possible."""
    whole = VECTOR // math.gcd(width, VECTOR)
    return max(1, min(rows, TILE // width, whole * _count(4 * VECTOR, whole * width)))


def _affine(kernel: Affine, threads: int, step: int) -> Tiling:
    groups, outer, channels, inner = kernel.groups, kernel.outer, kernel.channels, kernel.inner
    if channels == 1:
        outer, inner = 1, outer * inner
    if outer == 1:
        groups, channels = 1, groups * channels
    choices = kernel.dtype, kernel.epilogue.function
    shared = channels, inner, groups * channels, kernel.epilogue.a, kernel.epilogue.b, _ahead(kernel)
    # Runs of a few vectors spend much of their time at the borders. Many rows repay spreading the coefficients.
    if inner >= (4 * VECTOR if outer >= 16 else VECTOR):
        runs = Runs(kernel.size, step, outer, *shared)
        return Tiling(("runs", *choices), _count(kernel.size, step), threads, (runs,))

    fold = _fold(channels * inner, outer)
    span, all_rows = fold * channels * inner, _count(outer, fold)
    width = _even(span, TILE, VECTOR)
    rows = _even(all_rows, step // width, among=threads if groups == 1 else 1)
    columns = Columns(kernel.size // groups, span, rows, _count(all_rows, rows), width, _count(span, width), *shared)
    return Tiling(("columns", *choices), groups * columns.blocks * columns.tiles, threads, (columns,))


def _window(kernel: Window, threads: int, step: int) -> Tiling:
    lines, width, inner = kernel.outer * kernel.height, kernel.width, kernel.inner
    left, right = min(kernel.before, width - 1), min(kernel.after, width - 1)
    halo = left + right
    if kernel.height == 1 and inner >= 4 * VECTOR:
        routine, batch = "direct", 1
        depth = _even(inner, max(8 * VECTOR, BATCH * 3 // 2 // (halo + 1)), VECTOR)
        span = _even(width, step // depth)
    else:
        routine = "staged"
        span = min(width, 3 * halo + 1)  # Sums in the halo are taken twice, so keep it a small part.
        room = STAGE // (span + halo)
        depth = inner if inner <= room else _even(inner, room // VECTOR * VECTOR, VECTOR)
        span = _even(width, min(max(span, 2 * BATCH // depth), STAGE // depth - halo))
        batch = max(1, BATCH // 2 // ((span + halo) * depth))
    block = _even(lines, step // (span * depth))
    spans, depths = _count(width, span), _count(inner, depth)

    # An error in the last place of β·log2(base) grows with it, so the quick power keeps to results within 2^±32.
    reach = 2.0 ** min(100, 32 / max(abs(kernel.beta), 0.25))
    numbers = Windows(
        *(lines, kernel.height, width, inner, kernel.before, kernel.after, left, right),
        *(block, batch, span, spans, depth, depths),
        *(kernel.kappa, kernel.coeff, kernel.beta, 1 / reach, reach),
    )
    power = "three_quarters" if kernel.beta == 0.75 else "any"
    length = "short" if kernel.before + kernel.after < TAPS else "long"
    return Tiling((routine, kernel.dtype, power, length), _count(lines, block) * spans * depths, threads, (numbers,))


def _statistics(kernel: Statistics, threads: int, step: int) -> Tiling:
    outer, rows, kept, columns = kernel.outer, kernel.rows, kernel.kept, kernel.columns
    count = rows * columns
    if rows == 1 or columns > TILE // 4:
        routine, length, grain = "along", count, VECTOR
        tile = _even(outer * kept, step // count)
        batch = states = max(1, min(tile, TILE, BATCH // count))
        groups = tiles = _count(outer * kept, tile)
    else:
        routine, length = "across", rows
        tile = _even(kept, TILE // columns, VECTOR // math.gcd(columns, VECTOR))
        tile = min(tile, TILE // columns)
        batch = grain = _fold(kept * columns, rows) if tile == kept else 1
        tiles = _count(kept, tile)
        groups, states = outer * tiles, batch * tile * columns

    # Too few statistics to keep the threads evenly busy: measure parts of them, and merge those before applying.
    few = groups % threads and groups < 4 * threads and (routine == "across" or tile == 1)
    # Long lines take many parts, so that a part of their table stays in cache from one line to the next.
    longest = max(step, length // (16 * threads)) if routine == "along" else length
    part = _even(length, longest, grain, threads) if few else length
    parts = _count(length, part)

    norm = kernel.statistic is Statistic.NORM
    numbers = Moments(
        *(MEASURE | APPLY, outer, rows, kept, columns, kernel.repeat, kept * columns // kernel.repeat),
        *(tile, tiles, part, parts, batch, kernel.statistic is Statistic.VARIANCE),
        *((1.0, 0.0, kernel.epsilon) if norm else (1 / count, kernel.epsilon, 0.0)),
        *(kernel.epilogue.a, kernel.epilogue.b, _ahead(kernel)),
    )
    structure = routine, kernel.dtype, kernel.epilogue.function
    if parts == 1:
        return Tiling(structure, groups, threads, (numbers,))
    passes = numbers._replace(phases=MEASURE), numbers._replace(phases=APPLY)
    return Tiling(structure, groups * parts, threads, passes, groups * parts * 3 * states * np.float64().itemsize)
