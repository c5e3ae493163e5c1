"""`normserve check` and `normserve cases`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from normserve.cli.terminal import print_lines, printable, progress_bar
from normserve.errors import NormserveError

_KERNEL, _REPORTS = "What the kernel is for", "Reports"


def _option(*names: str, metavar: str, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=_KERNEL, show_default=False)


OperatorName = Annotated[str, typer.Argument(metavar="OPERATOR", help="Such as rms_normalization.")]
Dtype = Annotated[str | None, _option("--dtype", metavar="NAME", help="Of the data; float32 by default.")]
LayoutName = Annotated[str | None, _option("--layout", metavar="NCHW|NHWC", help="Of rank 4 data; NCHW by default.")]
Settings = Annotated[list[str] | None, _option("--set", metavar="NAME=VALUE", help="Fix an attribute. Repeatable.")]
Without = Annotated[list[str] | None, _option("--without", metavar="NAME", help="Leave out gamma, beta or bias.")]
With = Annotated[list[str] | None, _option("--with", metavar="residual", help="Add a residual.")]
MultipleOf = Annotated[int | None, _option("--multiple-of", metavar="N", help="Keep the last axis a multiple of N.")]
MaxElements = Annotated[int | None, _option("--max-elements", metavar="N", help="Keep the data to N elements.")]
CaseName = Annotated[str | None, typer.Option("--case", metavar="NAME", help="Take only this case.")]
Seed = Annotated[int | None, typer.Option("--seed", metavar="N", help="Draw other values.")]


def check(
    operator: OperatorName,
    kernel: Annotated[
        str, typer.Argument(metavar="KERNEL", help="FILE.py:NAME, module:NAME, or a folder from `normserve cases`.")
    ],
    dtype: Dtype = None,
    layout: LayoutName = None,
    settings: Settings = None,
    without: Without = None,
    with_: With = None,
    multiple_of: MultipleOf = None,
    max_elements: MaxElements = None,
    arrays: Annotated[str, _option("--arrays", metavar="numpy|torch|torch:cuda", help="What it takes.")] = "numpy",
    case: CaseName = None,
    seed: Seed = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="A longer call is a hang.")] = 30,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 for a fragile kernel too.")] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the report as JSON.", rich_help_panel=_REPORTS)
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write it as JUnit XML.", rich_help_panel=_REPORTS)
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the failing cases as files.", rich_help_panel=_REPORTS)
    ] = None,
) -> None:
    """Test a normalization kernel of your own. Exits with 1 if it is wrong, and with 2 if it cannot be run."""
    from normserve.check import check as run_check

    options: dict[str, Any] = {"dtype": dtype, "layout": layout, "set": settings, "without": without, "with": with_}
    options |= {"multiple_of": multiple_of, "max_elements": max_elements, "case": case, "seed": seed}
    options |= {"arrays": arrays, "timeout": timeout, "strict": strict, "report": report, "junit": junit, "save": save}
    with _exit_2_if_refused(), progress_bar() as progress:
        result = run_check(operator, kernel, progress=progress, **options)
    print_lines(result.lines())
    if save and result.failures:
        print_lines([f"Saved the failing cases in {save}."])
    if result.verdict == "wrong" or (strict and result.verdict == "fragile"):
        raise typer.Exit(1)


def cases(
    operator: OperatorName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    dtype: Dtype = None,
    layout: LayoutName = None,
    settings: Settings = None,
    without: Without = None,
    with_: With = None,
    multiple_of: MultipleOf = None,
    max_elements: MaxElements = None,
    case: CaseName = None,
    seed: Seed = None,
    raw: Annotated[bool, typer.Option("--raw", help="Write bare bytes in place of npy files.")] = False,
) -> None:
    """Write the inputs of `check` as files, for a kernel on a board or in another language."""
    from normserve.check.job import write_cases
    from normserve.check.options import Options

    options: dict[str, Any] = {"dtype": dtype, "layout": layout, "set": settings, "without": without, "with": with_}
    options |= {"multiple_of": multiple_of, "max_elements": max_elements, "case": case, "seed": seed}
    with _exit_2_if_refused():
        count, size = write_cases(operator, output, Options.parse(options), raw)
    print_lines(
        [
            f"Wrote {count} case{'s' * (count > 1)} ({size / 1e6:.1f} MB) to {output}; cases.json lists them.",
            f"Write each result where it says, then run: normserve check {operator} {output}",
        ]
    )


@contextmanager
def _exit_2_if_refused() -> Iterator[None]:
    """Status 1 says that the kernel is wrong, so our own refusals take another."""
    try:
        yield
    except NormserveError as error:
        for message in [problem.message for problem in error.problems] or [error.detail]:
            print(f"normserve: {printable(message)}", file=sys.stderr)
        raise typer.Exit(2) from None
