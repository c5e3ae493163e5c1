"""Requests made from the OpenAPI document get no 500, and no reply that it does not describe."""

import os
import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory

import pytest

from tests.servers import Server

pytest.importorskip("schemathesis")
pytestmark = pytest.mark.slow

CONFIG = """
[checks.not_a_server_error]
expected-statuses = ["2xx", "4xx", "503"]  # 503: the request names a device that is absent
"""
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]


@pytest.fixture
def shared_key():
    memory = SharedMemory(create=True, size=4096)
    yield memory.name
    memory.close()
    memory.unlink()


def test_the_whole_document(tmp_path, shared_key, request):
    from tests.api import schemathesis_hooks as hooks

    at_length = request.config.getoption("hypothesis_profile") == "fuzz"
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with Server("--shared-memory") as server:
        hooks.configure_example(server.url)
        options = {
            "--checks": ",".join(CHECKS),
            "--phases": "examples,coverage,fuzzing,stateful" if at_length else "examples,fuzzing",
            "--max-examples": 50 if at_length else 5,
            "--seed": 1,
            "--generation-database": "none",
            "--suppress-health-check": "all",
            "--request-timeout": 60,
            "--max-redirects": 0,
        }
        result = subprocess.run(
            [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--no-shrink"]
            + [f"{name}={value}" for name, value in options.items()],
            env=os.environ | {"SCHEMATHESIS_HOOKS": hooks.__file__, "SHARED_MEMORY_KEY": shared_key, "NO_PROXY": "*"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=3600 if at_length else 600,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Traceback" not in server.log
        for route in ("/v1/plans/{id}/run", "/v2/models/{id}/infer", "/v1/graphs/run"):
            assert server.metric(f'normserve_requests_total{{method="POST",route="{route}",status="200"}}')
