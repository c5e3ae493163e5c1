"""How much memory reading a stored plan needs."""

from normserve.graph.model import Graph
from normserve.runtime.plan import Plan


def header_bytes(size: int) -> int:
    """The most that parsing a stored plan's header of `size` bytes takes, with the graph that is made of it."""
    return 16 * size


def plan_bytes(graph: Graph) -> int:
    """The most that making a plan of a graph takes, beside the graph's own constants."""
    return Plan.table_bytes(graph) + Plan.folding_bytes(graph) + 8192 * (8 + len(graph.nodes))


def description_bytes(graph: Graph) -> int:
    """What a plan's entry in a listing takes, as Python objects and as JSON."""
    return 1024 * (1 + len(graph.sources) + len(graph.outputs))
