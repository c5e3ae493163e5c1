"""The two jobs. Each does all of its work in a bounded child process, since nearly all of it is runs of the model."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from normserve.errors import DeadlinePassed, Invalid, TooLarge, UnsupportedMedia, quoted
from normserve.models import child
from normserve.models.float16.options import InspectOptions, RepairOptions
from normserve.models.float16.report import InspectReport, RepairReport
from normserve.models.formats import Format
from normserve.models.job import Job, OptionsT, ReportT
from normserve.models.option_names import are_flags, options_as_flags
from normserve.models.progress import no_progress
from normserve.models.workspace import Workspace


# These two import ONNX when they are called: it is an extra, and the parent process has no use for it.
def _inspect(workspace: Workspace, options: InspectOptions) -> InspectReport:
    from normserve.models.float16.inspection import inspect_model

    return inspect_model(workspace, options)


def _repair(workspace: Workspace, options: RepairOptions) -> RepairReport:
    from normserve.models.float16.repair import repair_model

    return repair_model(workspace, options)


def _in_child(work: Callable[[Workspace, OptionsT], ReportT], workspace: Workspace, options: OptionsT) -> ReportT:
    if workspace.source.is_dir():
        folder = quoted(workspace.source, 200)
        raise Invalid.at("model", "bad_path", f"{folder} is a folder; name an ONNX file, or export the model to ONNX")
    if workspace.format is not Format.ONNX:
        raise UnsupportedMedia("a checkpoint has no graph, and so no norms to find; export the model to ONNX")
    nbytes = _most_bytes(workspace)
    limits = replace(workspace.limits, seconds=workspace.limits.seconds * max(1, nbytes / 2**30))
    streamed = partial(_with_progress, work, replace(workspace, progress=no_progress), options, are_flags())
    try:
        for item in child.stream(streamed, limits, nbytes):
            if isinstance(item, OSError):
                raise item
            if isinstance(item, tuple):
                workspace.progress(*item)
    except child.OutOfTime as stopped:
        raise DeadlinePassed(f"the job {stopped}; give fewer or shorter samples") from None
    except child.OutOfMemory as stopped:
        raise TooLarge(f"the job {stopped}; give shorter samples") from None
    except child.Stopped as stopped:
        raise Invalid.at("model", "cannot_run", f"the job on this model {stopped}") from None
    return item


def _most_bytes(workspace: Workspace) -> int:
    """The model's size, unread: any file beside it that is not another model may be its external data."""
    source = workspace.source
    beside = () if workspace.self_contained else source.parent.glob("*")
    return sum(path.stat().st_size for path in {source, *(p for p in beside if p.suffix != ".onnx" and p.is_file())})


def _with_progress(work: Callable[[Workspace, Any], Any], workspace: Workspace, options: Any, flags: bool) -> Iterator:
    """Each step of progress as a tuple, and then the result."""
    steps: SimpleQueue[tuple[str, int, int | None] | None] = SimpleQueue()
    reporting = replace(workspace, progress=lambda *step: steps.put(step))
    with options_as_flags(flags), ThreadPoolExecutor(1) as thread:
        result = thread.submit(copy_context().run, work, reporting, options)
        result.add_done_callback(lambda _: steps.put(None))
        yield from iter(steps.get, None)
    yield error if isinstance(error := result.exception(), OSError) else result.result()


INSPECT = Job("inspect", InspectOptions, InspectReport, partial(_in_child, _inspect), writes_model=False)
REPAIR = Job("repair", RepairOptions, RepairReport, partial(_in_child, _repair))
