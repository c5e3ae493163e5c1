"""Reads the tensors that a request names as `{"file": ..., "key": ...}`, without reading the rest of the file.

This module opens no path. Its caller decides what `file` means: a part of a form, or a file on the caller's own disk.
"""

import io
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np

from normserve.codecs import npy, safetensors
from normserve.codecs.limits import TEXT_BYTES, Reserve, TensorLimits
from normserve.codecs.signatures import SIGNATURE_BYTES, kind_of
from normserve.errors import Invalid, Malformed, TooLarge, UnsupportedMedia, quoted
from normserve.suggestions import suggestion
from normserve.tensors import BY_SAFETENSORS, DType

ReadTensor = Callable[[Any, str | None], np.ndarray]
"""Takes the `file` and the `key` of a tensor, and returns its values."""

_MAX_INFLATED_BYTES = 2**31
_MAX_TENSORS = 2**20
_CHUNK = 2**20
_MAX_KEYS_SEARCHED = 5000
_KEYS_LISTED = 5


def with_file_data(fields: Any, read: ReadTensor) -> Any:
    """A copy of an operator's, a graph's or a run's request, in which each tensor that names a file has its data."""
    if not isinstance(fields, Mapping):
        return fields

    def in_each(tensors: Any, prefix: str) -> Any:
        if not isinstance(tensors, Mapping):
            return tensors
        return {name: _with_data(tensor, f"{prefix}{name}"[:128], read) for name, tensor in tensors.items()}

    request = in_each(fields, "")
    if isinstance(nodes := request.get("nodes"), list | tuple):
        request["nodes"] = [in_each(node, f"nodes[{at}].") for at, node in enumerate(nodes)]
        request |= {part: in_each(request[part], f"{part}.") for part in ("inputs", "constants") if part in request}
    return request


def _with_data(tensor: Any, field: str, read: ReadTensor) -> Any:
    if not isinstance(tensor, Mapping) or not isinstance(tensor.get("file"), str | os.PathLike):
        return tensor
    rest = {name: value for name, value in tensor.items() if name not in ("file", "key") and value is not None}
    if "data" in rest:
        raise Invalid.at(field, "doubled_data", f"{field} has both data and a file; drop one")
    if not isinstance(key := tensor.get("key"), str | None):
        raise Invalid.at(f"{field}.key", "wrong_type", f"{field}.key must be text")
    with errors_at(field):
        values = read(tensor["file"], key)
    return {"dtype": DType.of(values).value, **rest, "data": values}


@contextmanager
def errors_at(field: str) -> Iterator[None]:
    """Attributes an error in reading a file to the tensor `field`."""
    try:
        yield
    except (Invalid, Malformed, TooLarge, UnsupportedMedia) as error:
        code = error.problems[0].code if error.problems else "bad_file"
        raise type(error).at(field, code, f"{field}: {error.detail}") from None


def choose_key(key: str | None, keys: Collection[str], file_name: str) -> str:
    """`key` if the file has it. A file that holds one tensor needs no key."""
    if key is None and len(keys) == 1:
        return next(iter(keys))
    if key is not None and key in keys:
        return key
    examples = ", ".join(quoted(each, 200) for each in sorted(keys)[:_KEYS_LISTED]) or "no tensor"
    holds = f"{len(keys):,} tensors, such as {examples}" if len(keys) > _KEYS_LISTED else examples
    if key is None:
        raise Invalid.at("key", "missing_key", f"{file_name} holds {holds}; give the key of one")
    # The usual slip is a prefix such as "model." that the checkpoint has and the key lacks.
    longer = [each for each in keys if each.endswith(f".{key}")]
    hint = suggestion(key, keys, search_all=len(keys) <= _MAX_KEYS_SEARCHED)
    hint = f"; did you mean {quoted(longer[0], 200)}?" if len(longer) == 1 else hint or f"; it holds {holds}"
    raise Invalid.at("key", "unknown_key", f"{file_name} has no tensor {quoted(key, 200)}{hint}")


class TensorFile:
    """An open safetensors, npz or npy file. Its list of tensors is read once, and each tensor when it is asked for."""

    def __init__(
        self,
        file: IO[bytes],
        name: str,
        limits: TensorLimits,
        reserve: Reserve = lambda _: None,
        admit: Reserve = lambda _: None,
    ) -> None:
        """`name` is the file's name in error messages.

        `reserve` is called with a number of bytes before they are allocated. `admit` is called with each tensor's
        uncompressed size before the tensor is read. Either may raise an exception to refuse.
        """
        self._admit = admit
        self._file, self._name, self._limits, self._reserve = file, quoted(name, 200), limits, reserve
        self._size = file.seek(0, os.SEEK_END)
        start = self._bytes(0, min(self._size, SIGNATURE_BYTES)).tobytes()
        self._tensors: dict[str, Callable[[], np.ndarray]] | None = None
        """The function that reads each tensor, by key. It is None for an npy file, which has no keys."""
        with self._reporting_damage():
            if (kind := kind_of(start)) == "safetensors":
                self._tensors = self._list_safetensors(start)
            elif kind == "zip":
                self._tensors = self._list_npz()
        if start.startswith(b"version https://git-lfs"):
            raise Malformed(f"{self._name} is a Git LFS pointer; fetch the file itself with git lfs pull")
        if kind not in ("safetensors", "zip", "npy"):
            raise Malformed(f"{self._name} is not a safetensors, npz or npy file")

    def read(self, key: str | None) -> np.ndarray:
        if self._tensors is None and key is not None:
            raise Invalid.at("key", "unknown_key", f"{self._name} is an npy file, which has no keys; leave the key out")
        with self._reporting_damage():
            if self._tensors is None:
                self._admit(self._size)
                return npy.read(self._bytes(0, self._size), self._limits, self._name, self._reserve)
            return self._tensors[choose_key(key, self._tensors, self._name)]()

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        # zipfile raises RuntimeError for an encrypted member, and several other errors for a damaged directory.
        except (zipfile.error, zlib.error, EOFError, ValueError, RuntimeError, OverflowError) as error:
            raise Malformed(f"{self._name} is truncated or damaged: {quoted(error, 200)}") from None

    def _bytes(self, offset: int, size: int) -> np.ndarray:
        self._file.seek(offset)
        return self._fill(self._file, size)

    def _fill(self, source: Any, size: int) -> np.ndarray:
        self._reserve(size)
        buffer = np.empty(size, np.uint8)
        for start in range(0, size, _CHUNK):
            if source.readinto(buffer.data[start : start + _CHUNK]) != min(_CHUNK, size - start):
                raise EOFError("it ends before its tensor does")
        return buffer

    def _list_safetensors(self, start: bytes) -> dict[str, Callable[[], np.ndarray]]:
        # Relax the limits while listing, so that a tensor that is never read cannot make the file unusable.
        limits = replace(self._limits, max_rank=64, max_tensors=_MAX_TENSORS)
        try:
            if (size := safetensors.header_size(start, self._size)) > limits.max_json_bytes:
                raise TooLarge(f"{self._name} has a header of {size:,} bytes; the limit is {limits.max_json_bytes:,}")
            entries, _ = safetensors.read_header(self._bytes(0, size), self._size, limits, self._reserve, True)
        except Malformed as error:
            reason = error.detail.replace("The body", "It").replace("The safetensors body", "It")
            raise Malformed(f"{self._name} is truncated or damaged. {reason}") from None
        return {entry.name: partial(self._read_safetensor, entry, size) for entry in entries}

    def _read_safetensor(self, entry: safetensors.TensorLocation, header_size: int) -> np.ndarray:
        name = quoted(entry.name, 200)
        if entry.dtype not in BY_SAFETENSORS:
            message = f"the tensor {name} has the dtype {entry.dtype}, not one of {', '.join(BY_SAFETENSORS)}"
            raise Invalid.at("key", "unsupported_dtype", message)
        self._limits.check_shape(name, entry.shape)
        self._admit(entry.end - entry.begin)
        data = self._bytes(header_size + entry.begin, entry.end - entry.begin)
        return data.view(BY_SAFETENSORS[entry.dtype].numpy).reshape(entry.shape)

    def _list_npz(self) -> dict[str, Callable[[], np.ndarray]]:
        archive = zipfile.ZipFile(self._file)
        if not all(name.endswith(".npy") for name in archive.namelist()):
            raise Malformed(
                f"{self._name} is a zip archive but not an npz file, and may come from torch.save; "
                "save the tensors with safetensors.torch.save_file or numpy.savez"
            )
        return {each.filename.removesuffix(".npy"): partial(self._inflate, archive, each) for each in archive.filelist}

    def _inflate(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
        name = quoted(member.filename.removesuffix(".npy"), 200)
        # zipfile puts no bound on what one read of bzip2 or LZMA data inflates to, and NumPy writes neither.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Malformed(f"{self._name} is not compressed with deflate, as numpy.savez_compressed does it")
        if member.file_size > (limit := max(_MAX_INFLATED_BYTES, self._size)):
            raise TooLarge(f"the tensor {name} inflates to {member.file_size:,} bytes; the limit is {limit:,}")
        self._admit(member.file_size)
        with archive.open(member) as contents:
            return npy.read(self._fill(contents, member.file_size), self._limits, name, self._reserve)


class MemoryFile(io.RawIOBase):
    """An array of bytes as a file. `io.BytesIO` would copy it."""

    def __init__(self, contents: np.ndarray, reserve: Reserve) -> None:
        self._contents, self._reserve, self._position = contents, reserve, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._contents.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        piece = self._contents[self._position :][: size if size >= 0 else None]
        # Only a zip archive's directory is read in one large piece, and zipfile parses it into Python objects.
        if piece.size > _CHUNK:
            self._reserve(TEXT_BYTES * piece.size)
        self._position += piece.size
        return piece.tobytes()

    def readinto(self, target: Any) -> int:
        piece = self.read(len(target))
        target[: len(piece)] = piece
        return len(piece)
