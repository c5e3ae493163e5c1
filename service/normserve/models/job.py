"""A model command, described once for the terminal, the server and the client."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from normserve.models.child import ChildLimits
from normserve.models.options import JobOptions
from normserve.models.progress import Progress, no_progress
from normserve.models.workspace import Workspace, open_workspace, output_path


class JobReport(BaseModel):
    def to_json(self) -> str:
        """Without the fields that were never set."""
        return self.model_dump_json(indent=2, exclude_unset=True) + "\n"


OptionsT = TypeVar("OptionsT", bound=JobOptions)
ReportT = TypeVar("ReportT", bound=JobReport)


@dataclass(frozen=True)
class Job(Generic[OptionsT, ReportT]):
    name: str
    """That of the command, of the route under /v1/models/, and of the client's method."""
    options: type[OptionsT]
    report: type[ReportT]
    work: Callable[[Workspace, OptionsT], ReportT]
    """Reads `workspace.source` and writes `workspace.staged`. A child process imports it by its name."""
    writes_model: bool = True
    """If so, its options have `dry_run`."""

    def gives_model(self, options: OptionsT) -> bool:
        return self.writes_model and not getattr(options, "dry_run", False)

    def run(
        self,
        source: Path | str,
        target: Path | str | None,
        options: OptionsT | None = None,
        *,
        report: Path | None = None,
        limits: ChildLimits = ChildLimits(),  # noqa: B008 (frozen)
        progress: Progress = no_progress,
        self_contained: bool = False,
    ) -> ReportT:
        """Does the job in this process. Only one that gives no model may leave `target` out.

        The report goes to `report` too, as JSON. `limits` bound the runs of the model. With `self_contained`, neither
        model may keep data in another file.
        """
        options = self.options() if options is None else options
        output = output_path(target, dry_run=not self.gives_model(options))
        with open_workspace(
            Path(source), output, report, limits=limits, progress=progress, self_contained=self_contained
        ) as workspace:
            for sample in filter(Path.exists, options.sample):
                workspace.protect(sample)
            result = self.work(workspace, options)
            workspace.publish(result.to_json())
            return result
