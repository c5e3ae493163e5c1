"""Upper estimates of the memory that each kind of work needs in addition to its tensors.

A request reserves these amounts from the memory budget before it allocates them.
"""

import math
from collections.abc import Sequence

from normserve.codecs.limits import TEXT_BYTES
from normserve.graph.model import Graph
from normserve.graph.passes import constant_nodes

REFERENCE_BYTES = 40
"""Bytes of float64 temporaries that an operator's reference takes for each element of its input."""
COEFFICIENT_BYTES = 80
"""Bytes of float64 temporaries, per element of a parameter, for checking a node's parameters and deriving its
coefficients.
"""
NODE_BYTES = 8192
"""The approximate size of the Python objects of one node and its schedules."""


def _size(graph: Graph, value: str) -> int:
    return abs(math.prod(graph.descriptors[value].shape))


def _folded_values(graph: Graph) -> list[str]:
    return [value for node, folded in constant_nodes(graph).items() if folded for value in node.outputs.values()]


def coefficient_bytes(graph: Graph) -> int:
    """Memory for checking the constant parameters and deriving the coefficients. Each node has coefficients of its own.

    The graph may be invalid, because this is reserved before the rules are checked.
    """
    sizes = {value: array.size for value, array in graph.constants.items()}
    for node in graph.nodes:
        if node.data in sizes:  # No output has more elements than the data.
            sizes |= dict.fromkeys(node.outputs.values(), sizes[node.data])
    largest = (max((sizes.get(value, 0) for value in node.parameters.values()), default=0) for node in graph.nodes)
    return COEFFICIENT_BYTES * sum(largest)


def folding_bytes(graph: Graph) -> int:
    """Memory for constant folding, which is the pass `compute_constants`."""
    live = graph.live()
    return REFERENCE_BYTES * sum(_size(live, value) for value in _folded_values(live))


def verification_bytes(asked: Graph) -> int:
    """Memory for `verify`: one node's temporaries and, if there are several nodes, every value in float64."""
    live = asked.live()
    sizes = [_size(live, value) for value in live.descriptors]
    widest = max((sum(_size(live, value) for value in node.written) for node in live.nodes), default=0)
    return REFERENCE_BYTES * max(widest, *sizes, 0) + (8 * sum(sizes) if len(asked.nodes) > 1 else 0)


def header_bytes(size: int) -> int:
    """Memory for parsing a stored plan's header of `size` bytes, and for building its graph."""
    return 16 * size


def plan_bytes(graph: Graph) -> int:
    """Memory for making a plan from a graph, in addition to the graph's own constants."""
    return coefficient_bytes(graph) + folding_bytes(graph) + NODE_BYTES * (8 + len(graph.nodes))


def description_bytes(graph: Graph) -> int:
    """Memory for a plan's entry in a listing, as Python objects and as JSON."""
    return 1024 * (1 + len(graph.sources) + len(graph.outputs))


def configure_bytes(graph: Graph) -> int:
    """Memory for configure: the plan's copy of the constants, two more while it is stored, and constant folding."""
    return 3 * sum(array.nbytes for array in graph.constants.values()) + folding_bytes(graph)


def comparison_bytes(size: int) -> int:
    """Memory for comparing `size` elements: the reference, one simulated bug's result, and the caller's errors."""
    return (3 * REFERENCE_BYTES + 8) * size


def cases_bytes(sizes: Sequence[int], itemsize: int) -> int:
    """Memory for writing a zip of test cases, where `sizes` lists the number of elements in each case.

    It covers the zip's growing buffer, and the temporaries for generating the largest case.
    """
    return 2 * itemsize * sum(sizes) + REFERENCE_BYTES * max(sizes) + NODE_BYTES * len(sizes)


def any_json_bytes(size: int) -> int:
    """Memory for parsing `size` bytes of JSON in the worst case."""
    return TEXT_BYTES * size


def json_object_bytes(values: int, lists: int) -> int:
    """Memory for the Python objects of parsed JSON."""
    return 56 * values + 200 * lists


def json_array_bytes(values: int) -> int:
    """Memory for the arrays that parsed JSON values are converted to. An element takes 8 bytes at most."""
    return 8 * values


def json_text_bytes(size: int, *, is_ascii: bool) -> int:
    """Memory for the copies of JSON text that parsing and an error message make.

    A single non-ASCII character can make Python store every character of a copy in four bytes.
    """
    return (2 if is_ascii else 20) * size


def json_reply_bytes(values: int, lists: int) -> int:
    """Memory for writing a JSON reply: two copies of its text, temporaries, and the tree of lists that orjson builds
    first.
    """
    return 64 * values + 160 * lists
