"""`normserve fold`."""

from pathlib import Path
from typing import Annotated

import typer

from normserve.cli.fold_report import show
from normserve.cli.terminal import progress_bar
from normserve.errors import Invalid, quoted

_ONNX, _CHECKPOINTS = "ONNX models", "Checkpoints"
_INPUT = "Input normalization: the new model takes raw where the old one took (raw · rescale − mean) / std"
_MAX_DOCUMENT_BYTES = 2**26


def fold(
    context: typer.Context,
    model: Annotated[
        Path, typer.Argument(metavar="IN", help="An ONNX model, a safetensors checkpoint, or a checkpoint's folder.")
    ],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help="The file to write.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report here too, as JSON.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Give the report alone.")] = False,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Keep this batch norm or chain. Repeatable.")
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(help="The bar for the check: 1e-4, or 1e-2 where the model has half types.")
    ] = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Skip the check.")] = False,
    input_shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1,3,224,224", help="An input's extents for the check.", rich_help_panel=_ONNX),
    ] = None,
    sample: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Real inputs for the check: npz or safetensors by input name, or npy. Repeatable.",
            rich_help_panel=_ONNX,
        ),
    ] = None,
    no_chains: Annotated[
        bool, typer.Option("--no-chains", help="Leave chains of constant Mul, Add, Sub and Div.", rich_help_panel=_ONNX)
    ] = False,
    freeze_initializers: Annotated[
        bool,
        typer.Option(
            "--freeze-initializers",
            help="Take initializers that are also inputs to be constants.",
            rich_help_panel=_ONNX,
        ),
    ] = False,
    input_mean: Annotated[
        str | None,
        typer.Option(
            metavar="M[,M…]", help="One number, or one for each of the old model's channels.", rich_help_panel=_INPUT
        ),
    ] = None,
    input_std: Annotated[str | None, typer.Option(metavar="S[,S…]", help="Likewise.", rich_help_panel=_INPUT)] = None,
    input_rescale: Annotated[
        str | None, typer.Option(metavar="R", help="A number, or a fraction such as 1/255.", rich_help_panel=_INPUT)
    ] = None,
    preprocessor_config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Read those three from transformers' preprocessor_config.json or timm's config.json.",
            rich_help_panel=_INPUT,
        ),
    ] = None,
    input_dtype: Annotated[
        str | None, typer.Option(metavar="uint8|float16|float32", help="Of the new input.", rich_help_panel=_INPUT)
    ] = None,
    input_layout: Annotated[
        str | None, typer.Option(metavar="NHWC|NCHW", help="Of the new input.", rich_help_panel=_INPUT)
    ] = None,
    reverse_channels: Annotated[
        bool,
        typer.Option(
            "--reverse-channels", help="The new input's channels are in reverse (BGR).", rich_help_panel=_INPUT
        ),
    ] = False,
    input_name: Annotated[
        str | None,
        typer.Option("--input", metavar="NAME", help="Which input, if there are several.", rich_help_panel=_INPUT),
    ] = None,
    input_channel_axis: Annotated[
        int | None,
        typer.Option(
            metavar="AXIS",
            help="The axis of the old input that holds the channels, if the model's layers do not show it.",
            rich_help_panel=_INPUT,
        ),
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
            metavar="neutral|remove",
            help="Keep every key so that the unchanged class loads the file, or drop the batch norms' tensors.",
            rich_help_panel=_CHECKPOINTS,
        ),
    ] = "neutral",
) -> None:
    """Fold batch norms out of a model, bake its input normalization in, and check that its outputs stay the same."""
    from normserve.models.fold import Options, fold_file
    from normserve.models.workspace import protect

    if context.args:
        advice = "a flag takes one word: join numbers with commas alone, and repeat the flag for each file or name"
        raise Invalid(f"{quoted(' '.join(context.args), 200)} is left over; {advice}")
    documents = {"pairs": pairs, "preprocessor_config": preprocessor_config}
    try:
        for path in filter(None, documents.values()):
            protect(path, output, report)
        options = Options.parse(
            {
                "dry_run": dry_run,
                "exclude": exclude,
                "max_error": max_error,
                "no_verify": no_verify,
                "input_shape": input_shape,
                "sample": sample,
                "no_chains": no_chains,
                "freeze_initializers": freeze_initializers,
                "input_mean": input_mean,
                "input_std": input_std,
                "input_rescale": input_rescale,
                "input_dtype": input_dtype,
                "input_layout": input_layout,
                "reverse_channels": reverse_channels,
                "input": input_name,
                "input_channel_axis": input_channel_axis,
                "epsilon": epsilon,
                "batch_norm": batch_norm,
                **{name: _read_document(path) for name, path in documents.items() if path},
            }
        )
        with progress_bar() as progress:
            result = fold_file(model, output, options, report=report, progress=progress)
    except OSError as error:
        raise Invalid(f"{quoted(error.filename, 200)}: {error.strerror}") from error
    show(result, None if dry_run else output)


def _read_document(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(_MAX_DOCUMENT_BYTES + 1)
    if len(content) > _MAX_DOCUMENT_BYTES:
        raise Invalid(f"{quoted(path, 200)} is past {_MAX_DOCUMENT_BYTES >> 20} MiB, too large for the JSON expected")
    return content
