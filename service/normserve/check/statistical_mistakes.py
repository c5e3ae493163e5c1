"""The usual mistakes in computing a mean, a variance or a length from the input, and a formula that reproduces them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from normserve.check.mistakes import HALF_OVERFLOW, Mistake, epsilon_mistakes, other_epsilon
from normserve.kernels import Statistic
from normserve.tensors import DType, Layout, Shape, ceil_div

_BLOCKS = tuple(2**power for power in range(1, 13))
"""The sizes of vectors, warps and thread blocks."""
_USUAL_BLOCK = 8
_ROW_LIMITS = tuple(2**power for power in range(5, 17))
"""The lengths at which a kernel stops if it handles one block of a row and does not loop over the rest."""
_ACCUMULATORS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_PAIRWISE, _ROUNDED_ONCE = 0, -1
"""Two other ways to sum in a half type, which `_half_sum` takes in place of a number of accumulators."""


@dataclass(frozen=True)
class Grouping:
    """Which elements share a statistic: those that differ only along `axes` when the data is viewed as `view`."""

    view: Shape
    axes: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.view[axis] for axis in self.axes)

    @property
    def _order(self) -> list[int]:
        return [*(axis for axis in range(len(self.view)) if axis not in self.axes), *self.axes]

    def to_rows(self, data: np.ndarray) -> np.ndarray:
        """The data as a matrix with one row for each statistic."""
        return data.reshape(self.view).transpose(self._order).reshape(-1, self.length)

    def from_rows(self, rows: np.ndarray, shape: Shape) -> np.ndarray:
        order = self._order
        return rows.reshape([self.view[axis] for axis in order]).transpose(np.argsort(order)).reshape(shape)


Count = Callable[[int], int]
"""A function from the length of a row to the count that a kernel uses in its place."""


def _row_sums(rows: np.ndarray) -> np.ndarray:
    return rows.sum(axis=1, keepdims=True)


def divisor(var: np.ndarray, epsilon: float, epsilon_moved: bool | str = False) -> np.ndarray:
    """sqrt(var + epsilon), or the same with epsilon outside the root, or as the `"floor"` of the variance."""
    if epsilon_moved == "floor":
        return np.asarray(np.sqrt(np.maximum(var, epsilon)))
    return np.asarray(np.sqrt(var) + epsilon if epsilon_moved else np.sqrt(var + epsilon))


def standardize(
    rows: np.ndarray,
    statistic: Statistic,
    epsilon: float,
    *,
    centred: tuple[bool, bool] | None = None,
    epsilon_moved: bool | str = False,
    mean_terms: Count = int,
    mean_count: Count = int,
    square_terms: Count = int,
    square_count: Count = int,
    half_squares: bool = False,
    half_power: bool = False,
    one_pass: bool = False,
    mean_total: Callable[[np.ndarray], np.ndarray] = _row_sums,
    square_total: Callable[[np.ndarray], np.ndarray] = _row_sums,
) -> np.ndarray:
    """Normalizes the rows in float64. Without keywords this is the right formula, and each keyword makes it wrong.

    `centred` says whether the mean is subtracted from the output, and whether it is subtracted before squaring.
    `epsilon_moved` puts epsilon on the other side of the root. A string selects a further variant.
    The sums for the mean and for the squares each cover their first `terms` elements, with zeros past the end of the
    row. They are computed by `total`, and divided by `count`.
    `half_squares` rounds each square to float16, and `half_power` rounds their mean or sum.
    `one_pass` takes the variance as E[x²] − E[x]². In float64 that differs only if the sums are cut short.
    """
    length = rows.shape[1]
    centre_output, centre_squares = centred or (statistic is Statistic.VARIANCE,) * 2
    mean = mean_total(rows[:, : mean_terms(length)]) / mean_count(length) if centre_output or centre_squares else 0.0
    terms = square_terms(length)
    squares = np.square(rows[:, :terms] - mean if centre_squares and not one_pass else rows[:, :terms])
    if half_squares:
        squares = DType.FLOAT16.round(squares).astype(np.float64)
    power = square_total(squares)
    if terms > length and centre_squares:
        power = power + (terms - length) * np.square(mean)
    if statistic is not Statistic.NORM:
        power = power / square_count(length) - (np.square(mean) if one_pass else 0)
    if half_power:
        power = DType.FLOAT16.round(power).astype(np.float64)
    if statistic is not Statistic.NORM:
        root = divisor(power, epsilon, epsilon_moved)
    elif epsilon_moved == "added_to_length":
        root = np.sqrt(power) + epsilon
    elif epsilon_moved == "added_to_squares":
        root = np.sqrt(power + epsilon)
    else:
        root = np.maximum(np.sqrt(power), math.sqrt(epsilon) if epsilon_moved else epsilon)
    return (rows - mean if centre_output else rows) / root


def statistic_mistakes(statistic: Statistic, epsilon: float, length: int) -> Iterator[Mistake]:
    if statistic is Statistic.NORM:
        yield from _norm_epsilon_mistakes(epsilon)
    else:
        yield from epsilon_mistakes(epsilon)
        yield Mistake(
            "sample_variance",
            "The result fits a sum of squares divided by n − 1; divide by n.",
            formula={"square_count": lambda n: n - 1},
            warn_as="a division by n − 1",
        )
        yield from _undivided_mistakes(statistic)
        yield from _padding_mistakes(statistic)
    yield from _centring_mistakes(statistic)
    yield from _tail_mistakes(statistic, length)
    yield HALF_OVERFLOW
    yield replace(HALF_OVERFLOW, formula={"half_squares": True, "half_power": True})
    yield from _accumulation_mistakes(statistic)


def _norm_epsilon_mistakes(epsilon: float) -> Iterator[Mistake]:
    yield other_epsilon(epsilon / 10 if epsilon else 1e-12, "a wrong or missing epsilon")
    for code, moved, root in (
        ("epsilon_under_root", True, "sqrt(max(Σ x², epsilon)), as Arm Compute Library has"),
        ("epsilon_under_root", "added_to_squares", "sqrt(Σ x² + epsilon)"),
        ("epsilon_outside_root", "added_to_length", "sqrt(Σ x²) + epsilon"),
    ):
        message = f"The result fits {root}; divide by max(sqrt(Σ x²), epsilon)."
        yield Mistake(code, message, formula={"epsilon_moved": moved})


def _centring_mistakes(statistic: Statistic) -> Iterator[Mistake]:
    if statistic is Statistic.VARIANCE:
        code, variants = "mean_not_subtracted", {
            (False, False): "an RMS norm: the mean is never subtracted",
            (False, True): "the right variance, with the mean left in the output",
            (True, False): "a variance of E[x²]: the mean is not subtracted before squaring",
        }  # fmt: skip
    else:
        code, variants = "mean_subtracted", {
            (True, True): "a formula that subtracts the mean first, as a layer norm does",
            (False, True): "squares taken about the mean, as in a variance",
            (True, False): "the right divisor, with the mean subtracted from the output",
        }  # fmt: skip
    for centred, words in variants.items():
        warn_as = "a mean that is left in" if centred == (False, False) else ""
        yield Mistake(code, f"The result fits {words}.", formula={"centred": centred}, warn_as=warn_as)


def _undivided_mistakes(statistic: Statistic) -> Iterator[Mistake]:
    places: dict[tuple[str, ...], str] = {("square_count",): "a sum of squares that is"}
    if statistic is Statistic.VARIANCE:
        places |= {("mean_count",): "a sum for the mean that is", ("mean_count", "square_count"): "sums that are"}
    for keywords, words in places.items():
        message = f"The result fits {words} never divided by the number of values."
        yield Mistake("sum_for_mean", message, formula=dict.fromkeys(keywords, lambda _: 1))


def _padding_mistakes(statistic: Statistic) -> Iterator[Mistake]:
    paddings: dict[str, Count] = {str(block): partial(_round_up, block) for block in _BLOCKS}
    paddings["a power of 2"] = _next_power_of_2
    for block in _BLOCKS[4:10]:
        paddings[f"a power of 2, {block} at least"] = partial(lambda least, n: max(least, _next_power_of_2(n)), block)
    for block in _BLOCKS[7:]:
        words = f"a power of 2, or past {block} to a multiple of that"
        paddings[words] = partial(lambda most, n: _round_up(min(most, _next_power_of_2(n)), n), block)
    places: dict[tuple[str, ...], str] = {("square_count",): "a mean taken over"}
    if statistic is Statistic.VARIANCE:
        places = {
            ("mean_count", "square_count"): "a mean and a variance divided by",
            ("mean_count", "square_count", "square_terms"): "statistics that take in the zeros of",
            ("mean_count",): "a mean taken over",
            ("square_count",): "a variance divided by",
            ("square_terms",): "a variance that takes in (0 − mean)² for the unmasked end of",
        }
    for keywords, words in places.items():
        for size, padded in paddings.items():
            message = f"The result fits {words} the width rounded up to {size}."
            yield Mistake("padded_count", message, formula=dict.fromkeys(keywords, padded), one_of_many=True)


def _tail_mistakes(statistic: Statistic, length: int) -> Iterator[Mistake]:
    ends: dict[str, Count] = {f"the last multiple of {block}": partial(_round_down, block) for block in _BLOCKS}
    ends |= {f"{limit:,} elements": partial(min, limit) for limit in _ROW_LIMITS}
    ends["the last element but one"] = lambda n: n - 1
    ends["the last power of 2"] = lambda n: 1 << (n.bit_length() - 1)
    for words, end in ends.items():
        warn_as = end(length) > 0 and words == f"the last multiple of {_USUAL_BLOCK}"
        yield from truncated_sum_mistakes(statistic, words, end, "a tail left out of the sums" if warn_as else "")


def truncated_sum_mistakes(statistic: Statistic, words: str, end: Count, warn_as: str = "") -> Iterator[Mistake]:
    """The mistakes in which one or both sums stop early, at `end`. `words` describes that position in the message."""
    places: dict[tuple[str, ...], str] = {("square_terms",): "a sum of squares that stops"}
    if statistic is Statistic.VARIANCE:
        places = {
            ("mean_terms", "square_terms"): "sums that stop",
            ("mean_terms", "square_terms", "mean_count", "square_count"): "statistics that stop",
            ("mean_terms",): "a sum for the mean that stops",
            **places,
        }
    elif statistic is Statistic.MEAN_SQUARE:
        places["square_terms", "square_count"] = "a mean of squares that stops"
    for keywords, sums in places.items():
        message = f"The result fits {sums} at {words}, without the rest of the row."
        yield Mistake(
            "tail_not_summed", message, formula=dict.fromkeys(keywords, end), warn_as=warn_as, one_of_many=not warn_as
        )
        warn_as = ""
    if statistic is Statistic.VARIANCE:
        message = f"The result fits sums of x and x² that stop at {words}, without the rest of the row."
        formula = {"mean_terms": end, "square_terms": end, "one_pass": True}
        yield Mistake("tail_not_summed", message, formula=formula, one_of_many=True)


def _round_up(block: int, length: int) -> int:
    return ceil_div(length, block) * block


def _next_power_of_2(length: int) -> int:
    return 1 << (length - 1).bit_length()


def _round_down(block: int, length: int) -> int:
    return length // block * block


def _accumulation_mistakes(statistic: Statistic) -> Iterator[Mistake]:
    for dtype in (DType.FLOAT16, DType.BFLOAT16):
        for accumulators in (*_ACCUMULATORS, _PAIRWISE, _ROUNDED_ONCE):
            sums: dict[str, tuple[str, ...]] = {"sums": ("mean_total", "square_total")}
            if statistic is Statistic.VARIANCE and accumulators in (1, 32):
                sums |= {"a sum for the mean": ("mean_total",), "a sum of squares": ("square_total",)}
            for words, keywords in sums.items():
                message = f"The result fits {words} kept in {dtype}; accumulate in float32."
                formula = dict.fromkeys(keywords, partial(_half_sum, dtype, accumulators))
                yield Mistake("half_accumulation", message, formula=formula, one_of_many=accumulators != 1)


def _half_sum(dtype: DType, accumulators: int, rows: np.ndarray) -> np.ndarray:
    """Sums each row in a half type, using that many interleaved running sums, which are then added in pairs."""
    if accumulators == _ROUNDED_ONCE:
        return dtype.round(rows.sum(axis=1, keepdims=True)).astype(np.float64)
    count, length = rows.shape
    width = accumulators or 1 << length.bit_length()
    terms = np.zeros((count, _round_up(width, length + 1)), dtype.numpy)
    terms[:, :length] = rows
    # accumulate() rounds after every addition, where sum() would widen.
    sums = np.add.accumulate(terms.reshape(count, -1, width), axis=1, dtype=dtype.numpy)[:, -1]
    while (width := width // 2) > 0:
        sums = sums[:, :width] + sums[:, width:]
    return sums.astype(np.float64)


def _other_axis(words: str, regroup: Callable[..., Grouping], *, mixes_items: bool) -> Mistake:
    """`regroup` gives a case's wrong grouping, from its shape and the `grouping` method of its record."""
    message = f"The result fits statistics taken over {words}."
    return Mistake("other_axis", message, formula={"regroup": regroup}, mixes_items=mixes_items)


def axis_mistakes(rank: int) -> Iterator[Mistake]:
    """Statistics over any one axis, or over all axes from some axis on."""
    choices: dict[str, tuple[int, ...]] = {f"axis {axis}": (axis,) for axis in range(rank)}
    choices |= {f"the axes from {axis} on": tuple(range(axis, rank)) for axis in range(rank - 1)}
    for words, axes in choices.items():
        yield _other_axis(words, lambda shape, _, axes=axes: Grouping(shape, axes), mixes_items=0 in axes)


def channel_grouping_mistakes(rank: int, layout: Layout) -> Iterator[Mistake]:
    """Statistics over the wrong elements of a feature map."""
    # The data is viewed with five axes: n items, g groups of k channels each, and p lines of w positions each.
    order = "ngkpw" if layout is Layout.NCHW else "npwgk"

    def regroup(order: str, reduced: str, shape: Shape, right: Callable[[Shape, Layout], Grouping]) -> Grouping:
        channels, groups = shape[layout.channel_axis(rank)], right(shape, layout).view[2]
        line = shape[-1 if layout is Layout.NCHW else -2] if rank > 2 else 1
        extents = {"n": shape[0], "g": groups, "k": channels // groups, "w": line}
        extents["p"] = math.prod(shape) // math.prod(extents.values())
        return Grouping(tuple(extents[axis] for axis in order), tuple(sorted(map(order.index, reduced))))

    for axes, reduced, words in (
        (order, "nkpw", "the batch too, as a batch norm does in training"),
        (order, "gkpw", "all channels of an item"),
        (order, "pw", "each channel alone"),
        (order, "gk", "the channels at each position"),
        (order, "k", "a group's channels at each position"),
        (order, "w", "each line of an image"),
        (order.replace("gk", "kg"), "kpw", "interleaved channels, where a group should be a run of neighbours"),
    ):
        yield _other_axis(words, partial(regroup, axes, reduced), mixes_items="n" in reduced)
