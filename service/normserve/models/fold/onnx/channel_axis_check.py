"""Tests the channel axis that channel_axis.py chose, by running the original model.

Comparing the two models' outputs cannot do this. That comparison normalizes the old model's input along the same axis
that was baked into the new model, so the two agree even if the axis is wrong.

This check knows nothing of how operators move axes. It changes one slice of the input at a time, and sees which input
channels of the first layers change. Two colour channels reach different channels of a layer, while two crops or two
frames reach the same ones. The chosen axis is wrong if its slices reach the same channels, while the slices of another
plausible axis reach different ones. If the runs are inconclusive, as when the model mixes its colours before the first
layer or cannot be run, the chosen axis is accepted.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.inliner

from normserve import child
from normserve.errors import quoted
from normserve.models.fold.normalization import Normalization
from normserve.models.fold.onnx.channel_axis import CHANNELS_FIRST_LAYERS, CHANNELS_LAST_LAYERS
from normserve.models.onnx.comparator import RunInputs, run_original
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.runtime import Feed, OrtRunner, RunnableModel, Unrunnable
from normserve.pipeline.options import option

_MAX_COLOURS = 4
_SHARE_OF_TIME = 0.25
"""The part of the verification's time limit that this check may use."""


class _LayerInput(NamedTuple):
    tensor: str
    channel_axis: int


def wrong_axis_reason(file: ModelFile, inputs: RunInputs, baked: Normalization) -> str | None:
    """Why the chosen channel axis is wrong, or None if the original model does not contradict it."""
    if not baked.depends_on_axis:
        return None
    limits = replace(file.workspace.limits, seconds=file.workspace.limits.seconds * _SHARE_OF_TIME)
    with suppress(child.Stopped):  # the comparison of the outputs reports a model that cannot be run
        for axis in list(child.stream(partial(_better_axes, file.runnable(), inputs, baked), limits, file.nbytes)):
            return (
                f"axis {baked.old_axis} of the input {quoted(baked.input, 200)} was taken for its channels, but when "
                f"the model runs, its first layers read axis {axis} as their channels. "
                f"Give the right axis with {option('input_channel_axis')}"
            )
    return None


def _better_axes(original: RunnableModel, inputs: RunInputs, baked: Normalization) -> Iterator[int]:
    """Runs in the child process. Yields the axes that the first layers read as channels in place of the chosen one."""
    content = original.model.read_bytes() if isinstance(original.model, Path) else original.model
    model = onnx.ModelProto.FromString(content)
    if model.functions:
        with suppress(RuntimeError, onnx.checker.ValidationError):
            model = onnx.inliner.inline_local_functions(model)
    layers = _cut_at_first_layers(model.graph, baked.input)
    if not layers:
        return
    with suppress(Unrunnable):
        runner = OrtRunner(RunnableModel(model.SerializeToString(), original.data_folder))
        feed = run_original(runner, replace(inputs, samples=inputs.samples[:1])).inputs.feed(0, original=True)
        yield from _compare_axes(runner, feed, layers, baked)


def _cut_at_first_layers(graph: onnx.GraphProto, input_name: str) -> list[_LayerInput]:
    """Makes the inputs of the first layers the outputs of the graph, and deletes the nodes that come after them."""
    from_input, after_a_layer = {input_name}, set[str]()
    layers: dict[_LayerInput, None] = {}
    needed_nodes = 0
    for position, node in enumerate(graph.node):
        outputs = set(node.output) - {""}
        if not after_a_layer.isdisjoint(node.input):
            after_a_layer |= outputs
        elif from_input.isdisjoint(node.input) or node.op_type in ("Shape", "Size"):
            continue
        elif node.op_type in CHANNELS_FIRST_LAYERS + CHANNELS_LAST_LAYERS and not node.domain:
            after_a_layer |= outputs
            transposed = any(each.name == "transA" and each.i for each in node.attribute)
            if node.input[0] in from_input and from_input.isdisjoint(node.input[1:]):
                axis = 1 if node.op_type in CHANNELS_FIRST_LAYERS else 0 if transposed else -1
                layers[_LayerInput(node.input[0], axis)], needed_nodes = None, position
        else:
            from_input |= outputs
    del graph.node[needed_nodes:], graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(each.tensor for each in layers))
    return list(layers)


def _compare_axes(runner: OrtRunner, feed: Feed, layers: list[_LayerInput], baked: Normalization) -> list[int]:
    """The axes whose slices reach different channels, if the slices of the chosen axis reach the same ones."""
    data, before = feed[baked.input], runner.run(feed)

    def channels_reached(axis: int, index: int) -> list[set[int]]:
        """For each layer, the channels that change when one slice of the input does."""
        changed = data.copy()
        np.moveaxis(changed, axis, 0)[index] += 1 + np.abs(np.moveaxis(data, axis, 0)[index])
        after = runner.run(feed | {baked.input: changed})
        return [_differing_channels(before[name][0], after[name][0], channel_axis) for name, channel_axis in layers]

    def kept_apart(axis: int) -> set[bool]:
        """For each layer that reads both of the first two slices of `axis`, whether they reach different channels."""
        pairs = zip(channels_reached(axis, 0), channels_reached(axis, 1), strict=True)
        return {first.isdisjoint(second) for first, second in pairs if first and second}

    if data.shape[baked.old_axis] > 1 and kept_apart(baked.old_axis) != {False}:
        return []
    sizes = [baked.channels] if baked.channels else range(2, _MAX_COLOURS + 1)
    rivals = (axis for axis, size in enumerate(data.shape) if axis != baked.old_axis and size in sizes)
    return [axis for axis in rivals if True in kept_apart(axis)]


def _differing_channels(before: np.ndarray, after: np.ndarray, axis: int) -> set[int]:
    if before.shape != after.shape:
        return set()
    differs = np.moveaxis((before != after) & ~(np.isnan(before) & np.isnan(after)), axis, 0)
    return set(np.flatnonzero(differs.any(axis=tuple(range(1, differs.ndim)))).tolist())
