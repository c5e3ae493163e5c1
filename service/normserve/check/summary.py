"""Says in words what the failing cases share and the passing ones lack."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from normserve.check.cases import Case
from normserve.check.outcome import Outcome

Trait = tuple[str, Callable[[Case], bool]]
"""A property of a case, and the words that follow "only"."""

_MULTIPLES = tuple(2**power for power in range(1, 13))


def shared_by_failures(outcomes: Sequence[Outcome]) -> str:
    ran = [each for each in outcomes if each.skipped is None]
    failing = [each for each in ran if each.failed]
    if len(failing) == len(ran):
        words = "every case" if len(ran) > 1 else f"the case {ran[0].case.name}"
    elif all(each.case.recipe.values.hard for each in failing):
        words = "only " + " and ".join(dict.fromkeys(each.case.recipe.values.value for each in failing))
    else:
        # Hard values can fail for a reason of their own, which would hide what the others share.
        ran = [each for each in ran if not each.case.recipe.values.hard]
        failing = [each for each in ran if each.failed]
        words = _best_traits([each.case for each in failing], [each.case for each in ran if not each.failed])
    return "; ".join(filter(None, [words, _places(failing)]))


def _best_traits(failing: list[Case], passing: list[Case]) -> str:
    """One or two traits that every failing case has, chosen to leave the fewest passing cases that have them too."""
    traits = [trait for trait in _traits(failing, passing) if all(map(trait[1], failing))]
    chosen, left = [], passing
    while traits and len(chosen) < 2 and len(left) > len(passing) / 10:
        words, has = min(traits, key=lambda trait: sum(map(trait[1], left)))
        if len(rest := list(filter(has, left))) > len(left) / 2:
            break
        chosen, left = [*chosen, words], rest
    if chosen and len(left) <= max(3 * len(failing), len(passing) / 10):
        return "only " + ", with ".join(chosen)
    return "nearly every case" if len(passing) < len(failing) / 5 else "cases with no shape or attribute in common"


def _traits(failing: list[Case], passing: list[Case]) -> Iterator[Trait]:
    """Plainest first, since the first of equals is chosen."""
    kinds = dict.fromkeys(case.recipe.values for case in failing)
    if len(kinds) <= 2 and "noise" not in kinds:
        yield " and ".join(kinds), lambda case: case.recipe.values in kinds
    for name in failing[0].extents:
        yield from _extent_traits(name, [case.extents[name] for case in failing], passing)
    for name in failing[0].attributes:
        values = [case.attributes[name] for case in failing]
        others = [value for case in passing if (value := case.attributes[name]) not in values]
        if others and len(set(others)) == 1:
            yield f"{name} other than {others[0]:g}", lambda case, n=name, v=others[0]: case.attributes[n] != v
        elif others and len(set(values)) <= 3:
            listed = " or ".join(f"{value:g}" for value in sorted(set(values)))
            yield f"{name} {listed}", lambda case, n=name, v=values: case.attributes[n] in v
        elif others:
            least = min(values)
            yield f"{name} of {least:g} or more", lambda case, n=name, v=least: case.attributes[n] >= v


def _extent_traits(name: str, failing: list[int], passing: list[Case]) -> Iterator[Trait]:
    def trait(words: str, test: Callable[[int], bool]) -> Trait:
        return f"{name} {words}", lambda case: test(case.extents[name])

    least, most = min(failing), max(failing)
    for multiple in _MULTIPLES:
        if multiple < 2 * most:
            yield trait(f"that are no multiple of {multiple}", lambda extent, m=multiple: extent % m != 0)
    if len(set(failing)) > 2:
        yield trait("that are no power of 2", lambda extent: extent & (extent - 1) != 0)
        for multiple in reversed(_MULTIPLES):
            yield trait(f"that are a multiple of {multiple}", lambda extent, m=multiple: extent % m == 0)
    below = max((extent for case in passing if (extent := case.extents[name]) < least), default=0)
    limit = f"above {below:,}" if below == least - 1 else f"of {least:,} or more"
    yield trait(limit, lambda extent: extent >= least)
    yield trait(f"up to {most:,}", lambda extent: extent <= most)


def _places(failing: Sequence[Outcome]) -> str:
    """Where in their outputs the wrong elements lie, if that is the same in every case."""
    graded = [each.graded for each in failing if each.graded and each.inaccurate]
    slots = {slot for each in graded for slot, errors in each.errors.items() if errors.max() > 1}
    if len(slots) != 1:
        return ""
    [slot] = slots
    masks = [each.errors[slot] > 1 for each in graded]
    if all(np.isnan(each.results[slot][mask]).all() for each, mask in zip(graded, masks, strict=True)):
        return "every wrong element is NaN"
    worst = max(each.worst for each in graded)
    if worst < 4:
        return f"no error is past {worst:.2g} times the bound, as with one rounding too many or an approximate root"
    for axis in (-1, *range(masks[0].ndim - 1)):
        hits = [np.flatnonzero(np.moveaxis(mask, axis, 0).reshape(mask.shape[axis], -1).any(axis=1)) for mask in masks]
        longest = max(mask.shape[axis] for mask in masks)
        last = max(mask.shape[axis] - hit[0] for mask, hit in zip(masks, hits, strict=True))
        first, start = max(hit[-1] + 1 for hit in hits), min(hit[0] for hit in hits)
        along = "the last axis" if axis == -1 else f"axis {axis}"
        if last <= longest / 4:
            return f"only the last {last} along {along} of {slot}"
        if first <= longest / 4:
            return f"only the first {first} along {along} of {slot}"
        if start > 0 and (len(masks) > 2 or start > 64):
            return f"only from index {start:,} on along {along} of {slot}"
    return f"only in {slot}" if len(graded[0].results) > 1 else ""
