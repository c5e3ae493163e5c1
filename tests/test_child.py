import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from normserve import child
from normserve.child import ChildLimits
from normserve.errors import Malformed
from normserve.models.formats import format_of
from tests.servers import wait_for


def alone(work):
    return [work()]


def call(work, limits=ChildLimits()):  # noqa: B008 (frozen)
    [result] = child.stream(partial(alone, work), limits, 0)
    return result


def test_the_result_comes_from_another_process():
    assert call(os.getpid) not in (None, os.getpid())


def test_what_the_work_prints_does_not_spoil_the_answer():
    assert call(partial(os.write, 1, b"noise\n")) == 6


def test_our_errors_are_raised_in_the_parent(tmp_path):
    (tmp_path / "empty").touch()
    with pytest.raises(Malformed, match="empty"):
        call(partial(format_of, tmp_path / "empty"))


@pytest.mark.parametrize(
    ("work", "limits", "message"),
    [
        (partial(time.sleep, 60), ChildLimits(seconds=0.3), "took more than 0.3 s"),
        (partial(signal.raise_signal, signal.SIGSEGV), ChildLimits(), "crashed"),
        pytest.param(
            partial(bytearray, 2**31),
            ChildLimits(memory=2**30),
            "may use 1.0 GiB at most",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="memory is limited on Linux only"),
        ),
    ],
)
def test_a_child_that_misbehaves_is_stopped(work, limits, message):
    before = psutil.Process().children()
    with pytest.raises(child.Stopped, match=message):
        call(work, limits)
    assert psutil.Process().children() == before


def fork_and_crash(parent):
    if forked := os.fork():
        parent.send(forked)
        signal.raise_signal(signal.SIGKILL)  # A fork may inherit a driver's handler that would swallow SIGSEGV.
    time.sleep(600)


@pytest.mark.parametrize("fork", [False, True])
def test_a_crash_is_seen_and_cleaned_up_although_a_grandchild_holds_the_pipes(fork):
    with child.ChildProcess(fork_and_crash, fork=fork) as process:
        grandchild = process.receive(60)
        with pytest.raises(child.Stopped, match="crashed"):
            process.receive(60)
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: psutil.Process(grandchild).status() == psutil.STATUS_ZOMBIE)


def test_the_work_reads_nothing_from_its_standard_input():
    assert call(partial(os.read, 0, 1)) == b""


def test_a_child_ends_when_its_parent_is_killed():
    work = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    imports = "from functools import partial; from normserve import child"
    script = f"{imports}; list(child.stream(partial(exec, {work!r}), child.ChildLimits(), 0))"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as parent:
        assert psutil.pid_exists(int(parent.stderr.readline()))
        parent.kill()
        parent.communicate(timeout=30)  # the child holds the pipe open for as long as it lives


INTERRUPTED_INSIDE_POPEN = """
import subprocess, sys, time
from functools import partial
from normserve import child

class Interrupted(subprocess.Popen):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        raise KeyboardInterrupt

subprocess.Popen = Interrupted
try:
    list(child.stream(partial(time.sleep, 60), child.ChildLimits(), 0))
except KeyboardInterrupt:
    sys.exit(130)
"""


def test_a_signal_while_the_child_is_being_started_leaves_nothing(tmp_path):
    # The parent has no handle to kill it by, so the child must end by itself. Until then it holds the pipe open.
    command, environment = [sys.executable, "-c", INTERRUPTED_INSIDE_POPEN], os.environ | {"TMPDIR": str(tmp_path)}
    ended = subprocess.run(command, env=environment, capture_output=True, timeout=30)
    assert (ended.returncode, ended.stderr, os.listdir(tmp_path)) == (130, b"", [])
