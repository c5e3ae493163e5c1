"""`normserve run`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from normserve.cli.flags import with_flags
from normserve.cli.terminal import print_lines
from normserve.engine.file_run.options import FileRunOptions
from normserve.pipeline import ExitCode


@with_flags(FileRunOptions)
def run(
    options: FileRunOptions,
    source: Annotated[
        str,
        typer.Argument(
            metavar="OPERATOR|FILE",
            help="An operator, a plan file as --plans takes it, a preprocessor_config.json, or an ONNX model.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="A .npy, .safetensors or .json file.")],
    tensors: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="TENSOR",
            help="NAME=FILE or NAME=FILE:KEY, where the file is npy, npz or safetensors. The data needs no NAME=.",
        ),
    ] = None,
) -> ExitCode:
    """Run one operator or plan on tensors from files, with no server.

    The exit code is 1 if the result fails --verify, and 2 if the run cannot be done.
    """
    from normserve.engine.file_run.job import run_files

    outcome, outputs = run_files(source, tensors or [], output, options)
    if outcome.within_tolerance is False:
        failure = f"{outcome.device} misses the promised accuracy, with an error of {outcome.max_error:.2g}"
        print(f"normserve: {failure}. Nothing was written.", file=sys.stderr)
        return ExitCode.FAILED
    described = ", ".join(f"{name} is {tensor.dtype} {list(tensor.shape)}" for name, tensor in outputs.items())
    print_lines([f"Wrote {output} from {outcome.device}: {described}."])
    if options.verify:
        print_lines([f"Verified: the largest error against float64 is {outcome.max_error:.2g}."])
    return ExitCode.PASSED
