"""A run that repeats an earlier one gets the reply that the handler would have given."""

import gc
import json
import re
import weakref

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save

from normserve.api import repeats
from normserve.api.http import asgi_channel
from normserve.engine.replay import Replay
from tests.api.bodies import BN, NPY, SAFETENSORS, npy, outputs
from tests.api.v2.models import HEADER, as_binary
from tests.apps import App
from tests.servers import metric, wait_for

RELU = {"activation": "relu"}
STATISTICS = {"mean": [1, -2, 0.5], "var": [4, 0.25, 1], "epsilon": 0}
ROWS = {"shape": [-1, -1]}
PLANS = {
    "relu": ("activation", {"input": ROWS, **RELU}),
    "bfloat16": ("activation", {"input": ROWS | {"dtype": "bfloat16"}, **RELU}),
    "wider": ("activation", {"input": ROWS | {"dtype": "uint8"}, **RELU}),
    "bn": ("batch_normalization", {"input": {"shape": [-1, 3]}, **STATISTICS}),
    "open-mean": ("batch_normalization", {"input": {"shape": [-1, 3]}, **STATISTICS, "mean": {"shape": [3]}}),
    "lrn": (
        "local_response_normalization",
        {"input": {"shape": [-1, 3, 2, 2]}, "type": "cross_map", "size": 3, "alpha": 1, "beta": 1},
    ),
    "residual": ("rms_normalization", {"input": ROWS, "residual": ROWS, "epsilon": 1e-6}),
}


@pytest.fixture(scope="module")
def app():
    with App() as app:
        for name, (operator, fields) in PLANS.items():
            reply = app.http.post(f"/v1/operators/{operator}/configure", json=fields | {"name": name})
            assert reply.is_success, reply.text
        yield app


@pytest.fixture
def replays(monkeypatch):
    """Has an entry for each run that was replayed."""
    calls, run = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda *arguments: calls.append(None) or run(*arguments))
    return calls


def as_npy(plan, arrays, accept="*/*", query=""):
    return f"/v1/plans/{plan}/run{query}", {"content-type": NPY, "accept": accept}, npy(*arrays.values())


def as_safetensors(plan, arrays):
    return f"/v1/plans/{plan}/run", {"content-type": SAFETENSORS}, save(arrays)


def as_v2(plan, arrays, **fields):
    inputs = [as_binary(name, array) for name, array in arrays.items()]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}, **fields}).encode()
    return f"/v2/models/{plan}/infer", {HEADER: str(len(text))}, text + b"".join(a.tobytes() for a in arrays.values())


def post(app, request, *, in_full=False):
    """A chunked body is never taken for a repeat."""
    path, headers, body = request
    return app.http.post(path, headers=headers, content=iter([body]) if in_full else body)


def comparable(reply):
    headers = [(name, value) for name, value in reply.headers.multi_items() if name != "x-request-id"]
    timeless = [(name, re.sub(r"dur=[\d.]+", "", value)) for name, value in headers]
    return reply.status_code, timeless, re.sub(rb'"id":"[0-9a-f]{32}"', b"", reply.content)


def values(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(100 * (dtype is np.uint8), 9, shape).astype(dtype)


def one(*shape, dtype=np.float32):
    return lambda seed: {"input": values(seed, *shape, dtype=dtype)}


def two(seed):
    return {"residual": values(seed, 3, 7), "input": values(seed + 99, 3, 7)}


def one_output_as_json(plan, arrays):
    return as_v2(plan, arrays, outputs=[{"name": "sum", "parameters": {"binary_data": False}}, {"name": "output"}])


REPEATED = {
    "npy": (as_npy, "bn", one(5, 3)),
    "npy to safetensors": (lambda *given: as_npy(*given, accept=SAFETENSORS), "relu", one(2, 9)),
    "a named device": (lambda *given: as_npy(*given, query="?device=cpu"), "relu", one(2, 9)),
    "a pooled buffer": (as_npy, "relu", one(300, 301)),
    "a wider output": (as_npy, "wider", one(300, 301, dtype=np.uint8)),
    "not in place": (as_npy, "lrn", one(2, 3, 2, 2)),
    "two in, two out": (as_safetensors, "residual", two),
    "v2": (as_v2, "bfloat16", one(3, 3, dtype=ml_dtypes.bfloat16)),
    "v2 with an id": (lambda *given: as_v2(*given, id="mine"), "bn", one(4, 3)),
    "v2 reordered": (lambda *given: as_v2(*given, outputs=[{"name": "sum"}, {"name": "output"}]), "residual", two),
}
NOT_REPEATED = {
    "a JSON reply": (lambda *given: as_npy(*given, accept="application/json"), "relu", one(2, 9)),
    "one output as JSON": (one_output_as_json, "residual", two),
    "verified": (lambda *given: as_npy(*given, query="?verify=true"), "bn", one(5, 3)),
    "Fortran order": (as_npy, "relu", lambda seed: {"input": values(seed, 4, 5).T}),
    "big-endian": (as_npy, "relu", one(4, 5, dtype=">f4")),
    "empty": (as_npy, "relu", one(0, 5)),
    "open parameters": (as_v2, "open-mean", lambda seed: one(2, 3)(seed) | {"mean": values(seed, 3)}),
}


@pytest.mark.parametrize("case", REPEATED | NOT_REPEATED)
def test_the_reply_is_the_handlers(app, replays, case):
    encode, plan, make = (REPEATED | NOT_REPEATED)[case]
    for seed in range(4):
        request = encode(plan, make(seed))
        reply = post(app, request)
        assert reply.status_code == 200, reply.text
        assert comparable(reply) == comparable(post(app, request, in_full=True))
    assert len(replays) == (3 if case in REPEATED else 0)
    assert app.service.engine.memory.reserved == metric(app.http, "normserve_memory_leased_bytes") == 0


def test_a_body_of_the_same_length_with_another_preamble_is_read_for_what_it_is(app, replays):
    for x in [values(0, 6, 4), values(1, 4, 6), values(2, 4, 6), values(3, 4, 6), values(4, 6, 4)]:
        assert np.array_equal(outputs(post(app, as_npy("relu", {"input": x})))["output"], np.maximum(x, 0))
    assert len(replays) == 1
    assert post(app, as_npy("relu", {"input": x.view(np.int32)})).status_code == 422


def test_each_repeat_has_its_own_id_and_is_counted(app, replays):
    request, names = (
        as_v2("relu", one(1, 11)(0)),
        ['normserve_requests_total{method="POST"', "normserve_run_bytes_total"],
    )
    names.append('normserve_stage_seconds_count{device="cpu:0",stage="kernel"}')
    before = [metric(app.http, name) for name in names]
    ids = {json.loads(post(app, request).content[:-44])["id"] for _ in range(1100)}
    assert len(ids) == len(replays) + 1 == 1100
    assert [metric(app.http, name) - was for name, was in zip(names, before, strict=True)] == [1100, 48400, 1100]


def test_a_replaced_or_deleted_plan_is_not_run_or_kept(app):
    request, plans = as_npy("changing", {"input": np.ones((1, 3), np.float32)}), []
    for mean in 0, 5:
        fields = {"input": {"shape": [-1, 3]}, "mean": [mean] * 3, "var": [1] * 3, "epsilon": 0}
        app.http.post(f"{BN}/configure", json=fields | {"name": "changing", "replace": True}).raise_for_status()
        assert [outputs(post(app, request))["output"][0, 0] for _ in range(2)] == [1 - mean] * 2
        plans.append(weakref.ref(app.service.engine.registry.cache["changing"].plan))
    app.http.delete("/v1/plans/changing").raise_for_status()
    assert post(app, request).status_code == 404
    wait_for(lambda: gc.collect() >= 0 and not any(plan() for plan in plans))


def test_a_session_that_has_ended_runs_no_repeat(replays):
    with App() as app:
        app.http.post("/v1/operators/activation/configure", json=PLANS["relu"][1] | {"name": "p"}).raise_for_status()
        request = as_npy("p", one(2, 2)(0))
        assert post(app, request).is_success
        app.service.engine.pool.devices[0].session.end("a test")
        post(app, request)
        assert not replays


def test_handlers_read_no_header_that_a_repeat_would_ignore(app, monkeypatch):
    read, join = set(), asgi_channel.join_headers

    class Watched(dict):
        def get(self, name, default=None):
            return self[name] if name in self else default  # noqa: SIM401

        def __contains__(self, name):
            return read.add(name) or super().__contains__(name)

        def __getitem__(self, name):
            return read.add(name) or super().__getitem__(name)

    monkeypatch.setattr(asgi_channel, "join_headers", lambda lines: Watched(join(lines)))
    for encode, plan, make in REPEATED.values():
        assert post(app, encode(plan, make(0)), in_full=True).is_success
    before_any_handler = {"host", "origin", "x-request-id", "content-length"}
    assert read - before_any_handler == set(repeats.DECISIVE_HEADERS)
