"""Tells which kind of model a file holds."""

import zipfile
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path

from normserve.errors import Malformed, UnsupportedMedia

_ONNX_MODULES = ("onnx", "onnx_ir", "onnxruntime")
_MODEL_PROTO_STARTS = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72"
"""The tags of ModelProto's fields. Nearly every file starts with the first, ir_version."""

_PICKLE = (
    "a pickle or a zip archive, as torch.save writes, and loading one can run code; "
    "save the state dict with safetensors.torch.save_file, or export the model to ONNX"
)
_KERAS = "a Keras model; load it and get ONNX with model.export('model.onnx', format='onnx'), or with tf2onnx"
_TFLITE = "a TFLite model; get ONNX with python -m tf2onnx.convert --tflite FILE --output model.onnx"
_TORCHSCRIPT = "a TorchScript model; get ONNX with torch.onnx.export(torch.jit.load(FILE), inputs, dynamo=False, ...)"
_EXPORTED_PROGRAM = "a torch.export program; get ONNX with torch.onnx.export(torch.export.load(FILE), ...)"
_SAVED_MODEL = (
    "a TensorFlow SavedModel; get ONNX with python -m tf2onnx.convert --saved-model FOLDER --output model.onnx"
)
_BY_MEMBER = {
    "constants.pkl": _TORCHSCRIPT,
    "model.weights.h5": _KERAS,
    "model.weights.npz": _KERAS,
    "archive_format": _EXPORTED_PROGRAM,
}
"""Zip archives, by the name of a file that each kind holds."""


class Format(StrEnum):
    ONNX = "onnx"
    SAFETENSORS = "safetensors"


def format_of(source: Path) -> Format:
    """Judged by the first bytes, since the file's name may be wrong. Any other format is refused."""
    with source.open("rb") as file:
        head = file.read(64)
    if head[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    if foreign := _foreign(source, head):
        raise UnsupportedMedia(f"the file is {foreign}")
    if head.startswith(b"version https://git-lfs"):
        raise Malformed("the file is a Git LFS pointer, not the model; fetch the model with git lfs pull")
    if not head:
        raise Malformed("the file is empty")
    if head[0] not in _MODEL_PROTO_STARTS:
        raise Malformed("the file is neither an ONNX model nor a safetensors checkpoint")
    if not all(map(find_spec, _ONNX_MODULES)):
        raise UnsupportedMedia("reading an ONNX model needs the onnx extra: install normserve[onnx]")
    return Format.ONNX


def _foreign(source: Path, head: bytes) -> str | None:
    """What a file of another well-known format is, and how to get one that we read."""
    if head.startswith(b"PK\x03\x04"):
        try:
            with zipfile.ZipFile(source) as archive:
                members = {name.rpartition("/")[2] for name in archive.namelist()}
        except (zipfile.error, ValueError, NotImplementedError):
            return _PICKLE
        return next((kind for member, kind in _BY_MEMBER.items() if member in members), _PICKLE)
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return _PICKLE
    if head.startswith(b"\x89HDF"):
        return f"HDF5, most likely {_KERAS}"
    if head.startswith(b"\x08\x01\x12") and source.name == "saved_model.pb":  # it starts as ONNX's IR 1 did
        return _SAVED_MODEL
    if head[4:8] == b"ORTM":
        return "in ONNX Runtime's own .ort format; use the ONNX model that it was made from"
    return _TFLITE if head[4:8] == b"TFL3" else None
