"""How much memory a job needs beside its tensors. A request reserves these amounts before it allocates."""

import math
from collections.abc import Sequence

from normserve.codecs.limits import TEXT_BYTES
from normserve.graph.model import Graph
from normserve.graph.passes import constant_nodes

REFERENCE_BYTES = 40
"""The float64 temporaries of an operator's reference, for each element of its data."""
COEFFICIENT_BYTES = 80
"""The float64 temporaries of checking a node's parameters and deriving its coefficients, for each value of one."""
NODE_BYTES = 8192
"""About what the Python objects of a node and of its schedules take."""


def _size(graph: Graph, value: str) -> int:
    return abs(math.prod(graph.descriptors[value].shape))


def _folded_values(graph: Graph) -> list[str]:
    return [value for node, folded in constant_nodes(graph).items() if folded for value in node.outputs.values()]


def coefficient_bytes(graph: Graph) -> int:
    """The most that checking the constant parameters and deriving their coefficients takes. Nodes share none.

    The graph may still break rules, since this is reserved before they are checked.
    """
    sizes = {value: array.size for value, array in graph.constants.items()}
    for node in graph.nodes:
        if node.data in sizes:  # No output has more elements than the data.
            sizes |= dict.fromkeys(node.outputs.values(), sizes[node.data])
    largest = (max((sizes.get(value, 0) for value in node.parameters.values()), default=0) for node in graph.nodes)
    return COEFFICIENT_BYTES * sum(largest)


def folding_bytes(graph: Graph) -> int:
    """The most that the pass `compute_constants` takes."""
    live = graph.live()
    return REFERENCE_BYTES * sum(_size(live, value) for value in _folded_values(live))


def verification_bytes(asked: Graph) -> int:
    """The most that `verify` takes: one node's temporaries and, for several nodes, each value in float64."""
    live = asked.live()
    sizes = [_size(live, value) for value in live.descriptors]
    widest = max((sum(_size(live, value) for value in node.written) for node in live.nodes), default=0)
    return REFERENCE_BYTES * max(widest, *sizes, 0) + (8 * sum(sizes) if len(asked.nodes) > 1 else 0)


def header_bytes(size: int) -> int:
    """The most that parsing a stored plan's header of `size` bytes takes, with the graph that is made of it."""
    return 16 * size


def plan_bytes(graph: Graph) -> int:
    """The most that making a plan of a graph takes, beside the graph's own constants."""
    return coefficient_bytes(graph) + folding_bytes(graph) + NODE_BYTES * (8 + len(graph.nodes))


def description_bytes(graph: Graph) -> int:
    """What a plan's entry in a listing takes, as Python objects and as JSON."""
    return 1024 * (1 + len(graph.sources) + len(graph.outputs))


def configure_bytes(graph: Graph) -> int:
    """The plan's own copy of the constants, two more while it is written to the store, and its constant nodes."""
    return 3 * sum(array.nbytes for array in graph.constants.values()) + folding_bytes(graph)


def comparison_bytes(size: int) -> int:
    """For data of `size` elements: the reference, one mistake's result, and the errors of the caller's result."""
    return (3 * REFERENCE_BYTES + 8) * size


def cases_bytes(sizes: Sequence[int], itemsize: int) -> int:
    """A zip of cases with so many elements each, as its buffer grows, and the temporaries of drawing the largest."""
    return 2 * itemsize * sum(sizes) + REFERENCE_BYTES * max(sizes) + NODE_BYTES * len(sizes)


def check_bytes(sizes: Sequence[int]) -> int:
    """Each case's values, references, results, bounds and errors, and the search for a mistake in the largest."""
    return REFERENCE_BYTES * sum(sizes) + comparison_bytes(max(sizes)) + NODE_BYTES * len(sizes)


def any_json_bytes(size: int) -> int:
    """The most that parsing `size` bytes of JSON takes, whatever they hold."""
    return TEXT_BYTES * size


def json_object_bytes(values: int, lists: int) -> int:
    """The Python objects of parsed JSON."""
    return 56 * values + 200 * lists


def json_array_bytes(values: int) -> int:
    """The arrays that are made of them, which are float64 at most."""
    return 8 * values


def json_text_bytes(size: int, *, is_ascii: bool) -> int:
    """The copies of its text that parsing and an error take. One wide character makes each four times as large."""
    return (2 if is_ascii else 20) * size


def json_reply_bytes(values: int, lists: int) -> int:
    """A reply's text twice over with the temporaries of writing it, and the tree of lists that orjson builds first."""
    return 64 * values + 160 * lists
