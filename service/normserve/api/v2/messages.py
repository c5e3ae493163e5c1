"""The protocol's messages. Requests are read with these, and tests hold the replies to them."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from normserve.api.shared_memory import Count, Registration, SharedMemoryParameters
from normserve.api.v1.messages import Figure, Shape
from normserve.codecs.limits import MAX_TENSORS
from normserve.engine.requests.schema import Text
from normserve.operators.fields import Flag
from normserve.tensors import Choice, DType

_ELEMENTS = {
    "type": ["array", "null"],
    "items": {},
    "description": 'Row-major, flat or nested: numbers, "NaN", "Infinity" and "-Infinity". null is NaN.',
}


class Datatype(Choice):
    FP32 = "FP32"
    FP16 = "FP16"
    BF16 = "BF16"
    FP64 = "FP64"


DTYPES = {datatype: DType(datatype) for datatype in Datatype}
DATATYPES = {dtype: datatype.value for datatype, dtype in DTYPES.items()}


class TensorParameters(SharedMemoryParameters):
    binary_data_size: Count | None = Field(None, description="The tensor's bytes follow the JSON.")


class InferInput(Shape):
    name: Text
    shape: list[Count] = Field(max_length=64, fail_fast=True, description="Outermost first.")
    datatype: Datatype
    data: Annotated[Any, WithJsonSchema(_ELEMENTS)] = None
    parameters: TensorParameters | None = None


class OutputParameters(SharedMemoryParameters):
    binary_data: Flag | None = None


class RequestedOutput(Shape):
    name: Text
    parameters: OutputParameters | None = None


class InferParameters(Shape):
    binary_data_output: Flag | None = Field(None, description="For the outputs that do not state binary_data.")


class InferRequest(Shape):
    """Unknown fields and parameters are ignored, as clients add their own."""

    id: Text | None = None
    parameters: InferParameters | None = None
    inputs: list[InferInput] = Field(max_length=MAX_TENSORS, fail_fast=True, description="The plan's open tensors.")
    outputs: Annotated[list[RequestedOutput], Field(max_length=MAX_TENSORS, fail_fast=True)] | None = Field(
        None, description="By default, all."
    )


class TensorMetadata(Shape):
    name: str
    datatype: Datatype
    shape: list[int]


class InferOutput(TensorMetadata):
    data: list[Figure] = Field([], description="Flat. Absent if the values are binary or in shared memory.")
    parameters: TensorParameters | None = None


class InferResponse(Shape):
    model_name: str
    model_version: str
    id: str
    outputs: list[InferOutput]


class ServerMetadata(Shape):
    name: str
    version: str
    extensions: list[str]


class ServerHealth(Shape):
    live: bool
    ready: bool


class ModelMetadata(Shape):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ModelReady(Shape):
    name: str
    ready: bool


class TensorConfig(Shape):
    name: str
    data_type: Literal["TYPE_FP32", "TYPE_FP16", "TYPE_BF16", "TYPE_FP64"]
    dims: list[int]


class ModelConfig(Shape):
    name: str
    max_batch_size: Literal[0]
    input: list[TensorConfig]
    output: list[TensorConfig]


class IndexRequest(Shape):
    ready: Flag | None = None


class IndexEntry(Shape):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]
    reason: str


class RegionStatus(Registration):
    name: str
