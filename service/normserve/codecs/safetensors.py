"""Reads and writes safetensors without copying.

A file consists of an 8-byte header length, a JSON header, and the tensors' bytes.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson

from normserve.codecs.json import check_text
from normserve.codecs.limits import TEXT_BYTES, Reserve, TensorLimits
from normserve.codecs.signatures import SIGNATURE_BYTES, advice
from normserve.errors import Invalid, Malformed, TooLarge, quoted
from normserve.tensors import BY_SAFETENSORS, DType, Shape, raw_bytes

_METADATA = "__metadata__"
_ALIGNMENT = 64
_BITS = {
    code: bits
    for bits, codes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "I64 U64 F64 C64",
    }.items()
    for code in codes.split()
}
"""The width of an element, for every dtype that the format defines."""


class TensorLocation(NamedTuple):
    """A tensor's entry in a header. `begin` and `end` count bytes from the end of the header."""

    begin: int
    end: int
    name: str
    dtype: str
    """The format's own code, such as F32."""
    shape: Shape


def read(
    buffer: np.ndarray, limits: TensorLimits, reserve: Reserve = lambda _: None
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Returns the tensors and the metadata. Each tensor is a view of `buffer`, or a copy if it is unaligned."""
    size = header_size(buffer[:SIGNATURE_BYTES].tobytes(), buffer.size)
    entries, metadata = read_header(buffer[:size], buffer.size, limits, reserve)
    return tensors_in(buffer[size:], entries, reserve), metadata


def tensors_in(
    data: np.ndarray, entries: Iterable[TensorLocation], reserve: Reserve = lambda _: None
) -> dict[str, np.ndarray]:
    """The tensors that `read_header` found, given the bytes after the header. Only an unaligned one is copied."""
    tensors = {}
    for begin, end, name, code, shape in entries:
        tensors[name] = view = data[begin:end].view(BY_SAFETENSORS[code].numpy).reshape(shape)
        if not view.flags.aligned:
            reserve(view.nbytes)
            tensors[name] = view.copy()
    return tensors


def header_size(start: bytes, file_size: int) -> int:
    """How many bytes come before the tensors' data, given a file's first eight bytes or more."""
    size = 8 + int.from_bytes(start[:8], "little")
    if size > file_size:
        found = advice(start, "safetensors") or f": it ends after {file_size:,} bytes, before its header does"
        raise Malformed(f"The body is not a safetensors file{found}")
    return size


def read_header(
    start: np.ndarray, file_size: int, limits: TensorLimits, reserve: Reserve = lambda _: None, any_dtype: bool = False
) -> tuple[list[TensorLocation], dict[str, str]]:
    """Parses the first `header_size` bytes of a file, and checks that the tensors fill the rest of it exactly.

    Returns the tensors' entries and the metadata. Without `any_dtype`, only the service's own dtypes are accepted.
    """
    header = _parse_json(start[8:], limits, reserve)
    if (metadata := header.pop(_METADATA, None)) is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise Malformed(f"The safetensors header's {_METADATA} must map strings to strings")
    if len(header) > limits.max_tensors:
        raise TooLarge(f"The safetensors body has {len(header):,} tensors; the limit is {limits.max_tensors:,}")
    entries = [_entry(name, fields, limits, any_dtype) for name, fields in header.items()]
    position = 0
    for entry in sorted(entries):
        if entry.begin != position:
            where = f"starts at byte {entry.begin:,}, not {position:,}"
            raise Malformed(f"The tensor {quoted(entry.name)} {where}: safetensors allows no gap or overlap")
        position = entry.end
    if position != (data_size := file_size - start.size):
        raise Malformed(f"The safetensors body has {data_size:,} bytes of data, but its header says {position:,}")
    return entries, metadata


def _parse_json(encoded: np.ndarray, limits: TensorLimits, reserve: Reserve) -> dict[str, Any]:
    if encoded.size > limits.max_json_bytes:
        raise TooLarge(f"The safetensors header has {encoded.size:,} bytes; the limit is {limits.max_json_bytes:,}")
    reserve(TEXT_BYTES * encoded.size)
    text = encoded.tobytes()
    check_text(text, limits)
    try:
        header = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise Malformed(f"The safetensors header is not valid JSON: {error}") from None
    if not isinstance(header, dict):
        raise Malformed("The safetensors header must be a JSON object")
    return header


def _entry(name: str, fields: object, limits: TensorLimits, any_dtype: bool) -> TensorLocation:
    field = name[:200]
    match fields:
        case {"dtype": str(code), "shape": list(extents), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (begin, end, *extents)
        ):
            shape = tuple(extents)
        case _:
            message = f"The tensor {quoted(name)} needs a dtype, and a shape and two data_offsets in whole numbers"
            raise Malformed.at(field, "malformed_safetensors", message)
    if code not in (known := _BITS if any_dtype else BY_SAFETENSORS):
        message = f"The tensor {quoted(name)} has the dtype {quoted(code)}; convert it to one of {', '.join(known)}"
        raise Invalid.at(field, "unsupported_dtype", message)
    limits.check_shape(field, shape)
    if 8 * (end - begin) != (bits := math.prod(shape) * _BITS[code]):
        needs = f"{BY_SAFETENSORS.get(code, code)} {list(shape)} needs {bits / 8 if bits % 8 else bits // 8:,}"
        message = f"The tensor {quoted(name)} has {end - begin:,} bytes, but {needs}"
        raise Malformed.at(field, "malformed_safetensors", message)
    return TensorLocation(begin, end, name, code, shape)


class TensorToWrite(NamedTuple):
    """What the header needs to know about a tensor that is to be written."""

    dtype: str
    """The format's own code, such as F32."""
    shape: Shape
    nbytes: int

    @property
    def itemsize(self) -> float:
        known = BY_SAFETENSORS.get(self.dtype)
        return known.itemsize if known else self.nbytes / max(1, math.prod(self.shape))


def lay_out(tensors: Mapping[str, TensorToWrite], metadata: Mapping[str, str] | None) -> tuple[bytes, list[str]]:
    """Returns the encoded header, and the tensors' names in the order in which their bytes must follow it."""
    header: dict[str, Any] = {_METADATA: dict(sorted(metadata.items()))} if metadata else {}
    # The format allows no padding between tensors, so the widest elements go first to keep all aligned.
    order, position = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)), 0
    for name in order:
        offsets = [position, position := position + tensors[name].nbytes]
        header[name] = {"dtype": tensors[name].dtype, "shape": tensors[name].shape, "data_offsets": offsets}
    text = orjson.dumps(header)
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, order


def write(tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None) -> list[bytes | np.ndarray]:
    """Returns the file in pieces: the header, then a view of each tensor. Equal tensors always give equal bytes."""
    described = {
        name: TensorToWrite(DType.of(each).safetensors, each.shape, each.nbytes) for name, each in tensors.items()
    }
    header, order = lay_out(described, metadata)
    return [header, *(raw_bytes(np.ascontiguousarray(tensors[name])) for name in order)]
