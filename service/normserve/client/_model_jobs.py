"""Turns the arguments of `fold`, `inspect`, `repair` and `configure_model` into a form, and writes their results."""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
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
from normserve.pipeline.publish import Contents, Destinations, file_errors, publish
from normserve.pipeline.scratch import scratch_folder

_JOBS: dict[str, ModelJob] = {job.name: job for job in (FOLD, INSPECT, REPAIR, CONFIGURE)}
_REPORT = "report.json"


class JobRequest(NamedTuple):
    job: ModelJob
    model: Path
    output: Path | None
    """The scratch file to which the transport writes the new model, or None if only the report is wanted."""
    fields: dict[str, list[bytes]]
    """The form's parts that are held in memory, by option."""
    files: dict[str, list[Path]]
    """The form's parts that are streamed from files, by option."""


def run_job(
    send: Callable[[JobRequest], dict[str, Any]],
    name: str,
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """Has `send` do the job, and returns its report. The new model and the report's file are both written, or neither.

    An input that cannot be read raises its OSError. A result that cannot be written raises one of our errors.
    """
    written = None if output is None or options.get("dry_run") else Path(output)
    report = Path(options["report"]) if options.get("report") else None
    with ExitStack() as stack:
        with file_errors("sample"):
            folder = stack.enter_context(scratch_folder())
        request, inputs = _encode(_JOBS[name], Path(model), options, folder)
        for path in inputs:
            path.open("rb").close()
        destinations = Destinations()
        if report:
            with file_errors("report"):
                destinations.add_file("report", report, may_be_stream=True)
        with file_errors("output" if written else "report"):
            if written:
                destinations.add_file("output", written)
                request = request._replace(output=stack.enter_context(scratch_folder(written.parent)) / written.name)
            destinations.protect(inputs)
            answer = send(request)
        results: dict[Path, Contents] = {report: _report_file(request, answer, report, written)} if report else {}
        with file_errors("report" if report else "output"):
            publish(results | ({written: request.output} if written and request.output else {}))
    return answer


def _encode(job: ModelJob, model: Path, options: Mapping[str, Any], folder: Path) -> tuple[JobRequest, list[Path]]:
    """Returns the request and the files that it reads. Samples that are given as arrays are saved in `folder`."""
    request, declared, inputs = JobRequest(job, model, None, {}, {}), job.options.declared(), [model]
    for field, value in options.items():
        # An option that we do not know is sent as text: the server may be newer, and otherwise says so.
        declaration = declared[field].declaration if field in declared else Option("", repeatable=True)
        if value is None or field == "report":
            continue
        if declaration.file == "path":
            samples = enumerate(value if isinstance(value, list | tuple) else [value], 1)
            with file_errors(field):
                request.files[field] = [_sample_file(each, folder / f"{field}-{n}") for n, each in samples]
            inputs += request.files[field]
        elif declaration.file and _is_path(value):
            request.fields[field] = [read_document(Path(value))]
            inputs.append(Path(value))
        else:
            request.fields[field] = _parts(value, declaration)
    return request, inputs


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


def _report_file(request: JobRequest, answer: dict[str, Any], path: Path, output: Path | None) -> bytes:
    """The contents of the file that `report=` names, as the command would write it: a web page, or JSON."""
    if not is_page(path):
        return orjson.dumps(answer, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
    job = request.job
    options = job.options.from_form(request.fields, request.files)
    return job.page(job.report.model_validate(answer), options, request.model.name, output)


def unpack_archive(chunks: Iterable[bytes], output: Path) -> dict[str, Any]:
    """Writes the model in a server's zip archive to `output`, and returns the report in it."""
    with tempfile.TemporaryFile(dir=output.parent) as file:
        file.writelines(chunks)
        with zipfile.ZipFile(file) as archive:
            (name,) = set(archive.namelist()) - {_REPORT}
            with archive.open(name) as source, output.open("wb") as target:
                shutil.copyfileobj(source, target)
            return orjson.loads(archive.read(_REPORT))
