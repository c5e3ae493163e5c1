"""The usual mistakes in taking a mean, a variance or a norm from the input, and the formula that can make them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from normserve.kernels import Statistic
from normserve.operators.mistakes import HALF_OVERFLOW, Mistake, epsilon_mistakes, other_epsilon
from normserve.tensors import DType, Shape, ceil_div

_BLOCKS = tuple(2**power for power in range(1, 13))
"""The sizes of vectors, warps and thread blocks."""
_USUAL_BLOCK = 8
_LIMITS = tuple(2**power for power in range(5, 17))
"""Where a kernel that makes only one trip through a row stops."""
_ACCUMULATORS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_PAIRWISE, _ROUNDED_ONCE = 0, -1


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
"""A number that a kernel derives from the length of a row."""


def _row_sums(rows: np.ndarray) -> np.ndarray:
    return rows.sum(axis=1, keepdims=True)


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
    """The rows normalized in float64. Without keywords this is the right formula, and each keyword is a departure.

    `centred` says whether the mean is subtracted from the output, and whether before squaring. The two sums take in
    their first `terms` elements, with zeros past the end of the row, and are divided by `count`. With `one_pass` the
    variance is E[x²] − E[x]², which differs where the sums are cut short.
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
        divisor = np.sqrt(power) + epsilon if epsilon_moved else np.sqrt(power + epsilon)
    elif epsilon_moved == "added_to_length":
        divisor = np.sqrt(power) + epsilon
    elif epsilon_moved == "added_to_squares":
        divisor = np.sqrt(power + epsilon)
    else:
        divisor = np.maximum(np.sqrt(power), math.sqrt(epsilon) if epsilon_moved else epsilon)
    return (rows - mean if centre_output else rows) / divisor


def statistic_mistakes(statistic: Statistic, epsilon: float, length: int) -> Iterator[Mistake]:
    if statistic is Statistic.NORM:
        yield from _norm_epsilon_mistakes(epsilon)
    else:
        yield from epsilon_mistakes(epsilon)
        yield Mistake(
            "sample_variance",
            "The result fits a sum of squares divided by n − 1; divide by n.",
            formula={"square_count": lambda n: n - 1},
            usual="a division by n − 1",
        )
        yield from _padding_mistakes(statistic)
    yield from _centring_mistakes(statistic)
    yield from _tail_mistakes(statistic, length)
    yield HALF_OVERFLOW
    yield replace(HALF_OVERFLOW, formula={"half_squares": True, "half_power": True})
    yield from _accumulation_mistakes(statistic)


def _norm_epsilon_mistakes(epsilon: float) -> Iterator[Mistake]:
    yield other_epsilon(epsilon / 10 if epsilon else 1e-12, "a wrong or missing epsilon")
    for code, moved, divisor in (
        ("epsilon_under_root", True, "sqrt(max(Σ x², epsilon)), as Arm Compute Library has"),
        ("epsilon_under_root", "added_to_squares", "sqrt(Σ x² + epsilon)"),
        ("epsilon_outside_root", "added_to_length", "sqrt(Σ x²) + epsilon"),
    ):
        message = f"The result fits {divisor}; divide by max(sqrt(Σ x²), epsilon)."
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
        usual = "a mean that is left in" if centred == (False, False) else ""
        yield Mistake(code, f"The result fits {words}.", formula={"centred": centred}, usual=usual)


def _padding_mistakes(statistic: Statistic) -> Iterator[Mistake]:
    paddings: dict[str, Count] = {str(block): partial(_round_up, block) for block in _BLOCKS}
    paddings["a power of 2"] = _next_power
    for block in _BLOCKS[4:10]:
        paddings[f"a power of 2, {block} at least"] = partial(lambda least, n: max(least, _next_power(n)), block)
    for block in _BLOCKS[7:]:
        words = f"a power of 2, or past {block} to a multiple of that"
        paddings[words] = partial(lambda most, n: _round_up(min(most, _next_power(n)), n), block)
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
            yield Mistake("padded_count", message, formula=dict.fromkeys(keywords, padded), rare=True)


def _tail_mistakes(statistic: Statistic, length: int) -> Iterator[Mistake]:
    ends: dict[str, Count] = {f"the last multiple of {block}": partial(_round_down, block) for block in _BLOCKS}
    ends |= {f"{limit:,} elements": partial(min, limit) for limit in _LIMITS}
    ends["the last element but one"] = lambda n: n - 1
    ends["the last power of 2"] = lambda n: 1 << (n.bit_length() - 1)
    for words, end in ends.items():
        usual = end(length) > 0 and words == f"the last multiple of {_USUAL_BLOCK}"
        yield from tails(statistic, words, end, "a tail left out of the sums" if usual else "")


def tails(statistic: Statistic, words: str, end: Count, usual: str = "") -> Iterator[Mistake]:
    """The ways in which sums can stop at `end`, which `words` describes."""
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
        yield Mistake("tail_not_summed", message, formula=dict.fromkeys(keywords, end), usual=usual, rare=not usual)
        usual = ""
    if statistic is Statistic.VARIANCE:
        message = f"The result fits sums of x and x² that stop at {words}, without the rest of the row."
        formula = {"mean_terms": end, "square_terms": end, "one_pass": True}
        yield Mistake("tail_not_summed", message, formula=formula, rare=True)


def _round_up(block: int, length: int) -> int:
    return ceil_div(length, block) * block


def _next_power(length: int) -> int:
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
                yield Mistake("half_accumulation", message, formula=formula, rare=accumulators != 1)


def _half_sum(dtype: DType, accumulators: int, rows: np.ndarray) -> np.ndarray:
    """Each row's sum in a half type: in so many interleaved running sums, which are then added in pairs."""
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
