"""The list of commands."""

import sys
from typing import Annotated

import typer

from normserve.cli.check import cases, check
from normserve.cli.devices import devices
from normserve.cli.models import fold, inspect, repair
from normserve.cli.run import run as run_command
from normserve.cli.serve import serve
from normserve.engine.settings import VERSION
from normserve.errors import NormserveError

app = typer.Typer(
    help="Normalization layers of neural networks, as a service.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"normserve {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


app.command()(serve)
app.command()(devices)
# Extra words are let through, because `with_flags` refuses them with a clearer message than Typer's.
for _command in (run_command, fold, check, cases, inspect, repair):
    app.command(context_settings={"allow_extra_args": True})(_command)


def run() -> None:
    try:
        app(prog_name="normserve")
    except NormserveError as error:  # Only `serve` and `devices` let one through, for a bad setting.
        sys.exit(f"normserve: {error.detail}")
