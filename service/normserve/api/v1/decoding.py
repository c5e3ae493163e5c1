"""Reads the request bodies of /v1.

A body is either a JSON object, perhaps with tensors as files beside it, or the input tensors for a run of a stored
plan.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from normserve.api.http.body import read_body
from normserve.api.http.json_bodies import parse_json
from normserve.api.http.media_types import JSON, MULTIPART, NPY, SAFETENSORS
from normserve.api.http.request import HttpRequest
from normserve.codecs import multipart, npy, safetensors
from normserve.engine.planning import Arrays
from normserve.errors import Invalid, Problem, UnsupportedMedia, quoted
from normserve.runtime.plan import Plan
from normserve.tensors import as_contiguous, is_contiguous

T = TypeVar("T")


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


def _decode(request: HttpRequest, body: np.ndarray, media_type: str, *, required: bool) -> tuple[object, Arrays]:
    """Return the body's JSON object and the tensors that came as files. If `required`, the JSON must be present."""
    if media_type == JSON:
        return parse_json(request, body) if body.size or required else {}, {}
    parts = multipart.read(body, request.headers["content-type"])
    if (text := parts.pop("request", None)) is None and required:
        raise Invalid.at("request", "missing_field", "request is required: the JSON object, as a field of the form")
    # A form sends an empty part for a file that was not chosen.
    files = {
        name: multipart.read_file(part, request.engine.limits, name[:128], request.context.reserve)
        for name, part in parts.items()
        if part.size
    }
    return {} if text is None else parse_json(request, text), files


async def read_fields(request: HttpRequest, parse: Callable[[object, Arrays], T], effort: int = 1) -> T:
    """Read a validate, configure, run or compare body, and return `parse(fields, files)`.

    `effort` estimates the total work as a multiple of the work of decoding the body, and decides which thread does it.
    Decoding and `parse` run in the same call on that thread, so that the many lists of a large JSON body are also freed
    there and not on the event loop.
    """
    media_type = request_format(request, MULTIPART)
    body = await _read_within_limit(request, media_type)
    return await request.engine.threads.compute(
        request.context, lambda: parse(*_decode(request, body, media_type, required=True)), effort * body.size
    )


async def read_inputs(request: HttpRequest, plan: Plan, media_type: str) -> Arrays:
    """Read the input tensors for a run of `plan`, by name."""
    engine, context, names = request.engine, request.context, plan.graph.inputs
    if media_type == NPY and len(names) != 1:
        raise Invalid(
            f"An npy body holds one tensor, but the plan has {len(names)} open inputs; send {SAFETENSORS} or JSON",
            [
                Problem("missing_field", name, f"{name} is an input of the plan, and must be sent by name")
                for name in names
            ],
        )
    body = await _read_within_limit(request, media_type)
    if media_type == NPY:
        (name,) = names
        array = npy.view(body, engine.limits, name)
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
        body.size,
    )
