"""A job's reply: its report, its model, or an archive of both."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

from starlette.types import Receive, Scope, Send

from normserve.api.http.media_types import accept_weights
from normserve.api.http.replies import Reply, attachment
from normserve.api.http.request import HttpRequest
from normserve.errors import NotAcceptable, quoted
from normserve.runtime.executor import Executor

_CHUNK = 2**20


def reply_format(request: HttpRequest, served: list[str]) -> str:
    """The one of `served` that the caller likes best, or the first."""
    weights = accept_weights(accept := request.headers.get("accept") or "*/*")
    chosen = max(served, key=lambda name: weights.get(name, 0))
    if weights.get(chosen, weights.get("application/*", weights.get("*/*", 0))) <= 0:
        raise NotAcceptable(f"Accept {quoted(accept)} names no format that is served: {', '.join(served)}")
    return chosen


class FileReply(Reply):
    """Sends an open file from disk, and closes it."""

    def __init__(self, file: BinaryIO, media_type: str, headers: Mapping[str, str], executor: Executor) -> None:
        described = {"content-type": media_type, "content-length": str(os.fstat(file.fileno()).st_size)}
        super().__init__([], None, headers={**headers, **described, **attachment(Path(file.name).name)})
        self._file, self._executor = file, executor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while chunk := await self._executor.run(partial(self._file.read, _CHUNK)):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
