import numpy as np
import pytest

from normserve.graph.reference import reference_graph
from normserve.operators.accuracy import grade
from tests.graph.nodes import act, bn, graph
from tests.marks import quick_if
from tests.runtime.running import draft_of, plan_of

X = np.array([[-3, -3], [5, 2]], np.float32)
NORMALIZED = [[-2, -2], [2, 3]]
FUSE = {"name": "f", "operator": "fuse_batch_normalization", "epsilon": 0, "weights_format": "HWIO"}
FUSE |= {"weights": "x", "mean": [1, 2], "var": [1, 1], "gamma": [2, 3]}
LRN = {"name": "lrn", "operator": "local_response_normalization", "input": "x", "size": 3, "alpha": 1, "beta": 1}


def names(plan):
    return [node.name for node in plan.optimized.nodes]


def declined(plan, rule):
    return " ".join(rewrite.reason for rewrite in plan.rewrites if rewrite.rule == rule and not rewrite.applied)


def lists(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


def test_an_activation_is_fused_into_a_batch_norm_that_has_neither_beta_nor_gamma(execute):
    plan = plan_of(graph(bn("a", "x"), act("r", "a")))
    assert names(plan) == ["a"]
    assert lists(execute(plan, x=X)) == {"r": [[0, 0], [2, 3]]}


def test_a_second_activation_does_not_overwrite_the_first(execute):
    plan = plan_of(graph(bn("a", "x"), act("r", "a"), act("s", "r", "square")))
    assert "already ends in relu" in declined(plan, "fuse_activations")
    assert lists(execute(plan, x=X)) == {"s": [[0, 0], [4, 9]]}


@pytest.mark.parametrize("first", [[bn("r", "x", activation="relu")], [bn("a", "x"), act("r", "a")]])
def test_an_activation_between_two_batch_norms_is_not_lost(execute, first):
    assert lists(execute(plan_of(graph(*first, bn("b", "r"))), x=X)) == {"b": [[-0.5, 1], [0.5, 4]]}


def test_weights_are_not_scaled_again_by_a_second_run(execute):
    fuse = FUSE | {"weights": "w", "gamma": "x"}
    request = graph(fuse, outputs=["f:fused_weights"], inputs={"x": {"shape": [2]}}, constants={"w": X.tolist()})
    plan = plan_of(request)
    for _ in range(2):
        assert lists(execute(plan, x=np.float32([2, 3]))) == {"f:fused_weights": [[-6, -9], [10, 6]]}


@pytest.mark.parametrize(
    ("more", "outputs", "why"),
    [([], ["a", "r"], "is an output"), ([act("b", "a", "identity")], ["b", "r"], "read 2 times")],
)
def test_a_value_that_is_needed_again_is_neither_fused_away_nor_overwritten(execute, more, outputs, why):
    plan = plan_of(graph(bn("a", "x"), act("r", "a"), *more, outputs=[*outputs, "x"]))
    assert why in declined(plan, "fuse_activations")
    assert lists(execute(plan, x=X)) == {outputs[0]: NORMALIZED, "r": [[0, 0], [2, 3]], "x": X.tolist()}


def test_a_fused_bias_may_be_another_nodes_parameter_or_data(execute):
    nodes = FUSE, act("abs", "f:fused_bias", "abs"), bn("b", "f:fused_weights", beta="abs"), act("r", "abs", "square")
    outputs = execute(plan_of(graph(*nodes, outputs=["b", "r"])), x=X)
    assert lists(outputs) == {"b": [[-1.5, -2], [6.5, 13]], "r": [4, 36]}


def test_a_chain_of_batch_norms_becomes_one_kernel(execute):
    plan = plan_of(graph(bn("a", "x"), bn("b", "a", gamma=[2, -1]), bn("c", "b", beta=[1, 1]), act("r", "c", "abs")))
    assert len(names(plan)) == 1
    assert lists(execute(plan, x=X)) == {"r": [[1, 3], [1, 2]]}


@pytest.mark.parametrize(
    ("first", "second", "inputs", "why"),
    [
        ({}, {"mean": [1e5, 0]}, {}, "tolerance"),
        ({"gamma": [1e25, 1]}, {"gamma": [1e25, 1]}, {}, "tolerance"),
        ({"mean": {"shape": [2]}}, {}, {}, "not all constants"),
        ({}, {}, {"dtype": "float16"}, "rounding to float16"),
    ],
)
def test_merging_is_declined_where_it_would_change_the_result(first, second, inputs, why):
    plan = plan_of(graph(bn("a", "x", **first), bn("b", "a", **second), inputs={"x": {"shape": [1, 2], **inputs}}))
    assert names(plan) == ["a", "b"]
    assert why in declined(plan, "merge_batch_norms")


def test_constant_nodes_are_computed_and_dead_ones_dropped(execute):
    plan = plan_of(graph(act("var", [-4, 1], "abs"), act("dead", "x"), bn("a", "x", var="var")))
    assert names(plan) == ["a"]
    assert lists(execute(plan, x=X)) == {"a": NORMALIZED}


def test_buffers_are_overwritten_unless_the_kernel_reads_neighbours():
    def scratch(*nodes):
        return plan_of(graph(*nodes)).schedule({"x": X}).scratch_bytes / X.nbytes

    assert scratch(act("a", "x"), act("b", "a"), act("c", "b")) == 0
    assert scratch(LRN, act("b", "lrn")) == 1
    assert scratch(LRN, *(LRN | {"name": f"n{n}", "input": f"n{n - 1}" if n else "lrn"} for n in range(9))) == 2


def test_a_sum_is_a_value_of_its_own_and_is_not_activated(execute):
    first, second = bn("a", "x", residual="x"), bn("b", "r", residual="a:sum")
    plan = plan_of(graph(first, act("r", "a"), second, act("s", "b:sum", "abs"), outputs=["b", "s", "a:sum"]))
    assert names(plan) == ["a", "b", "s"]
    expected = {"a:sum": [[-6, -6], [10, 4]], "b": [[-3.5, -5], [6.75, 10]], "s": [[6, 6], [14.5, 9]]}
    assert lists(execute(plan, x=X)) == expected


def test_a_node_without_a_residual_has_no_sum():
    (problem,) = draft_of(graph(bn("a", "x"), outputs=["a:sum"])).problems
    assert (problem.code, problem.field) == ("unknown_name", "outputs[0]")
    assert "only a node with a residual has a sum" in problem.message


def test_quantizing_is_fused_into_the_producer_but_never_fused_away(execute):
    to_steps = {"output_dtype": "int8", "output_quantization": {"scale": 4}}
    plan = plan_of(graph(bn("a", "x"), act("r", "a") | to_steps))
    assert names(plan) == ["a"]
    assert lists(execute(plan, x=X)) == {"r": [[0, 0], [0, 1]]}
    plan = plan_of(graph(bn("a", "x", **to_steps), act("r", "a")))
    assert "rounding to int8" in declined(plan, "fuse_activations")
    assert lists(execute(plan, x=X)) == {"r": [[0, 0], [0, 4]]}


def random_graph(rng):
    """Gains stay near 1, so that no node magnifies what an earlier one rounded."""
    layout = str(rng.choice(["NCHW", "NHWC"]))
    tensors, vectors, nodes = ["x", "y"], ["v"], []

    def vector():
        return str(rng.choice(vectors)) if rng.random() < 0.25 else rng.uniform(-1.2, 1.2, 4).tolist()

    def activation():
        return [None, "relu", "abs", "logistic", {"function": "linear", "slope": -0.5, "offset": 1}][rng.integers(5)]

    for index in range(rng.integers(2, 12)):
        name, source = f"n{index}", tensors[-1] if rng.random() < 0.7 else str(rng.choice(tensors))
        match rng.integers(9):
            case 0 | 1 | 2:
                statistics = {"mean": vector(), "var": rng.uniform(0.7, 2, 4).tolist(), "gamma": vector()}
                nodes.append(
                    bn(name, source, **statistics, beta=vector(), activation=activation() if index % 3 else None)
                )
            case 3 | 4:
                nodes.append(act(name, source, activation() or "relu"))
            case 5:
                nodes.append(LRN | {"name": name, "input": source})
            case 6:
                nodes.append({"name": name, "operator": "layer_normalization", "input": source, "epsilon": 0.5})
            case 7:
                nodes.append(act(name, vector(), "logistic"))
                vectors.append(name)
                continue
            case 8:
                nodes.append(
                    FUSE | {"name": name, "weights": vector(), "mean": vector(), "var": [1] * 4, "gamma": None}
                )
                vectors += [f"{name}:fused_weights", f"{name}:fused_bias"]
                continue
        tensors.append(name)
    tensor = {"shape": [-1, 4, 3, 4], "layout": layout}
    outputs = sorted({tensors[-1], *map(str, rng.choice(tensors + vectors, 2))})
    rng.shuffle(nodes)
    return {"inputs": {"x": tensor, "y": tensor, "v": {"shape": [4]}}, "nodes": nodes, "outputs": outputs}


@pytest.mark.parametrize("seed", quick_if(lambda seed: seed < 10, range(150)))
def test_a_random_graph_gives_the_same_with_the_passes_on_and_off_and_again(execute, seed):
    rng = np.random.default_rng(seed)
    request = random_graph(rng)
    shapes = {"x": (2, 4, 3, 4), "y": (seed % 3, 4, 3, 4), "v": (4,)}
    inputs = {name: rng.uniform(-1.2, 1.2, shape).astype(np.float32) for name, shape in shapes.items()}
    plan, plain = plan_of(request), plan_of(request, passes=False)
    first, second, unoptimized = execute(plan, **inputs), execute(plan, **inputs), execute(plain, **inputs)
    for name, expected in reference_graph(plain.graph.with_shapes(shapes), inputs).items():
        assert grade(first[name], expected).passed
        assert grade(unoptimized[name], expected).passed
        np.testing.assert_array_equal(first[name], second[name])


def test_a_linear_activation_with_a_large_offset_is_within_tolerance_near_its_zero(execute):
    x = np.float32([[-3333.5, -3333.7]])
    plan = plan_of(graph(act("y", "x", {"function": "linear", "slope": 0.3, "offset": 1000.1})))
    assert grade(execute(plan, x=x)["y"], 0.3 * x.astype(float) + 1000.1).passed
