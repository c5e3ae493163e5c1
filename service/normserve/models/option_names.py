"""How a message spells an option: as the field `max_error` in Python and over HTTP, as `--max-error` in a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_AS_FLAGS = ContextVar("options_as_flags", default=False)


def option(field: str) -> str:
    """The name by which the caller knows an option."""
    return f"--{field.replace('_', '-')}" if are_flags() else field


def are_flags() -> bool:
    """A child process does not inherit this, and must be told."""
    return _AS_FLAGS.get()


@contextmanager
def options_as_flags(flags: bool = True) -> Iterator[None]:
    token = _AS_FLAGS.set(flags)
    try:
        yield
    finally:
        _AS_FLAGS.reset(token)
