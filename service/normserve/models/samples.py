"""Reads samples: the real inputs of one run of a model, from an npz, safetensors or npy file."""

import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from normserve.codecs import npy
from normserve.codecs.signatures import SIGNATURE_BYTES, kind_of
from normserve.errors import Invalid, Malformed, TooLarge, quoted
from normserve.models.checkpoint import file as checkpoint
from normserve.models.refusals import listed

MAX_SAMPLE_BYTES = 2**31
"""For the arrays of one sample. A small npz file can inflate to any size."""

_MAX_LISTED_INPUTS = 8


@dataclass(frozen=True)
class InputType:
    """What a model takes under one name."""

    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None
    """An open extent is its name, or None. The whole shape is None where even the rank is open."""
    optional: bool = False
    """Whether the model has a default for it."""

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype} of any shape"
        extents = ("?" if extent is None else quoted(extent)[1:-1] for extent in self.shape)
        return f"{self.dtype} [{', '.join(extents)}]"

    def has_shape(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(wanted == got for wanted, got in zip(self.shape, shape, strict=True) if isinstance(wanted, int))
        )


@dataclass(frozen=True)
class Sample:
    name: str
    """The file's name, for messages."""
    arrays: dict[str, np.ndarray]
    """By input name, in the dtypes that the model takes."""


def read_samples(paths: Iterable[Path | str], inputs: Mapping[str, InputType]) -> list[Sample]:
    """One sample for each file. A file that does not fit `inputs` is refused with what the model wants."""
    return [_read_sample(Path(path), inputs) for path in paths]


def _read_sample(path: Path, inputs: Mapping[str, InputType]) -> Sample:
    required = [name for name, wanted in inputs.items() if not wanted.optional]

    def wants(names: list[str]) -> str:
        described = [f"{quoted(name, 200)} as {inputs[name]}" for name in names]
        return f"the model wants {listed(described, _MAX_LISTED_INPUTS) or 'no input'}"

    def misfit(why: str, names: list[str]) -> Invalid:
        return Invalid.at("sample", "sample_mismatch", f"the sample {quoted(path.name, 200)} {why}; {wants(names)}")

    try:
        stored = _load(path)
    except Malformed as error:
        raise Malformed.at("sample", "malformed_sample", f"{error.detail}; {wants(required)}") from None
    if isinstance(stored, np.ndarray):
        if len(required) != 1:
            raise misfit("is one array without a name, so save the inputs by name with numpy.savez", required)
        stored = {required[0]: stored}
    if missing := [name for name in required if name not in stored]:
        found = listed([quoted(name) for name in stored], _MAX_LISTED_INPUTS) or "nothing"
        raise misfit(f"holds {found}, and lacks {quoted(missing[0], 200)}", missing)
    arrays = {}
    for name, array in stored.items():
        if name not in inputs:
            raise misfit(f"holds {quoted(name)}, which is not an input", required)
        converted = _converted(array, inputs[name].dtype)
        if converted is None or not inputs[name].has_shape(array.shape):
            raise misfit(f"gives {array.dtype} {list(array.shape)}", [name])
        if _is_float(converted.dtype) and (np.isnan(converted).any() or (np.isinf(converted) != np.isinf(array)).any()):
            raise misfit(f"holds a NaN, or a value too large for {converted.dtype}", [name])
        arrays[name] = converted
    return Sample(path.name, arrays)


def _is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def _converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """The array in the model's dtype, or None where that would change its meaning.

    Floats of any width and whole numbers serve for floats, and whole numbers for any integer type that holds them.
    uint8 does not serve for floats: it is raw pixels, where the model most likely wants normalized ones.
    """
    whole = array.dtype.kind in "biu"
    if _is_float(dtype):
        suits = _is_float(array.dtype) or (whole and array.dtype != np.uint8)
    elif dtype.kind in "biu":
        suits = whole and np.array_equal(array.astype(dtype), array)
    else:
        suits = array.dtype == dtype or (dtype.kind == "O" and array.dtype.kind == "U")
    with np.errstate(over="ignore"):
        return array.astype(dtype, order="C", copy=False) if suits else None


def _load(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    name = quoted(path.name, 200)
    if not path.is_file():
        raise Invalid.at("sample", "bad_path", f"the sample {quoted(path, 200)} is missing, or is not a file")
    with path.open("rb") as file:
        kind = kind_of(file.read(SIGNATURE_BYTES))
    if kind not in ("npy", "zip", "safetensors"):
        raise Malformed(f"the sample {name} is not an npy, npz or safetensors file, such as numpy.savez writes")
    try:
        if _inflated_bytes(path, kind) > MAX_SAMPLE_BYTES:
            raise TooLarge(f"the sample {name} is past the limit of {MAX_SAMPLE_BYTES // 2**30} GiB")
        if kind == "safetensors":
            return {key: entry.values() for key, entry in checkpoint.read(path)[0].items()}
        if kind == "npy":
            return npy.view_any_dtype(np.fromfile(path, np.uint8), "it")
        with zipfile.ZipFile(path) as archive:
            if not all(member.endswith(".npy") for member in archive.namelist()):
                raise ValueError("it holds other files than arrays, as torch.save writes; use numpy.savez")
            return {member.removesuffix(".npy"): _read_member(archive, member) for member in archive.namelist()}
    except (Malformed, ValueError, EOFError, MemoryError, RuntimeError, zipfile.error, zlib.error) as error:
        raise Malformed(f"the sample {name} cannot be read: {quoted(error, 200)[1:-1]}") from None


def _read_member(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    contents = bytearray()  # unlike bytes, it gives a writable array
    with archive.open(member) as file:
        while chunk := file.read(2**20):
            contents += chunk
    return npy.view_any_dtype(np.frombuffer(contents, np.uint8), quoted(member))


def _inflated_bytes(path: Path, kind: str) -> int:
    if kind != "zip":
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
