"""Small helpers to query an ONNX graph, to make unique names in it, and to replace or remove its parts."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

NORM = "BatchNormalization"
REARRANGING = (
    "Identity",
    "Cast",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Slice",
    "Gather",
    "Resize",
)
"""Operators whose output holds the values of their first input, or averages of them."""


def op(node: ir.Node | None) -> str:
    """The node's operator, or the empty string if the node is None or is not in ONNX's standard domain."""
    return node.op_type if node is not None and not node.domain else ""


def opset(owner: ir.Model | ir.Function) -> int:
    return owner.opset_imports.get("", owner.opset_imports.get("ai.onnx", 0))


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """The node's input at `index`, or None if it is absent."""
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, without the absent ones."""
    return [value for value in node.inputs if value is not None]


def readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that read the value's numbers and not only its shape or dtype, each with the index of that input."""
    shape_only = (("Shape", 0), ("Size", 0), ("CastLike", 1))
    return ((node, index) for node, index in value.uses() if (op(node), index) not in shape_only)


def label(node: ir.Node) -> str:
    """The name of a node in reports. A node without a name is called after its first output."""
    output = (node.outputs[0].name if node.outputs else "") or ""
    return node.name or (output if op(node) == NORM else f"{node.op_type}:{output}")


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for each in node.attributes.values():
        if not each.is_ref() and each.type is ir.AttributeType.GRAPH:
            yield each.as_graph()
        elif not each.is_ref() and each.type is ir.AttributeType.GRAPHS:
            yield from each.as_graphs()


class UniqueNames:
    """Hands out names that no node or value has yet, in the main graph or in any subgraph."""

    def __init__(self, model: ir.Model, reserved: set[str]) -> None:
        self._taken: set[str | None] = set(reserved)
        self._tries: Counter[str] = Counter()
        for graph in model.graphs():
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update([node.name], (value.name for value in node.outputs))

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self._taken.add(name)
        return name


class ValueReplacer:
    """Replaces values. It remembers the positions of each graph's outputs, to avoid searching them every time."""

    def __init__(self) -> None:
        self._places: dict[ir.Graph, dict[ir.Value, list[int]]] = {}

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Gives the readers, name, type and documentation of `old` to `new`, a node's output in the same graph."""
        new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        new.meta.update(old.meta)
        if old.is_graph_output():
            graph = old.graph
            assert graph is not None
            if graph not in self._places:
                self._places[graph] = defaultdict(list)
                for index, value in enumerate(graph.outputs):
                    self._places[graph][value].append(index)
            self._places[graph][new] = self._places[graph].pop(old)
            for index in self._places[graph][new]:
                graph.outputs[index] = new
        old.replace_all_uses_with(new)


def detach(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def remove(nodes: list[ir.Node]) -> None:
    """Removes the nodes with one call for each graph, because every call of onnx-ir scans all the graph's outputs."""
    by_graph = defaultdict(list)
    for node in nodes:
        by_graph[node.graph].append(node)
    for graph, dead in by_graph.items():
        assert graph is not None
        graph.remove(dead)
