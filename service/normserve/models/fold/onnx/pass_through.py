"""The rules for carrying a scale and shift across nodes that have no weights to absorb them.

If a node only rearranges elements, the map commutes with it once the map is rearranged in the same way. If a node
combines elements, they must all have the same scale and shift. The node must also be an average, whose weights sum to
1, or a maximum, for which the scale must be positive.

Each rule takes the map on one side of the node and returns the map on the other side. `forward` is true when the map
goes from the node's input to its output.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx.affine import MAX_ELEMENTS, AffineMap
from normserve.models.fold.onnx.draft import FoldDraft
from normserve.models.fold.onnx.layers import pads
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.graph import attribute, op, operand, operands
from normserve.models.refusals import CannotRewrite


def _source_and_target(node: ir.Node, forward: bool) -> tuple[ir.Value, ir.Value]:
    """The tensor that has the map now, and the tensor on the other side of the node."""
    data, output = operands(node)[0], node.outputs[0]
    return (data, output) if forward else (output, data)


def _attribute_or_input(draft: FoldDraft, node: ir.Node, name: str, index: int) -> list | None:
    """Reads a list that older opsets give as the attribute `name`, and newer ones as the input at `index`."""
    if operand(node, index) is None:
        return attribute(node, name)
    return draft.constants.read(draft.constant(node, index, f"list of {name}")).ravel().tolist()


def _require_uniform(draft: FoldDraft, node: ir.Node, affine: AffineMap, axes: Sequence[int]) -> AffineMap:
    """Returns the map unchanged, provided that it does not vary along the axes that the node works on."""
    if affine.extents.keys() & axes:
        raise CannotRewrite(f"{draft.name(node)} works along an axis on which the scale or shift varies")
    return affine


def _identity(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    return affine


def _dropout(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    if draft.editor.opset < 7:
        training = not attribute(node, "is_test")
    else:
        training = operand(node, 2) is not None and bool(draft.read_float64(node, 2, "training mode").any())
    if training:
        raise CannotRewrite(f"{draft.name(node)} is in training mode")
    return affine


def _cast(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    kinds = [draft.constants.dtypes.get(value) for value in _source_and_target(node, forward)]
    types = {FLOATS[kind] for kind in kinds if kind in FLOATS}
    if not all(kind in FLOATS for kind in kinds):
        raise CannotRewrite(f"{draft.name(node)} is not a cast from one float type to another")
    if len(types) > 1:
        draft.cast_to.update(each for each in types if each.itemsize == min(other.itemsize for other in types))
    return affine


def _transpose(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    order = attribute(node, "perm") or range(len(draft.shape(node.outputs[0], node)))[::-1]
    inverse = [order.index(axis) for axis in range(len(order))]
    return affine.rearranged(len(order), lambda array: array.transpose(order if forward else inverse))


def _reshape(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    if not affine.extents:
        return affine
    moved = affine.reshaped(*(draft.shape(value, node) for value in _source_and_target(node, forward)))
    if moved is None:
        raise CannotRewrite(f"open extents (dynamic dimensions) hide where {draft.name(node)} puts the channels")
    return moved


def _pool(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    if "Max" in node.op_type and (affine.scale <= 0).any():
        raise CannotRewrite(f"{draft.name(node)} takes a maximum, which a scale that is not positive would change")
    reads_padding = pads(draft, node, attribute(node, "kernel_shape", ())) or attribute(node, "ceil_mode")
    if affine.shifts and attribute(node, "count_include_pad") and reads_padding:
        raise CannotRewrite(f"{draft.name(node)} averages over padding, which would not be shifted")
    return _require_uniform(draft, node, affine, range(2, affine.scale.ndim))


def _mean(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    rank = len(draft.shape(operands(node)[0], node))
    default = () if attribute(node, "noop_with_empty_axes") else range(rank)
    axes = tuple(sorted({axis % rank for axis in _attribute_or_input(draft, node, "axes", 1) or default}))
    if attribute(node, "keepdims", 1):
        return _require_uniform(draft, node, affine, axes)
    if forward:
        return _require_uniform(draft, node, affine, axes).rearranged(rank, lambda array: array.squeeze(axes))
    return affine.rearranged(rank - len(axes), lambda array: np.expand_dims(array, axes))


def _slice(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    rank = len(draft.shape(operands(node)[0], node))
    axes = _attribute_or_input(draft, node, "axes", 3) or range(
        len(_attribute_or_input(draft, node, "starts", 1) or ())
    )
    return _require_uniform(draft, node, affine, [axis % rank for axis in axes])


def _pad(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    widths = _attribute_or_input(draft, node, "pads", 1) or attribute(node, "paddings", [])
    if attribute(node, "mode", "constant") == "constant" and any(width > 0 for width in widths):
        filler = draft.read_float64(node, 2, "constant") if operand(node, 2) else attribute(node, "value", 0)
        if affine.shifts or np.any(filler):
            raise CannotRewrite(f"{draft.name(node)} pads with a constant, which would not be scaled and shifted")
    rank = len(draft.shape(operands(node)[0], node))
    axes = list(_attribute_or_input(draft, node, "axes", 3) or range(rank))
    return _require_uniform(
        draft, node, affine, [axis % rank for axis, width in zip(axes * 2, widths, strict=True) if width]
    )


def _tile(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    repeats = _attribute_or_input(draft, node, "repeats", 1) or ()
    return _require_uniform(draft, node, affine, [axis for axis, times in enumerate(repeats) if times != 1])


def _gather(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    """Crosses a Gather whose indices are a constant list.

    To go upstream along an axis on which the map varies, the list must be a permutation, so that it can be inverted.
    """
    indices = draft.constants.read(draft.constant(node, 1, "list of indices"))
    if indices.ndim != 1 or not indices.size:
        raise CannotRewrite(f"{draft.name(node)} does not gather by a plain list")
    shape = draft.shape(operands(node)[0], node)
    axis = attribute(node, "axis", 0) % len(shape)
    if axis not in affine.extents:
        return affine
    if not forward:
        if shape[axis] != len(indices) or len(set(indices % len(indices))) < len(indices):
            return _require_uniform(draft, node, affine, [axis])
        indices = np.argsort(indices % len(indices))
    return affine.rearranged(len(shape), lambda array: array.take(indices, axis))


def _resize(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    """Every interpolation mode is a weighted average, so the map only has to be uniform along the resized axes."""
    transform = attribute(node, "coordinate_transformation_mode")
    if transform == "tf_crop_and_resize":
        raise CannotRewrite(f"{draft.name(node)} may fill in a constant, which would not be scaled and shifted")
    if not affine.extents:
        return affine
    shape = draft.shape(_source_and_target(node, forward)[1], node)
    axes = [axis % len(shape) for axis in attribute(node, "axes") or range(len(shape))]
    if operand(node, 3) is None:
        scales = _attribute_or_input(draft, node, "scales", 2 if len(node.inputs) > 2 else 1) or ()
        resized = [axis for axis, scale in zip(axes, scales, strict=True) if scale != 1]
    elif attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
        resized = [axis for axis in axes if shape[axis] != affine.extents.get(axis)]
    else:
        resized = axes
    return _require_uniform(draft, node, affine, axes if transform == "tf_half_pixel_for_nn" else resized)


def _depth_and_space(draft: FoldDraft, node: ir.Node, affine: AffineMap, forward: bool) -> AffineMap:
    """Crosses DepthToSpace or SpaceToDepth. Each channel on the space side is blocksize² channels on the depth side."""
    _require_uniform(draft, node, affine, (2, 3))
    if 1 not in affine.extents:
        return affine
    block = attribute(node, "blocksize") ** 2
    # In CRD mode, the depth channels of one space channel are adjacent. In DCR mode they are C apart, where C is the
    # number of channels on the space side.
    axis = 2 if attribute(node, "mode") == "CRD" else 1

    def to_depth(array: np.ndarray) -> np.ndarray:
        return np.expand_dims(array, axis).repeat(block, axis).reshape(len(array), -1)

    def to_space(array: np.ndarray) -> np.ndarray:
        blocks = array.reshape(len(array), *((-1, block) if axis == 2 else (block, -1)))
        if (blocks != blocks.take([0], axis)).any():
            raise CannotRewrite(f"{draft.name(node)} would put channels with different scales into one")
        return blocks.take(0, axis)

    if forward != (op(node) == "SpaceToDepth"):
        return affine.rearranged(2, to_space)
    if affine.scale.size * block > MAX_ELEMENTS:
        raise ValueError("the map would be too large")
    return affine.rearranged(2, to_depth)


PASS_THROUGH: dict[str, Callable[[FoldDraft, ir.Node, AffineMap, bool], AffineMap]] = {
    "Identity": _identity,
    "Dropout": _dropout,
    "Transpose": _transpose,
    **dict.fromkeys(["Reshape", "Flatten", "Squeeze", "Unsqueeze"], _reshape),
    **dict.fromkeys(["AveragePool", "GlobalAveragePool", "MaxPool", "GlobalMaxPool"], _pool),
    "ReduceMean": _mean,
    "Slice": _slice,
    "Pad": _pad,
    "Cast": _cast,
    "Tile": _tile,
    "Gather": _gather,
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _depth_and_space),
}
"""The rule for each operator. A rule carries the map between the node's first input and its first output."""


def _parts(draft: FoldDraft, node: ir.Node) -> tuple[Sequence[ir.Value], int, int]:
    """Returns a Concat's inputs or a Split's outputs, their rank, and the axis along which they are joined."""
    parts = operands(node) if op(node) == "Concat" else node.outputs
    rank = len(draft.shape(parts[0], node))
    return parts, rank, attribute(node, "axis", int(op(node) == "Concat")) % rank


def _lengths(draft: FoldDraft, node: ir.Node, parts: Sequence[ir.Value], axis: int) -> list[int]:
    lengths = [length for part in parts if isinstance(length := draft.shape(part, node)[axis], int)]
    if len(lengths) < len(parts):
        raise CannotRewrite(f"the lengths of {draft.name(node)}'s parts are not known until run time")
    return lengths


def maps_of_parts(draft: FoldDraft, node: ir.Node, affine: AffineMap) -> list[AffineMap]:
    """Turns the map of the joined tensor of a Concat or a Split into the map of each part."""
    parts, _, axis = _parts(draft, node)
    return affine.split(axis, _lengths(draft, node, parts, axis)) if axis in affine.extents else [affine] * len(parts)


def map_of_whole(draft: FoldDraft, node: ir.Node, affine: AffineMap, index: int) -> AffineMap:
    """Turns the map of part `index` of a Concat or a Split into a map of the joined tensor."""
    parts, rank, axis = _parts(draft, node)
    lengths = _lengths(draft, node, parts, axis)
    return affine.padded(rank, axis, sum(lengths[:index]), lengths[index], sum(lengths[index + 1 :]))


def map_of_operand(draft: FoldDraft, node: ir.Node, value: ir.Value, affine: AffineMap) -> AffineMap:
    """Turns the map of an elementwise node's result into the map of one operand.

    The operand must not be broadcast along any axis on which the map varies.
    """
    rank, shape = len(draft.shape(node.outputs[0], node)), draft.shape(value, node)
    missing = rank - len(shape)
    if any(axis < missing or shape[axis - missing] != extent for axis, extent in affine.extents.items()):
        raise CannotRewrite(f"{draft.name(node)} may broadcast one of its operands across the channels")
    return affine.rearranged(rank, lambda array: array.reshape(array.shape[missing:]))
