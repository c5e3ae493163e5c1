"""The pydantic types of attributes. They refuse a wrong kind of value, but accept 2.0 for 2, and null for absent."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, model_validator
from pydantic_core import PydanticCustomError

from normserve.errors import MAX_PROBLEMS
from normserve.tensors import Quantization


def _int_if_whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Number = Annotated[float, Strict()]
Integer = Annotated[int, Field(strict=True, gt=-(2**53), lt=2**53), BeforeValidator(_int_if_whole)]
Flag = Annotated[bool, Strict()]


class Fields(BaseModel):
    """A frozen object in which `null` means absent, and an unknown field is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def expand(cls, value: object) -> object:
        """Turns a short form, such as an activation's bare name, into the full object."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _expand_and_drop_nulls(cls, value: Any) -> Any:
        value = cls.expand(value)
        if not isinstance(value, dict):
            return value
        known = cls.model_fields
        if len(value) > len(known) + MAX_PROBLEMS:
            raise PydanticCustomError("too_many_fields", f"has {len(value)} fields; only {len(known)} are known")
        return {name: item for name, item in value.items() if item is not None or name not in known}


class QuantizationFields(Fields):
    """An integer element q stands for the real value scale · (q − zero_point)."""

    model_config = ConfigDict(title="Quantization")

    scale: Number = Field(
        description="The difference between the real values of neighbouring integers. It is positive."
    )
    zero_point: Integer = Field(0, description="The integer that stands for 0. It must be in the dtype's range.")

    @property
    def value(self) -> Quantization:
        return Quantization(self.scale, self.zero_point)
