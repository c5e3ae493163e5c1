"""The options of inspect and repair. Each is a flag of the command and a field of the form."""

from pydantic import Field

from normserve.models.options import JobOptions


class InspectOptions(JobOptions):
    pass


class RepairOptions(JobOptions):
    all: bool = Field(default=False, description="Rewrite the safe norms too.")
    exclude: list[str] = Field(default=[], description="The name of a norm to leave as it is.")
    dry_run: bool = Field(default=False, description="Give the report alone.")
    max_error: float | None = Field(
        default=None,
        ge=0,
        allow_inf_nan=False,
        description="How far the outputs may move in float32: 1e-4, or 1e-2 where the model has half types.",
    )
