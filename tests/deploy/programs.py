"""Outside programs, each found on PATH and run on loopback. A test that lacks one is skipped."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.servers import wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def output_of(name, *arguments, **options):
    """Run a program and return its output. A warning counts as a failure."""
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def daemon(port, name, *arguments):
    """The program's process, once it listens on `port`."""

    def listens():
        assert process.poll() is None, Path(log.name).read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([program(name), *map(str, arguments)], stdout=log, stderr=log) as process,
    ):
        try:
            wait_for(listens, 120, f"{name}'s start")
            yield process
        finally:
            process.kill()
