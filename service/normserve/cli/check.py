"""`normserve check` and `normserve cases`."""

from pathlib import Path
from typing import Annotated

import typer

from normserve.check.options import CheckOptions, ExportOptions, operator_named
from normserve.cli.flags import with_flags
from normserve.cli.terminal import print_lines, progress_bar
from normserve.pipeline import ExitCode

OperatorName = Annotated[str, typer.Argument(metavar="OPERATOR", help="An operator, such as rms_normalization.")]


@with_flags(CheckOptions)
def check(
    options: CheckOptions,
    operator: OperatorName,
    kernel: Annotated[
        str, typer.Argument(metavar="KERNEL", help="FILE.py:NAME, module:NAME, or a folder from `normserve cases`.")
    ],
) -> ExitCode:
    """Test a normalization kernel of your own.

    The exit code is 1 if the kernel is wrong, 2 if it cannot be run, and 3 if some cases gave no result.
    """
    from normserve.check.job import run_check
    from normserve.check.report import exit_code

    with progress_bar() as progress:
        report = run_check(operator_named(operator), kernel, options, progress)
    print_lines(report.lines())
    if options.save and report.failures:
        print_lines([f"Saved the failing cases in {options.save}."])
    return exit_code(report.verdict, options.strict)


@with_flags(ExportOptions)
def cases(
    options: ExportOptions,
    operator: OperatorName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
) -> ExitCode:
    """Write the inputs of `check` as files, for a kernel on a board or in another language."""
    from normserve.check.job import write_cases

    count, size = write_cases(operator_named(operator), output, options)
    print_lines(
        [
            f"Wrote {count} case{'s' * (count > 1)} ({size / 1e6:.1f} MB) to {output}; cases.json lists them.",
            f"Write each result where it says, then run: normserve check {operator} {output}",
        ]
    )
    return ExitCode.PASSED
