"""Verification grades the graph as it was asked for, so it notices a wrong pass as well as a wrong kernel."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from normserve.api import examples
from normserve.graph import passes
from normserve.graph.reference import verify
from tests.graph.nodes import act, bn, graph
from tests.runtime.running import open_pool, plan_of, submit

X = np.float32([[-3, -3], [9, 2]])
REQUEST = graph(
    act("var", [-4, 1], "abs"),
    bn("a", "x", var="var"),
    bn("b", "a", gamma=[2, -1]),
    act("r", "b"),
    act("s", "r", "square"),
    outputs=["s", "x"],
)


@pytest.fixture(scope="module")
def verdict():
    pool = open_pool(enabled=["cpu"])

    def run_and_verify(request, x=X):
        plan = plan_of(request)
        values = asyncio.run(submit(pool, "cpu", plan, {"x": x.copy()}, keep_all=True)).values
        schedule = plan.schedule({"x": x}, keep_all=True)
        return verify(schedule.asked, schedule.graph, values)

    yield run_and_verify
    pool.close()


def drop_the_fused_activation(graph):
    first, *rest = graph.nodes
    return replace(graph, nodes=(replace(first, operator=first.operator.replaced(activation=None)), *rest))


def change(constant):
    return lambda graph: replace(graph, constants={**graph.constants, constant: graph.constants[constant] * 1.001})


def answer(name, value):
    return lambda graph: replace(graph, outputs={**graph.outputs, name: value})


def test_right_passes_are_within_tolerance(verdict):
    assert [node.name for node in plan_of(REQUEST).optimized.nodes] == ["b", "s"]
    assert verdict(REQUEST) == (0, True)


@pytest.mark.parametrize(
    "wrong", [drop_the_fused_activation, change("b:merged_gamma"), answer("s", "r"), answer("x", "r")]
)
def test_a_wrong_pass_fails_verification(verdict, monkeypatch, wrong):
    monkeypatch.setattr(passes, "PASSES", (*passes.PASSES, lambda graph, report: wrong(graph)))
    error, passed = verdict(REQUEST)
    assert error > 1e-4
    assert not passed


def test_the_reply_header_reports_a_wrong_pass(http, monkeypatch):
    monkeypatch.setattr(passes, "PASSES", (*passes.PASSES, lambda graph, report: drop_the_fused_activation(graph)))
    reply = http.post("/v1/graphs/run?verify=true", json=examples.GRAPH_RUN)
    assert reply.headers["normserve-within-tolerance"] == "false"


@pytest.mark.parametrize("constant", ["var", "a:mean"])
def test_a_pass_that_changes_a_constant_fails_verification(verdict, monkeypatch, constant):
    monkeypatch.setattr(passes, "PASSES", (*passes.PASSES, lambda graph, report: change(constant)(graph)))
    assert not verdict(graph(act("var", [-4, 1], "abs"), bn("a", "x", var="var")))[1]


def test_a_fused_activation_keeps_the_bound_that_a_large_beta_gives(verdict):
    x = np.float32([[-1e6 / 3 + 0.5, 1]])
    request = graph(bn("a", "x", mean=[0, 0], var=[1 / 9 + 1e-8, 1], beta=[1e6, 0]), act("r", "a", "abs"))
    error, passed = verdict(request, x)
    assert error > 1e-5
    assert passed


@pytest.mark.slow
def test_random_graphs_of_conversions_and_residuals_keep_the_bound(verdict):
    types = {"float32": None, "float16": None, "int8": {"scale": 0.05, "zero_point": -7}}
    for seed in range(200):
        rng, dtypes, nodes = np.random.default_rng(seed), {"x": "float32"}, []
        for name in "abcdef"[: rng.integers(2, 7)]:
            source = list(dtypes)[-1] if rng.random() < 0.7 else str(rng.choice(list(dtypes)))
            node = act(name, source) if rng.random() < 0.4 else bn(name, source, beta=[0.3, -0.2])
            if "mean" in node and dtypes[source] != "int8" and rng.random() < 0.4:
                node["residual"] = str(rng.choice([value for value in dtypes if dtypes[value] == dtypes[source]]))
                dtypes[f"{name}:sum"] = dtypes[source]
            dtypes[name] = str(rng.choice(list(types), p=[0.5, 0.25, 0.25]))
            nodes.append(node | {"output_dtype": dtypes[name], "output_quantization": types[dtypes[name]]})
        request, x = graph(*nodes, outputs=sorted({name, str(rng.choice(list(dtypes)))})), rng.normal(0, 3, (50, 2))
        assert verdict(request, x.astype(np.float32))[1], request
