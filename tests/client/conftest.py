import pytest

from normserve.client import Client


@pytest.fixture(scope="module")
def remote(server):
    with Client(server.url) as opened:
        yield opened


@pytest.fixture(scope="module")
def local(remote):
    """It has the server's number of threads, on which the last bits of a statistic may depend."""
    with Client.in_process(backends="cpu", threads=remote.info()["threads"]) as opened:
        yield opened


@pytest.fixture(params=["remote", "local"])
def either(request):
    return request.getfixturevalue(request.param)
