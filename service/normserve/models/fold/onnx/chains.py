"""Finds chains, which are runs of Mul, Add, Sub and Div nodes that together apply one scale and one shift.

Keras, PaddlePaddle and detectron2 export a batch norm in this form. Each node has one constant operand, which is a
single number or has one value for each channel.

A chain stores no mean or std. So where a batch norm would be kept for its large mean / std, the size of a chain's shift
is used in place of that ratio.
"""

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


class _ChainNode(NamedTuple):
    """How a node that can be part of a chain uses its operands."""

    data_index: int
    """The position of the operand that is not a constant."""
    axis: int | None
    """The axis along which the constant varies, counted from the end, or None if the constant is one number."""


def find_chains(editor: Editor) -> list[FoldCandidate]:
    """All chains in graph order, each as long as it can be."""
    links = {node: link for node in editor.model.graph.all_nodes() if (link := _as_chain_node(editor, node))}
    chains = []
    taken: set[ir.Node] = set()
    for first, link in links.items():
        if first not in taken:
            nodes = tuple(_longest_run(first, links))
            if pattern := fused_pattern(editor, first):  # the nodes after the pattern form a separate chain
                has_beta = pattern == _LAYER_NORM and [op(node) for node in nodes[1:2]] == ["Add"]
                nodes = nodes[: 1 + has_beta]
            taken.update(nodes)
            chains.append(FoldCandidate(editor.labels[first], nodes, link.data_index))
    return chains


def _longest_run(node: ir.Node, links: dict[ir.Node, _ChainNode]) -> Iterator[ir.Node]:
    """Yields `node` and its successors, while each has one reader and all constants vary along the same axis."""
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


def _as_chain_node(editor: Editor, node: ir.Node) -> _ChainNode | None:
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
        return None  # broadcasting makes the output larger than the input
    return _ChainNode(index, axes[0] if axes else None)


def _only_shifts(node: ir.Node, data: ir.Value) -> bool:
    return op(node) == "Add" or (op(node) == "Sub" and node.inputs[0] is data)


def _is_bias_of_matmul(node: ir.Node, data: ir.Value) -> bool:
    return op(data.producer()) == "MatMul" and _only_shifts(node, data)


def is_bias_of_convolution(chain: FoldCandidate) -> bool:
    """Whether the chain is a single Add after a convolution. The report does not list such folds."""
    lone_add = [op(node) for node in chain.nodes] == ["Add"]
    return lone_add and op(chain.data.producer()) in ("Conv", "ConvTranspose")


def fused_pattern(editor: Editor, node: ir.Node) -> str | None:
    """Returns the pattern's name if `node` is the Mul by gamma that ends a layer norm, or the Mul by 0.5 of a GELU.

    Runtimes replace such a pattern of plain nodes with one fused kernel, but only if they find all of its nodes.
    """
    if op(node) != "Mul" or not (link := _as_chain_node(editor, node)):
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
