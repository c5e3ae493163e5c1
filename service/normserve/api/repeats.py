"""A fast path for a run that differs from an earlier one only in its values. It skips parsing and validation.

Most clients run one plan on the same shapes many times. Such requests differ only in their tensors' bytes, and so do
their replies. In every binary format those bytes come last, after a *preamble* such as an npy header or /v2's JSON. So
after the normal handler has answered a small run, this module remembers the preambles of the request and the reply,
together with the engine's `Replay`. Nothing here raises an error of its own: any request that differs goes to the
handler.

The fast path applies only to a run with a binary body, whose plan is a single CPU kernel.
"""

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from starlette.responses import Response

from normserve.api import runs
from normserve.api.http.body import read_body
from normserve.api.http.replies import EncodedHeaders, Reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import Handler
from normserve.codecs import bare
from normserve.engine.replay import Replay
from normserve.interrupt_safe import put_bounded
from normserve.runtime.plan import Plan
from normserve.tensors import CACHE_LINE, address_of

DECISIVE_HEADERS = ("content-type", "content-encoding", "accept", "inference-header-content-length")
"""Every header that the handler of a run reads. Others, such as those for tracing, may change with each request."""
_MAX_REPEATS = 256
_MAX_BODY_BYTES = 2**21
"""The largest body that is replayed. For a larger one, the handler's fixed cost is negligible."""
_MAX_TEXT_BYTES = 1024
"""The limit on a remembered preamble, and on the text of its key."""


@dataclass(slots=True)
class _Repeat:
    plan_id: str
    plan: weakref.ref[Plan]
    preamble: bytes
    align_at: int
    replay: Replay
    reply_headers: EncodedHeaders
    reply_preamble: list[bytes]
    """The reply's bytes before its outputs. There are two parts if a new random id must go between them."""
    reply_outputs: tuple[str, ...]
    rival: bytes | None = None
    """The last preamble that differed from `preamble`, in a request with the same path, headers and length.

    If it comes twice in a row, the client has changed its requests, and the new preamble is remembered instead.
    """


class Repeats:
    def __init__(self) -> None:
        self._known: dict[Hashable, _Repeat] = {}

    async def answer(self, handler: Handler, request: HttpRequest) -> Response:
        """Return the reply that `handler` would give."""
        scope, length = request.scope, request.length or 0
        key = length, scope["path"], scope["query_string"], *map(request.headers.get, DECISIVE_HEADERS)
        known, request.keeps_body = self._known.get(key), length <= _MAX_BODY_BYTES
        learns = True
        if known and (plan := known.plan()) and request.engine.registry.cached(known.plan_id) is plan:
            body = await read_body(request, request.service.settings.max_body_bytes, align_at=known.align_at)
            replay, start = known.replay, body[: len(known.preamble)].tobytes()
            # A body of bare bytes has no preamble to compare, so check that it is not a file of the same length.
            same = start == known.preamble if known.preamble else not bare.has_header(body)
            if same and not replay.session.ended.is_set():
                outputs, seconds = replay.run(body, request.context.reservation)
                headers = known.reply_headers.copy()
                headers[runs.TIMING_POSITION] = runs.record(request, replay.session.name, replay.upload_bytes, seconds)
                parts = known.reply_preamble
                preamble = runs.random_id().join(parts) if len(parts) > 1 else parts[0]
                return Reply([preamble, *map(outputs.__getitem__, known.reply_outputs)], None, encoded=headers)
            # Learn a new preamble only when it comes twice. If a client puts a new id in each request, learning every
            # one would only slow it down.
            learns, known.rival = start == known.rival, start
            del body
        try:
            reply = await handler(request)
            if learns and (repeat := _learn(request, reply)) and len(repr(key)) <= _MAX_TEXT_BYTES:
                put_bounded(self._known, key, repeat, _MAX_REPEATS)
            return reply
        finally:
            request.body = request.finished_run = None  # Free the request's buffers now, before the reply is sent.


def _learn(request: HttpRequest, reply: Response) -> _Repeat | None:
    """Records how to replay the run that this request made. Returns None if it cannot be replayed."""
    body, plan_id = request.body, request.scope["path_params"].get("id")
    if body is None or not (plan_id and request.finished_run and isinstance(reply, Reply)):
        return None
    job, options, outputs = request.finished_run
    preamble_bytes = body.size - job.schedule.upload_bytes
    if not 0 <= preamble_bytes <= _MAX_TEXT_BYTES or (offsets := _locate(job.inputs, body, preamble_bytes)) is None:
        return None
    if not (replay := Replay.of(request.engine, job, options, offsets)):
        return None
    # The reply must consist of a preamble followed by every output's own buffer. Otherwise the preamble might contain
    # output values, as a JSON reply does.
    pieces = reply.pieces if isinstance(reply.pieces[0], bytes) else [b"", *reply.pieces]
    names = {(address_of(array), array.nbytes): name for name, array in outputs.items()}
    order = [names.get((address_of(each), each.nbytes), "") if isinstance(each, np.ndarray) else "" for each in pieces]
    if sorted(order[1:]) != sorted(outputs):
        return None
    return _Repeat(
        plan_id,
        weakref.ref(job.plan),
        body[:preamble_bytes].tobytes(),
        -address_of(body) % CACHE_LINE,
        replay,
        reply.raw_headers.copy(),
        pieces[0].split(request.random_id) if request.random_id else [pieces[0]],
        tuple(order[1:]),
    )


def _locate(inputs: Mapping[str, np.ndarray], body: np.ndarray, start: int) -> dict[str, int] | None:
    """Each input's offset in the body, or None unless the inputs are views that fill the body from `start` on."""
    offsets, base = {}, address_of(body)
    for name in sorted(inputs, key=lambda name: address_of(inputs[name])):
        if address_of(inputs[name]) != base + start:
            return None
        offsets[name], start = start, start + inputs[name].nbytes
    return offsets if start == body.size else None
