"""Reads a request's tensors, and infers the descriptors of its nodes' outputs from them."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from normserve.codecs.json import read_elements
from normserve.codecs.limits import TensorLimits
from normserve.engine.requests.schema import RequestOptions, Tensor
from normserve.errors import MAX_PROBLEMS, Invalid, NormserveError, Problem, quoted
from normserve.graph.model import Graph, Node
from normserve.interrupt_safe import cached_property
from normserve.operators.rules import check_quantization
from normserve.tensors import OPEN, Descriptor, DType, Shape, shapes_agree

_RULES_ON_DATA = {
    "negative_extent",
    "data_shape_mismatch",
    "open_extent_with_data",
    "rank_too_high",
    "too_many_elements",
}
_FLOAT32, _FLOAT64 = Descriptor((), DType.FLOAT32), Descriptor((), DType.FLOAT64)


@dataclass
class ParsedRequest:
    """A request as a graph and its options. `graph` may be used only if there are no problems."""

    options: Any
    graph: Graph
    parse_problems: list[Problem]
    """The problems that parsing found, before any operator's rules were checked."""
    fields: dict[str, str] = field(default_factory=dict)
    """The path in the request of each input and constant, for messages."""
    streamed: list[str] = field(default_factory=list)
    """The sources that a one-call run passes as inputs. It binds the others as constants."""
    caller_results: dict[str, np.ndarray] = field(default_factory=dict)
    """For a compare request, the results that the caller wants graded, by output slot."""

    @cached_property
    def problems(self) -> list[Problem]:
        """All the request's problems.

        They are computed on first use, so that the caller can first reserve the memory that checking needs.
        """
        return list(islice(chain(self.parse_problems, self.graph.problems()), MAX_PROBLEMS))


def read_tensor(path: str, tensor: Tensor, default: Descriptor, limits: TensorLimits) -> tuple[Descriptor, Any]:
    """Returns a tensor's descriptor, and its values or None. `default` gives the dtype and layout if the tensor omits
    them.
    """
    shape = None if tensor.shape is None else tuple(tensor.shape)
    layout, values = tensor.layout or default.layout, tensor.data
    quantization = tensor.quantization.value if tensor.quantization else None
    if isinstance(values, np.ndarray):
        found = Descriptor(values.shape, DType.of(values), layout, quantization)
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
        return Descriptor(values.shape, dtype, layout, quantization), values
    assert shape is not None
    if problems := list(_check_extents(path, shape)):
        raise Invalid.of(problems)
    limits.check_shape(path, shape)
    return Descriptor(shape, dtype, layout, quantization), None


def attach(owner: object, name: str, values: np.ndarray) -> None:
    """Make an uploaded file the data of the tensor `name`."""
    if not isinstance(owner, dict):
        return  # Schema validation will report that `owner` is not an object.
    tensor = {} if owner.get(name) is None else owner[name]
    if not isinstance(tensor, dict) or tensor.get("data") is not None:
        raise Invalid.at(name[:128], "doubled_data", f"{quoted(name)} is given both in request and as a file; drop one")
    owner[name] = {**tensor, "data": values}


def _check_extents(path: str, shape: Shape) -> Iterator[Problem]:
    if min(shape, default=0) < OPEN:
        message = f"{path} has the shape {list(shape)}; an extent is 0 or more, or -1 if it is chosen at run time"
        yield Problem("negative_extent", f"{path}.shape", message)


class GraphAssembler:
    """Reads a request's tensors and assembles its graph, collecting problems on the way."""

    def __init__(self, limits: TensorLimits) -> None:
        self.limits = limits
        self.problems: list[Problem] = []
        self.declared: dict[str, tuple[str, Tensor]] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.known: dict[str, Descriptor | None] = {}
        """The descriptor of each value seen so far, or None if reading it failed. `problems` then has the reason."""

    def read(self, path: str, tensor: Tensor, default: Descriptor) -> tuple[Descriptor | None, Any]:
        try:
            return read_tensor(path, tensor, default, self.limits)
        except NormserveError as error:
            if not error.problems or error.problems[0].code not in _RULES_ON_DATA:
                raise
            self.problems += error.problems
            return None, None

    def _describe(self, values: Iterable[str], default: Descriptor) -> None:
        """Reads each of these values that the request declares and that has not been read yet."""
        for value in values:
            if value in self.declared and value not in self.known:
                path, stated = self.declared[value]
                tensor, array = self.read(path, stated, default)
                self.known[value] = tensor
                if tensor and tensor.quantization:
                    self.problems += check_quantization(f"{path}.quantization", tensor.quantization, tensor.dtype)
                if array is not None:
                    self.constants[value] = array

    def _read_sources(self, nodes: Iterable[Node]) -> None:
        """Reads the inputs and constants. A tensor that omits its dtype or layout is float32 and NCHW.

        There are two exceptions, for a tensor that is not also some node's main input. A residual takes the float dtype
        and the layout of the input that it is added to, and a parameter of a float64 input is float64.
        """
        self._describe((node.data for node in nodes), _FLOAT32)
        computed: dict[str, Descriptor] = {}
        for node in nodes:
            if not (data := self.known.get(node.data) or computed.get(node.data)):
                continue
            self._describe(
                node.streamed, Descriptor((), _FLOAT32.dtype if data.dtype.is_integer else data.dtype, data.layout)
            )
            if data.dtype is DType.FLOAT64:
                self._describe(node.parameters.values(), _FLOAT64)
            streamed = {slot: data for slot in node.inputs if slot not in node.parameters}
            computed |= {node.outputs[slot]: result for slot, result in node.operator.infer_outputs(streamed).items()}
        self._describe(self.declared, _FLOAT32)

    def _infer_outputs(self, node: Node, request: Any) -> Node:
        """Infers the node's outputs, and checks what the request states of them.

        The returned node omits the inputs that could not be read, so that its other rules can still be checked.
        """
        tensors = {slot: tensor for slot, value in node.inputs.items() if (tensor := self.known.get(value))}
        expects = {}
        if "residual" not in node.inputs and getattr(request, "sum", None):
            message = "sum is given, but there is a sum only with a residual; add that, or leave sum out"
            self.problems.append(node.locate(Problem("missing_field", "residual", message)))
        for slot, result in node.operator.infer_outputs(tensors).items():
            self.known[node.outputs[slot]] = result
            if stated := getattr(request, slot):
                self.problems += map(node.locate, _check_output(slot, stated, result, type(node.operator).model_fields))
                shape = tuple(stated.shape or ())
                if shapes_agree(shape, result.shape) and tuple(map(max, shape, result.shape)) != result.shape:
                    expects[slot] = shape
        return replace(node, inputs={slot: node.inputs[slot] for slot in tensors}, expects=expects)

    def build(self, options: RequestOptions, requests: Mapping[Node, Any], outputs: Mapping[str, str]) -> ParsedRequest:
        """Assembles the graph. `requests` maps each node to its part of the request, in topological order."""
        self._read_sources(requests)
        sources = {value: tensor for value in self.declared if (tensor := self.known[value])}
        nodes = tuple(
            self._infer_outputs(node, request) for node, request in requests.items() if self.known.get(node.data)
        )
        fields = {value: path for value, (path, _) in self.declared.items()}
        return ParsedRequest(options, Graph(sources, self.constants, nodes, outputs), self.problems, fields)


def _check_output(slot: str, stated: Tensor, result: Descriptor, attributes: Container[str]) -> Iterator[Problem]:
    """Compares what the request states about an output with what the operator will produce."""
    yield from _check_extents(slot, tuple(stated.shape or ()))
    if stated.shape is not None and not shapes_agree(tuple(stated.shape), result.shape):
        message = f"{slot} is given the shape {stated.shape}, but will have {list(result.shape)}"
        if shapes_agree(tuple(reversed(stated.shape)), result.shape):
            message += "; shapes are outermost first, so reverse it"
        yield Problem("shape_mismatch", slot, message)
    for name in ("dtype", "layout"):
        if (given := getattr(stated, name)) not in (None, actual := getattr(result, name)):
            message = f"{slot} is given the {name} {given}, but will have {actual}"
            if slot == "output" and f"output_{name}" in attributes:
                message += f"; to ask for {given}, set output_{name}"
            yield Problem(f"{name}_mismatch", slot, message)
    if stated.quantization and stated.quantization.value != result.quantization:
        message = f"{slot} is given the {stated.quantization.value}, but will have {result.quantization or 'none'}"
        if slot == "output" and "output_quantization" in attributes:
            message += "; set output_quantization"
        yield Problem("quantization_mismatch", slot, message)
