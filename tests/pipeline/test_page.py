"""The page that a report's document becomes."""

import math

import pytest

from normserve.pipeline import ExitCode
from normserve.pipeline.document import Bar, Chart, Document, Row, Table
from normserve.pipeline.page import render_page
from tests.pipeline.pages import MARKUP, Page


def charted(*values):
    chart = Chart("Peaks", "In order", [Bar(str(value), value, None) for value in values], {"limit": 65504}, {})
    return Page(render_page("title", ExitCode.PASSED, Document([], [], summary="Fine.", chart=chart)))


def test_markup_stays_text_in_every_place_that_takes_text():
    table = Table(MARKUP, [MARKUP], [Row([MARKUP], "bad")] * 9)
    chart = Chart(MARKUP, MARKUP, [Bar(MARKUP, 1, "bad")], {MARKUP: 2}, {"bad": MARKUP})
    other = Table(MARKUP, [MARKUP], [Row([MARKUP])])
    document = Document([other], [MARKUP, f" {MARKUP}"], [MARKUP] * 2, summary=MARKUP, faults=table, chart=chart)
    page = Page(render_page(MARKUP, ExitCode.FAILED, document))
    assert page.text.count(MARKUP) == page.text.count("alert") > 20


def test_characters_that_would_hide_or_reorder_a_name_are_spelled_out():
    page = Page(render_page("caf\udce9", ExitCode.PASSED, Document([], ["a\u202eb\0"], summary="é")))
    assert all(text in page.text for text in (r"caf\udce9", r"a\u202eb\x00", "é"))


@pytest.mark.parametrize(
    ("code", "word"), [(ExitCode.PASSED, "Passed"), (ExitCode.FAILED, "Failed"), (ExitCode.INCOMPLETE, "Incomplete")]
)
def test_the_page_opens_with_the_verdict(code, word):
    assert Page(render_page("title", code, Document([], [], summary="Why."))).text.startswith(f"{word} title Why.")


def test_bars_are_in_order_and_meet_the_limit_on_a_logarithmic_axis():
    page = charted(655.04, 65504, 6550.4, 1e6)
    assert page.numbers("rect", "x") == sorted(page.numbers("rect", "x"))
    low, at_limit, middle, above = page.numbers("rect", "y")
    assert at_limit == page.numbers("line", "y1")[-1] > above
    assert low - middle == pytest.approx(middle - at_limit, abs=0.03)


def test_extreme_and_missing_values_stay_inside_the_chart():
    page = charted(None, 0, 1e-45, 3e38, math.inf, 5)
    tops, heights = page.numbers("rect", "y"), page.numbers("rect", "height")
    assert [top + height for top, height in zip(tops, heights, strict=True)] == pytest.approx([100] * 6)
    assert all(0 < height <= 100 for height in heights)
