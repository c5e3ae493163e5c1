"""Runs a job on a caller's file in a bounded child process, as a server or an engine does. It knows no HTTP."""

import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic

from normserve.errors import DeadlinePassed, Invalid, TooLarge
from normserve.models import child
from normserve.models.child import ChildLimits
from normserve.models.formats import format_of
from normserve.models.job import Job, OptionsT, ReportT
from normserve.runtime.host import memory_limit

_RUN_SHARE = 0.75
"""Of the time left, for runs of the model, so that the job can still answer when they run out."""
_LEAST_MEMORY = 2**30
"""The limit counts address space, of which the libraries reserve far more than they touch."""


@dataclass(frozen=True)
class Upload(Generic[OptionsT, ReportT]):
    job: Job[OptionsT, ReportT]
    model: Path
    options: OptionsT
    folder: Path
    """Everything is written here, and the caller removes it."""
    archive: bool = False
    """Whether to give a zip archive of the new model and the report. The upload is deleted to make room for it."""

    def run(self, seconds: float, memory: int, cancelled: Callable[[], bool]) -> tuple[ReportT, Path | None]:
        """The report, and the file to hand back if there is one. The child is gone when this returns or raises."""
        # The job's process and the one in which it runs the model live at the same time, beside the server.
        ceiling = int(min(memory_limit() / 2, sys.maxsize))
        limits = ChildLimits(seconds, max(memory, _LEAST_MEMORY), max(ceiling, _LEAST_MEMORY))
        nbytes = sum(path.stat().st_size for path in (self.model, *self.options.sample))
        name = self.job.name
        try:
            return child.call(partial(self._run_in_child, limits), limits, nbytes, cancelled)
        except child.OutOfMemory as stopped:
            raise TooLarge(f"To {name} this model, the job {stopped}; use normserve {name}") from None
        except child.OutOfTime:
            raise deadline_passed(name, seconds) from None
        except child.Stopped as stopped:
            raise Invalid.at(
                "model", f"{name}_failed", f"The process that was to {name} this model {stopped}"
            ) from None

    def _run_in_child(self, limits: ChildLimits) -> tuple[ReportT, Path | None]:
        tempfile.tempdir = str(self.folder)  # so that nothing is left elsewhere if this process is killed
        result = self.folder / f"model.{format_of(self.model)}"
        limits = replace(limits, seconds=limits.seconds * _RUN_SHARE)
        report = self.job.run(self.model, result, self.options, limits=limits, self_contained=True)
        if not self.job.gives_model(self.options):
            return report, None
        if not self.archive:
            return report, result
        self.model.unlink()
        with zipfile.ZipFile(result.with_suffix(".zip"), "w") as both:
            both.write(result, result.name)
            both.writestr("report.json", report.to_json())
        return report, result.with_suffix(".zip")


def deadline_passed(name: str, seconds: float) -> DeadlinePassed:
    return DeadlinePassed(f"The job passed its deadline of {seconds:g} s; use normserve {name}, which has none")
