from normserve.runtime.estimates import REFERENCE_BYTES, folding_bytes
from tests.graph.nodes import act, bn, graph
from tests.runtime.running import plan_of

WEIGHTS = [[1.0, 2.0]] * 500


def test_only_the_nodes_that_are_folded_count():
    folded = graph(bn("a", "w"), act("dead", "w"), act("r", "a"), constants={"w": WEIGHTS})
    assert folding_bytes(plan_of(folded).graph) == 2 * 1000 * REFERENCE_BYTES
    open_statistics = graph(bn("a", "w", mean={"shape": [2]}), act("r", "a"), constants={"w": WEIGHTS})
    assert folding_bytes(plan_of(open_statistics).graph) == 0
