"""A job's multipart form: reading it as it arrives, with its files going to disk, and describing it for the docs."""

import re
from enum import Enum
from pathlib import Path
from typing import Any, BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from normserve.api.http.media_types import MULTIPART
from normserve.api.http.routing import FILE
from normserve.api.job_queue import MAX_OPTION_BYTES
from normserve.errors import Invalid, Malformed, TooLarge
from normserve.models.options import MAX_SAMPLES, JobOptions, too_many_samples
from normserve.runtime.memory import mebibytes


class Form:
    """Follows the parser's events. The model and the samples go to `folder`, and the options stay in memory."""

    def __init__(self, content_type: str, folder: Path, limit: int, advice: str) -> None:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise Malformed(f"Content-Type: {MULTIPART} needs a boundary; let the HTTP client set this header")
        self.model = folder / "upload"
        self.received = 0
        self._limit, self._advice = limit, advice
        self._fields: dict[str, list[bytearray]] = {}
        self._samples: list[Path] = []
        self._file: BinaryIO | None = None
        self._spooled, self._ended = 0, False
        self._header, self._value = bytearray(), bytearray()
        self._name, self._filename = "", b""
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_data,
                "on_part_data": self._add_data,
                "on_part_end": self.close,
                "on_end": lambda: setattr(self, "_ended", True),
            },
        )

    def write(self, chunk: bytes) -> None:
        self.received += len(chunk)
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise Malformed(f"The body is not a whole multipart form: {error}") from None
        if self._spooled > self._limit:
            what = "The model and its samples are" if self._samples else "The model is"
            raise TooLarge(f"{what} past the limit of {mebibytes(self._limit)}{self._advice}")
        if self.received - self._spooled > MAX_OPTION_BYTES:
            raise TooLarge(f"The fields other than model and sample pass the limit of {mebibytes(MAX_OPTION_BYTES)}")

    def close(self) -> None:
        """Ends the current part."""
        file, self._file, self._name, self._filename = self._file, None, "", b""
        if file:
            file.close()

    def options(self, kind: type[JobOptions]) -> JobOptions:
        if not self._ended:
            raise Malformed("The form does not close with the boundary that Content-Type gives")
        if not self.model.exists():
            raise Invalid.at("model", "missing_field", "model is required: the model's file")
        # A browser sends an empty part for a file that was not chosen.
        return kind.from_form(self._fields, [path for path in self._samples if path.stat().st_size])

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            parameters = parse_options_header(bytes(self._value))[1]
            self._name = parameters.get(b"name", b"").decode(errors="replace").replace("-", "_")  # as a flag is spelled
            self._filename = parameters.get(b"filename", b"")
        self._header.clear()
        self._value.clear()

    def _begin_data(self) -> None:
        if self._name == "model":
            if self.model.exists():
                raise Invalid.at("model", "duplicate_part", "The form has two parts named 'model'")
            self._file = self.model.open("wb")
        elif self._name == "sample":
            self._file = self._new_sample().open("wb")
        else:
            self._fields.setdefault(self._name, []).append(bytearray())

    def _new_sample(self) -> Path:
        """It keeps the plain characters of its name, since messages call it by that."""
        if len(self._samples) >= MAX_SAMPLES:
            raise too_many_samples()
        folder = self.model.with_name(f"sample-{len(self._samples) + 1}")
        folder.mkdir()
        name = re.sub(rb"[^\w.-]", b"_", self._filename)[-100:].lstrip(b".").decode()
        self._samples.append(folder / (name or folder.name))
        return self._samples[-1]

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        if self._file:
            self._spooled += self._file.write(memoryview(data)[start:end])
        else:
            self._fields[self._name][-1].extend(memoryview(data)[start:end])


def form_schema(options: type[JobOptions], model: str) -> dict[str, Any]:
    """The form as OpenAPI describes it. `model` says what the model's file may be."""
    # The docs page fills in and sends any text field that has no default, so an absent one defaults to the empty text.
    text = {"type": "string", "default": ""}
    fields: dict[str, dict[str, Any]] = {"model": FILE | {"description": model}}
    for name, field in options.model_fields.items():
        kind: dict[str, Any] = text
        if name == "sample":
            kind = {"type": "array", "items": FILE, "default": []}
        elif field.annotation == bytes | None:
            kind = FILE
        elif isinstance(field.json_schema_extra, dict):
            kind = field.json_schema_extra
        elif options.is_repeatable(name):
            kind = {"type": "array", "items": text, "default": []}
        elif isinstance(field.default, bool):
            kind = {"type": "boolean", "default": field.default}
        elif isinstance(field.default, Enum):
            kind = {
                "type": "string",
                "enum": [each.value for each in type(field.default)],
                "default": field.default.value,
            }
        fields[name] = kind | {"description": field.description}
    return {
        "schema": {"type": "object", "required": ["model"], "properties": fields},
        "encoding": {name: {"style": "form", "explode": True} for name in fields if fields[name]["type"] == "array"},
    }
