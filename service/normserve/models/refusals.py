"""The refusals that the model commands share."""

from collections.abc import Iterable
from difflib import get_close_matches

from normserve.errors import Invalid, quoted
from normserve.models.option_names import option


class CannotRewrite(Exception):
    """One part of a model must stay as it is. The message is the reason that the report gives; the job goes on."""


def unknown_name(field: str, name: str, what: str, known: Iterable[str]) -> Invalid:
    """The error for an option that names something the model lacks, with the nearest name that it has."""
    hint = "".join(f"; did you mean {quoted(near, 200)}?" for near in get_close_matches(name[:200], known, 1))
    return Invalid.at(
        field, "unknown_name", f"{option(field)}: the model has no {what} named {quoted(name, 200)}{hint}"
    )
