"""Several workers, seen from outside as one server."""

import itertools
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.shared_memory import SharedMemory

import httpx
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save

from tests.api.traffic import HALVE, MIB, NPY, RUN, assert_halved, head, is_closed, npy, read_reply, request, tensor
from tests.deploy.test_replicas import CONFIGURE, configure, run
from tests.models.fold.checkpoint.states import resnet
from tests.servers import Server, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")

WORKERS = 2
BUDGET = 128 * MIB


@pytest.fixture(scope="module")
def server():
    flags = "--workers", WORKERS, "--shared-memory", "--memory-budget", BUDGET, "--stall-seconds", 60
    with Server(*flags) as running:
        running.http.post(CONFIGURE, json=HALVE).raise_for_status()
        yield running
        assert "Traceback" not in running.log, running.log


def workers_of(server):
    return server.processes()[1:]


def worker_at(server, connection):
    """The process that holds the other end of a connection."""
    own = connection.getsockname()
    return wait_for(
        lambda: next((w for w in workers_of(server) if own in (each.raddr for each in w.net_connections())), None)
    )


@contextmanager
def one_each(server, connect, socket_of):
    """A connection to each worker, by process."""
    with ExitStack() as stack:
        found = {}
        while len(found) < WORKERS:
            connection = stack.enter_context(connect())
            found.setdefault(worker_at(server, socket_of(connection)), connection)
        yield found


def sockets(server):
    return one_each(server, server.connect, lambda connection: connection)


def clients(server):
    def socket_of(http):
        return http.get("/healthz").extensions["network_stream"].get_extra_info("socket")

    limits = httpx.Limits(keepalive_expiry=None)
    return one_each(
        server, lambda: httpx.Client(base_url=server.url, timeout=60, limits=limits, trust_env=False), socket_of
    )


def hang_up(server):
    """Close the fixture's own connection. Its next request opens another."""
    server.http.close()
    server.http = httpx.Client(base_url=server.url, timeout=120, trust_env=False)


def await_replacement(server, dead):
    wait_for(lambda: dead not in workers_of(server) and server.metric("normserve_workers_ready") == WORKERS)


def test_connections_are_spread_evenly(server):
    with ExitStack() as stack:
        owners = [worker_at(server, stack.enter_context(server.connect())) for _ in range(12)]
    assert sorted(map(owners.count, set(owners))) in ([6, 6], [5, 7])  # the fixture's own client has one open


def test_two_new_connections_go_to_different_workers_even_if_one_has_an_idle_connection(server):
    hang_up(server)
    for keeper in workers_of(server):
        with sockets(server) as found, ExitStack() as stack:
            next(connection for worker, connection in found.items() if worker != keeper).close()
            time.sleep(0.5)  # for its worker to notice
            assert len({worker_at(server, stack.enter_context(server.connect())) for _ in range(2)}) == 2


def test_a_burst_of_connections_loses_none_while_the_workers_are_busy(server):
    """The burst is larger than the backlog that the supervisor's sockets to the workers can hold."""
    with ExitStack() as stack:
        for worker in workers_of(server):
            worker.suspend()
        try:
            connections = [stack.enter_context(server.connect()) for _ in range(800)]
        finally:
            for worker in workers_of(server):
                worker.resume()
        for connection in connections:
            connection.sendall(head(0, {}, "/healthz", "GET"))
        assert {read_reply(connection).status_code for connection in connections} == {200}


def test_no_worker_serves_the_old_plan_once_a_change_is_answered(server):
    with clients(server) as found:
        https = list(found.values())
        for shift, writer in zip(range(30), itertools.cycle(https)):
            assert configure(writer, "changing", shift, replace=True).is_success
            assert [run(http, "changing") for http in https] == [shift] * WORKERS
            if shift % 3 == 0:
                assert writer.delete("/v1/plans/changing").status_code == 204
                assert [run(http, "changing") for http in https] == ["404"] * WORKERS


def test_a_deleted_plan_leaves_every_workers_cache(server):
    def cached():
        return server.metric("normserve_plan_cache_plans")

    with clients(server) as found:
        assert configure(server.http, "passing", 1).is_success
        assert [run(http, "passing") for http in found.values()] == [1] * WORKERS
    before = cached()
    assert server.http.delete("/v1/plans/passing").status_code == 204
    wait_for(lambda: cached() == before - WORKERS, 10)


def test_replacements_that_race_leave_every_worker_with_the_same_plan(server):
    with clients(server) as found, ThreadPoolExecutor(WORKERS) as threads:
        https = list(found.values())
        for first in range(0, 60, WORKERS):
            list(threads.map(lambda http, n: configure(http, "raced", n, replace=True), https, itertools.count(first)))
            (shift,) = {run(http, "raced") for http in https}
            assert shift >= first


def test_the_workers_share_one_memory_budget(server):
    body = npy(array := tensor(80 * MIB))
    with sockets(server) as found:
        first, second = found.values()
        first.sendall(head(len(body)) + body[:-1])
        second.sendall(head(len(body)))
        assert read_reply(second).status_code == 429
        first.sendall(body[-1:])
        assert_halved(read_reply(first), array)


def test_an_idle_worker_gives_up_its_buffers_for_a_busy_one(server):
    def resident(worker):
        return worker.memory_info().rss

    body = npy(array := tensor(100 * MIB))
    with clients(server) as found:
        (idle, first), (_, second) = found.items()
        assert_halved(first.post(RUN, content=body, headers=NPY), array)
        with_buffer = resident(idle)
        second.post(RUN, content=body, headers=NPY).raise_for_status()
        # No scrape is made, since one would make the worker tidy up.
        assert resident(idle) < with_buffer - 90 * MIB


def test_metrics_are_those_of_the_whole_server(server):
    name = 'normserve_requests_total{method="GET",route="/v1/info"'
    before = server.metric(name)
    with clients(server) as found:
        for http in [*found.values()] * 3:
            http.get("/v1/info")
        texts = [http.get("/metrics").text for http in found.values()]
    for text in texts:
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
        assert len(values) == len(samples)
        assert values["normserve_requests_total", "GET", "/v1/info", "200"] == before + 3 * WORKERS
        assert (values["normserve_memory_budget_bytes",], values["normserve_device_up", "cpu:0"]) == (BUDGET, 1)
        assert values["process_max_fds",] == workers_of(server)[0].rlimit(psutil.RLIMIT_NOFILE)[0]
        assert values["process_open_fds",] < sum(worker.num_fds() for worker in workers_of(server)) * 0.75


@contextmanager
def region(http, name):
    memory = SharedMemory(create=True, size=32)
    try:
        path = f"/v2/systemsharedmemory/region/{name}"
        http.post(f"{path}/register", json={"key": memory.name, "byte_size": 32}).raise_for_status()
    finally:
        memory.unlink()  # a worker that starts later cannot open it by name
    yield memory
    memory.close()


def halves_in(http, memory, name):
    memory.buf[:] = np.array([2, 4, 6, 8, 0, 0, 0, 0], np.float32).tobytes()
    place = {"shared_memory_region": name, "shared_memory_byte_size": 16}
    inputs = [{"name": "input", "datatype": "FP32", "shape": [1, 4], "parameters": place}]
    outputs = [{"name": "output", "parameters": place | {"shared_memory_offset": 16}}]
    reply = http.post("/v2/models/halve/infer", json={"inputs": inputs, "outputs": outputs})
    return reply.is_success and np.frombuffer(bytes(memory.buf), np.float32)[4:].tolist() == [1, 2, 3, 4]


def test_every_worker_knows_a_region(server):
    with clients(server) as found:
        first, second = found.values()
        with region(first, "everywhere") as memory:
            assert [halves_in(http, memory, "everywhere") for http in (second, first)] == [True, True]
            again = second.post("/v2/systemsharedmemory/region/everywhere/register", json={"key": "x", "byte_size": 1})
            assert again.status_code == 409
            second.post("/v2/systemsharedmemory/unregister").raise_for_status()
            assert first.get("/v2/systemsharedmemory/status").json() == []


def test_a_region_that_one_worker_cannot_open_is_refused_and_no_worker_dies(server):
    with clients(server) as found:
        (full, theirs), (_, http) = found.items()
        limits = full.rlimit(psutil.RLIMIT_NOFILE)
        full.rlimit(psutil.RLIMIT_NOFILE, (0, limits[1]))
        try:
            with pytest.raises(httpx.HTTPStatusError, match="429"), region(http, "refused"):
                pass
        finally:
            full.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert [each.get("/v2/systemsharedmemory/status").json() for each in (http, theirs)] == [[], []]
        with region(http, "refused") as memory:
            assert halves_in(theirs, memory, "refused")


def test_the_workers_share_one_queue_of_model_jobs(server):
    form = {"content-type": "multipart/form-data; boundary=x", "expect": "100-continue"}
    with ExitStack() as stack:
        for _ in range(16):
            (connection := stack.enter_context(server.connect())).sendall(head(100, form, "/v1/models/fold"))
            assert b"100 Continue" in connection.recv(100)
        assert server.http.post("/v1/models/fold", files={"model": b"x"}).status_code == 429


@pytest.mark.slow
def test_one_model_job_runs_at_a_time(server):
    model, most = save(resnet()), 0
    with clients(server) as found, ThreadPoolExecutor(WORKERS) as threads:
        form = {"files": {"model": model}, "data": {"epsilon": "1e-5"}}
        folds = [threads.submit(http.post, "/v1/models/fold", **form) for http in found.values()]
        while not all(fold.done() for fold in folds):
            most = max(most, sum(bool(worker.children()) for worker in found))
            time.sleep(0.02)
    assert ([fold.result().status_code for fold in folds], most) == ([200] * WORKERS, 1)


def test_a_dead_worker_is_replaced_and_only_its_own_requests_fail(server):
    whole, counted = request(array := tensor(40 * MIB)), "normserve_requests_total"
    with region(server.http, "kept") as memory, sockets(server) as found:
        (victim, doomed), (_, spared) = found.items()
        for connection in (doomed, spared):
            connection.sendall(whole[:-1])
        before = server.metric(counted)
        victim.kill()
        assert is_closed(doomed)
        spared.sendall(whole[-1:])
        assert_halved(read_reply(spared), array)
        for _ in range(20):
            assert httpx.get(f"{server.url}/readyz", trust_env=False).status_code == 200
        await_replacement(server, victim)
        assert server.metric(counted) > before
        assert server.metric("normserve_memory_reserved_bytes") == 0
        assert server.metric("normserve_worker_deaths_total") == 1
        assert "ended with SIGKILL" in server.log
        with clients(server) as renewed:
            assert all(halves_in(http, memory, "kept") for http in renewed.values())


@pytest.mark.slow
def test_a_worker_that_hangs_is_replaced(server):
    (hung := workers_of(server)[0]).suspend()
    hang_up(server)  # its connection may be one of that worker's
    time.sleep(3)
    with ExitStack() as stack:
        for connection in [stack.enter_context(server.connect()) for _ in range(8)]:
            connection.sendall(head(0, {}, "/readyz", "GET"))
            assert read_reply(connection).status_code == 200
    assert server.metric("normserve_workers_ready") == WORKERS - 1
    wait_for(lambda: hung not in workers_of(server))
    await_replacement(server, hung)
    assert "has not answered" in server.log


@pytest.mark.slow
def test_a_worker_that_hangs_as_it_starts_ends_the_server():
    impatient = "from normserve.api.workers import supervisor; supervisor._JOIN_SECONDS = 3; import normserve.__main__"
    with Server("--workers", WORKERS, command=(sys.executable, "-c", impatient), wait=False) as server:
        wait_for(lambda: len(workers_of(server)) == WORKERS)
        workers_of(server)[0].suspend()
        assert server.process.wait(60) == 1
        assert "has not answered" in server.log


@pytest.mark.slow
def test_it_stays_ready_while_one_worker_alone_drains(server):
    (leaving := workers_of(server)[0]).terminate()
    hang_up(server)  # its connection may be one of that worker's
    wait_for(lambda: server.metric("normserve_workers_ready") < WORKERS or leaving not in workers_of(server))
    for _ in range(20):
        with server.connect() as connection:
            connection.sendall(head(0, {}, "/readyz", "GET"))
            assert read_reply(connection).status_code == 200
    await_replacement(server, leaving)


@pytest.mark.slow
@pytest.mark.parametrize("wait", [True, False], ids=["serving", "starting"])
def test_kill_9_of_the_supervisor_leaves_no_orphan(wait):
    with Server("--workers", WORKERS, wait=wait) as server:
        wait_for(lambda: len(workers_of(server)) == WORKERS)
        workers = workers_of(server)
        server.process.kill()
        wait_for(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers), 30)
        assert "Traceback" not in server.log, server.log


@pytest.mark.slow
def test_ctrl_c_while_the_workers_start_is_quiet():
    with Server("--workers", WORKERS, wait=False) as server:
        wait_for(lambda: len(workers_of(server)) == WORKERS)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 0
        assert "Traceback" not in server.log, server.log


@pytest.mark.slow
def test_a_replacement_does_not_declare_the_plans_again(tmp_path):
    (tmp_path / "halve.json").write_text(json.dumps(HALVE | {"operator": "batch_normalization"}))
    with Server("--workers", WORKERS, "--plans", tmp_path) as server:
        assert server.http.delete("/v1/plans/halve").status_code == 204
        (victim := workers_of(server)[0]).kill()
        victim.wait()
        await_replacement(server, victim)
        assert server.http.get("/v1/plans/halve").status_code == 404


@pytest.mark.slow
def test_a_worker_that_starts_late_does_not_undo_changes_to_declared_plans(tmp_path):
    for name in ("replaced", "deleted"):
        (tmp_path / f"{name}.json").write_text(json.dumps(HALVE | {"operator": "batch_normalization", "name": name}))
    with Server("--workers", WORKERS, "--plans", tmp_path, wait=False) as server:
        wait_for(lambda: len(workers_of(server)) == WORKERS)
        (late := workers_of(server)[0]).suspend()
        try:
            assert configure(server.http, "replaced", 2, replace=True).status_code == 200
            assert server.http.delete("/v1/plans/deleted").status_code == 204
        finally:
            late.resume()
        wait_for(lambda: server.http.get("/readyz").status_code == 200)
        with clients(server) as found:
            assert [(run(http, "replaced"), run(http, "deleted")) for http in found.values()] == [(2, "404")] * WORKERS


@pytest.mark.slow
def test_a_replacement_does_not_create_the_stores_folder_while_it_is_away(tmp_path):
    volume, away = tmp_path / "volume", tmp_path / "away"
    with Server("--workers", WORKERS, store=volume / "plans") as server:
        assert configure(server.http, "kept", 5).status_code == 201
        with clients(server) as found:
            assert [run(http, "kept") for http in found.values()] == [5] * WORKERS
        started = server.metric("process_start_time_seconds")
        volume.rename(away)
        hang_up(server)
        (victim := workers_of(server)[0]).kill()
        wait_for(lambda: victim not in workers_of(server))
        await_replacement(server, victim)
        with clients(server) as found:
            assert {run(http, "kept") for http in found.values()} == {5, "503"}  # the replacement has no cached plan
            assert (server.metric("normserve_store_up"), volume.exists()) == (0, False)
            away.rename(volume)
            assert [run(http, "kept") for http in found.values()] == [5] * WORKERS
        wait_for(lambda: server.metric("normserve_store_up") == 1, 20)
        assert server.metric("process_start_time_seconds") == started


@pytest.mark.slow
def test_workers_serve_on_a_python_that_was_built_for_an_old_system(tmp_path):
    """conda-forge builds Python against an old glibc, so it lacks the calls that were added later."""
    absent = r"memfd_create|copy_file_range|pidfd_open|P_PIDFD|MFD_\w+|RWF_\w+"
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, re\nfor name in filter(re.compile({absent!r}).fullmatch, dir(os)): delattr(os, name)"
    )
    with Server("--workers", WORKERS, env={"PYTHONPATH": str(tmp_path)}) as server, clients(server) as found:
        assert configure(server.http, "shift", 3).status_code == 201
        assert [run(http, "shift") for http in found.values()] == [3] * WORKERS


@pytest.mark.slow
def test_a_read_only_replacement_has_the_plans_of_the_others(tmp_path):
    (file := tmp_path / "halve.json").write_text(json.dumps(HALVE | {"operator": "batch_normalization"}))
    with Server("--workers", WORKERS, "--plans", tmp_path, "--read-only") as server:
        before = server.http.get("/v1/plans/halve").json()["digest"]
        file.write_text(json.dumps(HALVE | {"operator": "batch_normalization", "epsilon": 2}))
        with clients(server) as found:
            (victim, _), (_, spared) = found.items()
            server.http.close()
            server.http = spared
            victim.send_signal(signal.SIGRTMIN + 1)  # a signal that has no name in Python
            await_replacement(server, victim)
            with clients(server) as renewed:
                assert {http.get("/v1/plans/halve").json()["digest"] for http in renewed.values()} == {before}


@pytest.mark.slow
def test_a_failed_start_is_one_line(tmp_path):
    (tmp_path / "bad.json").write_text("{")
    flags = "--workers", "3", "--port", "0", "--backends", "cpu", "--store", tmp_path / "store", "--plans", tmp_path
    done = subprocess.run(
        [sys.executable, "-m", "normserve", "serve", *flags, "--log-level", "error"], capture_output=True, text=True
    )
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith("normserve: "), "bad.json" in line) == (1, True, True)


@pytest.mark.slow
def test_it_is_not_ready_until_every_worker_has_started():
    with Server("--workers", WORKERS, wait=False) as server:
        wait_for(lambda: len(workers_of(server)) == WORKERS)
        (late := workers_of(server)[0]).send_signal(signal.SIGSTOP)
        wait_for(lambda: server.metric("normserve_workers_ready") == 1)
        assert server.http.get("/readyz").json() == {"status": "starting"}
        late.send_signal(signal.SIGCONT)
        wait_for(lambda: server.http.get("/readyz").status_code == 200)
