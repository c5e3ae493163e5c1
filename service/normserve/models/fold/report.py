"""The report of a fold: what happened to each batch norm and chain, and how the new model was verified."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from normserve.errors import Invalid, Problem, quoted
from normserve.models.fold.options import FoldOptions, Pair
from normserve.models.job import RewriteReport
from normserve.models.refusals import listed, not_verified
from normserve.pipeline import ExitCode
from normserve.pipeline.options import option

_MAX_NAMED = 5


class FoldOutcome(BaseModel):
    """What happened to one batch norm or chain."""

    name: str
    folded: bool
    into: str | None = Field(
        default=None,
        description="The layers that absorbed it. For a chain that was kept, those that absorbed its scale.",
    )
    reason: str | None = Field(default=None, description="Why it was kept.")


class PlainNode(BaseModel):
    """A node of the input normalization that could not be folded into a layer, and remains in the model."""

    name: str
    operator: str
    reason: str


class BakedInput(BaseModel):
    """The input normalization that was baked into the model, and the input that the new model takes."""

    input: str
    dtype: str
    layout: str | None
    channel_axis: int | None = Field(
        description="The axis of the new input that holds the channels. It is null if the model does not show the "
        "axis and all channels are treated alike."
    )
    reverse_channels: bool
    mean: list[float]
    std: list[float]
    rescale: float
    into: str | None = Field(description="The layers that absorbed some or all of the normalization.")
    stayed: list[PlainNode] = Field(description="The nodes that remain in the model to do the rest.")
    note: str


@dataclass(frozen=True)
class FoldVerdict:
    """The result of verifying a fold. Its fields become the report's fields of the same names."""

    verified: Literal["model", "layers", "none"]
    max_error: float | None = None
    reason: str | None = None
    warnings: list[str] = field(default_factory=list)
    failure: str | None = None
    at_fault: list[str] | None = None

    def failed(self, why: str, at_fault: list[str]) -> Self:
        return replace(self, failure=why, at_fault=at_fault)


VERIFICATION_SKIPPED = FoldVerdict("none", reason="the check was switched off")


def past_the_tolerance(error: float, tolerance: float) -> str:
    return f"its error is {error:.2g}, and the tolerance is {tolerance:g}"


class FoldReport(RewriteReport):
    folded: int = Field(description="The number of batch norms that were folded. Chains are not counted.")
    kept: int = Field(description="The number of batch norms that remain. Chains are not counted.")
    verified: Literal["model", "layers", "none"] = Field(
        description="model: the two models' outputs agree, and so do the nodes around each fold. "
        "layers: only the nodes around each fold are known to agree. none: the folds were not verified."
    )
    max_error: float | None = Field(
        description="The largest error that was found, relative to the largest finite value of its output."
    )
    reason: str | None = Field(default=None, description="Why verified is not model.")
    at_fault: list[str] | None = Field(default=None, description="The names of the folds that failed the check.")
    batch_norms: list[FoldOutcome]
    chains: list[FoldOutcome] | None = Field(default=None, description="What happened to each chain of an ONNX model.")
    input_normalization: BakedInput | None = None
    frozen_initializers: int | None = Field(
        default=None, description="The number of initializers that are no longer model inputs."
    )
    nodes_before: int | None = Field(
        default=None, description="The number of nodes of an ONNX model, including subgraphs and functions."
    )
    nodes_after: int | None = None
    bytes_before: int | None = Field(
        default=None, description="The size on disk, including external data or all shards."
    )
    bytes_after: int | None = None
    warnings: list[str]
    added_keys: list[str] | None = Field(default=None, description="The keys that were added to a checkpoint.")
    removed_keys: list[str] | None = Field(default=None, description="The keys that were removed from a checkpoint.")
    pairs: list[Pair] | None = Field(
        default=None,
        description="In a dry run of a checkpoint, the proposed pairs. Check them, and pass them as pairs.",
    )

    @classmethod
    def of(cls, outcomes: list[FoldOutcome], verdict: FoldVerdict, warnings: list[str], **others: Any) -> Self:
        folded = sum(outcome.folded for outcome in outcomes)
        others |= {"reason": verdict.reason, "failure": verdict.failure, "at_fault": verdict.at_fault}
        return cls(
            folded=folded,
            kept=len(outcomes) - folded,
            verified=verdict.verified,
            max_error=verdict.max_error,
            batch_norms=outcomes,
            warnings=warnings + verdict.warnings,
            **{key: value for key, value in others.items() if value is not None},
        )

    def exit_code(self, options: FoldOptions) -> ExitCode:
        if self.failure:
            return ExitCode.FAILED
        # A dry run that proposes pairs has no layers to check yet. It has done what was asked of it.
        is_enough = self.verified != "none" or options.no_verify or bool(self.pairs)
        return ExitCode.PASSED if is_enough else ExitCode.INCOMPLETE

    def refusal(self, options: FoldOptions) -> Invalid | None:
        if self.exit_code(options) is ExitCode.INCOMPLETE:
            return not_verified(self.reason or "")
        if self.failure is None:
            return None
        message = f"the folded model was not written: {self.failure}"
        if names := self.at_fault:
            message += (
                f". At fault: {listed([quoted(name, 200) for name in names], _MAX_NAMED)}. "
                f"Keep those with {option('exclude')}, or accept the error with {option('max_error')}"
            )
        each = (Problem("fold_at_fault", "exclude", name) for name in self.at_fault or ())
        return Invalid(message, [Problem("verification_failed", "model", message), *each])
