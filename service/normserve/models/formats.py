"""Tells which kind of model a file holds."""

from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path

from normserve.errors import Malformed, UnsupportedMedia

_ONNX_MODULES = ("onnx", "onnx_ir", "onnxruntime")
_MODEL_PROTO_STARTS = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72"
"""The tags of ModelProto's fields. Nearly every file starts with the first, ir_version."""


class Format(StrEnum):
    ONNX = "onnx"
    SAFETENSORS = "safetensors"


def format_of(source: Path) -> Format:
    """Judged by the first bytes, since the file's name may be wrong. Any other format is refused."""
    with source.open("rb") as file:
        head = file.read(64)
    if head[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        raise UnsupportedMedia(
            "the file is a pickle or a zip archive, as torch.save writes, and loading one can run code; "
            "save the state dict with safetensors.torch.save_file, or export the model to ONNX"
        )
    if head.startswith(b"version https://git-lfs"):
        raise Malformed("the file is a Git LFS pointer, not the model; fetch the model with git lfs pull")
    if not head:
        raise Malformed("the file is empty")
    if head[0] not in _MODEL_PROTO_STARTS:
        raise Malformed("the file is neither an ONNX model nor a safetensors checkpoint")
    if not all(map(find_spec, _ONNX_MODULES)):
        raise UnsupportedMedia("reading an ONNX model needs the onnx extra: install normserve[onnx]")
    return Format.ONNX
