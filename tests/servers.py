"""Real servers on loopback, for tests and benchmarks."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

DEFAULTS = {"NORMSERVE_PORT": "0", "NORMSERVE_BACKENDS": "cpu", "NORMSERVE_DRAIN_DELAY_SECONDS": "0"}


def wait_for(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{what} did not come about in {seconds} s")
        time.sleep(0.02)
    return value


def metric(http, name):
    """The sum of the samples whose line starts with `name`."""
    lines = http.get("/metrics").text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))


class Server:
    """`normserve serve` in a process of its own, on a free port, and on the CPU alone unless flags say otherwise."""

    def __init__(self, *flags, store=None, env=None, command=(sys.executable, "-m", "normserve"), wait=True):
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # a worker may still write
        self.store = store or Path(self._folder.name, "plans")
        self._log = Path(self._folder.name, "log")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("NORMSERVE_")}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--store", str(self.store), *map(str, flags)],
                env=inherited | DEFAULTS | (env or {}),
                stdout=log,
                stderr=log,
            )
        self.http = None
        try:
            self.port = int(self._await(lambda: re.search(r"listens on http://\S+:(\d+)", self.log))[1])
            self.url = f"http://127.0.0.1:{self.port}"
            self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
            if wait:
                self._await(lambda: self.http.get("/readyz").status_code == 200)
        except BaseException:
            self.close()
            raise

    def _await(self, condition):
        def met():
            try:
                if self.process.poll() is None:
                    return condition()
            except httpx.TransportError:
                return False
            raise RuntimeError(f"the server ended with code {self.process.returncode}:\n{self.log}")

        return wait_for(met, 180, "the server's start")

    @property
    def log(self):
        return self._log.read_text()

    def processes(self):
        """Its own process, and then its workers."""
        process = psutil.Process(self.process.pid)
        return [process, *(process.children() if "Worker 0 is process" in self.log else [])]

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def metric(self, name):
        return metric(self.http, name)

    def close(self):
        if self.http:
            self.http.close()
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
