"""Bakes input normalization into a model.

The normalization is first written as plain nodes behind a new input. The Gather, Sub and Mul are then folded into the
first layers where that is possible.

  raw → Cast → Transpose → Gather (channel order) → Sub (mean / rescale) → Mul (rescale / std) → the old model
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from normserve.models.accuracy import default_tolerance
from normserve.models.fold.normalization import Normalization
from normserve.models.fold.onnx import channel_order
from normserve.models.fold.onnx.draft import STANDARD_NORMAL, FoldCandidate, InputStatistics
from normserve.models.fold.onnx.driver import FoldDriver, PlannedFold
from normserve.models.fold.onnx.model_input import input_value
from normserve.models.fold.onnx.round_trips import drop_round_trips
from normserve.models.fold.report import BakedInput, FoldOutcome, PlainNode
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import op
from normserve.models.refusals import CannotRewrite
from normserve.models.rounding import unit_roundoff
from normserve.tensors import DType

# The names of the two folds, as a failed check reports them.
SCALING, ORDER = "the input's scale and shift", "the input's channel order"
_NODE_NAMES = {"Cast": "cast", "Transpose": "layout", "Gather": "order", "Sub": "shift", "Mul": "scale"}
_PIXEL_DEVIATION = 64.0
"""A typical standard deviation of pixels from 0 to 255."""


def bake(driver: FoldDriver, baked: Normalization) -> BakedInput:
    """Changes the driver's model so that it takes the raw input, and returns the summary for the report."""
    editor, statistics = driver.editor, _raw_statistics(baked)
    dtype = _working_dtype(baked, statistics)
    stayed: dict[ir.Node, str] = {}  # the new nodes that may remain in the model, each with the reason
    value = _converted_input(editor, baked, dtype, stayed)
    outcomes, order = [], slice(None)
    if baked.reverse and editor.shapes[value][baked.old_axis] != 1:
        node, outcome = _reverse_channels(driver, value, baked.old_axis)
        outcomes.append(outcome)
        if outcome.folded:
            order = slice(None, None, -1)  # the nodes that follow see the channels as the caller gives them
        else:
            stayed[node], value = outcome.reason or "", node.outputs[0]

    nodes = []
    for kind, vector, neutral in (("Sub", baked.mean / baked.rescale, 0), ("Mul", baked.rescale / baked.std, 1)):
        if (vector != neutral).any():
            constant = editor.constants.of_floats(baked.along(vector[order], baked.old_axis), dtype)
            nodes.append(_insert(editor, value, kind, constant))
            value = nodes[-1].outputs[0]
    if nodes:
        shape = [-1 if axis == baked.old_axis else 1 for axis in range(baked.rank)]
        aligned = InputStatistics(*(each[order].reshape(shape) for each in statistics))
        outcomes.append(outcome := driver.fold_into_readers(FoldCandidate(SCALING, tuple(nodes), statistics=aligned)))
        if outcome.into:
            # If only the scale was folded, the driver has turned the Mul into the Sub, so it gets the Sub's name.
            editor.labels[nodes[-1]] = nodes[-1].name = editor.labels[nodes[0]]
        stayed |= dict.fromkeys(nodes, outcome.reason or "")
    # An NHWC model often starts with a Transpose to NCHW. With a new NCHW input, that cancels the Transpose just added.
    drop_round_trips(editor, [node for node in stayed if op(node) == "Transpose"])
    return _summary(editor, baked, outcomes, stayed)


def _converted_input(editor: Editor, baked: Normalization, dtype: DType, stayed: dict[ir.Node, str]) -> ir.Value:
    """Replaces the model's input, and returns a tensor with its raw values in the old layout and in `dtype`."""
    old = input_value(editor, baked.input)
    shape = list(editor.shapes[old])
    if baked.channels:
        shape[baked.old_axis] = baked.channels
    value = _replace_input(editor, old, baked, shape)
    if baked.new_dtype != dtype.numpy:
        value = _cast(editor, value, dtype.numpy, stayed)
    if baked.new_axis != baked.old_axis:
        node = _insert(editor, value, "Transpose", perm=baked.permutation)
        stayed[node], value = "no layer changes the layout", node.outputs[0]
    editor.shapes[value] = tuple(shape)
    if dtype.numpy != baked.old_dtype:
        _cast(editor, value, baked.old_dtype, stayed)  # the Sub and Mul are inserted before this Cast
    return value


def _reverse_channels(driver: FoldDriver, value: ir.Value, axis: int) -> tuple[ir.Node, FoldOutcome]:
    """Inserts a Gather that reverses the channels, and tries to fold it into the first layers."""
    editor = driver.editor
    indices = editor.constants.of_integers(np.arange(int(editor.shapes[value][axis]), dtype=np.int64)[::-1].copy())
    node = _insert(editor, value, "Gather", indices, axis=axis)
    try:
        with driver.planning(FoldCandidate(ORDER, (node,), statistics=STANDARD_NORMAL)) as draft:
            channel_order.fold(draft, axis)
    except CannotRewrite as reason:
        return node, FoldOutcome(name=ORDER, folded=False, reason=f"the channel order stays: {reason}")
    return node, FoldOutcome(name=ORDER, folded=True, into=driver.apply(PlannedFold(draft, False, STANDARD_NORMAL)))


def _summary(
    editor: Editor, baked: Normalization, outcomes: list[FoldOutcome], stayed: dict[ir.Node, str]
) -> BakedInput:
    dropped = set(editor.dropped)
    layers = (name for outcome in outcomes if outcome.into for name in outcome.into.split(", "))
    return BakedInput(
        input=baked.input,
        dtype=baked.new_dtype.name,
        layout={1: "NCHW", 3: "NHWC"}.get(baked.new_axis) if baked.rank == 4 else None,
        channel_axis=baked.new_axis if baked.axis_is_known else None,
        reverse_channels=baked.reverse,
        mean=baked.mean.tolist(),
        std=baked.std.tolist(),
        rescale=baked.rescale,
        into=", ".join(dict.fromkeys(layers)) or None,
        stayed=[
            PlainNode(name=editor.labels[node], operator=node.op_type, reason=stayed[node])
            for node in editor.model.graph
            if node in stayed and node not in dropped and op(node) != "Identity"
        ],
        note="Decoding, resizing and cropping remain the caller's.",
    )


def _insert(editor: Editor, value: ir.Value, op_type: str, *constants: ir.Value, **attributes: Any) -> ir.Node:
    return editor.insert_after(value, f"normalize/{_NODE_NAMES[op_type]}", op_type, *constants, **attributes)


def _replace_input(editor: Editor, old: ir.Value, baked: Normalization, shape: list[int | str]) -> ir.Value:
    """Makes a new input with the old one's name. The old value is not changed, since earlier fold records use it."""

    def moved(extents: list) -> list:
        return [extents[axis] for axis in np.argsort(baked.permutation)]

    declared: list = list(old.shape) if old.shape is not None else [None] * baked.rank
    if isinstance(channels := shape[baked.old_axis], int):
        declared[baked.old_axis] = channels
    kind = ir.DataType.from_numpy(baked.new_dtype)
    new = ir.Value(name=old.name, type=ir.TensorType(kind), shape=ir.Shape(moved(declared)), doc_string=old.doc_string)
    new.metadata_props.update(old.metadata_props)
    inputs = editor.model.graph.inputs
    inputs[inputs.index(old)] = new
    old.replace_all_uses_with(new)
    editor.shapes[new], editor.constants.dtypes[new] = tuple(moved(shape)), kind
    return new


def _raw_statistics(baked: Normalization) -> InputStatistics:
    """Estimates the mean and standard deviation of the raw input, for each of the old model's channels.

    A uint8 input whose std was left at 1 still varies as pixels do, so the estimate is at least that of typical pixels.
    """
    mean, deviation = np.broadcast_arrays(baked.mean / baked.rescale, baked.std / baked.rescale)
    return InputStatistics(mean, np.maximum(deviation, _PIXEL_DEVIATION if baked.new_dtype == np.uint8 else 0))


def _working_dtype(baked: Normalization, statistics: InputStatistics) -> DType:
    """The dtype of the Sub and Mul: that of the old input, or float32 if a half type would be too imprecise."""
    dtype = FLOATS[ir.DataType.from_numpy(baked.old_dtype)]
    if dtype.itemsize > 2:
        return dtype
    scale = baked.rescale / baked.std
    scale_fits = (np.abs(dtype.round(scale).astype(np.float64) - scale) <= unit_roundoff(dtype) * scale).all()
    values_fit = np.isfinite(dtype.round(np.abs(statistics.mean) + 16 * statistics.deviation)).all()
    mean_fits = (
        unit_roundoff(dtype) * np.abs(statistics.mean) <= default_tolerance(True) / 2 * statistics.deviation
    ).all()
    return dtype if scale_fits and values_fit and mean_fits else DType.FLOAT32


def _cast(editor: Editor, value: ir.Value, dtype: np.dtype, stayed: dict[ir.Node, str]) -> ir.Value:
    kind = ir.DataType.from_numpy(dtype)
    node = _insert(editor, value, "Cast", to=int(kind))
    editor.constants.dtypes[node.outputs[0]] = kind
    stayed[node] = f"the next node computes in {dtype.name}"
    return node.outputs[0]
