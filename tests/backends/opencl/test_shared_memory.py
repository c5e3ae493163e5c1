"""A device that shares the host's memory works on a job's arrays where they lie."""

import asyncio

import numpy as np
import pytest

from normserve.backends.opencl.transfers import Transfers
from normserve.tensors import raw_bytes
from tests.backends.devices import adapter, borrows
from tests.graph.nodes import bn, graph
from tests.graph.test_passes import LRN
from tests.runtime.running import open_pool, plan_of, run, submit


@pytest.fixture(scope="module")
def pool():
    device = adapter("opencl:0").open()
    if not borrows(device):
        pytest.skip("the first device has memory of its own")
    device.close()
    pool = open_pool(enabled=["cpu", "opencl"])
    yield pool
    pool.close()


@pytest.fixture
def copies(pool, monkeypatch):
    """The size of each transfer, in either direction."""
    sizes, move = [], Transfers._move
    monkeypatch.setattr(Transfers, "_move", lambda *args: (sizes.append(args[2].size), move(*args)))
    return sizes


@pytest.mark.parametrize("rows", [1, 3, 20_001])
@pytest.mark.parametrize(("offset", "copied"), [(0, False), (16, False), (4, True)])
@pytest.mark.parametrize("nodes", [[bn("y", "x")], [LRN, bn("y", LRN["name"])]], ids=["one node", "two nodes"])
def test_only_an_unaligned_input_is_copied_and_none_is_overwritten(pool, copies, nodes, offset, copied, rows):
    plan, sent = plan_of(graph(*nodes)), np.random.default_rng(0).normal(size=(rows, 2)).astype(np.float32)
    room = np.empty(sent.nbytes + 128, np.uint8)
    x = room[-room.ctypes.data % 64 + offset :][: sent.nbytes].view(np.float32).reshape(sent.shape)
    x[:] = sent
    asyncio.run(pool.prepare("opencl:0", plan, plan.schedule({"x": x})))
    copies.clear()  # Those were the trials of a structure's first use.
    result = asyncio.run(submit(pool, "opencl:0", plan, {"x": x}))
    assert copies == [sent.nbytes] * copied
    np.testing.assert_array_equal(x, sent)
    np.testing.assert_allclose(result.values["y"], run(pool, "cpu", plan, {"x": sent})["y"], rtol=1e-5, atol=1e-5)


def test_the_driver_uses_the_array_itself(pool, fresh):
    host, seen = raw_bytes(np.zeros(1000, np.float32)), np.empty(4000, np.uint8)
    buffer = fresh.borrow(host)
    buffer.read(seen)
    host[:] = 7
    buffer.read(seen)
    buffer.release()
    assert (seen == 7).all()
    assert fresh.pool.idle_bytes == 0
