"""Folds a reversal of the input's channels, such as RGB to BGR, into the first layers by reordering their weights.

The nodes before a layer may rearrange the channels. To find where each one arrives, this module reuses the rules that
carry a scale downstream: it gives channel k the scale k + 2, and reads off the scales at the layer.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx import downstream, layers, weights
from normserve.models.fold.onnx.affine import AffineMap
from normserve.models.fold.onnx.draft import FoldDraft
from normserve.models.fold.onnx.pass_through import PASS_THROUGH
from normserve.models.onnx.graph import attribute, op
from normserve.models.refusals import CannotRewrite

_FIRST_LABEL = 2
"""The scale that labels channel 0. It cannot be 1, which marks channels that a Concat adds from other tensors."""


def fold(draft: FoldDraft, axis: int) -> None:
    """The draft's candidate is the Gather that reverses `axis` of the input."""
    channels = draft.constants.read(draft.constant(draft.candidate.nodes[0], 1, "order")).size

    def visit(draft: FoldDraft, node: ir.Node, index: int, numbers: AffineMap) -> Iterator[tuple[ir.Value, AffineMap]]:
        if op(node) in ("Conv", "Gemm", "MatMul") and index == 0:
            _reorder(draft, node, numbers, channels)
        elif op(node) in PASS_THROUGH and op(node) != "Gather":
            yield from downstream.step(draft, node, index, numbers)
        else:
            raise downstream.blocked(draft, node)

    scale = np.arange(_FIRST_LABEL, _FIRST_LABEL + channels, dtype=np.float64).reshape((1,) * axis + (-1,))
    downstream.walk(draft, AffineMap(scale, np.zeros(())), visit)


def _reorder(draft: FoldDraft, layer: ir.Node, numbers: AffineMap, channels: int) -> None:
    """Reverses the order of the layer's weights along the input's channels. `numbers` holds the channel labels."""
    name, shape = draft.name(layer), weights.weights_shape(draft, layer)
    if attribute(layer, "group", 1) != 1 or (op(layer) != "Conv" and len(shape) != 2):
        raise CannotRewrite(f"{name} reads its channels in groups")
    if draft.constants.is_quantized(draft.constant(layer, 1, "weight")):
        raise CannotRewrite(f"{name}'s weights are quantized")
    if op(layer) == "Conv":
        data_axis, weights_axis = 1, 1
    else:
        data_axis = 0 if attribute(layer, "transA") else len(draft.shape(layer.outputs[0], layer)) - 1
        weights_axis = attribute(layer, "transB", 0)
    found, _ = layers.channel_vectors(draft, layer, numbers, data_axis, shape[weights_axis])
    places = [np.flatnonzero(found == _FIRST_LABEL + channel) for channel in range(channels)]
    order = np.arange(len(found))
    for own, mirrored in zip(places, places[::-1], strict=True):
        order[own] = mirrored
    reordered = draft.read_float64(layer, 1, "weight").take(order, weights_axis)
    draft.set_constant(layer, 1, draft.new_constant(layer, "weights", reordered, draft.dtype(layer, 1)))
