"""Finds the files that hold a model's external data, and refuses a model that refers to files outside its folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from normserve.errors import Invalid, quoted

_SHARED_STORE_MARKER = ".huggingface-shared-blobs"


@dataclass(frozen=True)
class ExternalData:
    folder: Path
    """The folder that the tensors' locations are relative to, after `locate` has rewritten them."""
    files: frozenset[Path]
    nbytes: int


def locate(source: Path, tensors: Sequence[onnx.TensorProto]) -> ExternalData:
    """Checks where each tensor's data lies, and rewrites its location as a path without symbolic links."""
    folders = _allowed_folders(source)
    resolved: dict[str, Path] = {}
    paths, nbytes = [], 0
    for tensor in tensors:
        location = _entries(tensor).get("location", "")
        if location not in resolved:
            resolved[location] = _resolve(tensor, location, folders)
        paths.append(resolved[location])
        nbytes += _checked_size(tensor, paths[-1])
    folder = Path(os.path.commonpath([folders[0], *(path.parent for path in resolved.values())]))
    for tensor, path in zip(tensors, paths, strict=True):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = path.relative_to(folder).as_posix()
    return ExternalData(folder, frozenset(paths), nbytes)


def refusal(tensor: onnx.TensorProto, why: str) -> Invalid:
    location = quoted(_entries(tensor).get("location", ""), 200)
    return Invalid.at("model", "external_data", f"tensor {quoted(tensor.name)} keeps its data in {location}, {why}")


def _allowed_folders(source: Path) -> list[Path]:
    """The folders that may hold external data: the model's own, and each one that its symbolic links lead through.

    In the Hugging Face cache each file of a snapshot is a link into REPOSITORY/blobs. A blob may in turn be a link into
    the store that all repositories share, which is the folder `blobs` beside REPOSITORY.
    """
    folders = [source.absolute().parent.resolve()]
    while source.is_symlink():
        source = folders[-1] / source.readlink()
        folders.append(source.parent.resolve())
    stores = (each.parent.parent / "blobs" for each in folders[1:])
    return folders + [store.resolve() for store in stores if (store / _SHARED_STORE_MARKER).is_file()]


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _resolve(tensor: onnx.TensorProto, location: str, folders: Sequence[Path]) -> Path:
    try:
        paths = [(each / location).resolve() for each in folders]
    except (ValueError, RuntimeError):
        raise refusal(tensor, "but that path cannot be read") from None
    path = next((path for path in paths if path.exists()), paths[0])
    if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
        raise refusal(tensor, "which leaves the model's folder; copy the file there")
    if not path.is_file():
        raise refusal(tensor, "which is missing from the model's folder")
    if path.stat().st_nlink > 1:
        raise refusal(tensor, "which is a hard link and may lead out of the model's folder; replace it with a copy")
    return path


def _checked_size(tensor: onnx.TensorProto, path: Path) -> int:
    entries = _entries(tensor)
    try:
        size = ir.serde.deserialize_tensor(tensor).nbytes
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    except (ValueError, TypeError, RuntimeError):
        raise refusal(tensor, "but its type, offset or length cannot be read") from None
    if length != size or not 0 <= offset <= path.stat().st_size - size:
        raise refusal(tensor, f"which is truncated or does not hold its {size:,} bytes at offset {offset:,}")
    return size
