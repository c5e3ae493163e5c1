"""What the Python side and the machine code agree on: sizes, and the layout of every block of memory that they share.

A routine is `void entry(arguments, addresses, unit)`, and does one unit of a kernel's work. `arguments` is one of the
named tuples below, as 8-byte words. `addresses` is that of the scratch memory, then those of the kernel's inputs and
outputs in the order of `kernels.py`.
"""

from typing import NamedTuple

from normserve.tensors import CACHE_LINE as CACHE_LINE
from normserve.tensors import DType

Structure = tuple[str, ...]
"""All that picks machine code: the name of a builder in `jit.compiler`, and its arguments."""

ENTRY = "entry"
"""The one symbol that each object file exports."""

PLAIN, RESIDUAL = "plain", "residual"
"""In a structure, whether the kernel adds a residual."""

# Sizes, in elements.
VECTOR = 16  # The widest vector of floats. Every narrower one divides it.
TILE = 1024  # How many coefficients or moments a unit keeps on its stack, in the first-level cache.
PITCH = TILE + 2 * VECTOR  # From one such array to the next. A whole page would make them collide in that cache.
BATCH = 4096  # How much of a tensor can be read again from that cache.
STAGE = 16 * 1024  # A window's sums on the stack: room for four times the widest halo, one vector deep.
TAPS = 16  # The most terms of a window that are added one after another.
SHORT_LINE = 128  # Up to this length, a line's fixed cost outweighs its elements'.
BANDS = 4  # How many rows a loop takes at once, where it can.


class Runs(NamedTuple):
    """Affine, where each channel's run of elements is at least a vector long. A unit is `step` elements."""

    size: int
    step: int
    outer: int
    channels: int
    inner: int
    entries: int  # The length of each row of the coefficients.
    ahead: int  # How many elements ahead to prefetch, or 0 for no prefetching.
    streaming: int  # Whether results may bypass the caches.
    a: float  # Here and below: the epilogue's parameters, and the conversion's.
    b: float
    multiplier: float
    zero_point: int


class Columns(NamedTuple):
    """Affine, with each group seen as rows of `span` elements. A unit is `rows` of those by `tile` columns."""

    group_size: int
    span: int
    rows: int
    blocks: int  # Units down a group.
    tile: int
    tiles: int  # Units across a row.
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
    batch: int  # Lines whose sums are on the stack at once.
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


MEASURE, APPLY = 1, 2
"""The phases of a statistics routine, as bits."""

MOMENTS = 4
"""The float64 values that describe part of a statistic: count, mean, sum of squared deviations, rescaling factor."""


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
    part: int  # The length of a part: in elements for `along`, in rows for `across`.
    parts: int
    batch: int  # For `along`, statistics measured before any is applied. For `across`, rows taken as one.
    banded: int  # For `along`, whether BANDS lines are applied at once, and measured at once if they are short.
    centred: int  # Whether squares are taken about the mean. If not, they are taken about `origin`.
    origin: float
    weight: float  # The divisor is max(sqrt(weight · Σ + epsilon), floor).
    epsilon: float
    floor: float
    least: float  # A smaller Σ may have lost digits to underflow. It is −∞ if epsilon or the floor outweighs that.
    next_batch: int  # For `along`, the distance to the next batch, or 0 if lines are too long to prefetch whole.
    ahead: int
    streaming: int
    a: float
    b: float
    multiplier: float
    zero_point: int


class SafeRange(NamedTuple):
    """Where a compute type can be trusted with a statistic, and the powers of two that bring one back there."""

    least_square: float
    """The least squared divisor. What 2³¹ squares can lose to underflow is a negligible part of it."""
    most_squares: float
    most_mean: float
    """Within these two, no difference overflows, and 1 / divisor is a normal number, even once parts are merged."""
    shrink: float
    """The largest number, multiplied by this and squared, can still be summed."""
    grow: float
    """The smallest subnormal number, multiplied by this and squared, is normal."""
    small_mean: float
    """Elements near a larger mean are equal or differ by enough, so they need no `grow`, and might not survive it."""


SAFE_RANGES = {
    DType.FLOAT32: SafeRange(2.0**-100, 2.0**200, 2.0**100, 2.0**-72, 2.0**90, 2.0**-5),
    DType.FLOAT64: SafeRange(2.0**-900, 2.0**900, 2.0**450, 2.0**-600, 2.0**600, 2.0**-380),
}


class Pixels(NamedTuple):
    """Image. A unit is `block` pixels of one item, or `items` whole items."""

    batch: int
    channels: int
    pixels: int
    reverse: int
    items: int
    block: int
    blocks: int  # Units in an item.
    ahead: int
    streaming: int
    multiplier: float
    zero_point: int


class Bytes(NamedTuple):
    """Lookup. A unit is `step` elements."""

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

# The thread pool's shared state, in int64 words. What different threads write is LINE apart, in cache lines of its own.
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
WORKERS = 3 * LINE  # From here on each thread has a LINE, with the words below. The first is the launching thread's.
NEXT, END = 0, 1  # Its range of units.
ASLEEP, WAKE_LOCK = 2, 3
