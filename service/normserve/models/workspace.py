"""The files of one job. It works in a staging folder, so that the output appears whole or not at all."""

import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from normserve.errors import Invalid, StoreFull, quoted
from normserve.models.checkpoint import folder
from normserve.models.child import ChildLimits
from normserve.models.formats import Format, format_of
from normserve.models.progress import Progress, no_progress

DATA_SUFFIX = ".data"
"""Added to an ONNX model's name to give the name of its external data."""


@dataclass(frozen=True)
class Workspace:
    source: Path
    format: Format
    staged: Path
    """Where the job writes its model. Every file in this path's folder is published with it."""
    output: Path | None
    report: Path | None
    limits: ChildLimits
    progress: Progress
    self_contained: bool
    """Whether the input and the output must each be one file, as for an upload."""
    writes_folder: bool = False
    """Whether `staged` and `output` name a checkpoint's folder."""

    @property
    def scratch(self) -> Path:
        """A folder for other files, which is removed when the job ends."""
        return self.staged.parent.parent

    def protect(self, path: Path) -> None:
        """Refuses an output or a report that would replace `path`, a file that the job reads."""
        protect(path, self.output, self.report)

    def write_report(self, text: str) -> None:
        if self.report:
            self.report.write_text(text, encoding="utf-8")

    def publish(self, report: str) -> None:
        """Writes the report and moves the staged files into place. The report goes first: a failure leaves no model."""
        self.write_report(report)
        if self.output is None:
            return
        # The model goes last, so that its external data is there before it.
        files = sorted(self.staged.parent.iterdir(), key=lambda path: path == self.staged)
        for path in self.staged.iterdir() if self.writes_folder else files:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for path in files:
            path.replace(self.output.with_name(path.name))


@contextmanager
def open_workspace(
    source: Path,
    output: Path | None,
    report: Path | None = None,
    *,
    limits: ChildLimits = ChildLimits(),  # noqa: B008 (frozen)
    progress: Progress = no_progress,
    self_contained: bool = False,
) -> Iterator[Workspace]:
    """Checks the paths and makes the staging folder. An OSError inside the block becomes one of our errors."""
    try:
        is_folder = folder.is_folder(source) and not self_contained
        if not (stat.S_ISREG(source.stat().st_mode) or (is_folder and source.is_dir())):
            raise Invalid.at("model", "bad_path", f"{quoted(source, 200)} is a folder or a pipe; name the model's file")
        kind = Format.SAFETENSORS if is_folder else format_of(source)
        writes_folder = is_folder and output is not None and output.suffix != folder.SUFFIX and not output.is_file()
        _check_targets(output, report, writes_folder)
        protect(source, output, report)
        with tempfile.TemporaryDirectory(prefix=".normserve-", dir=output and output.parent) as scratch:
            staged = Path(scratch, "result", output.name if output else "model")
            staged.parent.mkdir()
            yield Workspace(source, kind, staged, output, report, limits, progress, self_contained, writes_folder)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise StoreFull("the disk has no room for the result") from error
        where = f"{quoted(error.filename, 200)}: " if error.filename else ""
        raise Invalid.at("model", "file_error", f"{where}{error.strerror or error}") from error


def output_path(target: Path | str | None, dry_run: bool) -> Path | None:
    """Where a command writes its model: nowhere in a dry run, which alone may leave `target` out."""
    if dry_run:
        return None
    if target is None:
        raise Invalid.at("output", "missing_field", "say where the new model goes with -o, or ask for --dry-run")
    return Path(target)


def protect(path: Path, output: Path | None, report: Path | None) -> None:
    """Refuses an output or a report that would replace `path`, a file that the job reads."""
    for written in filter(None, [*_model_files(output), report]):
        if written.exists() and written.samefile(path):
            message = f"{quoted(written, 200)} is part of the input, which is never changed; choose another name"
            raise Invalid.at("output", "output_is_input", message)


def _model_files(output: Path | None) -> list[Path]:
    return [output, Path(f"{output}{DATA_SUFFIX}")] if output else []


def _check_targets(output: Path | None, report: Path | None, writes_folder: bool) -> None:
    if output and writes_folder:
        if output.suffix.lower() == ".onnx":
            message = "a folder is read as a safetensors checkpoint, which cannot become ONNX; name the ONNX file in it"
            raise Invalid.at("output", "bad_path", message)
        if not output.parent.is_dir() or output.name in ("", "..") or (output.exists() and any(output.iterdir())):
            message = (
                f"cannot write {quoted(output, 200)}: it must name a new or empty folder, or a {folder.SUFFIX} file"
            )
            raise Invalid.at("output", "bad_path", message)
        if report and report.parent.resolve() == output.resolve():
            raise Invalid.at("report", "bad_path", "the report must go outside the new checkpoint's folder")
    elif output and not (output.is_file() if output.exists() else output.parent.is_dir()):
        message = f"cannot write {quoted(output, 200)}: it must name a regular file in a folder that exists"
        raise Invalid.at("output", "bad_path", message)
    if report and (report.is_dir() or not report.parent.is_dir()):
        message = f"cannot write {quoted(report, 200)}: it must name a file in a folder that exists"
        raise Invalid.at("report", "bad_path", message)
    if report and os.path.realpath(report) in map(os.path.realpath, _model_files(output)):
        message = f"the report would replace {quoted(report, 200)}; give it a file of its own"
        raise Invalid.at("report", "bad_path", message)
