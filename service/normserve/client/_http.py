"""The transport to a server."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import numpy as np
import orjson

from normserve.client import _bodies, _fields
from normserve.client._connections import ConnectionPool, Exchange, HttpCall
from normserve.client._fields import Request
from normserve.client._retries import send
from normserve.client._route import Route
from normserve.client._transport import Json, Outputs, PlanOrId, plan_id
from normserve.codecs import safetensors
from normserve.codecs.limits import TensorLimits
from normserve.codecs.signatures import SIGNATURE_BYTES
from normserve.errors import NotFound, quoted

if TYPE_CHECKING:
    from normserve.client._model_jobs import JobRequest

_REPLY_LIMITS = TensorLimits(max_rank=64)
_SEGMENT = re.compile(r"\w[\w.-]*", re.ASCII)
_STAGE = re.compile(r"(\w+);dur=([\d.]+)", re.ASCII)


class HttpTransport:
    def __init__(self, url: str, api_key: str | None, timeout: float | None, retry_seconds: float) -> None:
        self._pool = ConnectionPool(Route(url, api_key))
        self._timeout, self._retry_seconds = timeout, retry_seconds

    def close(self) -> None:
        self._pool.close()

    def _send(self, method: str, path: str, body: _bodies.Body | None = None, accept: str = _bodies.JSON) -> Exchange:
        return send(self._pool, HttpCall(method, path, body, accept, self._timeout), self._retry_seconds)

    def _json(self, method: str, path: str, body: _bodies.Body | None = None) -> Json:
        with self._send(method, path, body) as reply:
            return orjson.loads(reply.read().data)

    def _run(self, path: str, body: _bodies.Body, device: str | None, verify: bool) -> Outputs:
        if device or verify:
            path += _query(device=device, verify="true" if verify else None)
        with self._send("POST", path, body, _bodies.SAFETENSORS) as reply:
            return _outputs(reply)

    def submit(self, step: str, operator: str, request: Request) -> Json:
        return self._json("POST", _step_path(operator, step), _bodies.form(request))

    def run(self, plan: PlanOrId, inputs: Any, device: str | None, verify: bool) -> Outputs:
        if isinstance(inputs, Mapping):
            body = _bodies.named_inputs(_fields.for_plan(inputs, lambda: self._input_dtypes(plan)))
        elif only := _bodies.only_input(inputs):
            body = only
        else:
            dtypes = self._input_dtypes(plan)
            body = _bodies.named_inputs(_fields.for_plan({_fields.only_name(dtypes): inputs}, lambda: dtypes))
        return self._run(_plan_path(plan_id(plan)) + "/run", body, device, verify)

    def _input_dtypes(self, plan: PlanOrId) -> dict[str, str]:
        described = self.plan(plan_id(plan)) if isinstance(plan, str) or "inputs" not in plan else plan
        return {name: tensor["dtype"] for name, tensor in described["inputs"].items()}

    def run_once(self, operator: str, request: Request, verify: bool) -> Outputs:
        return self._run(_step_path(operator, "run"), _bodies.form(request), None, verify)

    def model_job(self, request: "JobRequest", timeout: float | None) -> Json:
        from normserve.client._model_jobs import unpack_archive

        fields = [(name, part) for name, parts in request.fields.items() for part in parts]
        files = [("model", request.model), *((name, file) for name, each in request.files.items() for file in each)]
        accept = "application/zip" if request.output else _bodies.JSON
        call = HttpCall("POST", f"/v1/models/{request.job.name}", _bodies.file_form(fields, files), accept, timeout)
        with send(self._pool, call, self._retry_seconds) as reply:
            return unpack_archive(reply.pieces(), request.output) if request.output else orjson.loads(reply.read().data)

    def plans(self, after: str) -> Json:
        return self._json("GET", "/v1/plans" + _query(after=after))

    def plan(self, name: str) -> Json:
        return self._json("GET", _plan_path(name))

    def delete(self, name: str) -> None:
        with self._send("DELETE", _plan_path(name)) as reply:
            reply.read()

    def devices(self) -> Json:
        return self._json("GET", "/v1/devices")

    def info(self) -> Json:
        return self._json("GET", "/v1/info")


def _segment(name: str, what: str) -> str:
    if not _SEGMENT.fullmatch(name):  # Any other name could lead to another route.
        raise NotFound(f"There is no {what} {quoted(name)}")
    return name


def _plan_path(name: str) -> str:
    return "/v1/plans/" + _segment(name, "plan")


def _step_path(operator: str, step: str) -> str:
    return f"/v1/graphs/{step}" if operator == "graph" else f"/v1/operators/{_segment(operator, 'operator')}/{step}"


def _query(**values: str | None) -> str:
    text = urlencode({name: value for name, value in values.items() if value})
    return text and f"?{text}"


@lru_cache(32)
def _locate_outputs(header: bytes, body_size: int) -> list[safetensors.TensorLocation]:
    """Cached because a plan's replies repeat their header, and checking it takes a fifth of a small call's own time."""
    return safetensors.read_header(np.frombuffer(header, np.uint8), body_size, _REPLY_LIMITS)[0]


def _outputs(reply: Exchange) -> Outputs:
    body, headers = reply.read(), reply.headers
    size = safetensors.header_size(body[:SIGNATURE_BYTES].tobytes(), body.size)
    outputs = Outputs(safetensors.tensors_in(body[size:], _locate_outputs(body[:size].tobytes(), body.size)))
    outputs.device, outputs.digest = headers["normserve-device"], headers["normserve-plan-digest"]
    outputs.timing = {stage: float(ms) for stage, ms in _STAGE.findall(headers["server-timing"])}
    if "normserve-max-error" in headers:
        outputs.max_error = float(headers["normserve-max-error"])
        outputs.within_tolerance = headers["normserve-within-tolerance"] == "true"
    return outputs
