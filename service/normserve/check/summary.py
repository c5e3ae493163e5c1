"""Writes the report's summary: what the failing cases have in common, and where or how large their errors are."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from normserve.check.cases import Case
from normserve.check.grading import MAX_ROUNDING_ERROR
from normserve.check.outcome import CaseOutcome, convention_failures
from normserve.check.recipes import Values
from normserve.check.wrong_elements import WrongElements
from normserve.tensors import DType

Trait = tuple[str, np.ndarray]
"""A property of cases: the words that complete "cases with …", and a mask of the cases that have it."""

_MULTIPLES = tuple(2**power for power in range(1, 13))
_MAX_CHANCE_OF_COINCIDENCE = 1e-3
"""A region of the output is named only if randomly scattered errors would all lie in it less often than this."""


def describe_failures(outcomes: Sequence[CaseOutcome], has_hint: bool) -> str:
    """One sentence on which cases fail and, if there is a pattern, another on their errors.

    If a hint already names the cause, the summary does not guess at one. The caller must silence NumPy's warnings.
    """
    plain = [each for each in outcomes if each.control_passed is None]
    failing = convention_failures(outcomes)
    flags = (" with ".join(each.conventions) for _, each in failing)
    conventions = "the cases for " + " and ".join(dict.fromkeys(flags)) if failing else ""
    if not any(each.failed for each in plain):
        wrong = [each.wrong for each, _ in failing if each.wrong]
        detail = _small_relative_errors(wrong) if wrong and not has_hint else ""
        return f"The kernel fails only in {conventions}. {detail}".rstrip()
    return _describe_plain(plain, has_hint) + f" It also fails in {conventions}." * bool(conventions)


def _describe_plain(outcomes: Sequence[CaseOutcome], has_hint: bool) -> str:
    ran = [each for each in outcomes if each.skipped is None]
    failing = [each for each in ran if each.failed]
    if len(failing) == len(ran):
        every = "every case" if len(ran) == len(outcomes) else "every case that ran"
        which = f"The kernel fails in {every if len(ran) > 1 else f'the case {ran[0].case.name}'}."
    elif all(each.values.hard for each in failing):
        which = _only_with(" or ".join(dict.fromkeys(each.values.value for each in failing)))
    else:
        # Cases with hard values, and cases that crash, may fail for another reason than the rest. They would hide
        # what the rest have in common, so they are left out.
        ran = [each for each in ran if not each.values.hard]
        if any(each.inaccurate for each in ran):
            ran = [each for each in ran if each.results]
        failing = [each for each in ran if each.failed]
        which = _common_traits([each.case for each in ran], np.array([each.failed for each in ran]))
    wrong = [each.wrong for each in failing if each.wrong]
    if not wrong:
        return which
    if has_hint:
        detail = _error_location(wrong)
    else:
        detail = _errors_near_bound(wrong) or _error_location(wrong) or _small_relative_errors(wrong)
    return f"{which} {detail}".rstrip()


def _only_with(trait: str) -> str:
    return f"The kernel fails only in cases with {trait}."


def _common_traits(cases: list[Case], failed: np.ndarray) -> str:
    """Names up to two traits that every failing case has, choosing those that the fewest passing cases have too."""
    traits = [(words, has) for words, has in _traits(cases, failed) if has[failed].all()]
    chosen: list[str] = []
    counterexamples, passing = ~failed, np.count_nonzero(~failed)
    while traits and len(chosen) < 2 and counterexamples.sum() > passing / 10:
        words, has = min(traits, key=lambda trait: (counterexamples & trait[1]).sum())
        if (counterexamples & has).sum() > counterexamples.sum() / 2:
            break
        chosen, counterexamples = [*chosen, words], counterexamples & has
    if chosen and counterexamples.sum() <= max(3 * failed.sum(), passing / 10):
        return _only_with(", and with ".join(chosen))
    if passing < failed.sum() / 5:
        return "The kernel fails in nearly every case."
    return "The failing cases have no shape or attribute in common."


def _traits(cases: list[Case], failed: np.ndarray) -> Iterator[Trait]:
    """The candidate traits. Simpler ones come first, because the first of several equally good ones is chosen."""
    kinds = np.array([case.recipe.values.value for case in cases])
    if len(failing_kinds := list(dict.fromkeys(kinds[failed]))) <= 2 and Values.NOISE not in failing_kinds:
        yield " or ".join(failing_kinds), np.isin(kinds, failing_kinds)
    for name in cases[0].extents:
        yield from _extent_traits(name, np.array([case.extents[name] for case in cases]), failed)
    for name in cases[0].record.varied(cases[0].options.settings):
        values = np.array([case.attributes[name] for case in cases])
        failing = np.unique(values[failed])
        if name == "size" and len(failing) > 1:
            yield "even sizes", values % 2 == 0
        if len(others := np.setdiff1d(values, failing)) == 1:
            yield f"{name} other than {others[0]:g}", values != others[0]
        elif len(failing) <= 3:
            yield f"{name} {' or '.join(f'{value:g}' for value in failing)}", np.isin(values, failing)
        else:
            yield f"{name} of {failing[0]:g} or more", values >= failing[0]


def _extent_traits(name: str, extents: np.ndarray, failed: np.ndarray) -> Iterator[Trait]:
    least, most = extents[failed].min(), extents[failed].max()
    if least == most and least < extents.max():
        yield f"{name} of {least:,}", extents == least
    if len(np.unique(extents[failed])) > 3:
        patterns = {f"not a multiple of {each}": extents % each != 0 for each in _MULTIPLES}
        patterns["not a power of 2"] = extents & (extents - 1) != 0
        patterns |= {f"a multiple of {each}": extents % each == 0 for each in reversed(_MULTIPLES)}
        # A single passing extent is always a multiple of something, so a pattern needs at least two.
        yield from ((f"{name} that are {words}", has) for words, has in patterns.items() if len(set(extents[~has])) > 1)
    limit = f"above {least - 1:,}" if least - 1 in extents else f"of {least:,} or more"
    yield f"{name} {limit}", extents >= least
    if len(set(extents[extents > most])) > 1:
        yield f"{name} up to {most:,}", extents <= most


def _errors_near_bound(wrong: Sequence[WrongElements]) -> str:
    """A sentence if every error is only slightly above the bound, and otherwise nothing."""
    worst = max(each.times_bound for each in wrong)
    if worst < 3 and wrong[0].dtype.is_integer:
        return "No error exceeds 1.5 quantization steps, which suggests rounding down or fixed-point arithmetic."
    if worst < 4:
        times = math.ceil(10 * worst) / 10
        return f"No error exceeds {times:g} times the bound, which suggests {_cause_of_small_errors(wrong[0].dtype)}."
    return ""


def _small_relative_errors(wrong: Sequence[WrongElements]) -> str:
    """A sentence if the errors are small compared with the values, and otherwise nothing."""
    if not (largest := np.max([each.relative_error for each in wrong])) < MAX_ROUNDING_ERROR:
        return ""
    cause = _cause_of_small_errors(wrong[0].dtype)
    return f"The errors reach about {100 * largest:.2g}% of the values, which suggests {cause}."


def _cause_of_small_errors(dtype: DType) -> str:
    approximation = "an approximate root, function or constant"
    if dtype.itemsize == 2:
        return f"arithmetic in {dtype} rather than float32, or {approximation}"
    return approximation


def _error_location(wrong: Sequence[WrongElements]) -> str:
    """A sentence if the wrong elements have the same value, or lie in the same region, in every case."""
    slots = {slot for each in wrong for slot, mask in each.masks.items() if mask.any()}
    if len(slots) != 1:
        return ""
    [slot] = slots
    masks = [each.masks[slot] for each in wrong]
    if all(each.all_nan for each in wrong):
        return "Every wrong element is NaN."
    if all(each.all_zero for each in wrong):
        return "Every wrong element is 0."
    for axis in (-1, *range(min(mask.ndim for mask in masks) - 1)):
        if region := _region_along(masks, axis):
            axis_name = "the last axis" if axis == -1 else f"axis {axis}"
            return f"The wrong elements all lie {region} along {axis_name} of {slot}."
    return f"Only {slot} has wrong elements." if len(wrong[0].masks) > 1 else ""


def _region_along(masks: Sequence[np.ndarray], axis: int) -> str:
    """Names a start or an end of the axis that holds the true elements of all masks, unless that could be chance."""
    extents = np.array([mask.shape[axis] for mask in masks])
    hits = [np.flatnonzero(np.moveaxis(mask, axis, 0).reshape(mask.shape[axis], -1).any(axis=1)) for mask in masks]
    lowest, highest, counts = np.array([(hit[0], hit[-1], len(hit)) for hit in hits]).T
    last, first, start = (extents - lowest).max(), highest.max() + 1, lowest.min()
    for words, length, is_worth_naming in (
        (f"in the last {_positions(last)}", last, last <= extents.max() / 4),
        (f"in the first {_positions(first)}", first, first <= extents.max() / 4),
        (f"from index {start:,} on", extents - start, True),
    ):
        if is_worth_naming and np.prod(np.minimum(length / extents, 1) ** counts) < _MAX_CHANCE_OF_COINCIDENCE:
            return words
    return ""


def _positions(count: int) -> str:
    return f"{count:,} positions" if count > 1 else "position"
