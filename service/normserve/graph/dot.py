"""Draws a graph in Graphviz's DOT language."""

from normserve.graph.model import Graph
from normserve.operators.base import Activated
from normserve.tensors import Descriptor


def _text(*lines: str) -> str:
    """A quoted DOT string with one line for each argument."""
    return '"' + r"\n".join(line.replace("\\", r"\\").replace('"', r"\"") for line in lines) + '"'


def _type(tensor: Descriptor) -> str:
    text = f"{tensor.dtype} {list(tensor.shape)}" + (f" {tensor.layout}" if tensor.rank > 2 else "")
    return f"{text}, {tensor.quantization}" if tensor.quantization else text


def to_dot(graph: Graph, title: str) -> str:
    lines = [
        f"digraph {_text(title)} {{",
        '  node [shape=box, fontname="sans-serif"];',
        '  edge [fontname="sans-serif"];',
    ]
    # Vertices are numbered, because an input, a node and an output may share a name.
    origins: dict[str, str] = {}

    def vertex(style: str, *label: str) -> str:
        name = f"v{len(lines)}"
        lines.append(f"  {name} [label={_text(*label)}, {style}];")
        return name

    def edge(value: str, target: str, *label: str) -> None:
        if value not in origins:
            origins[value] = vertex("shape=note", value, _type(graph.sources[value]))
        lines.append(f"  {origins[value]} -> {target} [label={_text(*label)}];")

    for name, tensor in graph.inputs.items():
        origins[name] = vertex("shape=ellipse", name, _type(tensor))
    for visit in graph.walk:
        node, operator = visit.node, visit.node.operator
        label = list(dict.fromkeys([node.name, operator.operator]))
        if isinstance(operator, Activated) and operator.activation:
            label.append(f"activation: {operator.activation}")
        target = vertex("style=rounded", *label, *map(_type, visit.results.values()))
        for slot, value in node.inputs.items():
            edge(value, target, slot)
        origins |= dict.fromkeys(node.outputs.values(), target)
    for name, tensor in graph.output_descriptors.items():
        edge(graph.outputs[name], vertex("shape=ellipse, peripheries=2", name, _type(tensor)))
    return "\n".join([*lines, "}\n"])
