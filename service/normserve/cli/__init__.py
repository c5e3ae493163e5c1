"""The `normserve` command. This module imports little, so that `main` handles signals from the first moment."""

import atexit
import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from normserve.memory_errors import is_out_of_memory, prepare_for_memory_limit
from normserve.pipeline import ExitCode

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def main() -> None:
    if serves := sys.argv[1:2] == ["serve"]:
        if sys.platform == "win32":
            sys.exit("normserve: the server does not run on Windows; start it in Docker or in WSL")
        # Until the server takes these over there is nothing to drain. Process 1 would ignore them by default.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: os._exit(0))
    else:
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP, and that must hold.
                signal.signal(number, _unwind)

    try:
        if not serves:
            prepare_for_memory_limit()
        if sys.argv[1:2] == ["run"]:
            _run_alone()
        from normserve.cli.commands import run

        run()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        # Python would exit with 1, which here means that a kernel or a model failed its check.
        with suppress(OSError):
            if is_out_of_memory(error):
                print("normserve: out of memory; allow the command more, as with a higher ulimit -v", file=sys.stderr)
            else:
                traceback.print_exc()
        sys.exit(ExitCode.COULD_NOT_RUN)
    finally:
        _drop_unwritable_text()


def _drop_unwritable_text() -> None:
    """Python flushes stdout and stderr as it exits, and if that fails, it changes the exit code to 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            if stream and not stream.closed:
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run_alone() -> NoReturn:
    """Starts `normserve run` without loading the other commands, since a script may call it for each of many files."""
    # Most of its time goes into imports. Searching their objects for cycles, now or at exit, would add a quarter.
    gc.disable()
    atexit.register(gc.freeze)
    import typer

    from normserve.cli.run import run

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(run)
    sys.exit(app(sys.argv[2:], prog_name="normserve run"))


def _unwind(*_: object) -> None:
    """Ends the command as Ctrl-C does, so that it removes its scratch folders on the way out."""
    signal.signal(getattr(signal, "SIGHUP", signal.SIGTERM), signal.SIG_IGN)  # A closing terminal sends it twice.
    raise KeyboardInterrupt
