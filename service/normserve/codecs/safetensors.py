"""The safetensors format without copies: a header's length in 8 bytes, the JSON header, then the tensors' bytes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson

from normserve.codecs.json import check_text
from normserve.codecs.limits import MAX_TENSORS, TEXT_BYTES, Reserve, TensorLimits
from normserve.codecs.signatures import SIGNATURE_BYTES, advice
from normserve.errors import Invalid, Malformed, TooLarge, quoted
from normserve.tensors import BY_SAFETENSORS, DType, Shape, raw_bytes

_METADATA = "__metadata__"
_ALIGNMENT = 64


class _Entry(NamedTuple):
    begin: int
    end: int
    name: str
    dtype: DType
    shape: Shape


def read(
    buffer: np.ndarray, limits: TensorLimits, reserve: Reserve = lambda _: None
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors, as views of `buffer` unless they are unaligned, and the metadata."""
    header, data = _split(buffer, limits, reserve)
    if (metadata := header.pop(_METADATA, None)) is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise Malformed(f"The safetensors header's {_METADATA} must map strings to strings")
    if len(header) > MAX_TENSORS:
        raise TooLarge(f"The safetensors body has {len(header):,} tensors; the limit is {MAX_TENSORS:,}")
    entries = [_entry(name, fields, limits) for name, fields in header.items()]
    position = 0
    for entry in sorted(entries):
        if entry.begin != position:
            where = f"starts at byte {entry.begin:,}, not {position:,}"
            raise Malformed(f"The tensor {quoted(entry.name)} {where}: safetensors allows no gap or overlap")
        position = entry.end
    if position != data.size:
        raise Malformed(f"The safetensors body has {data.size:,} bytes of data, but its header says {position:,}")
    views = {name: data[begin:end].view(dtype.numpy).reshape(shape) for begin, end, name, dtype, shape in entries}
    reserve(sum(view.nbytes for view in views.values() if not view.flags.aligned))
    return {name: np.require(view, requirements="A") for name, view in views.items()}, metadata


def _split(buffer: np.ndarray, limits: TensorLimits, reserve: Reserve) -> tuple[dict[str, Any], np.ndarray]:
    start = buffer[:SIGNATURE_BYTES].tobytes()
    offset = 8 + int.from_bytes(start[:8], "little")
    if offset > buffer.size:
        found = advice(start, "safetensors") or f": it ends after {buffer.size:,} bytes, before its header does"
        raise Malformed(f"The body is not a safetensors file{found}")
    if offset - 8 > limits.max_json_bytes:
        raise TooLarge(f"The safetensors header has {offset - 8:,} bytes; the limit is {limits.max_json_bytes:,}")
    reserve(TEXT_BYTES * (offset - 8))
    text = buffer[8:offset].tobytes()
    check_text(text, limits)
    try:
        header = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise Malformed(f"The safetensors header is not valid JSON: {error}") from None
    if not isinstance(header, dict):
        raise Malformed("The safetensors header must be a JSON object")
    return header, buffer[offset:]


def _entry(name: str, fields: object, limits: TensorLimits) -> _Entry:
    field = name[:200]
    match fields:
        case {"dtype": str(code), "shape": list(extents), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (begin, end, *extents)
        ):
            shape = tuple(extents)
        case _:
            message = f"The tensor {quoted(name)} needs a dtype, and a shape and two data_offsets in whole numbers"
            raise Malformed.at(field, "malformed_safetensors", message)
    if (dtype := BY_SAFETENSORS.get(code)) is None:
        known = ", ".join(BY_SAFETENSORS)
        message = f"The tensor {quoted(name)} has the dtype {quoted(code)}; convert it to one of {known}"
        raise Invalid.at(field, "unsupported_dtype", message)
    limits.check_shape(field, shape)
    if end - begin != (needed := math.prod(shape) * dtype.itemsize):
        message = f"The tensor {quoted(name)} has {end - begin:,} bytes, but {dtype} {list(shape)} needs {needed:,}"
        raise Malformed.at(field, "malformed_safetensors", message)
    return _Entry(begin, end, name, dtype, shape)


class Stored(NamedTuple):
    """What a header says of one tensor."""

    dtype: str
    """The format's own code, such as F32."""
    shape: Shape
    nbytes: int

    @property
    def itemsize(self) -> float:
        known = BY_SAFETENSORS.get(self.dtype)
        return known.itemsize if known else self.nbytes / max(1, math.prod(self.shape))


def lay_out(tensors: Mapping[str, Stored], metadata: Mapping[str, str] | None) -> tuple[bytes, list[str]]:
    """The file's first bytes, and the order in which the tensors' bytes must follow them."""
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
    """The file in pieces: its header, and a view of each tensor's memory. Equal contents give equal bytes."""
    described = {name: Stored(DType.of(each).safetensors, each.shape, each.nbytes) for name, each in tensors.items()}
    header, order = lay_out(described, metadata)
    return [header, *(raw_bytes(np.ascontiguousarray(tensors[name])) for name in order)]
