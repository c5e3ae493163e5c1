"""`normserve serve`, with a flag for each setting."""

import gc
import inspect
import os
import sys
from typing import Any, NoReturn

import typer
from pydantic import ValidationError

from normserve.api.settings import Settings
from normserve.errors import Invalid, NormserveError

_METAVARS = {
    "plans": "DIR",
    "store": "DIR_OR_URL",
    "_file": "FILE",
    "_bytes": "SIZE",
    "_budget": "SIZE",
    "_seconds": "S",
}
"""By a setting's name or its last word."""


def load_settings(flags: dict[str, Any]) -> Settings:
    """Flags come before variables."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        faults = []
        for detail in error.errors():
            names = [f"--{name}".replace("_", "-") + f" (NORMSERVE_{name})".upper() for name in detail["loc"][:1]]
            faults.append(": ".join([*names, detail["msg"].removeprefix("Value error, ")]))
        raise Invalid("; ".join(faults)) from None


def serve(**flags: Any) -> None:
    """Start the server. Each flag is also a variable: --max-rank is NORMSERVE_MAX_RANK."""
    gc.set_threshold(10_000)  # At the usual 700, the collector takes half the time of parsing JSON of many lists.
    sys.setswitchinterval(0.001)  # The event loop waits this long for a thread that parses, several times a request.
    # The other commands do without these, and they take a while to load.
    from normserve.api import logs
    from normserve.api.server import Server
    from normserve.api.service import Service

    settings = load_settings(flags)
    logs.configure(settings.log_format, settings.log_level)
    try:
        Server(Service(settings)).run_until_stopped()
    except NormserveError as error:
        print(f"normserve: {error.detail}", file=sys.stderr)
        leave(1)
    leave(0)


def leave(code: int) -> NoReturn:
    """Exit without unloading the drivers, in which a thread may still be compiling, or be stuck."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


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
