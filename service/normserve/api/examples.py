"""The example requests that the docs page shows, built from each operator's own `example`."""

from typing import Any

import numpy as np

from normserve.operators.base import Operator
from normserve.operators.batch_normalization import BatchNormalization
from normserve.tensors import Layout

PLAN = "example"
"""The name of the plan that the examples of the plan routes use."""
INPUT = BatchNormalization.example["input"]


def _tensor(given: object) -> dict[str, Any]:
    """An example's tensor as an object, even if the example gives it as a bare list."""
    return given if isinstance(given, dict) else {"data": given}


def configuration(kind: type[Operator]) -> dict[str, Any]:
    """An example body for configure: the operator's example, with a shape in place of its main tensor's data."""
    data = kind.slots[0].name
    stated = dict(_tensor(kind.example[data]))
    _, *rest = shape = np.shape(stated.pop("data"))
    descriptor = {"shape": [-1, *rest] if data == "input" else list(shape), "dtype": "float32"} | stated
    name = PLAN if kind is BatchNormalization else f"{PLAN}-{kind.operator}"
    return kind.example | {data: descriptor, "name": name}


def comparison(kind: type[Operator]) -> dict[str, Any]:
    """An example body for compare: the operator's example, with the correct results added."""
    slots = {slot.name for slot in kind.slots}
    operator = kind.model_validate({name: value for name, value in kind.example.items() if name not in slots})
    tensors = {name: _tensor(value) for name, value in kind.example.items() if name in slots}
    values = {name: np.array(tensor["data"], float) for name, tensor in tensors.items()}
    results = operator.reference(values, Layout(tensors[kind.slots[0].name].get("layout", Layout.NCHW)))
    return kind.example | {slot: result.round(6).tolist() for slot, result in results.items()}


GRAPH_RUN = {
    "inputs": {"x": INPUT},
    "nodes": [
        {"name": "bn", "operator": "batch_normalization", "input": "x", "mean": [2, 6], "var": [1, 4], "epsilon": 1e-5},
        {"name": "act", "operator": "activation", "input": "bn", "activation": "relu"},
    ],
    "outputs": ["act"],
}
GRAPH = GRAPH_RUN | {"inputs": {"x": {"shape": [-1, 2, 3]}}, "name": f"{PLAN}-graph"}
