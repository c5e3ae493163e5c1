"""Plans. A plan is a valid graph with its constants bound, and the device selector that it was configured with."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from normserve import messages
from normserve.errors import MAX_PROBLEMS, Invalid, Problem, quoted
from normserve.graph.layouts import to_channels_last
from normserve.graph.model import Graph, Node
from normserve.graph.passes import optimize
from normserve.interrupt_safe import cached_property, put_bounded
from normserve.kernels import Affine
from normserve.runtime.document import digest_of
from normserve.runtime.estimates import NODE_BYTES
from normserve.runtime.schedule import Schedule
from normserve.suggestions import MAX_SUGGESTIONS, suggestion
from normserve.tensors import OPEN, DType, Shape, aligned_bytes, raw_bytes, shapes_agree


class PlanSummary:
    """The part of a plan that does not need the values of its constants, and so can be read from its file's header
    alone.
    """

    def __init__(self, graph: Graph, device: str, digest: str) -> None:
        self.graph, self.device, self.digest = graph, device, digest

    @property
    def single(self) -> Node | None:
        """The plan's only node if it was configured as a single operator, or None if it was configured as a graph."""
        nodes = self.graph.nodes
        return nodes[0] if nodes and nodes[0].position is None else None

    @cached_property
    def dtype_kernels(self) -> list[Affine]:
        """A trivial kernel for each float dtype of the results, used to ask a device whether it supports those dtypes.

        A device must support them even if constant folding has left it nothing to run.
        """
        graph = self.graph
        dtypes = {graph.descriptors[value].dtype for value in graph.outputs.values() if value not in graph.sources}
        return [Affine(dtype, 1, 1, 1, 1) for dtype in sorted(dtypes) if not dtype.is_integer]

    def describe(self, name: str) -> messages.PlanJson:
        graph, single = self.graph, self.single
        return {
            "id": name,
            "digest": self.digest,
            "operator": single.operator.operator if single else "graph",
            "attributes": single.operator.model_dump() if single else {},
            "inputs": {name: tensor.to_json() for name, tensor in graph.inputs.items()},
            "constants": {name: graph.sources[name].to_json() for name in graph.sources if name in graph.constants},
            "outputs": {name: tensor.to_json() for name, tensor in graph.output_descriptors.items()},
            "device": self.device,
        }


class Plan(PlanSummary):
    """A plan that can run. It holds the optimized graph, the constant coefficients, and a cache of schedules."""

    def __init__(self, graph: Graph, device: str, digest: str | None = None, *, passes: bool = True) -> None:
        super().__init__(graph, device, digest or digest_of(graph, device))
        self.optimized, self.rewrites = optimize(graph) if passes else (graph, [])
        self.constant_coefficients: dict[str, np.ndarray | None] = {
            node.name: _on_cache_line(self.coefficients(node, self.optimized.constants))
            for node in self.optimized.nodes
            if all(value in self.optimized.constants for value in node.parameters.values())
        }
        """The coefficients of each node whose parameters are all constants. They are derived once, and not at each run.
        """
        self._schedules: dict[Any, Schedule] = {}
        """The latest schedules, by the inputs' shapes and dtypes. Only writing takes the lock."""
        self._lock = threading.Lock()

    def problems(self) -> list[Problem]:
        """The problems that appear only after constant folding, such as a computed variance that is negative."""
        computed = len(self.optimized.constants) > len(self.graph.constants)
        return list(islice(self.optimized.problems(), MAX_PROBLEMS)) if computed else []

    def coefficients(self, node: Node, values: Mapping[str, np.ndarray]) -> np.ndarray | None:
        parameters = {slot: values[value] for slot, value in node.parameters.items()}
        data = self.optimized.descriptors[node.data]
        return node.operator.coefficients(parameters, data.dtype, data.quantization)

    @cached_property
    def channels_last(self) -> "Plan | None":
        """A version of this plan for tensors stored channels-last, or None if there is none. See `to_channels_last`."""
        graph = to_channels_last(self.optimized)
        return Plan(graph, self.device, self.digest, passes=False) if graph else None

    @cached_property
    def nbytes(self) -> int:
        """The memory that the plan holds, which counts against the plan cache."""
        arrays = [*self.optimized.constants.values(), *self.constant_coefficients.values()]
        return sum(array.nbytes for array in arrays if array is not None) + NODE_BYTES * (8 + len(self.graph.nodes))

    @cached_property
    def host_cost(self) -> int:
        """The cost of scheduling or describing the plan, as the number of JSON bytes that take as long to parse."""
        return 1024 * len(self.graph.nodes) + 64 * len(self.graph.sources)

    def schedule(self, inputs: Mapping[str, np.ndarray], *, keep_all: bool = False) -> Schedule:
        """Returns the schedule for these inputs.

        It checks the inputs against the plan, and checks the operators' rules that depend on dynamic dimensions.
        """
        key = (keep_all, *[(name, array.shape, array.dtype) for name, array in inputs.items()])
        try:
            return self._schedules[key]
        except KeyError:
            pass
        self.check_names(inputs)
        if problems := [p for name, array in inputs.items() for p in self._check_input(name, array)]:
            raise Invalid.of(problems)
        schedule = self._schedule({name: array.shape for name, array in inputs.items()}, keep_all)
        with self._lock:
            put_bounded(self._schedules, key, schedule, capacity=max(2, 16 // max(1, len(self.graph.nodes))))
        return schedule

    def _schedule(self, shapes: Mapping[str, Shape], keep_all: bool = False) -> Schedule:
        asked, optimized = self.graph, self.optimized
        if any(shape != asked.sources[name].shape for name, shape in shapes.items()):
            asked, optimized = asked.with_shapes(shapes), optimized.with_shapes(shapes)
            if any(asked.problems(values=False)):
                raise Invalid.of(asked.problems(values=False))
        return Schedule(asked, optimized, keep_all)

    def example_schedule(self, extent: int) -> Schedule | None:
        """A schedule for a batch of 1, with every other dynamic dimension set to `extent`.

        Returns None if those shapes break one of the operators' rules.
        """
        shapes = {
            name: tuple(n if n != OPEN else extent if axis else 1 for axis, n in enumerate(tensor.shape))
            for name, tensor in self.graph.inputs.items()
        }
        with suppress(Invalid):
            return self._schedule(shapes)
        return None

    def check_names(self, names: Mapping[str, object]) -> None:
        """Raises `Invalid` unless `names` are exactly the plan's inputs."""
        wanted, problems = self.graph.inputs, list[Problem]()
        takes = f"the plan takes {', '.join(islice(wanted, 20)) or 'no tensor'}"
        for name in islice((name for name in names if name not in wanted), 20):
            if name in self.graph.constants:
                message = f"{name} was bound when the plan was configured; {takes}"
                problems.append(Problem("already_bound", name, message))
            else:
                hint = suggestion(name, wanted) if len(problems) < MAX_SUGGESTIONS else ""
                if name in ("device", "verify"):
                    hint = f"; write ?{name}= in the URL"
                message = f"{quoted(name)} is not a tensor of the plan{hint or f'; {takes}'}"
                problems.append(Problem("unknown_field", name[:128], message))
        for name, tensor in wanted.items():
            if name not in names:
                message = f"{name} is required: the plan left it open, as {tensor.dtype} {list(tensor.shape)}"
                problems.append(Problem("missing_field", name, message))
        if problems:
            raise Invalid.of(problems)

    def _dtype_advice(self, name: str, sent: DType) -> str:
        if not sent.is_integer:
            return "convert it, or configure another plan"
        for node in self.graph.readers[name]:
            if not node.operator.takes_integers:
                return f"convert it, since {node.operator.operator} takes no integers"
            if node.streamed != (name,):
                return "convert it, since parameters, and tensors that are added, must be floats"
        fields = f'"dtype": "{sent}", and its "quantization" if it has one'
        return f"convert it, or configure a plan that gives {name} {fields}"

    def _check_input(self, name: str, array: np.ndarray) -> list[Problem]:
        wanted, problems = self.graph.inputs[name], []
        if (dtype := DType.of(array)) is not wanted.dtype:
            message = f"{name} is {dtype}, but the plan takes {wanted.dtype}; {self._dtype_advice(name, dtype)}"
            problems.append(Problem("dtype_mismatch", name, message))
        if not shapes_agree(shape := array.shape, wanted.shape):
            message = f"{name} has the shape {list(shape)}, but the plan takes {list(wanted.shape)} ({wanted.layout})"
            axes = wanted.layout.other.channel_axis(array.ndim), wanted.channel_axis
            if array.ndim == wanted.rank > 2 and shapes_agree(np.moveaxis(array, *axes).shape, wanted.shape):
                message += f"; it looks like {wanted.layout.other}"
            elif shapes_agree(shape[::-1], wanted.shape):
                message += "; it looks reversed, and shapes are outermost first"
            elif shapes_agree((1, *shape), wanted.shape):
                message += "; add the batch axis"
            elif array.ndim == 1 < wanted.rank:
                message += '; in JSON, flat or empty data needs a "shape" beside it'
            problems.append(Problem("shape_mismatch", name, message))
        return problems

    def describe_passes(self) -> messages.Passes:
        if self.single:
            return {}
        nodes: list[messages.PlannedNode] = [
            {
                "name": visit.node.name,
                "operator": visit.node.operator.operator,
                "attributes": visit.node.operator.model_dump(),
                "inputs": dict(visit.node.inputs),
                "outputs": {visit.node.outputs[slot]: result.to_json() for slot, result in visit.results.items()},
            }
            for visit in self.optimized.walk
        ]
        rewrites: list[messages.Rewrite] = [
            {"rule": each.rule, "nodes": each.nodes, "applied": each.applied, "reason": each.reason}
            for each in self.rewrites
        ]
        return {"nodes": nodes, "rewrites": rewrites}


def _on_cache_line(table: np.ndarray | None) -> np.ndarray | None:
    """Returns a copy that starts on a cache line. Kernels reread the table for each row, so alignment affects speed."""
    if table is None:
        return None
    copy = aligned_bytes(table.nbytes)
    copy[:] = raw_bytes(table)
    return copy.view(table.dtype).reshape(table.shape)
