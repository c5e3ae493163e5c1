"""What became of each batch norm, and how the result was checked."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from normserve.errors import Invalid
from normserve.models.fold.options import Options, Pair
from normserve.models.job import JobReport


class Outcome(BaseModel):
    name: str
    folded: bool
    into: str | None = Field(default=None, description="The layers that took it in.")
    reason: str | None = Field(default=None, description="Why it was kept.")


@dataclass(frozen=True)
class Verdict:
    verified: Literal["model", "layers", "none"]
    max_error: float | None = None
    reason: str | None = None

    def enforce(self, options: Options, half: bool) -> Self:
        bar = options.max_error if options.max_error is not None else 1e-2 if half else 1e-4
        if self.max_error is not None and self.max_error > bar:
            raise check_failed(
                f"its error is {self.max_error:.2g} (verified by {self.verified}), and the bar is {bar:g}. "
                "Set max_error to accept that, or exclude the batch norms at fault"
            )
        return self


NOT_ASKED = Verdict("none", reason="the check was switched off")


class Report(JobReport):
    folded: int
    kept: int
    verified: Literal["model", "layers", "none"] = Field(
        description="model: both models were run on seeded inputs. layers: each folded pair was."
    )
    max_error: float | None = Field(description="Relative to each output's largest finite value.")
    reason: str | None = Field(default=None, description="Why the whole model was not run.")
    batch_norms: list[Outcome]
    warnings: list[str]
    added_keys: list[str] | None = Field(default=None, description="For a checkpoint.")
    removed_keys: list[str] | None = Field(default=None, description="For a checkpoint.")
    pairs: list[Pair] | None = Field(
        default=None, description="For a dry run of a checkpoint: a proposal to read and edit."
    )

    @classmethod
    def of(cls, outcomes: list[Outcome], verdict: Verdict, warnings: list[str], **checkpoint: Any) -> Self:
        folded = sum(outcome.folded for outcome in outcomes)
        optional = {key: value for key, value in {"reason": verdict.reason, **checkpoint}.items() if value is not None}
        return cls(
            folded=folded,
            kept=len(outcomes) - folded,
            verified=verdict.verified,
            max_error=verdict.max_error,
            batch_norms=outcomes,
            warnings=warnings,
            **optional,
        )


def check_failed(why: str) -> Invalid:
    return Invalid.at("model", "verification_failed", f"the folded model was not written: {why}")
