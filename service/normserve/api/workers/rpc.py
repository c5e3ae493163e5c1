"""Remote procedure calls between the supervisor and one worker, in both directions.

Messages are pickled, which is safe because only those two processes hold the socket pair.
"""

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
    """The process at the other end has exited."""

    def __init__(self, detail: str = "A process of the server has ended; try again") -> None:
        super().__init__(detail)


class Peer:
    """The connection to the process at the other end.

    That process may call our `procedures` by name. Each procedure returns a coroutine, for `call` and `notify`, or an
    async context manager, for `hold`.
    """

    def __init__(
        self, streams: tuple[asyncio.StreamReader, asyncio.StreamWriter], procedures: Mapping[str, Callable[..., Any]]
    ) -> None:
        self._reader, self._writer = streams
        self._procedures = procedures
        self._ids = itertools.count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        """The results that we are waiting for, by the id of our call."""
        self._answering: dict[int, asyncio.Task[None]] = {}
        """The tasks that are running the other process's calls, by call id."""
        self._held: set[int] = set()
        """The ids in `_answering` whose procedures are context managers."""

    async def call(self, name: str, *arguments: object) -> Any:
        """Call a procedure and return its result. The procedure runs to its end even if this coroutine is cancelled."""
        return await self._call_and_wait(next(self._ids), name, arguments)

    def notify(self, name: str, *arguments: object) -> None:
        """Call a procedure without waiting for it."""
        self._send("call", next(self._ids), (name, arguments))

    @asynccontextmanager
    async def hold(self, name: str, *arguments: object) -> AsyncIterator[None]:
        """Enter a context manager, such as a lock, in the other process.

        It is exited when this block ends or when this process dies.
        """
        call = next(self._ids)
        try:
            await self._call_and_wait(call, name, arguments)
            yield
        finally:
            self._send("release", call, None)

    async def serve(self) -> None:
        """Handle incoming messages until the other process has exited."""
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

    async def _call_and_wait(self, call: int, name: str, arguments: tuple[object, ...]) -> Any:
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
                    await asyncio.Future()  # wait until a release message or the peer's exit cancels this task
            else:
                self._send("result", call, await work)
        except NormserveError as error:
            self._send("error", call, error)
        except Exception:
            log.exception("a call between the server's processes failed")
            self._send("error", call, NormserveError("Internal error; the server's log has the cause"))
