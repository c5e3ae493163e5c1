"""Tells a kernel that could not run its larger cases from one that is wrong.

An exception or a timeout is first recorded as a finding. Once all cases have run, those that only show a limit on the
size are turned into missing results, which make the verdict `incomplete`.
"""

from collections.abc import Sequence

from normserve.check.cases import Case
from normserve.check.outcome import CaseOutcome

_SMALL_CASE = 1024
"""In elements. No kernel is too slow for a case of this size, so a timeout there is a hang."""


def is_no_larger(case: Case, other: Case) -> bool:
    """Whether the case is in no respect larger than the other one."""
    return all(extent <= other.extents[name] for name, extent in case.extents.items())


def is_hang(case: Case, outcomes: Sequence[CaseOutcome], timeout: float) -> bool:
    """Whether a timeout is a hang: the case is small, or cases at least as large took under half the time limit."""
    finished = [each for each in outcomes if each.results]
    if case.data.size <= _SMALL_CASE or not finished:
        return True
    quick = [each.case.extents for each in finished if each.seconds < timeout / 2]
    return all(any(extent <= each[name] for each in quick) for name, extent in case.extents.items())


def mark_slow_cases(outcomes: Sequence[CaseOutcome], timeout: float) -> None:
    timed_out = [each for each in outcomes if "hang" in each.findings]
    if timed_out and not any(is_hang(each.case, outcomes, timeout) for each in timed_out):
        first = min(timed_out, key=lambda each: each.case.data.size).case
        advice = (
            f"The kernel took more than {timeout:g} s only in cases larger than those that it finished, such as "
            f"{first.name}, {list(first.data.shape)}. If it is just slow, allow more time with --timeout, or keep the "
            "cases smaller with --max-rows, --max-width or --max-elements."
        )
        for each in timed_out:
            each.mark_too_large(advice)


def mark_refused_sizes(outcomes: Sequence[CaseOutcome]) -> None:
    """Counts the exceptions as a size limit if each came from a case wider or larger than all those that finished."""
    finished = [each.case for each in outcomes if each.results]
    raised = [each for each in outcomes if each.raised]
    # A row of one value has a trivial result, so a kernel that takes no longer row has not shown that it works.
    if not raised or all(case.width == 1 for case in finished):
        return
    sizes = {each.case.name: _sizes(each.case) for each in outcomes}
    largest = {name: max(sizes[case.name][name] for case in finished) for name in _sizes(finished[0])}

    def above(name: str, candidates: Sequence[CaseOutcome]) -> list[CaseOutcome]:
        return [each for each in candidates if sizes[each.case.name][name] > largest[name]]

    # A kernel may refuse a calling convention too. That is a failure of its own, and says nothing about a limit.
    unexplained, limits = [each for each in raised if not each.case.variant], []
    while unexplained:
        name = max(largest, key=lambda name: len(above(name, unexplained)))
        if not above(name, unexplained):
            return
        limits.append(name)
        unexplained = [each for each in unexplained if sizes[each.case.name][name] <= largest[name]]
    for name in limits:
        # A size such as the height has no flag. --max-width limits it if it is part of a row, else --max-elements.
        is_in_row = all(each[name] <= each["width"] for each in sizes.values())
        flag = "--max-rows" if name == "rows" else "--max-width" if is_in_row else "--max-elements"
        what = {"width": "widths", "rows": "row counts or batch sizes"}.get(name, name)
        advice = (
            f"The kernel raised an exception in every case with {what} above {largest[name]:,}. If it is not meant "
            f"to take those, state its limit, as with {flag} {largest[name]}."
        )
        for each in above(name, raised):
            if each.failed:
                each.mark_too_large(advice)


def _sizes(case: Case) -> dict[str, int]:
    """The sizes that a kernel may have a limit on. Those that have a flag come first, and so win a tie."""
    return {"width": case.width, "rows": case.recipe.items, "element counts": case.data.size} | case.extents
