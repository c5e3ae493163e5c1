"""Fits the input options to a model: which input they mean, where its channels lie, and what it will take."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from normserve.errors import Invalid, quoted
from normserve.models.fold.normalization import Normalization
from normserve.models.fold.onnx.chains import ARITHMETIC
from normserve.models.fold.options import Options
from normserve.models.fold.preprocessor_config import preprocessing_of
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import NORM, REARRANGING, attribute, op, readers
from normserve.models.onnx.inputs import inferred_input_types, input_types
from normserve.models.option_names import option
from normserve.models.refusals import listed, unknown_name
from normserve.models.samples import InputType

_COLOURS = (3, 4)
_WHITE = 255
_MAX_LISTED = 8


def input_value(editor: Editor, name: str) -> ir.Value:
    return next(value for value in editor.model.graph.inputs if value.name == name)


def normalization_of(editor: Editor, options: Options) -> tuple[Normalization, list[str]]:
    """What to bake in, and warnings about it."""
    given, value = preprocessing_of(options), _chosen(editor, options.input)
    name, shape = quoted(value.name, 200), editor.shapes.get(value)
    if not isinstance(value.type, ir.TensorType) or value.dtype not in FLOATS:
        kind = value.dtype.name.lower() if isinstance(value.type, ir.TensorType) and value.dtype else "no tensor"
        raise _bad("input", f"the input {name} takes {kind}, and only floats can be normalized; is it raw already?")
    if not shape:
        raise _bad("input", f"the input {name} has no known axes, so there is no telling where its channels are")
    if editor.opset < 7:
        raise _bad("input", f"normalizing an input needs opset 7, and the model has {editor.opset}")
    if value.is_graph_output():
        raise _bad("input", f"the input {name} is also an output, which would lose its name")
    counts = {len(given.mean), len(given.std)} - {1}
    if len(counts) > 1:
        raise _bad("input_std", f"there are {len(given.mean)} means and {len(given.std)} deviations")
    count = min(counts, default=None)
    axis = _channel_axis(value, shape, count) if options.input_channel_axis is None else options.input_channel_axis
    if not -len(shape) <= axis < len(shape):
        raise _bad("input_channel_axis", f"the input {name} has {len(shape)} axes, so it has no axis {axis}")
    axis = new_axis = axis % len(shape)
    described = input_types(editor.model)[value.name or ""]
    if count and isinstance(shape[axis], int) and shape[axis] != count:
        field = "input_mean" if len(given.mean) > 1 else "input_std"
        field = field if getattr(options, field) else "preprocessor_config"
        raise _bad(field, f"it has {count} channels, but the input {name}, {described}, has {shape[axis]}")
    if options.reverse_channels and not (count or isinstance(shape[axis], int)):
        raise _bad("reverse_channels", f"the input {name} has any number of channels; give a mean for each")
    if options.input_layout:
        if len(shape) != 4:
            raise _bad("input_layout", f"the input {name}, {described}, does not have four axes")
        new_axis = options.input_layout.channel_axis(4)

    old_dtype = value.dtype.numpy()
    normalization = Normalization(
        input=value.name or "",
        mean=given.mean,
        std=given.std,
        rescale=given.rescale,
        reverse=options.reverse_channels,
        old_dtype=old_dtype,
        new_dtype=np.dtype(options.input_dtype or old_dtype),
        rank=len(shape),
        old_axis=axis,
        new_axis=new_axis,
    )
    with np.errstate(all="ignore"):
        steps = np.concatenate([given.mean / given.rescale, given.rescale / given.std])
        if not np.isfinite(steps.astype(np.float32)).all() or not steps[-len(given.std) :].astype(np.float32).all():
            raise _bad("input_std", "mean / rescale and rescale / std must fit in float32")
    return normalization, _warnings(editor, value, normalization, given.flips_channels)


def new_input_types(editor: Editor, baked: Normalization | None) -> Mapping[str, InputType]:
    """What the new model will take."""
    types = inferred_input_types(editor)
    if baked:
        shape = list(types[baked.input].shape or ())
        if baked.channels:
            shape[baked.old_axis] = baked.channels
        shape.insert(baked.new_axis, shape.pop(baked.old_axis))
        types[baked.input] = InputType(baked.new_dtype, tuple(shape))
    return types


def _bad(field: str, why: str) -> Invalid:
    return Invalid.at(field, "invalid_value", f"{option(field)}: {why}" if field != "input" else why)


def _chosen(editor: Editor, name: str | None) -> ir.Value:
    names = [name for name, kind in input_types(editor.model).items() if not kind.optional]
    if name is None and len(names) != 1:
        known = listed([quoted(each) for each in names], _MAX_LISTED)
        message = f"the model has {len(names)} inputs ({known}); say which is normalized with {option('input')}"
        raise Invalid.at("input", "missing_field", message)
    if name is not None and name not in names:
        raise unknown_name("input", name, "input", names)
    return input_value(editor, names[0] if name is None else name)


def _channel_axis(value: ir.Value, shape: tuple[int | str, ...], count: int | None) -> int:
    """Axis 1, unless the first nodes or the extents show otherwise."""
    rank = len(shape)
    first = [node for node, _ in readers(value)]
    while len(first) == 1 and op(first[0]) in ("Identity", "Cast") and first[0].outputs:
        first = [node for node, _ in readers(first[0].outputs[0])]
    if rank > 1 and any(op(node) == "Conv" for node in first):
        return 1
    orders = {tuple(attribute(node, "perm", ())) if op(node) == "Transpose" else () for node in first}
    if rank > 2 and orders == {(0, rank - 1, *range(1, rank - 1))} and (rank > 3 or shape[1] != count):
        return rank - 1
    axes = (min(1, rank - 1), rank - 1, *{3: [0], 5: [2]}.get(rank, []))
    fitting = [axis for axis in axes if shape[axis] == count]
    coloured = [axis for axis in axes if shape[axis] in _COLOURS or (shape[axis] == 1 and rank == 4)]
    fixed = [axis for axis in range(1, rank) if isinstance(shape[axis], int)]
    features = fixed if fixed == [rank - 1] else []  # as in [batch, time, 80]
    return (*fitting, *coloured, *features, *axes)[0]


def _warnings(editor: Editor, value: ir.Value, baked: Normalization, flips_channels: bool) -> list[str]:
    warnings = []
    rescales = baked.mean.any() or (baked.std != baked.rescale).any()
    if rescales and (node := _own_normalization(editor, value)):
        warnings.append(
            f"The model seems to normalize its input already, in {editor.labels[node]}. If so, it now does it twice."
        )
    warnings += _mismatched_units(baked)
    if flips_channels and not baked.reverse:
        warnings.append(f"The config says that the model takes BGR; to feed it RGB, add {option('reverse_channels')}.")
    return warnings


def _mismatched_units(baked: Normalization) -> list[str]:
    """Means and deviations are published for pixels up to 1 and for pixels up to 255, and are easily mixed up."""
    if not (baked.new_dtype == np.uint8 or np.isclose(baked.rescale, 1 / _WHITE, rtol=0.01)):
        return []
    mean, std = baked.mean.max() / baked.rescale, baked.std / baked.rescale  # in grey levels
    if max(mean, std.max()) > 4 * _WHITE:
        return [f"The mean or the deviation suits pixels from 0 to 255: should {option('input_rescale')} be 1?"]
    if baked.new_dtype == np.uint8 and (0 < mean <= 1 or std.min() < 1):
        return [
            "The mean or the deviation suits pixels from 0 to 1, and uint8 goes to 255: "
            f"is {option('input_rescale')} 1/255 missing?"
        ]
    return []


def _own_normalization(editor: Editor, value: ir.Value) -> ir.Node | None:
    """A node that scales or shifts the input by a constant before any layer has read it."""
    pending = [value]
    while pending:
        for node, index in readers(pending.pop()):
            if op(node) == NORM or (op(node) in ARITHMETIC and any(each in editor.constants for each in node.inputs)):
                return node
            if op(node) in REARRANGING and index == 0:
                pending += node.outputs[:1]
    return None
