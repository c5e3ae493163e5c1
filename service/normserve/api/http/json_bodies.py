"""Parses JSON requests and writes JSON replies within the memory budget.

Parsed JSON takes about ten times the size of its text, so the memory is reserved before the work begins.
"""

import math
from codecs import BOM_UTF8
from collections.abc import Mapping

import numpy as np
import orjson

from normserve.api.http.request import HttpRequest
from normserve.codecs import bulk_json, json
from normserve.engine.threads import INLINE_BYTES
from normserve.errors import TooLarge
from normserve.runtime import estimates
from normserve.runtime.memory import mebibytes
from normserve.tensors import Descriptor

_COUNTED_PIECE = 2**18
"""Text is scanned in pieces of this size, so that NumPy's temporary arrays stay in the CPU cache."""


def parse_json(request: HttpRequest, text: np.ndarray) -> object:
    """Reserve memory for the parsed text, and parse it. This blocks, so call it through `HostThreads.compute`."""
    context, limits, size = request.context, request.engine.limits, len(text)
    if size <= INLINE_BYTES:
        context.reserve(estimates.any_json_bytes(size))
        return json.parse(text.tobytes(), limits)
    values = lists = 0
    for start in range(0, size, _COUNTED_PIECE):
        piece = text[start : start + _COUNTED_PIECE]
        values += int(np.count_nonzero((piece == ord(",")) | (piece == ord(":"))))
        lists += int(np.count_nonzero((piece == ord("[")) | (piece == ord("{"))))
    context.reserve_temporary(size)
    raw = text.tobytes().removeprefix(BOM_UTF8)
    if values >= limits.max_json_values or lists > limits.max_json_lists or size > limits.max_json_bytes:
        json.check_text(raw, limits)
    arrays, objects = estimates.json_array_bytes(values), estimates.json_object_bytes(values, lists)
    context.reserve(arrays)
    # The bulk parser builds a float64 copy of the arrays, and Python objects only for the text around them.
    few_objects = min(objects, estimates.any_json_bytes(bulk_json.MAX_REST))
    context.reserve_temporary(few_objects + arrays)
    if (document := bulk_json.parse(raw)) is not None:
        return document
    context.reserve_temporary(estimates.json_text_bytes(size, is_ascii=raw.isascii()) + objects - few_objects)
    return json.parse(raw, limits)


def reserve_json_reply(request: HttpRequest, outputs: Mapping[str, Descriptor], *, flat: bool = False) -> None:
    """Reserve memory to write these tensors as JSON, or refuse them if they are too large for JSON.

    Call this before the run, so that no work is wasted.
    """
    shapes = [output.shape for output in outputs.values()]
    json.check_reply(shapes, request.engine.limits, flat=flat)
    lists = 0 if flat else sum(math.prod(shape[:depth]) for shape in shapes for depth in range(len(shape)))
    request.context.reserve(estimates.json_reply_bytes(sum(map(math.prod, shapes)), lists))


def dump_json(request: HttpRequest, content: object) -> bytes:
    text, limit = orjson.dumps(content), request.engine.limits.max_json_bytes
    if len(text) > limit:
        raise TooLarge(
            f"The reply is {mebibytes(len(text))} as JSON, past the limit of {mebibytes(limit)}; ask for binary"
        )
    return text
