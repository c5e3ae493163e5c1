"""A model command, described once and run in the same way for the command line, the server and the client."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

from pydantic import BaseModel, Field

from normserve import child
from normserve.child import ChildLimits
from normserve.errors import DeadlinePassed, Invalid, TooLarge
from normserve.models.accuracy import default_tolerance
from normserve.models.workspace import Workspace, open_workspace
from normserve.pipeline import ExitCode, Progress, no_progress
from normserve.pipeline.document import Document
from normserve.pipeline.options import CommandOptions, Option, are_flags, options_as_flags
from normserve.pipeline.page import is_page, render_page
from normserve.pipeline.publish import Contents, file_errors, publish
from normserve.runtime.host import memory_limit

MAX_SAMPLES = 64
_RUN_SHARE = 0.75
"""Runs of the model get this share of an upload's time, so that the job can still answer when they run out of it."""
_LEAST_MEMORY = 2**30
"""The lowest memory limit for a child. The limit counts reserved memory, and libraries reserve more than they use."""


class JobOptions(CommandOptions):
    sample: Annotated[
        list[Path],
        Field(max_length=MAX_SAMPLES),
        Option(
            "Real inputs for one run of an ONNX model: npz or safetensors by input name, or npy for a model with one "
            "input.",
            "FILE",
            repeatable=True,
            file="path",
        ),
    ] = []

    def targets(self) -> list[str]:
        """The execution providers, other than the CPU's, that the job runs the model on."""
        return []


class RewriteOptions(JobOptions):
    """The options of every job that writes a new model."""

    dry_run: Annotated[bool, Option("Do the work and give the report, but write no model.")] = False
    no_verify: Annotated[bool, Option("Write the new model without checking it against the original.")] = False
    max_error: Annotated[
        float | None,
        Field(ge=0, allow_inf_nan=False),
        Option(
            "The largest relative error that the check allows between the original and the new model. The default is "
            "1e-4, or 1e-2 for a model that has float16 or bfloat16 tensors.",
            "E",
        ),
    ] = None

    def tolerance(self, has_half_types: bool) -> float:
        return default_tolerance(has_half_types) if self.max_error is None else self.max_error


class JobReport(BaseModel):
    summary: str = Field(default="", description="The result in one sentence, which names what is at fault.")
    passed: bool = Field(default=False, description="Whether it was checked and passed: the command's exit code is 0.")

    def exit_code(self, options: Any) -> ExitCode:
        raise NotImplementedError

    def refusal(self, options: Any) -> Invalid | None:
        """Why the new model must not be written, or None if it may be. A caller that wanted the model gets this."""
        return None

    def to_json(self) -> str:
        """The report as JSON, without the fields that were never set."""
        return self.model_dump_json(indent=2, exclude_unset=True) + "\n"


class RewriteReport(JobReport):
    """The report of every job that writes a new model."""

    written: bool = Field(default=False, description="Whether the new model was written.")
    failure: str | None = Field(default=None, description="Why the new model failed its check, if it did.")


OptionsT = TypeVar("OptionsT", bound=JobOptions)
ReportT = TypeVar("ReportT", bound=JobReport)


@dataclass(frozen=True)
class UploadLimits:
    """The limits under which a server, or a client's own engine, works on a caller's model."""

    seconds: float
    memory: int
    cancelled: Callable[[], bool]
    folder: Path | None = None
    """Where temporary files go if there is no output for them to lie beside."""

    def for_child(self) -> ChildLimits:
        # The job's process and the one in which it runs the model live at the same time, beside the server.
        ceiling = int(min(memory_limit() / 2, sys.maxsize))
        return ChildLimits(self.seconds, max(self.memory, _LEAST_MEMORY), max(ceiling, _LEAST_MEMORY))


@dataclass(frozen=True)
class ModelJob(Generic[OptionsT, ReportT]):
    name: str
    """The name of the command, of the route under /v1/models/, and of the client's method."""
    options: type[OptionsT]
    report: type[ReportT]
    work: Callable[[Workspace, OptionsT], ReportT]
    """Reads `workspace.source` and writes `workspace.staged`. A child process imports it by its name."""
    describe: Callable[[ReportT, str], Document]
    """Puts the report into words. Its second argument is a sentence that says whether a model was written."""
    isolated: bool = True
    """Whether the work runs the model itself, and so needs a child process even for the user's own file."""
    local_command: str | None = None
    """The command that does the same on the user's machine, if it does not have the job's name."""

    @property
    def command(self) -> str:
        return f"normserve {self.local_command or self.name}"

    @property
    def writes_model(self) -> bool:
        return issubclass(self.options, RewriteOptions)

    def gives_model(self, options: OptionsT) -> bool:
        return isinstance(options, RewriteOptions) and not options.dry_run

    def what_was_written(self, report: ReportT, options: OptionsT, output: Path | str | None) -> str:
        """`output` is the new model's name, or None if the caller asked for the report alone."""
        if not self.gives_model(options):
            return "Dry run: no model was written."
        if report.refusal(options):
            return "No model was written."
        return f"Wrote {output}." if output else "The new model was not sent, because only this page was asked for."

    def page(self, report: ReportT, options: OptionsT, model_name: str, output: Path | str | None) -> bytes:
        """The report as a web page."""
        code = report.exit_code(options)
        document = self.describe(report, self.what_was_written(report, options, output))
        if refusal := report.refusal(options):
            why = f"{refusal.detail[0].upper()}{refusal.detail[1:]}."
            if code is ExitCode.FAILED:  # The figures of a model that failed its check would mislead.
                document = Document([], [why], summary=document.summary)
            else:
                document = replace(document, lines=[*document.lines, why])
        return render_page(f"normserve {self.name} {model_name}".strip(), code, document)

    def run(
        self,
        source: Path | str,
        output: Path | str | None,
        options: OptionsT | None = None,
        *,
        report: Path | None = None,
        other_inputs: Iterable[Path] = (),
        limits: ChildLimits | UploadLimits = ChildLimits(),  # noqa: B008 (frozen)
        progress: Progress = no_progress,
    ) -> ReportT:
        """Does the job, writes the model if its verdict allows that, and writes the report whatever the verdict is.

        `other_inputs` are files that the caller has read for the options, and that no result may replace. With
        `UploadLimits` the work is always isolated, and neither model may keep data in another file.
        """
        options = self.options() if options is None else options
        if self.gives_model(options) and output is None:
            raise Invalid.at("output", "missing_field", "say where the new model goes with -o, or ask for --dry-run")
        output = Path(output) if output is not None and self.gives_model(options) else None
        upload = limits if isinstance(limits, UploadLimits) else None
        with (
            file_errors("model"),
            open_workspace(
                Path(source),
                output,
                report,
                other_inputs=[*options.input_files(), *other_inputs],
                limits=limits if isinstance(limits, ChildLimits) else limits.for_child(),
                progress=progress,
                self_contained=upload is not None,
                scratch_parent=upload.folder if upload else None,
            ) as workspace,
        ):
            isolated = self.isolated or upload
            result = self._work_in_child(workspace, options, upload) if isolated else self.work(workspace, options)
            model = workspace.results(output) if output and not result.refusal(options) else {}
            verdict = {"passed": result.exit_code(options) is ExitCode.PASSED}
            result = result.model_copy(update=verdict | ({"written": bool(model)} if self.writes_model else {}))
            result = result.model_copy(update={"summary": self.describe(result, "").summary})
            text: dict[Path, Contents] = {}
            if report and is_page(report):
                text[report] = self.page(result, options, Path(source).name, output)
            elif report:
                text[report] = result.to_json().encode()
            publish(text | model)
        return result

    def serve(
        self,
        source: Path,
        output: Path | None,
        options: OptionsT,
        limits: UploadLimits,
        *,
        needs_model: bool = True,
    ) -> ReportT:
        """Like `run`, for a caller that has no exit code to look at.

        It raises if the new model failed its check. It also raises if the model could not be checked, unless the
        caller wants only the report: in a dry run, or without `needs_model`.
        """
        result = self.run(source, output, options, limits=limits)
        wants_model = needs_model and self.gives_model(options)
        if (refusal := result.refusal(options)) and (wants_model or result.exit_code(options) is ExitCode.FAILED):
            raise refusal
        return result

    def _work_in_child(self, workspace: Workspace, options: OptionsT, upload: UploadLimits | None) -> ReportT:
        nbytes = _most_bytes(workspace, options)
        seconds = workspace.limits.seconds * (1 if upload else max(1, nbytes / 2**30) * (1 + len(options.targets())))
        inner_limits = replace(workspace.limits, seconds=seconds * _RUN_SHARE)
        sendable = replace(workspace, progress=no_progress, limits=inner_limits)
        deadline = time.monotonic() + seconds
        advice = f"run {self.command} on your own machine instead" if upload else "give fewer or shorter samples"
        cancelled = upload.cancelled if upload else lambda: False
        try:
            with workspace.limits.start(partial(_work, self.work, sendable, options, are_flags()), nbytes) as process:
                while True:
                    message = process.receive(deadline - time.monotonic(), cancelled)
                    if isinstance(message, self.report):
                        return message
                    workspace.progress(*message)
        except child.OutOfTime:
            raise deadline_passed(seconds, advice) from None
        except child.OutOfMemory as stopped:
            raise TooLarge(f"The job {stopped}; {advice if upload else f'allow it more, or {advice}'}") from None
        except child.Stopped as stopped:
            message = f"The process that was to {self.name} this model {stopped}"
            raise Invalid.at("model", f"{self.name}_failed", message) from None


def deadline_passed(seconds: float, advice: str) -> DeadlinePassed:
    return DeadlinePassed(f"The job passed its deadline of {seconds:g} s; {advice}")


def _most_bytes(workspace: Workspace, options: JobOptions) -> int:
    """An upper bound on the job's input. Any file beside the model that is not another model may be its data."""
    beside = () if workspace.self_contained else workspace.source.parent.glob("*")
    files = {workspace.source, *options.input_files(), *(path for path in beside if path.suffix != ".onnx")}
    return sum(path.stat().st_size for path in files if path.is_file())


def _work(
    work: Callable[[Workspace, OptionsT], JobReport],
    workspace: Workspace,
    options: OptionsT,
    flags: bool,
    parent: child.Channel,
) -> None:
    """Runs in the child. It sends each step of progress as a tuple, and then the report."""
    tempfile.tempdir = str(workspace.scratch)  # Then nothing is left elsewhere if this process is killed.
    with options_as_flags(flags):
        parent.send(work(replace(workspace, progress=lambda *step: parent.send(step)), options))
