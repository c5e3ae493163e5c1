"""Implements `RequestChannel` on plain ASGI, so that the application also runs under servers other than our own.

It copies each body once more than `Connection` does.
"""

import asyncio
import time

from starlette.types import Message, Receive, Scope, Send

from normserve.api.http.request import WHOLE_BODY, ClientLeft, join_headers
from normserve.api.settings import Settings
from normserve.engine.context import deadline_passed
from normserve.errors import Malformed, NormserveError, Stalled


class AsgiChannel:
    def __init__(self, settings: Settings, scope: Scope, receive: Receive, send: Send) -> None:
        self.headers = join_headers(scope["headers"])
        stated = self.headers.get("content-length", "")
        self.length = int(stated) if stated.isdecimal() and "transfer-encoding" not in self.headers else None
        self.began, self.seconds = time.monotonic(), settings.request_seconds
        self.stopped: NormserveError | None = None
        self._receive, self._send, self._stall_seconds = receive, send, settings.stall_seconds
        self._more_body = True
        self._task = asyncio.current_task()
        self._timer = asyncio.get_running_loop().call_later(self.seconds, self._check_deadline)

    def close(self) -> None:
        self._timer.cancel()

    def _check_deadline(self) -> None:
        if (left := self.began + self.seconds - time.monotonic()) > 0:  # the handler has extended it
            self._timer = asyncio.get_running_loop().call_later(left, self._check_deadline)
        elif self._task:
            self.stopped = deadline_passed(self.seconds)
            self._task.cancel()

    async def read(self) -> bytes:
        while self._more_body:
            try:
                async with asyncio.timeout(self._stall_seconds):
                    message = await self._receive()
            except TimeoutError:
                raise Stalled(f"The upload stalled: nothing came for {self._stall_seconds:g} s") from None
            if message["type"] == "http.disconnect":
                raise ClientLeft
            self._more_body = message.get("more_body", False)
            if piece := message.get("body"):
                return piece
        return b""

    async def read_into(self, target: memoryview) -> None:
        while (piece := await self.read()) and len(piece) <= len(target):
            target[: len(piece)] = piece
            target = target[len(piece) :]
        if piece or target:
            raise Malformed("The body's length differs from its Content-Length")

    async def send(self, message: Message) -> None:
        """Send a message in plain ASGI, which has no `WHOLE_BODY`, and takes bytes and not views of pooled buffers."""
        if (body := message.pop(WHOLE_BODY, None)) is not None:
            await self._send(message)
            message = {"type": "http.response.body", "body": body}
        await self._send({**message, "body": bytes(message["body"])} if "body" in message else message)
