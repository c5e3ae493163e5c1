"""A job's multipart form: reading it as it arrives, with its files going to disk, and describing it for the docs."""

import re
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from normserve.api.http.routing import FILE
from normserve.api.job_queue import MAX_OPTION_BYTES
from normserve.codecs.multipart import FormParser, PartWriter, duplicate_part
from normserve.errors import Invalid, TooLarge
from normserve.models.job import MAX_SAMPLES, JobOptions
from normserve.pipeline.options import DeclaredOption
from normserve.runtime.memory import mebibytes

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number"}


class JobForm:
    """The model and the samples go to `folder`, and the options stay in memory."""

    def __init__(self, content_type: str, folder: Path, limit: int, advice: str) -> None:
        self._parser = FormParser(content_type, self._open_part)
        self.model = folder / "upload"
        self.model_name = ""
        """What the caller calls the model's file. It is only shown, and is never used as a path."""
        self.received = 0
        self._limit, self._advice = limit, advice
        self._fields: dict[str, list[bytearray]] = {}
        self._samples: list[Path] = []
        self._file: BinaryIO | None = None
        self._spooled = 0

    def write(self, chunk: bytes) -> None:
        self.received += len(chunk)
        self._parser.write(chunk)
        if self._spooled > self._limit:
            what = "The model and its samples are" if self._samples else "The model is"
            raise TooLarge(f"{what} past the limit of {mebibytes(self._limit)}{self._advice}")
        if self.received - self._spooled > MAX_OPTION_BYTES:
            raise TooLarge(f"The fields other than model and sample pass the limit of {mebibytes(MAX_OPTION_BYTES)}")

    def close(self) -> None:
        """Closes the file of the current part, if it has one."""
        file, self._file = self._file, None
        if file:
            file.close()

    def options(self, kind: type[JobOptions]) -> JobOptions:
        self._parser.finish()
        if not self.model.exists():
            raise Invalid.at("model", "missing_field", "model is required: the model's file")
        # A browser sends an empty part for a file that was not chosen.
        return kind.from_form(self._fields, {"sample": [path for path in self._samples if path.stat().st_size]})

    def _open_part(self, name: str, filename: bytes) -> PartWriter:
        self.close()
        if name not in ("model", "sample"):
            value = bytearray()
            self._fields.setdefault(name.replace("-", "_"), []).append(value)  # it may be spelled as its flag is
            return lambda data, start, end: value.extend(memoryview(data)[start:end])
        if name == "model" and self.model.exists():
            raise duplicate_part(name)
        if name == "model":
            self.model_name = filename[-200:].decode(errors="replace")
        self._file = (self.model if name == "model" else self._new_sample(filename)).open("wb")
        return partial(self._spool, self._file)

    def _spool(self, file: BinaryIO, data: bytes, start: int, end: int) -> None:
        self._spooled += file.write(memoryview(data)[start:end])

    def _new_sample(self, filename: bytes) -> Path:
        """The path for the next sample. It keeps the plain characters of the file's name, which messages quote."""
        if len(self._samples) >= MAX_SAMPLES:
            raise Invalid.at("sample", "invalid_value", f"sample: at most {MAX_SAMPLES} may be given")
        folder = self.model.with_name(f"sample-{len(self._samples) + 1}")
        folder.mkdir()
        name = re.sub(rb"[^\w.-]", b"_", filename)[-100:].lstrip(b".").decode()
        self._samples.append(folder / (name or folder.name))
        return self._samples[-1]


def form_schema(options: type[JobOptions], model: str) -> dict[str, Any]:
    """The form as OpenAPI describes it. `model` says what the model's file may be."""
    fields: dict[str, dict[str, Any]] = {"model": FILE | {"description": model}}
    for name, option in options.declared(remote=True).items():
        group, text = option.declaration.group, option.declaration.help
        fields[name] = _field_schema(option) | {"description": f"{group}: {text}" if group else text}
    return {
        "schema": {"type": "object", "required": ["model"], "properties": fields},
        "encoding": {name: {"style": "form", "explode": True} for name in fields if fields[name]["type"] == "array"},
    }


def _field_schema(option: DeclaredOption) -> dict[str, Any]:
    kind, default = option.value_type, option.field.default
    one: dict[str, Any] = FILE if option.declaration.file else {"type": _JSON_TYPES.get(kind, "string")}
    if option.declaration.repeatable:
        return {"type": "array", "items": one}
    if option.choices:
        one = one | {"enum": option.choices}
    return one | ({"default": default} if isinstance(default, str | int | float) else {})
