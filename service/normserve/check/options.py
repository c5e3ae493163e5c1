"""What a kernel is for: the options that, with the operator, decide every case."""

import contextlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import to_jsonable_python

from normserve.errors import Invalid, quoted
from normserve.operators import OPERATORS
from normserve.operators.base import Operator
from normserve.suggestions import suggestion
from normserve.tensors import DType, Layout
from normserve.validation import Wording, validated

ONLY_ON_REQUEST = "residual"
"""The one optional tensor that is absent unless it is asked for."""
QUANTIZATION = "quantization"
"""Of an integer input. It is set, and passed to a kernel, as if it were an attribute."""
_OPTIONS = Wording("option", bad_value_code="invalid_value")
ATTRIBUTES = Wording(
    "attribute",
    bad_value_code="invalid_value",
    templates={
        "missing": "{field} has no default; set it, as with --set {field}=VALUE",
        "model_type": "{field} has fields; set each, as with --set {field}.NAME=VALUE",
    },
)


def settable(kind: type[Operator]) -> list[str]:
    return [*kind.model_fields, *[QUANTIZATION] * kind.takes_integers]


def _settings(given: object) -> object:
    """Attributes by name, from a mapping or from `NAME=VALUE` texts. A value is JSON, a fraction or a bare word."""
    if not isinstance(given, str | list | tuple):
        return to_jsonable_python(given, fallback=_from_numpy)
    settings: dict[str, Any] = {}
    for text in [given] if isinstance(given, str) else given:
        name, equals, value = (part.strip() for part in str(text).partition("="))
        if not equals:
            raise ValueError(f"{quoted(text)} is not of the form NAME=VALUE")
        *owners, name = name.lower().split(".", 1)
        target = settings
        for owner in owners:  # activation.upper=6 refines activation=bounded_relu
            held = settings.get(owner, {})
            target = settings[owner] = held if isinstance(held, dict) else {"function": held}
        target[name] = _value(value)
    return settings


def _from_numpy(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else _dtype(value)


def _value(text: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text.isalpha() else text)
    with contextlib.suppress(ValueError, ZeroDivisionError):
        numerator, slash, denominator = text.partition("/")
        return float(numerator) / (float(denominator) if slash else 1)  # .5, 1. and 1/255 are not JSON
    return text


def _names(given: object) -> object:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple):
        return given
    return [name.strip().lower() for text in texts for name in str(text).split(",")]


def _dtype(given: object) -> object:
    """Also `torch.bfloat16`, `numpy.float16` and NumPy's dtype objects."""
    return getattr(given, "__name__", str(given)).removeprefix("torch.")


class Options(BaseModel):
    """Each is a flag of `check` and `cases`, a keyword of `normserve.check.check`, and a query parameter."""

    model_config = ConfigDict(extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True)

    dtype: Annotated[DType, BeforeValidator(_dtype)] = DType.FLOAT32
    layout: Layout = Layout.NCHW
    settings: Annotated[dict[str, Any], BeforeValidator(_settings)] = Field({}, alias="set")
    without: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    with_: Annotated[tuple[str, ...], BeforeValidator(_names)] = Field((), alias="with")
    multiple_of: int = Field(1, ge=1, le=2**16)
    max_elements: int | None = Field(None, ge=1)
    seed: int = Field(0, ge=0, lt=2**32)
    case: str | None = None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """The options from their texts or values, where None stands for absent."""
        return validated(cls, {name: value for name, value in fields.items() if value is not None}, _OPTIONS)

    def tensors(self, kind: type[Operator]) -> list[str]:
        """The slots that each case fills."""
        optional = [slot.name for slot in kind.slots if slot.optional]
        for field, names in (("without", self.without), ("with", self.with_)):
            for name in names:
                if name not in optional:
                    has = f"its optional tensors are {', '.join(optional)}" if optional else "it has none"
                    message = f"{field}: {quoted(name)} is no optional tensor of {kind.operator}; {has}"
                    raise Invalid.at(field, "unknown_value", message)
        absent = {*self.without, *({ONLY_ON_REQUEST} - set(self.with_))}
        return [slot.name for slot in kind.slots if slot.name not in absent]


def operator_named(name: str) -> type[Operator]:
    if kind := OPERATORS.get(name.lower()):
        return kind
    spelled_out = name.lower().removesuffix("norm").removesuffix("_") + "_normalization"
    hint = suggestion(spelled_out if spelled_out in OPERATORS else name, OPERATORS)
    message = f"{quoted(name)} is no operator{hint or '; the operators are ' + ', '.join(OPERATORS)}"
    raise Invalid.at("operator", "unknown_value", message)
