import re
import sys

import pytest

from normserve.errors import Invalid, TooLarge
from normserve.graph.dot import to_dot
from tests.graph.nodes import act, bn, graph
from tests.graph.test_memory import peak_of
from tests.graph.test_passes import FUSE
from tests.runtime.running import draft_of, plan_of


@pytest.mark.parametrize(
    ("request_", "code", "field", "says"),
    [
        (graph(act("a", "b"), act("b", "a")), "cycle", r"nodes\[[01]\].input", "a → b|b → a"),
        (graph(act("a", "a")), "cycle", r"nodes\[0\].input", "node 'a'"),
        (graph(act("relu1", "x"), act("b", "relu_1")), "unknown_name", r"nodes\[1\].input", "'b'.*mean 'relu1'"),
        (graph(act("a", "x"), outputs=["b"]), "unknown_name", r"outputs\[0\]", "'b'"),
        (graph(FUSE), "unknown_name", r"outputs\[0\]", "f:fused_weights or f:fused_bias"),
        (graph(act("a", "x"), act("a", "x")), "doubled_name", r"nodes\[1\].name", r"nodes\[0\]"),
        (graph(act("x", "x")), "doubled_name", r"nodes\[0\].name", "inputs.x"),
        (graph(act("a", "x"), outputs=["a", "a"]), "doubled_name", "outputs", "2 times"),
        (graph(act('a"b', "x")), "bad_name", r"nodes\[0\].name", "letter or digit"),
        (graph(act("a", "x"), constants={"c": {"shape": [1]}}), "missing_data", "constants.c", "move it to inputs"),
        (
            graph(bn("deep", "b", mean=[1, 2, 3]), act("a", "x"), act("b", "a")),
            "channel_mismatch",
            r"nodes\[0\].mean",
            "node 'deep': mean has 3 values, but input has 2 channels",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_problem_names_its_node(request_, code, field, says):
    (problem,) = draft_of(request_).problems
    assert problem.code == code
    assert re.fullmatch(field, problem.field)
    assert re.search(says, problem.message)


def test_schema_errors_of_all_nodes_are_listed():
    with pytest.raises(Invalid) as raised:
        draft_of(graph(act("a", "x") | {"operator": "relu"}, bn("b", "a", epsilon=None, mean={"shap": [2]})))
    fields = [problem.field for problem in raised.value.problems]
    assert fields == ["nodes[0].operator", "nodes[1].mean.shap", "nodes[1].epsilon"]


def chain(length):
    return graph(*(bn(f"n{n}", f"n{n - 1}" if n else "x", var=[1, 1], activation="abs") for n in range(length)))


def calls_of(work):
    count = 0

    def counter(*_):
        nonlocal count
        count += 1

    sys.setprofile(counter)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def calls_to_validate(length):
    request = chain(length)
    request["nodes"].reverse()
    return calls_of(lambda: to_dot(plan_of(request).optimized, "chain"))


def test_work_grows_linearly_to_the_limit_and_more_nodes_are_refused():
    calls_to_validate(1)
    assert calls_to_validate(1024) < 8.5 * calls_to_validate(128)
    with pytest.raises(TooLarge, match="1,025 entries"):
        draft_of(chain(1025))


def test_the_order_of_the_nodes_is_no_part_of_the_digest():
    nodes = bn("a", "x"), act("b", "a")
    assert plan_of(graph(*nodes)).digest == plan_of(graph(*reversed(nodes), outputs=["b"])).digest


@pytest.mark.parametrize("order", [1, -1])
def test_a_shared_parameter_is_float64_if_any_of_its_readers_is(order):
    nodes = [bn("a", "x", mean="m"), bn("b", "y", mean="m")][::order]
    inputs = {"x": {"shape": [1, 2]}, "y": {"shape": [1, 2], "dtype": "float64"}}
    plan = plan_of(graph(*nodes, outputs=["a", "b"], inputs=inputs, constants={"m": [0.1, 0.2]}))
    assert plan.graph.constants["m"].tolist() == [0.1, 0.2]


def test_a_parameter_that_cannot_be_read_hides_no_other_problem():
    request = graph(bn("a", "x", mean="nope", epsilon=-1), bn("b", "a", mean={"shape": [-3]}, var=[1, 2, 3]))
    fields = {problem.field for problem in draft_of(request).problems}
    assert fields == {"nodes[0].mean", "nodes[0].epsilon", "nodes[1].mean.shape", "nodes[1].var"}


def test_parsing_stops_after_many_schema_errors():
    junk = dict.fromkeys(map(str, range(100)), 1)
    request = graph(act("a", "x"), inputs={f"x{n}": junk for n in range(2000)})

    def refuse():
        with pytest.raises(Invalid):
            draft_of(request)

    assert peak_of(refuse) < 2**23


def test_the_cost_of_a_suggestion_does_not_grow_with_the_number_of_names():
    def calls(count):
        inputs = {f"encoder.layer.{n}.input": {"shape": [1]} for n in range(count)}
        plan = plan_of({"inputs": inputs, "nodes": [], "outputs": ["encoder.layer.0.input"]})

        def mistype():
            with pytest.raises(Invalid, match=r"did you mean 'encoder\.layer\.0\.input'"):
                plan.check_names(dict.fromkeys(name + "s" for name in inputs))

        return calls_of(mistype)

    assert calls(400) < 3 * calls(50)
