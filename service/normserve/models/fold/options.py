"""The options of a fold. Each is a flag of the command and a field of the form."""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from normserve.errors import quoted
from normserve.models.accuracy import default_tolerance
from normserve.models.option_names import option
from normserve.models.options import JobOptions
from normserve.operators.fuse_batch_normalization import WeightsFormat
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


def _optional(choice: type[Choice]) -> dict[str, Any]:
    """How the form shows a choice that may be left empty."""
    return {"type": "string", "enum": ["", *choice], "default": ""}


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


class Options(JobOptions):
    DOCUMENTS = ("pairs", "preprocessor_config")

    dry_run: bool = Field(default=False, description="Give the report alone.")
    exclude: list[str] = Field(default=[], description="The name of a batch norm or a chain to keep.")
    max_error: NotNegative | None = Field(
        default=None, description="The bar for the check: 1e-4, or 1e-2 where the model has half types."
    )
    no_verify: bool = Field(default=False, description="Skip the check.")
    input_shape: dict[str, tuple[int, ...]] = Field(
        default={}, description="ONNX: an input's extents for the check, as NAME=1,3,224,224."
    )
    no_chains: bool = Field(default=False, description="ONNX: leave chains of constant Mul, Add, Sub and Div.")
    freeze_initializers: bool = Field(
        default=False, description="ONNX: take initializers that are also inputs to be constants."
    )
    input_mean: tuple[Finite, ...] | None = Field(
        default=None,
        description="ONNX: the new model takes raw where the old one took (raw · rescale − mean) / std. One number, "
        "or one for each of the old model's channels, with commas.",
    )
    input_std: tuple[Positive, ...] | None = Field(default=None, description="ONNX: like input_mean.")
    input_rescale: Positive | None = Field(default=None, description="ONNX: a number, or a fraction such as 1/255.")
    preprocessor_config: bytes | None = Field(
        default=None,
        description="ONNX: transformers' preprocessor_config.json or timm's config.json, to read those three from.",
        json_schema_extra={"type": "string", "format": "binary"},
    )
    input_dtype: InputDType | None = Field(
        default=None, description="ONNX: the new input's dtype.", json_schema_extra=_optional(InputDType)
    )
    input_layout: Layout | None = Field(
        default=None, description="ONNX: the new input's layout.", json_schema_extra=_optional(Layout)
    )
    reverse_channels: bool = Field(default=False, description="ONNX: the new input's channels are in reverse (BGR).")
    input: str | None = Field(default=None, description="ONNX: which input is normalized, if there are several.")
    input_channel_axis: int | None = Field(
        default=None,
        description="ONNX: the axis of the old input that holds the channels, if the model's layers do not show it. "
        "The first axis is 0, and the last is -1.",
    )
    epsilon: NotNegative | None = Field(
        default=None, description="Checkpoints: the epsilon of training. PyTorch's default is 1e-5, Keras's 1e-3."
    )
    pairs: list[Pair] | None = Field(
        default=None,
        description="Checkpoints: a JSON list of {layer, norm, weights_format, groups, epsilon}. "
        "A dry run proposes one.",
    )
    batch_norm: Treatment = Field(
        default=Treatment.NEUTRAL,
        description="Checkpoints: neutral keeps every key, so that the unchanged model class loads the file. "
        "remove drops the batch norms' tensors, for a class that has no batch norms.",
    )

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
        return given.get("pairs", given) if isinstance(given, dict) else given  # a dry run's report holds a list

    @property
    def input_options(self) -> list[str]:
        """Those that were given, and ask for input normalization."""
        return [name for name in _INPUT_OPTIONS if getattr(self, name) not in (None, False)]

    def bar(self, half: bool) -> float:
        return default_tolerance(half) if self.max_error is None else self.max_error

    def unused(self, kind: str, *names: str) -> list[str]:
        """A warning for each of the named options that was set, though it means nothing for this kind of file."""
        given = (name for name in names if getattr(self, name) != Options.model_fields[name].default)
        return [f"{option(name)} was ignored: it does not apply to {kind}." for name in given]


def _number(text: str) -> float:
    above, slash, below = text.partition("/")
    try:
        return float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{quoted(text)} is not a number, or a fraction such as 1/255") from None
