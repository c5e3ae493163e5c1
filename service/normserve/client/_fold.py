"""A fold's options as fields of a form, and its result from the archive that holds it."""

import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import orjson

from normserve.client._fields import dump

_REPORT = "report.json"


def form_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in options.items() if value is not None}
    if isinstance(shapes := fields.get("input_shape"), Mapping):
        fields["input_shape"] = [f"{name}={','.join(map(str, shape))}" for name, shape in shapes.items()]
    if isinstance(pairs := fields.get("pairs"), list | tuple | Mapping):
        fields["pairs"] = dump(pairs).decode()
    return fields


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
