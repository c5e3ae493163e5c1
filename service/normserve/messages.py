"""The types of the JSON objects that the service returns, both under /v1 and from the in-process client.

mypy checks the code that builds a reply against these types. The OpenAPI document is generated from them, so their
docstrings are public. A name ends in `Json` where the package has another class of that name; OpenAPI drops the suffix.
"""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # Before Python 3.12, pydantic cannot read `typing.TypedDict`.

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


class DescriptorJson(TypedDict):
    shape: list[int]
    dtype: str
    layout: str
    quantization: NotRequired[Quantized]


class OutputTensor(DescriptorJson):
    data: Any
    """Nested lists of numbers, "NaN", "Infinity" and "-Infinity". A tensor of rank 0 has one value, and no list."""


class OutputsJson(TypedDict):
    outputs: dict[str, OutputTensor]
    device: str


class PlannedNode(TypedDict):
    name: str
    operator: str
    attributes: dict[str, Any]
    inputs: dict[str, str]
    outputs: dict[str, DescriptorJson]


class Rewrite(TypedDict):
    rule: str
    nodes: Sequence[str]
    applied: bool
    reason: str


class Passes(TypedDict, total=False):
    nodes: list[PlannedNode]
    """For a graph, its nodes after optimization. They are meant for people to read, and may change between releases."""
    rewrites: list[Rewrite]
    """For a graph, each optimization that was applied or skipped, with the reason. These may change between releases.
    """


class Support(TypedDict):
    id: str
    supported: bool
    reason: str | None


class Verdict(Passes):
    valid: bool
    problems: list[Problem]
    outputs: dict[str, DescriptorJson]
    devices: list[Support]


class PlanJson(Passes):
    id: str
    digest: str
    operator: str
    """The operator's name, or "graph"."""
    attributes: dict[str, Any]
    inputs: dict[str, DescriptorJson]
    """The tensors that were not bound at configure, which each run must supply."""
    constants: dict[str, DescriptorJson]
    outputs: dict[str, DescriptorJson]
    device: str


class NormPlan(PlanJson):
    norm: str
    """The norm's name, as inspect gives it."""
    model_tensors: dict[str, str]
    """The model's own names for the tensors that the plan takes and gives."""


class SkippedNorm(TypedDict):
    norm: str
    reason: str


class ModelPlans(TypedDict):
    plans: list[NormPlan]
    skipped: list[SkippedNorm]
    """The norms that have no plan."""


class Plans(TypedDict):
    items: list[PlanJson]
    next: str | None
    """Pass this as the after parameter to get the next page. It is null on the last page."""
    damaged: list[str]
    """The ids on this page whose stored files are damaged, or cannot be read by this release."""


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
    """right if every error is small enough to be the rounding error of a correct kernel on these values."""
    tolerance: float
    outputs: dict[str, Grade]
    hints: list[Remark]
    """Common bugs that would explain a wrong result. A result that is right but outside the tolerance gets
    rounding_only.
    """
    warnings: list[Remark]


class WrongElement(Mismatch):
    output: str
    bound: Figure
    """The largest distance from the expected value that a correct kernel's rounding can explain."""


class Failure(TypedDict):
    name: str
    """The name of the case."""
    hard: bool
    """Whether the case has numerically hard values, such as a large mean. A kernel that fails only such cases is
    fragile.
    """
    shapes: dict[str, list[int]]
    attributes: dict[str, Any]
    message: str
    worst: WrongElement | None


class CheckReport(TypedDict):
    verdict: Literal["right", "fragile", "wrong", "incomplete"]
    summary: str
    """What the failing cases have in common."""
    cases: int
    failed: int
    skipped: int
    hints: list[Remark]
    """Up to three common bugs that fit the failures."""
    failures: list[Failure]
    """The failing cases. Those with ordinary values come before hard ones, and small ones before large ones."""
    not_tested: dict[str, str]
    """What the verdict does not cover, such as strides, each with the flag that tests it."""
    traceback: NotRequired[str]
    """If a Python function raised an exception, the traceback of the smallest case in which it did."""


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


class DeviceJson(TypedDict):
    id: str
    backend: str
    name: str
    state: DeviceState
    reason: str | None
    emulated: bool
    """Whether the device is a GPU driver that runs on the CPU, such as PoCL or llvmpipe."""
    jobs: int
    faults: int
    details: dict[str, str | int]


class Devices(TypedDict):
    items: list[DeviceJson]
    next: None
    absent: dict[str, str]
    """For each back end that found no device, the reason why."""


class Info(TypedDict):
    name: str
    version: str
    read_only: bool
    threads: int
    limits: dict[str, float]


Status = Literal["alive", "ready", "starting", "draining", "no device"]


class Health(TypedDict):
    status: Status
