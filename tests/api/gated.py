"""Runs the server with the garbage collector off, and with a gate that lets a test hold runs back.

While the file named by $GATE exists, each queued run appends a byte to it and then waits.
"""

import gc
import os
import threading
import time
from pathlib import Path

from normserve.cli import main
from normserve.runtime.devices.session import Session


def run_when_open(session, job, launches, run=Session.run):
    gate = Path(os.environ["GATE"])
    if gate.is_file() and threading.current_thread() is not threading.main_thread():
        with gate.open("ab") as file:
            file.write(b".")
        while gate.exists():
            time.sleep(0.01)
    return run(session, job, launches)


if __name__ == "__main__":
    gc.disable()
    Session.run = run_when_open
    main()
