"""`normserve inspect` and `normserve repair`."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from normserve.cli.terminal import print_lines, print_table, printable, progress_bar
from normserve.errors import NormserveError
from normserve.models.refusals import listed

if TYPE_CHECKING:
    from normserve.models.float16.report import InspectedNorm, InspectReport, RepairReport

_COLOURS = {"overflows": "red", "underflows": "red", "at_risk": "yellow"}
_HEADINGS = ("Norm", "Kind", "Epsilon", "Peak", "Float16")

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model, in float32 or float16.")]
Samples = Annotated[
    list[Path] | None,
    typer.Option("--sample", metavar="FILE", help="The inputs of one run, as npz, safetensors or npy. Repeatable."),
]
ReportFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report here too, as JSON.")]


def inspect(model: Model, samples: Samples = None, report: ReportFile = None) -> None:
    """List a model's norms, and say which go wrong on hardware that computes in float16.

    The exit code is 1 if a norm overflows or underflows, and 2 if the model or a sample cannot be used.
    """
    from normserve.models.float16 import INSPECT

    with _failure_is_2(), progress_bar() as progress:
        result = INSPECT.run(model, None, INSPECT.options.parse({"sample": samples}), report=report, progress=progress)
    print_table((*_HEADINGS, "Why"), (_row(norm, norm.cause or "") for norm in result.norms))
    lines = [_counts(result)]
    if result.float16_error is not None:
        lines.append(f"In strict float16 the outputs' worst row is {_error(result.float16_error)}.")
    if result.overflow:
        lines.append(f"Outside the norms, {result.overflow} is the first to overflow.")
    if any(norm.float16 not in ("safe", "unknown") for norm in result.norms):
        lines.append("normserve repair, with the same samples, rewrites the norms that are not safe.")
    print_lines([*lines, *_notes(result)])
    raise typer.Exit(0 if result.passed else 1)


def repair(
    model: Model,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help="The file to write.")] = None,
    samples: Samples = None,
    every_norm: Annotated[bool, typer.Option("--all", help="Rewrite the safe norms too.")] = False,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave this norm as it is. Repeatable.")
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(help="How far the outputs may move in float32: 1e-4, or 1e-2 where the model has half types."),
    ] = None,
    report: ReportFile = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Give the report alone.")] = False,
) -> None:
    """Rewrite a model's norms so that they are right in float16, and the same in float32.

    The exit code is 1 if something in the new model still overflows, and 2 if no model was written.
    """
    from normserve.models.float16 import REPAIR

    with _failure_is_2(), progress_bar() as progress:
        fields = {"sample": samples, "all": every_norm, "exclude": exclude, "max_error": max_error, "dry_run": dry_run}
        result = REPAIR.run(model, output, REPAIR.options.parse(fields), report=report, progress=progress)
    rows = (_row(norm, f"{'repaired' if norm.repaired else 'kept'}: {norm.reason}") for norm in result.norms)
    print_table((*_HEADINGS, "Result"), rows)
    written = "Dry run: no model was written." if dry_run else f"Wrote {output}."
    print_lines([_counts(result), *_outcome(result), written, *_notes(result)])
    raise typer.Exit(0 if result.passed else 1)


@contextmanager
def _failure_is_2() -> Iterator[None]:
    """The other commands fail with 1, which here is a finding."""
    try:
        yield
    except NormserveError as error:
        print(printable(f"normserve: {error.detail}"), file=sys.stderr)
        raise typer.Exit(2) from None


def _row(norm: "InspectedNorm", last: str) -> tuple[list[str], str | None]:
    epsilon = "" if norm.epsilon is None else f"{norm.epsilon:.3g}"
    peak = "" if norm.peak is None else f"{norm.peak:,.0f}" if norm.peak >= 100 else f"{norm.peak:.3g}"
    cells = [norm.name, norm.kind.removesuffix("_normalization"), epsilon, peak, norm.float16, last]
    return cells, _COLOURS.get(norm.float16)


def _counts(report: "InspectReport") -> str:
    from normserve.models.float16.report import Safety

    counts = Counter(norm.float16 for norm in report.norms)
    parts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Safety if counts[verdict])
    return f"{len(report.norms)} {'norm' if len(report.norms) == 1 else 'norms'}: {parts}." if parts else "No norms."


def _error(error: float) -> str:
    from normserve.models.float16.report import NOT_FINITE

    return "not finite" if error >= NOT_FINITE else f"off by {error:.2g}"


def _outcome(report: "RepairReport") -> Iterator[str]:
    repaired = f"Repaired {sum(norm.repaired for norm in report.norms)}."
    if report.float32_error is None:
        yield f"{repaired} The new model's outputs were not compared with the old one's."
    else:
        yield f"{repaired} In float32 the outputs move by {report.float32_error:.2g}."
    if report.float16_error is not None and report.float16_error_after is not None:
        before, after = _error(report.float16_error), _error(report.float16_error_after)
        yield f"In strict float16 their worst row was {before}, and is now {after}."
    if report.still_wrong:
        yield f"Still wrong in float16: {', '.join(report.still_wrong)}."
    if report.overflow:
        yield f"Outside the norms, {report.overflow} still overflows, and is the first to."


def _notes(report: "InspectReport") -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    for root in report.other_roots:
        by_reason.setdefault(root.reason, []).append(root.name)
    for reason, names in by_reason.items():
        yield f"Not a norm: {listed(names, 1)}, {reason}."
    yield from (f"Warning: {warning}" for warning in report.warnings)
