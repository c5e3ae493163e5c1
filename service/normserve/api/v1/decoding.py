"""Reads the request bodies of /v1.

A body is either a JSON object, perhaps with tensors as files beside it, or the input tensors for a run of a stored
plan.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, TypeVar, cast

import numpy as np

from normserve.api.http.body import read_body
from normserve.api.http.json_bodies import parse_json
from normserve.api.http.media_types import BINARY, JSON, MULTIPART, NPY, SAFETENSORS
from normserve.api.http.request import HttpRequest
from normserve.codecs import bare, multipart, npy, safetensors
from normserve.codecs.tensor_files import MemoryFile, TensorFile, with_file_data
from normserve.engine.planning import Arrays
from normserve.engine.threads import INLINE_BYTES
from normserve.errors import Invalid, Problem, TooLarge, UnsupportedMedia, quoted
from normserve.runtime.memory import mebibytes
from normserve.runtime.plan import Plan
from normserve.suggestions import suggestion
from normserve.tensors import as_contiguous, is_contiguous

T = TypeVar("T")

_DEFLATE_RATIO = 1032


def request_format(request: HttpRequest, *others: str) -> str:
    """The body's media type, which must be JSON or one of `others`.

    A missing type counts as JSON, and so does the form type that `curl -d` sends by default.
    """
    given = request.media_type
    if given in ("", JSON, "application/x-www-form-urlencoded") or given.endswith("+json"):
        return JSON
    if given not in others:
        advice = "; send tensors as .npy files in a multipart body" if given in (NPY, SAFETENSORS) else ""
        raise UnsupportedMedia(
            f"Content-Type {quoted(given)} is not served here: use {', '.join([JSON, *others])}{advice}"
        )
    return given


async def _read_within_limit(request: HttpRequest, media_type: str) -> np.ndarray:
    settings = request.service.settings
    if media_type == JSON:
        advice = f" for JSON; send large tensors as {MULTIPART} or {NPY}"
        return await read_body(request, settings.max_json_bytes, advice)
    return await read_body(request, settings.max_body_bytes, "; split the batch")


class _UploadedTensors:
    """Reads the tensors that a request names by `file` and `key`. A `file` is a part of the form, and never a path."""

    def __init__(self, request: HttpRequest, parts: Mapping[str, np.ndarray]) -> None:
        self._request, self._parts, self._bytes_read = request, parts, 0
        self.files: dict[str, TensorFile] = {}
        """The parts that the request has named."""

    def read(self, name: str, key: str | None) -> np.ndarray:
        request = self._request
        if name not in self._parts:
            hint = suggestion(name, self._parts) or f"; attach it, as with curl -F {quoted(f'{name}=@FILE', 200)}"
            message = f"the request has no uploaded part named {quoted(name, 200)}, and file is never a path{hint}"
            raise Invalid.at("file", "unknown_part", message)
        if name not in self.files:
            contents = cast(IO[bytes], MemoryFile(self._parts[name], request.context.reserve))
            self.files[name] = TensorFile(
                contents, name, request.engine.limits, request.context.reserve, self._count_tensor
            )
        return self.files[name].read(key)

    def _count_tensor(self, nbytes: int) -> None:
        """Applies the body size limit to the tensors' total size after decompression."""
        self._bytes_read += nbytes
        if self._bytes_read > (limit := self._request.service.settings.max_body_bytes):
            raise TooLarge(f"the tensors that are read from files pass the limit of {mebibytes(limit)} on a body")


def _decode(request: HttpRequest, body: np.ndarray, media_type: str, *, required: bool) -> tuple[object, Arrays]:
    """Return the body's JSON object and the tensors that came as files. If `required`, the JSON must be present."""
    if media_type == JSON:
        fields = parse_json(request, body) if body.size or required else {}
        return with_file_data(fields, _UploadedTensors(request, {}).read), {}
    parts = multipart.read(body, request.headers["content-type"])
    if (text := parts.pop("request", None)) is None and required:
        raise Invalid.at("request", "missing_field", "request is required: the JSON object, as a field of the form")
    uploaded = _UploadedTensors(request, parts)
    fields = {} if text is None else with_file_data(parse_json(request, text), uploaded.read)
    # A form sends an empty part for a file that was not chosen.
    files = {
        name: multipart.read_file(part, request.engine.limits, name[:128], request.context.reserve)
        for name, part in parts.items()
        if part.size and name not in uploaded.files
    }
    return fields, files


def _decoding_cost(body: np.ndarray, media_type: str) -> int:
    """The body's size, or the most that it can inflate to if it is a small form with an npz file in it."""
    holds_zip = media_type == MULTIPART and body.size <= INLINE_BYTES and b"PK\x03\x04" in body.tobytes()
    return body.size * (_DEFLATE_RATIO if holds_zip else 1)


async def read_fields(request: HttpRequest, parse: Callable[[object, Arrays], T], effort: int = 1) -> T:
    """Read a validate, configure, run or compare body, and return `parse(fields, files)`.

    `effort` estimates the total work as a multiple of the work of decoding the body, and decides which thread does it.
    Decoding and `parse` run in the same call on that thread, so that the many lists of a large JSON body are also freed
    there and not on the event loop.
    """
    media_type = request_format(request, MULTIPART)
    body = await _read_within_limit(request, media_type)
    return await request.engine.threads.compute(
        request.context,
        lambda: parse(*_decode(request, body, media_type, required=True)),
        effort * _decoding_cost(body, media_type),
    )


async def read_inputs(request: HttpRequest, plan: Plan, media_type: str) -> Arrays:
    """Read the input tensors for a run of `plan`, by name."""
    engine, context, names = request.engine, request.context, plan.graph.inputs
    if media_type in (NPY, BINARY) and len(names) != 1:
        body_kind = "An npy body" if media_type == NPY else "A bare body"
        raise Invalid(
            f"{body_kind} holds one tensor, but the plan has {len(names)} open inputs; send {SAFETENSORS} or JSON",
            [
                Problem("missing_field", name, f"{name} is an input of the plan, and must be sent by name")
                for name in names
            ],
        )
    stated_shape = request.query(strict=False).get("shape")
    if stated_shape is not None and media_type != BINARY:
        raise Invalid.at("shape", "unknown_field", f"?shape= is only for a body of {BINARY}; this one has its own")
    body = await _read_within_limit(request, media_type)
    if media_type in (NPY, BINARY):
        ((name, wanted),) = names.items()
        if media_type == NPY:
            array = npy.view(body, engine.limits, name)
        else:
            shape = wanted.shape if stated_shape is None else bare.parse_shape(stated_shape)
            array = bare.view(body, wanted.dtype, shape, engine.limits, name)
        if not is_contiguous(array):
            array = await engine.threads.copy(context, partial(as_contiguous, array, context.reserve), array.nbytes)
        return {name: array}
    if media_type == SAFETENSORS:
        return await engine.threads.copy(
            context, lambda: safetensors.read(body, engine.limits, context.reserve)[0], body.size
        )
    return await engine.threads.compute(
        context,
        lambda: engine.planner.parse_inputs(plan, *_decode(request, body, media_type, required=False)),
        _decoding_cost(body, media_type),
    )
