"""What the commands show in a terminal: progress, reports and errors."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import rich.table
from rich import progress as bars
from rich.console import Console

from normserve.errors import NormserveError
from normserve.pipeline import Progress
from normserve.pipeline.document import Document, Table, Tone, printable

_COLOURS: dict[Tone, str] = {"bad": "red", "warning": "yellow", "good": "green"}


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def print_error(error: NormserveError) -> None:
    """Prints one line to stderr, or one for each problem if the error's detail only sums them up."""
    is_summary = error.problems and error.detail.endswith(f"(the first of {len(error.problems)} problems)")
    for message in [problem.message for problem in error.problems] if is_summary else [error.detail]:
        with suppress(OSError):  # If stderr leads to a full disk or a closed pipe, the exit code must still be right.
            print(f"normserve: {printable(message)}", file=sys.stderr)


def print_document(document: Document) -> None:
    for table in document.tables:
        _print_table(table)
    print_lines(document.lines)
    if document.listing:
        print_lines(["", *document.listing])


def _print_table(table: Table) -> None:
    """Prints a table and an empty line, or nothing if there is no row."""
    rows = [([printable(cell) for cell in row.cells], row.tone) for row in table.rows if not row.page_only]
    console = Console(markup=False, highlight=False, emoji=False)
    if rows and console.is_terminal:
        grid = rich.table.Table(*table.headings, box=None, pad_edge=False)
        for column in grid.columns:
            column.overflow = "fold"
        for cells, tone in rows:
            grid.add_row(*cells, style=_COLOURS.get(tone))
        console.print(grid)
    elif rows:
        # A pipe gets one row a line, however long, for grep.
        lines = [table.headings, *(cells for cells, _ in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        print_lines("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    if left_out := len(table.rows) - len(rows):
        print_lines([f"{table.title}: {left_out} {'more ' * bool(rows)}are listed in the file that --report writes."])
    if table.rows:
        print()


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
