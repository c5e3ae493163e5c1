"""Reads and writes a safetensors file one tensor at a time, so that a checkpoint never has to fit in memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from normserve import tensors
from normserve.codecs.limits import TensorLimits
from normserve.codecs.safetensors import TensorToWrite, header_size, lay_out, read_header
from normserve.errors import Malformed, NormserveError
from normserve.pipeline import Progress
from normserve.tensors import Shape, raw_bytes

FLOATS = {dtype.safetensors: dtype for dtype in tensors.FLOATS}
_NUMPY_TYPES = {code: dtype.numpy for code, dtype in FLOATS.items()} | {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
_MAX_HEADER = 100_000_000  # as in the safetensors library
_LIMITS = TensorLimits(
    max_rank=64,
    max_json_bytes=_MAX_HEADER,
    max_json_values=_MAX_HEADER,
    max_json_lists=_MAX_HEADER,
    max_tensors=_MAX_HEADER,
)


@dataclass(frozen=True)
class CheckpointEntry:
    """One tensor of a checkpoint. Its data is read or computed only when it is needed."""

    dtype: str
    """The safetensors code of the dtype, such as F32. Tensors of any dtype can be copied."""
    shape: Shape
    nbytes: int
    load: Callable[[], np.ndarray]
    """Reads or computes the tensor's bytes."""

    def values(self) -> np.ndarray:
        if self.dtype not in _NUMPY_TYPES:
            raise Malformed(f"tensors of the dtype {self.dtype} cannot be read as numbers")
        return self.load().view(_NUMPY_TYPES[self.dtype]).reshape(self.shape)


def computed(dtype: str, shape: Shape, compute: Callable[[], np.ndarray]) -> CheckpointEntry:
    """An entry whose values are computed and rounded when they are written."""
    kind = FLOATS[dtype]
    return CheckpointEntry(dtype, shape, math.prod(shape) * kind.itemsize, lambda: raw_bytes(kind.round(compute())))


def read(path: Path) -> tuple[dict[str, CheckpointEntry], dict[str, str] | None]:
    """Returns the file's tensors by key, and its metadata. Only the header is read now."""
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            data_start = header_size(file.read(8), size)
        # Mapping the file costs no memory if a damaged header claims to be huge.
        header = np.memmap(path, np.uint8, "r", shape=data_start)
        located, metadata = read_header(header, size, _LIMITS, any_dtype=True)
    except NormserveError as error:
        reason = error.detail.replace("The body", "It").replace("The safetensors body", "It")
        raise Malformed(f"the safetensors file is truncated or damaged. {reason}") from None
    entries = {}
    for begin, end, key, dtype, shape in located:
        load = partial(np.fromfile, path, np.uint8, end - begin, offset=data_start + begin)
        entries[key] = CheckpointEntry(dtype, shape, end - begin, load)
    return entries, metadata or None


def write(
    path: Path, entries: Mapping[str, CheckpointEntry], metadata: dict[str, str] | None, progress: Progress
) -> None:
    described = {key: TensorToWrite(entry.dtype, entry.shape, entry.nbytes) for key, entry in entries.items()}
    header, keys = lay_out(described, metadata)
    with path.open("wb") as file:
        file.write(header)
        for done, key in enumerate(keys):
            progress("Writing", done, len(keys))
            file.write(entries[key].load().data)
