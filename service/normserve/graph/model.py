"""The data structure of a graph, with the inference of its tensors' shapes and dtypes.

A *value* is a named tensor in the graph. A *slot* is an operator's name for one of its inputs or outputs, such as
`gamma`. An input is either *streamed*, which means that the kernel reads it, or a *parameter*, from which the host
derives the kernel's coefficients.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter

import numpy as np

from normserve.errors import Problem
from normserve.interrupt_safe import cached_property
from normserve.operators.base import Operator
from normserve.tensors import Descriptor, Layout, Shape, shapes_agree


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an operator in a graph."""

    name: str
    operator: Operator
    inputs: Mapping[str, str]
    """The name of the value in each input slot. The slot of the main input comes first."""
    outputs: Mapping[str, str]
    position: int | None = None
    """The node's index in the request's `nodes`, or None if the request was for a single operator."""
    expects: Mapping[str, Shape] = field(default_factory=dict)
    """Output shapes that the request stated, but that depend on open extents and so are checked at each run."""
    overwrites: frozenset[str] = frozenset()
    """The streamed inputs that the kernel may overwrite with its results."""

    @cached_property
    def data(self) -> str:
        """The name of the main input, which is the tensor that is normalized."""
        return self.inputs[self.operator.slots[0].name]

    @cached_property
    def result(self) -> str:
        """The name of the main output."""
        return self.outputs[self.operator.results[0]]

    @cached_property
    def streamed(self) -> tuple[str, ...]:
        """The values that the node's kernel reads, in the order of the kernel's inputs."""
        return tuple(self.inputs[s.name] for s in self.operator.slots if s.streamed and s.name in self.inputs)

    @cached_property
    def written(self) -> tuple[str, ...]:
        """The values that the node's kernel writes, in the order of the kernel's outputs."""
        results, derived = self.operator.results, self.operator.derived
        return tuple(self.outputs[slot] for slot in results if slot in self.outputs and slot not in derived)

    @cached_property
    def parameters(self) -> dict[str, str]:
        """The name of the value in each parameter slot. The host turns these inputs into coefficients."""
        streamed = {slot.name for slot in self.operator.slots if slot.streamed}
        return {slot: value for slot, value in self.inputs.items() if slot not in streamed}

    def locate(self, problem: Problem) -> Problem:
        """Adds this node's place in the request to the field and the message of a problem that its operator found."""
        if self.position is None:
            return problem
        path = f"nodes[{self.position}].{problem.field}"
        return Problem(problem.code, path, f"node '{self.name}': {problem.message}")


def in_order(nodes: list[Node], problems: list[Problem]) -> list[Node]:
    """Sorts the nodes topologically. If they form a cycle, adds a problem that names it and returns an empty list."""
    producers = {value: node for node in nodes for value in node.outputs.values()}
    needs = {node: [producers[value] for value in node.inputs.values() if value in producers] for node in nodes}
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle: list[Node] = error.args[1]
    slot = next(slot for slot, value in cycle[1].inputs.items() if producers.get(value) is cycle[0])
    path = " → ".join(node.name for node in cycle[:20]) + (" → …" if len(cycle) > 20 else "")
    problems.append(cycle[1].locate(Problem("cycle", slot, f"{slot} depends on the node's own output: {path}")))
    return []


@dataclass(frozen=True)
class Visit:
    """A node with the descriptors of its inputs and outputs, by slot."""

    node: Node
    tensors: dict[str, Descriptor]
    results: dict[str, Descriptor]

    @property
    def data(self) -> Descriptor:
        return self.tensors[self.node.operator.slots[0].name]

    @property
    def layout(self) -> Layout:
        return self.data.layout


@dataclass(frozen=True, eq=False)
class Graph:
    sources: Mapping[str, Descriptor]
    """The values that no node computes: the graph's inputs and its constants."""
    constants: Mapping[str, np.ndarray]
    nodes: tuple[Node, ...]
    """In topological order: each node comes after the nodes whose outputs it reads."""
    outputs: Mapping[str, str]
    """The value that each output's name refers to."""

    @cached_property
    def inputs(self) -> dict[str, Descriptor]:
        """The sources that are not constants, which each run must supply."""
        return {name: source for name, source in self.sources.items() if name not in self.constants}

    @cached_property
    def walk(self) -> tuple[Visit, ...]:
        """The nodes in order, each with the descriptors of its tensors, which are inferred from the sources."""
        known, visits = dict(self.sources), []
        for node in self.nodes:
            tensors = {slot: known[value] for slot, value in node.inputs.items()}
            results = node.operator.infer_outputs(tensors)
            known.update((node.outputs[slot], result) for slot, result in results.items())
            visits.append(Visit(node, tensors, results))
        return tuple(visits)

    @cached_property
    def descriptors(self) -> dict[str, Descriptor]:
        computed = {v.node.outputs[slot]: result for v in self.walk for slot, result in v.results.items()}
        return {**self.sources, **computed}

    @cached_property
    def output_descriptors(self) -> dict[str, Descriptor]:
        return {name: self.descriptors[value] for name, value in self.outputs.items()}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        """For each value, the nodes that read it, in order. A node that reads it through two slots is listed twice."""
        readers: dict[str, list[Node]] = {value: [] for value in self.descriptors}
        for node in self.nodes:
            for value in node.inputs.values():
                readers[value].append(node)
        return readers

    def problems(self, *, values: bool = True) -> Iterator[Problem]:
        """Checks every operator's rules. `values=False` skips the rules on constants' values, which take longer for
        large ones.
        """
        constants = self.constants if values else {}
        for visit in self.walk:
            node = visit.node
            known = {slot: constants[value] for slot, value in node.inputs.items() if value in constants}
            yield from map(node.locate, node.operator.check(visit.tensors, known))
            for slot, shape in node.expects.items():
                if not shapes_agree(shape, actual := visit.results[slot].shape):
                    message = f"{slot} is given the shape {list(shape)}, but will have {list(actual)}"
                    yield node.locate(Problem("shape_mismatch", slot, message))

    def live(self) -> "Graph":
        """The graph without the nodes that no output depends on."""
        needed, nodes = set(self.outputs.values()), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs.values()):
                needed.update(node.inputs.values())
                nodes.append(node)
        return replace(self, nodes=tuple(reversed(nodes)))

    def with_shapes(self, shapes: Mapping[str, Shape]) -> "Graph":
        changed = {name: replace(self.sources[name], shape=shape) for name, shape in shapes.items()}
        return replace(self, sources={**self.sources, **changed})

    def with_constants_as_inputs(self, names: Collection[str]) -> "Graph":
        """A copy of the graph in which these constants have become inputs that each run supplies."""
        return replace(self, constants={name: value for name, value in self.constants.items() if name not in names})
