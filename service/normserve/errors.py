"""The exceptions that normserve raises. Each class stands for an HTTP status, and the client raises the same ones."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, Self

MAX_PROBLEMS = 100


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a request. Programs can rely on `code` and `field`; `message` is for people."""

    code: str
    field: str
    message: str


def quoted(text: object, limit: int = 60) -> str:
    """Formats a caller's text for use in a message: shortened, in quotes, and with control characters escaped."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "…")


class NormserveError(Exception):
    """The base class. `detail` describes the error, and `problems` lists the faulty fields, if there are any."""

    status: ClassVar[int] = 500

    def __init__(self, detail: str, problems: Iterable[Problem] = ()) -> None:
        super().__init__(detail)
        self.detail = detail
        self.problems = list(islice(problems, MAX_PROBLEMS))

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> Self:
        """Makes an error from a list of problems. Its detail gives the first message and the number of problems."""
        first, *rest = found = list(islice(problems, MAX_PROBLEMS))
        return cls(first.message + (f" (the first of {len(found)} problems)" if rest else ""), found)

    @classmethod
    def at(cls, field: str, code: str, message: str) -> Self:
        """Makes an error with a single problem."""
        return cls.of([Problem(code, field, message)])


class Malformed(NormserveError):
    """The request's bytes cannot be parsed in the format that it claims."""

    status = 400


class Unauthorized(NormserveError):
    status = 401


class Forbidden(NormserveError):
    status = 403


class NotFound(NormserveError):
    status = 404


class NotAcceptable(NormserveError):
    status = 406


class Stalled(NormserveError):
    """The client stopped sending its request."""

    status = 408


class Conflict(NormserveError):
    status = 409


class TooLarge(NormserveError):
    """The request is over a fixed limit, so sending it again will not help."""

    status = 413


class UnsupportedMedia(NormserveError):
    status = 415


class Invalid(NormserveError):
    """The request can be parsed, but it breaks a rule."""

    status = 422


class Unsupported(Invalid):
    """The request is valid, but the chosen device cannot run it. Another device may be able to."""


class Busy(NormserveError):
    """The memory budget or a queue is full at the moment. The same request may succeed later."""

    status = 429


class Unavailable(NormserveError):
    """A device or the plan store is absent or down, or the service is starting or stopping."""

    status = 503


class DeadlinePassed(NormserveError):
    status = 504


class StoreFull(NormserveError):
    """The plan store has reached its limit on plans, or a disk is full."""

    status = 507
