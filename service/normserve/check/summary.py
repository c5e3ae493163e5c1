"""Says in words what the failing cases share and the passing ones lack."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from normserve.check.cases import VARIED, Case
from normserve.check.grading import Graded
from normserve.check.outcome import Outcome
from normserve.check.recipes import Values

Trait = tuple[str, np.ndarray]
"""The words that follow "only", and which cases they are true of."""

_MULTIPLES = tuple(2**power for power in range(1, 13))
_COINCIDENCE = 1e-3
"""A place is named only if wrong elements that were scattered at random would all lie there less often than this."""
_IMPRECISE = 0.03
"""As a share of the values: what a few roundings to bfloat16 come to. The usual wrong formulas are farther off."""


def shared_by_failures(outcomes: Sequence[Outcome], explained: bool) -> str:
    """Where a hint has `explained` the failures, this makes no guess at a cause. IEEE warnings must be off."""
    ran = [each for each in outcomes if each.skipped is None]
    failing = [each for each in ran if each.failed]
    if len(failing) == len(ran):
        every = "every case" if len(ran) == len(outcomes) else "every case that ran"
        words = every if len(ran) > 1 else f"the case {ran[0].case.name}"
    elif all(each.values.hard for each in failing):
        words = "only " + " and ".join(dict.fromkeys(each.values.value for each in failing))
    else:
        # Hard values can fail for a reason of their own, which would hide what the others share.
        # So can a case that ends the kernel's process, which its hint describes.
        ran = [each for each in ran if not each.values.hard]
        if any(each.inaccurate for each in ran):
            ran = [each for each in ran if each.graded]
        failing = [each for each in ran if each.failed]
        words = _best_traits([each.case for each in ran], np.array([each.failed for each in ran]))
    graded = [each.graded for each in failing if each.graded and each.inaccurate]
    if not graded:
        return words
    detail = _places(graded) if explained else _slight(graded) or _places(graded) or _imprecise(graded)
    return f"{words}; {detail}" if detail else words


def _best_traits(cases: list[Case], failed: np.ndarray) -> str:
    """One or two traits that every failing case has, chosen to leave the fewest passing cases that have them too."""
    traits = [(words, has) for words, has in _traits(cases, failed) if has[failed].all()]
    chosen: list[str] = []
    left, passing = ~failed, np.count_nonzero(~failed)
    while traits and len(chosen) < 2 and left.sum() > passing / 10:
        words, has = min(traits, key=lambda trait: (left & trait[1]).sum())
        if (left & has).sum() > left.sum() / 2:
            break
        chosen, left = [*chosen, words], left & has
    if chosen and left.sum() <= max(3 * failed.sum(), passing / 10):
        return "only " + ", with ".join(chosen)
    return "nearly every case" if passing < failed.sum() / 5 else "cases with no shape or attribute in common"


def _traits(cases: list[Case], failed: np.ndarray) -> Iterator[Trait]:
    """Plainest first, since the first of equals is chosen."""
    kinds = np.array([case.recipe.values.value for case in cases])
    if len(failing_kinds := list(dict.fromkeys(kinds[failed]))) <= 2 and Values.NOISE not in failing_kinds:
        yield " and ".join(failing_kinds), np.isin(kinds, failing_kinds)
    for name in cases[0].extents:
        yield from _extent_traits(name, np.array([case.extents[name] for case in cases]), failed)
    for name in VARIED:
        values = np.array([case.attributes.get(name, 0) for case in cases])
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
        patterns = {f"no multiple of {each}": extents % each != 0 for each in _MULTIPLES}
        patterns["no power of 2"] = extents & (extents - 1) != 0
        patterns |= {f"a multiple of {each}": extents % each == 0 for each in reversed(_MULTIPLES)}
        # Any one extent that passes is a multiple of something, so it takes two to make a pattern.
        yield from ((f"{name} that are {words}", has) for words, has in patterns.items() if len(set(extents[~has])) > 1)
    limit = f"above {least - 1:,}" if least - 1 in extents else f"of {least:,} or more"
    yield f"{name} {limit}", extents >= least
    if len(set(extents[extents > most])) > 1:
        yield f"{name} up to {most:,}", extents <= most


def _slight(graded: Sequence[Graded]) -> str:
    """Says so if no error is far past the bound."""
    worst = max(each.worst for each in graded)
    if worst < 3 and any(output.dtype.is_integer for output in graded[0].outputs.values()):
        return "no error is past a step and a half, as with rounding down or fixed-point arithmetic"
    if worst < 4:
        return f"no error is past {math.ceil(10 * worst) / 10:g} times the bound, as with {_usual_cause(graded[0])}"
    return ""


def _imprecise(graded: Sequence[Graded]) -> str:
    """Says so if the errors are far past the bound, but small beside the values."""
    shares = [
        np.max(each.gap(slot, result, each.references[slot]) / _size(each.references[slot]))
        for each in graded
        for slot, result in each.results.items()
    ]
    if not (share := np.max(shares)) < _IMPRECISE:
        return ""
    return f"the errors reach about {100 * share:.2g}% of the values, as with {_usual_cause(graded[0])}"


def _size(reference: np.ndarray) -> np.ndarray:
    """Each element's magnitude plus the typical one, since a value near 0 keeps the errors of what cancelled in it."""
    magnitudes = np.abs(np.nan_to_num(reference))
    return magnitudes + magnitudes.mean() + np.finfo(np.float64).tiny


def _usual_cause(graded: Graded) -> str:
    dtype, approximation = next(iter(graded.outputs.values())).dtype, "an approximate root, function or constant"
    if dtype.itemsize == 2:
        return f"arithmetic in {dtype} rather than float32, or {approximation}"
    return approximation


def _places(graded: Sequence[Graded]) -> str:
    """Where in their outputs the wrong elements lie, if that is the same in every case."""
    slots = {slot for each in graded for slot, errors in each.errors.items() if errors.max() > 1}
    if len(slots) != 1:
        return ""
    [slot] = slots
    masks = [each.errors[slot] > 1 for each in graded]
    if all(np.isnan(each.results[slot][mask]).all() for each, mask in zip(graded, masks, strict=True)):
        return "every wrong element is NaN"
    if not any(each.results[slot][mask].any() for each, mask in zip(graded, masks, strict=True)):
        return "every wrong element is 0"
    for axis in (-1, *range(masks[0].ndim - 1)):
        if words := _place_along(masks, axis):
            return f"only {words} along {'the last axis' if axis == -1 else f'axis {axis}'} of {slot}"
    return f"only in {slot}" if len(graded[0].results) > 1 else ""


def _place_along(masks: Sequence[np.ndarray], axis: int) -> str:
    extents = np.array([mask.shape[axis] for mask in masks])
    hits = [np.flatnonzero(np.moveaxis(mask, axis, 0).reshape(mask.shape[axis], -1).any(axis=1)) for mask in masks]
    lowest, highest, counts = np.array([(hit[0], hit[-1], len(hit)) for hit in hits]).T
    last, first, start = (extents - lowest).max(), highest.max() + 1, lowest.min()
    for words, length, is_plain in (
        (f"the last {last}", last, last <= extents.max() / 4),
        (f"the first {first}", first, first <= extents.max() / 4),
        (f"from index {start:,} on", extents - start, True),
    ):
        if is_plain and np.prod(np.minimum(length / extents, 1) ** counts) < _COINCIDENCE:
            return words
    return ""
