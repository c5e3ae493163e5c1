"""The transport to a server."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

import httpx
import numpy as np
import orjson

from normserve.client import _bodies, _fields
from normserve.client._fields import Request
from normserve.client._retries import exchange
from normserve.client._transport import Json, Outputs, PlanOrId, plan_id
from normserve.codecs import safetensors
from normserve.codecs.limits import TensorLimits
from normserve.errors import NotFound, quoted

if TYPE_CHECKING:
    from normserve.client._model_jobs import JobRequest

_REPLY_LIMITS = TensorLimits(max_rank=64)


class HttpTransport:
    def __init__(self, url: str, api_key: str | None, timeout: float | None, retry_seconds: float) -> None:
        # httpx would repeat a key with a line break in its error, and a key that is read from a file ends in one.
        key = (api_key or "").strip().removeprefix("\ufeff")
        if not key.isprintable():
            raise ValueError("api_key must be one line of text")
        self._http = httpx.Client(
            base_url=url if "://" in url else f"http://{url}",
            headers={b"authorization": f"Bearer {key}".encode()} if key else None,
            timeout=timeout,
        )
        self._retry_seconds = retry_seconds

    def close(self) -> None:
        self._http.close()

    def _send(self, method: str, path: str, **arguments: Any) -> AbstractContextManager[httpx.Response]:
        return exchange(self._http, self._http.build_request(method, path, **arguments), self._retry_seconds)

    def _json(self, method: str, path: str, **arguments: Any) -> Json:
        with self._send(method, path, **arguments) as response:
            return orjson.loads(response.read())

    def _run(self, path: str, body: _bodies.Body, **query: str | bool | None) -> Outputs:
        headers = body.headers | {"accept": _bodies.SAFETENSORS, "accept-encoding": "identity"}
        params = {name: value for name, value in query.items() if value} or None
        with self._send("POST", path, content=body, headers=headers, params=params) as response:
            return _outputs(response)

    def submit(self, step: str, operator: str, request: Request) -> Json:
        body = _bodies.form(request)
        return self._json("POST", _step_path(operator, step), content=body, headers=body.headers)

    def run(self, plan: PlanOrId, inputs: Any, device: str | None, verify: bool) -> Outputs:
        if isinstance(inputs, Mapping):
            body = _bodies.named_inputs(_fields.for_plan(inputs, lambda: self._input_dtypes(plan)))
        elif only := _bodies.only_input(inputs):
            body = only
        else:
            dtypes = self._input_dtypes(plan)
            body = _bodies.named_inputs(_fields.for_plan({_fields.only_name(dtypes): inputs}, lambda: dtypes))
        return self._run(_plan_path(plan_id(plan)) + "/run", body, device=device, verify=verify)

    def _input_dtypes(self, plan: PlanOrId) -> dict[str, str]:
        described = self.plan(plan_id(plan)) if isinstance(plan, str) or "inputs" not in plan else plan
        return {name: tensor["dtype"] for name, tensor in described["inputs"].items()}

    def run_once(self, operator: str, request: Request, verify: bool) -> Outputs:
        return self._run(_step_path(operator, "run"), _bodies.form(request), verify=verify)

    def model_job(self, request: "JobRequest", timeout: float | None) -> Json:
        from normserve.client._model_jobs import publish_archive

        path = f"/v1/models/{request.job.name}"
        with ExitStack() as stack:
            files = [("model", request.model), *((name, file) for name, each in request.files.items() for file in each)]
            parts: list[Any] = [(name, (None, part)) for name, each in request.fields.items() for part in each]
            parts += [(name, (ascii(file.name)[1:-1], stack.enter_context(file.open("rb")))) for name, file in files]
            if request.output is None:
                return self._json("POST", path, files=parts, headers={"accept": _bodies.JSON}, timeout=timeout)
            with self._send("POST", path, files=parts, headers={"accept": "application/zip"}, timeout=timeout) as reply:
                return publish_archive(reply.iter_bytes(), request.output)

    def plans(self, after: str) -> Json:
        return self._json("GET", "/v1/plans", params={"after": after} if after else None)

    def plan(self, name: str) -> Json:
        return self._json("GET", _plan_path(name))

    def delete(self, name: str) -> None:
        with self._send("DELETE", _plan_path(name)) as response:
            response.read()

    def devices(self) -> Json:
        return self._json("GET", "/v1/devices")

    def info(self) -> Json:
        return self._json("GET", "/v1/info")


def _segment(name: str, what: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):  # any other could lead to another route
        raise NotFound(f"There is no {what} {quoted(name)}")
    return name


def _plan_path(name: str) -> str:
    return "/v1/plans/" + _segment(name, "plan")


def _step_path(operator: str, step: str) -> str:
    return f"/v1/graphs/{step}" if operator == "graph" else f"/v1/operators/{_segment(operator, 'operator')}/{step}"


def _receive(response: httpx.Response) -> np.ndarray:
    """The body in the memory that the outputs will keep."""
    if "content-length" not in response.headers or "content-encoding" in response.headers:  # a proxy's doing
        return np.frombuffer(bytearray(response.read()), np.uint8)
    buffer = np.empty(int(response.headers["content-length"]), np.uint8)
    rest = buffer.data
    for chunk in response.iter_raw():
        rest[: len(chunk)] = chunk
        rest = rest[len(chunk) :]
    return buffer


def _outputs(response: httpx.Response) -> Outputs:
    outputs = Outputs(safetensors.read(_receive(response), _REPLY_LIMITS)[0])
    headers = response.headers
    outputs.device, outputs.digest = headers["normserve-device"], headers["normserve-plan-digest"]
    outputs.timing = {stage: float(ms) for stage, ms in re.findall(r"(\w+);dur=([\d.]+)", headers["server-timing"])}
    if "normserve-max-error" in headers:
        outputs.max_error = float(headers["normserve-max-error"])
        outputs.within_tolerance = headers["normserve-within-tolerance"] == "true"
    return outputs
