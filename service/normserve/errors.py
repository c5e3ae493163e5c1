"""The kinds of error, each with the HTTP status that it stands for. The client raises the same classes."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, Self

MAX_PROBLEMS = 100


@dataclass(frozen=True)
class Problem:
    """One broken rule. `code` and `field` are stable; `message` is for people."""

    code: str
    field: str
    message: str


def quoted(text: object, limit: int = 60) -> str:
    """A caller's word as a message may repeat it: short, in quotes, with control characters escaped."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "…")


class NormserveError(Exception):
    status: ClassVar[int] = 500

    def __init__(self, detail: str, problems: Iterable[Problem] = ()) -> None:
        super().__init__(detail)
        self.detail = detail
        self.problems = list(islice(problems, MAX_PROBLEMS))

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> Self:
        """An error whose detail sums up its problems."""
        first, *rest = found = list(islice(problems, MAX_PROBLEMS))
        return cls(first.message + (f" (the first of {len(found)} problems)" if rest else ""), found)

    @classmethod
    def at(cls, field: str, code: str, message: str) -> Self:
        return cls.of([Problem(code, field, message)])


class Malformed(NormserveError):
    """The bytes cannot be parsed."""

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
    status = 408


class Conflict(NormserveError):
    status = 409


class TooLarge(NormserveError):
    """Past a limit; trying again will not help."""

    status = 413


class UnsupportedMedia(NormserveError):
    status = 415


class Invalid(NormserveError):
    """Well-formed but wrong."""

    status = 422


class Unsupported(Invalid):
    """Right, but not something that this device can do. Another device may."""


class Busy(NormserveError):
    """Full just now; try again."""

    status = 429


class Unavailable(NormserveError):
    status = 503


class DeadlinePassed(NormserveError):
    status = 504


class StoreFull(NormserveError):
    status = 507
