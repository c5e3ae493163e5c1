"""Reads and writes NumPy's npy format without copying.

`np.load` is not used because it copies the data, and allocates whatever size a header claims.
"""

import ast
import math
import re
from functools import lru_cache

import numpy as np

from normserve.codecs.limits import Reserve, TensorLimits
from normserve.codecs.signatures import SIGNATURE_BYTES, advice
from normserve.errors import Invalid, Malformed, NotAcceptable, quoted
from normserve.tensors import BY_NPY, BY_NUMPY, Shape, as_contiguous, raw_bytes

_MAGIC = b"\x93NUMPY"
# The size of the field that holds the header's length, by format version.
_LENGTH_BYTES = {b"\1\0": 2, b"\2\0": 4, b"\3\0": 4}
_MAX_HEADER = 10_000  # as in NumPy
# The most bytes in a header, not counting its padding. No supported tensor needs more, and the limit bounds the time to
# parse a form that has thousands of npy files.
_MAX_TEXT = 512
_ALIGNMENT = 64
_BYTE_ORDERS = ("<", ">", "=", "|")
_PLAIN_DTYPE = re.compile(r"[<>=|]?[biufcSUV][0-9]+")


def read(
    buffer: np.ndarray, limits: TensorLimits, field: str = "body", reserve: Reserve = lambda _: None
) -> np.ndarray:
    """Returns the tensor as a view of `buffer`, or as a copy if it is unaligned, in Fortran order or byte-swapped."""
    return as_contiguous(view(buffer, limits, field), reserve)


def view(buffer: np.ndarray, limits: TensorLimits, field: str) -> np.ndarray:
    """A tensor of one of the service's dtypes, as a view of `buffer`. The time taken does not depend on its size."""
    (descr, fortran_order, shape), data = _split(buffer, field)
    if (native := BY_NPY.get(descr[1:] if descr.startswith(_BYTE_ORDERS) else descr)) is None:
        fix = "convert it with astype('float32'), or to the dtype that the plan takes"
        if descr[1:] == "V2":
            fix = "npy has no bfloat16, so use safetensors"
        message = f"{field} has the npy dtype {quoted(descr)}, not one of {', '.join(BY_NPY.values())}; {fix}"
        raise Invalid.at(field, "unsupported_dtype", message)
    limits.check_shape(field, shape)
    return _as_array(data, native.numpy if np.dtype(descr).isnative else np.dtype(descr), shape, fortran_order, field)


def view_any_dtype(buffer: np.ndarray, field: str) -> np.ndarray:
    """Like `view`, but also for other numbers, booleans, strings and raw bytes. It raises only `Malformed`."""
    (descr, fortran_order, shape), data = _split(buffer, field)
    if not _PLAIN_DTYPE.fullmatch(descr):
        reason = f"has the npy dtype {quoted(descr)}; only numbers and strings are read, not records or pickled objects"
        raise _malformed(field, reason)
    try:
        return _as_array(data, np.dtype(descr), shape, fortran_order, field)
    except (TypeError, ValueError) as error:
        raise _malformed(field, f"has a dtype or a shape that NumPy refuses: {quoted(error, 200)}") from None


def _malformed(field: str, reason: str) -> Malformed:
    return Malformed.at(field, "malformed_npy", f"{field} {reason}")


def _split(buffer: np.ndarray, field: str) -> tuple[tuple[str, bool, Shape], np.ndarray]:
    """The header's descr, fortran_order and shape, and the bytes that follow the header."""
    start = buffer[:SIGNATURE_BYTES].tobytes()
    if not start.startswith(_MAGIC):
        raise _malformed(field, "is not an npy file, as numpy.save writes" + advice(start, "npy"))
    if (width := _LENGTH_BYTES.get(start[6:8])) is None:
        raise _malformed(field, "is not of npy version 1.0, 2.0 or 3.0")
    length = int.from_bytes(start[8 : 8 + width], "little")
    if length > _MAX_HEADER:
        raise _malformed(field, f"has an npy header of {length:,} bytes; the limit is {_MAX_HEADER:,}")
    if (offset := 8 + width + length) > buffer.size:
        raise _malformed(
            field, f"ends after {buffer.size:,} bytes, inside its npy header; with curl, use --data-binary"
        )
    if (header := _parse_header(buffer[8 + width : offset].tobytes())) is None:
        raise _malformed(field, "has an npy header that is not a short dict of descr, fortran_order and shape")
    return header, buffer[offset:]


def _as_array(data: np.ndarray, dtype: np.dtype, shape: Shape, fortran_order: bool, field: str) -> np.ndarray:
    if data.size != (needed := math.prod(shape) * dtype.itemsize):
        raise _malformed(
            field, f"has {data.size:,} bytes of data, but its header's {dtype.name} {list(shape)} needs {needed:,}"
        )
    return data.view(dtype).reshape(shape, order="F" if fortran_order else "C")


@lru_cache(maxsize=256)
def _parse_header(text: bytes) -> tuple[str, bool, Shape] | None:
    # No supported header has a backslash, and `literal_eval` would print a warning for an invalid escape.
    if len(text.rstrip()) > _MAX_TEXT or b"\\" in text:
        return None
    try:
        header = ast.literal_eval(text.decode("latin-1"))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, OverflowError):
        return None
    match header:
        case {"descr": descr, "fortran_order": bool(fortran_order), "shape": tuple(shape), **rest} if not rest:
            if all(type(extent) is int and extent >= 0 for extent in shape):
                return descr if isinstance(descr, str) else "structured", fortran_order, shape
    return None


def write(array: np.ndarray) -> list[bytes | np.ndarray]:
    """Returns the file as two pieces to be written in turn: the header, and a view of the array's memory."""
    return [_write_header(array.dtype, array.shape), raw_bytes(np.ascontiguousarray(array))]


@lru_cache(maxsize=256)
def _write_header(dtype: np.dtype, shape: Shape) -> bytes:
    if BY_NUMPY[dtype].npy is None:
        raise NotAcceptable(f"npy cannot hold {BY_NUMPY[dtype]}; ask for application/x-safetensors or application/json")
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}".encode()
    text += b" " * (-(len(_MAGIC) + 4 + len(text) + 1) % _ALIGNMENT) + b"\n"
    return _MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text
