"""Serves an infer request of the Open Inference Protocol: decodes its inputs, runs the plan, and writes the reply."""

from functools import partial
from typing import NamedTuple

import numpy as np
from cachetools import FIFOCache

from normserve.api import runs
from normserve.api.http.body import read_body
from normserve.api.http.json_bodies import dump_json, parse_json, reserve_json_reply
from normserve.api.http.media_types import BINARY, JSON
from normserve.api.http.replies import Reply, attachment, encode_headers
from normserve.api.http.request import HttpRequest
from normserve.api.shared_memory import Span
from normserve.api.v2 import inputs, outputs
from normserve.api.v2.inputs import JSON_LENGTH_HEADER, InputBytes
from normserve.api.v2.messages import InferParameters, InferRequest, InferResponse
from normserve.engine.planning import Arrays
from normserve.engine.requests.schema import parse
from normserve.engine.threads import COPY_SPEED
from normserve.errors import Malformed, TooLarge, quoted
from normserve.runtime.plan import Plan
from normserve.tensors import Descriptor, Shape

MODEL_VERSION = "1"
"""The protocol's models have versions, and plans do not. Every plan reports this one."""

_Destinations = dict[str, outputs.Destination]
_Parsed = tuple[str | None, dict[str, InputBytes], _Destinations]
"""A request's id, its inputs, and the destinations of its outputs."""
_MAX_CACHED_JSON_BYTES = 1024
_LOWER_CASE_HEADER = JSON_LENGTH_HEADER.lower()
_ENCODED_HEADER = _LOWER_CASE_HEADER.encode()
_ATTACHMENT = encode_headers(attachment("outputs.bin"))


class _BinaryRequest(NamedTuple):
    """The parsed JSON of a request whose inputs are all binary and aligned, and which uses no shared memory."""

    id: str | None
    inputs: list[tuple[str, Shape, np.dtype, int]]
    """Each input's name, shape, dtype, and offset in the bytes after the JSON."""
    wanted: _Destinations


_binary_requests: FIFOCache[tuple[str, bytes, int], _BinaryRequest] = FIFOCache(256)
"""A cache of parsed requests, keyed by the plan's digest, the JSON text, and the number of bytes after it.

A client that sends binary tensors sends the same JSON each time. This cache speeds up the runs that `api/repeats.py`
cannot replay, such as those of a graph or on a GPU. Parsing the JSON takes about half as long as all the rest of a
small run.
"""


async def _split_body(request: HttpRequest) -> tuple[np.ndarray | None, np.ndarray]:
    """Read the body, and return its JSON (or None if it has none) and the bytes after the JSON.

    Content-Type is ignored, because each client sends a different one.
    """
    settings = request.service.settings
    if (stated := request.headers.get(_LOWER_CASE_HEADER)) is None:
        body = await read_body(
            request, settings.max_json_bytes, f" for JSON; send binary tensors, with {JSON_LENGTH_HEADER}"
        )
        return body, body[:0]
    if not ((stated := stated.strip()).isascii() and stated.isdigit() and len(stated) < 20):
        raise Malformed(f"{JSON_LENGTH_HEADER} must be the JSON's length in bytes, but is {quoted(stated)}")
    length = int(stated)
    if length <= settings.max_json_bytes:
        body = await read_body(request, settings.max_body_bytes, "; split the batch", align_at=length)
        if length <= body.size:
            return body[:length] if length else None, body[length:]
    elif "content-encoding" in request.headers or request.length is None or length <= request.length:
        raise TooLarge(f"The JSON has {length:,} bytes, and the limit is {settings.max_json_bytes:,}; send binary")
    raise Malformed(f"{JSON_LENGTH_HEADER} is {length:,}, which is more than the whole body has")


def _parse(request: HttpRequest, plan: Plan, text: np.ndarray | None, binary: np.ndarray) -> _Parsed:
    service = request.service
    if text is None:
        message = InferRequest(inputs=[], outputs=None, parameters=InferParameters(binary_data_output=True))
        located = inputs.locate_raw(plan.graph.inputs, binary)
    else:
        message = parse(InferRequest, parse_json(request, text))
        located = inputs.locate(message.inputs, binary, service.regions, request.engine.limits)
        plan.check_names(located)
    return message.id, located, outputs.destinations(message, plan.graph.output_descriptors, service.regions)


def _as_binary_request(parsed: _Parsed, binary: np.ndarray) -> _BinaryRequest | None:
    """The request in the form that `_binary_requests` caches, or None if it cannot be cached."""
    request_id, located, wanted = parsed
    places, offset = [], 0
    for name, found in located.items():
        if isinstance(found.place, Span) or found.copied_bytes or not np.may_share_memory(found.place, binary):
            return None
        places.append((name, found.tensor.shape, found.tensor.dtype.numpy, offset))
        offset += found.tensor.nbytes
    is_shared = any(isinstance(place, Span) for place in wanted.values())
    return None if is_shared else _BinaryRequest(request_id, places, wanted)


async def _decode(request: HttpRequest, plan: Plan) -> tuple[str | None, Arrays, _Destinations]:
    """Return the request's id, its input arrays, and the destinations of its outputs."""
    context, threads = request.context, request.engine.threads
    text, binary = await _split_body(request)
    key = (
        (plan.digest, text.tobytes(), binary.size) if text is not None and text.size <= _MAX_CACHED_JSON_BYTES else None
    )
    if key and key in _binary_requests:
        request_id, places, wanted = _binary_requests[key]
        return request_id, {name: np.ndarray(shape, dtype, binary, at) for name, shape, dtype, at in places}, wanted
    parsed = await threads.compute(
        context, partial(_parse, request, plan, text, binary), 0 if text is None else text.size
    )
    if key and (known := _as_binary_request(parsed, binary)):
        _binary_requests[key] = known
    request_id, located, wanted = parsed
    arrays = await threads.copy(
        context,
        lambda: {name: tensor.load(context.reservation) for name, tensor in located.items()},
        sum(tensor.copied_bytes for tensor in located.values()),
    )
    return request_id, arrays, wanted


async def infer(request: HttpRequest, name: str, plan: Plan) -> Reply:
    # Ignore unknown query parameters, since tritonclient lets callers add their own for proxies and plug-ins.
    options = runs.run_options(request, strict=False)
    context, threads = request.context, request.engine.threads
    request_id, arrays, wanted = await _decode(request, plan)
    job = await request.engine.schedule(context, plan, arrays, options)
    as_json: dict[str, Descriptor] = {}
    shared_bytes = 0
    for key, place in wanted.items():
        if isinstance(place, Span):
            shared_bytes += job.schedule.outputs[key].nbytes
        elif place == "json":
            as_json[key] = job.schedule.outputs[key]
    if shared_bytes:
        outputs.check_space(wanted, job.schedule.outputs)
    if as_json:
        reserve_json_reply(request, as_json, flat=True)
    results, headers = await runs.run(request, job, options)
    if request_id is None:
        request.random_id = runs.random_id()
        request_id = request.random_id.decode()

    def write() -> Reply:
        described, pieces = outputs.write(wanted, results)
        reply: InferResponse = {
            "model_name": name,
            "model_version": MODEL_VERSION,
            "id": request_id,
            "outputs": described,
        }
        head = dump_json(request, reply)
        if not pieces:
            return Reply([head], JSON, encoded=headers)
        return Reply([head, *pieces], BINARY, encoded=[*headers, *_ATTACHMENT, (_ENCODED_HEADER, b"%d" % len(head))])

    if as_json:
        return await threads.compute(
            context, write, sum(tensor.nbytes for tensor in as_json.values()) + shared_bytes // COPY_SPEED
        )
    return await threads.copy(context, write, shared_bytes)
