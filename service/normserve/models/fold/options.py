"""The options of a fold. Each is a flag of the command and a field of the form."""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from normserve.errors import quoted
from normserve.models.options import JobOptions
from normserve.operators.fuse_batch_normalization import WeightsFormat
from normserve.tensors import Choice

NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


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
    DOCUMENTS = ("pairs",)

    dry_run: bool = Field(default=False, description="Give the report alone.")
    exclude: list[str] = Field(default=[], description="The name of a batch norm to keep.")
    max_error: NotNegative | None = Field(
        default=None, description="The bar for the check: 1e-4, or 1e-2 where the model has half types."
    )
    no_verify: bool = Field(default=False, description="Skip the check.")
    input_shape: dict[str, tuple[int, ...]] = Field(
        default={}, description="ONNX: an input's extents for the check, as NAME=1,3,224,224."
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
        default=Treatment.REMOVE,
        description="Checkpoints: remove drops the batch norms' tensors; neutral keeps every key, "
        "so that the unchanged class loads the file.",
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

    @field_validator("pairs", mode="before")
    @classmethod
    def _read_pairs(cls, given: Any) -> Any:
        if isinstance(given, str | bytes):
            try:
                given = json.loads(given.encode() if isinstance(given, str) else given)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"it is not JSON ({error})") from None
        return given.get("pairs", given) if isinstance(given, dict) else given  # a dry run's report holds a list

    @classmethod
    def _fields(cls, path: tuple[int | str, ...]) -> list[str]:
        return list((Pair if len(path) > 1 else cls).model_fields)

    def unused(self, kind: str, *names: str) -> list[str]:
        """A warning for each of the named options that was set, though it means nothing for this kind of file."""
        given = (name for name in names if getattr(self, name) != Options.model_fields[name].default)
        return [f"{name} was ignored: it does not apply to {kind}." for name in given]
