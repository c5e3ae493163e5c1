"""A report in words and tables. `cli/terminal.py` prints it, and `page.py` makes a web page of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["bad", "warning", "unknown"] | None
"""How a row is marked. None is for a row that needs no attention."""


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
class Document:
    """All of its text is plain text, and may hold anything that a user's file does."""

    tables: Sequence[Table]
    lines: Sequence[str]
    """The findings, in whole sentences. A line that starts with a space gives details of the one before it."""
    listing: Sequence[str] = ()
    """A caption, and then lines for the reader to copy."""


def printable(text: str) -> str:
    """The text with its control characters escaped, so that a name can neither steer a terminal nor hide on a page."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
