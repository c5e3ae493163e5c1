"""The one list of cases that every back end, and the service as a whole, is held to."""

from tests.cases import (
    acl,
    affine,
    conformance,
    extremes,
    images,
    integers,
    residuals,
    seeded,
    statistics,
    window,
    worked,
)
from tests.cases.case import F32, Case
from tests.cases.verdicts import VERDICTS

__all__ = ["CASES", "SAMPLE", "VERDICTS", "Case"]

_SOURCES = acl, affine, conformance, extremes, images, integers, residuals, seeded, statistics, window, worked

# In the order of their ids, so that cases which share compiled code are neighbours.
CASES = sorted((case for source in _SOURCES for case in source.cases()), key=lambda case: case.id)


def _sample():
    first = {}
    for case in CASES:
        if 100 <= case.size <= 4000:
            first.setdefault(case.operator if case.dtype is F32 else case.dtype, case.id)
    return frozenset(first.values())


SAMPLE = _sample()
"""The ids of one float32 case of each operator, and of one case of each other dtype. Each takes seconds to compile."""
