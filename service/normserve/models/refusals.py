"""The refusals and the wording that the model commands share."""

from collections.abc import Iterable, Sequence

from normserve.errors import Invalid, quoted
from normserve.pipeline.options import option
from normserve.suggestions import suggestion


class CannotRewrite(Exception):
    """One part of a model must stay as it is. The message is the reason that the report gives; the job goes on."""


def listed(names: Sequence[str], most: int) -> str:
    """The first of the names with commas between them, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def unknown_name(field: str, name: str, what: str, known: Iterable[str]) -> Invalid:
    """The error for an option that names something the model lacks, with the nearest name that it has."""
    hint = suggestion(name, known, search_all=True)
    return Invalid.at(
        field, "unknown_name", f"{option(field)}: the model has no {what} named {quoted(name, 200)}{hint}"
    )


def not_verified(reason: str) -> Invalid:
    """The error for a new model that could not be checked, and so was not written."""
    message = f"the new model was not written, because it could not be checked: {reason}"
    return Invalid.at("model", "not_verified", f"{message}. To write it unchecked, set {option('no_verify')}")
