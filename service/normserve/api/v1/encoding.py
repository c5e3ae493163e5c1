"""Runs a plan for a /v1 request, and writes the outputs in the format that the client wants."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from normserve import messages
from normserve.api import runs
from normserve.api.http.json_bodies import dump_json, reserve_json_reply
from normserve.api.http.media_types import BINARY, JSON, MULTIPART, NPY, SAFETENSORS, accept_weights
from normserve.api.http.replies import Reply, attachment, encode_headers
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import FILE, json_content
from normserve.codecs import json, npy, safetensors
from normserve.engine.lifecycle import RunOptions
from normserve.engine.planning import Arrays
from normserve.errors import NotAcceptable, quoted
from normserve.runtime.plan import Plan
from normserve.tensors import Descriptor, raw_bytes

RUN_REPLIES: dict[int, tuple[str, dict[str, Any] | None]] = {
    200: (
        "The outputs, in the request's format unless Accept names another. "
        "The headers Normserve-Device, Normserve-Plan-Digest and Server-Timing describe the run.",
        json_content(messages.OutputsJson) | {name: {"schema": FILE} for name in (NPY, SAFETENSORS, BINARY)},
    )
}
_NPY_ATTACHMENT = encode_headers(attachment("output.npy"))
_SAFETENSORS_ATTACHMENT = encode_headers(attachment("outputs.safetensors"))


def _choose_format(request: HttpRequest, request_type: str, outputs: Mapping[str, Descriptor]) -> str:
    """The reply's media type. It is the same as the request's, unless the Accept header names another."""
    fits_npy = len(outputs) == 1 and next(iter(outputs.values())).dtype.npy is not None
    return _negotiate(request.headers.get("accept") or "*/*", request_type, len(outputs), fits_npy)


@lru_cache(64)
def _negotiate(accept: str, request_type: str, output_count: int, fits_npy: bool) -> str:
    default = request_type if request_type != MULTIPART else NPY if fits_npy else SAFETENSORS
    weights = accept_weights(accept)
    served = dict.fromkeys([default, JSON, SAFETENSORS, NPY, BINARY])
    wanted = sorted((name for name in served if weights.get(name, 0) > 0), key=lambda name: -weights[name])
    if not wanted and weights.get("application/*", weights.get("*/*", 0)) > 0:
        wanted = [name for name in served if name not in weights][:1]
    if not wanted:
        raise NotAcceptable(f"Accept {quoted(accept)} names no format that is served: {', '.join(served)}")
    fits = {NPY: fits_npy, BINARY: output_count == 1}
    if chosen := next((name for name in wanted if fits.get(name, True)), None):
        return chosen
    what = "bfloat16" if output_count == 1 else f"{output_count} outputs"
    form = "npy" if wanted[0] == NPY else "A bare body"
    raise NotAcceptable(f"{form} cannot hold {what}; send Accept: {SAFETENSORS} or {JSON}")


async def run_and_reply(
    request: HttpRequest, plan: Plan, inputs: Arrays, request_type: str, options: RunOptions
) -> Reply:
    """Run the plan. The reply's format is chosen first, so that a request that cannot be answered does no work."""
    engine, context = request.engine, request.context
    job = await engine.schedule(context, plan, inputs, options)
    descriptors = job.schedule.outputs
    media_type = _choose_format(request, request_type, descriptors)
    if media_type == JSON:
        reserve_json_reply(request, descriptors)
    outputs, headers = await runs.run(request, job, options)
    if media_type == NPY:
        return Reply(npy.write(*outputs.values()), NPY, encoded=headers + _NPY_ATTACHMENT)
    if media_type == BINARY:
        ((name, output),) = outputs.items()
        described = {"normserve-shape": ",".join(map(str, output.shape)), "normserve-dtype": descriptors[name].dtype}
        return Reply([raw_bytes(np.ascontiguousarray(output))], BINARY, encoded=headers + encode_headers(described))
    if media_type == SAFETENSORS:
        return Reply(safetensors.write(outputs), SAFETENSORS, encoded=headers + _SAFETENSORS_ATTACHMENT)

    def write() -> bytes:
        tensors: dict[str, messages.OutputTensor] = {
            name: {**descriptors[name].to_json(), "data": json.write_elements(outputs[name])} for name in outputs
        }
        return dump_json(request, messages.OutputsJson(outputs=tensors, device=str(request.device)))

    text = await engine.threads.compute(context, write, sum(array.nbytes for array in outputs.values()))
    return Reply([text], JSON, encoded=headers)
