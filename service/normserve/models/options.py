"""The base of each command's options. An option is at once a flag of the command and a field of the route's form."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from normserve.errors import Invalid, Problem, quoted
from normserve.models.option_names import option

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
        try:
            return cls.model_validate({name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise Invalid.of(map(cls._problem, error.errors(include_input=False))) from None

    @classmethod
    def _problem(cls, error: Any) -> Problem:
        path = error["loc"]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{quoted(part)[1:-1]}" for part in path)[1:]
        spelled = field and option(str(path[0])) + field.removeprefix(str(path[0]))
        if error["type"] == "extra_forbidden":
            known = ", ".join(cls._fields(path))
            return Problem(
                "unknown_field", field, f"{spelled if path[1:] else field} is unknown; the fields are {known}"
            )
        code = "missing_field" if error["type"] == "missing" else "invalid_value"
        why = error["msg"].removeprefix("Value error, ")
        return Problem(code, field, f"{spelled}: {why}" if field else why)

    @classmethod
    def _fields(cls, path: tuple[int | str, ...]) -> list[str]:
        """The names that are allowed where `path` points. Options with nested models override this."""
        return list(cls.model_fields)
