"""Builds the graph of an operator request or a graph request.

A missing, unknown or mistyped field raises `Invalid`. Any other broken rule is collected, so that validate can list
them all.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from normserve.codecs.limits import TensorLimits
from normserve.engine.requests.names import Namespace, check_names, result_names
from normserve.engine.requests.parsed import GraphAssembler, ParsedRequest, attach
from normserve.engine.requests.schema import (
    GraphRequest,
    NodeOptions,
    RequestOptions,
    Source,
    Tensor,
    operator_named,
    parse,
    request_model,
)
from normserve.errors import MAX_PROBLEMS, Invalid, Problem, TooLarge, quoted
from normserve.graph.model import Node, in_order
from normserve.operators.base import Operator
from normserve.tensors import FLOATS, Descriptor, DType

T = TypeVar("T")


def _operator(kind: type[Operator], request: Any) -> Operator:
    return kind.model_construct(**{name: getattr(request, name) for name in kind.model_fields})


def _results(kind: type[Operator], request: Any) -> tuple[str, ...]:
    return kind.results_for([slot.name for slot in kind.slots if getattr(request, slot.name) is not None])


def _unwanted_data(node: Node, request: Any) -> Iterator[Problem]:
    for slot in node.outputs:
        if (stated := getattr(request, slot)) and stated.data is not None:
            message = f"{slot} is an output and takes no data; to check a result of your own, use compare"
            yield node.locate(Problem("unexpected_data", slot, message))


def _lower_case_operator(body: object) -> object:
    """Returns the body with its operator's name in lower case."""
    if isinstance(body, dict) and isinstance(name := body.get("operator"), str):
        return {**body, "operator": name.lower()}
    return body


def build_operator(
    kind: type[Operator],
    body: object,
    limits: TensorLimits,
    files: Mapping[str, np.ndarray] | None = None,
    options: type[RequestOptions] = RequestOptions,
) -> ParsedRequest:
    """Builds a graph of one node. `files` holds the tensors that were uploaded beside the JSON body, by name."""
    for name, values in (files or {}).items():
        attach(body, name, values)
    request: Any = parse(request_model(kind, options), _lower_case_operator(body))
    builder = GraphAssembler(limits)
    builder.declared = {s.name: (s.name, tensor) for s in kind.slots if (tensor := getattr(request, s.name))}
    outputs = {slot: slot for slot in _results(kind, request)}
    node = Node(kind.operator, _operator(kind, request), {slot: slot for slot in builder.declared}, outputs)
    parsed = builder.build(request, {node: request}, outputs)
    parsed.streamed = list(node.streamed)
    if options is RequestOptions:
        parsed.parse_problems += _unwanted_data(node, request)
        return parsed
    if parsed.graph.inputs:  # An input has no data, so no reference can be computed.
        return parsed
    for slot in outputs:
        if (result := builder.known.get(slot)) and (stated := getattr(request, slot)) and stated.data is not None:
            # A flat list is reshaped to the output's shape. An uploaded file must already have that shape.
            dtype = _graded_dtype(stated, result.dtype)
            shaped = stated.model_copy(update={"shape": list(result.shape), "dtype": dtype})
            parsed.caller_results[slot] = builder.read(slot, shaped, Descriptor((), dtype))[1]
            if dtype is not result.dtype:
                parsed.parse_problems[:] = [
                    each for each in parsed.parse_problems if (each.code, each.field) != ("dtype_mismatch", slot)
                ]
    return parsed


def _graded_dtype(stated: Tensor, ours: DType) -> DType:
    """The dtype in which to grade a caller's result. It may be another float type than the operator's output."""
    theirs = stated.dtype or (DType.of(stated.data) if isinstance(stated.data, np.ndarray) else ours)
    return theirs if theirs in FLOATS and ours in FLOATS else ours


def build_graph(
    body: object, limits: TensorLimits, max_nodes: int, files: Mapping[str, np.ndarray] | None = None
) -> ParsedRequest:
    undeclared: list[str] = []
    if isinstance(body, dict):
        _check_counts(body, max_nodes)
        undeclared = _attach_to_graph(body, files or {})
    request = parse(GraphRequest, body)
    builder, refused = GraphAssembler(limits), list[Problem]()
    for section, tensors in (("inputs", request.inputs), ("constants", request.constants)):
        for name, tensor in tensors.items():
            path = f"{section}.{name[:128]}"
            if source := _gather(refused, partial(parse, Source, tensor, path)):
                builder.declared[name] = path, source
                if section == "constants" and source.data is None:
                    message = f"the constant {quoted(name)} has no data; move it to inputs to give it with each run"
                    builder.problems.append(Problem("missing_data", path, message))
    each = (_gather(refused, partial(_parse_node, node, f"nodes[{at}]")) for at, node in enumerate(request.nodes))
    requests = list(filter(None, each))
    if refused:
        raise Invalid.of(refused)
    if misnamed := list(check_names(request, [given.name for _, given in requests])):
        builder.problems += misnamed
        return builder.build(request, {}, {})

    names = Namespace(
        builder.declared, {given.name: _results(kind, given) for kind, given in requests}, builder.problems
    )
    nodes = {}
    for position, (kind, given) in enumerate(requests):
        inputs = {}
        for slot in kind.slots:
            path = f"nodes[{position}].{slot.name}"
            if isinstance(tensor := getattr(given, slot.name), str):
                inputs[slot.name] = names.resolve(tensor, path, f"node '{given.name}': {slot.name}")
            elif tensor:
                inputs[slot.name] = f"{given.name}:{slot.name}"
                builder.declared[inputs[slot.name]] = path, tensor
        results = result_names(given.name, _results(kind, given))
        node = Node(given.name, _operator(kind, given), inputs, results, position)
        builder.problems += _unwanted_data(node, given)
        nodes[node] = given
    outputs = {name: names.resolve(name, f"outputs[{at}]", "an output") for at, name in enumerate(request.outputs)}
    for name in undeclared:
        if name not in names.used:
            message = f"nothing reads the file {quoted(name)}; name it as an input, a constant, or node:slot"
            builder.problems.append(Problem("unknown_name", f"inputs.{name[:128]}", message))
    parsed = builder.build(request, {node: nodes[node] for node in in_order(list(nodes), builder.problems)}, outputs)
    parsed.streamed = list(request.inputs)
    return parsed


def _check_counts(body: dict[str, Any], max_nodes: int) -> None:
    for section, each in (("nodes", 1), ("outputs", 2), ("inputs", 6), ("constants", 6)):
        if isinstance(items := body.get(section), list | dict) and len(items) > each * max_nodes:
            message = f"{section} has {len(items):,} entries, and the limit is {each * max_nodes:,}; split the graph"
            raise TooLarge.at(section, "too_many_nodes", message)


def _attach_to_graph(body: dict[str, Any], files: Mapping[str, np.ndarray]) -> list[str]:
    """Attaches each uploaded file to the tensor of the same name.

    A file whose name the request does not declare becomes a new input. Returns the names of those files.
    """
    nodes = body["nodes"] if isinstance(body.get("nodes"), list) else []
    by_name = {node["name"]: node for node in nodes if isinstance(node, dict) and isinstance(node.get("name"), str)}
    undeclared = []
    for name, values in files.items():
        node, _, slot = name.partition(":")
        if slot and node in by_name:
            attach(by_name[node], slot, values)
        elif isinstance(constants := body.get("constants"), dict) and name in constants:
            attach(constants, name, values)
        else:
            inputs = body["inputs"] = body.get("inputs") or {}
            if isinstance(inputs, dict) and name not in inputs:
                undeclared.append(name)
            attach(inputs, name, values)
    return undeclared


def _gather(problems: list[Problem], read: Callable[[], T]) -> T | None:
    """Returns `read()`, or adds its errors to `problems` and returns None. It skips `read` once that list is full."""
    if len(problems) < MAX_PROBLEMS:
        try:
            return read()
        except Invalid as error:
            problems += error.problems
    return None


def _parse_node(node: object, path: str) -> tuple[type[Operator], Any]:
    if not isinstance(node, dict):
        raise Invalid.at(path, "wrong_type", f"{path} must be a JSON object")
    kind = operator_named(node.get("operator"), f"{path}.operator")
    return kind, parse(request_model(kind, NodeOptions), _lower_case_operator(node), path)
