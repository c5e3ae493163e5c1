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
from tests.cases.case import Case
from tests.cases.verdicts import VERDICTS

__all__ = ["CASES", "VERDICTS", "Case"]

_SOURCES = acl, affine, conformance, extremes, images, integers, residuals, seeded, statistics, window, worked

# In the order of their ids, so that cases which share compiled code are neighbours.
CASES = sorted((case for source in _SOURCES for case in source.cases()), key=lambda case: case.id)
