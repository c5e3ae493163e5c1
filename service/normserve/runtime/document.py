"""The file format of a stored plan, and the digest that identifies a plan.

The file is safetensors. Its tensors are the plan's constants, and its metadata holds a JSON document that describes the
graph before optimization. Only this module writes that document, so the API's JSON can change without affecting it.

To add a field, leave it out whenever it has the value that older plans imply: their digests then stay as they are. So a
new attribute of an operator needs a default that keeps the present behaviour and, unless that default is None, an entry
in IMPLIED_ATTRIBUTES. Any other change needs a new FORMAT, a migration in `_read_graph`, and a stored sample in
tests/runtime/samples/.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any

import numpy as np

from normserve.codecs import safetensors
from normserve.codecs.limits import TensorLimits
from normserve.errors import NormserveError, Problem
from normserve.graph.model import Graph, Node, in_order
from normserve.operators import OPERATORS
from normserve.operators.base import Operator
from normserve.operators.fields import Fields
from normserve.tensors import Descriptor, DType, Layout, Quantization, raw_bytes

FORMAT = 1
_DOCUMENT_KEY = "normserve.plan"
_CHECKSUM_KEY = "normserve.plan.sha256"
"""The key of a checksum of the document alone, which lets a header be verified without reading the tensors.

Plans from early releases do not have it.
"""
_STORED_LIMITS = TensorLimits(max_rank=64, max_json_bytes=2**30, max_json_values=2**30, max_json_lists=2**30)
"""Limits so wide that a stored plan opens whatever the server's settings are now."""

IMPLIED_ATTRIBUTES: dict[str, dict[str, object]] = {
    "fuse_batch_normalization": {"groups": 1},
    "image_normalization": {"reverse_channels": False},
    "l2_normalization": {"axis": -1, "epsilon": 1e-12},
    "layer_normalization": {"axis": -1},
    "local_response_normalization": {"is_scaled": True, "kappa": 1.0, "type": "cross_map"},
    "rms_normalization": {"axis": -1},
}
"""The value that an attribute has when a document leaves it out. An attribute that is not listed here is then None.

These values are part of the format and never change, even if an operator's default does. A new attribute whose default
is not None needs an entry here.
"""


class DamagedPlan(Exception):
    """A stored plan's file cannot be used. The message completes the sentence "The plan is refused: …"."""


def _write_descriptor(descriptor: Descriptor) -> dict[str, Any]:
    stored: dict[str, Any] = {
        "shape": list(descriptor.shape),
        "dtype": descriptor.dtype.value,
        "layout": descriptor.layout.value,
    }
    if quantization := descriptor.quantization:
        stored["quantization"] = {"scale": quantization.scale, "zero_point": quantization.zero_point}
    return stored


def _read_descriptor(stored: dict[str, Any]) -> Descriptor:
    quantization = Quantization(**stored["quantization"]) if "quantization" in stored else None
    return Descriptor(tuple(stored["shape"]), DType(stored["dtype"]), Layout(stored["layout"]), quantization)


def _write_value(value: object) -> Any:
    if isinstance(value, Fields):
        fields = {name: getattr(value, name) for name in type(value).model_fields}
        return {name: _write_value(field) for name, field in fields.items() if field is not None}
    return value.value if isinstance(value, Enum) else value


def _write_attributes(operator: Operator) -> dict[str, Any]:
    implied = IMPLIED_ATTRIBUTES.get(operator.operator, {})
    return {name: value for name, value in _write_value(operator).items() if value != implied.get(name)}


def _write_node(node: Node) -> dict[str, Any]:
    return {
        "name": node.name,
        "operator": node.operator.operator,
        "attributes": _write_attributes(node.operator),
        "inputs": dict(node.inputs),
        "outputs": dict(node.outputs),
        "expects": dict(node.expects),
    }


def _read_node(stored: dict[str, Any]) -> Node:
    attributes = IMPLIED_ATTRIBUTES.get(stored["operator"], {}) | stored["attributes"]
    return Node(
        stored["name"],
        OPERATORS[stored["operator"]].model_validate(attributes),
        stored["inputs"],
        stored["outputs"],
        stored["position"],
        {slot: tuple(shape) for slot, shape in stored["expects"].items()},
    )


def digest_of(graph: Graph, device: str) -> str:
    """The SHA-256 of what a plan computes, and of its device selector. The order of the nodes does not count."""
    meaning = {
        "device": device,
        "sources": {name: _write_descriptor(source) for name, source in graph.sources.items()},
        "constants": sorted(graph.constants),
        "nodes": {node.name: _write_node(node) for node in graph.nodes},
        "outputs": list(graph.outputs.items()),
    }
    digest = hashlib.sha256(json.dumps(meaning, sort_keys=True, separators=(",", ":")).encode())
    for name in sorted(graph.constants):
        digest.update(raw_bytes(graph.constants[name]).data)
    return digest.hexdigest()


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def encode(graph: Graph, device: str, digest: str) -> list[bytes | np.ndarray]:
    """Returns the file in pieces: its header, then a view of each constant."""
    document = {
        "format": FORMAT,
        "digest": digest,
        "device": device,
        "sources": {name: _write_descriptor(source) for name, source in graph.sources.items()},
        "nodes": [_write_node(node) | {"position": node.position} for node in graph.nodes],
        "outputs": dict(graph.outputs),
    }
    text = json.dumps(document)
    return safetensors.write(graph.constants, {_DOCUMENT_KEY: text, _CHECKSUM_KEY: _checksum(text)})


@contextmanager
def _errors_as_damage() -> Iterator[None]:
    try:
        yield
    except (NormserveError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedPlan("it is not a whole plan file") from error


def _read_document(metadata: Mapping[str, str]) -> dict[str, Any]:
    document = json.loads(text := metadata[_DOCUMENT_KEY])
    if document["format"] != FORMAT:
        raise DamagedPlan(f"it has format {document['format']!r}, and this release reads format {FORMAT}")
    if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != _checksum(text):
        raise DamagedPlan("its header does not match its checksum")
    if unknown := [node["operator"] for node in document["nodes"] if node["operator"] not in OPERATORS]:
        raise DamagedPlan(f"it has the operator {unknown[0]!r:.60}, which this release does not know")
    return document


def _read_graph(document: dict[str, Any], constants: Mapping[str, np.ndarray]) -> Graph:
    sources = {name: _read_descriptor(source) for name, source in document["sources"].items()}
    for name, array in constants.items():
        if (array.shape, DType.of(array)) != (sources[name].shape, sources[name].dtype):
            raise DamagedPlan("a constant differs from its descriptor")
    problems: list[Problem] = []
    nodes = in_order([_read_node(node) for node in document["nodes"]], problems)
    return Graph(sources, constants, tuple(nodes), document["outputs"])


def decode(stored: bytes | bytearray | memoryview) -> tuple[Graph, str, str]:
    """Returns the graph, the device selector and the verified digest. The graph's constants are views of `stored`."""
    with _errors_as_damage():
        constants, metadata = safetensors.read(np.frombuffer(stored, np.uint8), _STORED_LIMITS)
        document = _read_document(metadata)
        graph = _read_graph(document, constants)
        if digest_of(graph, document["device"]) != document["digest"]:
            raise DamagedPlan("its contents do not match its digest")
        return graph, document["device"], document["digest"]


def header_size(start: bytes | bytearray | memoryview, file_size: int) -> int:
    """How many bytes of a file `decode_header` needs, given its first eight or more."""
    try:
        return safetensors.header_size(bytes(start[:8]), file_size)
    except NormserveError:
        raise DamagedPlan("it is not a whole plan file") from None


def decode_header(start: bytes, file_size: int) -> tuple[Graph, str, str]:
    """Like `decode`, but it needs only the file's header, and so cannot verify the digest.

    The graph can be described but must not be run. Its constants are placeholders with the right shape and dtype, which
    take no memory.
    """
    with _errors_as_damage():
        header = np.frombuffer(start, np.uint8, header_size(start, file_size))
        entries, metadata = safetensors.read_header(header, file_size, _STORED_LIMITS)
        document = _read_document(metadata)
        constants = {entry.name: _stand_in(entry) for entry in entries}
        graph = _read_graph(document, constants)
        _ = graph.output_descriptors  # raises if a node reads a value that does not exist
        return graph, document["device"], document["digest"]


def _stand_in(entry: safetensors.TensorLocation) -> np.ndarray:
    return np.broadcast_to(np.zeros((), DType(entry.dtype).numpy), entry.shape)
