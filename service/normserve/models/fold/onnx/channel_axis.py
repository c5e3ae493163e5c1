"""Finds the axis of a model's input that holds the channels, from the first layers that read the input.

The dimensions alone can mislead: in [1, 3 crops, 3 channels, T, H, W], two axes have size 3. So each axis of the input
is followed through the nodes that rearrange it, until it arrives at a layer. The layer's definition says which axis of
its own input holds channels, and the input's axes that arrive there are the candidates. The dimensions only decide
among several candidates, as after a Flatten, or when no layer can be reached.

channel_axis_check.py tests the result by another method, which runs the model.

No axis is needed if the input normalization treats all channels alike.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import NORM, attribute, op, operand
from normserve.models.onnx.shape_inference import Extents
from normserve.models.refusals import CannotRewrite

CHANNELS_FIRST_LAYERS = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DeformConv", NORM)
"""The layers that read their channels from axis 1."""
CHANNELS_LAST_LAYERS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "LSTM", "GRU", "RNN")
"""The layers that read their channels, or features, from the last axis."""

_ELEMENTWISE = frozenset(
    "Abs Add Cast Ceil Celu Clip Cos Div Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Log Max "  # noqa: SIM905
    "Mean Min Mish Mul Neg Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Tanh "
    "Where".split()
)
_KEEP_AXES = frozenset(
    "AveragePool CastLike CenterCropPad DequantizeLinear Dropout DynamicQuantizeLinear Expand GlobalAveragePool "  # noqa: SIM905
    "GlobalMaxPool GridSample GroupNormalization InstanceNormalization LayerNormalization LpNormalization LpPool LRN "
    "MaxPool MeanVarianceNormalization Pad QuantizeLinear Resize RMSNormalization Slice Softmax Split Tile "
    "Upsample".split()
)
"""Operators that leave every axis of their first input in its place, though they may change its size."""
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_COLOURS = (3, 4)

_Origins = tuple[frozenset[int], ...]
"""For each axis of a tensor, the axes of the model's input that have been mapped to it, in whole or in part."""


@dataclass(frozen=True)
class FirstLayer:
    """A layer that reads the input with no other layer before it."""

    name: str
    axes: frozenset[int]
    """The axes of the input that lie wholly within the layer's channel axis."""
    channels: int | None
    """The size of the layer's channel axis, or None if it is not known."""
    channels_first: bool

    def __str__(self) -> str:
        *others, last = sorted(self.axes)
        axes = f"axes {', '.join(map(str, others))} and {last} together" if others else f"axis {last}"
        return f"{self.name} reads {axes} as its {f'{self.channels} ' if self.channels else ''}input channels"


class UnknownAxis(Exception):
    """The model does not show where its channels are. The message says why."""


def find_channel_axis(layers: list[FirstLayer], shape: Extents, count: int | None) -> int:
    """The channel axis of an input of this shape. `count` is the number of channels that the mean and std imply."""
    if not layers:
        axes = _by_size(shape, count, frozenset(range(len(shape))))
        if len(axes) == 1 and _is_usual(shape, axes[0]):
            return axes[0]
        raise UnknownAxis("no layer shows which axis it is, and the shape alone does not decide it")
    fitting = [(layer, axes) for layer in layers if (axes := _fitting_axes(layer, shape, count))]
    if not fitting:
        [axis, *others] = frozenset[int]().union(*(layer.axes for layer in layers))
        if count and not others and isinstance(shape[axis], int):
            # The layers agree on this axis, so return it. The caller reports that the number of channels does not
            # match.
            return axis
        raise UnknownAxis(str(layers[0]))
    agreed = set.intersection(*(set(axes) for _, axes in fitting))
    if len(agreed) == 1:
        return agreed.pop()
    examples = {layer.axes: layer for layer, _ in fitting}
    raise UnknownAxis(", while ".join(map(str, list(examples.values())[:2])))


def _fitting_axes(layer: FirstLayer, shape: Extents, count: int | None) -> list[int]:
    """The input axes that the layer reads as channels, and whose size can match `count`."""
    if len(layer.axes) > 1:
        if len(shape) > 4 and any(isinstance(shape[axis], str) for axis in layer.axes):
            # This is ambiguous: an axis of size 3 may count crops or frames, while the dynamic axis holds the channels.
            return []
        # An axis of size 1 cannot be followed through a reshape, so any such axis may be a grey image's single channel.
        return _by_size(shape, count, layer.axes | {axis for axis, size in enumerate(shape) if size == 1})
    [axis] = layer.axes
    if count:
        if isinstance(shape[axis], int) or layer.channels is None:
            return [axis] if shape[axis] == count or isinstance(shape[axis], str) else []
        # A convolution may read several copies of a dynamic axis side by side, as it does after SpaceToDepth.
        return [axis] if layer.channels == count or (layer.channels_first and layer.channels % count == 0) else []
    # A matrix product over an image's last axis may be a resize, so it only counts if that axis could hold colours.
    return [axis] if layer.channels_first or len(shape) < 4 or (layer.channels or shape[axis]) in _COLOURS else []


def _by_size(shape: Extents, count: int | None, axes: frozenset[int]) -> list[int]:
    """The axes whose size is `count`. Without a count, the axes of size 3 or 4 (colour), or else of size 1 (grey)."""
    if len(shape) == 1:
        return [0]
    if count:
        return sorted(axis for axis in axes if shape[axis] == count)
    coloured = sorted(axis for axis in axes if shape[axis] in _COLOURS)
    return coloured or sorted(axis for axis in axes if shape[axis] == 1 and len(shape) == 4 and axis in (1, 3))


def _is_usual(shape: Extents, axis: int) -> bool:
    """Whether the size of an axis is enough to take it for the channel axis, with no layer to confirm it."""
    if len(shape) == 4:
        return axis in (1, 3)
    # Video and multi-crop inputs have no standard axis order, so any dynamic axis between the batch and the last two
    # axes could also hold the channels.
    return len(shape) < 4 or (axis > 0 and all(isinstance(size, int) for size in shape[1:-2]))


def first_layers(editor: Editor, model_input: ir.Value) -> list[FirstLayer]:
    """The first layers whose channel axis holds some axis of the input, in the order of the graph."""
    origins = {model_input: tuple(frozenset([axis]) for axis in range(len(editor.shapes[model_input])))}
    after_a_layer: set[ir.Value] = set()
    layers: list[FirstLayer] = []
    for node in editor.model.graph.all_nodes():
        if not after_a_layer.isdisjoint(node.inputs):
            after_a_layer.update(node.outputs)
        elif origins.keys().isdisjoint(node.inputs):
            continue
        elif op(node) in CHANNELS_FIRST_LAYERS + CHANNELS_LAST_LAYERS:
            after_a_layer.update(node.outputs)
            layers += _as_first_layer(editor, node, origins)
        else:
            with suppress(CannotRewrite, LookupError, TypeError, ValueError):  # an unknown shape, or an invalid node
                if (moved := _output_origins(editor, node, origins)) is not None:
                    origins |= dict.fromkeys(node.outputs if op(node) == "Split" else node.outputs[:1], moved)
    return layers


def _as_first_layer(editor: Editor, node: ir.Node, origins: dict[ir.Value, _Origins]) -> Iterator[FirstLayer]:
    data, weights = operand(node, 0), operand(node, 3 if op(node).startswith("QLinear") else 1)
    channels_first = op(node) in CHANNELS_FIRST_LAYERS
    axis = 1 if channels_first else -2 if attribute(node, "transA") else -1
    weights_axis = -1 if attribute(node, "transB") or op(node) in ("LSTM", "GRU", "RNN") else -2
    if op(node) in ("Gemm", "MatMul") and data not in origins:  # W x, with the weights on the left
        data, weights, axis, weights_axis = weights, data, weights_axis, axis
    if (
        data is None
        or data not in origins
        or weights in origins
        or not -len(origins[data]) <= axis < len(origins[data])
    ):
        return
    occurrences = Counter(each for axes in origins[data] for each in axes)
    whole = frozenset(each for each in origins[data][axis] if occurrences[each] == 1)
    sizes = list(editor.shapes.get(data, ())[axis:][:1])
    if not channels_first and weights is not None:
        stored = editor.constants.stored(weights)
        sizes += (stored.shape.numpy() if stored else editor.shapes.get(weights, ()))[weights_axis:][:1]
    if whole:
        channels = next((size for size in sizes if isinstance(size, int)), None)
        yield FirstLayer(editor.labels[node], whole, channels, channels_first)


def _output_origins(editor: Editor, node: ir.Node, origins: dict[ir.Value, _Origins]) -> _Origins | None:
    """Where the input's axes lie in a node's output, or None if the node is not one that can be followed."""
    kind, data = op(node), node.inputs[0]
    if kind in _ELEMENTWISE or kind == "Concat":
        parts = [origins[value] for value in node.inputs if value in origins]
        return _broadcast(parts, len(editor.shapes.get(node.outputs[0], ())))
    if data is None or data not in origins:
        return None
    own = origins[data]
    if kind in _KEEP_AXES:
        return _broadcast([own], len(editor.shapes.get(node.outputs[0], ())))
    if kind == "Transpose":
        return tuple(own[axis] for axis in attribute(node, "perm") or reversed(range(len(own))))
    if kind == "Gather":
        axis, added = range(len(own))[attribute(node, "axis", 0)], len(editor.shapes[node.outputs[0]]) - len(own) + 1
        return own[:axis] + (own[axis],) * added + own[axis + 1 :]
    if kind == "SpaceToDepth":
        return own[0], own[1] | own[2] | own[3], own[2], own[3]
    if kind.startswith("Reduce"):
        listed = operand(node, 1)
        reduced = attribute(node, "axes") if listed is None else editor.constants.read(listed).tolist()
        reduced = {axis % len(own) for axis in reduced}
        kept = [frozenset() if axis in reduced else each for axis, each in enumerate(own)]
        return tuple(each for axis, each in enumerate(kept) if attribute(node, "keepdims", 1) or axis not in reduced)
    if kind in _RESHAPES:
        return _reshaped(own, editor.shapes[data], editor.shapes[node.outputs[0]])
    return None


def _broadcast(operands: list[_Origins], rank: int) -> _Origins:
    """Broadcasting aligns the operands with the last axes of the result."""
    rank = max(rank, *map(len, operands))
    padded = [(frozenset[int](),) * (rank - len(each)) + each for each in operands]
    return tuple(frozenset[int]().union(*axes) for axes in zip(*padded, strict=True))


def _reshaped(origins: _Origins, old: Extents, new: Extents) -> _Origins:
    """Matches the old axes with the new ones from both ends. Those left in the middle are treated as one group."""
    if _only_changes_the_batch(old, new):
        batch = len(old) - len(new) + 1
        return frozenset[int]().union(*origins[:batch]), *origins[batch:]
    result = [frozenset[int]()] * len(new)
    sources = [(size, each) for size, each in zip(old, origins, strict=True) if size != 1]
    targets = [(size, axis) for axis, size in enumerate(new) if size != 1]
    for end in (-1, 0):
        while sources and targets:
            (source_size, source), (target_size, axis) = sources[end], targets[end]
            if source_size == target_size:
                del sources[end], targets[end]
            elif isinstance(source_size, str) or isinstance(target_size, str) or not (source_size and target_size):
                break
            elif source_size % target_size == 0:  # the old axis is split, and the new one is a piece of it
                sources[end] = source_size // target_size, source
                del targets[end]
            elif target_size % source_size == 0:  # the old axis is merged with its neighbours
                targets[end] = target_size // source_size, axis
                del sources[end]
            else:
                break
            result[axis] |= source
    for _, axis in targets:
        result[axis] = result[axis].union(*(source for _, source in sources))
    return tuple(result)


def _only_changes_the_batch(old: Extents, new: Extents) -> bool:
    """Whether a reshape looks like that of [batch, frames, C, H, W] to [-1, 3, H, W], despite dynamic dimensions.

    Shape inference loses the names of dynamic dimensions in such a reshape, so they cannot be matched exactly.
    """
    if not 4 <= len(new) <= len(old) or not (new[1] in _COLOURS or new[-1] in _COLOURS):
        return False
    pairs = zip(old[len(old) - len(new) + 1 :], new[1:], strict=True)
    return all(one == other or isinstance(one, str) or isinstance(other, str) for one, other in pairs)
