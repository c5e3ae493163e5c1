"""Several real servers that share one store. The store is a folder or an S3 bucket."""

import itertools
import resource
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest

from tests.deploy.programs import daemon, free_port, program
from tests.servers import Server, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("any_workers")]

CONFIGURE = "/v1/operators/batch_normalization/configure"
# It retries no request, so a single one that a replica drops or refuses is seen.
HAPROXY = """
defaults
    mode http
    retries 0
    timeout connect 5s
    timeout client 30s
    timeout server 30s
listen normserve
    bind 127.0.0.1:{port}
    balance roundrobin
    option httpchk GET /readyz
    timeout check 5s
    default-server check inter 250ms fall 1 rise 1
    server a 127.0.0.1:{0}
    server b 127.0.0.1:{1}
    server c 127.0.0.1:{2}
"""


def configure(http, name, shift, channels=1, **options):
    """A plan that adds `shift`."""
    tensors = {"input": {"shape": [1, channels]}, "mean": [-shift] * channels, "var": [0.75] * channels}
    return http.post(CONFIGURE, json=tensors | {"epsilon": 0.25, "name": name} | options)


def run(http, name, channels=1):
    """The plan's shift, or else the status as text."""
    reply = http.post(f"/v1/plans/{name}/run", json={"input": [[0] * channels]})
    return reply.json()["outputs"]["output"]["data"][0][-1] if reply.status_code == 200 else str(reply.status_code)


class Fleet:
    """Three replicas behind HAProxy."""

    def __init__(self, stack, place, folder):
        self._stack, self._place = stack, place
        self.replicas = [self.start(0, wait=False) for _ in range(3)]
        port, config = free_port(), folder / "haproxy.cfg"
        for replica in self.replicas:
            wait_for(lambda replica=replica: replica.http.get("/readyz").status_code == 200, 180)
        config.write_text(HAPROXY.format(*(replica.port for replica in self.replicas), port=port))
        stack.enter_context(daemon(port, "haproxy", "-db", "-f", config))
        self.http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60))

    def start(self, port, **options):
        flags = "--port", port, "--drain-delay-seconds", 1.5
        return self._stack.enter_context(Server(*flags, store=self._place.location, **options))

    @contextmanager
    def load(self):
        """Steady runs through the balancer, every one of which must give the right number."""
        assert configure(self.http, "steady", 7).is_success
        done = threading.Event()

        def caller():
            outcomes = Counter()
            while not done.wait(0.01):
                outcomes[run(self.http, "steady")] += 1
            return outcomes

        with ThreadPoolExecutor(4) as threads:
            callers = [threads.submit(caller) for _ in range(4)]
            try:
                yield
            finally:
                done.set()
        assert set(sum((each.result() for each in callers), Counter())) == {7}


@pytest.fixture
def fleet(place, tmp_path, any_workers):
    program("haproxy")
    with ExitStack() as stack:
        yield Fleet(stack, place, tmp_path)


def test_a_rolling_restart_fails_no_request(fleet):
    with fleet.load():
        for old in fleet.replicas:
            wait_for(lambda old=old: "/steady/run status=200" in old.log, what="a share of the load")
            old.process.terminate()
            assert old.process.wait(60) == 0
            new = fleet.start(old.port)
            wait_for(lambda new=new: "/steady/run status=200" in new.log, what="the balancer's return")


def test_replicas_agree_under_load(fleet, place):
    replicas = [replica.http for replica in fleet.replicas]
    with fleet.load(), ThreadPoolExecutor(6) as threads:
        # A contested name has one winner, whose plan all run at once.
        for name in (f"contested{n}" for n in range(10)):
            replies = threads.map(lambda shift, name=name: configure(fleet.http, name, shift), range(6))
            statuses = [reply.status_code for reply in replies]
            assert sorted(statuses) == [201, *[409] * 5]
            assert [run(http, name) for http in replicas] == [statuses.index(201)] * 3

        # A replacement, a deletion and a damaged file reach all within 5 s, whether a plan is in use or idle.
        names = ["replaced", "deleted", "damaged", "idle-replaced", "idle-deleted"]
        for name in names:
            assert configure(fleet.http, name, 1).status_code == 201
            assert [run(http, name) for http in replicas] == [1] * 3
        for prefix in ("idle-", ""):
            assert configure(fleet.http, f"{prefix}replaced", 2, replace=True).status_code == 200
            assert fleet.http.delete(f"/v1/plans/{prefix}deleted").status_code == 204
        whole = place.get("damaged.safetensors")
        place.put("damaged.safetensors", whole[:-1] + bytes([whole[-1] ^ 1]))
        due = time.monotonic() + 5
        while time.monotonic() < due:
            assert {run(fleet.http, name) for name in names[:3]} <= {1, 2, "404", "409"}
            time.sleep(0.02)
        for http in replicas:
            assert [run(http, name) for name in names] == [2, "404", "409", 2, "404"]
            assert "'damaged' is refused" in http.get("/v1/plans/damaged").json()["detail"]
            assert http.get("/v1/plans").json()["damaged"] == ["damaged"]

        # While the store is down, cached plans run, changes get 503, and all stay ready.
        with place.down():
            changes = [threads.submit(configure, http, "new", 1) for http in replicas]
            changes += [threads.submit(http.delete, "/v1/plans/replaced") for http in replicas]
            assert list(map(run, replicas, ["contested0"] * 3)).count(run(fleet.http, "contested0")) == 3
            assert [change.result().status_code for change in changes] == [503] * 6
            for replica in fleet.replicas:
                assert (run(replica.http, "replaced"), replica.http.get("/readyz").status_code) == (2, 200)
                assert replica.metric("normserve_store_up") == 0
        assert configure(fleet.http, "new", 1).status_code == 201


def test_acknowledged_plans_survive_kill_9_in_the_middle_of_writing(place):
    channels, shifts, acknowledged = 4096, itertools.count(), {}

    def write(http, own):
        """New plans, and replacements of one of its own, until the server dies."""
        with suppress(httpx.TransportError):
            for shift in shifts:
                for name in (f"plan{shift}", own):
                    configure(http, name, shift, channels, replace=True).raise_for_status()
                    acknowledged[name] = shift

    for kill in range(1, 4):
        with Server(store=place.location) as server, ThreadPoolExecutor(4) as threads:
            writers = [threads.submit(write, server.http, f"own{n}") for n in range(4)]
            try:
                wait_for(lambda kill=kill: len(acknowledged) >= 12 * kill)
            finally:
                server.process.kill()
            for writer in writers:
                writer.result()
    with Server(store=place.location) as server:
        assert server.http.get("/v1/plans?limit=1000").json()["damaged"] == []
        for name, shift in acknowledged.items():
            found = run(server.http, name, channels)
            # The last replacement may have been stored but not acknowledged.
            assert found >= shift if name.startswith("own") else found == shift


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="this system cannot limit another process's files")
def test_a_full_disk_gives_507_and_harms_no_plan():
    with Server() as server:
        assert configure(server.http, "kept", 1).status_code == 201
        for process in server.processes():
            process.rlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        for name in ("kept", "new"):
            reply = configure(server.http, name, 2, channels=2**14, replace=True)
            assert (reply.status_code, "is full" in reply.json()["detail"]) == (507, True)
        assert [file.name for file in server.store.iterdir()] == ["kept.safetensors"]
        assert (run(server.http, "kept"), server.http.get("/readyz").status_code) == (1, 200)
