"""Bakes the input normalization in: writes it as plain nodes behind a new input, and folds those that can go.

raw → Cast → Transpose → Gather (channel order) → Sub (mean / rescale) → Mul (rescale / std) → the old model
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from normserve.models.fold.normalization import Normalization
from normserve.models.fold.onnx import channel_order
from normserve.models.fold.onnx.driver import Folder, Plan
from normserve.models.fold.onnx.model_input import input_value
from normserve.models.fold.onnx.round_trips import drop_round_trips
from normserve.models.fold.onnx.subjects import Statistics, Subject
from normserve.models.fold.report import BakedInput, Step
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import op
from normserve.models.refusals import CannotRewrite
from normserve.models.rounding import unit_roundoff
from normserve.tensors import DType

SCALING, ORDER = "the input's scale and shift", "the input's channel order"
_NAMES = {"Cast": "cast", "Transpose": "layout", "Gather": "order", "Sub": "shift", "Mul": "scale"}
_PIXEL_DEVIATION = 64.0
_HALF_ERROR = 5e-3


def bake(folder: Folder, baked: Normalization) -> BakedInput:
    editor = folder.editor
    old = input_value(editor, baked.input)
    shape = list(editor.shapes[old])
    if (count := max(baked.mean.size, baked.std.size)) > 1:
        shape[baked.old_axis] = count
    value = _replace_input(editor, old, baked, shape)
    statistics = _raw_statistics(baked)
    dtype = _working_type(baked, statistics)
    stayed: dict[ir.Node, str] = {}
    into = []

    if baked.new_dtype != dtype.numpy:
        value = _cast(editor, value, dtype.numpy, stayed)
    if baked.new_axis != baked.old_axis:
        node = _insert(editor, value, "Transpose", perm=baked.permutation)
        stayed[node], value = "no layer changes the layout", node.outputs[0]
    editor.shapes[value] = tuple(shape)
    if dtype.numpy != baked.old_dtype:
        _cast(editor, value, baked.old_dtype, stayed)  # what follows is put in before it

    order = slice(None)
    if baked.reverse and shape[baked.old_axis] != 1:
        channels = editor.constants.of_integers(np.arange(int(shape[baked.old_axis]))[::-1].copy())
        node = _insert(editor, value, "Gather", channels, axis=baked.old_axis)
        standard = Statistics(np.zeros(()), np.ones(()))
        try:
            with folder.planning(Subject(ORDER, (node,), statistics=standard)) as move:
                channel_order.fold(move, baked.old_axis)
            into.append(folder.apply(Plan(move, False, standard)))
            order = slice(None, None, -1)
        except CannotRewrite as reason:
            stayed[node], value = f"the channel order stays: {reason}", node.outputs[0]

    nodes = []
    for kind, vector, neutral in (("Sub", baked.mean / baked.rescale, 0), ("Mul", baked.rescale / baked.std, 1)):
        if (vector != neutral).any():
            constant = editor.constants.of_floats(baked.along(vector[order], baked.old_axis), dtype)
            nodes.append(_insert(editor, value, kind, constant))
            value = nodes[-1].outputs[0]
    if nodes:
        aligned = (
            each[order].reshape((1,) * baked.old_axis + (-1,) + (1,) * (baked.rank - 1 - baked.old_axis))
            for each in statistics
        )
        outcome = folder.fold_into_readers(Subject(SCALING, tuple(nodes), statistics=Statistics(*aligned)))
        into.append(outcome.into or "")
        if outcome.into:  # what stays of the two is the shift
            editor.labels[nodes[-1]] = nodes[-1].name = editor.labels[nodes[0]]
        left = [] if outcome.folded else nodes[-1:] if outcome.into else nodes
        stayed |= dict.fromkeys(left, outcome.reason or "")
    # An NHWC model often starts by transposing to NCHW, which an NCHW input has no need of.
    dropped = drop_round_trips(editor, [node for node in stayed if op(node) == "Transpose"])

    layouts = {1: "NCHW", 3: "NHWC"} if baked.rank == 4 else {}
    return BakedInput(
        input=baked.input,
        dtype=baked.new_dtype.name,
        layout=layouts.get(baked.new_axis),
        reverse_channels=baked.reverse,
        mean=baked.mean.tolist(),
        std=baked.std.tolist(),
        rescale=baked.rescale,
        into=", ".join(dict.fromkeys(name for names in into if names for name in names.split(", "))) or None,
        stayed=[
            Step(name=editor.labels[node], operator=node.op_type, reason=stayed[node])
            for node in editor.model.graph
            if node in stayed and node not in dropped
        ],
        note="Decoding, resizing and cropping remain the caller's.",
    )


def _insert(editor: Editor, value: ir.Value, op_type: str, *constants: ir.Value, **attributes: Any) -> ir.Node:
    return editor.insert_after(value, f"normalize/{_NAMES[op_type]}", op_type, *constants, **attributes)


def _replace_input(editor: Editor, old: ir.Value, baked: Normalization, shape: list[int | str]) -> ir.Value:
    """A new value takes the name, since the excerpts of earlier folds still describe the old one."""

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


def _raw_statistics(baked: Normalization) -> Statistics:
    """For each of the old model's channels. Where the deviation was left at 1, that of pixels is the better guess."""
    mean, deviation = np.broadcast_arrays(baked.mean / baked.rescale, baked.std / baked.rescale)
    return Statistics(mean, np.maximum(deviation, _PIXEL_DEVIATION if baked.new_dtype == np.uint8 else 0))


def _working_type(baked: Normalization, statistics: Statistics) -> DType:
    """That of the old input, unless it is a half type in which the plain nodes would lose digits."""
    dtype = FLOATS[ir.DataType.from_numpy(baked.old_dtype)]
    if dtype.itemsize > 2:
        return dtype
    scale = baked.rescale / baked.std
    scale_fits = (np.abs(dtype.round(scale).astype(np.float64) - scale) <= unit_roundoff(dtype) * scale).all()
    values_fit = np.isfinite(dtype.round(np.abs(statistics.mean) + 16 * statistics.deviation)).all()
    mean_fits = (unit_roundoff(dtype) * np.abs(statistics.mean) <= _HALF_ERROR * statistics.deviation).all()
    return dtype if scale_fits and values_fit and mean_fits else DType.FLOAT32


def _cast(editor: Editor, value: ir.Value, dtype: np.dtype, stayed: dict[ir.Node, str]) -> ir.Value:
    kind = ir.DataType.from_numpy(dtype)
    node = _insert(editor, value, "Cast", to=int(kind))
    editor.constants.dtypes[node.outputs[0]] = kind
    stayed[node] = f"the next node computes in {dtype.name}"
    return node.outputs[0]
