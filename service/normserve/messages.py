"""The JSON objects that the service answers with, under /v1 and in process.

mypy holds the code that writes a reply to these types, and the OpenAPI document is made from them, docstrings included.
"""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # before Python 3.12, pydantic cannot read typing's

from normserve.errors import Problem

Figure = float | Literal["NaN", "Infinity", "-Infinity"]
DeviceState = Literal["starting", "ready", "down"]


class Error(TypedDict):
    """Problem details, as in RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    problems: NotRequired[list[Problem]]


class ProtocolError(TypedDict):
    """An error under /v2, in the form that its clients read."""

    error: str


class Quantized(TypedDict):
    """An integer element q stands for the real value scale · (q − zero_point)."""

    scale: float
    zero_point: int


class Descriptor(TypedDict):
    shape: list[int]
    dtype: str
    layout: str
    quantization: NotRequired[Quantized]


class OutputTensor(Descriptor):
    data: Any
    """Nested lists of numbers, "NaN", "Infinity" and "-Infinity"."""


class Outputs(TypedDict):
    outputs: dict[str, OutputTensor]
    device: str


class PlannedNode(TypedDict):
    name: str
    operator: str
    attributes: dict[str, Any]
    inputs: dict[str, str]
    outputs: dict[str, Descriptor]


class Rewrite(TypedDict):
    rule: str
    nodes: Sequence[str]
    applied: bool
    reason: str


class Passes(TypedDict, total=False):
    nodes: list[PlannedNode]
    """For a graph: its nodes after the passes. They are for people to read, and may change between releases."""
    rewrites: list[Rewrite]
    """For a graph: what the passes did, or why they declined. They too may change."""


class Support(TypedDict):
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
    operator: str
    """An operator's name, or graph."""
    attributes: dict[str, Any]
    inputs: dict[str, Descriptor]
    """The tensors that each run must bring."""
    constants: dict[str, Descriptor]
    outputs: dict[str, Descriptor]
    device: str


class Plans(TypedDict):
    items: list[Plan]
    next: str | None
    """Pass it as after, for the next page."""
    damaged: list[str]
    """The plans of this page whose stored files are refused."""


class Mismatch(TypedDict):
    index: list[int]
    expected: Figure
    actual: Figure


class Grade(TypedDict):
    max_error: Figure
    mismatches: int
    worst: list[Mismatch]


class Remark(TypedDict):
    code: str
    message: str


class Comparison(TypedDict):
    passed: bool
    """Whether every element is within the tolerance."""
    verdict: Literal["right", "wrong"]
    """Whether every element is within what a sound kernel loses to rounding on these values."""
    tolerance: float
    outputs: dict[str, Grade]
    hints: list[Remark]
    """The usual mistakes that explain a wrong result, or rounding_only for a right one that did not pass."""
    warnings: list[Remark]


class WrongElement(Mismatch):
    output: str
    bound: Figure
    """How far from the expected value a sound kernel may be."""


class Failure(TypedDict):
    name: str
    """Of the case."""
    hard: bool
    """Whether its values are hard ones, such as a large mean. A kernel that fails only those is fragile."""
    shapes: dict[str, list[int]]
    attributes: dict[str, Any]
    message: str
    worst: WrongElement | None


class CheckReport(TypedDict):
    verdict: Literal["right", "fragile", "wrong", "incomplete"]
    summary: str
    """What the failing cases share."""
    cases: int
    failed: int
    skipped: int
    hints: list[Remark]
    """The mistakes that the evidence singles out; three at most."""
    failures: list[Failure]
    """Ordinary cases before hard ones, and smallest first."""


class OperatorArgument(TypedDict):
    name: str
    optional: bool


class OperatorDescription(TypedDict):
    name: str
    description: str
    tensors: list[OperatorArgument]
    attributes: list[OperatorArgument]
    outputs: Sequence[str]


class Operators(TypedDict):
    items: list[OperatorDescription]
    next: None


class Device(TypedDict):
    id: str
    backend: str
    name: str
    state: DeviceState
    reason: str | None
    emulated: bool
    """Whether it is a GPU interface on the host's processors, such as PoCL or llvmpipe."""
    jobs: int
    faults: int
    details: dict[str, str | int]


class Devices(TypedDict):
    items: list[Device]
    next: None
    absent: dict[str, str]
    """For each back end that has no device, the reason."""


class Info(TypedDict):
    name: str
    version: str
    read_only: bool
    threads: int
    limits: dict[str, float]


Status = Literal["alive", "ready", "starting", "draining", "no device"]


class Health(TypedDict):
    status: Status
