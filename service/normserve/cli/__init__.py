"""The `normserve` command. This module imports little, so that `main` handles signals from the first moment."""

import os
import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        if sys.platform == "win32":
            sys.exit("normserve: the server does not run on Windows; start it in Docker or in WSL")
        # Until the server takes these over there is nothing to drain. Process 1 would ignore them by default.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: os._exit(0))
    else:
        # Unwind as for Ctrl-C, so that no half-written file is left.
        signal.signal(signal.SIGTERM, signal.default_int_handler)

    from normserve.cli.commands import run

    run()
