"""Makes a report into one web page, which has no script and loads nothing. page.html is its template."""

import math
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from normserve.pipeline import ExitCode
from normserve.pipeline.document import Chart, Document, printable

if TYPE_CHECKING:
    import jinja2

_VERDICTS = {
    ExitCode.PASSED: ("passed", "good"),
    ExitCode.FAILED: ("failed", "bad"),
    ExitCode.INCOMPLETE: ("incomplete", "unknown"),
}
_DECADES = (-4, 9)
"""The powers of ten at which a chart's axis ends, so that one extreme value cannot flatten the other bars."""


def is_page(report: Path) -> bool:
    """Whether the name of a report's file asks for the page. Any other name gets JSON."""
    return report.suffix.lower() in (".html", ".htm")


def render_page(title: str, code: ExitCode, document: Document) -> bytes:
    verdict, tone = document.verdict or _VERDICTS[code]
    axis = _LogAxis(document.chart) if document.chart else None
    return _template().render(title=title, verdict=verdict, tone=tone, document=document, axis=axis).encode()


class _LogAxis:
    """A chart's vertical axis, which runs from one power of ten to another and covers every bar and limit."""

    def __init__(self, chart: Chart) -> None:
        values = [*chart.limits.values(), *(bar.value for bar in chart.bars if bar.value)]
        self._low = math.floor(_decades(min(1, min(values) / 2)))
        self._high = math.ceil(_decades(max(values) * 1.5))
        powers = (10**power for power in range(self._low, self._high + 1))
        self.ticks = {f"{value:,}" if value <= 10**6 else f"{value:.0e}": value for value in powers}

    def height(self, value: float | None) -> float:
        """Where a value lies, as a percentage of the chart's height."""
        return round(100 * max(0, _decades(value or 0) - self._low) / (self._high - self._low), 2)


def _decades(value: float) -> float:
    least, most = _DECADES
    return math.log10(min(10**most, max(10**least, value)))


@cache
def _template() -> "jinja2.Template":
    import jinja2  # Most runs make no page, and so do not wait for this import.

    def as_text(value: Any) -> Any:
        return value if hasattr(value, "__html__") else printable(str(value))

    environment = jinja2.Environment(
        autoescape=True, finalize=as_text, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
