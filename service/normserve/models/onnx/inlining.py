"""Inlines calls of local functions. Each call gets its own copy, since two calls may pass different weights."""

import graphlib
from collections.abc import Container, Iterable

import onnx
import onnx_ir as ir

from normserve.errors import Malformed, TooLarge
from normserve.models.onnx.graph import UniqueNames, ValueReplacer, detach, op, opset, remove, subgraphs

MAX_INLINED_NODES = 200_000

Place = tuple[int, ...]
"""A node's position, which is the same in every fresh copy of a model.

It lists the node's index in the main graph or, for an inlined node, the index of the call followed by its index in the
function.
"""


def place(node: ir.Node) -> Place:
    return node.meta.get("place", ())


def calls_around(nodes: Iterable[ir.Node]) -> set[Place]:
    """The function calls that the nodes were inlined from, at every level of nesting."""
    return {place(node)[:depth] for node in nodes for depth in range(1, len(place(node)))}


def inline(model: ir.Model, names: UniqueNames, only: Container[Place] | None = None) -> None:
    """Inlines all calls, or `only` those at the given places, and removes the functions that are then unused."""
    _check_size(model)
    replacer, inlined = ValueReplacer(), []
    pending = _mark(model.graph.all_nodes(), ())
    while pending:
        call = pending.pop()
        function = model.functions.get(call.op_identifier())
        if function is not None and (only is None or place(call) in only) and _can_inline(model, function, call):
            pending += _expand(model, function.clone(), call, names, replacer)
            inlined.append(call)
    remove(inlined)
    _remove_uncalled(model, {call.op_identifier() for call in inlined})


def _remove_uncalled(model: ir.Model, candidates: set[ir.OperatorIdentifier]) -> None:
    pending = [model.graph, *(function.graph for key, function in model.functions.items() if key not in candidates)]
    while pending:
        called = candidates & {node.op_identifier() for node in pending.pop().all_nodes()}
        candidates -= called
        pending += [model.functions[key].graph for key in called]
    for key in candidates:
        del model.functions[key]


def _mark(nodes: Iterable[ir.Node], call: Place) -> list[ir.Node]:
    """Records each node's place within `call`. Returns the nodes in reverse order, as a stack."""
    marked = list(nodes)
    for index, node in enumerate(marked):
        node.meta["place"] = (*call, index)
    return marked[::-1]


def _check_size(model: ir.Model) -> None:
    bodies = {key: [node.op_identifier() for node in function.all_nodes()] for key, function in model.functions.items()}
    sizes: dict[ir.OperatorIdentifier, int] = {}
    try:
        for key in graphlib.TopologicalSorter(bodies).static_order():
            if key in bodies:
                sizes[key] = sum(1 + sizes.get(callee, 0) for callee in bodies[key])
    except graphlib.CycleError:
        raise Malformed("the model's functions call each other in a cycle") from None
    if sum(sizes.get(node.op_identifier(), 0) for node in model.graph.all_nodes()) > MAX_INLINED_NODES:
        raise TooLarge(f"the model's functions expand to more than the limit of {MAX_INLINED_NODES:,} nodes")


def _can_inline(model: ir.Model, function: ir.Function, call: ir.Node) -> bool:
    """Whether the call fits its function, and the function's operators mean the same at the model's opsets."""
    if any(True for _ in subgraphs(call)) or len(call.inputs) > len(function.inputs):
        return False
    if len(call.outputs) > len(function.outputs):
        return False
    for node in function.all_nodes():
        own, outer = function.opset_imports.get(node.domain), model.opset_imports.get(node.domain)
        if op(node):
            try:
                if len({onnx.defs.get_schema(node.op_type, opset(o)).since_version for o in (function, model)}) > 1:
                    return False
            except onnx.defs.SchemaError:
                return False
        elif outer not in (own, None):
            return False
    return True


def _expand(
    model: ir.Model, body: ir.Function, call: ir.Node, names: UniqueNames, replacer: ValueReplacer
) -> list[ir.Node]:
    """Puts `body`, a clone of the called function, in the place of `call`. Returns the new nodes."""
    assert call.graph is not None
    prefix = call.name or f"{call.op_type}_{place(call)[-1]}"
    # A function may return an input, or one value twice; each output needs a node of its own.
    results: list[ir.Value] = []
    for result in body.outputs:
        if result.producer() is None or result in results:
            body.append(identity := ir.node("Identity", [result]))
            result = identity.outputs[0]
        results.append(result)
    body.outputs.clear()
    for index, formal in enumerate(body.inputs):
        for node, position in formal.uses():
            node.replace_input_with(position, call.inputs[index] if index < len(call.inputs) else None)

    arguments = {name: each for name, each in body.attributes.items() if each.value is not None} | dict(call.attributes)
    nodes = _mark(body.all_nodes(), place(call))
    for node in reversed(nodes):
        for name, each in list(node.attributes.items()):
            if each.ref_attr_name in arguments:
                given = arguments[each.ref_attr_name]
                node.attributes[name] = ir.Attr(name, given.type, given.value)
            elif each.is_ref():
                del node.attributes[name]
        if node.domain in body.opset_imports and not op(node):
            model.opset_imports.setdefault(node.domain, body.opset_imports[node.domain])
        node.name = node.name and names.fresh(f"{prefix}/{node.name}")
        inner = (value for graph in subgraphs(node) for value in (*graph.inputs, *graph.initializers.values()))
        for value in (*node.outputs, *dict.fromkeys(inner)):
            # Copy the tensor: the clone shares it with the function, and renaming the value renames it.
            if value.const_value is not None:
                value.const_value = ir.serde.deserialize_tensor(ir.serde.serialize_tensor(value.const_value))
            value.name = value.name and names.fresh(f"{prefix}/{value.name}")

    top = list(body)
    body.remove(top)
    call.graph.insert_before(call, top)
    for old, new in zip(call.outputs, results, strict=False):
        if old.name:
            replacer.replace(old, new)
    detach(call)
    return nodes
