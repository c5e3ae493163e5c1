"""Which routine runs a kernel, and how its tensor is cut into units that threads can take in any order."""

import math
from dataclasses import dataclass
from typing import Any

from normserve.backends.cpu import abi, processor
from normserve.backends.cpu.abi import APPLY, BANDS, BATCH, CACHE_LINE, MEASURE, STAGE, TAPS, TILE, VECTOR, Structure
from normserve.kernels import Affine, EpilogueFunction, Image, Kernel, Lookup, Statistic, Statistics, Window
from normserve.tensors import DType, Layout, ceil_div

LEAST_SHARE = 16 * 1024
"""The fewest elements for which another thread saves more time than it costs."""
LEAST_SLOW_SHARE = 6 * 1024
"""The same for a kernel that ends in a slow function, such as SiLU or GELU."""
LEAST_SHARED_SIZE = 56 * 1024
"""A plain norm of fewer elements ends sooner on one thread, because any sharing costs two or three microseconds."""
LARGEST_UNIT = 64 * 1024
"""The most elements in a unit, where there is a choice. It bounds how long one thread waits for another at the end."""
CACHED_BYTES = (8 if processor.FAST_LAST_CACHE else 4) * 2**20
"""A tensor up to this size is probably in a fast cache, where prefetches would only compete with the real loads."""
STREAMING_BYTES = 30 * 2**20
"""A kernel that reads and writes this much pushes its own results out of the caches."""
LEAST_STREAMED_RUN = 32 * CACHE_LINE
"""The fewest consecutive bytes that a window streams. The partial cache lines at both ends of a run are slow."""
PREFETCH_BYTES = 8192
"""How far ahead a kernel prefetches. The distance is divided among the streams that it reads or writes at once."""
MEASURED_AT_ONCE = 3072
"""The elements in a batch of lines. The batch, its output and the next batch must fit in the first-level cache."""
SHORT_LINES_AT_ONCE = 512
"""The same for short lines. They need more arithmetic per element, and memory would be idle during a larger batch."""
SHUFFLED_CHANNELS = 4
"""Up to this many NHWC channels, the channel count is compiled in and shuffles replace gathers."""

_SLOW_FUNCTIONS = set(map(EpilogueFunction, ("elu", "soft_relu", "logistic", "tanh", "swish", "gelu")))


@dataclass(frozen=True)
class Tiling:
    structure: Structure
    units: int
    threads: int
    passes: tuple[Any, ...]
    """The routine's arguments for each pass over the units. A pass ends before the next begins."""
    scratch_bytes: int = 0

    @property
    def passes_in_place(self) -> tuple[Any, ...]:
        """The passes for an output that overwrites the input."""
        return tuple(map(_in_place, self.passes))


def _in_place(arguments: Any) -> Any:
    """Reading the input brings the output into the cache, so streaming gains nothing."""
    if not getattr(arguments, "ahead", 0):
        return arguments
    steady = isinstance(arguments, abi.ChannelRuns | abi.Columns) and processor.PREFETCHES_IN_PLACE
    return arguments._replace(streaming=False, ahead=0 if steady else arguments.ahead)


def tile(kernel: Kernel, threads: int) -> Tiling:
    is_slow = isinstance(kernel, Affine | Statistics) and kernel.epilogue.function in _SLOW_FUNCTIONS
    share = LEAST_SLOW_SHARE if is_slow else LEAST_SHARE
    is_brief = isinstance(kernel, Affine | Statistics) and not is_slow and kernel.size < LEAST_SHARED_SIZE
    threads = 1 if is_brief else max(1, min(threads, kernel.size // share))
    most = min(LARGEST_UNIT, max(share, kernel.size // (4 * threads)))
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
            arguments = abi.Bytes(kernel.size, step, *_cache_use(kernel))
            return Tiling(("lookup",), ceil_div(kernel.size, step), threads, (arguments,))


def _piece_size(total: int, most: int, multiple: int = 1, among: int = 1) -> int:
    """Splits `total` into equal pieces of at most about `most`, and returns their size.

    The size is a multiple of `multiple`, and is chosen so that `among` threads get equally many pieces.
    """
    pieces = ceil_div(ceil_div(total, max(most, 1)), among) * among
    return min(total, ceil_div(ceil_div(total, pieces), multiple) * multiple)


def _cache_use(kernel: Kernel, places: int = 1) -> tuple[int, bool]:
    """The arguments `ahead` and `streaming`, for a kernel that works at `places` positions of each tensor at once."""
    itemsize, tensors = max(kernel.dtype.itemsize, kernel.output_dtype.itemsize), 1 + kernel.residual
    ahead = PREFETCH_BYTES // (itemsize * tensors * places) if kernel.size * itemsize > CACHED_BYTES else 0
    return ahead, sum(operand.nbytes for operand in (*kernel.inputs, *kernel.outputs)) >= STREAMING_BYTES


def _rows_to_join(width: int, rows: int, vectors: int) -> int:
    """How many narrow rows to join into one that is `vectors` vectors long, and whole vectors if possible."""
    whole = VECTOR // math.gcd(width, VECTOR)
    return max(1, min(rows, TILE // width, whole * ceil_div(vectors * VECTOR, whole * width)))


def _quantization(kernel: Kernel) -> tuple[float, int]:
    return (kernel.conversion.multiplier, kernel.conversion.zero_point) if kernel.conversion else (1.0, 0)


def _ending(kernel: Affine | Statistics, places: int = 1) -> tuple[int, bool, float, float, float, int]:
    """The arguments from `ahead` on, which say how results are finished and stored."""
    return *_cache_use(kernel, places), kernel.epilogue.a, kernel.epilogue.b, *_quantization(kernel)


def _choices(kernel: Affine | Statistics) -> Structure:
    return kernel.dtype, kernel.epilogue.function, kernel.output_dtype, abi.RESIDUAL if kernel.residual else abi.PLAIN


def _affine(kernel: Affine, threads: int, step: int) -> Tiling:
    groups, outer, channels, inner = kernel.groups, kernel.outer, kernel.channels, kernel.inner
    if channels == 1:
        outer, inner = 1, outer * inner
    if outer == 1:
        groups, channels = 1, groups * channels
    entries = groups * channels
    # `runs` is slow if runs are only a few vectors long, since it blends coefficients at each border. `columns` is
    # better there, provided that there are enough rows to pay for expanding the coefficients.
    if inner >= (4 * max(VECTOR, CACHE_LINE // kernel.dtype.itemsize) if outer >= 16 else VECTOR):
        runs = abi.ChannelRuns(kernel.size, step, outer, channels, inner, entries, *_ending(kernel))
        return Tiling(("runs", *_choices(kernel)), ceil_div(kernel.size, step), threads, (runs,))

    joined = _rows_to_join(channels * inner, outer, 16 if kernel.size > LEAST_SHARE else 4)
    span, all_rows = joined * channels * inner, ceil_div(outer, joined)
    width = _piece_size(span, TILE, VECTOR)
    rows = _piece_size(all_rows, step // width, among=threads if groups == 1 else 1)
    blocks, tiles = ceil_div(all_rows, rows), ceil_div(span, width)
    columns = abi.Columns(
        kernel.size // groups, span, rows, blocks, width, tiles, channels, inner, entries, *_ending(kernel, BANDS)
    )
    return Tiling(("columns", *_choices(kernel)), groups * blocks * tiles, threads, (columns,))


def _window(kernel: Window, threads: int, step: int) -> Tiling:
    lines, width, inner = kernel.outer * kernel.height, kernel.width, kernel.inner
    left, right = min(kernel.before, width - 1), min(kernel.after, width - 1)
    halo = left + right
    if kernel.height == 1 and inner >= 4 * VECTOR:
        routine, batch = "direct", 1
        depth = _piece_size(inner, max(8 * VECTOR, BATCH * 3 // 2 // (halo + 1)), VECTOR)
        span, ahead = _piece_size(width, step // depth), ceil_div(TILE, depth) * inner
        streaming = _cache_use(kernel)[1] and inner * kernel.dtype.itemsize >= LEAST_STREAMED_RUN
    else:
        routine = "staged"
        span = min(width, 3 * halo + 1)  # Sums in the halo are taken twice, so keep it a small part.
        room = STAGE // (span + halo)
        depth = inner if inner <= room else _piece_size(inner, room // VECTOR * VECTOR, VECTOR)
        span = _piece_size(width, min(max(span, 2 * BATCH // depth), STAGE // depth - halo))
        batch = max(1, BATCH // 2 // ((span + halo) * depth))
        ahead, streaming = batch * width * inner, False
    block = _piece_size(lines, step // (span * depth))
    spans, depths = ceil_div(width, span), ceil_div(inner, depth)

    # The rounding error of β·log2(base) grows with its size, so the polynomial power is used for results within 2^±32.
    reach = 2.0 ** min(100, 32 / max(abs(kernel.beta), 0.25))
    least_base = kernel.least_base(subnormals=True, power_dtype=DType.FLOAT64)
    arguments = abi.Windows(
        *(lines, kernel.height, width, inner, kernel.before, kernel.after, left, right),
        *(block, batch, span, spans, depth, depths),
        *(
            kernel.kappa,
            kernel.coeff,
            kernel.beta,
            max(1 / reach, least_base),
            reach,
            kernel.largest_zeroed,
            least_base,
        ),
        *(ahead, streaming),
    )
    power = "three_quarters" if kernel.beta == 0.75 else "any"
    length = "short" if kernel.before + kernel.after < TAPS else "long"
    units = ceil_div(lines, block) * spans * depths
    return Tiling((routine, kernel.dtype, power, length), units, threads, (arguments,))


def _statistics(kernel: Statistics, threads: int, step: int) -> Tiling:
    outer, rows, kept, columns = kernel.outer, kernel.rows, kernel.kept, kernel.columns
    count = rows * columns
    if rows == 1 or columns > TILE // 4:
        routine, length, grain = "along", count, VECTOR
        # Processing several lines at once helps short lines, which then share the loop's overhead. It also helps long
        # lines, which then share loads of coefficients that would crowd the cache.
        short = count <= abi.SHORT_LINE
        crowded = kept == kernel.repeat == 1 and count > (MEASURED_AT_ONCE if kernel.shifts_differ else BATCH)
        banded = rows == 1 and (short or crowded) and step // count >= BANDS
        bands, at_once = BANDS if banded else 1, SHORT_LINES_AT_ONCE if short else MEASURED_AT_ONCE
        tile = _piece_size(outer * kept, step // count, bands if short else 1, among=threads)
        batch = states = min(tile, TILE, max(1, at_once // count // bands) * bands)
        groups = tiles = ceil_div(outer * kept, tile)
    else:
        routine, length, banded = "across", rows, False
        tile = _piece_size(kept, TILE // columns, VECTOR // math.gcd(columns, VECTOR))
        tile = min(tile, TILE // columns)
        batch = grain = _rows_to_join(kept * columns, rows, 4) if tile == kept else 1
        tiles = ceil_div(kept, tile)
        groups, states = outer * tiles, batch * tile * columns

    # If there are too few statistics to keep the threads evenly busy, each is measured in parts, which are then merged.
    # That takes a second pass, which is worth it only if more than a fifth of the threads' time would go unused.
    few = 5 * groups < 4 * threads * ceil_div(groups, threads) and (routine == "across" or tile == 1)
    # Long lines take many parts, so that a part of their coefficients stays in cache from one line to the next.
    longest = max(step, length // (16 * threads)) if routine == "along" else length
    part = _piece_size(length, longest, grain, threads) if few else length
    parts = ceil_div(length, part)

    next_batch = batch * count if rows == 1 and parts == 1 and count <= 2 * BATCH else 0
    norm = kernel.statistic is Statistic.NORM
    weight, epsilon, floor = (1.0, 0.0, kernel.epsilon) if norm else (1 / count, kernel.epsilon, 0.0)
    least_square = abi.SAFE_RANGES[kernel.dtype.compute].least_square
    least = least_square / weight if max(epsilon, floor * floor) < least_square else -math.inf
    arguments = abi.Moments(
        *(MEASURE | APPLY, outer, rows, kept, columns, kernel.repeat, kept * columns // kernel.repeat),
        *(tile, tiles, part, parts, batch, banded, kernel.statistic is Statistic.VARIANCE, kernel.shifts_differ),
        *(kernel.zero_point, weight, epsilon, floor, least, next_batch),
        *_ending(kernel, BANDS if routine == "across" else 1),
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
    items, blocks = max(1, step // (channels * pixels)), ceil_div(pixels, block)
    arguments = abi.Pixels(
        *(kernel.batch, channels, pixels, kernel.reverse, items, block, blocks),
        *_cache_use(kernel, SHUFFLED_CHANNELS),
        *_quantization(kernel),
    )
    layouts = kernel.input_layout, kernel.output_layout
    structure = "image", kernel.dtype, kernel.output_dtype, *layouts, str(channels) if shuffled else "many"
    return Tiling(structure, ceil_div(kernel.batch, items) * blocks, threads, (arguments,))
