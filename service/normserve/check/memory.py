"""Estimates the memory that grading a folder of results takes, so that the server can reserve it first.

The numbers of bytes were measured with tracemalloc, and rounded up.
"""

from collections.abc import Sequence

from normserve.check.cases import Case
from normserve.check.files import grading_order
from normserve.check.grading import LARGE_CASE, WORST_ITEMS_ELEMENTS
from normserve.check.outcome import is_large

_GRADED_BYTES = 40
"""Bytes for each element of a `Graded`, whose input, reference, result, bound and error are all float64."""
_SEARCH_BYTES = 36
"""The bytes for each element that the search for hints takes, beyond what grading the case took."""
_RESIDUAL_BYTES = 36
"""The further bytes for each element that grading takes if there is a residual, and so a second output."""
_OTHER_INPUT_BYTES = 12
"""Bytes for each element of the other input tensors, as the kernel got them and in float64."""


def peak_bytes(cases: Sequence[Case], regraded: Sequence[Case] = ()) -> int:
    """The most memory in use while the cases are graded and diagnosed.

    `regraded` has the cases that are graded again for the search for hints, which is known only after grading.
    """
    held = peak = 0
    for case in grading_order(cases):
        peak = max(peak, held + _grading_bytes(case))
        held += _kept_bytes(case)
    # The search works on one case at a time, while all that it may use keep their arrays.
    held += sum(_GRADED_BYTES * case.elements for case in regraded)
    searched = [case for case in cases if not is_large(case)]
    extra = [_search_bytes(case) for case in searched]
    extra += [_search_bytes(case) - _GRADED_BYTES * case.elements for case in regraded]
    return max(peak, held + max(extra, default=0))


def _grading_bytes(case: Case) -> int:
    for_each_element = case.record.grading_bytes + _RESIDUAL_BYTES * ("residual" in case.slots)
    return for_each_element * case.data.size + _OTHER_INPUT_BYTES * (case.elements - case.data.size)


def _search_bytes(case: Case) -> int:
    return _grading_bytes(case) + _SEARCH_BYTES * case.data.size


def _kept_bytes(case: Case) -> int:
    """What a case's outcome holds: the results, a mask of their wrong elements, and perhaps float64 arrays."""
    itemsize, outputs = max(case.data.dtype.itemsize, 4), 1 + ("residual" in case.slots)
    results = (itemsize + 1) * outputs * case.data.size
    if case.variant:
        return results
    inputs = itemsize * case.elements if case.options.conventions() else 0  # A control keeps its input tensors.
    if not is_large(case):
        return results + inputs + _GRADED_BYTES * case.elements
    worst_items = max(WORST_ITEMS_ELEMENTS, case.data.size // case.data.shape[0])
    return results + inputs + (2 * _GRADED_BYTES * worst_items if worst_items <= LARGE_CASE else 0)
