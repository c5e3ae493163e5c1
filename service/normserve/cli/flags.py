"""Gives a command a flag for each of its declared options."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import typer

from normserve.cli.terminal import print_error
from normserve.errors import Invalid, NormserveError, quoted
from normserve.pipeline import ExitCode
from normserve.pipeline.options import CommandOptions, DeclaredOption, options_as_flags, read_document
from normserve.pipeline.publish import file_errors

_ONE_WORD = "a flag takes one word: join numbers with commas alone, and repeat the flag for each file or name"


def with_flags(model: type[CommandOptions]) -> Callable[[Callable[..., ExitCode]], Callable[..., None]]:
    """Decorates a command that takes its parsed options as the parameter `options`, and returns its exit code.

    If the command has a parameter `documents`, that gets the paths of the files whose contents are in the options.
    """
    declared = model.declared()

    def decorate(command: Callable[..., ExitCode]) -> Callable[..., None]:
        parameters = inspect.signature(command).parameters

        def parse_and_run(extra_words: list[str], arguments: dict[str, Any]) -> ExitCode:
            if extra_words:
                raise Invalid(f"{quoted(' '.join(extra_words), 200)} is left over; {_ONE_WORD}")
            fields = {name: arguments.pop(_identifier(name)) for name in declared}
            documents = {name: Path(fields[name]) for name in declared if _names_document(declared[name], fields[name])}
            for name, path in documents.items():
                with file_errors(name):
                    fields[name] = read_document(path)
            if "documents" in parameters:
                arguments["documents"] = list(documents.values())
            return command(options=model.parse(fields), **arguments)

        @wraps(command)
        def run(context: typer.Context, **arguments: Any) -> None:
            try:
                with options_as_flags(), file_errors("output"):
                    code = parse_and_run(context.args, arguments)
                    sys.stdout.flush()  # It may lead to a full disk too.
            except NormserveError as error:
                print_error(error)
                code = ExitCode.COULD_NOT_RUN
            raise typer.Exit(code)

        context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)
        own = [parameter for name, parameter in parameters.items() if name not in ("options", "documents")]
        flags = [_flag(name, option) for name, option in declared.items()]
        run.__signature__ = inspect.Signature([context, *own, *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in (context, *own, *flags)}
        return run

    return decorate


def _names_document(option: DeclaredOption, value: object) -> bool:
    return option.declaration.file == "contents" and value is not None


def _identifier(name: str) -> str:
    return f"flag_{name}"  # An option may be named as a Python keyword is, such as `with`.


def _flag(name: str, option: DeclaredOption) -> inspect.Parameter:
    """A flag that passes its text on unparsed, so that every entrance gives the same message for a bad value."""
    declaration, default = option.declaration, option.field.default
    is_switch = option.value_type is bool
    flag = typer.Option(
        None,
        f"--{name.replace('_', '-')}",
        help=declaration.help + " Repeatable." * declaration.repeatable,
        metavar=declaration.metavar or "|".join(option.choices) or None,
        rich_help_panel=declaration.group,
        show_default=str(default) if default else False,
    )
    annotation = bool | None if is_switch else list[str] | None if declaration.repeatable else str | None
    return inspect.Parameter(_identifier(name), inspect.Parameter.KEYWORD_ONLY, default=flag, annotation=annotation)
