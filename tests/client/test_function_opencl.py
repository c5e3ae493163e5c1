"""Functions on `pyopencl.array.Array`, in a context and on a queue that the test makes, as a user would."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from normserve import errors
from normserve.client import Client
from tests.backends.devices import callers_queue
from tests.client import plans
from tests.client.plans import CHANNELS, assert_same_bits, configure, noise
from tests.marks import quick_if

cl = pytest.importorskip("pyopencl")
cl_array = pytest.importorskip("pyopencl.array")
TWICE = range(2)


@pytest.fixture(scope="module")
def queue():
    return callers_queue()


@pytest.fixture(scope="module")
def client(queue):
    with Client.in_process(backends="cpu,opencl", request_seconds=300) as opened:
        yield opened


@pytest.fixture(scope="module")
def absolute(client):
    return client.function(client.configure("activation", input={"shape": [-1]}, activation="abs"))


@pytest.mark.parametrize("operator", quick_if(lambda name: name.startswith(("batch", "local")), plans.ALL))
def test_results_are_those_of_the_same_device_bit_for_bit(client, queue, operator):
    plan, x = configure(client, operator), noise(3, CHANNELS, 7, 5)
    function, expected = client.function(plan), client.run(plan, x, device="opencl:0")["output"]
    for _ in TWICE:
        array, own, out = (cl_array.to_device(queue, x) for _ in range(3))
        result = function(array)
        assert (type(result), result.queue, result.context) == (cl_array.Array, queue, queue.context)
        assert function(own, out=own) is own
        assert client.run(plan, array, out=out)["output"] is out
        for each in result, own, out:
            assert_same_bits(each.get(), expected)
        assert_same_bits(array.get(), x)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rows_that_need_several_dispatches_and_half_types(client, queue, dtype):
    plan = client.configure("layer_normalization", input={"shape": [-1, -1], "dtype": dtype}, epsilon=1e-5)
    x, function = noise(2, 100_003, dtype=dtype), client.function(plan)
    for _ in TWICE:
        result = function(cl_array.to_device(queue, x.view(np.uint16)).view(dtype)).view(np.uint16).get()
        assert_same_bits(result.view(dtype), client.run(plan, x, device="opencl:0")["output"])


def test_a_call_does_not_wait_and_follows_the_arrays_events(absolute, queue):
    x, other_queue = cl_array.zeros(queue, 100, np.float32), cl.CommandQueue(queue.context)
    out = cl_array.empty_like(x)
    absolute(x), absolute(x, out=out), queue.finish()
    gate, source = cl.UserEvent(queue.context), cl_array.to_device(queue, np.full(100, -3, np.float32))
    x.add_event(cl.enqueue_copy(other_queue, x.data, source.data, wait_for=[gate]))
    try:
        results = [absolute(x), *(absolute(x, out=out) for _ in range(20))]
        assert all(result.events[-1].command_execution_status > 0 for result in results)
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
        other_queue.flush()
    assert all((result.get(other_queue) == 3).all() for result in results)


def test_a_channels_last_view_comes_back_channels_last(client, queue):
    x = noise(2, 5, 3, CHANNELS)
    expected = client.run(configure(client, "batch_normalization", layout="NHWC"), x, device="opencl:0")["output"]
    function, view = client.function(configure(client, "batch_normalization")), cl_array.to_device(queue, x)
    view = view.transpose((0, 3, 1, 2))
    for result in function(view), function(view, out=view):
        assert (result.shape, result.strides) == (view.shape, view.strides)
        assert_same_bits(result.transpose((0, 2, 3, 1)).get(), expected)


def test_slices_an_allocator_and_an_empty_array(absolute, queue):
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    x, pool = noise(50), MemoryPool(ImmediateAllocator(queue))
    array = cl_array.to_device(queue, x, allocator=pool)
    result = absolute(array[3:20])
    assert (result.allocator, pool.active_blocks) == (pool, 2)
    assert_same_bits(result.get(), np.abs(x[3:20]))
    absolute(array[:7], out=array[41:48])
    assert_same_bits(array.get(), np.concatenate([x[:41], np.abs(x[:7]), x[48:]]))
    assert absolute(cl_array.empty(queue, 0, np.float32)).shape == (0,)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a", "b", "x"])
def test_a_graph_can_write_any_output_over_its_input(client, queue, name):
    plan, x = plans.branching_graph(client), noise(4, CHANNELS)
    own = cl_array.to_device(queue, x)
    results = client.function(plan)(own, out={name: own})
    assert results[name] is own
    for key, expected in client.run(plan, x, device="opencl:0").items():
        assert_same_bits(results[key].get(), expected)


@pytest.mark.slow
def test_a_residual_and_a_parameter_from_the_host(client, queue):
    rows, x, gamma = {"shape": [-1, CHANNELS]}, noise(4, CHANNELS), noise(CHANNELS)
    plan = client.configure("rms_normalization", input=rows, residual=rows, gamma={"shape": [CHANNELS]}, epsilon=1e-6)
    function, array = client.function(plan), cl_array.to_device(queue, x)
    for scale in 1, 2:
        expected = client.run(plan, {"input": x, "residual": x, "gamma": scale * gamma}, device="opencl:0")
        for name, result in function(input=array, residual=array, gamma=scale * gamma).items():
            assert_same_bits(result.get(), expected[name])
    with pytest.raises(errors.Invalid, match="bind it or pass a NumPy array"):
        function(input=array, residual=array, gamma=cl_array.to_device(queue, gamma))


def test_threads_share_a_function_on_queues_of_their_own(absolute, queue):
    def run(index):
        x = cl_array.to_device(cl.CommandQueue(queue.context), np.full(100, -index, np.float32))
        return set(absolute(x[1:]).get())

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, range(40))) == [{index} for index in range(40)]


def test_what_cannot_run_is_refused_and_nothing_is_written(client, remote, absolute, queue):
    host = -np.ones(16, np.float32)
    x, foreign = cl_array.to_device(queue, host), cl_array.to_device(callers_queue(), host)
    read_only = cl_array.Array(queue, 16, np.float32, data=cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, 64))
    fields = {"input": {"shape": [-1]}, "activation": "abs"}
    plan, wide = (
        client.configure("activation", **fields | more) for more in ({}, {"input": {"shape": [-1], "dtype": "float64"}})
    )
    absolute(x[:8], out=x.copy()[8:])
    for call, words in (
        (lambda: absolute(x[:8], out=x[4:12]), "overlaps part of input"),
        (lambda: absolute(x, out=x[:8]), "has the shape"),
        (lambda: absolute(x, out=x.view(np.int32)), "is int32"),
        (lambda: absolute(x, out=read_only), "read-only"),
        (lambda: absolute(x, out=host), "must be a pyopencl Array"),
        (lambda: absolute(host, out=x), r"\.get\(\)"),
        (lambda: absolute(x, out=foreign), "another context"),
        (lambda: absolute(x[::2]), "contiguous"),
        (lambda: absolute(x.with_queue(None)), "no queue"),
        (lambda: absolute(x.view(np.int32)), "int32; convert it"),
        (lambda: client.run(wide, x.view(np.float64)), "float64 runs on cpu"),
        (lambda: client.run(plan, x, verify=True), "verify"),
        (lambda: client.function(plan, device="cpu")(x), "its own queue"),
        (lambda: remote.function(remote.configure("activation", **fields))(x), "in-process run"),
    ):
        with pytest.raises(errors.Invalid, match=words):
            call()
    assert_same_bits(x.get(), host)
    assert (host == -1).all()


def test_an_interrupt_leaves_numpys_warnings_on(client, queue, monkeypatch):
    plan = client.configure("rms_normalization", input={"shape": [-1, 4]}, gamma={"shape": [4]}, epsilon=1e-6)
    function, x, before = client.function(plan), cl_array.to_device(queue, noise(2, 4)), np.geterr()
    function(x, gamma=noise(4)).finish()

    def interrupted(*_):
        raise KeyboardInterrupt

    with np.errstate(), monkeypatch.context() as patch:
        patch.setattr(np.errstate, "__exit__", interrupted)
        with pytest.raises(KeyboardInterrupt):
            function(x, gamma=noise(4))
        assert np.geterr() == before
