"""Which routine runs a kernel, and how its tensor is cut into units that threads can take in any order."""

import math
from dataclasses import dataclass

from normserve.backends.cpu import abi
from normserve.backends.cpu.abi import APPLY, BATCH, MEASURE, STAGE, TAPS, TILE, VECTOR, Structure
from normserve.kernels import Affine, Image, Kernel, Lookup, Statistic, Statistics, Window
from normserve.tensors import DType, Layout

LEAST_SHARE = 16 * 1024
"""The fewest elements that repay a thread's help."""
LARGEST_UNIT = 64 * 1024
"""The most elements in a unit, where there is a choice: what one thread may be left waiting for."""
CACHED_BYTES = 4 * 2**20
"""A tensor up to this size is likely in some cache, where prefetching only takes load slots."""
SHUFFLED_CHANNELS = 4
"""Up to so many interleaved channels have code of their own."""


@dataclass(frozen=True)
class Tiling:
    structure: Structure
    units: int
    threads: int
    passes: tuple[tuple, ...]
    """The routine's arguments for each pass over the units. A pass ends before the next begins."""
    scratch_bytes: int = 0


def tile(kernel: Kernel, threads: int) -> Tiling:
    threads = max(1, min(threads, kernel.size // LEAST_SHARE))
    most = min(LARGEST_UNIT, max(LEAST_SHARE, kernel.size // (4 * threads)))
    step = _piece_size(kernel.size, most, 4 * VECTOR, threads)
    match kernel:
        case Affine():
            return _affine(kernel, threads, step)
        case Window():
            return _window(kernel, threads, step)
        case Statistics():
            return _statistics(kernel, threads, step)
        case Image():
            return _image(kernel, threads, step)
        case Lookup():
            arguments = abi.Bytes(kernel.size, step, _prefetch_distance(kernel))
            return Tiling(("lookup",), _ceil_div(kernel.size, step), threads, (arguments,))


def _ceil_div(total: int, piece: int) -> int:
    return -(-total // piece)


def _piece_size(total: int, most: int, multiple: int = 1, among: int = 1) -> int:
    """The size of equal pieces of about `most` at most, in a number that `among` threads share evenly."""
    pieces = _ceil_div(_ceil_div(total, max(most, 1)), among) * among
    return min(total, _ceil_div(_ceil_div(total, pieces), multiple) * multiple)


def _prefetch_distance(kernel: Kernel) -> int:
    itemsize = max(kernel.dtype.itemsize, kernel.output_dtype.itemsize)
    return abi.PREFETCH_BYTES // itemsize if kernel.size * itemsize > CACHED_BYTES else 0


def _rows_to_join(width: int, rows: int) -> int:
    """How many narrow rows to take as one, so that it is several vectors long, and whole vectors if possible."""
    whole = VECTOR // math.gcd(width, VECTOR)
    return max(1, min(rows, TILE // width, whole * _ceil_div(4 * VECTOR, whole * width)))


def _quantization(kernel: Kernel) -> tuple[float, int]:
    return (kernel.conversion.multiplier, kernel.conversion.zero_point) if kernel.conversion else (1.0, 0)


def _choices(kernel: Affine | Statistics) -> Structure:
    return kernel.dtype, kernel.epilogue.function, kernel.output_dtype, abi.RESIDUAL if kernel.residual else abi.PLAIN


def _affine(kernel: Affine, threads: int, step: int) -> Tiling:
    groups, outer, channels, inner = kernel.groups, kernel.outer, kernel.channels, kernel.inner
    if channels == 1:
        outer, inner = 1, outer * inner
    if outer == 1:
        groups, channels = 1, groups * channels
    ending = kernel.epilogue.a, kernel.epilogue.b, *_quantization(kernel)
    shared = channels, inner, groups * channels, _prefetch_distance(kernel), *ending
    # Runs of a few vectors spend much of their time at the borders. Many rows repay broadcasting the coefficients.
    if inner >= (4 * VECTOR if outer >= 16 else VECTOR):
        runs = abi.Runs(kernel.size, step, outer, *shared)
        return Tiling(("runs", *_choices(kernel)), _ceil_div(kernel.size, step), threads, (runs,))

    joined = _rows_to_join(channels * inner, outer)
    span, all_rows = joined * channels * inner, _ceil_div(outer, joined)
    width = _piece_size(span, TILE, VECTOR)
    rows = _piece_size(all_rows, step // width, among=threads if groups == 1 else 1)
    blocks, tiles = _ceil_div(all_rows, rows), _ceil_div(span, width)
    columns = abi.Columns(kernel.size // groups, span, rows, blocks, width, tiles, *shared)
    return Tiling(("columns", *_choices(kernel)), groups * blocks * tiles, threads, (columns,))


def _window(kernel: Window, threads: int, step: int) -> Tiling:
    lines, width, inner = kernel.outer * kernel.height, kernel.width, kernel.inner
    left, right = min(kernel.before, width - 1), min(kernel.after, width - 1)
    halo = left + right
    if kernel.height == 1 and inner >= 4 * VECTOR:
        routine, batch = "direct", 1
        depth = _piece_size(inner, max(8 * VECTOR, BATCH * 3 // 2 // (halo + 1)), VECTOR)
        span = _piece_size(width, step // depth)
    else:
        routine = "staged"
        span = min(width, 3 * halo + 1)  # Sums in the halo are taken twice, so keep it a small part.
        room = STAGE // (span + halo)
        depth = inner if inner <= room else _piece_size(inner, room // VECTOR * VECTOR, VECTOR)
        span = _piece_size(width, min(max(span, 2 * BATCH // depth), STAGE // depth - halo))
        batch = max(1, BATCH // 2 // ((span + halo) * depth))
    block = _piece_size(lines, step // (span * depth))
    spans, depths = _ceil_div(width, span), _ceil_div(inner, depth)

    # The rounding error of β·log2(base) grows with its size, so the polynomial power is used for results within 2^±32.
    reach = 2.0 ** min(100, 32 / max(abs(kernel.beta), 0.25))
    arguments = abi.Windows(
        *(lines, kernel.height, width, inner, kernel.before, kernel.after, left, right),
        *(block, batch, span, spans, depth, depths),
        *(kernel.kappa, kernel.coeff, kernel.beta, 1 / reach, reach),
    )
    power = "three_quarters" if kernel.beta == 0.75 else "any"
    length = "short" if kernel.before + kernel.after < TAPS else "long"
    units = _ceil_div(lines, block) * spans * depths
    return Tiling((routine, kernel.dtype, power, length), units, threads, (arguments,))


def _statistics(kernel: Statistics, threads: int, step: int) -> Tiling:
    outer, rows, kept, columns = kernel.outer, kernel.rows, kernel.kept, kernel.columns
    count = rows * columns
    if rows == 1 or columns > TILE // 4:
        routine, length, grain = "along", count, VECTOR
        tile = _piece_size(outer * kept, step // count)
        batch = states = max(1, min(tile, TILE, BATCH // count))
        groups = tiles = _ceil_div(outer * kept, tile)
    else:
        routine, length = "across", rows
        tile = _piece_size(kept, TILE // columns, VECTOR // math.gcd(columns, VECTOR))
        tile = min(tile, TILE // columns)
        batch = grain = _rows_to_join(kept * columns, rows) if tile == kept else 1
        tiles = _ceil_div(kept, tile)
        groups, states = outer * tiles, batch * tile * columns

    # Too few statistics to keep the threads evenly busy: measure parts of them, and merge those before applying.
    few = groups % threads and groups < 4 * threads and (routine == "across" or tile == 1)
    # Long lines take many parts, so that a part of their coefficients stays in cache from one line to the next.
    longest = max(step, length // (16 * threads)) if routine == "along" else length
    part = _piece_size(length, longest, grain, threads) if few else length
    parts = _ceil_div(length, part)

    norm = kernel.statistic is Statistic.NORM
    weight, epsilon, floor = (1.0, 0.0, kernel.epsilon) if norm else (1 / count, kernel.epsilon, 0.0)
    least_square = abi.SAFE_RANGES[kernel.dtype.compute].least_square
    least = least_square / weight if max(epsilon, floor * floor) < least_square else -math.inf
    arguments = abi.Moments(
        *(MEASURE | APPLY, outer, rows, kept, columns, kernel.repeat, kept * columns // kernel.repeat),
        *(tile, tiles, part, parts, batch, kernel.statistic is Statistic.VARIANCE),
        *(kernel.zero_point, weight, epsilon, floor, least),
        *(_prefetch_distance(kernel), kernel.epilogue.a, kernel.epilogue.b, *_quantization(kernel)),
    )
    structure = routine, *_choices(kernel)
    if parts == 1:
        return Tiling(structure, groups, threads, (arguments,))
    passes = arguments._replace(phases=MEASURE), arguments._replace(phases=APPLY)
    scratch_bytes = groups * parts * abi.MOMENTS * states * DType.FLOAT64.itemsize
    return Tiling(structure, groups * parts, threads, passes, scratch_bytes)


def _image(kernel: Image, threads: int, step: int) -> Tiling:
    channels, pixels = kernel.channels, kernel.pixels
    interleaved = Layout.NHWC in (kernel.input_layout, kernel.output_layout)
    shuffled = interleaved and channels <= SHUFFLED_CHANNELS
    # Gathers come back to a block for each channel, so it should fit the first-level cache.
    most = BATCH if interleaved and not shuffled else step
    block = _piece_size(pixels, max(VECTOR, most // channels), VECTOR)
    items, blocks = max(1, step // (channels * pixels)), _ceil_div(pixels, block)
    arguments = abi.Pixels(
        *(kernel.batch, channels, pixels, kernel.reverse, items, block, blocks),
        *(_prefetch_distance(kernel), *_quantization(kernel)),
    )
    layouts = kernel.input_layout, kernel.output_layout
    structure = "image", kernel.dtype, kernel.output_dtype, *layouts, str(channels) if shuffled else "many"
    return Tiling(structure, _ceil_div(kernel.batch, items) * blocks, threads, (arguments,))
