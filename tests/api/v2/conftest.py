import os
import secrets
from pathlib import Path

import pytest

from tests.api.v2 import models
from tests.apps import App
from tests.servers import Server


@pytest.fixture(scope="session")
def v2_server():
    with Server("--shared-memory") as running:
        models.configure(running.http)
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture(scope="session")
def v2_app():
    with App(shared_memory=True) as app:
        models.configure(app.http)
        yield app


@pytest.fixture
def v2(request):
    """A client of the real server if the test uses that too, and else of the app in this process."""
    return request.getfixturevalue("v2_server" if "v2_server" in request.fixturenames else "v2_app").http


@pytest.fixture
def shared_object(v2):
    """A path for a POSIX shared memory object. All whose names start like it are removed afterwards."""
    folder, name = Path("/dev/shm"), f"normserve-test-{secrets.token_hex(8)}"
    if not os.access(folder, os.W_OK):
        pytest.skip("there is no /dev/shm to write to")
    yield folder / name
    for path in folder.glob(f"{name}*"):
        path.unlink()
    assert v2.post("/v2/systemsharedmemory/unregister").status_code == 200
