"""The activation functions: their parameters, their float64 definitions, and the kernel epilogues that apply them."""

import math
from collections.abc import Callable, Iterator
from enum import auto
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_serializer,
)
from pydantic_core import PydanticCustomError

from normserve.errors import Problem
from normserve.kernels import Epilogue, EpilogueFunction
from normserve.operators.fields import Fields, Number
from normserve.operators.rules import check_number
from normserve.tensors import Choice, DType


class Name(Choice):
    RELU = auto()
    BOUNDED_RELU = auto()
    LU_BOUNDED_RELU = auto()
    LEAKY_RELU = auto()
    ELU = auto()
    SOFT_RELU = auto()
    LOGISTIC = auto()
    TANH = auto()
    LINEAR = auto()
    HARD_SWISH = auto()
    SWISH = auto()
    GELU = auto()
    ABS = auto()
    SQUARE = auto()
    SQRT = auto()
    IDENTITY = auto()


OTHER_NAMES: dict[str, dict[str, Any]] = {
    "silu": {"function": Name.SWISH, "slope": 1.0},
    "sigmoid": {"function": Name.LOGISTIC},
    "relu6": {"function": Name.BOUNDED_RELU, "upper": 6.0},
    "softplus": {"function": Name.SOFT_RELU},
    "hardswish": {"function": Name.HARD_SWISH},
}
"""PyTorch's names. They are translated as a request is read, so a plan has the same digest under either name."""
_NAMES_SCHEMA: dict[str, Any] = {"enum": [*Name, *OTHER_NAMES], "type": "string"}

# Each function's parameters with their defaults, or None if required. They are in the order of `Epilogue`'s a and b.
PARAMETERS: dict[Name, dict[str, float | None]] = {
    Name.BOUNDED_RELU: {"upper": None},
    Name.LU_BOUNDED_RELU: {"lower": None, "upper": None},
    Name.LEAKY_RELU: {"slope": None},
    Name.ELU: {"scale": 1.0},
    Name.TANH: {"scale": 1.0, "slope": 1.0},
    Name.LINEAR: {"slope": None, "offset": None},
    Name.SWISH: {"slope": 1.0},
}


def _erf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)


_REFERENCES: dict[Name, Callable[..., np.ndarray]] = {
    Name.RELU: lambda x: np.maximum(0, x),
    Name.BOUNDED_RELU: lambda x, upper: np.minimum(upper, np.maximum(0, x)),
    Name.LU_BOUNDED_RELU: lambda x, lower, upper: np.minimum(upper, np.maximum(lower, x)),
    Name.LEAKY_RELU: lambda x, slope: np.where(x > 0, x, slope * x),
    Name.ELU: lambda x, scale: np.where(x > 0, x, scale * np.expm1(x)),
    Name.SOFT_RELU: lambda x: np.logaddexp(0, x),
    Name.LOGISTIC: lambda x: 1 / (1 + np.exp(-x)),
    Name.TANH: lambda x, scale, slope: scale * np.tanh(slope * x),
    Name.LINEAR: lambda x, slope, offset: slope * x + offset,
    Name.HARD_SWISH: lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    Name.SWISH: lambda x, slope: x / (1 + np.exp(-slope * x)),
    Name.GELU: lambda x: x * ((1 + _erf(x / math.sqrt(2))) / 2),
    Name.ABS: np.abs,
    Name.SQUARE: np.square,
    Name.SQRT: np.sqrt,
    Name.IDENTITY: lambda x: x,
}


def _parameter(name: str) -> Any:
    """The field for a parameter, with a description that lists the functions that take it."""
    users = [
        function if parameters[name] is None else f"{function} ({parameters[name]:g} by default)"
        for function, parameters in PARAMETERS.items()
        if name in parameters
    ]
    return Field(None, validate_default=True, description=f"A parameter of {', '.join(users)}.")


class Activation(Fields):
    """An activation function, given by its name alone or as an object with its parameters."""

    model_config = ConfigDict(title="Activation")

    function: Annotated[Name, WithJsonSchema(_NAMES_SCHEMA)]
    upper: Number | None = _parameter("upper")
    lower: Number | None = _parameter("lower")
    slope: Number | None = _parameter("slope")
    scale: Number | None = _parameter("scale")
    offset: Number | None = _parameter("offset")

    @classmethod
    def expand(cls, value: object) -> object:
        fields = {"function": value} if isinstance(value, str) else value
        if not isinstance(fields, dict) or not isinstance(name := fields.get("function"), str):
            return fields
        meaning = OTHER_NAMES.get(name.lower(), {})
        for parameter in meaning.keys() - {"function"}:
            if fields.get(parameter) not in (None, meaning[parameter]):
                message = f"is {name.lower()}, whose {parameter} is fixed; for another one, use {meaning['function']}"
                raise PydanticCustomError("unknown_field", message)
        return fields | meaning

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [_NAMES_SCHEMA, handler(schema)]}

    @field_validator("upper", "lower", "slope", "scale", "offset")
    @classmethod
    def _check_parameter(cls, value: float | None, info: ValidationInfo) -> float | None:
        if (function := info.data.get("function")) is None:
            return value
        parameters = PARAMETERS.get(function, {})
        if info.field_name not in parameters:
            if value is not None:
                takes = " and ".join(parameters) or "none"
                raise PydanticCustomError("unknown_field", f"is not a parameter of {function}, which takes {takes}")
        elif value is None and (value := parameters[info.field_name]) is None:
            form = ", ".join(f'"{name}": …' for name in parameters)
            raise PydanticCustomError("missing_field", f'is required: write {{"function": "{function}", {form}}}')
        return value

    @model_serializer
    def _dump(self) -> dict[str, Any]:
        return {"function": self.function.value, **self.parameters}

    @classmethod
    def named(cls, function: str, **parameters: float) -> Self:
        return cls.model_validate({"function": function, **parameters})

    @property
    def parameters(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in PARAMETERS.get(self.function, ())}

    def __str__(self) -> str:
        listed = ", ".join(f"{name}={value:g}" for name, value in self.parameters.items())
        return f"{self.function}({listed})" if listed else self.function

    def check(self, dtype: DType) -> Iterator[Problem]:
        for name, value in self.parameters.items():
            # `upper` and `lower` may lie outside the dtype's range. They then clamp nothing, which is the right result.
            yield from check_number(f"activation.{name}", value, None if name in ("upper", "lower") else dtype)
        if self.lower is not None and self.upper is not None and self.lower > self.upper:
            message = f"activation's lower ({self.lower:g}) is above its upper ({self.upper:g}); swap them"
            yield Problem("lower_above_upper", "activation.lower", message)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(_REFERENCES[self.function](x, **self.parameters))

    def epilogue(self, dtype: DType) -> Epilogue:
        """The last step of a kernel that applies this function to data of `dtype`."""
        numbers = list(self.parameters.values())
        match self.function:
            case Name.LINEAR:
                return Epilogue()
            case Name.RELU | Name.BOUNDED_RELU | Name.LU_BOUNDED_RELU:
                bounds = [self.lower or 0.0, math.inf if self.upper is None else self.upper]
                return Epilogue(EpilogueFunction.CLAMP, *dtype.compute.round(np.array(bounds)).tolist())
            case _:
                return Epilogue(EpilogueFunction(self.function), *numbers)

    def absorb(self, scale: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Folds `linear` into the preceding scale and shift, in float64. Any other function leaves them unchanged."""
        if self.offset is None or self.slope is None:
            return scale, shift
        return scale * self.slope, shift * self.slope + self.offset

    @property
    def amplifies(self) -> bool:
        """Whether f can magnify the rounding error of x, as sqrt near 0, square, a steep slope or a large offset do."""
        steep = max(abs(self.slope or 0), abs(self.scale or 0)) > 1
        return self.function in (Name.SQRT, Name.SQUARE) or steep or abs(self.offset or 0) > 16


IDENTITY = Activation.model_construct(function=Name.IDENTITY)
