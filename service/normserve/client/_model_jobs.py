"""A model job's arguments as the parts of a form, and its result from the archive that holds it."""

import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import orjson

from normserve.client._fields import dump

_REPORT = "report.json"
_DOCUMENTS = ("pairs", "preprocessor_config")
_NUMBER_LISTS = ("input_mean", "input_std")


class JobRequest(NamedTuple):
    name: str
    model: Path
    output: Path | None
    """None where only the report is wanted."""
    fields: dict[str, list[bytes]]
    samples: list[Path]


@contextmanager
def job_request(
    name: str, model: str | PathLike[str], output: str | PathLike[str] | None, options: Mapping[str, Any]
) -> Iterator[JobRequest]:
    """Samples that are given as arrays lie in temporary files while the block lasts."""
    given = {field: value for field, value in options.items() if value is not None}
    samples = given.pop("sample", [])
    samples = samples if isinstance(samples, list | tuple) else [samples]
    with TemporaryDirectory(prefix="normserve-samples-") as folder:
        yield JobRequest(
            name,
            Path(model),
            None if output is None or given.get("dry_run") else Path(output),
            {field: _parts(field, value) for field, value in given.items()},
            [_sample_file(sample, Path(folder, f"sample-{number}")) for number, sample in enumerate(samples, 1)],
        )


def _parts(field: str, value: Any) -> list[bytes]:
    if field in _DOCUMENTS:
        if isinstance(value, PathLike) or (
            isinstance(value, str) and not {"[", "{"} & set(value.lstrip("\ufeff \r\n\t")[:1])
        ):
            value = Path(value).read_bytes() if value else b""
        elif not isinstance(value, str | bytes):
            value = dump(value)
    elif field in _NUMBER_LISTS:
        value = ",".join(map(str, np.ravel(value).tolist()))
    elif isinstance(value, Mapping):  # shapes by input
        value = [f"{name}={','.join(map(str, shape))}" for name, shape in value.items()]
    elif isinstance(value, type):
        value = np.dtype(value)
    parts = value if isinstance(value, list | tuple | set) else [value]
    return [part if isinstance(part, bytes) else str(part).encode() for part in parts]


def _sample_file(sample: Any, stem: Path) -> Path:
    if isinstance(sample, str | PathLike):
        return Path(sample)
    if not isinstance(sample, Mapping):
        np.save(stem, sample, allow_pickle=False)
        return stem.with_suffix(".npy")
    with zipfile.ZipFile(stem.with_suffix(".npz"), "w") as archive:  # numpy.savez cannot take an input named "file"
        for name, array in sample.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return stem.with_suffix(".npz")


def unpack(chunks: Iterable[bytes], folder: Path, output: Path) -> dict[str, Any]:
    """Gives the report. `folder` is scratch space beside `output`, which so appears whole or not at all."""
    with (folder / "archive").open("w+b") as file:
        file.writelines(chunks)
        with zipfile.ZipFile(file) as archive:
            report = orjson.loads(archive.read(_REPORT))
            (name,) = set(archive.namelist()) - {_REPORT}
            with archive.open(name) as source, (folder / "model").open("wb") as target:
                shutil.copyfileobj(source, target)
    (folder / "model").replace(output)
    return report
