import os
import signal

import pytest
from hypothesis import settings

from tests import marks
from tests.servers import DEFAULTS, Server

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.register_profile("fuzz", deadline=None, database=None, max_examples=2_500)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the tests that are marked slow too")


def pytest_configure(config):
    marks.with_slow = config.getoption("--all")
    # A shell's background job ignores SIGINT, and nohup ignores SIGHUP. Child processes would inherit that, so the
    # tests that send those signals would fail. A handler, unlike SIG_IGN, is not inherited.
    for number, handler in ((signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, lambda *_: None)):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, handler)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def server():
    """One server with default limits on the CPU, shared by all tests: give plans names of your own."""
    with Server() as running:
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture(scope="session")
def http():
    """A client of one app in this process, shared likewise."""
    from tests.apps import App  # the tests of the kernels run where FastAPI is not installed too

    with App() as app:
        yield app.http


@pytest.fixture(params=[1, pytest.param(2, marks=pytest.mark.slow)], ids=["alone", "workers"])
def any_workers(request, monkeypatch):
    """The servers that the test starts are one process each, and then have several workers."""
    monkeypatch.setitem(DEFAULTS, "NORMSERVE_WORKERS", str(request.param))
