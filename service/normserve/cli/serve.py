"""`normserve serve`, with a flag for each setting."""

import asyncio
import inspect
import sys
from typing import Any

import typer

from normserve.api import process
from normserve.api.settings import Settings
from normserve.errors import Invalid, NormserveError
from normserve.validation import Wording, validated

_METAVARS = {
    "workers": "N|auto",
    "plans": "DIR",
    "store": "DIR_OR_URL",
    "_file": "FILE",
    "_bytes": "SIZE",
    "_budget": "SIZE",
    "_seconds": "S",
}
"""The word that stands for a setting's value in `--help`, by the setting's name or by the last word of its name."""


def load_settings(flags: dict[str, Any]) -> Settings:
    """Reads the settings. A flag overrides its environment variable."""
    wording = Wording("setting", spell=_flag_and_variable, bad_value_code="invalid_value")
    try:
        return validated(Settings, {name: value for name, value in flags.items() if value is not None}, wording)
    except Invalid as error:
        raise Invalid("; ".join(problem.message for problem in error.problems)) from None


def _flag_and_variable(setting: str) -> str:
    return f"--{setting.replace('_', '-')} (NORMSERVE_{setting.upper()})"


def serve(**flags: Any) -> None:
    """Start the server. Each flag is also a variable: --max-rank is NORMSERVE_MAX_RANK."""
    settings = load_settings(flags)
    process.prepare(settings)
    try:
        (_supervise if settings.workers > 1 else _serve_alone)(settings)
    except NormserveError as error:
        print(f"normserve: {error.detail}", file=sys.stderr)
        process.leave(1)
    process.leave(0)


# The next two functions import the server's modules late, because those load slowly and no other command needs them.


def _serve_alone(settings: Settings) -> None:
    from normserve.api.server import Server
    from normserve.api.service import Service

    Server(Service(settings)).run_until_stopped([process.listen(settings)])


def _supervise(settings: Settings) -> None:
    from normserve.api.workers.supervisor import Supervisor

    asyncio.run(Supervisor(settings, process.listen(settings)).run())


def _flag(name: str, field: Any) -> inspect.Parameter:
    flag, is_switch = "--" + name.replace("_", "-"), field.annotation is bool
    default = False if is_switch or field.default_factory or field.default in (None, "") else str(field.default)
    metavar = " " if is_switch else "N" if field.annotation is int else "TEXT"
    metavar = _METAVARS.get(name) or _METAVARS.get(name[name.rfind("_") :], metavar)
    option = typer.Option(None, flag, help=field.description, show_default=default, metavar=metavar)
    annotation = bool | None if is_switch else str | None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)


serve.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [_flag(name, field) for name, field in Settings.model_fields.items() if field.description]
)
