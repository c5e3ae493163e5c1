"""The JSON messages of the Open Inference Protocol. Requests are pydantic models, and replies are TypedDicts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from typing_extensions import TypedDict

from normserve.api.shared_memory import Count, SharedMemoryParameters
from normserve.codecs.limits import MAX_TENSORS
from normserve.engine.requests.schema import Text
from normserve.operators.fields import Flag
from normserve.tensors import Choice, DType

_ELEMENTS = {
    "type": ["array", "null"],
    "items": {},
    "description": 'Row-major, flat or nested: numbers, "NaN", "Infinity" and "-Infinity". null is NaN.',
}


if TYPE_CHECKING:
    Datatype = Choice
else:
    Datatype = Choice("Datatype", {dtype.v2: dtype.v2 for dtype in DType})


class _Request(BaseModel):
    model_config = ConfigDict(defer_build=True)


class TensorParameters(SharedMemoryParameters):
    binary_data_size: Count | None = Field(None, description="The tensor's size, if its bytes follow the JSON.")


class InferInput(_Request):
    name: Text
    shape: list[Count] = Field(max_length=64, fail_fast=True, description="The outermost dimension comes first.")
    datatype: Datatype
    data: Annotated[Any, WithJsonSchema(_ELEMENTS)] = None
    parameters: TensorParameters | None = None


class OutputParameters(SharedMemoryParameters):
    binary_data: Flag | None = None


class RequestedOutput(_Request):
    name: Text
    parameters: OutputParameters | None = None


class InferParameters(_Request):
    binary_data_output: Flag | None = Field(None, description="The default for each output's binary_data.")


class InferRequest(_Request):
    """Unknown fields and parameters are ignored, because clients add their own."""

    id: Text | None = None
    parameters: InferParameters | None = None
    inputs: list[InferInput] = Field(max_length=MAX_TENSORS, fail_fast=True, description="The plan's inputs.")
    outputs: Annotated[list[RequestedOutput], Field(max_length=MAX_TENSORS, fail_fast=True)] | None = Field(
        None, description="The outputs to return. By default, all are returned."
    )


class TensorMetadata(TypedDict):
    name: str
    datatype: Datatype
    shape: Sequence[int]


class InferOutput(TensorMetadata):
    data: NotRequired[Any]
    """A flat list. It is absent if the values are binary or in shared memory."""
    parameters: NotRequired[dict[str, str | int]]
    """Holds binary_data_size for a binary output, or shared_memory_region and shared_memory_byte_size."""


class InferResponse(TypedDict):
    model_name: str
    model_version: str
    id: str
    outputs: list[InferOutput]


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


class ServerHealth(TypedDict):
    live: bool
    ready: bool


class ModelMetadata(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ModelReady(TypedDict):
    name: str
    ready: bool


class TensorConfig(TypedDict):
    name: str
    data_type: str
    """The datatype with the prefix TYPE_, as in TYPE_FP32."""
    dims: Sequence[int]


class ModelConfig(TypedDict):
    name: str
    max_batch_size: Literal[0]
    input: list[TensorConfig]
    output: list[TensorConfig]


class IndexRequest(_Request):
    ready: Flag | None = None


class IndexEntry(TypedDict):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]
    reason: str
