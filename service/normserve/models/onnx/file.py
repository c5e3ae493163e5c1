"""Reads an ONNX file, with a one-line error if it is damaged, and writes a model one tensor at a time."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.external_data_helper import uses_external_data

from normserve.errors import Invalid, Malformed, TooLarge, quoted
from normserve.models.onnx import external_data
from normserve.models.onnx.graph import operands
from normserve.models.onnx.runtime import RunnableModel, is_utf8
from normserve.models.onnx.stand_ins import StandIns, bodies
from normserve.models.workspace import DATA_SUFFIX, Workspace

_MAX_PROTO_BYTES = 2**31 - 1
_MIN_EXTERNAL_BYTES = 1024
_DATA_TYPES = set(ir.DataType) - {ir.DataType.UNDEFINED}
_TENSOR_TEXTS = [
    onnx.TensorProto.DESCRIPTOR.fields_by_name[name]
    for name in ("name", "doc_string", "metadata_props", "external_data")
]

# onnx-ir warns on stderr about each name that it cannot resolve, which includes every sparse initializer.
logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)


@dataclass(frozen=True)
class ModelFile:
    """An ONNX file that has been read and checked, with the workspace that its new version is written to."""

    workspace: Workspace
    proto: onnx.ModelProto
    external_bytes: int | None
    """The size of its external data, or None if the model is a single file."""
    data_folder: Path
    """The folder that external data locations are relative to. Symbolic links can make it differ from the model's."""
    stand_ins: StandIns

    @classmethod
    def read(cls, workspace: Workspace) -> "ModelFile":
        if workspace.source.stat().st_size > _MAX_PROTO_BYTES:
            raise Malformed("the file is larger than an ONNX model can be; past 2 GiB, weights go in external data")
        try:
            proto = onnx.ModelProto.FromString(workspace.source.read_bytes())
        except DecodeError as error:
            if "alloc" in str(error):
                raise MemoryError from None
            raise Malformed("the file is truncated or damaged, or is not an ONNX model") from None
        if not (proto.ir_version and proto.HasField("graph") and proto.opset_import):
            raise Malformed("the file is truncated, or is not an ONNX model: it lacks a graph, a version or an opset")
        if proto.training_info:
            raise Invalid("the model holds a training step, which changes its weights; export it for inference")
        if workspace.self_contained and any(
            node.op_type == "EPContext" for body in bodies(proto) for node in body.node
        ):
            message = "an upload may not have an EPContext node, which can load a binary; send the uncompiled model"
            raise Invalid.at("model", "ep_context", message)
        external = [(tensor, stays) for tensor, stays in _tensors(proto) if uses_external_data(tensor)]
        if external and workspace.self_contained:
            why = "but an upload may refer to no file; save the model as one file, or use the normserve command"
            raise external_data.refusal(external[0][0], why)
        data = external_data.locate(workspace.source, [tensor for tensor, _ in external])
        for path in data.files:
            workspace.protect(path)
        for tensor, stays in external:
            if not stays:
                stored = ir.serde.deserialize_tensor(tensor, data.folder)
                tensor.CopyFrom(ir.serde.serialize_tensor(ir.external_data.convert_tensors_from_external([stored])[0]))
        return cls(workspace, proto, data.nbytes if external else None, data.folder, StandIns(proto))

    @property
    def nbytes(self) -> int:
        return self.workspace.source.stat().st_size + (self.external_bytes or 0)

    def model(self) -> ir.Model:
        """A fresh graph to edit, in topological order. Its tensors share their data with `proto`."""
        try:
            model = ir.serde.deserialize_model(self.proto)
            roots = [model.graph, *(function.graph for function in model.functions.values())]
            for graph in roots:
                graph.sort()
        except (ir.serde.SerdeError, ValueError, TypeError, RuntimeError) as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise Malformed(f"the ONNX model cannot be read: {quoted(cause, 200)}") from None
        sparse = {tensor.values.name for tensor in self.proto.graph.sparse_initializer}
        for graph in (graph for root in roots for graph in (root, *root.subgraphs())):
            for value in (*graph.outputs, *(value for node in graph for value in operands(node))):
                if not (value.producer() or value.is_graph_input() or value.is_initializer() or value.name in sparse):
                    raise Malformed(f"the ONNX model is invalid: nothing in its graph defines {quoted(value.name)}")
        ir.external_data.set_base_dir(model.graph, self.data_folder)
        return model

    def runnable(self) -> RunnableModel:
        """The original model, for ONNX Runtime.

        A model with external data is copied with its locations resolved, because the runtime does not follow every
        symbolic link that `read` does.
        """
        if self.external_bytes is None:
            return RunnableModel(self.workspace.source)
        path = self.workspace.scratch / "original.onnx"
        proto = onnx.ModelProto.FromString(self.proto.SerializeToString())
        self.stand_ins.restore(proto)
        path.write_bytes(proto.SerializeToString())
        return RunnableModel(path, self.data_folder)

    def write_unchanged(self) -> None:
        if self.external_bytes is None:
            shutil.copyfile(self.workspace.source, self.workspace.staged)
        else:
            self.write(self.model())

    def write(self, model: ir.Model) -> None:
        """Writes the model as one file, or with external data if the original had some or it exceeds 2 GiB."""
        if self.external_bytes is None and self._write_one_file(model):
            return
        if self.workspace.self_contained:
            raise TooLarge("the new model passes the 2 GiB that one ONNX file can hold; use the normserve command")
        staged = self.workspace.staged
        if not is_utf8(staged.name):
            message = "the new model must name its data file, which ONNX can do only in UTF-8; choose another name"
            raise Invalid.at("output", "bad_path", message)
        ir.external_data.unload_from_model(
            model,
            staged.parent,
            staged.name + DATA_SUFFIX,
            size_threshold_bytes=_MIN_EXTERNAL_BYTES,
            callback=lambda _, step: self.workspace.progress("Writing", step.index, step.total),
        )
        if not any(isinstance(t, ir.ExternalTensor) for graph in model.graphs() for t in graph.initializers.tensors()):
            staged.with_name(staged.name + DATA_SUFFIX).unlink()
        if not self._write_one_file(model):
            raise TooLarge("the new model passes 2 GiB even with its initializers in external data")

    def _write_one_file(self, model: ir.Model) -> bool:
        """Writes the model and returns True, unless it is too large for one protobuf message.

        Serializing it at once would hold three more copies of the weights. A message is just its fields in a row, so
        the initializers are computed and appended to the graph one at a time.
        """
        if sum(_new_constant_bytes(graph) for graph in model.graph.subgraphs()) > _MAX_PROTO_BYTES:
            return False
        tensors = list(model.graph.initializers.tensors())
        proto = self._without_initializers(model)
        graph = proto.graph.SerializeToString()
        proto.ClearField("graph")
        headers = [_initializer_header(tensor) for tensor in tensors]
        graph_size = len(graph) + sum(len(header) + rest for header, rest in headers)
        head = proto.SerializeToString() + _field_header(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph_size)
        if len(head) + graph_size > _MAX_PROTO_BYTES:
            return False
        with self.workspace.staged.open("wb") as file:
            file.write(head + graph)
            for done, (tensor, (header, rest)) in enumerate(zip(tensors, headers, strict=True)):
                self.workspace.progress("Writing", done, len(tensors))
                file.write(header)
                if isinstance(tensor, ir.serde.TensorProtoTensor):
                    file.write(tensor.raw.SerializeToString())
                elif rest:
                    tensor.tofile(file)  # type: ignore[attr-defined]
        return True

    def _without_initializers(self, model: ir.Model) -> onnx.ModelProto:
        tensors = {value: value.const_value for value in model.graph.initializers.values()}
        for value in tensors:
            value.const_value = None
        proto = ir.serde.serialize_model(model)
        for value, tensor in tensors.items():
            value.const_value = tensor
        # onnx-ir adds a value_info for every initializer, and drops the sparse initializers. Undo both.
        added = model.graph.initializers.keys() - {info.name for info in self.proto.graph.value_info}
        described = [info for info in proto.graph.value_info if info.name not in added]
        proto.graph.ClearField("value_info")
        proto.graph.value_info.extend(described)
        proto.graph.sparse_initializer.extend(self.proto.graph.sparse_initializer)
        self.stand_ins.restore(proto)
        return proto


def read_tensor(tensor: ir.TensorProtocol) -> np.ndarray:
    try:
        if isinstance(tensor, ir.ExternalTensor):
            # Copy the data, because each memory-mapped tensor holds a file open, and a model has thousands.
            return ir.external_data.convert_tensors_from_external([tensor])[0].numpy()
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            return onnx.numpy_helper.to_array(tensor.raw)  # onnx-ir reads missing data as zeros
        return tensor.numpy()
    except (ValueError, TypeError, KeyError):
        raise Malformed(f"the data of tensor {quoted(tensor.name)} does not fit its type and shape") from None


def _new_constant_bytes(graph: ir.Graph) -> int:
    return sum(tensor.nbytes for tensor in graph.initializers.tensors() if isinstance(tensor, ir.LazyTensor))


def _field_header(number: int, size: int) -> bytes:
    """The protobuf tag and varint length that start a length-delimited field."""
    header = bytearray([number << 3 | 2])
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def _initializer_header(tensor: ir.TensorProtocol) -> tuple[bytes, int]:
    """The first bytes of an initializer's protobuf field, and the number of bytes that follow them."""
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        known, rest = b"", tensor.raw.ByteSize()
    elif isinstance(tensor, ir.LazyTensor):
        described = onnx.TensorProto(name=tensor.name, dims=tensor.shape.numpy(), data_type=tensor.dtype)
        rest = tensor.nbytes
        known = described.SerializeToString() + _field_header(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, rest)
    else:
        known, rest = ir.serde.serialize_tensor(tensor).SerializeToString(), 0
    return _field_header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(known) + rest) + known, rest


def _tensors(proto: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, bool]]:
    """Yields every tensor, and whether onnx-ir can leave its data on disk.

    onnx-ir can do that only for an initializer outside functions. This function also refuses content that protobuf
    accepts but onnx-ir cannot write back.
    """
    pending: list[tuple[Any, str, bool]] = [(proto, "model", False)]
    while pending:
        message, role, in_function = pending.pop()
        if isinstance(message, onnx.AttributeProto) and not (message.type or message.ref_attr_name):
            raise Malformed(f"the ONNX model is invalid: attribute {quoted(message.name)} has no type")
        if isinstance(message, onnx.OperatorSetIdProto) and abs(message.version) >= 2**31:
            raise Malformed(f"the ONNX model is invalid: there is no opset {message.version}")
        if isinstance(message, onnx.TensorProto):
            if message.data_type not in _DATA_TYPES or min(message.dims, default=0) < 0:
                raise Malformed(f"tensor {quoted(message.name)} has an unknown type or a negative dimension")
            yield message, role == "initializer" and not in_function
            fields = [(field, getattr(message, field.name)) for field in _TENSOR_TEXTS]  # without copying its data
        else:
            fields = message.ListFields()
        for field, content in fields:
            items = content if field.is_repeated else [content]
            if field.type == field.TYPE_MESSAGE:
                pending += [(item, field.name, in_function or field.name == "functions") for item in items]
            elif field.type == field.TYPE_STRING and not all(isinstance(item, str) for item in items):
                raise Malformed(f"the file is damaged: the {field.name} of some {role} is not UTF-8")
