"""Writes a norm as a chain of operators. Nearly every norm is one, and its plan is then that operator alone."""

from dataclasses import replace
from typing import Any

import numpy as np

from normserve.models.norms.formula import Kind
from normserve.models.plans.extraction import Extents, NoPlan, NormReading
from normserve.models.plans.operators import operator_fields
from normserve.operators import OPERATORS
from normserve.tensors import OPEN, DType, Layout

Step = dict[str, Any]
"""The fields of an operator's request, with bare arrays as weights. Only the first step describes its `input`."""


def steps_of(reading: NormReading, shape: Extents, dtype: DType, output_dtype: DType) -> list[Step]:
    """`shape` is that of the norm's input in the model."""
    formula = reading.formula
    over_channels = formula and len(shape) == 4 and [axis % 4 for axis in formula.axes] == [1] and shape[1] != OPEN
    if over_channels and reading.kind in (Kind.LAYER, Kind.RMS) and shape[2:] != (1, 1):
        steps = _with_channels_last(reading, shape, dtype)
    else:
        steps = [operator_fields(reading, shape, dtype)]
    first, norm = steps[0], steps[len(steps) // 2]
    if norm["operator"] == Kind.RMS and "beta" in norm:  # rms_normalization has no beta.
        if norm["axis"] != -1 or len(shape) < 2:
            raise NoPlan("it is an RMS norm over several axes, with a beta")
        steps.insert(len(steps) // 2 + 1, _adding(norm.pop("beta")))
        first["input"]["layout"] = "NHWC" if first is norm else "NCHW"
    if reading.bias is not None:
        steps.insert(0, _adding(reading.bias.astype(dtype.compute.numpy)) | {"input": first.pop("input")})
        steps[0]["input"]["layout"] = "NHWC"
    if reading.residual is not None:
        norm["residual"] = steps[0]["input"]
    steps[-1] |= {"output_dtype": output_dtype.value} if output_dtype is not dtype else {}
    return steps


def _adding(vector: np.ndarray) -> Step:
    """A batch norm that only adds a vector along the channels."""
    statistics = {"mean": np.zeros_like(vector), "var": np.ones_like(vector), "epsilon": 0}
    return {"operator": Kind.BATCH.value, **statistics, "beta": vector}


def _with_channels_last(reading: NormReading, shape: Extents, dtype: DType) -> list[Step]:
    """A layer norm over the channels of NCHW data, as in ConvNeXt. Only image_normalization can move the channels."""
    assert reading.formula is not None
    scale, shift = (
        None if each is None else np.moveaxis(np.array(each, ndmin=4), 1, -1) for each in (reading.scale, reading.shift)
    )
    moved = replace(reading, formula=replace(reading.formula, axes=(-1,)), scale=scale, shift=shift)
    norm = operator_fields(moved, (shape[0], *shape[2:], shape[1]), dtype)
    data = norm.pop("input") | {"shape": [OPEN, *shape[1:]]}
    ones = np.ones(shape[1], dtype.compute.numpy)
    move = {"operator": "image_normalization", "mean": 0 * ones, "std": ones, "rescale": 1}
    return [move | {"input": data, "output_layout": "NHWC"}, norm, move | {"output_layout": "NCHW"}]


def reference(steps: list[Step], data: np.ndarray, *residual: np.ndarray) -> np.ndarray:
    """What the steps compute, by the float64 definitions that every device is held to."""
    layout = Layout(steps[0]["input"]["layout"])
    for step in steps:
        kind = OPERATORS[step["operator"]]
        operator = kind.model_validate({name: step[name] for name in kind.model_fields if name in step})
        tensors = {slot.name: step[slot.name] for slot in kind.slots if slot.name in step}
        tensors |= {"input": data} | ({"residual": residual[0]} if "residual" in step else {})
        data, layout = operator.reference(tensors, layout)["output"], Layout(step.get("output_layout", layout))
    return data


def request_of(steps: list[Step]) -> dict[str, Any]:
    """The configure request for one step, or for a graph of several.

    A graph's tensors are called `input`, `residual` and `output`, as an operator's are, but its sum is `output:sum`.
    """
    nodes = [{name: {"data": v} if isinstance(v, np.ndarray) else v for name, v in step.items()} for step in steps]
    if len(nodes) == 1:
        return nodes[0]
    inputs, outputs, previous = {"input": nodes[0]["input"]}, ["output"], "input"
    for number, node in enumerate(nodes, 1):
        node["input"] = previous
        node["name"] = previous = "output" if node is nodes[-1] else f"step{number}"
        if "residual" in node:
            inputs["residual"], node["residual"] = node["residual"], "residual"
            outputs.append(f"{node['name']}:sum")
    return {"inputs": inputs, "nodes": nodes, "outputs": outputs}
