"""Computes a shortcut's coefficients at each call, when parameters such as a batch norm's statistics come with it."""

import contextvars
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from normserve.client import _arrays
from normserve.runtime.schedule import Schedule


class RunParameters:
    """Computes, with NumPy, a node's coefficients and any outputs that need no kernel, such as a fused bias."""

    def __init__(self, schedule: Schedule, as_torch: bool) -> None:
        graph, node = schedule.graph, schedule.steps[0].node
        self._operator, self._data, self._as_torch = node.operator, graph.descriptors[node.data], as_torch
        self._bound = {slot: graph.constants[name] for slot, name in node.parameters.items() if name in graph.constants}
        self._open = {slot: name for slot, name in node.parameters.items() if name not in graph.constants}
        self.sizes = {name: graph.descriptors[name].nbytes for name in self._open.values()}
        """The size in bytes of each parameter that comes with a call, by its name."""
        names = {value: name for name, value in graph.outputs.items()}
        self.derived = {
            names[value]: (slot, graph.descriptors[value].dtype)
            for slot, value in node.outputs.items()
            if slot in node.operator.derived
        }
        """The slot and the dtype of each output that the host computes, by its name."""

    @classmethod
    def of(cls, schedule: Schedule, as_torch: bool) -> Self | None:
        """None unless the graph is one node with a kernel, whose inputs and outputs are exactly those of the plan."""
        graph = schedule.graph
        if not len(graph.nodes) == len(schedule.steps) == 1:
            return None
        node = schedule.steps[0].node
        read = [*node.streamed, *(set(node.parameters.values()) - graph.constants.keys())]
        if sorted(read) != sorted(graph.inputs) or sorted(node.outputs.values()) != sorted(graph.outputs.values()):
            return None
        return cls(schedule, as_torch)

    def compute(self, inputs: Mapping[str, Any], results: dict[str, Any]) -> np.ndarray | None:
        """Returns the kernel's coefficients, and puts the derived outputs in `results`."""
        # The work runs in a copy of the context variables, so that an interrupt cannot leave `np.errstate` changed.
        return contextvars.copy_context().run(self._compute, inputs, results)

    def _compute(self, inputs: Mapping[str, Any], results: dict[str, Any]) -> np.ndarray | None:
        parameters = self._bound.copy()
        for slot, name in self._open.items():
            parameters[slot] = np.asarray(_arrays.view(inputs[name], name), np.float64)
        if self.derived:
            wide = self._operator.derive(parameters)
            for name, (slot, dtype) in self.derived.items():
                array = dtype.round(wide[slot])
                results[name] = _arrays.to_torch(array) if self._as_torch else array
        return self._operator.coefficients(parameters, self._data.dtype, self._data.quantization)
