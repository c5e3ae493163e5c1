"""`normserve fold`, `normserve inspect` and `normserve repair`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from normserve.cli.flags import with_flags
from normserve.cli.terminal import print_document, print_error, progress_bar
from normserve.models.float16 import INSPECT, REPAIR
from normserve.models.float16.options import InspectOptions, RepairOptions
from normserve.models.fold import FOLD
from normserve.models.fold.options import FoldOptions
from normserve.models.job import ModelJob, OptionsT, ReportT
from normserve.pipeline import ExitCode

OnnxFile = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model, in float32 or float16.")]
OutputFile = Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help="The file to write.")]
ReportFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Also write the report to this file: as a page if it ends in .html, or as JSON."),
]


@with_flags(FoldOptions)
def fold(
    options: FoldOptions,
    documents: list[Path],
    model: Annotated[
        Path, typer.Argument(metavar="IN", help="An ONNX model, a safetensors checkpoint, or a checkpoint's folder.")
    ],
    output: OutputFile = None,
    report: ReportFile = None,
) -> ExitCode:
    """Fold batch norms out of a model, bake its input normalization in, and check that its outputs stay the same.

    The exit code is 1 if the check fails, 2 if the fold cannot be done, and 3 if the result cannot be checked.
    """
    return _run(FOLD, model, output, report, options, documents)


@with_flags(InspectOptions)
def inspect(options: InspectOptions, documents: list[Path], model: OnnxFile, report: ReportFile = None) -> ExitCode:
    """List a model's norms, and say which go wrong on hardware that computes in float16.

    The exit code is 1 if a norm goes wrong, 2 if the model or a sample cannot be used, and 3 if a norm is unknown.
    """
    return _run(INSPECT, model, None, report, options, documents)


@with_flags(RepairOptions)
def repair(
    options: RepairOptions, documents: list[Path], model: OnnxFile, output: OutputFile = None, report: ReportFile = None
) -> ExitCode:
    """Rewrite a model's norms so that they are right in float16, and the same in float32.

    The exit code is 1 if the new model is still wrong, 2 if the repair cannot be done, and 3 if it cannot be checked.
    """
    return _run(REPAIR, model, output, report, options, documents)


def _run(
    job: ModelJob[OptionsT, ReportT],
    model: Path,
    output: Path | None,
    report: Path | None,
    options: OptionsT,
    documents: Sequence[Path],
) -> ExitCode:
    with progress_bar() as progress:
        result = job.run(model, output, options, report=report, other_inputs=documents, progress=progress)
    code, refusal = result.exit_code(options), result.refusal(options)
    if not (refusal and code is ExitCode.FAILED):  # The figures of a model that failed its check would mislead.
        print_document(job.describe(result, job.what_was_written(result, options, output)))
    if refusal:
        print_error(refusal)
    return code
