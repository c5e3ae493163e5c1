"""Reads samples: the real inputs of one run of a model, from an npz, safetensors or npy file."""

import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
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

KV_CACHE = re.compile(r"past([._]?\d+|_key_values?[._].+|_(key|value)(_self|_cross)?[._]\d+)")
"""The names that Optimum, ONNX Runtime's tools and their like give to the inputs that hold a decoder's KV cache."""

_MAX_LISTED_INPUTS = 8
_TOKEN_INPUTS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_NEUTRAL = {"attention_mask": 1, "token_type_ids": 0}
"""A tokenizer may give these although the model lacks them. They mean nothing if they hold only this value."""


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
    filled: dict[str, str]
    """The inputs that the file left out, each with a description of what was filled in."""


def read_samples(paths: Iterable[Path | str], inputs: Mapping[str, InputType]) -> list[Sample]:
    """One sample for each file. A file that does not fit `inputs` is refused with what the model wants."""
    return [_read_sample(Path(path), inputs) for path in paths]


def filled_inputs(paths: Iterable[Path], inputs: Mapping[str, InputType]) -> dict[str, str]:
    """Checks the samples one at a time, and returns what was filled in for any of them."""
    return {name: what for path in paths for name, what in _read_sample(path, inputs).filled.items()}


def describe_filled(filled: Mapping[str, str]) -> str:
    groups = {what: [name for name in filled if filled[name] == what] for what in filled.values()}
    parts = (f"{what} for {listed(names, 1)}" for what, names in groups.items())
    return f"Filled in what the samples left out: {'; '.join(parts)}."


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
    arrays, filled = {}, {}
    for name, what, array in _defaults(stored, inputs):
        if name in required and name not in stored and inputs[name].has_shape(array.shape):
            arrays[name], filled[name] = array.astype(inputs[name].dtype), what
    if missing := [name for name in required if name not in stored and name not in filled]:
        found = listed([quoted(name) for name in stored], _MAX_LISTED_INPUTS) or "nothing"
        raise misfit(f"holds {found}, and lacks {quoted(missing[0], 200)}", missing)
    for name, array in stored.items():
        if name not in inputs:
            if name in _NEUTRAL and np.all(array == _NEUTRAL[name]):
                continue
            raise misfit(f"holds {quoted(name)}, which is not an input", required)
        converted = _converted(array, inputs[name].dtype)
        if converted is None or not inputs[name].has_shape(array.shape):
            raise misfit(f"gives {array.dtype} {list(array.shape)}", [name])
        if _is_float(converted.dtype) and (np.isnan(converted).any() or (np.isinf(converted) != np.isinf(array)).any()):
            raise misfit(f"holds a NaN, or a value too large for {converted.dtype}", [name])
        arrays[name] = converted
    return Sample(path.name, arrays, filled)


def _defaults(
    given: Mapping[str, np.ndarray], inputs: Mapping[str, InputType]
) -> Iterator[tuple[str, str, np.ndarray]]:
    """The inputs of a transformer that follow from the `given` ones, each with its name and a description."""
    tokens = next((name for name in _TOKEN_INPUTS if name in given and given[name].ndim >= 2), None)
    if tokens is None:
        return
    batch, length = given[tokens].shape[:2]
    yield "token_type_ids", "zeros", np.zeros((batch, length))
    if "encoder_hidden_states" in given:
        yield "encoder_attention_mask", "ones", np.ones(given["encoder_hidden_states"].shape[:2])
    mask_name = "attention_mask"
    if tokens == "decoder_input_ids":  # The plain names then belong to the encoder.
        yield "attention_mask", "ones", np.ones(given["input_ids"].shape if "input_ids" in given else ())
        mask_name = "decoder_attention_mask"

    caches = [name for name in inputs if KV_CACHE.fullmatch(name)]
    has_past = any(given[name].size for name in caches if name in given)
    mask = given.get(mask_name, None if has_past else np.ones((batch, length)))
    if mask is None or mask.ndim != 2 or mask.dtype.kind not in "biuf":
        return
    # As transformers does when it generates, count only the tokens that the mask keeps.
    yield "position_ids", "positions from 0", np.maximum(np.cumsum(mask != 0, axis=1) - 1, 0)[:, -length:]
    if has_past or mask.shape[1] != length:
        return  # Earlier tokens came before these, and nothing says what the cache holds of them.
    yield mask_name, "ones", mask
    yield from (("use_cache_branch", "false", np.zeros(shape)) for shape in ((1,), ()))
    for name in caches:
        shape = inputs[name].shape or ()
        # The batch comes first or, if keys and values are stacked, second. The other open axis counts the tokens.
        sizes = [batch, 0] if not isinstance(shape[len(shape) == 5] if shape else 0, int) else [0]
        if sum(not isinstance(extent, int) for extent in shape) == len(sizes):
            yield name, "an empty KV cache", np.zeros([e if isinstance(e, int) else sizes.pop(0) for e in shape])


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
                raise ValueError("it holds files that are not arrays, as a file from torch.save does; use numpy.savez")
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
