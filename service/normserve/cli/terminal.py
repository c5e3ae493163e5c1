"""What the commands show in a terminal: progress, tables, and users' text made safe to print."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.table import Table

from normserve.errors import NormserveError
from normserve.pipeline import Progress


def printable(text: str) -> str:
    """The text with its control characters escaped. Names come from users' files, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def print_error(error: NormserveError) -> None:
    """Prints one line to stderr, or one for each problem if the error's detail only sums them up."""
    is_summary = error.problems and error.detail.endswith(f"(the first of {len(error.problems)} problems)")
    for message in [problem.message for problem in error.problems] if is_summary else [error.detail]:
        print(f"normserve: {printable(message)}", file=sys.stderr)


def print_table(headings: Sequence[str], rows: Iterable[tuple[Sequence[str], str | None]]) -> None:
    """Prints a table and an empty line, or nothing if there is no row. A row is its cells and a colour or None."""
    rows = [([printable(cell) for cell in cells], colour) for cells, colour in rows]
    if not rows:
        return
    console = Console(markup=False, highlight=False, emoji=False)
    if console.is_terminal:
        table = Table(*headings, box=None, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for cells, colour in rows:
            table.add_row(*cells, style=colour)
        console.print(table, "")
        return
    # A pipe gets one row a line, however long, for grep.
    lines = [headings, *(cells for cells, _ in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print_lines([*("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), ""])


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Shows the current stage on stderr if that is a terminal."""
    console = Console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        current: dict[tuple[str, int | None], bars.TaskID] = {}

        def advance(stage: str, done: int, total: int | None) -> None:
            if (stage, total) not in current:
                if current:
                    bar.remove_task(current.popitem()[1])
                current[stage, total] = bar.add_task(printable(stage), total=total)
            bar.update(current[stage, total], completed=done)

        yield advance
