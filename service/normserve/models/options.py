"""The base of each command's options. An option is at once a flag of the command and a field of the route's form."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, get_origin

from pydantic import BaseModel, ConfigDict, Field

from normserve.errors import Invalid, quoted
from normserve.models.option_names import option
from normserve.validation import Wording, validated

MAX_SAMPLES = 64


def too_many_samples() -> Invalid:
    return Invalid.at("sample", "invalid_value", f"{option('sample')}: at most {MAX_SAMPLES} may be given")


class JobOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    DOCUMENTS: ClassVar[tuple[str, ...]] = ()
    """The fields that take the bytes of a small file."""

    sample: list[Path] = Field(
        default=[],
        max_length=MAX_SAMPLES,
        description="Real inputs for one run of the model: npz or safetensors by input name, or npy for a model with "
        "one input.",
    )

    @classmethod
    def is_repeatable(cls, name: str) -> bool:
        return name in cls.model_fields and get_origin(cls.model_fields[name].annotation) in (list, dict)

    @classmethod
    def from_form(cls, fields: Mapping[str, Sequence[bytes | bytearray]], samples: Sequence[Path]) -> Self:
        """The options from a form's parts. Only `samples` name files: a caller's text is never taken for a path."""
        given: dict[str, Any] = {}
        for name, parts in fields.items():
            if len(parts) > 1 and not cls.is_repeatable(name):
                raise Invalid.at(name[:200], "duplicate_part", f"The form has two parts named {quoted(name)}")
            # A browser sends the fields that were left empty too.
            if texts := [text for part in parts if (text := part.decode(errors="replace").strip())]:
                single = bytes(parts[0]) if name in cls.DOCUMENTS else texts[0]
                given[name] = texts if cls.is_repeatable(name) else single
        return cls.parse(given | {"sample": list(samples)})

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """The options from their texts or values; None stands for absent. Bad ones raise Invalid."""
        given = {name: value for name, value in fields.items() if value is not None}
        return validated(cls, given, Wording(spell=option, bad_value_code="invalid_value"))
