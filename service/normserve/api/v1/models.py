"""POST /v1/models/fold: spool the upload to disk, fold it in a child process, and send the result from disk."""

import asyncio
import os
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from normserve.api.http.body import stream_body
from normserve.api.http.media_types import BINARY, JSON, MULTIPART, ZIP, accept_weights
from normserve.api.http.replies import Reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import Routes, json_content
from normserve.api.service import Service
from normserve.errors import (
    Busy,
    DeadlinePassed,
    Invalid,
    Malformed,
    NotAcceptable,
    StoreFull,
    TooLarge,
    UnsupportedMedia,
    quoted,
)
from normserve.models import child
from normserve.models.child import ChildLimits
from normserve.models.fold import Options, Report
from normserve.models.upload import fold_upload
from normserve.runtime.executor import Executor
from normserve.runtime.host import memory_limit
from normserve.runtime.memory import mebibytes

routes = Routes()

_CHUNK = 2**20
_MAX_OPTION_BYTES = 2**21
"""For all of a form but its model: the options, the boundaries and the headers."""
_MAX_FOLDS = 16
_SPOOLED_MODELS = 2
"""The uploads on disk may add up to this many models of the largest size."""
_LEAST_MEMORY = 2**30
"""The limit counts address space, of which the libraries reserve far more than they touch."""
_LISTS = ("exclude", "input_shape")


class _Queue:
    """The folds of one replica. Only the event loop touches the counts."""

    def __init__(self) -> None:
        self.executor = Executor("fold", 1)
        self.spooled: dict[HttpRequest, int] = {}

    def admit(self, request: HttpRequest, nbytes: int) -> None:
        self.spooled[request] = nbytes
        room = _SPOOLED_MODELS * (request.service.settings.max_model_bytes + _MAX_OPTION_BYTES)
        if len(self.spooled) > _MAX_FOLDS or sum(self.spooled.values()) > room:
            raise Busy("Models are folded one at a time, and too many are waiting; try again shortly")


@cache
def _queue(service: Service) -> _Queue:
    return _Queue()


class _Form:
    """Follows the parser's events: the model goes to a file, and the options stay in memory."""

    def __init__(self, content_type: str, file: BinaryIO, limit: int) -> None:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise Malformed(f"Content-Type: {MULTIPART} needs a boundary; let the HTTP client set this header")
        self.fields: dict[str, list[bytearray]] = {}
        self.received, self.ended = 0, False
        self._file, self._limit = file, limit
        self._header, self._value, self._name = bytearray(), bytearray(), ""
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_begin": lambda: setattr(self, "_name", ""),
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": lambda: self.fields.setdefault(self._name, []).append(bytearray()),
                "on_part_data": self._add_data,
                "on_end": lambda: setattr(self, "ended", True),
            },
        )

    def write(self, chunk: bytes) -> None:
        self.received += len(chunk)
        self._parser.write(chunk)
        if self._file.tell() > self._limit:
            raise TooLarge(f"The model is past the limit of {mebibytes(self._limit)}; use normserve fold")
        if self.received - self._file.tell() > _MAX_OPTION_BYTES:
            raise TooLarge(f"The fields other than model pass the limit of {mebibytes(_MAX_OPTION_BYTES)}")

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            name = parse_options_header(bytes(self._value))[1].get(b"name", b"")
            self._name = name.decode(errors="replace").replace("-", "_")  # as the flags are spelled
        self._header.clear()
        self._value.clear()

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        write = self._file.write if self._name == "model" else self.fields[self._name][-1].extend
        write(memoryview(data)[start:end])

    def options(self) -> Options:
        if not self.ended:
            raise Malformed("The form does not close with the boundary that Content-Type gives")
        if "model" not in self.fields:
            raise Invalid.at("model", "missing_field", "model is required: the ONNX or safetensors file")
        given: dict[str, Any] = {}
        for name, parts in self.fields.items():
            if len(parts) > 1 and name not in _LISTS:
                raise Invalid.at(name[:200], "duplicate_part", f"The form has two parts named {quoted(name)}")
            # A browser sends the fields that were left empty too.
            texts = [text for part in parts if (text := part.decode(errors="replace").strip())]
            if texts:
                given[name] = texts if name in _LISTS else bytes(parts[0]) if name == "pairs" else texts[0]
        return Options.parse(given)


async def _receive(request: HttpRequest, path: Path) -> Options:
    service, limit = request.service, request.service.settings.max_model_bytes
    _queue(service).admit(request, min(request.length or 0, limit))
    try:
        with path.open("wb") as file:
            form, batch = _Form(request.headers["content-type"], file, limit), bytearray()
            async for chunk in stream_body(request, limit + _MAX_OPTION_BYTES, "; use normserve fold"):
                batch += chunk
                if len(batch) >= _CHUNK:
                    _queue(service).admit(request, request.length or form.received + len(batch))
                    await service.engine.threads.light.run(partial(form.write, bytes(batch)))
                    batch.clear()
            await service.engine.threads.light.run(partial(form.write, bytes(batch)))
    except FormParserError as error:
        raise Malformed(f"The body is not a whole multipart form: {error}") from None
    return await service.engine.threads.light.run(form.options)


def _reply_format(request: HttpRequest) -> str:
    weights = accept_weights(accept := request.headers.get("accept") or "*/*")
    chosen = max((BINARY, ZIP, JSON), key=lambda name: weights.get(name, 0))
    if weights.get(chosen, weights.get("application/*", weights.get("*/*", 0))) <= 0:
        raise NotAcceptable(f"Accept {quoted(accept)} names no format that is served: {BINARY}, {JSON} or {ZIP}")
    return chosen


async def _spool_and_fold(request: HttpRequest, deadline: float, archive: bool) -> tuple[Report, BinaryIO | None]:
    """The report, and the file to send, which is open so that it outlives its folder."""
    queue, cancelled = _queue(request.service), threading.Event()
    folder = tempfile.TemporaryDirectory(prefix="normserve-fold-", ignore_cleanup_errors=True)
    upload = Path(folder.name, "upload")

    def work() -> tuple[Report, BinaryIO | None]:
        # The folding process and its checking one live at the same time, beside the server.
        shares = request.service.settings.memory_budget, min(memory_limit() / 2, sys.maxsize)
        limits = ChildLimits(deadline - time.monotonic() + 1, *(max(int(share), _LEAST_MEMORY) for share in shares))
        with folder:
            try:
                task = partial(fold_upload, upload, options, limits, archive)
                report, result = child.call(task, limits, upload.stat().st_size, cancelled.is_set)
            except child.OutOfMemory as stopped:
                raise TooLarge(f"Folding this model {stopped}; use normserve fold") from None
            except child.Stopped as stopped:
                raise Invalid.at("model", "fold_failed", f"The process that folded this model {stopped}") from None
            return report, result.open("rb") if result else None

    job = None
    try:
        options = await _receive(request, upload)
        job = queue.executor.submit(work)
        return await asyncio.wrap_future(job)
    finally:
        cancelled.set()
        queue.spooled.pop(request, None)
        if job is None or job.cancel():  # a job that has begun cleans up once its child is gone
            folder.cleanup()


class _FileReply(Reply):
    def __init__(self, file: BinaryIO, media_type: str, headers: Mapping[str, str], executor: Executor) -> None:
        described = {
            "content-type": media_type,
            "content-length": str(os.fstat(file.fileno()).st_size),
            "content-disposition": f'attachment; filename="{Path(file.name).name}"',
        }
        super().__init__([], None, headers={**headers, **described})
        self._file, self._executor = file, executor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while chunk := await self._executor.run(partial(self._file.read, _CHUNK)):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


def _form_schema() -> dict[str, Any]:
    # The docs page fills in and sends any field that has no default, so an absent one defaults to the empty text.
    text, flag = {"type": "string", "default": ""}, {"type": "boolean", "default": False}
    file, texts = {"type": "string", "format": "binary"}, {"type": "array", "items": text, "default": []}
    kinds: dict[str, dict[str, Any]] = {
        **dict.fromkeys(_LISTS, texts),
        **dict.fromkeys(["dry_run", "no_verify"], flag),
        "batch_norm": {"type": "string", "enum": ["remove", "neutral"], "default": "remove"},
    }
    fields = {name: kinds.get(name, text) | {"description": f.description} for name, f in Options.model_fields.items()}
    model = file | {"description": "An ONNX model in one file, or a safetensors checkpoint."}
    return {
        "schema": {"type": "object", "required": ["model"], "properties": {"model": model, **fields}},
        "encoding": {name: {"style": "form", "explode": True} for name in _LISTS},
    }


@routes.add(
    "POST",
    "/v1/models/fold",
    "models",
    "Fold batch normalization out of a model file",
    body={MULTIPART: _form_schema()},
    replies={
        200: (
            "The folded file, the report, or a zip archive of both, as Accept says. The headers Normserve-Folded, "
            "Normserve-Kept, Normserve-Verified and Normserve-Max-Error sum the report up.",
            {BINARY: {}, **json_content(Report), ZIP: {}},
        )
    },
)
async def fold(request: HttpRequest) -> Response:
    """Folds every batch norm that can be folded exactly, says why each of the others stays, and checks the result."""
    service, settings = request.service, request.service.settings
    request.query()
    if request.media_type != MULTIPART or request.headers.get("content-encoding", "identity").lower() != "identity":
        raise UnsupportedMedia(f"Send an uncompressed {MULTIPART} body with the file as model: curl -F model=@FILE")
    wanted = _reply_format(request)
    request.extend_deadline(
        settings.fold_seconds + settings.stall_seconds
    )  # ours passes first, and says what took the time
    deadline = request.context.began + settings.fold_seconds
    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            report, file = await _spool_and_fold(request, deadline, archive=wanted == ZIP)
    except TimeoutError:
        message = f"The fold passed its deadline of {settings.fold_seconds:g} s; use normserve fold, which has none"
        raise DeadlinePassed(message) from None
    except OSError as error:
        raise StoreFull(f"The upload cannot be spooled to disk: {error.strerror}") from None

    summary = {"folded": report.folded, "kept": report.kept, "verified": report.verified, "max-error": report.max_error}
    headers = {f"normserve-{name}": str(value) for name, value in summary.items() if value is not None}
    if file and wanted != JSON:
        return _FileReply(file, wanted, headers, service.engine.threads.light)
    if file:
        file.close()
    return Reply([(await service.engine.threads.light.run(report.to_json)).encode()], JSON, headers=headers)
