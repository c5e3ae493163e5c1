"""The base of each command's options. An option is at once a flag of the command and a field of the route's form."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from normserve.errors import Invalid, Problem, quoted
from normserve.models.option_names import option


class JobOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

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
