"""`normserve fold`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from normserve.cli.terminal import print_lines, print_table, progress_bar
from normserve.errors import Invalid, quoted

if TYPE_CHECKING:
    from normserve.models.fold import Report

_ONNX, _CHECKPOINTS = "ONNX models", "Checkpoints"


def fold(
    model: Annotated[Path, typer.Argument(metavar="IN", help="An ONNX model or a safetensors checkpoint.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help="The file to write.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report here too, as JSON.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Give the report alone.")] = False,
    exclude: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Keep this batch norm. Repeatable.")] = None,
    max_error: Annotated[
        float | None, typer.Option(help="The bar for the check: 1e-4, or 1e-2 where the model has half types.")
    ] = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Skip the check.")] = False,
    input_shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1,3,224,224", help="An input's extents for the check.", rich_help_panel=_ONNX),
    ] = None,
    epsilon: Annotated[
        float | None,
        typer.Option(help="Required: that of training, such as PyTorch's 1e-5.", rich_help_panel=_CHECKPOINTS),
    ] = None,
    pairs: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The layer before each batch norm. --dry-run proposes it.",
            rich_help_panel=_CHECKPOINTS,
        ),
    ] = None,
    batch_norm: Annotated[
        str,
        typer.Option(
            metavar="remove|neutral",
            help="Drop the batch norms' tensors, or keep every key so that the unchanged class loads the file.",
            rich_help_panel=_CHECKPOINTS,
        ),
    ] = "remove",
) -> None:
    """Fold batch normalization out of a model file, and check that its outputs stay the same."""
    from normserve.models.fold import Options, fold_file
    from normserve.models.workspace import protect

    try:
        if pairs:
            protect(pairs, output, report)
        checks = {"dry_run": dry_run, "max_error": max_error, "no_verify": no_verify, "input_shape": input_shape}
        checkpoint = {"epsilon": epsilon, "pairs": pairs and pairs.read_bytes(), "batch_norm": batch_norm}
        options = Options.parse({"exclude": exclude, **checks, **checkpoint})
        with progress_bar() as progress:
            result = fold_file(model, output, options, report=report, progress=progress)
    except OSError as error:
        raise Invalid(f"{quoted(error.filename or pairs, 200)}: {error.strerror}") from error
    _show(result, None if dry_run else output)


def _show(report: "Report", output: Path | None) -> None:
    rows = (
        ((each.name, "folded", each.into or ""), None)
        if each.folded
        else ((each.name, "kept", each.reason or ""), "yellow")
        for each in report.batch_norms
    )
    print_table(("Batch norm", "Result", "Into, or why not"), rows)
    lines = [f"Folded {report.folded}, kept {report.kept}."]
    if report.added_keys is not None and report.removed_keys is not None:
        lines.append(f"Added {len(report.added_keys)} keys, removed {len(report.removed_keys)}.")
    why = f": {report.reason}" if report.reason else ""
    how = {"model": "Verified on the whole model", "layers": "Verified by layers", "none": "Not verified"}
    error = "" if report.max_error is None else f", with a largest error of {report.max_error:.2g}"
    lines.append(f"{how[report.verified]}{error}{why}.")
    lines.append(f"Wrote {output}." if output else "Dry run: no model was written.")
    print_lines(lines + [f"Warning: {warning}" for warning in report.warnings])
    if report.pairs:
        pairs = [f"  {pair.model_dump_json()}," for pair in report.pairs]
        print_lines(["", "Proposed for --pairs:", "[", *pairs[:-1], pairs[-1].removesuffix(","), "]"])
