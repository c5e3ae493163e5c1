"""Sends a request again while the server is busy, and turns error replies into the errors of `normserve.errors`."""

import random
import time
from typing import Any

import orjson

from normserve import errors
from normserve.client._connections import ConnectionPool, Exchange, HttpCall
from normserve.errors import Busy, NormserveError, Problem, Unsupported, quoted

_ERRORS = {kind.status: kind for kind in NormserveError.__subclasses__() if kind.__module__ == errors.__name__}


def send(pool: ConnectionPool, call: HttpCall, retry_seconds: float) -> Exchange:
    """Return a successful exchange, whose reply's body is yet to be read. Use it in a `with` block."""
    give_up = time.monotonic() + retry_seconds
    while (reply := Exchange(pool, call)).status >= 300:
        with reply:
            error = _error(reply)
        # The jitter keeps clients that were refused together from coming back together.
        wait = _retry_after(reply) * random.uniform(1, 1.5)
        if reply.status != Busy.status or time.monotonic() + wait > give_up:
            raise error
        time.sleep(wait)
    return reply


def _retry_after(reply: Exchange) -> float:
    stated = reply.headers.get("retry-after", "")
    return max(float(stated), 0.1) if stated.isdecimal() else 1


def _error(reply: Exchange) -> NormserveError:
    kind, text = _ERRORS.get(reply.status, NormserveError), reply.read().tobytes().decode(errors="replace")
    try:
        problem: Any = orjson.loads(text)
        problems = [Problem(each["code"], each["field"], each["message"]) for each in problem.get("problems", [])]
        if problems and all(each.code == "unsupported" for each in problems):
            kind = Unsupported
        return kind(problem["detail"], problems)
    except (ValueError, TypeError, KeyError, AttributeError):  # The reply is a proxy's, or another server's.
        return kind(f"HTTP {reply.status} {reply.reason}: {quoted(text, 200)}")
