"""Reading the bodies of /v1: a JSON object with optional files, or the tensors that a plan left open."""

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
    """The body's media type, which must be JSON or one of `others`. curl's default type counts as JSON."""
    given = request.media_type
    if given in ("", JSON, "application/x-www-form-urlencoded") or given.endswith("+json"):
        return JSON
    if given not in others:
        advice = "; send tensors as .npy files in a multipart body" if given in (NPY, SAFETENSORS) else ""
        raise UnsupportedMedia(
            f"Content-Type {quoted(given)} is not served here: use {', '.join([JSON, *others])}{advice}"
        )
    return given


async def _read(request: HttpRequest, media_type: str) -> np.ndarray:
    settings = request.service.settings
    if media_type == JSON:
        advice = f" for JSON; send large tensors as {MULTIPART} or {NPY}"
        return await read_body(request, settings.max_json_bytes, advice)
    return await read_body(request, settings.max_body_bytes, "; split the batch")


def _decode(request: HttpRequest, body: np.ndarray, media_type: str, *, required: bool) -> tuple[object, Arrays]:
    """The JSON object, and the tensors that came as files."""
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
    """What `parse` makes of the fields and files of a validate, configure, run or compare body.

    `effort` is how many times as long as decoding the body that may take. Decoding and `parse` share one trip to a
    thread, so that the event loop does not have to free the lists of a large JSON body either.
    """
    media_type = request_format(request, MULTIPART)
    body = await _read(request, media_type)
    return await request.engine.threads.compute(
        request.context, lambda: parse(*_decode(request, body, media_type, required=True)), effort * body.size
    )


async def read_inputs(request: HttpRequest, plan: Plan, media_type: str) -> Arrays:
    engine, context, names = request.engine, request.context, plan.graph.inputs
    if media_type == NPY and len(names) != 1:
        raise Invalid(
            f"An npy body holds one tensor, but the plan has {len(names)} open; send {SAFETENSORS} or JSON",
            [Problem("missing_field", name, f"{name} is open, and must come by name") for name in names],
        )
    body = await _read(request, media_type)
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
