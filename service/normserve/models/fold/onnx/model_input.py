"""Checks the input normalization options against a model, and works out what the new model will take as input."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from normserve.errors import Invalid, quoted
from normserve.models.fold.normalization import Normalization
from normserve.models.fold.onnx.chains import ARITHMETIC
from normserve.models.fold.onnx.channel_axis import UnknownAxis, find_channel_axis, first_layers
from normserve.models.fold.options import FoldOptions
from normserve.models.fold.preprocessor_config import Preprocessing, preprocessing_of
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import NORM, REARRANGING, op, readers
from normserve.models.onnx.inputs import inferred_input_types, input_types
from normserve.models.refusals import listed, unknown_name
from normserve.models.samples import InputType
from normserve.pipeline.options import option

_MAX_PIXEL = 255
_MAX_LISTED_INPUTS = 8


def input_value(editor: Editor, name: str) -> ir.Value:
    return next(value for value in editor.model.graph.inputs if value.name == name)


def normalization_of(editor: Editor, options: FoldOptions) -> tuple[Normalization, list[str]]:
    """The normalization to bake in, and warnings about it. Raises Invalid if the options do not fit the model."""
    given, value = preprocessing_of(options), _selected_input(editor, options.input)
    _check_can_be_normalized(editor, value)
    assert value.dtype is not None
    name, shape = quoted(value.name, 200), editor.shapes[value]
    described = f"the input {name}, {input_types(editor.model)[value.name or '']},"
    counts = {len(given.mean), len(given.std)} - {1}
    if len(counts) > 1:
        raise _bad_option("input_std", f"there are {len(given.mean)} means and {len(given.std)} deviations")
    count = min(counts, default=None)
    if options.input_layout and len(shape) != 4:
        raise _bad_option("input_layout", f"{described} does not have four axes")

    axis, warnings = _channel_axis(editor, value, options, given, count)
    if axis is None:
        given = replace(given, mean=given.mean[:1], std=given.std[:1])
    elif count and isinstance(shape[axis], int) and shape[axis] != count:
        field = "input_mean" if len(given.mean) > 1 else "input_std"
        field = field if getattr(options, field) else "preprocessor_config"
        why = f"it has {count} channels, but {described} has {shape[axis]} on axis {axis}"
        raise _bad_option(field, f"{why}; if another axis holds them, give it with {option('input_channel_axis')}")
    elif options.reverse_channels and not (count or isinstance(shape[axis], int)):
        raise _bad_option("reverse_channels", f"the input {name} has any number of channels; give a mean for each")
    with np.errstate(all="ignore"):
        shift, scale = (given.mean / given.rescale).astype(np.float32), (given.rescale / given.std).astype(np.float32)
    if not (np.isfinite(shift).all() and np.isfinite(scale).all() and scale.all()):
        raise _bad_option("input_std", "mean / rescale and rescale / std must fit in float32")

    old_axis = axis or 0  # with one mean and one std for all channels, any axis gives the same model
    normalization = Normalization(
        input=value.name or "",
        mean=given.mean,
        std=given.std,
        rescale=given.rescale,
        reverse=options.reverse_channels,
        old_dtype=value.dtype.numpy(),
        new_dtype=np.dtype(options.input_dtype or value.dtype.numpy()),
        rank=len(shape),
        old_axis=old_axis,
        new_axis=options.input_layout.channel_axis(4) if options.input_layout else old_axis,
        axis_is_known=axis is not None,
    )
    return normalization, warnings + _warnings(editor, value, normalization, given.wants_bgr)


def new_input_types(editor: Editor, baked: Normalization | None) -> Mapping[str, InputType]:
    """The dtype and shape of each input of the new model."""
    types = inferred_input_types(editor)
    if baked:
        shape = list(types[baked.input].shape or ())
        if baked.channels:
            shape[baked.old_axis] = baked.channels
        shape.insert(baked.new_axis, shape.pop(baked.old_axis))
        types[baked.input] = InputType(baked.new_dtype, tuple(shape))
    return types


def _bad_option(field: str, why: str) -> Invalid:
    return Invalid.at(field, "invalid_value", f"{option(field)}: {why}" if field != "input" else why)


def _selected_input(editor: Editor, name: str | None) -> ir.Value:
    """The input called `name`, or the model's only required input if no name is given."""
    names = [name for name, kind in input_types(editor.model).items() if not kind.optional]
    if name is None and len(names) != 1:
        known = listed([quoted(each) for each in names], _MAX_LISTED_INPUTS)
        message = f"the model has {len(names)} inputs ({known}); say which is normalized with {option('input')}"
        raise Invalid.at("input", "missing_field", message)
    if name is not None and name not in names:
        raise unknown_name("input", name, "input", names)
    return input_value(editor, names[0] if name is None else name)


def _check_can_be_normalized(editor: Editor, value: ir.Value) -> None:
    name = quoted(value.name, 200)
    if not isinstance(value.type, ir.TensorType) or value.dtype not in FLOATS:
        kind = value.dtype.name.lower() if isinstance(value.type, ir.TensorType) and value.dtype else "no tensor"
        why = f"the input {name} takes {kind}, and only floats can be normalized; it may take raw pixels already"
    elif not editor.shapes.get(value):
        why = f"the input {name} is a scalar or has an unknown rank, so it has no axis that can hold the channels"
    elif editor.opset < 7:
        why = f"normalizing an input needs opset 7, and the model has {editor.opset}"
    elif value.is_graph_output():
        why = f"the input {name} is also an output, which would lose its name"
    else:
        return
    raise _bad_option("input", why)


def _channel_axis(
    editor: Editor, value: ir.Value, options: FoldOptions, given: Preprocessing, count: int | None
) -> tuple[int | None, list[str]]:
    """The input's channel axis, and warnings about it. The axis is None if it is unknown and makes no difference."""
    name, shape, layers = quoted(value.name, 200), editor.shapes[value], first_layers(editor, value)
    per_channel = bool(np.ptp(given.mean) or np.ptp(given.std) or options.reverse_channels or options.input_layout)
    if (stated := options.input_channel_axis) is not None:
        if not -len(shape) <= stated < len(shape):
            raise _bad_option("input_channel_axis", f"the input {name} has {len(shape)} axes, so no axis {stated}")
        axis = stated % len(shape)
        if not per_channel or not layers or shape[axis] == 1 or any(axis in layer.axes for layer in layers):
            return axis, []
        return axis, [
            f"{option('input_channel_axis')} is {stated}, but {layers[0]}. The check compares the two models along "
            "the axis that you gave, so it cannot notice if that axis is the wrong one."
        ]
    try:
        return find_channel_axis(layers, shape, count), []
    except UnknownAxis as reason:
        if not per_channel and (count is None or any(size == count or isinstance(size, str) for size in shape)):
            return None, []
        channels = f"the {count} channels" if count else "the channels"
        message = (
            f"cannot tell which axis of the input {name}, {input_types(editor.model)[value.name or '']}, holds "
            f"{channels}: {reason}. Give the axis with {option('input_channel_axis')}, counting from 0"
        )
        raise Invalid.at("input_channel_axis", "missing_field", message) from None


def _warnings(editor: Editor, value: ir.Value, baked: Normalization, wants_bgr: bool) -> list[str]:
    warnings = []
    changes_values = baked.mean.any() or (baked.std != baked.rescale).any()
    if changes_values and (node := _existing_normalization(editor, value)):
        warnings.append(
            f"The model seems to normalize its input already, in {editor.labels[node]}. If so, it now does it twice."
        )
    warnings += _pixel_range_warnings(baked)
    if wants_bgr and not baked.reverse:
        warnings.append(
            "The model wants BGR, because the config's image processor reverses the channels. Feed the new model BGR "
            f"images, or add {option('reverse_channels')} so that it takes RGB."
        )
    return warnings


def _pixel_range_warnings(baked: Normalization) -> list[str]:
    """Warns if the mean and std seem to be meant for pixels from 0 to 1 but are applied to 0 to 255, or the reverse."""
    if not (baked.new_dtype == np.uint8 or np.isclose(baked.rescale, 1 / _MAX_PIXEL, rtol=0.01)):
        return []
    mean, std = baked.mean.max() / baked.rescale, baked.std / baked.rescale  # in the units of the raw pixels
    if max(mean, std.max()) > 4 * _MAX_PIXEL:
        return [f"The mean or the deviation suits pixels from 0 to 255: should {option('input_rescale')} be 1?"]
    if baked.new_dtype == np.uint8 and (0 < mean <= 1 or std.min() < 1):
        return [
            "The mean or the deviation suits pixels from 0 to 1, and uint8 goes to 255: "
            f"is {option('input_rescale')} 1/255 missing?"
        ]
    return []


def _existing_normalization(editor: Editor, value: ir.Value) -> ir.Node | None:
    """A node that scales or shifts the input by a constant before any layer has read it."""
    pending = [value]
    while pending:
        for node, index in readers(pending.pop()):
            if op(node) == NORM or (op(node) in ARITHMETIC and any(each in editor.constants for each in node.inputs)):
                return node
            if op(node) in REARRANGING and index == 0:
                pending += node.outputs[:1]
    return None
