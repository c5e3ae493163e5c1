"""Schedules. A schedule fixes a plan's kernels, buffers and memory needs for one set of input shapes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from normserve.graph.model import Graph, Node, Visit
from normserve.graph.reference import reference_node
from normserve.kernels import Affine, EpilogueFunction, Kernel, Statistics, Window
from normserve.runtime.estimates import COEFFICIENT_BYTES, REFERENCE_BYTES, verification_bytes


class Output(NamedTuple):
    """A value that a step's kernel writes."""

    value: str
    nbytes: int
    overwrites: str | None
    """The input whose buffer this output may overwrite, if there is one."""


@dataclass(frozen=True)
class Step:
    """One kernel launch. The kernel reads `node.streamed` and the node's coefficients, and writes `outputs`."""

    node: Node
    kernel: Kernel
    outputs: tuple[Output, ...]
    frees: tuple[str, ...]
    """The values that nothing needs after this step."""


def _effort(kernel: Kernel) -> int:
    """A rough cost of the kernel for each element, where copying the element costs 1."""
    if isinstance(kernel, Window):
        return 2 + (kernel.before + kernel.after) * (2 if kernel.height > 1 else 1) // 2
    if not isinstance(kernel, Affine | Statistics):
        return 1
    plain = kernel.epilogue.function in (EpilogueFunction.IDENTITY, EpilogueFunction.CLAMP)
    return (1 if isinstance(kernel, Affine) else 3) + (0 if plain else 4) + kernel.residual


class Schedule:
    """The steps that run a graph on a device, and the nodes that are computed on the host instead.

    The host derives coefficients from parameters in float64, so a node that computes another node's parameters runs on
    the host too. `asked` is the graph as it was requested, and `graph` is the optimized one. With `keep_all`, every
    intermediate value is kept and downloaded, so that the run can be verified.
    """

    def __init__(self, asked: Graph, graph: Graph, keep_all: bool) -> None:
        self.asked, self.graph = asked, graph
        self.outputs = graph.output_descriptors
        self.kept = set(graph.descriptors if keep_all else graph.outputs.values())
        size = {value: math.prod(tensor.shape) for value, tensor in graph.descriptors.items()}
        nbytes = {value: tensor.nbytes for value, tensor in graph.descriptors.items()}

        self._host_nodes = _nodes_on_host(graph)
        launched = [visit for visit in graph.walk if size[visit.node.data] and visit.node not in self._host_nodes]
        self._launched = {visit.node for visit in launched}
        self._host_visits = [v for v in graph.walk if v.node not in self._launched or v.node.operator.derived]

        written = dict.fromkeys(value for visit in launched for value in visit.node.written)
        last_reader = {value: visit.node for visit in launched for value in visit.node.streamed}
        self.uploads = [value for value in last_reader if value not in written]
        self.downloads = [value for value in written if value in self.kept]
        self.steps = [self._step(visit, last_reader) for visit in launched]

        computed = sum(size[value] for node in self._host_nodes for value in node.written)
        derived = sum(
            max(size[value] for value in node.parameters.values())
            for node in graph.nodes
            if node.operator.derived or any(value not in graph.constants for value in node.parameters.values())
        )
        self.host_bytes = REFERENCE_BYTES * computed + COEFFICIENT_BYTES * derived
        """The memory for the work on the host, in addition to the kernels' buffers."""
        self.upload_bytes = sum(nbytes[value] for value in self.uploads)
        self.download_bytes = sum(nbytes[value] for value in self.downloads)
        self.scratch_bytes = self._peak_bytes()
        """The peak size of the buffers that kernels write, in addition to the uploaded values."""
        self.intermediate_bytes = min(
            sum(nbytes[value] for value in written if value not in self.kept), self.scratch_bytes + self.upload_bytes
        )
        """The most memory that the CPU needs for kernels' results if the caller supplies the arrays for the outputs."""
        self.work = self.host_bytes + sum(step.kernel.size * _effort(step.kernel) for step in self.steps)
        kernels = ((step.node.operator.operator, step.kernel.dtype, step.kernel.output_dtype) for step in self.steps)
        self.cost_class = hash((self.work.bit_length(), *kernels))
        """Schedules with the same cost class take about the same time for each unit of `work`."""
        if keep_all:
            self.host_bytes += verification_bytes(asked)

    @property
    def host_inputs(self) -> set[str]:
        """The values that the host reads, as parameters or to compute them."""
        parameters = {value for node in self.graph.nodes for value in node.parameters.values()}
        return parameters.union(*(node.streamed for node in self._host_nodes))

    @property
    def is_one_kernel(self) -> bool:
        """Whether a run is a single launch, which reads exactly the inputs and writes exactly the outputs."""
        graph = self.graph
        if len(self.steps) != 1 or self._host_visits or self.host_bytes:
            return False
        node = self.steps[0].node
        return sorted(node.streamed) == sorted(graph.inputs) and sorted(node.written) == sorted(graph.outputs.values())

    def _step(self, visit: Visit, last_reader: dict[str, Node]) -> Step:
        node = visit.node
        kernel = node.operator.lower(visit.tensors)
        outputs = []
        for position, (value, source) in enumerate(zip(node.written, node.streamed, strict=True)):
            overwrites = source in node.overwrites and source not in self.kept and kernel.may_overwrite(position)
            outputs.append(Output(value, self.graph.descriptors[value].nbytes, source if overwrites else None))
        used = dict.fromkeys((*node.streamed, *node.written))
        frees = tuple(value for value in used if last_reader.get(value, node) is node and value not in self.downloads)
        return Step(node, kernel, tuple(outputs), frees)

    def _peak_bytes(self) -> int:
        allocated: dict[str, int] = {}
        live = peak = 0
        for step in self.steps:
            for value, nbytes, overwrites in step.outputs:
                if overwrites is None:
                    allocated[value] = nbytes
                    live += nbytes
                else:
                    allocated[value] = allocated.pop(overwrites, 0)
            peak = max(peak, live)
            live -= sum(allocated.pop(value, 0) for value in step.frees)
        return peak

    def compute_on_host(self, values: dict[str, np.ndarray]) -> None:
        """Adds to `values` every value that no kernel computes."""
        for visit in self._host_visits:
            values |= self._compute(visit, values)

    def _compute(self, visit: Visit, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        node = visit.node
        if node in self._host_nodes:
            return reference_node(visit, values)
        derived = node.operator.derive({slot: values[value] for slot, value in node.parameters.items()})
        computed = {node.outputs[slot]: visit.results[slot].dtype.round(result) for slot, result in derived.items()}
        if node not in self._launched:  # Its input has no elements, so no kernel runs.
            for value in node.written:
                tensor = self.graph.descriptors[value]
                computed[value] = np.empty(tensor.shape, tensor.dtype.numpy)
        return computed


def _nodes_on_host(graph: Graph) -> set[Node]:
    """The nodes whose results become parameters, directly or through other nodes."""
    needed: set[str] = set()
    nodes: set[Node] = set()
    for node in reversed(graph.nodes):
        needed.update(node.parameters.values())
        if not needed.isdisjoint(node.written):
            needed.update(node.streamed)
            nodes.add(node)
    return nodes
