"""The routes under /v1/graphs."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.api.bodies import configure, npy, outputs, problems
from tests.graph.nodes import act, bn, graph
from tests.graph.test_passes import LRN, X

GRAPH = graph(bn("stem/bn.1", "x"), act("act", "stem/bn.1", {"function": "bounded_relu", "upper": 2.5}))
EXPECTED = [[0, 0], [2, 2.5]]


def test_a_graph_is_validated_stored_listed_and_run_like_any_plan(http):
    verdict = http.post("/v1/graphs/validate", json=GRAPH).json()
    assert verdict["outputs"] == {"act": {"shape": [-1, 2], "dtype": "float32", "layout": "NCHW"}}
    assert [node["outputs"] for node in verdict["nodes"]] == [verdict["outputs"]]
    fused = {"rule": "fuse_activations", "nodes": ["stem/bn.1", "act"], "applied": True}
    assert any(fused.items() <= rewrite.items() for rewrite in verdict["rewrites"])

    path = configure(http, GRAPH | {"name": "listed-graph"}, "/v1/graphs")
    (listed,) = http.get("/v1/plans", params={"after": "listed-grap", "limit": 1}).json()["items"]
    assert (listed["id"], listed["operator"]) == ("listed-graph", "graph")
    reply = http.post(f"{path}?verify=true", json={"x": X.tolist()})
    assert outputs(reply)["act"].tolist() == EXPECTED
    assert (reply.headers["normserve-max-error"], reply.headers["normserve-within-tolerance"]) == ("0", "true")


def test_a_graph_runs_in_one_call_with_its_tensors_as_files(http):
    request = graph(bn("a", "x", mean="m", var=None), inputs={}, constants={"m": {}})
    files = {"x": npy(X), "m": npy(np.float32([1, -1])), "a:var": npy(np.float32([4, 1]))}
    reply = http.post("/v1/graphs/run", data={"request": json.dumps(request)}, files=files)
    assert outputs(reply)["output"].tolist() == [[-2, -2], [2, 3]]


def test_live_tensors_that_could_never_fit_are_refused_before_any_is_allocated(http):
    nodes = [LRN | {"name": f"n{index}"} for index in range(600)]
    request = graph(*nodes, outputs=[node["name"] for node in nodes])
    path = configure(http, request, "/v1/graphs")
    headers = {"content-type": "application/x-npy", "accept": "application/x-safetensors"}
    reply = http.post(path, content=npy(np.zeros((2**19, 2), np.float32)), headers=headers)
    problems(reply, 413)
    assert "memory budget" in reply.json()["detail"]

    request["inputs"] = {"x": {"shape": [2**19, 2]}}
    problems(http.post("/v1/graphs/configure", json=request), 413)
    assert "memory budget" in http.post("/v1/graphs/validate", json=request).json()["devices"][0]["reason"]


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_renders_a_plan_with_its_shapes_and_fused_activations(http):
    dot = http.get(configure(http, GRAPH, "/v1/graphs").replace("/run", "/graph")).content
    drawn = json.loads(subprocess.run(["dot", "-Tjson"], input=dot, capture_output=True, check=True).stdout)
    texts = [[op["text"] for op in vertex["_ldraw_"] if "text" in op] for vertex in drawn["objects"]]
    assert ["stem/bn.1", "batch_normalization", "activation: bounded_relu(upper=2.5)", "float32 [-1, 2]"] in texts
    assert len(drawn["edges"]) == 4


def test_a_file_that_nothing_reads_is_not_ignored(http):
    files = {"x": npy(X), "a.gamma": npy(np.float32([2, 2]))}
    reply = http.post("/v1/graphs/run", data={"request": json.dumps(graph(bn("a", "x")))}, files=files)
    assert problems(reply) == {("unknown_name", "inputs.a.gamma")}


@pytest.mark.parametrize(("step", "status"), [("validate", 200), ("configure", 422), ("run", 422)])
def test_a_constant_that_a_node_computes_is_validated_too(http, step, status):
    request = graph(act("v", [-1, 1], "identity"), bn("a", "x", var="v"), inputs={"x": X.tolist()})
    assert problems(http.post(f"/v1/graphs/{step}", json=request), status) == {
        ("variance_not_positive", "nodes[1].var")
    }


@pytest.mark.parametrize("step", ["validate", "run"])
def test_memory_is_reserved_before_each_node_checks_a_shared_constant(http, step):
    nodes = (bn(f"n{n}", "x", mean="v", var="v") for n in range(200))
    request = graph(*nodes, inputs={"x": {"shape": [0, 2**18], "data": []}}, constants={"v": {}})
    files = {"v": npy(np.full(2**18, -1, np.float32))}
    problems(http.post(f"/v1/graphs/{step}", data={"request": json.dumps(request)}, files=files), 413)


def test_a_plan_is_not_refused_for_the_size_of_its_dynamic_dimensions(http):
    grouped = {"name": "g", "operator": "group_normalization", "input": "x", "groups": 2, "epsilon": 1}
    nodes = [LRN | {"name": f"n{index}", "input": "g"} for index in range(3)]
    request = graph(grouped, *nodes, outputs=["n0", "n1", "n2"], inputs={"x": {"shape": [2**22, -1, -1]}})
    assert http.post("/v1/graphs/validate", json=request).json()["devices"][0]["supported"]
