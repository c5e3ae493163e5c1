"""The shapes of /v1's replies, for OpenAPI. Replies are written from dictionaries; tests hold them to these."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from normserve.tensors import DType, Layout

Figure = float | Literal["NaN", "Infinity", "-Infinity"]


class Shape(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Problem(Shape):
    code: str = Field(description="Stable.")
    field: str = Field(description="A path such as nodes[2].mean. Stable.")
    message: str


class Error(Shape):
    type: str
    title: str
    status: int
    detail: str
    problems: list[Problem] = []


class Descriptor(Shape):
    shape: list[int]
    dtype: DType
    layout: Layout


class OutputTensor(Descriptor):
    data: Any


class Outputs(Shape):
    outputs: dict[str, OutputTensor]
    device: str


class PlannedNode(Shape):
    name: str
    operator: str
    attributes: dict[str, Any]
    inputs: dict[str, str]
    outputs: dict[str, Descriptor]


class Rewrite(Shape):
    rule: str
    nodes: list[str]
    applied: bool
    reason: str


class Passes(Shape):
    nodes: list[PlannedNode] = Field(
        [], description="For a graph: its nodes after the passes. For reading; may change."
    )
    rewrites: list[Rewrite] = Field([], description="For a graph: what the passes did or declined. May change.")


class Support(Shape):
    id: str
    supported: bool
    reason: str | None


class Verdict(Passes):
    valid: bool
    problems: list[Problem]
    outputs: dict[str, Descriptor]
    devices: list[Support]


class Plan(Passes):
    id: str
    digest: str
    operator: str = Field(description="An operator's name, or graph.")
    attributes: dict[str, Any]
    inputs: dict[str, Descriptor] = Field(description="The tensors that each run must bring.")
    constants: dict[str, Descriptor]
    outputs: dict[str, Descriptor]
    device: str


class Plans(Shape):
    items: list[Plan]
    next: str | None = Field(description="Pass it as after, for the next page.")
    damaged: list[str] = Field(description="The plans of this page whose stored files are refused.")


class Mismatch(Shape):
    index: list[int]
    expected: Figure
    actual: Figure


class Grade(Shape):
    max_error: Figure
    mismatches: int
    worst: list[Mismatch]


class Remark(Shape):
    code: str
    message: str


class Comparison(Shape):
    passed: bool
    tolerance: float
    outputs: dict[str, Grade]
    hints: list[Remark]
    warnings: list[Remark]


class Slot(Shape):
    name: str
    optional: bool


class Operator(Shape):
    name: str
    description: str
    tensors: list[Slot]
    attributes: list[Slot]
    outputs: list[str]


class Operators(Shape):
    items: list[Operator]
    next: None


class Device(Shape):
    id: str
    backend: str
    name: str
    state: Literal["starting", "ready", "down"]
    reason: str | None
    emulated: bool = Field(description="A GPU interface on the host's processors, such as PoCL or llvmpipe.")
    jobs: int
    faults: int
    details: dict[str, str | int]


class Devices(Shape):
    items: list[Device]
    next: None
    absent: dict[str, str] = Field(description="Why each back end that has no device has none.")


class Info(Shape):
    name: str
    version: str
    read_only: bool
    threads: int
    limits: dict[str, float]


class Health(Shape):
    status: Literal["alive", "ready", "starting", "draining", "no device"]
