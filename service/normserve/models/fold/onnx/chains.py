"""Finds chains: runs of Mul, Add, Sub and Div whose constants are each one number, or one for each channel."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import onnx_ir as ir

from normserve.models.fold.onnx.draft import FoldCandidate
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import op, operands
from normserve.models.refusals import CannotRewrite

ARITHMETIC = ("Mul", "Add", "Sub", "Div")
GELU, _LAYER_NORM = "a GELU", "a layer norm"


class _Link(NamedTuple):
    data_index: int
    axis: int | None
    """The one along which its constant changes, counted from the end as broadcasting does."""


def find_chains(editor: Editor) -> list[FoldCandidate]:
    """The longest chains, in the graph's order."""
    links = {node: link for node in editor.model.graph.all_nodes() if (link := _link(editor, node))}
    chains = []
    taken: set[ir.Node] = set()
    for first, link in links.items():
        if first not in taken:
            nodes = tuple(_run_from(first, links))
            if pattern := fused_pattern(editor, first):  # what follows it is a chain of its own
                has_beta = pattern == _LAYER_NORM and [op(node) for node in nodes[1:2]] == ["Add"]
                nodes = nodes[: 1 + has_beta]
            taken.update(nodes)
            chains.append(FoldCandidate(editor.labels[first], nodes, link.data_index))
    return chains


def _run_from(node: ir.Node, links: dict[ir.Node, _Link]) -> Iterator[ir.Node]:
    axes = {links[node].axis}
    while True:
        yield node
        output = node.outputs[0]
        uses = list(islice(output.uses(), 2))
        if len(uses) != 1 or output.is_graph_output() or uses[0].node not in links:
            return
        following = uses[0].node
        axes.add(links[following].axis)
        if following.graph is not node.graph or len(axes - {None}) > 1:
            return
        node = following


def _link(editor: Editor, node: ir.Node) -> _Link | None:
    if op(node) not in ARITHMETIC or len(node.inputs) != 2 or None in node.inputs or len(node.outputs) != 1:
        return None
    constant = [value in editor.constants for value in node.inputs]
    if sum(constant) != 1 or (op(node) == "Div" and constant[0]):
        return None
    index = constant.index(False)
    data, value = operands(node)[index], operands(node)[1 - index]
    try:
        tensor = editor.constants.stored(value) or ir.Tensor(editor.constants.read(value))
    except CannotRewrite:
        return None
    shape = tensor.shape.numpy()
    axes = [axis - len(shape) for axis, extent in enumerate(shape) if extent != 1]
    if tensor.dtype not in FLOATS or len(axes) > 1 or not tensor.size or _is_bias_of_matmul(node, data):
        return None
    if (extents := editor.shapes.get(data)) is not None and (
        len(shape) > len(extents) or any(extents[axis] == 1 for axis in axes)
    ):
        return None  # it stretches its input
    return _Link(index, axes[0] if axes else None)


def _only_shifts(node: ir.Node, data: ir.Value) -> bool:
    return op(node) == "Add" or (op(node) == "Sub" and node.inputs[0] is data)


def _is_bias_of_matmul(node: ir.Node, data: ir.Value) -> bool:
    return op(data.producer()) == "MatMul" and _only_shifts(node, data)


def is_bias_of_convolution(chain: FoldCandidate) -> bool:
    lone_add = [op(node) for node in chain.nodes] == ["Add"]
    return lone_add and op(chain.data.producer()) in ("Conv", "ConvTranspose")


def fused_pattern(editor: Editor, node: ir.Node) -> str | None:
    """What the node ends, if it is the Mul by gamma of a spelled-out layer norm, or the Mul by 0.5 of a GELU.

    Runtimes replace either by one kernel, but only if they find all of its nodes.
    """
    if op(node) != "Mul" or not (link := _link(editor, node)):
        return None
    data, factor = operands(node)[link.data_index], operands(node)[1 - link.data_index]
    before = data.producer()
    if before is None or op(before) not in ("Div", "Mul") or any(each in editor.constants for each in before.inputs):
        return None
    for source in filter(None, (value.producer() for value in operands(before))):
        earlier = {op(value.producer()) for value in operands(source)}
        if (op(before), op(source)) == ("Div", "Sqrt") and "Add" in earlier:
            return _LAYER_NORM
        if (op(before), op(source)) == ("Mul", "Add") and not earlier.isdisjoint(("Erf", "Tanh")):
            return GELU if (editor.constants.read(factor) == 0.5).all() else None
    return None
