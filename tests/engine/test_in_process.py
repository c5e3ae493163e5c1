"""What is particular to `Client.in_process`. tests/test_client.py checks that it also does all that an HTTP client
does.
"""

import math
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from normserve import errors
from normserve.client import Client
from tests.api.bodies import X, Y, batch_norm
from tests.servers import wait_for


@pytest.fixture(scope="module")
def client():
    with Client.in_process(backends="cpu") as opened:
        yield opened


@pytest.mark.slow
def test_it_loads_no_web_framework_opens_no_port_and_ends_by_itself(tmp_path):
    script = """if True:
        import sys, psutil
        from normserve.client import Client
        client = Client.in_process()
        assert client.run_once("activation", input=[-1, 2], activation="relu")["output"].tolist() == [0, 2]
        assert not psutil.Process().net_connections("inet")
        print(*sys.modules)"""
    variables = os.environ | {"XDG_DATA_HOME": str(tmp_path), "NORMSERVE_STORE": str(tmp_path / "plans")}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=variables, check=True)
    assert not {"fastapi", "starlette", "uvicorn"}.intersection(done.stdout.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rows", [1, 100_000])
def test_the_callers_arrays_are_never_written_and_results_are_theirs_to_keep(client, rows):
    mean = np.array([2, 6], np.float32)
    plan = client.configure("batch_normalization", **batch_norm(mean=mean))
    mean[:] = 0
    x = X.repeat(rows, 0)
    results = [client.run(plan, x)["output"], client.run_once("batch_normalization", **batch_norm(input=x))["output"]]
    for _ in range(3):
        client.run(plan, -x)["output"][:] = 7
    np.testing.assert_array_equal(x, X.repeat(rows, 0))
    assert x.flags.writeable
    for result in results:
        np.testing.assert_array_equal(result, Y.repeat(rows, 0))


def test_no_output_shares_memory_with_an_input_a_constant_or_another_output(client):
    nodes = [
        {"name": "a", "operator": "activation", "input": "x", "activation": "relu"},
        {"name": "folded", "operator": "activation", "input": "c", "activation": "abs"},
    ]
    names = ["x", "c", "folded", "a", "a:output"]
    plan = client.configure("graph", inputs={"x": {"shape": [2]}}, constants={"c": [-3]}, nodes=nodes, outputs=names)
    x = np.array([-1, 2], np.float32)
    for _ in range(2):
        outputs = client.run(plan, x)
        for name, expected in zip(names, [[-1, 2], [-3], [3], [0, 2], [0, 2]], strict=True):
            assert outputs[name].tolist() == expected
            outputs[name][:] = 9
    assert x.tolist() == [-1, 2]


def test_an_unaligned_or_read_only_array_is_accepted(client):
    x = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    plan = client.configure("batch_normalization", **batch_norm())
    np.testing.assert_array_equal(client.run(plan, x)["output"], Y)


def test_a_replaced_or_deleted_plan_is_gone_at_once(client):
    for activation, expected in (("relu", 0), ("abs", 1)):
        client.configure("activation", input={"shape": [1]}, activation=activation, name="swap", replace=True)
        assert client.run("swap", [-1])["output"] == expected
    client.delete("swap")
    with pytest.raises(errors.NotFound):
        client.run("swap", [-1])


def test_plans_are_shared_only_through_a_store(client, tmp_path):
    with (
        Client.in_process(backends=["CPU"], store=tmp_path) as one,
        Client.in_process(backends="cpu", store=str(tmp_path), read_only=True) as other,
    ):
        one.configure("activation", input={"shape": [1]}, activation="relu", name="shared")
        assert other.run("shared", [-1])["output"] == 0
        one.configure("activation", input={"shape": [1]}, activation="abs", name="shared", replace=True)
        wait_for(lambda: other.run("shared", [-1])["output"] == 1, 10)
        with pytest.raises(errors.Forbidden):
            other.delete("shared")
    with pytest.raises(errors.NotFound):
        client.plan("shared")
    with pytest.raises(errors.Unavailable, match="closed"):
        one.run("shared", [-1])


def test_threads_wait_for_room_in_the_budget():
    x = np.ones(2**21, np.float32)[::2]  # The copy that makes it contiguous counts against the budget.
    with Client.in_process(backends="cpu", memory_budget="6MiB") as client, ThreadPoolExecutor(4) as pool:
        plan = client.configure("activation", input={"shape": [-1]}, activation="relu")
        assert set(pool.map(lambda _: client.run(plan, x)["output"].sum(), range(40))) == {x.size}
        with pytest.raises(errors.TooLarge):
            client.run(plan, np.ones(2**22, np.float32)[::2])
        assert client.run(plan, np.ones(2**22, np.float32))["output"].all()  # The caller's own arrays do not count.


def test_with_no_store_nothing_is_polled_and_no_idle_thread_wakes(monkeypatch, caplog):
    monkeypatch.setattr("normserve.runtime.registry._FRESH_SECONDS", 0)
    monkeypatch.setattr("normserve.runtime.registry._WATCH_SECONDS", 0.01)
    before = set(threading.enumerate())
    with Client.in_process(backends="cpu", threads=2) as client:
        plan = client.configure("activation", input={"shape": [1]}, activation="relu")
        asked = []
        engine = client._transport._engine  # Only this engine is watched, because other tests leave theirs running.
        monkeypatch.setattr(engine.registry, "_version", lambda *_: asked.append("the store"))
        assert client.run(plan, [-1])["output"] == 0
        assert len(set(threading.enumerate()) - before) <= 10
        time.sleep(0.6)  # The watchdog looks once more after the last job.
        (device,) = engine.pool.devices
        monkeypatch.setattr(device.session.runner, "overdue", lambda: asked.append("the watchdog"))
        time.sleep(0.6)
        assert not asked
    assert not caplog.text


def test_an_infinite_deadline_is_accepted():
    with Client.in_process(backends="cpu", request_seconds=math.inf) as client:
        nodes = [
            {"name": f"n{n + 1}", "operator": "activation", "input": f"n{n}", "activation": "abs"} for n in range(20)
        ]  # so many that the run waits for another thread to bind them
        plan = client.configure("graph", inputs={"n0": {"shape": [-1]}}, nodes=nodes, outputs=["n20"])
        assert client.run(plan, [-1, 2, -3])["n20"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"thread": 1}, "did you mean 'threads'"),
        ({"port": 1}, "not a known engine setting"),
        ({"backends": "cuda"}, "cpu, opencl"),
    ],
)
def test_a_wrong_setting_is_named(settings, words):
    with pytest.raises(errors.Invalid, match=words):
        Client.in_process(**settings)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_parents_client_raises_in_a_forked_child_and_does_not_hang(client):
    if not (child := os.fork()):
        try:
            client.plans()
        except errors.Unavailable as error:
            os._exit(0 if "fork" in error.detail else 1)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_bound_weights_with_open_statistics_reserve_only_their_copies():
    fields = {"mean": {"shape": [1000]}, "var": {"shape": [1000]}, "epsilon": 1e-5, "weights_format": "OIHW"}
    with Client.in_process(backends="cpu", memory_budget="80MiB") as client:
        plan = client.configure("fuse_batch_normalization", weights=np.ones((1000, 6000), np.float32), **fields)
    assert list(plan["inputs"]) == ["mean", "var"]
