import pytest

from normserve.backends import BACKENDS
from tests.backends.devices import adapter
from tests.marks import quick_if
from tests.runtime.running import open_pool, run


@pytest.fixture(scope="session", params=quick_if(lambda backend: backend == "cpu", BACKENDS))
def execute(request):
    """Runs a plan on each back end in turn."""
    adapter(f"{request.param}:0")
    pool = open_pool(enabled=[request.param])
    yield lambda plan, **inputs: run(pool, request.param, plan, inputs)
    pool.close()
