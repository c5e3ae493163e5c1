"""How a message spells an option: as the field `max_error` in Python and over HTTP, as `--max-error` in a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_AS_FLAGS = ContextVar("options_as_flags", default=False)


def option(field: str) -> str:
    """The name by which the caller knows an option. A child process always gets the field's."""
    return f"--{field.replace('_', '-')}" if _AS_FLAGS.get() else field


@contextmanager
def options_as_flags() -> Iterator[None]:
    token = _AS_FLAGS.set(True)
    try:
        yield
    finally:
        _AS_FLAGS.reset(token)
