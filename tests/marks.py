"""Long lists of parameters, of which the quick run takes a few."""

import pytest

from tests.cases import SAMPLE

with_slow = True
"""conftest.py clears this for a quick run, which then does not spend seconds collecting tests only to drop them."""


def quick_if(condition, values):
    """`values` for `parametrize`, marked slow unless they meet the condition."""
    return [
        pytest.param(value, marks=() if condition(value) else pytest.mark.slow)
        for value in values
        if with_slow or condition(value)
    ]


def each_case(cases):
    """Runs the test for each of these cases, and in the quick run for those of the sample."""
    return pytest.mark.parametrize("case", quick_if(lambda case: case.id in SAMPLE, cases), ids=lambda case: case.id)
