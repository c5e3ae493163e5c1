"""The layers that take a batch norm in. With s and t the batch norm's scale and shift:

after a layer       s · (W x + b) + t  =  (s W) x + (s · b + t)       s scales the output channels
before a layer      W (s · x + t) + b  =  (W s) x + (W t + b)         s scales the input channels

The second does not hold where a convolution pads, because the padding would have to be shifted too.
Another batch norm is a layer whose W is diagonal.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx import weights
from normserve.models.fold.onnx.affine import Affine
from normserve.models.fold.onnx.move import Move
from normserve.models.onnx.graph import attribute, op, operand, operands
from normserve.models.refusals import CannotRewrite
from normserve.operators.fuse_batch_normalization import WeightsFormat, scale_weights, weights_view


def channel_vectors(
    move: Move, layer: ir.Node, affine: Affine, axis: int, extent: int
) -> tuple[np.ndarray, np.ndarray]:
    vectors = affine.along(axis, extent)
    if vectors is None:
        if axis in affine.extents and len(affine.extents) > 1:
            raise CannotRewrite(f"positions within one of {move.name(layer)}'s channels would need different scales")
        raise CannotRewrite(f"it does not run over the axis of {move.name(layer)}'s channels")
    return vectors


def _rebias(move: Move, layer: ir.Node, scale: np.ndarray | float, shift: np.ndarray, weights_at: int = 1) -> None:
    """Plans `bias · scale + shift` for a Conv, a ConvTranspose, a Gemm or a MatMul."""
    if operand(layer, 2) is None and not shift.any():
        return
    bias = attribute(layer, "beta", 1) * move.exact(layer, 2, "bias") if operand(layer, 2) else 0
    value = move.floats(layer, "bias", bias * scale + shift, move.dtype(layer, weights_at))
    if op(layer) == "MatMul":
        if move.editor.opset < 7:
            raise CannotRewrite(f"giving {move.name(layer)} a bias needs opset 7")
        move.added_nodes += len(move.shape(layer.outputs[0], layer)) != 2
        move.edits.append(partial(move.editor.add_bias, layer, value))
        return
    move.set(layer, 2, value)
    move.edits.append(partial(layer.attributes.pop, "beta", None))
    if op(layer) == "Gemm" and move.editor.opset < 7:
        move.edits.append(partial(layer.attributes.add, ir.AttrInt64("broadcast", 1)))


def pads(move: Move, node: ir.Node, kernel: tuple[int, ...]) -> bool:
    """SAME pads an axis if its last window reaches past the end. That of an open axis may start at the last element."""
    if any(attribute(node, "pads", ())):
        return True
    if not attribute(node, "auto_pad", "").startswith("SAME"):
        return False
    extents = move.editor.shapes.get(operands(node)[0], ())[2:] or ("open",) * len(kernel)
    strides, dilations = (attribute(node, name) or (1,) * len(kernel) for name in ("strides", "dilations"))
    return any(
        (size - 1) * dilation > ((extent - 1) % stride if isinstance(extent, int) else 0)
        for extent, size, stride, dilation in zip(extents, kernel, strides, dilations, strict=True)
    )


def after_convolution(move: Move, layer: ir.Node, affine: Affine) -> None:
    transposed = op(layer) == "ConvTranspose"
    form, groups = (WeightsFormat.IOHW, attribute(layer, "group", 1)) if transposed else (WeightsFormat.OIHW, 1)
    scale, shift = channel_vectors(move, layer, affine, 1, _extent(move, layer, 1, form, groups))
    weights.scale(move, layer, 1, scale, form, groups)
    _rebias(move, layer, scale, shift)


def before_convolution(move: Move, layer: ir.Node, affine: Affine) -> None:
    shape, groups = weights.weights_shape(move, layer), attribute(layer, "group", 1)
    if affine.shifts and pads(move, layer, shape[2:]):
        raise CannotRewrite(f"{move.name(layer)} pads with zeros, which the shift would not reach")
    # A convolution's input channels lie in its weights where a transposed convolution's output channels do.
    scale, shift = channel_vectors(move, layer, affine, 1, _extent(move, layer, 1, WeightsFormat.IOHW, groups))
    weights.scale(move, layer, 1, scale, WeightsFormat.IOHW, groups)
    response = scale_weights(move.exact(layer, 1, "weight"), shift, WeightsFormat.IOHW, groups)
    _rebias(move, layer, 1, response.reshape(shape[0], -1).sum(axis=1))


def _extent(move: Move, layer: ir.Node, index: int, form: WeightsFormat, groups: int = 1) -> int:
    shape = weights.weights_shape(move, layer, index)
    if len(shape) < 2 or groups < 1 or shape[0] % groups or not all(shape):
        raise CannotRewrite(f"{move.name(layer)}'s weights, of shape {list(shape)}, have no axis of channels")
    return groups * weights_view(shape, form, groups)[2]


def _rank(move: Move, product: ir.Node) -> int:
    if op(product) == "Gemm":
        return 2
    if any(len(move.shape(value, product)) < 2 for value in product.inputs if value is not None):
        raise CannotRewrite(f"{move.name(product)} multiplies by a vector")
    return len(move.shape(product.outputs[0], product))


def after_product(move: Move, layer: ir.Node, affine: Affine) -> None:
    """In A B, the columns come from B and the rows from A; the one that is constant must give the channels."""
    rank = _rank(move, layer)
    index = 0 if layer.inputs[0] in move.constants and layer.inputs[1] not in move.constants else 1
    last = bool(attribute(layer, ("transA", "transB")[index])) != bool(index)
    form = WeightsFormat.HWIO if last else WeightsFormat.HWOI
    scale, shift = channel_vectors(move, layer, affine, rank - 2 + index, _extent(move, layer, index, form))
    weights.scale(move, layer, index, scale, form)
    shape = (-1,) if index else (-1, 1)
    _rebias(move, layer, scale.reshape(shape), shift.reshape(shape), index)


def before_product(move: Move, layer: ir.Node, index: int, affine: Affine) -> np.ndarray:
    """Scales the weights, which are the other operand, and returns what the shift adds to the output."""
    rank, other = _rank(move, layer), 1 - index
    if len(weights.weights_shape(move, layer, other)) != 2:
        raise CannotRewrite(f"{move.name(layer)}'s weights are not one matrix")
    # Whether the product sums over the last axis of A and of B, or over the one before it.
    last = not attribute(layer, "transA"), bool(attribute(layer, "transB"))
    form = WeightsFormat.HWIO if last[other] else WeightsFormat.HWOI
    scale, shift = channel_vectors(move, layer, affine, rank - 2 + last[index], _extent(move, layer, other, form))
    weights.scale(move, layer, other, scale, form)
    matrix = move.exact(layer, other, "weight")
    response = attribute(layer, "alpha", 1) * (shift @ (matrix.T if last[other] else matrix))
    return response[:, None] if index else response


def add_to_bias(move: Move, layer: ir.Node, shift: np.ndarray, weights_at: int) -> None:
    _rebias(move, layer, 1, shift, weights_at)


def _parameters(move: Move, norm: ir.Node, affine: Affine, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    if any(shape[axis - 1 : axis] != (extent,) for axis, extent in affine.extents.items()):
        raise CannotRewrite(f"it does not run over the same axis as {move.name(norm)}")
    scale, shift = affine.at_rank(len(shape) + 1)
    return scale[0], shift[0]


def after_norm(move: Move, norm: ir.Node, affine: Affine) -> None:
    scale, shift = _parameters(move, norm, affine, move.statistics(norm)[0].shape)
    move.update(norm, 1, scale, 0)
    move.update(norm, 2, scale, shift)


def before_norm(move: Move, norm: ir.Node, affine: Affine) -> None:
    """g · (s x + t) + h, with g and h the other's scale and shift, is a batch norm with mean 0."""
    gamma, own_scale, own_shift = move.statistics(norm)
    scale, shift = _parameters(move, norm, affine, gamma.shape)
    move.update(norm, 1, scale, 0)
    move.update(norm, 2, 0, own_scale * shift + own_shift)
    move.update(norm, 3, 0, 0)
