"""Calls between the supervisor and one worker, in both directions, over a socket pair that only they hold."""

import asyncio
import itertools
import logging
import pickle
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Literal

from normserve.errors import NormserveError, Unavailable

log = logging.getLogger(__name__)

_LENGTH_BYTES = 4
_Kind = Literal["call", "release", "result", "error"]


class PeerGone(Unavailable):
    def __init__(self, detail: str = "A process of the server has ended; try again") -> None:
        super().__init__(detail)


class Peer:
    """The process at the other end. It may call `procedures` by name: coroutines, or async context managers."""

    def __init__(
        self, streams: tuple[asyncio.StreamReader, asyncio.StreamWriter], procedures: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._reader, self._writer = streams
        self._procedures = procedures
        self._ids = itertools.count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._held: set[int] = set()
        """Of the calls in `_answering`, those of context managers."""

    async def call(self, name: str, *arguments: object) -> Any:
        """Once sent, the call runs to its end, even if this coroutine is cancelled."""
        return await self._ask(next(self._ids), name, arguments)

    def tell(self, name: str, *arguments: object) -> None:
        """A call whose end nobody waits for."""
        self._send("call", next(self._ids), (name, arguments))

    @asynccontextmanager
    async def hold(self, name: str, *arguments: object) -> AsyncIterator[None]:
        """Stay inside one of the peer's context managers, until the block ends or this process does."""
        call = next(self._ids)
        try:
            await self._ask(call, name, arguments)
            yield
        finally:
            self._send("release", call, None)

    async def serve(self) -> None:
        """Returns when the peer has gone."""
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                    self._receive(*pickle.loads(await self._reader.readexactly(length)))
        finally:
            self._writer.close()
            for call in self._held:
                self._answering[call].cancel()
            for future in self._awaited.values():
                if not future.done():
                    future.set_exception(PeerGone())

    def _send(self, kind: _Kind, call: int, content: object) -> None:
        if not self._writer.is_closing():
            message = pickle.dumps((kind, call, content))
            self._writer.write(len(message).to_bytes(_LENGTH_BYTES) + message)

    async def _ask(self, call: int, name: str, arguments: tuple[object, ...]) -> Any:
        if self._writer.is_closing():
            raise PeerGone
        self._awaited[call] = asyncio.get_running_loop().create_future()
        try:
            self._send("call", call, (name, arguments))
            return await self._awaited[call]
        finally:
            del self._awaited[call]

    def _receive(self, kind: _Kind, call: int, content: Any) -> None:
        if kind == "call":
            name, arguments = content
            work = self._procedures[name](*arguments)
            if isinstance(work, AbstractAsyncContextManager):
                self._held.add(call)
            self._answering[call] = asyncio.create_task(self._answer(call, work))
            self._answering[call].add_done_callback(lambda _: self._forget(call))
        elif kind == "release":
            if call in self._held:
                self._answering[call].cancel()
        elif (future := self._awaited.get(call)) and not future.done():
            (future.set_result if kind == "result" else future.set_exception)(content)

    def _forget(self, call: int) -> None:
        self._held.discard(call)
        del self._answering[call]

    async def _answer(self, call: int, work: Any) -> None:
        try:
            if call in self._held:
                async with work:
                    self._send("result", call, None)
                    await asyncio.Future()  # until it is cancelled
            else:
                self._send("result", call, await work)
        except NormserveError as error:
            self._send("error", call, error)
        except Exception:
            log.exception("a call between the server's processes failed")
            self._send("error", call, NormserveError("A fault in the server; its log has the cause"))
