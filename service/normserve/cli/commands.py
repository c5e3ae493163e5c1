"""The list of commands."""

import sys
from typing import Annotated

import typer

from normserve.cli.check import cases, check
from normserve.cli.devices import devices
from normserve.cli.float16 import inspect, repair
from normserve.cli.fold import fold
from normserve.cli.serve import serve
from normserve.engine.settings import VERSION
from normserve.errors import NormserveError
from normserve.models.option_names import options_as_flags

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
app.command(context_settings={"allow_extra_args": True})(fold)  # it explains them itself
app.command()(check)
app.command()(cases)
app.command()(inspect)
app.command()(repair)


def run() -> None:
    try:
        with options_as_flags():
            app(prog_name="normserve")
    except NormserveError as error:
        sys.exit(f"normserve: {error.detail}")
