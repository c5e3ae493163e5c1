"""What inspect and repair say about a model."""

from enum import StrEnum

from pydantic import BaseModel, Field

from normserve.errors import Invalid
from normserve.models.float16.options import InspectOptions, RepairOptions
from normserve.models.job import JobReport, RewriteReport
from normserve.models.norms.formula import Kind
from normserve.models.refusals import not_verified
from normserve.pipeline import ExitCode

NOT_FINITE = 1e38
"""The error of an output that is not finite, since JSON has no infinity."""


def reported_error(errors: dict[str, float]) -> float | None:
    """The largest of the outputs' errors, as a number that JSON can hold. None if no output could be compared."""
    return min(max(errors.values()), NOT_FINITE) if errors else None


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
    repaired: bool = Field(default=False, description="Whether this repair protected the sum of squares under it.")


class TargetResult(BaseModel):
    """What was measured on one target, which is an execution provider of ONNX Runtime."""

    name: str
    version: str | None = Field(description="The version of the provider.")
    device: str | None
    emulated: bool | None = Field(
        description="Whether the provider ran on this machine's CPU, and not on a GPU or NPU."
    )
    float16_error: float | None = Field(description="The worst row's relative error of the outputs on this target.")
    float16_error_after: float | None = Field(description="The same for the new model. Null in inspect's report.")
    cpu_nodes: list[str] = Field(
        description="The nodes that fell back to the CPU; in a repair, those of the new model."
    )
    failure: str | None = Field(description="Why the target gave no result, for example because it crashed.")


class Float32Node(BaseModel):
    """A node that reads or computes float32 in a model that was converted to float16."""

    name: str
    reason: str


class InspectReport(JobReport):
    float16_error: float | None = Field(
        description="The worst row's relative error of the outputs, in strict float16 or on the worst target. It is "
        "1e38 if an output is not finite."
    )
    overflow: str | None = Field(description="The first node outside the norms that overflows and spoils an output.")
    error_source: str | None = Field(
        default=None,
        description="If the outputs are off by more than max_float16_error: the first norm that is wrong or, if none "
        "is, the node where most of the error enters.",
    )
    targets: list[TargetResult] = Field(default=[], description="Empty if float16 was simulated.")
    filled_inputs: dict[str, str] = Field(
        default={}, description="The inputs that a sample left out, each with what was filled in."
    )
    warnings: list[str]
    norms: list[InspectedNorm]
    other_roots: list[OtherRoot]

    def exit_code(self, options: InspectOptions) -> ExitCode:
        verdicts, too_far = {norm.float16 for norm in self.norms}, (self.float16_error or 0) > options.max_float16_error
        if too_far or self.overflow or any(verdict.is_wrong for verdict in verdicts):
            return ExitCode.FAILED
        nothing_measured = (not verdicts and self.float16_error is None) or any(each.failure for each in self.targets)
        return ExitCode.INCOMPLETE if Safety.UNKNOWN in verdicts or nothing_measured else ExitCode.PASSED


class RepairedNorm(InspectedNorm):
    repaired: bool
    reason: str = Field(description="What was done, or why nothing was.")


class RepairReport(InspectReport, RewriteReport):
    """`float16_error` and each norm's `float16` are those of the model as it was.

    `overflow` and `error_source` are those of the new model.
    """

    norms: list[RepairedNorm]  # type: ignore[assignment]
    float16_error_after: float | None
    float32_error: float | None = Field(description="How far the new model's outputs are from the old one's.")
    still_wrong: list[str] = Field(description="The norms that overflow or underflow in the new model.")
    scaled_layers: list[str] = Field(
        default=[], description="The layers outside the norms whose output passed 65,504, and was scaled down."
    )
    kept_float32: list[Float32Node] = Field(default=[], description="What stayed float32 in a conversion to float16.")

    def exit_code(self, options: RepairOptions) -> ExitCode:  # type: ignore[override]
        too_far = (self.float16_error_after or 0) > options.max_float16_error
        if too_far or self.failure or self.still_wrong or self.overflow:
            return ExitCode.FAILED
        conversion_not_measured = options.dtype and self.float16_error_after is None and not options.no_verify
        return ExitCode.INCOMPLETE if conversion_not_measured or self._was_not_checked(options) else ExitCode.PASSED

    def refusal(self, options: RepairOptions) -> Invalid | None:
        if self.failure:
            return Invalid.at("model", "verification_failed", f"the repaired model was not written: {self.failure}")
        if self._was_not_checked(options):
            for target in self.targets:
                if target.failure:
                    return not_verified(f"{target.name} gave no result: {target.failure}")
            return not_verified("it could not be run, or it has no output that can be compared with the original's")
        return None

    def _was_not_checked(self, options: RepairOptions) -> bool:
        return (self.float32_error is None or any(each.failure for each in self.targets)) and not options.no_verify
