"""The pydantic models of requests, generated from the operators' declarations. They do not look inside tensor data."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    SkipValidation,
    Strict,
    WithJsonSchema,
    WrapValidator,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from normserve.errors import Invalid, NotFound, quoted
from normserve.kernels import BACKENDS
from normserve.operators import OPERATORS
from normserve.operators.base import Operator
from normserve.operators.fields import Fields, Flag, Integer, Number, QuantizationFields
from normserve.suggestions import suggestion
from normserve.tensors import DType, Layout
from normserve.validation import Wording, validated

_OPTIONAL_FEATURES = ("activation", "residual", "output_dtype", "output_quantization", "output_layout")
"""Fields that only some operators have. If another operator is given one, the message lists those that take it."""
_ELEMENTS = {
    "type": "array",
    "items": {},
    "description": 'Nested lists, or a flat one beside a shape, of numbers, "NaN", "Infinity" and "-Infinity".',
}
_ONLY_ELEMENT = {"type": ["number", "string"], "description": "The one element of a tensor of rank 0."}


class Tensor(Fields):
    """A tensor, or only its shape and type if it has no data. A bare nested list is short for {"data": list}."""

    shape: Annotated[list[Integer], Field(max_length=64, fail_fast=True)] | None = Field(
        None, description="Outermost first. -1 is an extent that is chosen at run time."
    )
    dtype: DType | None = Field(None, description="float32 by default, but float64 for parameters of float64 data.")
    layout: Layout | None = Field(None, description="NCHW (channels on axis 1; the default) or NHWC (channels last).")
    quantization: QuantizationFields | None = Field(
        None, description="For uint8 and int8. Without it, each element stands for itself."
    )
    data: Annotated[Any, WithJsonSchema({"anyOf": [_ELEMENTS, _ONLY_ELEMENT]})] = None
    # `with_file_data` replaces `file` and `key` with `data` before a request is parsed. If either is still present, the
    # file could not be used, and the validator below refuses the tensor.
    file: Annotated[str, Strict()] | None = Field(
        None, description="In place of data: the name of a part of the form that is a safetensors, npz or npy file."
    )
    key: Annotated[str, Strict()] | None = Field(None, description="The tensor's name in that file.")

    @model_validator(mode="after")
    def _has_no_unread_file(self) -> Self:
        if self.file is not None or self.key is not None:
            raise PydanticCustomError("missing_field", "has a key with no file, or a file that cannot be read here")
        return self

    @classmethod
    def expand(cls, value: object) -> object:
        if not isinstance(value, list | dict):
            raise PydanticCustomError("wrong_type", 'must be a tensor: a list, or {"shape", "dtype", "layout", "data"}')
        return {"data": value} if isinstance(value, list) else value

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [_ELEMENTS, handler(schema)]}


class Source(Tensor):
    """An input tensor. It needs a shape, data or both."""

    model_config = ConfigDict(title="InputTensor")

    @model_validator(mode="after")
    def _described(self) -> "Source":
        if self.shape is None and self.data is None:
            raise PydanticCustomError("missing_field", "needs a shape, or data, or a file under its name")
        return self


def _device(selector: object) -> object:
    if isinstance(selector, str) and not re.fullmatch(DEVICE_PATTERN, selector := selector.strip().lower()):
        raise PydanticCustomError(
            "unknown_value", f"must be auto, {', '.join(BACKENDS)}, or one device such as opencl:0"
        )
    return selector


DEVICE_PATTERN = f"^(auto|({'|'.join(BACKENDS)})(:(0|[1-9][0-9]{{0,3}}))?)$"
Text = Annotated[str, Strict()]
DeviceSelector = Annotated[Text, Field(json_schema_extra={"pattern": DEVICE_PATTERN}), BeforeValidator(_device)]
TensorOrName = Annotated[
    Source,
    WrapValidator(
        lambda value, parse: value if isinstance(value, str) else parse(value), json_schema_input_type=Source | str
    ),
]


class RequestOptions(Fields):
    device: DeviceSelector = Field(
        "auto",
        description="auto, a back end, or one device such as opencl:0. A run never moves outside this choice.",
    )
    name: Text | None = Field(None, description="For configure: the plan's id. By default it comes from the digest.")
    replace: Flag = Field(False, description="For configure: replace a different plan that has this name.")


class CompareOptions(RequestOptions):
    tolerance: Annotated[Number, Field(ge=0, allow_inf_nan=False)] | None = Field(
        None, description="The largest |result − reference| / max(1, |reference|) that passes."
    )


class NodeOptions(Fields):
    name: Text = Field(description="The name by which other nodes and outputs refer to this node's result.")


class GraphRequest(RequestOptions):
    # Tensors and nodes are not validated here. They are validated later, one at a time, so that validation can stop
    # once it has found too many errors.
    inputs: dict[str, SkipValidation[Source]] = Field(
        {}, description="The graph's inputs. Each run must supply those that have no data here."
    )
    constants: dict[str, SkipValidation[Source]] = Field(
        {}, description="Tensors with data that several nodes may share."
    )
    nodes: list[Any] = Field(description="In any order. A tensor may be the name of an input, a constant or a node.")
    outputs: list[Text] = Field(
        fail_fast=True, description="The values to return: a node's name, or node:slot as in node:sum."
    )


@cache
def request_model(kind: type[Operator], options: type[Fields]) -> type[Fields]:
    """The model of a request for an operator: its tensors, its attributes and the fields of `options`, all at one
    level.
    """
    is_node = options is NodeOptions
    tensor: Any = TensorOrName if is_node else Source
    fields: dict[str, Any] = {"operator": (Literal[kind.operator], ... if is_node else kind.operator)}
    for slot in kind.slots:
        required = (tensor, Field(description=slot.description))
        fields[slot.name] = (tensor | None, Field(None, description=slot.description)) if slot.optional else required
    fields |= {name: (info.annotation, info) for name, info in kind.model_fields.items()}
    about = (
        "Your own result." if options is CompareOptions else "The expected shape, dtype or layout, which is checked."
    )
    fields |= dict.fromkeys(kind.results, (Tensor | None, Field(None, description=about)))
    suffix = {RequestOptions: "Request", CompareOptions: "Comparison", NodeOptions: "Node"}[options]
    return create_model(kind.__name__ + suffix, __base__=options, __doc__=kind.__doc__, **fields)


def parse_selector(device: object) -> str:
    return parse(RequestOptions, {"device": device}).device


def no_such_operator(name: str) -> NotFound:
    return NotFound(f"There is no operator {quoted(name)}{suggestion(name, OPERATORS) or '; /v1/operators lists them'}")


def operator_named(name: object, field: str) -> type[Operator]:
    if isinstance(name, str) and (kind := OPERATORS.get(name.lower())):
        return kind
    if name is None:
        raise Invalid.at(field, "missing_field", f"{field} is required: one of {', '.join(OPERATORS)}")
    hint = suggestion(name, OPERATORS) if isinstance(name, str) else ""
    raise Invalid.at(field, "unknown_value", f"{field} must be one of {', '.join(OPERATORS)}{hint}")


def kind_of_request(fields: Mapping[str, Any]) -> type[Operator] | None:
    """The operator that a request names in its own fields, or None if it is a graph."""
    return None if "nodes" in fields else operator_named(fields.get("operator"), "operator")


Model = TypeVar("Model", bound=BaseModel)


def parse(model: type[Model], value: object, path: str = "") -> Model:
    """Returns `value` as a `model`, or raises `Invalid` with a problem for each missing, unknown or bad field."""
    return validated(model, value, _REQUEST_FIELDS, path)


def _explain_misplaced(name: str, known: list[str]) -> str:
    """Advice for a field that is spelled correctly, but belongs inside a tensor or to another operator."""
    if "operator" in known and name in Tensor.model_fields:
        return f'; it belongs inside a tensor, as in {{"{name}": …}}'
    if "operator" in known and name in _OPTIONAL_FEATURES:
        operators = (
            each for each, kind in OPERATORS.items() if name in request_model(kind, RequestOptions).model_fields
        )
        return f"; only these operators take it: {', '.join(operators)}"
    return ""


_REQUEST_FIELDS = Wording(explain_unknown=_explain_misplaced)
