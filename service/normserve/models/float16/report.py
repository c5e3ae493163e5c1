"""What inspect and repair say about a model."""

from enum import StrEnum

from pydantic import BaseModel, Field

from normserve.models.job import JobReport
from normserve.models.norms.formula import Kind

NOT_FINITE = 1e38
"""The error of an output that is not finite, since JSON has no infinity."""


class Safety(StrEnum):
    OVERFLOWS = "overflows"
    UNDERFLOWS = "underflows"
    AT_RISK = "at_risk"
    SAFE = "safe"
    UNKNOWN = "unknown"

    @property
    def is_wrong(self) -> bool:
        return self in (Safety.OVERFLOWS, Safety.UNDERFLOWS)


class InspectedNorm(BaseModel):
    name: str
    kind: Kind
    epsilon: float | None
    nodes: int
    peak: float | None = Field(description="The largest magnitude in its input.")
    float16: Safety
    cause: str | None = Field(description="Why it is not safe.")


class OtherRoot(BaseModel):
    """A square root that is in no norm."""

    name: str
    reason: str


class InspectReport(JobReport):
    passed: bool = Field(description="Whether no norm overflows or underflows.")
    float16_error: float | None = Field(
        description="The worst row's relative error of the outputs in strict float16; 1e38 if one is not finite."
    )
    overflow: str | None = Field(description="The first node outside the norms that overflows and spoils an output.")
    warnings: list[str]
    norms: list[InspectedNorm]
    other_roots: list[OtherRoot]


class RepairedNorm(InspectedNorm):
    repaired: bool
    reason: str = Field(description="What was done, or why nothing was.")


class RepairReport(InspectReport):
    """`float16_error` and each norm's `float16` are those of the model as it was. `overflow` is the new model's."""

    passed: bool = Field(description="Whether nothing in the new model overflows or underflows.")
    norms: list[RepairedNorm]  # type: ignore[assignment]
    float16_error_after: float | None
    float32_error: float | None = Field(description="How far the new model's outputs are from the old one's.")
    still_wrong: list[str] = Field(description="The norms that overflow or underflow in the new model.")
