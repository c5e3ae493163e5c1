"""The options of fold."""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from normserve.errors import quoted
from normserve.models.job import RewriteOptions
from normserve.operators.fuse_batch_normalization import WeightsFormat
from normserve.pipeline.options import Option, option
from normserve.tensors import Choice, Layout

NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Finite = Annotated[float, Field(allow_inf_nan=False)]

_INPUT_OPTIONS = (
    "input_mean",
    "input_std",
    "input_rescale",
    "preprocessor_config",
    "input_dtype",
    "input_layout",
    "reverse_channels",
)
ONNX_OPTIONS = ("sample", "input_shape", "no_chains", "freeze_initializers", "input", "input_channel_axis")
CHECKPOINT_OPTIONS = ("epsilon", "pairs", "batch_norm")


class InputDType(Choice):
    UINT8 = "uint8"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


class Treatment(Choice):
    REMOVE = "remove"
    NEUTRAL = "neutral"


class Pair(BaseModel):
    """A layer and the batch norm that comes straight after it, each named by the prefix of its keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    layer: str
    norm: str
    weights_format: WeightsFormat | None = None
    groups: int = Field(default=1, ge=1)
    epsilon: NotNegative | None = None


_ONNX, _CHECKPOINTS = "ONNX models", "Checkpoints"
_INPUT = "Input normalization of an ONNX model"


class FoldOptions(RewriteOptions):
    exclude: Annotated[
        list[str], Option("The name of a batch norm or a chain to leave as it is.", "NAME", repeatable=True)
    ] = []

    input_shape: Annotated[
        dict[str, tuple[int, ...]],
        Option("The shape to give an input in the check, as NAME=1,3,224,224.", "NAME=SHAPE", _ONNX, repeatable=True),
    ] = {}
    no_chains: Annotated[
        bool, Option("Do not fold chains of Mul, Add, Sub and Div nodes with constants.", group=_ONNX)
    ] = False
    freeze_initializers: Annotated[
        bool, Option("Treat initializers that are also graph inputs as constants.", group=_ONNX)
    ] = False

    input_mean: Annotated[
        tuple[Finite, ...] | None,
        Option(
            "The new model takes raw where the old one took (raw · rescale − mean) / std. Give one mean, or one for "
            "each of the old model's channels, separated by commas.",
            "M[,M…]",
            _INPUT,
        ),
    ] = None
    input_std: Annotated[
        tuple[Positive, ...] | None, Option("The standard deviation, in the same form as the mean.", "S[,S…]", _INPUT)
    ] = None
    input_rescale: Annotated[
        Positive | None, Option("The factor that is applied first: a number, or a fraction such as 1/255.", "R", _INPUT)
    ] = None
    preprocessor_config: Annotated[
        bytes | None,
        Option(
            "Read the mean, the standard deviation and the rescale factor from transformers' preprocessor_config.json "
            "or timm's config.json.",
            "FILE",
            _INPUT,
            file="contents",
        ),
    ] = None
    input_dtype: Annotated[InputDType | None, Option("The dtype of the new model's input.", group=_INPUT)] = None
    input_layout: Annotated[Layout | None, Option("The layout of the new model's input.", group=_INPUT)] = None
    reverse_channels: Annotated[
        bool, Option("The new model takes its channels in the reverse of the old one's order.", group=_INPUT)
    ] = False
    input: Annotated[str | None, Option("The input to normalize, if the model has several.", "NAME", _INPUT)] = None
    input_channel_axis: Annotated[
        int | None,
        Option(
            "The axis of the old input that holds the channels, if the model's layers do not show it. The first axis "
            "is 0, and the last is -1.",
            "AXIS",
            _INPUT,
        ),
    ] = None

    epsilon: Annotated[
        NotNegative | None,
        Option(
            "The epsilon that the batch norms were trained with, which a checkpoint does not store. PyTorch's default "
            "is 1e-5, and Keras's is 1e-3.",
            "E",
            _CHECKPOINTS,
        ),
    ] = None
    pairs: Annotated[
        list[Pair] | None,
        Option(
            "A JSON list that names the layer before each batch norm. A dry run proposes one.",
            "FILE",
            _CHECKPOINTS,
            file="contents",
        ),
    ] = None
    batch_norm: Annotated[
        Treatment,
        Option(
            "neutral keeps every key, so that the unchanged model class loads the file. remove drops the batch norms' "
            "tensors, for a class that has no batch norms.",
            group=_CHECKPOINTS,
        ),
    ] = Treatment.NEUTRAL

    @field_validator("input_shape", mode="before")
    @classmethod
    def _read_shapes(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        shapes = {}
        for text in given:
            name, _, extents = str(text).rpartition("=")
            if not name or not re.fullmatch(r"[\[(\s]*([1-9]\d{0,9}([\s,xX]+[1-9]\d{0,9})*)?[\])\s,]*", extents):
                raise ValueError(f"{quoted(text)} is not of the form NAME=1,3,224,224, with positive extents")
            shapes[name.strip()] = re.findall(r"\d+", extents)
        return shapes

    @field_validator("input_mean", "input_std", mode="before")
    @classmethod
    def _read_numbers(cls, given: Any) -> Any:
        if isinstance(given, str):
            return [_number(part) for part in re.split(r"\s*,\s*|\s+", given.strip().strip("[]()").strip().rstrip(","))]
        if isinstance(given, list | tuple) and not given:
            raise ValueError("it needs at least one number")
        return [given] if isinstance(given, int | float) else given

    @field_validator("input_rescale", mode="before")
    @classmethod
    def _read_fraction(cls, given: Any) -> Any:
        return _number(given) if isinstance(given, str) else given

    @field_validator("pairs", mode="before")
    @classmethod
    def _read_pairs(cls, given: Any) -> Any:
        if isinstance(given, str | bytes):
            try:
                given = json.loads(given.encode() if isinstance(given, str) else given)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"it is not JSON ({error})") from None
        # Also accept the whole report of a dry run, which has the list under "pairs".
        return given.get("pairs", given) if isinstance(given, dict) else given

    @property
    def input_options(self) -> list[str]:
        """The names of the input normalization options that were given."""
        return [name for name in _INPUT_OPTIONS if getattr(self, name) not in (None, False)]

    def unused(self, kind: str, *names: str) -> list[str]:
        """A warning for each of the named options that was set, though it means nothing for this kind of file."""
        given = (name for name in names if getattr(self, name) != FoldOptions.model_fields[name].default)
        return [f"{option(name)} was ignored: it does not apply to {kind}." for name in given]


def _number(text: str) -> float:
    above, slash, below = text.partition("/")
    try:
        return float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{quoted(text)} is not a number, or a fraction such as 1/255") from None
