"""A report in words and tables. `cli/terminal.py` prints it, and `page.py` makes a web page of it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

Tone = Literal["bad", "warning", "unknown", "good"] | None
"""How a row, a bar or a verdict is marked. None is for what needs no attention."""


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    tone: Tone = None
    page_only: bool = False
    """Whether the terminal leaves the row out, because it would bury the others."""


@dataclass(frozen=True)
class Table:
    """A table with no rows is not shown."""

    title: str
    """Only the page shows it."""
    headings: Sequence[str]
    rows: Sequence[Row]


@dataclass(frozen=True)
class Bar:
    label: str
    value: float | None
    """None if it was not measured."""
    tone: Tone


@dataclass(frozen=True)
class Chart:
    """Bars on a logarithmic axis."""

    title: str
    caption: str
    bars: Sequence[Bar]
    limits: Mapping[str, float]
    """The horizontal lines, by their labels."""
    legend: Mapping[Tone, str]


@dataclass(frozen=True)
class Document:
    """All of its text is plain text, and may hold anything that a user's file does."""

    tables: Sequence[Table]
    lines: Sequence[str]
    """The findings, in whole sentences. A line that starts with a space gives details of the one before it."""
    listing: Sequence[str] = ()
    """A caption, and then lines for the reader to copy."""
    _: KW_ONLY  # The terminal shows none of the rest.
    summary: str
    """The one sentence with which the page opens."""
    verdict: tuple[str, Tone] | None = None
    """A word to show in place of passed, failed or incomplete, and its tone."""
    faults: Table | None = None
    """The rows of `tables` that the page shows first."""
    chart: Chart | None = None
    details: Sequence[Table] = ()
    """Tables that give in full what `lines` cut short."""


def printable(text: str) -> str:
    """The text with its control characters escaped, so that a name can neither steer a terminal nor hide on a page."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
