"""Running a plan as a model."""

import secrets
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from cachetools import LRUCache

from normserve.api import running
from normserve.api.http.replies import JSON, Reply
from normserve.api.http.request import Call
from normserve.api.shared_memory import Span
from normserve.api.v1.decoding import BINARY_SPEED
from normserve.api.v1.encoding import dump_json, reserve_json
from normserve.api.v2 import inputs, outputs
from normserve.api.v2.inputs import HEADER, Located
from normserve.api.v2.messages import InferParameters, InferRequest
from normserve.engine.requests.schema import parse
from normserve.errors import Malformed, TooLarge, quoted
from normserve.runtime.plan import Plan
from normserve.tensors import Descriptor

T = TypeVar("T")

VERSION = "1"
BINARY = "application/octet-stream"
_LONG_COPY = 2**20

_Wanted = dict[str, outputs.Destination]
_Understood = tuple[str | None, dict[str, Located], _Wanted]
_SHORT_JSON = 1024
_recent: LRUCache[object, tuple[str | None, dict[str, Descriptor], _Wanted]] = LRUCache(256)


async def _read(call: Call) -> tuple[np.ndarray | None, np.ndarray]:
    """The JSON, unless the body is raw, and the bytes after it. Content-Type is ignored: no two clients agree on it."""
    settings = call.service.settings
    if (stated := call.headers.get(HEADER.lower())) is None:
        body = await call.body(settings.max_json_bytes, f" for JSON; send binary tensors, with {HEADER}")
        return body, body[:0]
    if not ((stated := stated.strip()).isascii() and stated.isdigit() and len(stated) < 20):
        raise Malformed(f"{HEADER} must be the JSON's length in bytes, but is {quoted(stated)}")
    length = int(stated)
    if length <= settings.max_json_bytes:
        body = await call.body(settings.max_body_bytes, "; split the batch", align_at=length)
        if length <= body.size:
            return body[:length] if length else None, body[length:]
    elif "content-encoding" in call.headers or call.length is None or length <= call.length:
        raise TooLarge(f"The JSON has {length:,} bytes, and the limit is {settings.max_json_bytes:,}; send binary")
    raise Malformed(f"{HEADER} is {length:,}, which is more than the whole body has")


def _understand(call: Call, plan: Plan, text: np.ndarray | None, binary: np.ndarray) -> _Understood:
    service = call.service
    if text is None:
        request = InferRequest(inputs=[], outputs=None, parameters=InferParameters(binary_data_output=True))
        located = inputs.locate_raw(plan.graph.inputs, binary)
    else:
        request = parse(InferRequest, call.parse_json(text))
        located = inputs.locate(request.inputs, binary, service.regions, service.limits)
        plan.check_names(located)
    return request.id, located, outputs.destinations(request, plan.graph.output_descriptors, service.regions)


def _recall(call: Call, plan: Plan, text: np.ndarray, binary: np.ndarray) -> _Understood:
    """A client of binary tensors sends the same JSON each time, and understanding it costs more than a small run."""
    if known := _recent.get(key := (plan.digest, text.tobytes(), binary.size)):
        request_id, tensors, wanted = known
        located, end = {}, 0
        for name, tensor in tensors.items():
            located[name] = Located(tensor, binary[end : (end := end + tensor.nbytes)])
        return request_id, located, wanted
    request_id, located, wanted = _understand(call, plan, text, binary)
    places = [*(found.place for found in located.values()), *wanted.values()]
    all_binary = sum(found.tensor.nbytes for found in located.values()) == binary.size
    if all_binary and not any(isinstance(place, Span) for place in places):
        _recent[key] = request_id, {name: found.tensor for name, found in located.items()}, wanted
    return request_id, located, wanted


async def _copying(call: Call, work: Callable[[], T], nbytes: int) -> T:
    """A long copy leaves the GIL to others, so it need not wait its turn behind large JSON."""
    return await call.compute(work, nbytes // BINARY_SPEED, call.service.bulk if nbytes > _LONG_COPY else None)


async def infer(call: Call, name: str, plan: Plan) -> Reply:
    options = running.run_options(call, strict=False)  # tritonclient's query_params are for proxies and plug-ins
    text, binary = await _read(call)
    if text is not None and text.size <= _SHORT_JSON:
        request_id, located, wanted = _recall(call, plan, text, binary)
    else:
        request_id, located, wanted = await call.compute(
            lambda: _understand(call, plan, text, binary), 0 if text is None else text.size
        )
    arrays = await _copying(
        call,
        lambda: {key: tensor.load(call.reservation) for key, tensor in located.items()},
        sum(tensor.copied_bytes for tensor in located.values()),
    )
    job = await running.prepare(call, plan, arrays, options)
    descriptors = job.schedule.outputs
    outputs.check_space(wanted, descriptors)
    as_json = {key: descriptors[key] for key, place in wanted.items() if place == "json"}
    reserve_json(call, as_json, flat=True)
    results, headers = await running.run(call, job, options)

    def write() -> Reply:
        described, pieces = outputs.write(wanted, results)
        about = {"model_name": name, "model_version": VERSION, "id": request_id or secrets.token_hex(16)}
        head = dump_json(call, about | {"outputs": described})
        if not pieces:
            return Reply([head], JSON, headers=headers)
        return Reply([head, *pieces], BINARY, headers=headers | {HEADER.lower(): str(len(head))})

    shared = sum(results[key].nbytes for key, place in wanted.items() if isinstance(place, Span))
    if as_json:
        return await call.compute(write, sum(tensor.nbytes for tensor in as_json.values()) + shared // BINARY_SPEED)
    return await _copying(call, write, shared)
