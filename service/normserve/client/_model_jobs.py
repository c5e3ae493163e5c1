"""Turns the arguments of `fold`, `inspect` and `repair` into a form, and publishes what a server returns."""

import os
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from normserve.client._fields import dump
from normserve.models.float16 import INSPECT, REPAIR
from normserve.models.fold import FOLD
from normserve.models.job import ModelJob
from normserve.models.plans.job import CONFIGURE
from normserve.pipeline.options import Option, read_document
from normserve.pipeline.page import is_page
from normserve.pipeline.publish import Destinations, disk_full, is_disk_full, publish
from normserve.pipeline.scratch import scratch_folder

_JOBS: dict[str, ModelJob] = {job.name: job for job in (FOLD, INSPECT, REPAIR, CONFIGURE)}
_REPORT = "report.json"


class JobRequest(NamedTuple):
    job: ModelJob
    model: Path
    output: Path | None
    """None if only the report is wanted."""
    fields: dict[str, list[bytes]]
    """The form's parts that are held in memory, by option."""
    files: dict[str, list[Path]]
    """The form's parts that are streamed from files, by option."""
    report: Path | None
    """Where the caller wants the report as a file."""


@contextmanager
def job_request(
    name: str, model: str | os.PathLike[str], output: str | os.PathLike[str] | None, options: Mapping[str, Any]
) -> Iterator[JobRequest]:
    """Encodes the options, and refuses an output or a report that is one of the inputs.

    Samples that are given as arrays are kept in temporary files until the block ends.
    """
    job = _JOBS[name]
    written = None if output is None or options.get("dry_run") else Path(output)
    request = JobRequest(job, Path(model), written, {}, {}, Path(options["report"]) if options.get("report") else None)
    declared, inputs = job.options.declared(), [request.model]
    try:
        with scratch_folder() as folder:
            for field, value in options.items():
                # An option that we do not know is sent as text: the server may be newer, and otherwise says so.
                declaration = declared[field].declaration if field in declared else Option("", repeatable=True)
                if value is None or field == "report":
                    continue
                if declaration.file == "path":
                    samples = enumerate(value if isinstance(value, list | tuple) else [value], 1)
                    request.files[field] = [_sample_file(each, folder / f"{field}-{n}") for n, each in samples]
                    inputs += request.files[field]
                elif declaration.file and _is_path(value):
                    request.fields[field] = [read_document(Path(value))]
                    inputs.append(Path(value))
                else:
                    request.fields[field] = _parts(value, declaration)
            for path in inputs:
                path.open("rb").close()  # Both kinds of client then raise the same OSError for a missing file.
            destinations = Destinations()
            if request.output:
                destinations.add_file("output", request.output)
            if request.report:
                destinations.add_file("report", request.report, may_be_stream=True)
            destinations.protect(inputs)
            yield request
    except OSError as error:
        if is_disk_full(error):
            raise disk_full() from error
        raise


def _is_path(document: object) -> bool:
    """Whether a document is given by its path. Text that starts as JSON does is the document itself."""
    if isinstance(document, str):
        return document.lstrip("\ufeff \r\n\t")[:1] not in ("", "[", "{")
    return isinstance(document, os.PathLike)


def _parts(value: Any, declaration: Option) -> list[bytes]:
    """An option's value as the parts of a form: the texts that a user would type after its flag."""
    if declaration.file:
        parts = [value if isinstance(value, str | bytes) else dump(value)]
    elif isinstance(value, Mapping):
        parts = [f"{name}={_text(each)}" for name, each in value.items()]
    elif declaration.repeatable and isinstance(value, list | tuple | set):
        parts = [_text(each) for each in value]
    else:
        parts = [_text(value)]
    return [part if isinstance(part, bytes) else part.encode() for part in parts]


def _text(value: Any) -> str:
    if isinstance(value, str | bytes):
        return os.fsdecode(value)
    return np.dtype(value).name if isinstance(value, type) else ",".join(map(str, np.ravel(value).tolist()))


def _sample_file(sample: Any, stem: Path) -> Path:
    if isinstance(sample, str | os.PathLike):
        return Path(sample)
    if not isinstance(sample, Mapping):
        np.save(stem, sample, allow_pickle=False)
        return stem.with_suffix(".npy")
    with zipfile.ZipFile(stem.with_suffix(".npz"), "w") as archive:  # numpy.savez cannot take an input named "file".
        for name, array in sample.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return stem.with_suffix(".npz")


def publish_report(request: JobRequest, answer: dict[str, Any]) -> None:
    """Writes the file that `report=` names, as the command would. A page is made here, from the server's JSON."""
    job, path = request.job, request.report
    if path and is_page(path):
        options = job.options.from_form(request.fields, request.files)
        publish({path: job.page(job.report.model_validate(answer), options, request.model.name, request.output)})
    elif path:
        publish({path: orjson.dumps(answer, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)})


def publish_archive(chunks: Iterable[bytes], output: Path) -> dict[str, Any]:
    """Writes the model in a server's zip archive to `output`, and returns the report in it."""
    with scratch_folder(output.parent) as folder:
        with (folder / "archive").open("w+b") as file:
            file.writelines(chunks)
            with zipfile.ZipFile(file) as archive:
                report = orjson.loads(archive.read(_REPORT))
                (name,) = set(archive.namelist()) - {_REPORT}
                with archive.open(name) as source, (folder / "model").open("wb") as target:
                    shutil.copyfileobj(source, target)
        publish({output: folder / "model"})
    return report
