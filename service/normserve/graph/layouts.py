"""Rewrites a graph for callers whose NCHW tensors lie in memory with the channels last."""

from dataclasses import replace

from normserve.graph.model import Graph
from normserve.tensors import Descriptor, Layout


def to_channels_last(graph: Graph) -> Graph | None:
    """The graph that computes the same values with every planar tensor (see `Descriptor.is_planar`) in NHWC.

    Returns None if some node depends on the order of the axes, as layer norm does, or if a constant would have to be
    transposed.
    """
    moved = {value for value, tensor in graph.descriptors.items() if tensor.is_planar}
    if not moved.isdisjoint(graph.constants):
        return None
    nodes = []
    for visit in graph.walk:
        node = visit.node
        if touched := moved.intersection([*node.inputs.values(), *node.outputs.values()]):
            operator = node.operator.for_channels_last(visit.data.rank)
            if operator is None or touched != {*node.streamed, *node.written}:
                return None
            node = replace(node, operator=operator, expects={})  # The original graph checks the expected shapes.
        nodes.append(node)
    sources = {name: _in_nhwc(tensor) if name in moved else tensor for name, tensor in graph.sources.items()}
    return replace(graph, sources=sources, nodes=tuple(nodes))


def _in_nhwc(tensor: Descriptor) -> Descriptor:
    batch, channels, *positions = tensor.shape
    return replace(tensor, shape=(batch, *positions, channels), layout=Layout.NHWC)
