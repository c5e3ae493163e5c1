"""Serves a job: spool the upload to disk, wait for a turn, work in a child process, and send the result from disk."""

import asyncio
import threading
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from starlette.responses import Response

from normserve.api.http.body import stream_body
from normserve.api.http.media_types import BINARY, HTML, JSON, MULTIPART, ZIP
from normserve.api.http.replies import Reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import FILE, Routes, json_content
from normserve.api.job_queue import MAX_OPTION_BYTES
from normserve.api.v1.models.form import JobForm, form_schema
from normserve.api.v1.models.reply import PAGE_FORMATS, PAGE_FORMATS_MEANING, FileReply, page_reply, reply_format
from normserve.errors import Forbidden, StoreFull, UnsupportedMedia
from normserve.models.formats import format_of
from normserve.models.job import JobOptions, JobReport, ModelJob, UploadLimits, deadline_passed
from normserve.pipeline.scratch import scratch_folder, sweep

T = TypeVar("T")

_BATCH = 2**20
"""How much of an upload is gathered for one write."""


def add_job(
    routes: Routes, job: ModelJob, *, summary: str, description: str, model: str, headers: Sequence[str]
) -> None:
    """Adds POST /v1/models/NAME. `model` describes the upload; `headers` are fields of the report to send as such."""
    names = {field: f"normserve-{field.replace('_', '-')}" for field in headers}
    meaning = (
        "The new model, the report, or a zip archive of both, as Accept says." if job.writes_model else "The report."
    )
    meaning += f" {PAGE_FORMATS_MEANING}"
    meaning += f" These headers sum the report up: {', '.join(map(str.title, names.values()))}." if names else ""
    files = {BINARY: {"schema": FILE}, ZIP: {"schema": FILE}} if job.writes_model else {}
    content = files | json_content(job.report) | PAGE_FORMATS

    @routes.add(
        "POST",
        f"/v1/models/{job.name}",
        "models",
        summary,
        description=description,
        body={MULTIPART: form_schema(job.options, model)},
        replies={200: (meaning, content)},
    )
    async def serve(request: HttpRequest) -> Response:
        require_form(request)
        wanted = reply_format(request, list(content))
        report, file, page = await run_job(request, job, wanted)
        summed_up = {name: str(value) for field, name in names.items() if (value := getattr(report, field)) is not None}
        threads = request.engine.threads.light
        if file and not page:
            return FileReply(file, wanted, summed_up, threads)
        text = (await threads.run(report.to_json)).encode()
        if page:
            return page_reply(wanted, page, text, file, summed_up, threads)
        return Reply([text], JSON, headers=summed_up)


def require_form(request: HttpRequest) -> None:
    request.query()
    if request.media_type != MULTIPART or request.headers.get("content-encoding", "identity").lower() != "identity":
        raise UnsupportedMedia(f"Send an uncompressed {MULTIPART} body with the file as model: curl -F model=@FILE")


async def run_job(request: HttpRequest, job: ModelJob, wanted: str) -> tuple[JobReport, BinaryIO | None, bytes | None]:
    """Receives the form, and does the job within its deadline. Returns the report, the file and the page.

    The file to send is returned open, so that it can be read after its folder is removed.
    """
    settings, queue = request.service.settings, request.service.model_jobs
    # The job's deadline passes before the request's, and says what took the time.
    request.extend_deadline(settings.fold_seconds + settings.stall_seconds)
    deadline = request.context.began + settings.fold_seconds
    try:
        async with (
            asyncio.timeout(deadline - time.monotonic()),
            queue.place(min(request.length or 0, settings.max_model_bytes)) as restate_size,
        ):
            # `scratch_folder` would remove abandoned folders too, but on the event loop, and that can take long.
            await asyncio.to_thread(sweep)
            with scratch_folder() as folder:
                form = await _receive(request, job, folder, restate_size)
                options = await request.engine.threads.light.run(partial(form.options, job.options))
                for name in options.targets():
                    if name not in settings.allowed_targets:
                        raise Forbidden(f"This server may not run models on {name}; add it to --allowed-targets")
                async with queue.turn():
                    cancelled = threading.Event()
                    seconds = deadline - time.monotonic() + 1
                    limits = UploadLimits(seconds, settings.memory_budget, cancelled.is_set, folder)
                    work = partial(_run, job, form, options, limits, wanted)
                    report, result, page = await _in_thread(work, cancelled)
                return report, result.open("rb") if result else None, page
    except TimeoutError:
        raise deadline_passed(settings.fold_seconds, f"run {job.command} on your own machine instead") from None
    except OSError as error:
        raise StoreFull(f"The upload cannot be spooled to disk: {error.strerror}") from None


async def _receive(request: HttpRequest, job: ModelJob, folder: Path, restate_size: Callable[[int], None]) -> JobForm:
    limit, threads = request.service.settings.max_model_bytes, request.engine.threads.light
    advice, batch = f"; use {job.command}", bytearray()
    with closing(JobForm(request.headers["content-type"], folder, limit, advice)) as form:
        async for chunk in stream_body(request, limit + MAX_OPTION_BYTES, advice):
            batch += chunk
            if len(batch) >= _BATCH:
                restate_size(request.length or form.received + len(batch))
                await threads.run(partial(form.write, bytes(batch)))
                batch.clear()
        await threads.run(partial(form.write, bytes(batch)))
    return form


def _run(
    job: ModelJob, form: JobForm, options: JobOptions, limits: UploadLimits, wanted: str
) -> tuple[JobReport, Path | None, bytes | None]:
    """Does the job. Returns the report, and also the file to send and the report's page if the caller wants those."""
    written = form.model.with_name("model")
    report = job.serve(form.model, written, options, limits, needs_model=wanted in (BINARY, ZIP))
    is_sent = wanted not in (JSON, HTML) and written.exists()
    result = written.rename(written.with_suffix(f".{format_of(written)}")) if is_sent else None
    if wanted in PAGE_FORMATS:
        return report, result, job.page(report, options, form.model_name, result.name if result else None)
    if not result or wanted == BINARY:
        return report, result, None
    form.model.unlink()  # This makes room for the archive.
    with zipfile.ZipFile(result.with_suffix(".zip"), "w") as archive:
        archive.write(result, result.name)
        archive.writestr("report.json", report.to_json())
    return report, result.with_suffix(".zip"), None


async def _in_thread(work: Callable[[], T], cancelled: threading.Event) -> T:
    """Runs `work` on a thread. If the request is cancelled, this tells the work so, and waits until it has ended.

    Otherwise the next job would start, and the folder would be removed, while the child process still runs.
    """
    running = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(running)
    finally:
        cancelled.set()
        await asyncio.gather(running, return_exceptions=True)
