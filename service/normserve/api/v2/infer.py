"""Running a plan as a model."""

import secrets

import numpy as np
from cachetools import LRUCache

from normserve.api import runs
from normserve.api.http.body import read_body
from normserve.api.http.json_bodies import dump_json, parse_json, reserve_json_reply
from normserve.api.http.media_types import BINARY, JSON
from normserve.api.http.replies import Reply, attachment
from normserve.api.http.request import HttpRequest
from normserve.api.shared_memory import Span
from normserve.api.v2 import inputs, outputs
from normserve.api.v2.inputs import HEADER, Located
from normserve.api.v2.messages import InferParameters, InferRequest, InferResponse
from normserve.engine.requests.schema import parse
from normserve.engine.threads import COPY_SPEED
from normserve.errors import Malformed, TooLarge, quoted
from normserve.runtime.plan import Plan
from normserve.tensors import Descriptor

VERSION = "1"

_Wanted = dict[str, outputs.Destination]
_Parsed = tuple[str | None, dict[str, Located], _Wanted]
_SHORT_JSON = 1024
_recent: LRUCache[object, tuple[str | None, dict[str, Descriptor], _Wanted]] = LRUCache(256)


async def _read(request: HttpRequest) -> tuple[np.ndarray | None, np.ndarray]:
    """The JSON, unless the body is raw, and the bytes after it. Content-Type is ignored: no two clients agree on it."""
    settings = request.service.settings
    if (stated := request.headers.get(HEADER.lower())) is None:
        body = await read_body(request, settings.max_json_bytes, f" for JSON; send binary tensors, with {HEADER}")
        return body, body[:0]
    if not ((stated := stated.strip()).isascii() and stated.isdigit() and len(stated) < 20):
        raise Malformed(f"{HEADER} must be the JSON's length in bytes, but is {quoted(stated)}")
    length = int(stated)
    if length <= settings.max_json_bytes:
        body = await read_body(request, settings.max_body_bytes, "; split the batch", align_at=length)
        if length <= body.size:
            return body[:length] if length else None, body[length:]
    elif "content-encoding" in request.headers or request.length is None or length <= request.length:
        raise TooLarge(f"The JSON has {length:,} bytes, and the limit is {settings.max_json_bytes:,}; send binary")
    raise Malformed(f"{HEADER} is {length:,}, which is more than the whole body has")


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


def _parse_cached(request: HttpRequest, plan: Plan, text: np.ndarray, binary: np.ndarray) -> _Parsed:
    """A client of binary tensors sends the same JSON each time, and understanding it costs more than a small run."""
    if known := _recent.get(key := (plan.digest, text.tobytes(), binary.size)):
        request_id, tensors, wanted = known
        located, end = {}, 0
        for name, tensor in tensors.items():
            located[name] = Located(tensor, binary[end : (end := end + tensor.nbytes)])
        return request_id, located, wanted
    request_id, located, wanted = _parse(request, plan, text, binary)
    places = [*(found.place for found in located.values()), *wanted.values()]
    all_binary = sum(found.tensor.nbytes for found in located.values()) == binary.size
    if all_binary and not any(isinstance(place, Span) for place in places):
        _recent[key] = request_id, {name: found.tensor for name, found in located.items()}, wanted
    return request_id, located, wanted


async def infer(request: HttpRequest, name: str, plan: Plan) -> Reply:
    options = runs.run_options(request, strict=False)  # tritonclient's query_params are for proxies and plug-ins
    context, threads = request.context, request.engine.threads
    text, binary = await _read(request)
    if text is not None and text.size <= _SHORT_JSON:
        request_id, located, wanted = _parse_cached(request, plan, text, binary)
    else:
        request_id, located, wanted = await threads.compute(
            context, lambda: _parse(request, plan, text, binary), 0 if text is None else text.size
        )
    arrays = await threads.copy(
        context,
        lambda: {key: tensor.load(context.reservation) for key, tensor in located.items()},
        sum(tensor.copied_bytes for tensor in located.values()),
    )
    job = await request.engine.schedule(context, plan, arrays, options)
    descriptors = job.schedule.outputs
    outputs.check_space(wanted, descriptors)
    as_json = {key: descriptors[key] for key, place in wanted.items() if place == "json"}
    reserve_json_reply(request, as_json, flat=True)
    results, headers = await runs.run(request, job, options)

    def write() -> Reply:
        described, pieces = outputs.write(wanted, results)
        reply: InferResponse = {
            "model_name": name,
            "model_version": VERSION,
            "id": secrets.token_hex(16) if request_id is None else request_id,
            "outputs": described,
        }
        head = dump_json(request, reply)
        if not pieces:
            return Reply([head], JSON, headers=headers)
        return Reply(
            [head, *pieces], BINARY, headers=headers | attachment("outputs.bin") | {HEADER.lower(): str(len(head))}
        )

    shared = sum(results[key].nbytes for key, place in wanted.items() if isinstance(place, Span))
    if as_json:
        return await threads.compute(
            context, write, sum(tensor.nbytes for tensor in as_json.values()) + shared // COPY_SPEED
        )
    return await threads.copy(context, write, shared)
