"""Reads a tensor from its bare little-endian bytes. The plan supplies the dtype and the fixed dimensions."""

import math
import re

import numpy as np

from normserve.codecs.limits import TensorLimits
from normserve.codecs.signatures import SIGNATURE_BYTES, advice
from normserve.errors import Invalid, Malformed, UnsupportedMedia, quoted
from normserve.tensors import OPEN, DType, Shape

_NPY_NPZ_OR_JSON = re.compile(rb'\x93NUMPY|PK\x03\x04[\0-\xff]{26}[ -~]+\.npy|\s*\{\s*"[\w./-]+"\s*:\s*[\[{]')


def parse_shape(text: str) -> Shape:
    """Parses a shape such as `2,3,4`, `(2, 3, 4)`, `[2, 3, 4]` or `2x3x4`."""
    words = re.split(r"\s*[,x]\s*|\s+", text.strip("[](), "))
    if not all(re.fullmatch(r"-1|[0-9]{1,15}", word) for word in words):
        raise Invalid.at("shape", "wrong_type", f"shape must be extents such as 2,3,4, not {quoted(text)}")
    return tuple(map(int, words))


def view(buffer: np.ndarray, dtype: DType, shape: Shape, limits: TensorLimits, field: str) -> np.ndarray:
    """Returns the tensor as a view of `buffer`. If `shape` has one -1, that dimension is inferred from the length."""
    if has_header(buffer):
        raise UnsupportedMedia(f"The body is not bare bytes{advice(buffer[:SIGNATURE_BYTES].tobytes(), '')}")
    limits.check_shape(field, tuple(map(abs, shape)))
    step = math.prod(extent for extent in shape if extent != OPEN) * dtype.itemsize
    if shape.count(OPEN) > 1 or (OPEN in shape and not step):
        message = f"The body's length does not decide the shape {list(shape)} of {field}; add ?shape= to the URL"
        raise Invalid.at("shape", "missing_field", message)
    if buffer.size % step if OPEN in shape else buffer.size != step:
        needs = f"{dtype} {list(shape)} needs {'a multiple of ' * (OPEN in shape)}{step:,}"
        raise Malformed.at(field, "data_shape_mismatch", f"The body has {buffer.size:,} bytes, but {needs}")
    return buffer.view(dtype.numpy).reshape(shape)


def has_header(buffer: np.ndarray) -> bool:
    """Whether the body is really an npy, npz, safetensors or JSON file, whose header would be taken for numbers.

    Any bytes may be numbers, so these tests are much stricter than those of `signatures`.
    """
    start = buffer[:SIGNATURE_BYTES].tobytes()
    header_end = 8 + int.from_bytes(start[:8], "little")
    if start[8:10] == b'{"' and 10 < header_end <= buffer.size:
        return buffer[header_end - 1] in b"} "
    return _NPY_NPZ_OR_JSON.match(start) is not None
