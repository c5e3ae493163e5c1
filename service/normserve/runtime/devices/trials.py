"""Finds *trials* for proof.py: small kernels that run exactly the same GPU programs as a given kernel.

A back end picks its programs from the kernel's extents (its dimensions), by their remainders, their sizes and the
driver's limits. This module knows none of those rules. It varies the kernel at random, with a fixed seed, and asks the
device which programs each variation would launch. A program also has branches that only some extents reach, such as the
one for a row that ends inside a vector. So among the variations that match, the module keeps a few that together cover
every kind of extent that it saw.

Trials replace the user's epsilon, scales and slopes with values that are well conditioned in float32. The user's values
could magnify rounding errors beyond the error bound even on a correct driver. They are only arguments, so replacing
them does not change which programs run.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

from normserve.backends.base import CompileError, Device, DriverLaunch
from normserve.kernels import Affine, Conversion, Epilogue, Image, Kernel, Lookup, Statistic, Statistics, Window
from normserve.tensors import DType, Layout

USUAL_ELEMENTS = 2**15
MOST_ELEMENTS = 2**20
"""The most elements in a trial.

A trial exceeds USUAL_ELEMENTS only if no smaller tensor uses the same program, as happens with very long rows.
"""
_MATCHES = 96
"""How many matching random variations are collected before the trials are chosen among them."""
_DRAWS_PER_DOUBLING = 48
_MOST_DRAWS = 20_000

_EXTENTS: dict[type, tuple[str, ...]] = {
    Affine: ("groups", "outer", "channels", "inner"),
    Window: ("outer", "height", "width", "inner"),
    Statistics: ("outer", "rows", "kept", "columns"),
    Image: ("batch", "channels", "pixels"),
    Lookup: ("count",),
}
_RESCALED_SPREADS = 2.0**52, 2.0**-55
"""Magnitudes that force a Statistics kernel to rescale its elements, down or up, and compute the statistic again."""


class Trial(NamedTuple):
    kernel: Kernel
    launch: DriverLaunch
    in_pieces: bool
    """Whether the launch splits the tensor into pieces, as it would for a tensor that exceeds the driver's limits."""
    in_place: bool


def find_trials(device: Device, kernel: Kernel, programs: frozenset[Hashable]) -> list[Trial]:
    """Returns trials that together run all of `programs` and no other program.

    The programs must already be compiled, because this function compiles nothing.
    """
    random, starts = Random(0), _with_trial_parameters(kernel)
    own_shape = [trial for start in starts if start.size <= USUAL_ELEMENTS for trial in _match(device, start, programs)]
    cover = _cover(device, kernel, starts, programs, random)
    matches = own_shape + cover

    # Allow variations four times as large as the smallest match, so that they can have several of its rows.
    whole = [trial.kernel.size for trial in matches if trial.launch.programs == programs]
    room = min(max(USUAL_ELEMENTS, 4 * min(whole, default=0)), MOST_ELEMENTS)
    for trial in cover:
        for ragged in _ragged_variations(trial.kernel, room, random):
            matches += _match(device, ragged, programs)
    enough = len(matches) + _MATCHES
    for _ in range(16 * _MATCHES):
        varied = _vary(random.choice(matches).kernel, random.choice(starts), room, random)
        pieces = random.randint(2, 4) if random.random() < 0.125 else 1
        matches += _match(device, varied, programs, pieces, in_place=random.random() < 0.5)
        if len(matches) >= enough:
            break
    return _most_varied(own_shape[:1], matches)


def _cover(
    device: Device, kernel: Kernel, starts: list[Kernel], programs: frozenset[Hashable], random: Random
) -> list[Trial]:
    """Finds one trial for each program. As draws fail, it tries larger tensors, and splits them into more pieces."""
    found, missing = [], programs
    for draw in range(_MOST_DRAWS):
        doublings = draw // _DRAWS_PER_DOUBLING % (MOST_ELEMENTS // USUAL_ELEMENTS).bit_length()
        varied = _vary(kernel, random.choice(starts), USUAL_ELEMENTS << doublings, random)
        pieces = random.randint(2, 4 << doublings) if draw >= _DRAWS_PER_DOUBLING and draw % 2 else 1
        for trial in _match(device, varied, programs, pieces):
            if missing & trial.launch.programs:
                found.append(trial)
                missing -= trial.launch.programs
        if not missing:
            return found
    raise CompileError(f"no small tensor runs the same programs as {kernel}, so they cannot be checked")


def _match(
    device: Device, kernel: Kernel, programs: frozenset[Hashable], pieces: int = 1, *, in_place: bool = False
) -> Iterator[Trial]:
    """Yields the kernel as a trial if every program that it launches is in `programs`, and otherwise yields nothing."""
    launch = None
    with suppress(CompileError):  # It needs some other program, which is known not to compile.
        launch = device.bind(kernel) if pieces == 1 else device.bind_in_pieces(kernel, kernel.size // pieces)
    if isinstance(launch, DriverLaunch) and launch.programs <= programs:
        yield Trial(kernel, launch, pieces > 1, in_place and kernel.in_place)


def spread_of(kernel: Kernel) -> float:
    """The typical magnitude of a trial's elements. For a Statistics trial, it is derived from the trial's epsilon."""
    if isinstance(kernel, Statistics):
        return 2 * (kernel.epsilon if kernel.statistic is Statistic.NORM else math.sqrt(kernel.epsilon))
    return _usual_spread(kernel.dtype)


def _usual_spread(dtype: DType) -> float:
    return 64.0 if dtype.is_integer else 1.0


def _with_trial_parameters(kernel: Kernel) -> list[Kernel]:
    """Copies of the kernel, one for each well-conditioned set of parameters that its trials may use."""
    if kernel.output_dtype.is_integer:
        kernel = replace(kernel, conversion=Conversion(kernel.output_dtype, 40, int(kernel.output_dtype.lowest) + 100))
    if isinstance(kernel, Affine | Statistics):
        kernel = replace(kernel, epilogue=Epilogue(kernel.epilogue.function, -1.25, 1.75))
    if isinstance(kernel, Statistics):
        is_shifted = kernel.dtype.is_integer and kernel.statistic is not Statistic.VARIANCE
        kernel = replace(kernel, zero_point=int(kernel.dtype.lowest) + 120 if is_shifted else 0)
        spreads = [_usual_spread(kernel.dtype)]
        if kernel.dtype in (DType.FLOAT32, DType.BFLOAT16):
            spreads += _RESCALED_SPREADS
        power = 1 if kernel.statistic is Statistic.NORM else 2
        return [replace(kernel, epsilon=(spread / 2) ** power) for spread in spreads]
    if isinstance(kernel, Window):
        # A Window's parameters do affect which program runs, since they decide whether the divisor can overflow or
        # underflow. Only a huge coeff can make it overflow for float16 data. The last two sets of parameters make the
        # kernel compute the power by its slow, exact method.
        powers = [(kappa, 0.5, beta) for kappa in (1.5, 0) for beta in (0.75, 0.5, 1.25)]
        powers += (2.0**98, 2.0**98, 0.05), (0, 2.0**98, 0.05), (-0.5, -0.125, 3), (0.875, 0.01, 9)
        return [replace(kernel, kappa=kappa, coeff=coeff, beta=beta) for kappa, coeff, beta in powers]
    return [kernel]


def _vary(shaped: Any, numbered: Any, room: int, random: Random) -> Kernel:
    """A random kernel of at most `room` elements.

    It takes its parameters, such as epsilon, from the kernel `numbered`, and most of its dimensions from the kernel
    `shaped`.
    """
    names, extents = _EXTENTS[type(shaped)], {}
    for name in random.sample(names, len(names)):
        extent = getattr(shaped, name)
        if extent > room or random.random() < 0.4:
            extent = _draw_extent(extent, room, random)
        extents[name], room = extent, room // extent
    return _reshaped(shaped, numbered, extents, random)


def _ragged_variations(kernel: Kernel, room: int, random: Random) -> Iterator[Kernel]:
    """Yields every combination in which each extent is unchanged, odd, or twice an odd number.

    This guarantees that rows which end inside a vector are tested, whatever the random draws give.
    """
    names = _EXTENTS[type(kernel)]
    choices = [
        (extent, max(extent | 1, 3), extent // 4 * 4 + 2) for extent in (getattr(kernel, name) for name in names)
    ]
    for extents in itertools.product(*choices):
        if math.prod(extents) <= room:
            yield _reshaped(kernel, kernel, dict(zip(names, extents, strict=True)), random)


def _reshaped(shaped: Any, numbered: Any, changes: dict[str, Any], random: Random) -> Kernel:
    """A copy of `numbered` with the dimensions in `changes`.

    The fields that go with those dimensions, such as a window's size, are taken from `shaped` or drawn at random,
    within the rules of kernels.py.
    """
    match shaped:
        case Affine() if shaped.residual or shaped.conversion:
            changes["groups"] = 1
        case Window():
            reach = random.randint(0, 9)
            own = random.random() < 0.6
            changes["before"], changes["after"] = (shaped.before, shaped.after) if own else (reach, reach)
        case Statistics():
            if shaped.residual:
                changes["rows"] = changes["kept"] = 1
            changes["repeat"] = _draw_repeat(shaped, changes["kept"], changes["columns"], random)
        case Image():
            changes["channels"] = max(changes["channels"], 2)
            changes["input_layout"] = random.choice(list(Layout))
            changes["reverse"] = changes["input_layout"] is shaped.output_layout or random.random() < 0.5
    return replace(numbered, **changes)


def _draw_extent(old: int, room: int, random: Random) -> int:
    """Draws an extent of at most `room`.

    Two thirds of the draws are log-uniform, and the rest are near `room`. Half keep the remainder of `old` modulo 16.
    """
    extent = round(room ** random.random()) if random.random() < 0.67 else random.randint(room // 4 + 1, room)
    alike = extent // 16 * 16 + (old % 16 or 16)
    return alike if alike <= room and random.random() < 0.5 else extent


def _draw_repeat(old: Statistics, kept: int, columns: int, random: Random) -> int:
    if random.random() < 0.3:
        divisor = math.gcd(columns, random.choice([1, 2, 3, 8, 35, 48, random.randint(1, columns)]))
        return random.choice([divisor, columns // divisor, kept * columns])
    if old.repeat >= old.columns:
        return columns if old.repeat == old.columns else kept * columns
    if old.repeat == 1 or columns % old.repeat == 0:
        return old.repeat
    # The old kernel had several table entries that each served several columns. Keep that property, unless the number
    # of columns is prime.
    return columns // next((count for count in range(2, math.isqrt(columns) + 1) if columns % count == 0), columns)


def _traits(trial: Trial) -> set[Hashable]:
    """The trial's properties that may select a branch in a program.

    They are the alignment and the size of each dimension, and the kind of launch.
    """
    kernel = trial.kernel
    traits: set[Hashable] = {("in pieces", trial.in_pieces), ("in place", trial.in_place)}
    for name in (*_EXTENTS[type(kernel)], "size"):
        extent = getattr(kernel, name)
        traits |= {(name, "multiple of", extent > 1 and math.gcd(extent, 8)), (name, "digits", len(str(extent)))}
    match kernel:
        case Window():
            traits.add((kernel.kappa, kernel.beta))
        case Statistics():
            # Only a row after the first can begin inside a vector.
            traits |= {kernel.epsilon, ("several", kernel.outer * kernel.kept > 2, math.gcd(kernel.columns, 8))}
        case Image():
            traits.add((kernel.input_layout, kernel.reverse))
    return {(program, trait) for program in trial.launch.programs for trait in traits}


def _most_varied(chosen: list[Trial], matches: list[Trial]) -> list[Trial]:
    """Greedily adds the match with the most new traits to `chosen`, until the chosen trials cover every trait."""
    seen = set().union(*map(_traits, chosen))
    left = [(trial, _traits(trial)) for trial in sorted(matches, key=lambda trial: trial.kernel.size)]
    while left := [(trial, new) for trial, traits in left if (new := traits - seen)]:
        trial, seen = max(left, key=lambda pair: len(pair[1]))
        chosen.append(trial)
    return chosen
