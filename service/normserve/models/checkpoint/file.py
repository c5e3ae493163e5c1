"""A safetensors file of any dtypes, read and written one tensor at a time."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from normserve import tensors
from normserve.codecs.safetensors import Stored, lay_out
from normserve.errors import Malformed
from normserve.models.progress import Progress
from normserve.tensors import Shape, raw_bytes

FLOATS = {dtype.safetensors: dtype for dtype in tensors.FLOATS}
_NUMPY_TYPES = {code: dtype.numpy for code, dtype in FLOATS.items()} | {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
_METADATA = "__metadata__"


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: Shape
    nbytes: int
    load: Callable[[], np.ndarray]
    """Reads or computes the tensor's bytes."""

    def values(self) -> np.ndarray:
        if self.dtype not in _NUMPY_TYPES:
            raise Malformed(f"tensors of the dtype {self.dtype} cannot be read as numbers")
        return self.load().view(_NUMPY_TYPES[self.dtype]).reshape(self.shape)


def computed(dtype: str, shape: Shape, compute: Callable[[], np.ndarray]) -> Entry:
    """An entry whose values are computed and rounded when they are written."""
    kind = FLOATS[dtype]
    return Entry(dtype, shape, math.prod(shape) * kind.itemsize, lambda: raw_bytes(kind.round(compute())))


def read(path: Path) -> tuple[dict[str, Entry], dict[str, str] | None]:
    # The library checks the header against the file, but cannot hand NumPy bfloat16, float8 or raw bytes.
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise Malformed(f"the safetensors file is truncated or damaged: {ascii(str(error))[1:-1][:200]}") from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    metadata = header.pop(_METADATA, None)
    entries = {}
    for key, fields in header.items():
        start, end = fields["data_offsets"]
        load = partial(np.fromfile, path, np.uint8, end - start, offset=8 + length + start)
        entries[key] = Entry(fields["dtype"], tuple(fields["shape"]), end - start, load)
    return entries, metadata


def write(path: Path, entries: Mapping[str, Entry], metadata: dict[str, str] | None, progress: Progress) -> None:
    described = {key: Stored(entry.dtype, entry.shape, entry.nbytes) for key, entry in entries.items()}
    header, keys = lay_out(described, metadata)
    with path.open("wb") as file:
        file.write(header)
        for done, key in enumerate(keys):
            progress("Writing", done, len(keys))
            file.write(entries[key].load().data)
