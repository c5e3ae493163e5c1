import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from normserve.api.shared_memory import MAX_REGIONS, Regions, Registration, SharedMemoryParameters
from normserve.errors import Invalid
from tests.api.v2.models import as_json, assert_equal, assert_refused, describe, normalized, outputs_of, sample
from tests.servers import wait_for

SHARED = "/v2/systemsharedmemory"
X = sample()


def register(http, name, path, **fields):
    body = {"key": f"/{path.name}", "offset": 0, "byte_size": path.stat().st_size if path.exists() else 0} | fields
    return http.post(f"{SHARED}/region/{name}/register", json=body)


def place(nbytes, offset=0, region="r"):
    return {"shared_memory_region": region, "shared_memory_byte_size": nbytes, "shared_memory_offset": offset}


def infer(http, x, source, target=None):
    request = {"inputs": [describe("input", x, **source)], "outputs": [{"name": "output", "parameters": target}]}
    return http.post("/v2/models/v2-FP32/infer", json=request)


def test_it_is_off_by_default(http, shared_object):
    shared_object.write_bytes(X.tobytes())
    assert_refused(register(http, "r", shared_object), 403, "--shared-memory")
    assert_refused(http.get(f"{SHARED}/status"), 403, "--shared-memory")
    assert not any(path.startswith(SHARED) for path in http.get("/openapi.json").json()["paths"])


def test_regions_are_registered_shown_and_dropped(v2, shared_object):
    shared_object.write_bytes(bytes(100))
    assert register(v2, "a", shared_object, offset=10, byte_size=90).status_code == 200
    assert register(v2, "b", shared_object, key=shared_object.name).status_code == 200
    assert_refused(register(v2, "a", shared_object), 409, "already")
    first = {"name": "a", "key": f"/{shared_object.name}", "offset": 10, "byte_size": 90}
    assert v2.get(f"{SHARED}/region/a/status").json() == [first]
    for _ in range(2):
        assert v2.post(f"{SHARED}/region/b/unregister").status_code == 200
    assert v2.get(f"{SHARED}/status").json() == [first]
    assert_refused(v2.get(f"{SHARED}/region/b/status"), 404, "'b'")


def test_offsets_add_up_and_nothing_else_is_written(v2, shared_object):
    before = b"a" * 8 + X.tobytes() + b"b" * 200
    shared_object.write_bytes(before)
    register(v2, "r", shared_object, offset=5, byte_size=320).raise_for_status()
    (output,) = infer(v2, X, place(120, 3), place(150, 130)).json()["outputs"]
    assert (output["shape"], "data" in output) == ([2, 3, 5], False)
    assert shared_object.read_bytes() == before[:135] + normalized(X).tobytes() + before[255:]


def test_an_output_may_take_its_inputs_place(v2, shared_object):
    x = sample(batch=50_000)
    shared_object.write_bytes(x.tobytes())
    register(v2, "r", shared_object).raise_for_status()
    infer(v2, x, place(x.nbytes), place(x.nbytes)).raise_for_status()
    assert shared_object.read_bytes() == normalized(x).tobytes()


def test_wrong_registrations(v2, shared_object, tmp_path):
    shared_object.write_bytes(bytes(100))
    (outside := tmp_path / "outside").write_bytes(bytes(100))
    symbolic, hard, linked, pipe, absent = (shared_object.with_suffix(f".{n}") for n in range(5))
    symbolic.symlink_to(outside)
    linked.write_bytes(bytes(100))
    hard.hardlink_to(linked)
    os.mkfifo(pipe)
    for path, words in [(symbolic, "link"), (hard, "link"), (pipe, "special file"), (absent, "No such file")]:
        assert_refused(register(v2, "r", path), 422, words)
    for key in (f"../..{outside}", str(outside), f"//{shared_object.name}", "", "/", "..", "a\0", "a" * 300):
        assert_refused(register(v2, "r", shared_object, key=key), 422, "key")
    assert_refused(register(v2, "r", shared_object, offset=1), 422, "101", "100")
    assert_refused(register(v2, "r", shared_object, offset=-1), 422, "offset")
    assert_refused(register(v2, "r", shared_object, byte_size=-1), 422, "byte_size")
    assert v2.get(f"{SHARED}/status").json() == []


def test_invalid_shared_memory_parameters_are_refused(v2, shared_object):
    shared_object.write_bytes(bytes(1000))
    register(v2, "r", shared_object, byte_size=240).raise_for_status()
    assert_refused(infer(v2, X, place(120, region="s")), 404, "'s'")
    assert_refused(infer(v2, X, place(120, 121)), 422, "241", "240")
    assert_refused(infer(v2, X, place(120, -1)), 422, "shared_memory_offset")
    assert_refused(infer(v2, X, place(116)), 422, "116", "120")
    assert_refused(infer(v2, X, {"shared_memory_region": "r"}), 422, "shared_memory_byte_size")
    assert_refused(infer(v2, X, place(120), place(119)), 422, "120", "119")
    assert_refused(infer(v2, X, place(120), place(120, 121)), 422, "241", "240")
    register(v2, "s", shared_object, offset=119, byte_size=120).raise_for_status()
    outputs = [{"name": "bn", "parameters": place(120)}, {"name": "act", "parameters": place(120, region="s")}]
    reply = v2.post("/v2/models/v2-graph/infer", json={"inputs": [as_json("x", X)], "outputs": outputs})
    assert_refused(reply, 422, "overlap")
    assert shared_object.read_bytes() == bytes(1000)


def test_regions_are_capped_and_their_descriptors_closed(v2_server, v2, shared_object):
    def descriptors():
        return sum(file.path == str(shared_object) for file in psutil.Process(v2_server.process.pid).open_files())

    shared_object.write_bytes(X.tobytes())
    for number in range(MAX_REGIONS):
        register(v2, number, shared_object).raise_for_status()
    assert_refused(register(v2, "more", shared_object), 413, str(MAX_REGIONS))
    assert descriptors() == MAX_REGIONS
    infer(v2, X, place(120, region="0"), place(120, region="1")).raise_for_status()
    v2.post(f"{SHARED}/unregister").raise_for_status()
    assert_refused(register(v2, "r", shared_object, offset=1), 422)
    wait_for(lambda: descriptors() == 0, 10, "the closing of every descriptor")


def test_a_shrunk_object_is_refused_and_not_grown(v2, shared_object):
    shared_object.write_bytes(X.tobytes() * 2)
    register(v2, "r", shared_object).raise_for_status()
    os.truncate(shared_object, 200)
    assert_refused(infer(v2, X, place(120, 120)), 422, "shrunk to 200")
    assert_refused(infer(v2, X, place(120), place(120, 120)), 422, "shrunk to 200")
    assert shared_object.stat().st_size == 200
    shared_object.unlink()
    assert_equal(outputs_of(infer(v2, X, place(120)))["output"], normalized(X))


def test_a_request_keeps_its_region_and_notices_a_shrink_in_mid_read(shared_object, monkeypatch):
    shared_object.write_bytes(bytes(range(100)))
    regions, buffer = Regions(enabled=True), np.zeros(100, np.uint8)
    regions.add("r", Registration(key=shared_object.name, byte_size=100))
    span = regions.span("input", SharedMemoryParameters(**place(100)))
    regions.registered.clear()
    span.read_into(buffer)
    assert buffer.tolist() == list(range(100))

    def shrink_first(*arguments, preadv=os.preadv):
        os.truncate(shared_object, 50)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", shrink_first)
    with pytest.raises(Invalid, match="shrunk to 50"):
        span.read_into(buffer)


@pytest.mark.parametrize(("action", "refusal"), [("unregister", 404), ("unlink", 404), ("shrink", 422)])
def test_changing_a_region_under_requests(v2, shared_object, action, refusal):
    x = sample(batch=70_000)
    source, target = shared_object.with_suffix(".in"), shared_object.with_suffix(".out")

    def restore():
        for name, path in (("in", source), ("out", target)):
            with path.open("r+b" if path.exists() else "wb") as file:
                file.write(x.tobytes())
            assert register(v2, name, path).status_code in (200, 409)

    def run(attempt):
        wanted = place(x.nbytes, region="out") if attempt % 2 else {"binary_data": True}
        reply = infer(v2, x, place(x.nbytes, region="in"), wanted)
        # An object that shrank and grew back holds zeros for a while, which the server cannot know.
        if reply.status_code == 200 and not attempt % 2 and action != "shrink":
            assert reply.content.endswith(expected)
        return reply.status_code

    restore()
    expected = normalized(x).tobytes()
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(run, attempt) for attempt in range(40)]
        for name, path in itertools.cycle([("in", source), ("out", target)]):
            if all(future.done() for future in runs):
                break
            if action == "shrink":
                os.truncate(path, x.nbytes // 2)
                v2.get("/healthz")
            else:
                if action == "unlink":
                    path.unlink()
                v2.post(f"{SHARED}/region/{name}/unregister").raise_for_status()
            restore()
    assert {future.result() for future in runs} <= {200, refusal}
    assert run(1) == 200
    assert target.read_bytes() == expected
