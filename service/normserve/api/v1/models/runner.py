"""Serves a job: spool the upload to disk, wait for a turn, work in a child process, and send the result from disk."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO

from starlette.responses import Response

from normserve.api import spool
from normserve.api.http.body import stream_body
from normserve.api.http.media_types import BINARY, JSON, MULTIPART, ZIP
from normserve.api.http.replies import Reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import Routes, json_content
from normserve.api.job_queue import MAX_OPTION_BYTES
from normserve.api.v1.models.form import Form, form_schema
from normserve.api.v1.models.reply import FileReply, reply_format
from normserve.errors import StoreFull, UnsupportedMedia
from normserve.models.job import Job, JobReport
from normserve.models.upload import Upload, deadline_passed

_BATCH = 2**20
"""How much of an upload is gathered for one write."""


def add_job(routes: Routes, job: Job, *, summary: str, description: str, model: str, headers: Sequence[str]) -> None:
    """Adds POST /v1/models/NAME. `model` describes the upload; `headers` are fields of the report to send as such."""
    names = {field: f"normserve-{field.replace('_', '-')}" for field in headers}
    meaning = (
        "The new model, the report, or a zip archive of both, as Accept says." if job.writes_model else "The report."
    )
    meaning += f" These headers sum the report up: {', '.join(map(str.title, names.values()))}." if names else ""
    content = {BINARY: {}, **json_content(job.report), ZIP: {}} if job.writes_model else json_content(job.report)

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
        request.query()
        if request.media_type != MULTIPART or request.headers.get("content-encoding", "identity").lower() != "identity":
            raise UnsupportedMedia(f"Send an uncompressed {MULTIPART} body with the file as model: curl -F model=@FILE")
        wanted = reply_format(request, [BINARY, ZIP, JSON] if job.writes_model else [JSON])
        report, file = await _within_deadline(request, job, wanted)
        summed_up = {name: str(value) for field, name in names.items() if (value := getattr(report, field)) is not None}
        threads = request.engine.threads.light
        if file:
            return FileReply(file, wanted, summed_up, threads)
        return Reply([(await threads.run(report.to_json)).encode()], JSON, headers=summed_up)


async def _within_deadline(request: HttpRequest, job: Job, wanted: str) -> tuple[JobReport, BinaryIO | None]:
    """The report, and the file to send, which is open so that it outlives its folder."""
    settings, queue = request.service.settings, request.service.model_jobs
    # The job's deadline passes before the request's, and says what took the time.
    request.extend_deadline(settings.fold_seconds + settings.stall_seconds)
    deadline = request.context.began + settings.fold_seconds
    try:
        async with (
            asyncio.timeout(deadline - time.monotonic()),
            queue.place(min(request.length or 0, settings.max_model_bytes)) as restate_size,
        ):
            await asyncio.to_thread(spool.sweep)
            with spool.spool_folder() as folder:
                form = await _receive(request, job, folder, restate_size)
                options = await request.engine.threads.light.run(partial(form.options, job.options))
                upload = Upload(job, form.model, options, folder, archive=wanted == ZIP)
                async with queue.turn():
                    report, result = await _run(upload, deadline - time.monotonic() + 1, settings.memory_budget)
                return report, result.open("rb") if result and wanted != JSON else None
    except TimeoutError:
        raise deadline_passed(job.name, settings.fold_seconds) from None
    except OSError as error:
        raise StoreFull(f"The upload cannot be spooled to disk: {error.strerror}") from None


async def _receive(request: HttpRequest, job: Job, folder: Path, restate_size: Callable[[int], None]) -> Form:
    limit, threads = request.service.settings.max_model_bytes, request.engine.threads.light
    advice, batch = f"; use normserve {job.name}", bytearray()
    with closing(Form(request.headers["content-type"], folder, limit, advice)) as form:
        async for chunk in stream_body(request, limit + MAX_OPTION_BYTES, advice):
            batch += chunk
            if len(batch) >= _BATCH:
                restate_size(request.length or form.received + len(batch))
                await threads.run(partial(form.write, bytes(batch)))
                batch.clear()
        await threads.run(partial(form.write, bytes(batch)))
    return form


async def _run(upload: Upload, seconds: float, memory: int) -> tuple[JobReport, Path | None]:
    """If this is cancelled it still waits for the child to end, so that neither the turn nor the folder goes early."""
    cancelled = threading.Event()
    running = asyncio.ensure_future(asyncio.to_thread(upload.run, seconds, memory, cancelled.is_set))
    try:
        return await asyncio.shield(running)
    finally:
        cancelled.set()
        await asyncio.gather(running, return_exceptions=True)
