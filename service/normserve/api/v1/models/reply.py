"""A job's reply: its report as JSON or as a page, its model, or several of these together."""

import os
import secrets
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from starlette.types import Receive, Scope, Send

from normserve.api.http.media_types import BINARY, HTML, JSON, MULTIPART, accept_weights
from normserve.api.http.replies import Reply, attachment
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import FILE
from normserve.errors import NotAcceptable, quoted
from normserve.runtime.executor import Executor

PAGE_FORMATS: dict[str, dict[str, Any]] = {HTML: {"schema": {"type": "string"}}, MULTIPART: {"schema": FILE}}
"""The OpenAPI content of the replies that hold the report as a page."""
PAGE_FORMATS_MEANING = (
    f"`{HTML}` gives the report as a page. `{MULTIPART}` gives all the results of one run: the files `page`, `report` "
    "and, if there is a new one, `model`."
)

_CHUNK = 2**20
# The page shows names from a caller's file. A browser runs no script in it, and gives it no access to this server.
_PAGE_HEADERS = {"content-security-policy": "sandbox", "x-content-type-options": "nosniff"}


def preferred_format(request: HttpRequest, served: list[str]) -> str | None:
    """The one of `served` that the caller likes best, or None if Accept rules all of them out.

    Among equals, a type that Accept names comes before one that a wildcard covers, and then the order is that given.
    """
    weights = accept_weights(request.headers.get("accept") or "*/*")

    def rank(name: str) -> tuple[float, bool]:
        ranges = (name, f"{name.partition('/')[0]}/*", "*/*")
        return next((weights[each] for each in ranges if each in weights), 0), name in weights

    chosen = max(served, key=rank)
    return chosen if rank(chosen)[0] > 0 else None


def reply_format(request: HttpRequest, served: list[str]) -> str:
    if chosen := preferred_format(request, served):
        return chosen
    accept = quoted(request.headers["accept"])
    raise NotAcceptable(f"Accept {accept} names no format that is served: {', '.join(served)}")


def page_reply(
    wanted: str, page: bytes, report: bytes, model: BinaryIO | None, headers: Mapping[str, str], executor: Executor
) -> Reply:
    """The page alone, or a form with the files `page`, `report` and, if there is a new model, `model`.

    A browser can take a form apart by itself. That is how the docs page gets all three from one run of the job.
    """
    if wanted == HTML:
        return Reply([page], f"{HTML}; charset=utf-8", headers={**headers, **_PAGE_HEADERS})
    boundary = secrets.token_hex(16)

    def start(name: str, file_name: str, media_type: str) -> bytes:
        disposition = f'Content-Disposition: form-data; name="{name}"; filename="{file_name}"'
        return f"--{boundary}\r\n{disposition}\r\nContent-Type: {media_type}\r\n\r\n".encode()

    parts = [start("page", "report.html", HTML) + page, start("report", "report.json", JSON) + report]
    media_type, end = f"{MULTIPART}; boundary={boundary}", f"\r\n--{boundary}--\r\n".encode()
    if not model:
        return Reply([b"\r\n".join(parts), end], media_type, headers=headers)
    before = b"\r\n".join([*parts, start("model", Path(model.name).name, BINARY)])
    return FileReply(model, media_type, headers, executor, around=(before, end))


class FileReply(Reply):
    """Sends an open file from disk, and closes it. With `around`, the file is sent between those two pieces."""

    def __init__(
        self,
        file: BinaryIO,
        media_type: str,
        headers: Mapping[str, str],
        executor: Executor,
        around: tuple[bytes, bytes] | None = None,
    ) -> None:
        self._file, self._executor, (self._before, self._after) = file, executor, around or (b"", b"")
        length = len(self._before) + os.fstat(file.fileno()).st_size + len(self._after)
        described = {"content-type": media_type, "content-length": str(length)}
        super().__init__(
            [], None, headers={**headers, **described, **({} if around else attachment(Path(file.name).name))}
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": self._before, "more_body": True})
            while chunk := await self._executor.run(partial(self._file.read, _CHUNK)):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": self._after})
