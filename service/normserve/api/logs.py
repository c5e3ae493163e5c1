"""Writes the server's log to standard error, as text or as JSON."""

import asyncio
import logging
import sys
import time
from contextlib import suppress
from functools import lru_cache

import orjson

_ATOMIC_BYTES = 4096
"""A write of up to this size to a pipe is atomic, so the lines of several workers do not get mixed."""


@lru_cache(1)
def _format_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


@lru_cache(1)
def _format_time(milliseconds: int) -> str:
    return f"{_format_second(milliseconds // 1000)}.{milliseconds % 1000:03}Z"


def _now() -> str:
    return _format_time(time.time_ns() // 10**6)


def _json_line(level: str, message: str, **fields: object) -> str:
    return orjson.dumps({"time": _now(), "level": level.lower(), "message": message, **fields}).decode()


class RequestLog:
    """Writes one line for each request.

    It bypasses the `logging` module, whose records would cost a fifth of the time of a small run. The lines from one
    iteration of the event loop are written together, at the start of the next.
    """

    def __init__(self, log_format: str) -> None:
        self._as_json = log_format == "json"
        self._unwritten = ""

    def add(
        self, level: str, request_id: str, method: str, path: str, status: int, ms: float, device: str | None
    ) -> None:
        if self._as_json:
            fields = {"request_id": request_id, "method": method, "path": path, "status": status}
            line = _json_line(level, "request", **fields, ms=round(ms, 2), device=device)
        else:
            line = f"{_now()} {level} request request_id={request_id} method={method} path={path} status={status}"
            line += f" ms={ms:.2f} device={device}" if device else f" ms={ms:.2f}"
        if not self._unwritten:
            asyncio.get_running_loop().call_soon(self._write)
        elif len(self._unwritten) + len(line) >= _ATOMIC_BYTES:
            self._write()
        self._unwritten += line + "\n"

    def _write(self) -> None:
        text, self._unwritten = self._unwritten, ""
        with suppress(OSError):  # a log that cannot be written must not fail the request
            sys.stderr.write(text)


class _Formatter(logging.Formatter):
    """Formats the records of `logging` in the same style as the request lines."""

    def __init__(self, log_format: str) -> None:
        super().__init__()
        self._format = log_format

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage().encode(errors="replace").decode()
        fields = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        if self._format == "json":
            return _json_line(record.levelname, message, **fields)
        return " ".join([_now(), record.levelname, message, *(f"{name}={text}" for name, text in fields.items())])


def configure(log_format: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(log_format))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("normserve").setLevel(level.upper())
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    logging.captureWarnings(True)
