"""Hides from onnx-ir what it cannot represent, which is map types and sparse tensors, and restores them for writing."""

import math
from collections.abc import Iterator

import numpy as np
import onnx

from normserve.errors import Invalid, Malformed, TooLarge, quoted

_MAX_DENSE_ELEMENTS = 2**27
"""The limit for all sparse tensors together once they are dense. A tiny file can declare any size."""
_MARK = "normserve sparse tensor "


class StandIns:
    """Changes `proto` in place: each map type is cleared, and each sparse tensor becomes a dense Constant node."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._maps: dict[str, bytes] = {}
        """The serialized types that hold a map, as the outputs of classifiers do, by the name of their value."""
        self._sparse: dict[str, tuple[onnx.SparseTensorProto, bool]] = {}
        """Each sparse tensor and whether it was an initializer, by the marker in its dense tensor's doc_string."""
        self._room = _MAX_DENSE_ELEMENTS
        for info in _descriptions(proto.graph):
            if _holds_map(info.type):
                self._maps[info.name] = info.type.SerializeToString()
                info.ClearField("type")
        for body in bodies(proto):
            for attribute in (each for node in body.node if _is_constant(node) for each in node.attribute):
                if attribute.type == attribute.SPARSE_TENSOR and not attribute.ref_attr_name:
                    attribute.CopyFrom(self._dense_attribute(attribute.sparse_tensor, initializer=False))
            if isinstance(body, onnx.GraphProto) and body.sparse_initializer:
                self._replace_initializers(body)
                if body.sparse_initializer and body is not proto.graph:
                    raise Invalid(f"subgraph {quoted(body.name)} has sparse initializers; make them dense first")

    def _replace_initializers(self, graph: onnx.GraphProto) -> None:
        """Makes the sparse initializers dense.

        One that is too large, or that a caller may override, stays sparse, and is not treated as a constant.
        """
        inputs, left = {info.name for info in graph.input}, []
        for sparse in list(graph.sparse_initializer):
            if sparse.values.name in inputs or math.prod(sparse.dims) > self._room:
                left.append(sparse)
            else:
                value = self._dense_attribute(sparse, initializer=True)
                graph.node.insert(0, onnx.NodeProto(op_type="Constant", output=[sparse.values.name], attribute=[value]))
        graph.ClearField("sparse_initializer")
        graph.sparse_initializer.extend(left)

    def _dense_attribute(self, sparse: onnx.SparseTensorProto, initializer: bool) -> onnx.AttributeProto:
        self._room -= math.prod(sparse.dims)
        if self._room < 0:
            raise TooLarge(f"the model's sparse constants pass the limit of {_MAX_DENSE_ELEMENTS:,} elements")
        tensor = onnx.numpy_helper.from_array(_dense(sparse))
        tensor.doc_string = f"{_MARK}{len(self._sparse)}"
        self._sparse[tensor.doc_string] = onnx.SparseTensorProto.FromString(sparse.SerializeToString()), initializer
        return onnx.helper.make_attribute("value", tensor)

    def restore(self, proto: onnx.ModelProto) -> None:
        """Puts the map types and sparse tensors back into an edited model, wherever their stand-ins are left."""
        for info in _descriptions(proto.graph):
            if info.name in self._maps:
                info.type.ParseFromString(self._maps[info.name])
        for body in bodies(proto) if self._sparse else ():
            for index, node in reversed(list(enumerate(body.node))):
                if _is_constant(node) and node.attribute and node.attribute[0].t.doc_string in self._sparse:
                    sparse, initializer = self._sparse[node.attribute[0].t.doc_string]
                    if initializer and isinstance(body, onnx.GraphProto):
                        body.sparse_initializer.append(sparse)
                        body.sparse_initializer[-1].values.name = node.output[0]
                        del body.node[index]
                    else:
                        node.attribute[0].CopyFrom(onnx.helper.make_attribute("sparse_value", sparse))


def _dense(sparse: onnx.SparseTensorProto) -> np.ndarray:
    """Makes a sparse tensor dense. Its indices are positions in the flattened tensor, or rows of coordinates."""
    try:
        values, indices = (onnx.numpy_helper.to_array(each) for each in (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if values.size:
            if indices.min() < 0 or values.shape != indices.shape[:1]:
                raise ValueError
            dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = values
        return dense
    except (ValueError, TypeError, IndexError, KeyError):
        raise Malformed(f"the indices of sparse tensor {quoted(sparse.values.name)} do not fit it") from None


def _is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.domain in ("", "ai.onnx") and len(node.output) == 1


def bodies(proto: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """The main graph, the functions, and all their subgraphs."""
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    while pending:
        yield (body := pending.pop())
        for attribute in (each for node in body.node for each in node.attribute):
            pending += [attribute.g] if attribute.type == attribute.GRAPH else attribute.graphs


def _descriptions(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [*graph.input, *graph.output, *graph.value_info]


def _holds_map(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _holds_map(getattr(kind, which).elem_type)
    return which == "map_type"
