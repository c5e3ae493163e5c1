"""What the Python side and the machine code agree on: sizes, and the layout of every block of memory that they share.

A routine is `void entry(arguments, addresses, unit)`, and does one unit of a kernel's work. `arguments` is one of the
named tuples below, packed as 8-byte words. `addresses` holds the address of the scratch memory, and then the addresses
of the kernel's inputs and outputs in the order that `kernels.py` gives.
"""

from typing import NamedTuple

from normserve.tensors import CACHE_LINE as CACHE_LINE
from normserve.tensors import DType

Structure = tuple[str, ...]
"""Identifies a routine's machine code: the name of a builder in `jit.compiler`, followed by the builder's arguments."""

ENTRY = "entry"
"""The one symbol that each object file exports."""

PLAIN, RESIDUAL = "plain", "residual"
"""The two values with which a structure says whether the kernel adds a residual."""

# Sizes, in elements.
VECTOR = 16  # The number of floats in the widest vector. It is a multiple of every narrower width.
TILE = 1024  # How many coefficients or moments a unit keeps on its stack, in the first-level cache.
# The distance between two such arrays. If it were a whole page, they would evict each other from that cache.
PITCH = TILE + 2 * VECTOR
BATCH = 4096  # How many elements of a tensor stay in the first-level cache until they are read again.
# The stack space for a window's sums. It holds four times the widest halo, with one vector per position.
STAGE = 16 * 1024
TAPS = 16  # The most terms of a window that are added one after another.
SHORT_LINE = 128  # A line up to this long takes more time to set up than to process.
BANDS = 4  # How many rows a loop takes at once, where it can.


class ChannelRuns(NamedTuple):
    """Arguments of an Affine kernel whose channels each have at least a vector of consecutive elements (a *run*).

    A unit is `step` elements.
    """

    size: int
    step: int
    outer: int
    channels: int
    inner: int
    entries: int  # The length of each row of the coefficients.
    ahead: int  # How many elements ahead to prefetch, or 0 for no prefetching.
    streaming: int  # Whether results may bypass the caches.
    # In each of these tuples, `a` and `b` are the epilogue's parameters, and the next two are the conversion's.
    a: float
    b: float
    multiplier: float
    zero_point: int


class Columns(NamedTuple):
    """Arguments of an Affine kernel that views each group as rows of `span` elements. A unit is `rows` × `tile`."""

    group_size: int
    span: int
    rows: int
    blocks: int  # The number of units along a group's rows.
    tile: int
    tiles: int  # The number of units along one row.
    channels: int
    inner: int
    entries: int
    ahead: int
    streaming: int
    a: float
    b: float
    multiplier: float
    zero_point: int


class Windows(NamedTuple):
    """Arguments of a Window kernel, which views the tensor as `[lines, width, inner]`.

    A unit is `[block, span, depth]` of that view. `spans` and `depths` count the units along the last two axes.
    """

    lines: int
    height: int
    width: int
    inner: int
    before: int
    after: int
    left: int  # `left` and `right` are `before` and `after`, limited to `width` − 1.
    right: int
    block: int
    batch: int  # How many lines have their sums on the stack at once.
    span: int
    spans: int
    depth: int
    depths: int
    kappa: float
    coeff: float
    beta: float
    least: float  # The range of bases for which the polynomial power is accurate.
    most: float
    largest_zeroed: float
    least_base: float
    ahead: int  # How many elements ahead to prefetch. It is never 0, because a unit's reads are not sequential.
    streaming: int


MEASURE, APPLY = 1, 2
"""The phases of a statistics routine, as bits."""

MOMENTS = 4
"""The float64 values that describe part of a statistic: count, mean, sum of squared deviations, rescaling factor."""


class Moments(NamedTuple):
    """Arguments of a Statistics kernel. A unit covers `tile` statistics, and one of the `parts` parts of each."""

    phases: int
    outer: int
    rows: int
    kept: int
    columns: int
    repeat: int
    entries: int
    tile: int
    tiles: int
    part: int  # The length of a part, in elements for the routine `along` and in rows for the routine `across`.
    parts: int
    # For `along`, how many statistics are measured before any is applied. For `across`, how many narrow rows are
    # treated as one long row.
    batch: int
    # For `along`, whether BANDS lines are normalized in one loop. Short lines are then also measured in one loop.
    banded: int
    centred: int  # Whether squares are taken about the mean. If not, they are taken about `origin`.
    shifts_differ: int  # If not, `along` reads only the first shift.
    origin: float
    weight: float  # The divisor is max(sqrt(weight · Σ + epsilon), floor).
    epsilon: float
    floor: float
    # A sum of squares below this may have lost digits to underflow. It is −∞ if epsilon or the floor is so large that
    # the loss cannot matter.
    least: float
    next_batch: int  # For `along`, the distance to the next batch, or 0 if lines are too long to prefetch whole.
    ahead: int
    streaming: int
    a: float
    b: float
    multiplier: float
    zero_point: int


class SafeRange(NamedTuple):
    """The range in which a compute type gives accurate statistics, and the powers of two that scale data into it."""

    least_square: float
    """The smallest safe square of the divisor. Even 2³¹ squares lose only a negligible part of this to underflow."""
    most_squares: float
    most_mean: float
    """While the sum of squares and the mean are below these two limits, no difference overflows, and 1 / divisor is a
    normal number, even after the parts of a statistic are merged.
    """
    shrink: float
    """The factor for huge data. After it, even the squares of the largest number can be summed without overflow."""
    grow: float
    """The factor for tiny data. After it, even the square of the smallest subnormal number is normal."""
    small_mean: float
    """`grow` is used only if the mean is below this. Elements near a larger mean are equal, or differ by enough not to
    underflow, and `grow` could make them overflow.
    """


SAFE_RANGES = {
    DType.FLOAT32: SafeRange(2.0**-100, 2.0**200, 2.0**100, 2.0**-72, 2.0**90, 2.0**-5),
    DType.FLOAT64: SafeRange(2.0**-900, 2.0**900, 2.0**450, 2.0**-600, 2.0**600, 2.0**-380),
}


class Pixels(NamedTuple):
    """Arguments of an Image kernel. A unit is `block` pixels of one image, or `items` whole images."""

    batch: int
    channels: int
    pixels: int
    reverse: int
    items: int
    block: int
    blocks: int  # The number of units in one image.
    ahead: int
    streaming: int
    multiplier: float
    zero_point: int


class Bytes(NamedTuple):
    """Arguments of a Lookup kernel. A unit is `step` elements."""

    size: int
    step: int
    ahead: int
    streaming: int


# A task is one pass over a kernel's units. These are its int64 words; the routine's arguments come last.
ROUTINE, UNITS, ARGUMENTS = range(3)

# A call is the only argument of `run_task`, because ctypes spends time on each argument. These are its int64 words.
CALL_STATE = 0  # The address of the thread pool's shared state.
CALL_THREADS = 1  # How many threads may share the task.
CALL_TEAM = 2  # The address of an OpenMP team to use in place of the pool's workers, or 0.
CALL_ADDRESSES = 3  # A routine's `addresses`, of which there are up to six.
CALL_TASK = 9

# An OpenMP team is the addresses of these two functions: GOMP_parallel and omp_get_thread_num.
TEAM_START, TEAM_THREAD_NUMBER = range(2)

# The thread pool's shared state, in int64 words. Words that different threads write are LINE words apart, so that they
# never share a cache line.
LINE = 16
POSTED = 0  # The serial number of the task that workers may join, or 0.
TASK, ADDRESSES = 1, 2  # Where that task and its buffers' addresses are.
THREADS = 3  # How many threads share it.
CLOSED = 4
TEAM = 5  # The OpenMP team that shares the task, if one does.
TEAM_MEMBER = 6  # The address of the function that each thread of such a team runs.
ACTIVE = LINE  # How many workers have joined the task.
OWNED = 2 * LINE  # Whether some launch is using the workers.
SERIAL = 2 * LINE + 1
# From here on, each thread has LINE words, which are laid out as below. The launching thread comes first.
WORKERS = 3 * LINE
NEXT, END = 0, 1  # The next unit in the thread's range, and the end of that range.
ASLEEP, WAKE_LOCK = 2, 3
