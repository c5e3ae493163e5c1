"""Reads a request's tensors, and infers the descriptors of its nodes' outputs from them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from normserve.codecs.json import read_elements
from normserve.codecs.limits import TensorLimits
from normserve.engine.requests.schema import (
    Options,
    Tensor,
)
from normserve.errors import MAX_PROBLEMS, Invalid, NormserveError, Problem, quoted
from normserve.graph.model import Graph, Node
from normserve.tensors import OPEN, Descriptor, DType, Shape, shapes_agree

_RULES_ON_DATA = {
    "negative_extent",
    "data_shape_mismatch",
    "open_extent_with_data",
    "rank_too_high",
    "too_many_elements",
}


@dataclass
class ParsedRequest:
    """A request as a graph and its options. `graph` may be used only if there are no problems."""

    options: Any
    graph: Graph
    found: list[Problem]
    """What was wrong before any operator's rules."""
    fields: dict[str, str] = field(default_factory=dict)
    """Where in the request each source stands."""
    streamed: list[str] = field(default_factory=list)
    """The sources that a one-call run treats as a run's inputs, not as constants."""
    claimed: dict[str, np.ndarray] = field(default_factory=dict)
    """For compare, the caller's own results."""

    @cached_property
    def problems(self) -> list[Problem]:
        """Not worked out until asked for: rules on values take memory, which the caller may want to reserve."""
        return list(islice(chain(self.found, self.graph.problems()), MAX_PROBLEMS))


def read_tensor(path: str, tensor: Tensor, default: Descriptor, limits: TensorLimits) -> tuple[Descriptor, Any]:
    """The descriptor, and the values or None. `default` gives the dtype and layout where the tensor does not."""
    shape = None if tensor.shape is None else tuple(tensor.shape)
    layout, values = tensor.layout or default.layout, tensor.data
    if isinstance(values, np.ndarray):
        found = Descriptor.of(values, layout)
        stated = Descriptor(found.shape if shape is None else shape, tensor.dtype or found.dtype)
        if stated.dtype is not found.dtype or not shapes_agree(stated.shape, found.shape):
            message = (
                f"{path} should be {stated.dtype} {list(stated.shape)}, "
                f"but its file holds {found.dtype} {list(found.shape)}; convert it, or describe it as it is"
            )
            raise Invalid.at(path, "data_shape_mismatch", message)
        return found, values
    dtype = tensor.dtype or default.dtype
    if values is not None:
        values = read_elements(path, values, dtype, shape, limits)
        return Descriptor.of(values, layout), values
    assert shape is not None
    if problems := list(_check_extents(path, shape)):
        raise Invalid.of(problems)
    limits.check_shape(path, shape)
    return Descriptor(shape, dtype, layout), None


def attach(owner: object, name: str, values: np.ndarray) -> None:
    """Make an uploaded file the data of the tensor `name`."""
    if not isinstance(owner, dict):
        return  # the schema reports it
    tensor = {} if owner.get(name) is None else owner[name]
    if not isinstance(tensor, dict) or tensor.get("data") is not None:
        raise Invalid.at(name[:128], "doubled_data", f"{quoted(name)} is given both in request and as a file; drop one")
    owner[name] = {**tensor, "data": values}


def _check_extents(path: str, shape: Shape) -> Iterator[Problem]:
    if min(shape, default=0) < OPEN:
        message = f"{path} has the shape {list(shape)}; an extent is 0 or more, or -1 if it is chosen at run time"
        yield Problem("negative_extent", f"{path}.shape", message)


class Builder:
    def __init__(self, limits: TensorLimits) -> None:
        self.limits = limits
        self.problems: list[Problem] = []
        self.declared: dict[str, tuple[str, Tensor]] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.known: dict[str, Descriptor | None] = {}
        """None for a value whose problem is already listed."""

    def read(self, path: str, tensor: Tensor, dtype: DType) -> tuple[Descriptor | None, Any]:
        try:
            return read_tensor(path, tensor, Descriptor((), dtype), self.limits)
        except NormserveError as error:
            if not error.problems or error.problems[0].code not in _RULES_ON_DATA:
                raise
            self.problems += error.problems
            return None, None

    def _describe(self, values: Iterable[str], dtype: DType = DType.FLOAT32) -> None:
        for value in values:
            if value in self.declared and value not in self.known:
                self.known[value], array = self.read(*self.declared[value], dtype)
                if array is not None:
                    self.constants[value] = array

    def _read_sources(self, nodes: Iterable[Node]) -> None:
        """A source with no dtype is float64 if it is a parameter beside float64 data, and nowhere data itself."""
        self._describe(node.data for node in nodes)
        doubles = {value for value, tensor in self.known.items() if tensor and tensor.dtype is DType.FLOAT64}
        for node in nodes:
            if node.data in doubles:
                doubles.update(node.outputs.values())
                self._describe(node.parameters.values(), DType.FLOAT64)
        self._describe(self.declared)

    def _infer_outputs(self, node: Node, request: Any) -> Node:
        """The node without the parameters that could not be read, so that its other rules are still checked."""
        tensors = {slot: tensor for slot, value in node.inputs.items() if (tensor := self.known.get(value))}
        expects = {}
        for slot, result in node.operator.infer_outputs(tensors).items():
            self.known[node.outputs[slot]] = result
            if stated := getattr(request, slot):
                self.problems += map(node.locate, _check_output(slot, stated, result))
                shape = tuple(stated.shape or ())
                if shapes_agree(shape, result.shape) and tuple(map(max, shape, result.shape)) != result.shape:
                    expects[slot] = shape
        return replace(node, inputs={slot: node.inputs[slot] for slot in tensors}, expects=expects)

    def build(self, options: Options, requests: Mapping[Node, Any], outputs: Mapping[str, str]) -> ParsedRequest:
        """`requests` has each node after those that it reads."""
        self._read_sources(requests)
        sources = {value: tensor for value in self.declared if (tensor := self.known[value])}
        nodes = tuple(
            self._infer_outputs(node, request) for node, request in requests.items() if self.known.get(node.data)
        )
        fields = {value: path for value, (path, _) in self.declared.items()}
        return ParsedRequest(options, Graph(sources, self.constants, nodes, outputs), self.problems, fields)


def _check_output(slot: str, stated: Tensor, result: Descriptor) -> Iterator[Problem]:
    yield from _check_extents(slot, tuple(stated.shape or ()))
    if stated.shape is not None and not shapes_agree(tuple(stated.shape), result.shape):
        message = f"{slot} is given the shape {stated.shape}, but will have {list(result.shape)}"
        if shapes_agree(tuple(reversed(stated.shape)), result.shape):
            message += "; shapes are outermost first, so reverse it"
        yield Problem("shape_mismatch", slot, message)
    for name in ("dtype", "layout"):
        if (given := getattr(stated, name)) not in (None, actual := getattr(result, name)):
            yield Problem(f"{name}_mismatch", slot, f"{slot} is given the {name} {given}, but will have {actual}")
