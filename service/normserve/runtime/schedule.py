"""A plan for one set of input shapes: which kernels run, on which buffers, and how much memory that takes."""

import math
from dataclasses import dataclass

import numpy as np

from normserve.graph.model import Graph, Node, Visit
from normserve.graph.reference import DEFINITION_BYTES, reference_node
from normserve.kernels import Affine, Function, Kernel, Window

TABLE_BYTES = 80
"""The float64 temporaries of deriving a table, for each value of a parameter."""


@dataclass(frozen=True)
class Step:
    node: Node
    kernel: Kernel
    nbytes: int
    overwrites: bool
    frees: tuple[str, ...]
    """The values that nothing needs after this step."""


def _effort(kernel: Kernel) -> int:
    """Roughly how many times the work of a copy it is."""
    if isinstance(kernel, Window):
        return 2 + (kernel.before + kernel.after) * (2 if kernel.height > 1 else 1) // 2
    plain = kernel.epilogue.function in (Function.IDENTITY, Function.CLAMP)
    return (1 if isinstance(kernel, Affine) else 3) + (0 if plain else 4)


class Schedule:
    """Tables are derived on the host in float64, so a node that computes another's parameters runs there too.

    With `keep_all`, every value survives and comes back, for verification.
    """

    def __init__(self, asked: Graph, graph: Graph, keep_all: bool) -> None:
        self.asked, self.graph = asked, graph
        self.outputs = graph.output_descriptors
        self.kept = set(graph.descriptors if keep_all else graph.outputs.values())
        size = {value: math.prod(tensor.shape) for value, tensor in graph.descriptors.items()}
        nbytes = {value: tensor.nbytes for value, tensor in graph.descriptors.items()}

        self._on_host: set[str] = set()
        for node in reversed(graph.nodes):
            self._on_host.update(node.parameters.values(), [node.data] if node.result in self._on_host else [])
        launched = [v for v in graph.walk if size[v.node.data] and v.node.result not in self._on_host]
        results = {visit.node.result for visit in launched}
        self._host_visits = [v for v in graph.walk if v.node.result not in results or len(v.results) > 1]
        self._launched = results

        last_reader = {visit.node.data: visit.node for visit in launched}
        self.uploads = [value for value in last_reader if value not in results]
        self.downloads = [value for value in results if value in self.kept]
        self.steps: list[Step] = []
        for visit in launched:
            node = visit.node
            done = [value for value in (node.data, node.result) if last_reader.get(value, node) is node]
            frees = tuple(value for value in done if value not in self.downloads)
            overwrites = node.overwrites and node.data not in self.kept
            self.steps.append(Step(node, node.operator.lower(visit.tensors), nbytes[node.data], overwrites, frees))

        defined = sum(size[node.data] for node in graph.nodes if node.result in self._on_host)
        derived = sum(
            max(size[value] for value in node.parameters.values())
            for node in graph.nodes
            if len(node.outputs) > 1 or any(value not in graph.constants for value in node.parameters.values())
        )
        self.host_bytes = DEFINITION_BYTES * defined + TABLE_BYTES * derived
        """What the work on the host takes, beside the kernels' buffers."""
        self.upload_bytes = sum(nbytes[value] for value in self.uploads)
        self.download_bytes = sum(nbytes[value] for value in self.downloads)
        self.scratch_bytes = self._peak(nbytes)
        """The most that is allocated at once, beside the uploaded values."""
        self.work = self.host_bytes + sum(step.kernel.size * _effort(step.kernel) for step in self.steps)
        self.kind = hash(
            (self.work.bit_length(), *((step.node.operator.operator, step.kernel.dtype) for step in self.steps))
        )
        """Schedules of one kind cost about the same for each unit of work."""
        if keep_all:
            several = len(asked.nodes) > 1
            self.host_bytes += DEFINITION_BYTES * max(size.values(), default=0) + several * 8 * sum(size.values())

    def _peak(self, nbytes: dict[str, int]) -> int:
        owned: set[str] = set()
        live = peak = 0
        for step in self.steps:
            data, result = step.node.data, step.node.result
            if not step.overwrites:
                live += step.nbytes
                owned.add(result)
            elif data in owned:
                owned.remove(data)
                owned.add(result)
            peak = max(peak, live)
            live -= sum(nbytes[value] for value in step.frees if value in owned)
        return peak

    def compute_on_host(self, values: dict[str, np.ndarray]) -> None:
        """Add to `values` all that no kernel computes."""
        for visit in self._host_visits:
            values |= self._compute(visit, values)

    def _compute(self, visit: Visit, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        node, data = visit.node, self.graph.descriptors[visit.node.data]
        if node.result in self._on_host:
            return reference_node(visit, values)
        derived = node.operator.derive({slot: values[value] for slot, value in node.parameters.items()})
        computed = {node.outputs[slot]: visit.results[slot].dtype.round(result) for slot, result in derived.items()}
        if node.result not in self._launched:
            computed[node.result] = np.empty(data.shape, data.dtype.numpy)
        return computed
