"""The rules by which a layer absorbs a scale s and a shift t into its weights W and bias b.

  after a layer       s · (W x + b) + t  =  (s W) x + (s · b + t)       s scales the output channels
  before a layer      W (s · x + t) + b  =  (W s) x + (W t + b)         s scales the input channels

The second rule does not hold for a convolution that pads, because the padding would have to be shifted too. Another
batch norm counts as a layer whose W is diagonal. The functions are named for the position of the candidate:
`after_convolution` folds one that comes after a convolution. A "product" is a Gemm or a MatMul.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx import weights
from normserve.models.fold.onnx.affine import AffineMap
from normserve.models.fold.onnx.draft import FoldDraft
from normserve.models.onnx.graph import attribute, op, operand, operands
from normserve.models.refusals import CannotRewrite
from normserve.operators.fuse_batch_normalization import WeightsFormat, scale_weights, weights_view


def channel_vectors(
    draft: FoldDraft, layer: ir.Node, affine: AffineMap, axis: int, extent: int
) -> tuple[np.ndarray, np.ndarray]:
    """The map as one scale and one shift for each of the layer's `extent` channels, which lie along `axis`."""
    vectors = affine.along(axis, extent)
    if vectors is None:
        if axis in affine.extents and len(affine.extents) > 1:
            raise CannotRewrite(f"positions within one of {draft.name(layer)}'s channels would need different scales")
        raise CannotRewrite(f"its scale or shift does not lie along the axis of {draft.name(layer)}'s channels")
    return vectors


def _update_bias(
    draft: FoldDraft, layer: ir.Node, scale: np.ndarray | float, shift: np.ndarray, weights_at: int = 1
) -> None:
    """Replaces the bias of a Conv, ConvTranspose, Gemm or MatMul with bias · scale + shift, adding one if needed."""
    if operand(layer, 2) is None and not shift.any():
        return
    bias = attribute(layer, "beta", 1) * draft.read_float64(layer, 2, "bias") if operand(layer, 2) else 0
    value = draft.new_constant(layer, "bias", bias * scale + shift, draft.dtype(layer, weights_at))
    if op(layer) == "MatMul":
        if draft.editor.opset < 7:
            raise CannotRewrite(f"giving {draft.name(layer)} a bias needs opset 7")
        draft.added_nodes += len(draft.shape(layer.outputs[0], layer)) != 2
        draft.edits.append(partial(draft.editor.add_bias, layer, value))
        return
    draft.set_constant(layer, 2, value)
    draft.edits.append(partial(layer.attributes.pop, "beta", None))
    if op(layer) == "Gemm" and draft.editor.opset < 7:
        draft.edits.append(partial(layer.attributes.add, ir.AttrInt64("broadcast", 1)))


def pads(draft: FoldDraft, node: ir.Node, kernel: tuple[int, ...]) -> bool:
    """Whether a convolution or a pooling node pads its input.

    With auto_pad SAME, an axis is padded only if its last window reaches past the end. On a dynamic axis, the last
    window may start at the last element.
    """
    if any(attribute(node, "pads", ())):
        return True
    if not attribute(node, "auto_pad", "").startswith("SAME"):
        return False
    extents = draft.editor.shapes.get(operands(node)[0], ())[2:] or ("open",) * len(kernel)
    strides, dilations = (attribute(node, name) or (1,) * len(kernel) for name in ("strides", "dilations"))
    return any(
        (size - 1) * dilation > ((extent - 1) % stride if isinstance(extent, int) else 0)
        for extent, size, stride, dilation in zip(extents, kernel, strides, dilations, strict=True)
    )


def after_convolution(draft: FoldDraft, layer: ir.Node, affine: AffineMap) -> None:
    transposed = op(layer) == "ConvTranspose"
    form, groups = (WeightsFormat.IOHW, attribute(layer, "group", 1)) if transposed else (WeightsFormat.OIHW, 1)
    scale, shift = channel_vectors(draft, layer, affine, 1, _channel_count(draft, layer, 1, form, groups))
    weights.scale(draft, layer, 1, scale, form, groups)
    _update_bias(draft, layer, scale, shift)


def before_convolution(draft: FoldDraft, layer: ir.Node, affine: AffineMap) -> None:
    shape, groups = weights.weights_shape(draft, layer), attribute(layer, "group", 1)
    if affine.shifts and pads(draft, layer, shape[2:]):
        raise CannotRewrite(f"{draft.name(layer)} pads with zeros, which would not be shifted")
    # The IOHW format selects axis 1 of the weights, group by group. For a Conv, those are the input channels.
    scale, shift = channel_vectors(draft, layer, affine, 1, _channel_count(draft, layer, 1, WeightsFormat.IOHW, groups))
    weights.scale(draft, layer, 1, scale, WeightsFormat.IOHW, groups)
    response = scale_weights(draft.read_float64(layer, 1, "weight"), shift, WeightsFormat.IOHW, groups)
    _update_bias(draft, layer, 1, response.reshape(shape[0], -1).sum(axis=1))


def _channel_count(draft: FoldDraft, layer: ir.Node, index: int, form: WeightsFormat, groups: int = 1) -> int:
    """The number of channels that weights of this format have, over all groups."""
    shape = weights.weights_shape(draft, layer, index)
    if len(shape) < 2 or groups < 1 or shape[0] % groups or not all(shape):
        raise CannotRewrite(f"{draft.name(layer)}'s weights, of shape {list(shape)}, have no axis of channels")
    return groups * weights_view(shape, form, groups)[2]


def _output_rank(draft: FoldDraft, product: ir.Node) -> int:
    if op(product) == "Gemm":
        return 2
    if any(len(draft.shape(value, product)) < 2 for value in product.inputs if value is not None):
        raise CannotRewrite(f"{draft.name(product)} multiplies by a vector")
    return len(draft.shape(product.outputs[0], product))


def after_product(draft: FoldDraft, layer: ir.Node, affine: AffineMap) -> None:
    """In the product A B, a constant B absorbs a map of the columns, and a constant A a map of the rows."""
    rank = _output_rank(draft, layer)
    index = 0 if layer.inputs[0] in draft.constants and layer.inputs[1] not in draft.constants else 1
    last = bool(attribute(layer, ("transA", "transB")[index])) != bool(index)
    form = WeightsFormat.HWIO if last else WeightsFormat.HWOI
    scale, shift = channel_vectors(draft, layer, affine, rank - 2 + index, _channel_count(draft, layer, index, form))
    weights.scale(draft, layer, index, scale, form)
    shape = (-1,) if index else (-1, 1)
    _update_bias(draft, layer, scale.reshape(shape), shift.reshape(shape), index)


def before_product(draft: FoldDraft, layer: ir.Node, index: int, affine: AffineMap) -> np.ndarray:
    """Absorbs the scale of input `index` into the other operand, which holds the weights.

    Returns the amount that the shift adds to the output. The caller puts that into a bias.
    """
    rank, other = _output_rank(draft, layer), 1 - index
    if len(weights.weights_shape(draft, layer, other)) != 2:
        raise CannotRewrite(f"{draft.name(layer)}'s weights are not one matrix")
    # For A and for B: true if the product sums over its last axis, and false if over the one before that.
    last = not attribute(layer, "transA"), bool(attribute(layer, "transB"))
    form = WeightsFormat.HWIO if last[other] else WeightsFormat.HWOI
    scale, shift = channel_vectors(
        draft, layer, affine, rank - 2 + last[index], _channel_count(draft, layer, other, form)
    )
    weights.scale(draft, layer, other, scale, form)
    matrix = draft.read_float64(layer, other, "weight")
    response = attribute(layer, "alpha", 1) * (shift @ (matrix.T if last[other] else matrix))
    return response[:, None] if index else response


def add_to_bias(draft: FoldDraft, layer: ir.Node, shift: np.ndarray, weights_at: int) -> None:
    _update_bias(draft, layer, 1, shift, weights_at)


def _norm_vectors(
    draft: FoldDraft, norm: ir.Node, affine: AffineMap, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The map's scale and shift, shaped to broadcast against the parameters of the batch norm `norm`."""
    if any(shape[axis - 1 : axis] != (extent,) for axis, extent in affine.extents.items()):
        raise CannotRewrite(f"its scale or shift does not lie along the same axis as {draft.name(norm)}'s")
    scale, shift = affine.at_rank(len(shape) + 1)
    return scale[0], shift[0]


def after_norm(draft: FoldDraft, norm: ir.Node, affine: AffineMap) -> None:
    scale, shift = _norm_vectors(draft, norm, affine, draft.statistics(norm)[0].shape)
    draft.update_constant(norm, 1, scale, 0)
    draft.update_constant(norm, 2, scale, shift)


def before_norm(draft: FoldDraft, norm: ir.Node, affine: AffineMap) -> None:
    """If `norm` has the scale g and the shift h, then g · (s x + t) + h is again a batch norm, with mean 0."""
    gamma, own_scale, own_shift = draft.statistics(norm)
    scale, shift = _norm_vectors(draft, norm, affine, gamma.shape)
    draft.update_constant(norm, 1, scale, 0)
    draft.update_constant(norm, 2, 0, own_scale * shift + own_shift)
    draft.update_constant(norm, 3, 0, 0)
