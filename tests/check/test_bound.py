"""The bound accepts a correct kernel, however that kernel arranges the formula."""

import pytest

from normserve.check import check
from tests.check.spellings import all_spellings, extension_spellings

DTYPES = ("float32", "float16", "float32", "bfloat16", "float64")
SPELLINGS = [*all_spellings(), *extension_spellings()]


@pytest.mark.slow
@pytest.mark.usefixtures("same_process")
@pytest.mark.parametrize("index", range(len(SPELLINGS)), ids=[each[0] for each in SPELLINGS])
def test_a_sound_spelling_is_right(index):
    _, operator, kernel, options = SPELLINGS[index]
    report = check(operator, kernel, **{"dtype": DTYPES[index % 5], "seed": index, "max_elements": 5000} | options)
    assert (report.verdict, report.hints, report.skipped) == ("right", [], 0), report
