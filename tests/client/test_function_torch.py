"""Functions and runs on PyTorch's tensors."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from normserve import errors
from normserve.backends.cpu.openmp import Team
from normserve.client import Client
from tests.client import plans
from tests.client.plans import CHANNELS, configure, noise
from tests.client.test_function import TWICE, OnlyDLPack

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def test_pytorch_is_never_imported_first():
    script = """if True:
        import sys, numpy
        from normserve.client import Client
        client = Client.in_process(backends="cpu")
        function = client.function(client.configure("activation", input={"shape": [1]}, activation="relu"))
        for _ in range(2):
            function(numpy.ones(1, "float32"))
        assert not {"torch", "pyopencl"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("side", [3, 100])
@pytest.mark.parametrize("order", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_tensor_comes_back_as_pytorch_would_give_it(torch, either, dtype, order, side):
    dtype, order = getattr(torch, dtype), getattr(torch, order)
    norm = torch.nn.GroupNorm(2, CHANNELS, dtype=dtype)
    torch.nn.init.normal_(norm.weight)
    data = {"shape": [-1, CHANNELS, -1, -1], "dtype": dtype}
    plan = either.configure("group_normalization", input=data, gamma=norm.weight, groups=2, epsilon=norm.eps)
    x = torch.from_numpy(noise(2, CHANNELS, side, side)).to(dtype, memory_format=order)
    function, expected = either.function(plan), norm.float()(x.float()).to(dtype)
    for _ in TWICE:
        own = x.clone()
        assert function(own, out=own) is own
        for result in function(x), function(torch.nn.Parameter(x)), own:
            assert type(result) is torch.Tensor
            assert not result.requires_grad
            assert result.stride() == x.stride()
            torch.testing.assert_close(result, expected)
        from_run = either.run(plan, x)["output"]
        assert type(from_run) is np.ndarray
        np.testing.assert_array_equal(from_run.astype(np.float32), own.float().numpy())


def test_tensors_give_the_bits_of_numpy_arrays_on_any_number_of_pytorchs_threads(torch, local):
    function, x = local.function(configure(local, "group_normalization", groups=1)), noise(1, CHANNELS, 200, 201)
    expected, before = function(x).tobytes(), torch.get_num_threads()
    try:
        for threads in 1, 2, 5:
            torch.set_num_threads(threads)
            with ThreadPoolExecutor(3) as callers:
                results = callers.map(lambda _: function(torch.from_numpy(x)).numpy().tobytes(), range(12))
                assert set(results) == {expected}
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_our_own_workers_sleep_while_pytorchs_threads_spin(torch, monkeypatch):
    before, threads = set(threading.enumerate()), torch.get_num_threads()
    torch.set_num_threads(2)
    with Client.in_process(backends="cpu", threads=2) as client:
        (worker,) = [thread for thread in set(threading.enumerate()) - before if thread.name == "cpu-1"]
        function, x = client.function(configure(client, "activation")), torch.ones(1, CHANNELS, 200, 200)

        def wakes_during(x):
            def sleeps():
                with open(f"/proc/self/task/{worker.native_id}/status") as status:
                    return next(int(line.split()[1]) for line in status if line.startswith("voluntary"))

            start = sleeps()
            for _ in range(10):
                function(x)
                threading.Event().wait(0.05)
            return sleeps() - start

        for is_spinning, on_ours in (True, []), (False, ["tensor", "array"]), (None, ["array"]):
            monkeypatch.setattr(Team, "is_spinning", lambda _, answer=is_spinning: answer)
            assert [kind for kind, data in (("tensor", x), ("array", x.numpy())) if wakes_during(data) > 2] == on_ours
    torch.set_num_threads(threads)


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it needs Linux and two cores")
@pytest.mark.parametrize(("policy", "spins"), [("active", True), ("passive", False)])
def test_pytorchs_threads_are_seen_to_spin_and_watching_them_does_not_hang_a_fork(torch, policy, spins):
    script = """if True:
        import os, signal, time, torch
        from normserve.backends.cpu.openmp import team_of
        torch.set_num_threads(2)
        team, cores = team_of(torch._C.__file__), sorted(os.sched_getaffinity(0))
        for _ in range(2):
            team.is_spinning()
            for task in map(int, os.listdir("/proc/self/task")):  # A thread spins only on a processor of its own.
                os.sched_setaffinity(task, {cores[task == os.getpid()]})
            time.sleep(0.2)
            print(any(time.sleep(0.002) or team.is_spinning() for _ in range(300)), flush=True)
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(bool(team.is_spinning()) or torch.ones(10**6).sum().item() != 10**6)
            assert os.waitpid(child, 0)[1] == 0
            team.is_spinning()  # It finds that the threads have ended."""
    variables = os.environ | {"OMP_WAIT_POLICY": policy}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, env=variables)
    assert done.stdout.split() == [str(spins)] * 2


def test_several_outputs_and_another_output_dtype(torch, either):
    x = torch.from_numpy(noise(3, CHANNELS))
    added = either.function(plans.add_and_norm(either))
    narrowed = either.configure("activation", input={"shape": [-1, -1]}, activation="abs", output_dtype=torch.bfloat16)
    narrowed = either.function(narrowed)
    for _ in TWICE:
        assert torch.equal(added(x, residual=x)["sum"], 2 * x)
        assert torch.equal(narrowed(x), x.abs().bfloat16())


def test_bfloat16_comes_through_dlpack(torch, either):
    plan = either.configure("activation", input={"shape": [-1], "dtype": "bfloat16"}, activation="abs")
    x = torch.tensor([-1.5, 2], dtype=torch.bfloat16)
    result = either.function(plan)(OnlyDLPack(x))
    assert (type(result), result.dtype.name, result.tolist()) == (np.ndarray, "bfloat16", [1.5, 2])


def test_autograd_notices_that_out_has_changed(torch, either):
    function = either.function(either.configure("activation", input={"shape": [-1]}, activation="abs"))
    for _ in TWICE:
        saved, weight = -torch.ones(3), torch.ones(3, requires_grad=True)
        loss = (saved * weight).sum()
        function(saved, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.inference_mode():
            assert function(own := -torch.ones(3), out=own).tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_whose_values_are_not_plainly_in_memory_is_never_misread(torch, either):
    function = either.function(either.configure("activation", input={"shape": [-1]}, activation="relu"))
    x = torch.tensor([-1.0, 2])
    for _ in TWICE:
        assert function(x).tolist() == [0, 2]
        assert function(torch._neg_view(x)).tolist() == [1, 0]
    for call, words in (
        (lambda: function(x.to("meta")), r"torch.Tensor on the device meta; move it with \.cpu"),
        (lambda: function(x.to_sparse()), "dense tensor"),
        (lambda: function(x, out=torch._neg_view(x.clone())), "read-only"),
        (lambda: function(x, out=torch.zeros(1).expand(2)), "memory order"),
        (lambda: torch.jit.trace(lambda x: function(x), x), "being traced"),
        (lambda: torch.vmap(function)(x[None]), "dense tensor"),
        (lambda: either.configure("l2_normalization", input=x.to("meta")), "input is a torch.Tensor on the device"),
    ):
        with pytest.raises(errors.Invalid, match=words):
            call()


@pytest.mark.parametrize("offset", [0, 2])
def test_a_tensor_whose_storage_has_been_freed_is_refused(torch, either, offset):
    """Sharded training frees the storage of parameters, and keeps their tensors."""
    function = either.function(either.configure("activation", input={"shape": [-1]}, activation="relu"))
    x, freed = torch.ones(2), torch.ones(4)[offset : offset + 2]
    freed.untyped_storage().resize_(0)
    for _ in TWICE:
        for call in lambda: function(freed), lambda: function(x, out=freed):
            with pytest.raises(errors.Invalid, match="no memory of its own"):
                call()
        assert function(x).tolist() == function(x, out=x.clone()).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_tracers_are_refused_but_a_mode_that_only_watches_is_not(torch, either):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    function = either.function(either.configure("activation", input={"shape": [-1]}, activation="relu"))
    x = torch.tensor([-1.0, 2])
    for _ in TWICE:
        with FlopCounterMode(display=False):
            assert function(x).tolist() == [0, 2]
        with pytest.raises(errors.Invalid, match="no memory of its own"):
            torch.func.functionalize(function)(x)
        with pytest.raises(errors.Invalid, match="being traced"):
            make_fx(lambda x: function(x))(x)
        with pytest.raises(errors.Invalid, match="being traced"), FakeTensorMode(allow_non_fake_inputs=True):
            function(x)
        assert function(x).tolist() == [0, 2]
