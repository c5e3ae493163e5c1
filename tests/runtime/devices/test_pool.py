import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from normserve import backends
from normserve.backends.base import CompileError, DeviceFault, OutOfDeviceMemory
from normserve.errors import Busy, Unavailable, Unsupported
from normserve.runtime.devices.costs import Costs
from normserve.runtime.devices.execution import Job
from normserve.runtime.devices.managed import Timeouts
from normserve.runtime.memory import Reservation
from normserve.runtime.schedule import Schedule
from tests.graph.nodes import act, bn, graph
from tests.graph.test_passes import LRN
from tests.runtime.flaky import Script
from tests.runtime.running import MEMORY, open_pool, plan_of, submit
from tests.servers import wait_for

X = np.tile(np.float32([[-3, -3], [5, 2]]), (50, 1))
Y = np.tile(np.float32([[-2, -2], [2, 3]]), (50, 1))
PLAN = plan_of(graph(bn("y", "x")))
STEPS = ["compile", "allocate", "upload", "launch", "finish", "download"]


@pytest.fixture
def make_pool():
    """A pool with the real CPU and one fake GPU for each script."""
    pools, all_scripts = [], []

    def make(*scripts, cpu=True, timeouts=None, **options):
        def discover(backend, threads):
            return backends.discover(backend, threads) if backend == "cpu" else [s.adapter for s in scripts]

        enabled = ["cpu", "opencl"] if cpu else ["opencl"]
        pool = open_pool(enabled=enabled, discover=discover, timeouts=timeouts or Timeouts(first_retry=60), **options)
        pools.append(pool)
        all_scripts.extend(scripts)
        return pool

    yield make
    for script in all_scripts:
        script.released.set()
    for pool in pools:
        pool.close()
    wait_for(lambda: MEMORY.reserved == 0, what="the budget's return")


def managed(pool, name):
    return next(device for device in pool.devices if device.name == name)


async def where(pool, selector, plan=PLAN):
    """Runs a job, checks its result, and returns the name of the device that ran it."""
    result = await submit(pool, selector, plan, {"x": X.copy()})
    np.testing.assert_array_equal(result.values["y"], Y)
    return result.device


def runs_on(pool, selector):
    return asyncio.run(where(pool, selector))


def favour_the_gpu(pool, *, compiled=True):
    if compiled:
        runs_on(pool, "opencl:0")
    managed(pool, "cpu:0").costs = Costs(fixed=100)


@pytest.mark.parametrize("error", [DeviceFault, RuntimeError])
@pytest.mark.parametrize("step", STEPS)
def test_a_job_that_named_a_failing_device_is_refused_and_the_device_is_down(make_pool, step, error):
    pool = make_pool(script := Script())
    script.fail(step, error)
    for _ in range(2):
        with pytest.raises(Unavailable, match=f"opencl:0 is down: .*injected at {step}"):
            runs_on(pool, "opencl:0")
    assert managed(pool, "opencl:0").describe()["state"] == "down"
    assert runs_on(pool, "auto") == "cpu:0"


@pytest.mark.parametrize("step", STEPS[1:])
def test_an_auto_job_moves_with_its_input_intact(make_pool, step):
    pool = make_pool(script := Script())
    favour_the_gpu(pool)
    assert runs_on(pool, "auto") == "opencl:0"
    script.fail(step)
    assert runs_on(pool, "auto") == "cpu:0"
    assert step not in script.actions


@pytest.mark.parametrize("step", STEPS)
def test_a_job_for_a_back_end_moves_to_its_other_device(make_pool, step):
    pool = make_pool(script := Script(), Script())
    script.fail(step)
    assert runs_on(pool, "opencl") == "opencl:1"


@pytest.mark.parametrize("step", ["upload", "launch", "download"])
def test_a_hung_device_does_not_block_queued_jobs_other_devices_or_shutdown(make_pool, step):
    pool = make_pool(script := Script(), timeouts=Timeouts(job=1, first_retry=60))
    favour_the_gpu(pool)
    stuck = script.hang(step)
    script.hang("close")

    async def traffic():
        jobs = [asyncio.create_task(where(pool, selector)) for selector in ("auto", "auto", "opencl", "auto")]
        await asyncio.to_thread(stuck.wait)
        assert await where(pool, "cpu") == "cpu:0"
        return await asyncio.gather(*jobs, return_exceptions=True)

    first, second, named, last = asyncio.run(traffic())
    assert first == second == last == "cpu:0"
    assert isinstance(named, Unavailable)
    assert "hung" in named.detail
    wait_for(lambda: managed(pool, "opencl:0").faults == 1)
    assert pool.close(30)


def test_a_compile_that_hangs_is_a_fault_too(make_pool):
    pool = make_pool(script := Script())
    pool._timeouts = Timeouts(compile=0)
    script.hang("compile")
    with pytest.raises(Unavailable, match="hung"):
        runs_on(pool, "opencl")


def test_a_failed_device_is_reopened_after_growing_pauses(make_pool, caplog):
    pool = make_pool(script := Script(), timeouts=Timeouts(first_retry=0.01))
    script.fail("open", times=3)
    script.fail("launch")
    with pytest.raises(Unavailable):
        runs_on(pool, "opencl")
    wait_for(lambda: managed(pool, "opencl:0").state == "ready")
    assert runs_on(pool, "opencl") == "opencl:0"
    assert [record.args[1] for record in caplog.records if record.levelname == "ERROR"] == [0.01, 0.02, 0.04, 0.08]


def test_a_device_that_gives_wrong_answers_never_serves(make_pool):
    script = Script()
    script.wrong = ["float32"]
    with pytest.raises(Unavailable, match="known-answer check"):
        runs_on(make_pool(script), "opencl")


@pytest.mark.parametrize(("failures", "state"), [(1, "ready"), (3, "down")])
def test_a_device_serves_unless_none_of_its_self_test_compiles(make_pool, failures, state):
    script = Script()
    script.fail("compile", CompileError, times=failures)
    assert managed(make_pool(script), "opencl:0").state == state


def test_a_lack_of_device_memory_frees_the_caches_and_is_no_fault(make_pool):
    pool = make_pool(script := Script())
    favour_the_gpu(pool)
    script.fail("allocate", OutOfDeviceMemory)
    assert runs_on(pool, "opencl") == "opencl:0"
    assert script.calls["trim"] == 1

    script.fail("allocate", OutOfDeviceMemory, times=4)
    with pytest.raises(Busy, match="out of memory"):
        runs_on(pool, "opencl")
    assert runs_on(pool, "auto") == "cpu:0"
    assert managed(pool, "opencl:0").state == "ready"


def test_constants_stay_on_the_device_for_as_long_as_the_plan_lives_and_intermediates_never_leave_it(make_pool):
    pool = make_pool(script := Script())
    gc.collect()
    idle = script.live_buffers
    plan = plan_of(graph(bn("a", "x"), LRN | {"input": "a"}, act("y", "lrn")))
    asyncio.run(submit(pool, "opencl", plan, {"x": X}))
    script.calls.clear()
    asyncio.run(submit(pool, "opencl", plan, {"x": X}))
    assert [script.calls[step] for step in ("compile", "upload", "launch", "download")] == [0, 1, 3, 1]
    assert script.live_buffers == idle + 2
    del plan
    gc.collect()
    assert script.live_buffers == idle


def test_only_auto_moves_a_job_that_its_device_cannot_run(make_pool):
    pool = make_pool(Script())
    favour_the_gpu(pool)
    plan = plan_of(graph(bn("y", "x"), inputs={"x": {"shape": [-1, 2], "dtype": "float64"}}))
    assert asyncio.run(submit(pool, "auto", plan, {"x": X.astype(float)})).device == "cpu:0"
    with pytest.raises(Unsupported, match="float64 runs on cpu"):
        asyncio.run(submit(pool, "opencl", plan, {"x": X.astype(float)}))


def test_an_emulated_device_takes_no_work_from_the_cpu_unless_there_is_none(make_pool):
    pool = make_pool(Script(emulated=True))
    favour_the_gpu(pool)
    assert runs_on(pool, "auto") == "cpu:0"
    assert runs_on(make_pool(Script(emulated=True), cpu=False), "auto") == "opencl:0"


def test_auto_tries_a_device_that_could_win_without_waiting_for_its_compile_and_leaves_it_when_it_loses(make_pool):
    pool = make_pool(script := Script())
    managed(pool, "cpu:0").costs = Costs(fixed=0.04)
    managed(pool, "opencl:0").costs = Costs()
    script.actions["upload"] = lambda: time.sleep(0.05)
    assert runs_on(pool, "auto") == "cpu:0"
    wait_for(lambda: managed(pool, "opencl:0").session.cached(PLAN.schedule({"x": X})))
    assert [runs_on(pool, "auto") for _ in range(5)] == ["opencl:0"] * 3 + ["cpu:0"] * 2


def test_jobs_go_to_the_least_busy_device_and_a_full_queue_says_so(make_pool):
    pool = make_pool(first := Script(), second := Script(), queue_bytes=100_000)
    for name in ("opencl:0", "opencl:1"):
        runs_on(pool, name)

    async def traffic():
        jobs = []
        for script in (first, second):
            stuck = script.hang("launch")
            jobs.append(asyncio.create_task(where(pool, "opencl")))
            await asyncio.to_thread(stuck.wait, 60)
        with pytest.raises(Busy, match="queue"):
            await where(pool, "opencl")
        first.released.set()
        second.released.set()
        return await asyncio.gather(*jobs)

    assert asyncio.run(traffic()) == ["opencl:0", "opencl:1"]


def test_a_queued_job_whose_request_ended_is_dropped(make_pool):
    pool = make_pool(script := Script())
    runs_on(pool, "opencl")
    script.calls.clear()

    async def traffic():
        stuck = script.hang("launch")
        running, queued = (asyncio.create_task(where(pool, "opencl")) for _ in range(2))
        await asyncio.to_thread(stuck.wait)
        queued.cancel()
        await asyncio.wait([queued])
        script.released.set()
        await running
        await where(pool, "opencl")

    asyncio.run(traffic())
    assert script.calls["launch"] == 2


@pytest.mark.parametrize("x", [{"data": [[1, 2]]}, {"shape": [0, 2]}], ids=["bound", "empty"])
def test_a_dtype_is_unsupported_even_where_no_kernel_would_run(make_pool, x):
    plan = plan_of(graph(bn("y", "x"), inputs={"x": x | {"dtype": "float64"}}))
    assert [device["supported"] for device in make_pool(Script()).support(plan, plan.example_schedule(1))] == [
        True,
        False,
    ]


def test_a_failure_on_the_host_takes_no_device_down(make_pool, monkeypatch):
    pool = make_pool(Script())
    monkeypatch.setattr(Schedule, "compute_on_host", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runs_on(pool, "auto")
    assert [device.state for device in pool.devices] == ["ready", "ready"]


def test_a_hung_self_test_that_ends_late_does_not_replace_the_newer_session(make_pool, monkeypatch):
    script, stuck = Script(emulated=True), []

    def first_hangs(session):
        if not stuck:
            stuck.append(threading.current_thread())
            script.released.wait()

    monkeypatch.setattr("normserve.runtime.devices.managed.check_answers", first_hangs)
    pool = make_pool(script, cpu=False, timeouts=Timeouts(compile=1, first_retry=0.01))
    wait_for(lambda: managed(pool, "opencl:0").state == "ready")
    script.released.set()
    stuck[0].join()
    assert managed(pool, "opencl:0").state == "ready"


def run_sync(pool, selector, x=X, seconds=None):
    """Runs a job as an in-process client does."""

    def on_loop(start):
        return asyncio.run(asyncio.wait_for(start(), seconds))

    caller = SimpleNamespace(call=on_loop, hand_over=lambda _, submit: submit().result(seconds))
    job = Job(PLAN, PLAN.schedule({"x": x}), {"x": x.copy()})
    with Reservation(MEMORY) as reservation:
        result = pool.run_on_this_thread(selector, job, reservation, caller)
        assert result or selector != "cpu"
        return result or on_loop(lambda: pool.run(selector, job, reservation))


def test_plain_threads_run_jobs_side_by_side_and_move_them_after_a_fault(make_pool):
    pool = make_pool(script := Script())
    asyncio.run(pool.prepare("opencl", PLAN, PLAN.schedule({"x": X})))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda selector: run_sync(pool, selector), ["cpu", "opencl"] * 20))
    assert [result.device for result in results] == ["cpu:0", "opencl:0"] * 20
    assert all((result.values["y"] == Y).all() for result in results)
    assert [device.costs.backlog for device in pool.devices] == pytest.approx([0, 0])
    favour_the_gpu(pool)
    script.fail("launch")
    assert run_sync(pool, "auto").device == "cpu:0"
    assert "launch" not in script.actions


def test_a_queued_job_is_dropped_when_its_request_gives_up(make_pool):
    pool = make_pool(script := Script())
    run_sync(pool, "opencl")
    script.hang("launch")
    for _ in range(2):
        with pytest.raises(TimeoutError):
            run_sync(pool, "opencl", seconds=0.05)
    assert managed(pool, "opencl:0").session.runner.jobs <= 1


def test_the_pool_says_why_a_selector_has_no_device(make_pool):
    pool = make_pool(Script())
    assert pool.why_unavailable("opencl", PLAN) is None
    assert "gles is absent" in pool.why_unavailable("gles", PLAN)
    doubles = plan_of(graph(bn("y", "x"), inputs={"x": {"shape": [-1, 2], "dtype": "float64"}}))
    assert "float64 runs on cpu" in pool.why_unavailable("opencl", doubles)
    managed(pool, "opencl:0").session.end("it caught fire")
    assert "opencl:0 is down: it caught fire" in pool.why_unavailable("opencl:0", PLAN)
    assert pool.why_unavailable("auto", PLAN) is None


@pytest.mark.parametrize("selector", ["cpu", "opencl"])
@pytest.mark.parametrize("nodes", [1, 20])
def test_a_new_batch_size_does_not_wait_for_the_compiler(make_pool, selector, nodes):
    pool = make_pool(script := Script())
    script.binds = True
    chain = [LRN | {"name": f"n{at}", "input": f"n{at - 1}" if at else "x"} for at in range(nodes - 1)]
    plan = plan_of(graph(*chain, bn("y", chain[-1]["name"] if chain else "x")))
    asyncio.run(submit(pool, selector, plan, {"x": X.copy()}))
    for _ in range(2):
        managed(pool, f"{selector}:0").session.compiler.submit(script.released.wait)
    result = asyncio.run(asyncio.wait_for(submit(pool, selector, plan, {"x": X[:98].copy()}), 20))
    assert result.values["y"].shape == (98, 2)


def test_a_kernel_that_does_not_compile_fails_alone_and_once(make_pool):
    pool = make_pool(script := Script())
    script.calls.clear()
    script.fail("compile", CompileError)
    for _ in range(2):
        with pytest.raises(Unsupported, match="opencl:0 cannot run this: injected at compile"):
            runs_on(pool, "opencl")
    assert script.calls["compile"] == 1
    assert run_sync(pool, "opencl", X[:2]).device == "opencl:0"
    favour_the_gpu(pool, compiled=False)
    assert runs_on(pool, "auto") == "cpu:0"
    assert managed(pool, "opencl:0").faults == 0


@pytest.mark.parametrize("selector", ["auto", "opencl"])
def test_a_kernel_that_does_not_compile_goes_to_another_selected_device(make_pool, selector):
    pool = make_pool(first := Script(emulated=True), second := Script(emulated=True), cpu=False)
    first.fail("compile", CompileError, times=2)
    second.calls.clear()
    asyncio.run(pool.prepare(selector, PLAN, PLAN.schedule({"x": X[:2]})))
    assert second.calls["compile"] == 1
    assert runs_on(pool, selector) == "opencl:1"
