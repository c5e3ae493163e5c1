"""Validates input against a pydantic model, and translates pydantic's errors into this project's problems."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from normserve.errors import Invalid, Problem, quoted
from normserve.suggestions import suggestion

Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Wording:
    """How the problems with one kind of input are worded. The defaults suit the body of a JSON request."""

    noun: str = "field"
    """What a message calls one of the model's fields, such as "option" or "attribute"."""
    spell: Callable[[str], str] = str
    """Turns the name of a top-level field into the name that the user typed, such as `--max-error`."""
    bad_value_code: str | None = None
    """The problem code to use for every bad value. With None, wrong types and out-of-range values get different codes.
    """
    explain_unknown: Callable[[str, list[str]], str] = lambda name, known: ""
    """Given an unknown name and the known ones, may return a clause to use in place of the "did you mean"."""
    templates: Mapping[str, str] = field(default_factory=dict)
    """Messages to use in place of the usual ones, by pydantic's error type. `{field}` stands for the field."""


JSON_FIELDS = Wording()


def validated(model: type[Model], value: object, wording: Wording = JSON_FIELDS, path: str = "") -> Model:
    """Returns `value` as a `model`, or raises `Invalid` with a problem for each missing, unknown or bad field.

    `path` says where `value` is inside a larger document, and is put before each field's name.
    """
    try:
        return model.model_validate(value)
    except ValidationError as error:
        details = error.errors(include_url=False, include_context=False)
    raise Invalid.of(_problem(model, detail, wording, path) for detail in details)


def _problem(model: type[BaseModel], error: ErrorDetails, wording: Wording, path: str) -> Problem:
    kind, location = error["type"], error["loc"]
    steps = [f"[{step}]" if isinstance(step, int) else f".{quoted(step, 128)[1:-1]}" for step in location]
    path = (path + "".join(steps)).removeprefix(".")
    top = path.partition(".")[0].partition("[")[0]
    name = wording.spell(top) + path.removeprefix(top) if top else ""

    if kind == "missing":
        info = _fields_at(model, location).get(str(location[-1]))
        code, message = "missing_field", f"{name} is required. {(info and info.description) or ''}".strip()
    elif kind == "extra_forbidden":
        known, unknown = list(_fields_at(model, location)), str(location[-1])
        hint = wording.explain_unknown(unknown, known) or suggestion(unknown, known)
        hint = hint or f"; the {wording.noun}s are {', '.join(known)}"
        code, message = "unknown_field", f"{quoted(name if location[1:] else path, 200)} is not a known {wording.noun}"
        message += hint
    elif wording.bad_value_code:
        reason = error["msg"].removeprefix("Value error, ")
        code, message = wording.bad_value_code, f"{name}: {reason}" if name else reason
    else:
        path = path or "body"
        code, reason = _bad_json_value(error)
        message = f"{name or path} {reason}"
    if kind in wording.templates:
        message = wording.templates[kind].format(field=name)
    return Problem(code, path, message)


def _bad_json_value(error: ErrorDetails) -> tuple[str, str]:
    """The problem's code, and the words that follow the field's name in its message."""
    reason = error["msg"].replace("Input should", "must").replace("List should", "must")
    is_text = isinstance(given := error["input"], str)
    match error["type"]:
        case "model_type" | "dict_type":
            return "wrong_type", "must be a JSON object"
        case "enum" | "literal_error" | "unknown_value":
            return "unknown_value", reason + (f", not {quoted(given)}" if is_text else "")
        case "int_type" | "float_type" | "bool_type" if is_text:
            return "wrong_type", f"{reason}, not text in quotes"
        case "greater_than" | "greater_than_equal" | "less_than" | "finite_number" | "too_long":
            return "out_of_range", reason.replace(" after validation", "")
        case "missing_field" | "unknown_field" | "too_many_fields" as code:
            return code, reason
        case _:
            return "wrong_type", reason


def _fields_at(model: type[BaseModel], location: tuple[int | str, ...]) -> dict[str, Any]:
    """The fields of the nested model that holds the last step of `location`, keyed by the names that users type."""

    def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield annotation
        for argument in get_args(annotation):
            yield from models_in(argument)

    for step in location[:-1]:
        if isinstance(step, str) and step in model.model_fields:
            model = next(models_in(model.model_fields[step].annotation), model)
    return {info.alias or name: info for name, info in model.model_fields.items()}
