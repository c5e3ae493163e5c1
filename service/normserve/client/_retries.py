"""Sending a request: retries, and failures as the errors of `normserve.errors`."""

import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import httpx

from normserve import errors
from normserve.errors import Busy, DeadlinePassed, NormserveError, Problem, Unavailable, Unsupported, quoted

_ERRORS = {kind.status: kind for kind in NormserveError.__subclasses__() if kind.__module__ == errors.__name__}


@contextmanager
def exchange(http: httpx.Client, request: httpx.Request, retry_seconds: float) -> Iterator[httpx.Response]:
    """A successful reply, with its body yet to be read."""
    give_up = time.monotonic() + retry_seconds
    try:
        while True:
            with closing(http.send(request, stream=True)) as response:
                if response.is_success:
                    yield response
                    return
                response.read()
            # The jitter keeps clients that were refused together from coming back together.
            wait = _retry_after(response) * random.uniform(1, 1.5)
            if response.status_code != Busy.status or time.monotonic() + wait > give_up:
                raise _error(response)
            time.sleep(wait)
    except httpx.TimeoutException as error:
        raise DeadlinePassed(f"{_describe(request)} passed the client's timeout") from error
    except httpx.RequestError as error:
        raise Unavailable(f"{_describe(request)} failed: {error}") from error


def _describe(request: httpx.Request) -> str:
    return f"{request.method} {request.url.copy_with(userinfo=b'')}"


def _retry_after(response: httpx.Response) -> float:
    stated = response.headers.get("retry-after", "")
    return max(float(stated), 0.1) if stated.isdecimal() else 1


def _error(response: httpx.Response) -> NormserveError:
    kind = _ERRORS.get(response.status_code, NormserveError)
    try:
        problem: Any = response.json()
        problems = [Problem(each["code"], each["field"], each["message"]) for each in problem.get("problems", [])]
        if problems and all(each.code == "unsupported" for each in problems):
            kind = Unsupported
        return kind(problem["detail"], problems)
    except (ValueError, TypeError, KeyError, AttributeError):  # a proxy's reply, or another server's
        return kind(f"HTTP {response.status_code} {response.reason_phrase}: {quoted(response.text, 200)}")
