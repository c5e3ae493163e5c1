"""The server with no cycle collector. While the file $GATE exists, each queued run adds a byte to it and waits."""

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
