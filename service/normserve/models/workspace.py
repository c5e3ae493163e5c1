"""The files of one model job. The job works in a scratch folder, from which its result is published at the end."""

import mmap
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from normserve.child import ChildLimits
from normserve.errors import Invalid, quoted
from normserve.models.checkpoint import folder
from normserve.models.formats import Format, format_of
from normserve.pipeline import Progress, no_progress
from normserve.pipeline.publish import Contents, Destinations
from normserve.pipeline.scratch import scratch_folder

DATA_SUFFIX = ".data"
"""Added to an ONNX model's name to give the name of its external data."""


@dataclass(frozen=True)
class Workspace:
    source: Path
    staged: Path
    """Where the job writes its model. Every file in this path's folder is published with it."""
    destinations: Destinations
    limits: ChildLimits
    """The limits on the child processes in which the job runs the model."""
    progress: Progress
    self_contained: bool
    """Whether the input and the output must each be one file, as for an upload."""
    writes_folder: bool = False
    """Whether the result is a checkpoint's folder."""

    @property
    def format(self) -> Format:
        is_folder = folder.is_folder(self.source) and not self.self_contained
        return Format.SAFETENSORS if is_folder else format_of(self.source)

    @property
    def scratch(self) -> Path:
        """A folder for other files, which is removed when the job ends."""
        return self.staged.parent.parent

    def protect(self, path: Path) -> None:
        """Refuses an output or a report that would replace `path`, a file that the job reads."""
        self.destinations.protect([path])

    def results(self, output: Path) -> dict[Path, Contents]:
        """The staged files by their destinations. The model comes last, so that its external data is there first."""
        results: dict[Path, Contents] = {}
        for data in set(self.staged.parent.iterdir()) - {self.staged}:
            _refuse_to_replace_other_data(output, output.with_name(data.name))
            results[output.with_name(data.name)] = data
        return results | {output: self.staged}


@contextmanager
def open_workspace(
    source: Path,
    output: Path | None,
    report: Path | None = None,
    *,
    other_inputs: Iterable[Path] = (),
    limits: ChildLimits = ChildLimits(),  # noqa: B008 (frozen)
    progress: Progress = no_progress,
    self_contained: bool = False,
    scratch_parent: Path | None = None,
) -> Iterator[Workspace]:
    """Checks the paths and makes the scratch folder: beside the output, or else in `scratch_parent` or TMPDIR."""
    is_folder = folder.is_folder(source) and not self_contained
    if not (stat.S_ISREG(source.stat().st_mode) or (is_folder and source.is_dir())):
        raise Invalid.at("model", "bad_path", f"{quoted(source, 200)} is a folder or a pipe; name the model's file")
    writes_folder = is_folder and output is not None and output.suffix != folder.SUFFIX and not output.is_file()
    destinations = Destinations()
    if output and writes_folder:
        _check_checkpoint_folder(output, report)
        destinations.add("output", output)
    elif output:
        destinations.add_file("output", output)
        destinations.add("output", Path(f"{output}{DATA_SUFFIX}"))
    if report:
        destinations.add_file("report", report, may_be_stream=True)
    destinations.protect([source, *other_inputs])
    with scratch_folder(output.parent if output else scratch_parent) as scratch:
        staged = scratch / "result" / (output.name if output else "model")
        staged.parent.mkdir()
        yield Workspace(source, staged, destinations, limits, progress, self_contained, writes_folder)


def _check_checkpoint_folder(output: Path, report: Path | None) -> None:
    if output.suffix.lower() == ".onnx":
        message = "a folder is read as a safetensors checkpoint, which cannot become ONNX; name the ONNX file in it"
        raise Invalid.at("output", "bad_path", message)
    if not output.parent.is_dir() or output.name in ("", "..") or (output.exists() and any(output.iterdir())):
        message = f"cannot write {quoted(output, 200)}: it must name a new or empty folder, or a {folder.SUFFIX} file"
        raise Invalid.at("output", "bad_path", message)
    if output.is_symlink() or output.is_mount():
        message = f"{quoted(output, 200)} is a link or a mount point, which cannot be replaced; name a folder inside it"
        raise Invalid.at("output", "bad_path", message)
    if report and report.parent.resolve() == output.resolve():
        raise Invalid.at("report", "bad_path", "the report must go outside the new checkpoint's folder")


def _refuse_to_replace_other_data(output: Path, data: Path) -> None:
    """An existing data file is replaced only if it belongs to the model that is being replaced.

    A model that was renamed still refers to its data by the old name, and would lose its weights. So would the model
    that `output` links to, because only the link is replaced.
    """
    if not os.path.lexists(data):
        return
    if output.is_file() and not output.is_symlink() and output.stat().st_size:
        with output.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as earlier_model:
            if earlier_model.find(_reference_to(data)) >= 0:
                return
    message = (
        f"the new model keeps its weights in {quoted(data, 200)}, but that file exists and may belong to another "
        "model; delete it, or choose another name for the output"
    )
    raise Invalid.at("output", "would_overwrite", message)


def _reference_to(data: Path) -> bytes:
    """The bytes by which an ONNX file names its external data: the key, protobuf's tag, the name's length, the name.

    The name alone would also match a longer one, such as `old_model.onnx.data`.
    """
    name = os.fsencode(data.name)
    high, low = divmod(len(name), 128)  # Protobuf writes a length in groups of seven bits.
    return b"location\x12" + bytes([low + 128, high] if high else [low]) + name
