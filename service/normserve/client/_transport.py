"""How a `Client` reaches an engine: over HTTP, or in its own process."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from normserve.client._fields import Request
from normserve.client._function import Function

if TYPE_CHECKING:
    from normserve.client._model_jobs import JobRequest

Json = dict[str, Any]
PlanOrId = str | Mapping[str, Any]


class Outputs(dict[str, np.ndarray]):
    """A run's arrays by name, and what the engine says of the run."""

    device: str
    digest: str
    timing: dict[str, float]
    """Milliseconds by stage: queue, upload, kernel, download."""
    max_error: float | None = None
    within_tolerance: bool | None = None
    """This and `max_error` need `verify`."""


def plan_id(plan: PlanOrId) -> str:
    return plan if isinstance(plan, str) else plan["id"]


class Runs(Protocol):
    """Runs stored plans on the caller's arrays. The methods mean what `Client`'s do."""

    def run(self, plan: PlanOrId, inputs: Any, out: Any, device: str | None, verify: bool) -> Outputs: ...

    def function(self, plan: PlanOrId, device: str | None) -> Function: ...


class Transport(Protocol):
    """The methods mean what `Client`'s do, and raise the errors of `normserve.errors`."""

    def submit(self, step: Literal["validate", "configure", "compare"], operator: str, request: Request) -> Json: ...

    def run_once(self, operator: str, request: Request, verify: bool) -> Outputs: ...

    def model_job(self, request: "JobRequest", timeout: float | None) -> Json: ...

    def plans(self, after: str) -> Json:
        """One page of the listing."""

    def plan(self, name: str) -> Json: ...

    def delete(self, name: str) -> None: ...

    def devices(self) -> Json: ...

    def info(self) -> Json: ...

    def close(self) -> None: ...
