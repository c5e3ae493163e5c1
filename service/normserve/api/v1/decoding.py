"""Reading the bodies of /v1: a JSON object with optional files, or a plan's open tensors."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from normserve.api.http.replies import JSON
from normserve.api.http.request import Call
from normserve.api.v1.encoding import MULTIPART, NPY, SAFETENSORS
from normserve.codecs import multipart, npy, safetensors
from normserve.engine.requests.parsed import attach, read_tensor
from normserve.engine.requests.schema import Source, parse
from normserve.errors import MAX_PROBLEMS, Invalid, Problem, UnsupportedMedia, quoted
from normserve.runtime.plan import Plan

T = TypeVar("T")
Arrays = dict[str, np.ndarray]

BINARY_SPEED = 64
"""Binary data is at worst copied, which is about this many times as fast as parsing JSON."""
_PLAIN_NPY = re.compile(rb"\x93NUMPY\x01\0v\0\{'descr': '<f.', 'fortran_order': False, 'shape': [^']{68}")
"""The usual header, of 128 bytes. Such a file is read with no copy, at any size."""


def request_format(call: Call, *others: str) -> str:
    given = call.media_type
    if given in ("", JSON, "application/x-www-form-urlencoded") or given.endswith("+json"):
        return JSON
    if given not in others:
        advice = "; send tensors as .npy files in a multipart body" if given in (NPY, SAFETENSORS) else ""
        raise UnsupportedMedia(
            f"Content-Type {quoted(given)} is not served here: use {', '.join([JSON, *others])}{advice}"
        )
    return given


async def _read(call: Call, media_type: str) -> np.ndarray:
    settings = call.service.settings
    if media_type == JSON:
        return await call.body(settings.max_json_bytes, f" for JSON; send large tensors as {MULTIPART} or {NPY}")
    return await call.body(settings.max_body_bytes, "; split the batch")


def _parts(call: Call, body: np.ndarray, media_type: str, *, required: bool) -> tuple[object, Arrays]:
    """The JSON object, and the tensors that came as files."""
    if media_type == JSON:
        return call.parse_json(body) if body.size or required else {}, {}
    parts = multipart.read(body, call.headers["content-type"])
    if (text := parts.pop("request", None)) is None and required:
        raise Invalid.at("request", "missing_field", "request is required: the JSON object, as a field of the form")
    # A form sends an empty part for a file that was not chosen.
    files = {
        name: multipart.read_file(part, call.service.limits, name[:128], call.reservation.grow)
        for name, part in parts.items()
        if part.size
    }
    return {} if text is None else call.parse_json(text), files


async def read_request(call: Call, understand: Callable[[object, Arrays], T], effort: int = 1) -> T:
    """What `understand` makes of a validate, configure, run or compare body, off the event loop if it is large.

    `effort` is how many times as long as parsing the body that may take.
    """
    media_type = request_format(call, MULTIPART)
    body = await _read(call, media_type)
    return await call.compute(lambda: understand(*_parts(call, body, media_type, required=True)), effort * body.size)


async def read_inputs(call: Call, plan: Plan, media_type: str) -> Arrays:
    limits, names = call.service.limits, plan.graph.inputs
    if media_type == NPY and len(names) != 1:
        raise Invalid(
            f"An npy body holds one tensor, but the plan has {len(names)} open; send {SAFETENSORS} or JSON",
            [Problem("missing_field", name, f"{name} is open, and must come by name") for name in names],
        )
    body = await _read(call, media_type)

    def decode() -> Arrays:
        if media_type == NPY:
            return {name: npy.read(body, limits, name, call.reservation.grow) for name in names}
        if media_type == SAFETENSORS:
            return safetensors.read(body, limits, call.reservation.grow)[0]
        return _named_tensors(call, plan, *_parts(call, body, media_type, required=False))

    if media_type == NPY and _PLAIN_NPY.match(body.data):
        return decode()
    if media_type in (NPY, SAFETENSORS):
        return await call.compute(decode, body.size // BINARY_SPEED, call.service.bulk if body.size > 2**20 else None)
    return await call.compute(decode, body.size)


def _named_tensors(call: Call, plan: Plan, given: object, files: Mapping[str, np.ndarray]) -> Arrays:
    if not isinstance(given, dict):
        example = next(iter(plan.graph.inputs), "input")
        raise Invalid.at("body", "wrong_type", f'The body must be an object of tensors by name: {{"{example}": […]}}')
    for name, values in files.items():
        attach(given, name, values)
    given = {name: tensor for name, tensor in given.items() if tensor is not None}
    plan.check_names(given)
    inputs, problems = {}, []
    for name, wanted in plan.graph.inputs.items():
        try:
            found, inputs[name] = read_tensor(name, parse(Source, given[name], name), wanted, call.service.limits)
            if inputs[name] is None:
                raise Invalid.at(f"{name}.data", "missing_field", f"{name}.data is required to run")
            if found.layout is not wanted.layout:
                message = f"{name} is {found.layout}, but the plan takes {wanted.layout}; transpose it"
                raise Invalid.at(name, "layout_mismatch", message)
        except Invalid as error:
            problems += error.problems[:MAX_PROBLEMS]
    if problems:
        raise Invalid.of(problems)
    return inputs
