"""The formats of a run's reply under /v1: choosing one, and writing it."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import orjson

from normserve.api.http.replies import JSON, Reply
from normserve.api.http.request import Call
from normserve.codecs import json, npy, safetensors
from normserve.errors import NotAcceptable, TooLarge, quoted
from normserve.runtime.memory import mebibytes
from normserve.tensors import Descriptor, DType

NPY = "application/x-npy"
SAFETENSORS = "application/x-safetensors"
MULTIPART = "multipart/form-data"

_JSON_BYTES = 64
"""For each value of a JSON reply: its text twice over, and the temporaries of writing it."""
_LIST_BYTES = 160
"""For each of its lists: orjson builds a tree of them before it writes."""


@lru_cache(64)
def accept_weights(accept: str) -> dict[str, float]:
    weights = {}
    for item in accept.lower().split(","):
        media_type, *options = (word.strip() for word in item.split(";"))
        try:
            weights[media_type] = next((float(option[2:]) for option in options if option.startswith("q=")), 1.0)
        except ValueError:
            weights[media_type] = 1.0
    return weights


def choose_format(call: Call, sent: str, outputs: Mapping[str, Descriptor]) -> str:
    """The request's own format, unless `Accept` names another."""
    fits_npy = len(outputs) == 1 and all(output.dtype is not DType.BFLOAT16 for output in outputs.values())
    usual = sent if sent != MULTIPART else NPY if fits_npy else SAFETENSORS
    weights = accept_weights(accept := call.headers.get("accept") or "*/*")
    served = dict.fromkeys([usual, JSON, SAFETENSORS, NPY])
    wanted = sorted((name for name in served if weights.get(name, 0) > 0), key=lambda name: -weights[name])
    if not wanted and weights.get("application/*", weights.get("*/*", 0)) > 0:
        wanted = [name for name in served if name not in weights][:1]
    if not wanted:
        raise NotAcceptable(f"Accept {quoted(accept)} names no format that is served: {JSON}, {NPY} or {SAFETENSORS}")
    if chosen := next((name for name in wanted if name != NPY or fits_npy), None):
        return chosen
    what = "bfloat16" if len(outputs) == 1 else f"{len(outputs)} outputs"
    raise NotAcceptable(f"npy cannot hold {what}; send Accept: {SAFETENSORS} or {JSON}")


def reserve_json(call: Call, outputs: Mapping[str, Descriptor], *, flat: bool = False) -> int:
    """Refuse or reserve for these tensors as JSON before any work is done. Gives the count of values."""
    shapes = [output.shape for output in outputs.values()]
    json.check_reply(shapes, call.service.limits, flat=flat)
    count = sum(map(math.prod, shapes))
    lists = 0 if flat else sum(math.prod(shape[:depth]) for shape in shapes for depth in range(len(shape)))
    call.reservation.grow(count * _JSON_BYTES + lists * _LIST_BYTES)
    return count


def dump_json(call: Call, content: object) -> bytes:
    text, limit = orjson.dumps(content), call.service.limits.max_json_bytes
    if len(text) > limit:
        raise TooLarge(
            f"The reply is {mebibytes(len(text))} as JSON, past the limit of {mebibytes(limit)}; ask for binary"
        )
    return text


async def tensors_reply(
    call: Call,
    media_type: str,
    outputs: Mapping[str, np.ndarray],
    descriptors: Mapping[str, Descriptor],
    headers: Mapping[str, str],
) -> Reply:
    if media_type == NPY:
        return Reply(npy.write(*outputs.values()), NPY, headers=headers)
    if media_type == SAFETENSORS:
        return Reply(safetensors.write(outputs), SAFETENSORS, headers=headers)

    def write() -> bytes:
        tensors = {name: descriptors[name].to_json() | {"data": json.write_elements(outputs[name])} for name in outputs}
        return dump_json(call, {"outputs": tensors, "device": call.device})

    return Reply([await call.compute(write, sum(array.nbytes for array in outputs.values()))], JSON, headers=headers)
