"""One request under way: its clock, its share of the memory budget, and its body."""

import asyncio
import zlib
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import suppress
from typing import TypeVar
from urllib.parse import parse_qsl

import numpy as np
from starlette.types import Scope

from normserve.api.http.connection import ClientLeft, Connection
from normserve.api.service import Service
from normserve.codecs import bulk_json, json
from normserve.codecs.limits import TEXT_BYTES
from normserve.errors import Busy, Invalid, Malformed, TooLarge, UnsupportedMedia, quoted
from normserve.runtime.executor import Executor
from normserve.runtime.memory import SMALL_REQUEST, Reservation, mebibytes
from normserve.suggestions import suggestion

T = TypeVar("T")

_INLINE_BYTES = 2**14
_LIGHT_BYTES = 2**18
_INFLATE_BYTES = 2**18
# What Python's objects take for each value and each list of parsed JSON.
_VALUE_BYTES, _LIST_BYTES = 56, 200
_ARRAY_BYTES = 8
_FORESEEN_FROM = 2**16
_MAX_APPETITE = 32
_ADMISSION_SECONDS = 0.8
_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate")


class Call:
    def __init__(self, service: Service, scope: Scope) -> None:
        self.service, self.scope = service, scope
        self.connection: Connection = scope["extensions"]["normserve"]
        self.headers, self.length, self.began = self.connection.headers, self.connection.length, self.connection.began
        self.reservation = Reservation(service.memory)
        self.route = "other"
        """Its route's template, for metrics."""
        self.device: str | None = None
        self._kind: int | None = None
        """Stands for the requests that need about as much for each byte of their body, once this one's is in."""
        self._parsed_bytes = 0
        self._closed = False

    def close(self, status: int) -> None:
        self._closed = True
        if self._kind is not None and self.length and (status < 300 or status == Busy.status):
            appetite = self.reservation.wanted / self.length
            if status == Busy.status:  # it did not get far enough to show all that it needs
                appetite = max(appetite, self.service.appetites.get(self._kind, 0))
            self.service.appetites[self._kind] = min(appetite, _MAX_APPETITE)

    def allow(self, seconds: float) -> None:
        """Set another deadline, counted from the first byte."""
        self.connection.seconds = seconds

    def parameter(self, name: str) -> str:
        return self.scope["path_params"][name]

    def query(self, *known: str, strict: bool = True) -> dict[str, str]:
        """A mistyped name is refused: ignoring `?devise=` would run elsewhere in silence."""
        if not (text := self.scope["query_string"]):
            return {}
        query = dict(parse_qsl(text.decode("latin-1"), keep_blank_values=True))
        if strict:
            _refuse_unknown(query, known)
        return query

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    def _check_size(self, nbytes: int, limit: int, advice: str) -> None:
        if nbytes > limit:
            raise TooLarge(f"The body has {nbytes:,} bytes or more, past the limit of {mebibytes(limit)}{advice}")

    async def chunks(self, limit: int, advice: str = "") -> AsyncIterator[bytes]:
        """The body as it arrives. It counts against `limit`, but not against the budget."""
        self._check_size(self.length or 0, limit, advice)
        received = 0
        while chunk := await self.connection.read():
            received += len(chunk)
            self._check_size(received, limit, advice)
            yield chunk

    async def body(self, limit: int, advice: str = "", *, align_at: int = 0) -> np.ndarray:
        """The whole body, inflated, as writeable uint8 in which the byte at `align_at` is aligned."""
        encoding = self.headers.get("content-encoding", "").lower() or "identity"
        if encoding not in _ENCODINGS:
            raise UnsupportedMedia(f"Content-Encoding {quoted(encoding)} is not served; use gzip, deflate or none")
        padding = -align_at % 64
        if self.length is None:
            buffer = bytearray(padding)
            async for chunk in self.chunks(limit, advice):
                self.reservation.grow(len(chunk))
                buffer += chunk
            body = np.frombuffer(buffer, np.uint8)[padding:]
        else:
            self._check_size(self.length, limit, advice)
            kind = await self._admit(self.length, limit) if self.length >= _FORESEEN_FROM else None
            self.reservation.grow(self.length, leased=True)
            body = self.service.memory.lease(self.length + padding)[padding:]
            await self.connection.read_into(body.data)
            self._kind = kind
        if encoding == "identity":
            return body
        return await self.compute(lambda: self._inflate(body, limit, padding), body.size, self.service.bulk)

    async def _admit(self, length: int, limit: int) -> int:
        """Reserve what the last request of this kind came to need, and give the kind.

        With only bodies reserved, a crowd would fill the budget with them, and each be refused after its upload.
        """
        scope, memory = self.scope, self.service.memory
        formats = (self.media_type, self.headers.get("accept"), self.headers.get("content-encoding"))
        kind = hash((scope["path"], scope["query_string"], limit, *formats))
        memory.check_fits(length, "This request")
        nbytes = max(length, min(int(length * self.service.appetites.get(kind, 1)), memory.budget // 2))
        if nbytes > SMALL_REQUEST:
            # A short queue rides out a burst, and keeps clients that retry at once from taking the server's time.
            with suppress(TimeoutError):
                async with asyncio.timeout(_ADMISSION_SECONDS), self.service.admission:
                    pause = 0.001
                    while not memory.has_room(nbytes + memory.overhang()):
                        await asyncio.sleep(pause)
                        pause = min(2 * pause, 0.016)
        self.reservation.foresee(nbytes)
        return kind

    def _inflate(self, body: np.ndarray, limit: int, padding: int) -> np.ndarray:
        inflater, buffer = zlib.decompressobj(wbits=47), bytearray(padding)  # 47: a gzip or a zlib header
        try:
            for start in range(0, len(body), _LIGHT_BYTES):
                pending: bytes | memoryview = body.data[start : start + _LIGHT_BYTES]
                while not inflater.unused_data and (piece := inflater.decompress(pending, _INFLATE_BYTES)):
                    if self._closed:
                        raise ClientLeft("The request has ended")
                    self._check_size(len(buffer) + len(piece) - padding, limit, " once it is inflated")
                    self.reservation.grow(len(piece))
                    buffer += piece
                    pending = inflater.unconsumed_tail
        except zlib.error as error:
            raise Malformed(f"The body is not the {self.headers['content-encoding']} it claims: {error}") from None
        if not inflater.eof or inflater.unused_data:
            raise Malformed("The compressed body is cut short, or has bytes after its end")
        return np.frombuffer(buffer, np.uint8)[padding:]

    def parse_json(self, text: np.ndarray) -> object:
        """Blocks; large text belongs inside `compute`."""
        limits, size = self.service.limits, len(text)
        if size <= _INLINE_BYTES:
            self.reservation.grow(size * TEXT_BYTES)
            return json.parse(text.tobytes(), limits)
        values = lists = 0
        for start in range(0, size, _LIGHT_BYTES):  # in pieces that stay in the cache
            piece = text[start : start + _LIGHT_BYTES]
            values += int(np.count_nonzero((piece == ord(",")) | (piece == ord(":"))))
            lists += int(np.count_nonzero((piece == ord("[")) | (piece == ord("{"))))
        self._grow_to_parse(size)
        raw = text.tobytes().removeprefix(BOM_UTF8)
        if values >= limits.max_json_values or lists > limits.max_json_lists or size > limits.max_json_bytes:
            json.check_text(raw, limits)
        self.reservation.grow(values * _ARRAY_BYTES)
        objects = values * _VALUE_BYTES + lists * _LIST_BYTES
        at_once = min(objects, bulk_json.MAX_REST * TEXT_BYTES)
        self._grow_to_parse(at_once + values * _ARRAY_BYTES)
        if (document := bulk_json.parse(raw)) is not None:
            return document
        # One wide character makes a string, and each copy that an error takes of the text, four times as large.
        self._grow_to_parse((2 if raw.isascii() else 20) * size + objects - at_once)
        return json.parse(raw, limits)

    def _grow_to_parse(self, nbytes: int) -> None:
        self.reservation.grow(nbytes)
        self._parsed_bytes += nbytes

    async def compute(self, work: Callable[[], T], nbytes: int = 0, lane: Executor | None = None) -> T:
        """Work that is like parsing `nbytes` of JSON: here if it is tiny, and else on a thread."""
        if lane is None and nbytes <= _INLINE_BYTES:
            return work()

        def held() -> T:
            with self.reservation:  # the request may end first
                result = work()
                # Of the JSON that it parsed only arrays remain, so the reply can have that room.
                self.reservation.reuse(self._parsed_bytes)
                self._parsed_bytes = 0
                return result

        return await (lane or (self.service.light if nbytes <= _LIGHT_BYTES else self.service.heavy)).run(held, nbytes)


def _refuse_unknown(query: dict[str, str], known: Collection[str]) -> None:
    for name in query:
        if name not in known:
            hint = suggestion(name, known) or f"; this route takes {' and '.join(known) or 'none'}"
            raise Invalid.at(name[:128], "unknown_field", f"{quoted(name)} is not a known query parameter{hint}")
