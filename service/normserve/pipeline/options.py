"""Declares a command's options once. Its flags, its form fields and the client's encoding all follow from that.

An option is a field of a subclass of `CommandOptions`, annotated with an `Option`:

    exclude: Annotated[list[str], Option("The name of a norm to leave as it is.", "NAME", repeatable=True)] = []
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict
from pydantic.fields import FieldInfo

from normserve.errors import Invalid, quoted
from normserve.validation import Wording, validated

_MAX_DOCUMENT_BYTES = 2**26
_SPELLED_AS_FLAGS = ContextVar("options_as_flags", default=False)


def option(field: str) -> str:
    """An option's name as the caller typed it: `--max-error` in a terminal, and `max_error` everywhere else."""
    return f"--{field.replace('_', '-')}" if are_flags() else field


def are_flags() -> bool:
    """Whether messages spell options as flags. A child process does not inherit this, and must be told."""
    return _SPELLED_AS_FLAGS.get()


@contextmanager
def options_as_flags(flags: bool = True) -> Iterator[None]:
    token = _SPELLED_AS_FLAGS.set(flags)
    try:
        yield
    finally:
        _SPELLED_AS_FLAGS.reset(token)


@dataclass(frozen=True)
class Option:
    """What the command line, the routes and the client need to know about an option, beyond its type and default."""

    help: str
    metavar: str | None = None
    """The word that stands for the value in `--help`. A switch needs none, and an enumeration lists its members."""
    group: str | None = None
    """The heading under which `--help` lists the option."""
    repeatable: bool = False
    file: Literal["contents", "path"] | None = None
    """For an option that names an input file: whether its field holds the file's contents or the file's path."""
    local: bool = False
    """Whether the routes refuse the option, because it names something on the caller's machine."""


@dataclass(frozen=True)
class DeclaredOption:
    """An `Option` together with the pydantic field that it annotates."""

    declaration: Option
    field: FieldInfo

    @property
    def value_type(self) -> Any:
        """The field's type, without `| None`."""
        members = get_args(self.field.annotation)
        return members[0] if type(None) in members else self.field.annotation

    @property
    def choices(self) -> list[str]:
        """The words that the option takes, if it is an enumeration."""
        kind = self.value_type
        return [member.value for member in kind] if isinstance(kind, type) and issubclass(kind, Enum) else []


class CommandOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True)

    @classmethod
    def declared(cls, *, remote: bool = False) -> dict[str, DeclaredOption]:
        """The options by the names that users give. With `remote`, only those that a route takes."""
        return {
            field.alias or name: DeclaredOption(each, field)
            for name, field in cls.model_fields.items()
            for each in field.metadata
            if isinstance(each, Option) and not (remote and each.local)
        }

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Builds the options from texts or values, where None stands for absent. A bad option raises Invalid."""
        given = {name: value for name, value in fields.items() if value is not None}
        return validated(cls, given, Wording("option", spell=option, bad_value_code="invalid_value"))

    @classmethod
    def from_form(cls, parts: Mapping[str, Sequence[bytes | bytearray]], files: Mapping[str, Sequence[Path]]) -> Self:
        """Builds the options from a form's parts. Only `files` gives paths: a caller's text is never taken for one."""
        given: dict[str, Any] = {}
        declared = {name: each.declaration for name, each in cls.declared().items()}
        for name, values in parts.items():
            declaration = declared.get(name, Option(""))
            if declaration.local or declaration.file == "path":
                raise Invalid.at(name, "unknown_field", f"{name} cannot be given as a form field")
            if len(values) > 1 and not declaration.repeatable:
                raise Invalid.at(name[:200], "duplicate_part", f"The form has two parts named {quoted(name)}")
            # A browser also sends the fields that were left empty.
            if texts := [text for value in values if (text := value.decode(errors="replace").strip())]:
                given[name] = texts if declaration.repeatable else bytes(values[0]) if declaration.file else texts[0]
        return cls.parse(given | dict(files))

    def input_files(self) -> list[Path]:
        """The input files that the options give as paths, such as the samples."""
        names = (name for name, each in self.declared().items() if each.declaration.file == "path")
        return [path for name in names for path in getattr(self, name)]


def read_document(path: Path) -> bytes:
    """Reads the small JSON file that an option with `file="contents"` names."""
    with path.open("rb") as file:
        contents = file.read(_MAX_DOCUMENT_BYTES + 1)
    if len(contents) > _MAX_DOCUMENT_BYTES:
        raise Invalid(f"{quoted(path, 200)} is past {_MAX_DOCUMENT_BYTES >> 20} MiB, too large for the JSON expected")
    return contents
