"""The Python client: arrays in and out. docs/client.md describes it."""

from os import PathLike
from typing import Any, Self

from normserve.client import _fields
from normserve.client._function import Function
from normserve.client._http import HttpTransport
from normserve.client._remote import RemoteRuns
from normserve.client._transport import Json, Outputs, PlanOrId, Runs, Transport, plan_id

__all__ = ["Client", "Function", "Outputs"]

_Path = str | PathLike[str]


def _request(operator: str, fields: Json) -> _fields.Request:
    return _fields.graph_request(fields) if operator == "graph" else _fields.flat_request(fields, operator)


class Client:
    """A connection pool to one server, or with `in_process` an engine. Threads may share it.

    An `operator` is an operator's name or "graph", and `fields` are those of its JSON request, with arrays as tensors.
    A `plan` is an id, or what `configure` returned.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = 60,
        retry_seconds: float = 30,
    ) -> None:
        transport = HttpTransport(url, api_key, timeout, retry_seconds)
        self._transport: Transport = transport
        self._runs: Runs = RemoteRuns(transport)

    @classmethod
    def in_process(cls, **settings: Any) -> Self:
        """A client with an engine of its own in this process. `settings` are the engine's, such as `threads`."""
        from normserve.client._in_process import InProcessTransport  # a client of a server does without the kernels

        client, transport = cls.__new__(cls), InProcessTransport(settings)
        client._transport, client._runs = transport, transport.runs
        return client

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def validate(self, operator: str, /, **fields: Any) -> Json:
        """The verdict, with every broken rule. Only a missing, unknown or mistyped field raises."""
        return self._transport.submit("validate", operator, _request(operator, fields))

    def configure(self, operator: str, /, **fields: Any) -> Json:
        """Store a plan, in which tensors with data are bound and the others are left open."""
        return self._transport.submit("configure", operator, _request(operator, fields))

    def function(self, plan: PlanOrId, *, device: str | None = None) -> Function:
        """The plan as a callable, which checks each shape only once: `y = function(x)`, or `function(x, out=x)`.

        It takes the only open tensor by position or the open tensors by name, and returns the only output or a dict.
        """
        return self._runs.function(plan, device)

    def run(
        self, plan: PlanOrId, inputs: Any, *, out: Any = None, device: str | None = None, verify: bool = False
    ) -> Outputs:
        """Run a plan on its open tensors by name, or on the only one. `out` is an array to write to, or a dict."""
        return self._runs.run(plan, inputs, out, device, verify)

    def run_once(self, operator: str, /, *, verify: bool = False, **fields: Any) -> Outputs:
        """Validate, configure and run in one call, which stores nothing."""
        return self._transport.run_once(operator, _request(operator, fields), verify)

    def compare(self, operator: str, /, **fields: Any) -> Json:
        """Grade a result of your own, given under the output's name."""
        return self._transport.submit("compare", operator, _request(operator, fields))

    def configure_model(
        self,
        model: _Path,
        *,
        prefix: str | None = None,
        replace: bool = False,
        device: str | None = None,
        sample: Any = None,
        timeout: float | None = 660,
    ) -> Json:
        """Store a plan for each norm of an ONNX model, or one for an image model's preprocessor config."""
        options = {"prefix": prefix, "replace": replace, "device": device, "sample": sample}
        return self._model_job("configure", model, None, timeout, options)

    def fold(self, model: _Path, output: _Path | None = None, *, timeout: float | None = 660, **options: Any) -> Json:
        """Fold batch normalization out of a model file, and give the report. With no `output` it is a dry run."""
        return self._model_job("fold", model, output, timeout, options if output else options | {"dry_run": True})

    def inspect(self, model: _Path, *, timeout: float | None = 660, **options: Any) -> Json:
        """The report on an ONNX model's norms, and on what float16 does to each.

        Here and in `fold` and `repair`, `report="FILE.html"` also writes the report as a page.
        """
        return self._model_job("inspect", model, None, timeout, options)

    def repair(self, model: _Path, output: _Path | None = None, *, timeout: float | None = 660, **options: Any) -> Json:
        """Rewrite the norms that are not safe in float16, and give the report. With no `output` it is a dry run."""
        return self._model_job("repair", model, output, timeout, options if output else options | {"dry_run": True})

    def _model_job(self, name: str, model: _Path, output: _Path | None, timeout: float | None, options: Json) -> Json:
        from normserve.client._model_jobs import run_job  # Other callers skip this slow import.

        return run_job(lambda request: self._transport.model_job(request, timeout), name, model, output, options)

    def plans(self) -> list[Json]:
        pages = [self._transport.plans("")]
        while after := pages[-1]["next"]:
            pages.append(self._transport.plans(after))
        return [plan for page in pages for plan in page["items"]]

    def plan(self, plan: PlanOrId) -> Json:
        return self._transport.plan(plan_id(plan))

    def delete(self, plan: PlanOrId) -> None:
        self._transport.delete(plan_id(plan))

    def devices(self) -> list[Json]:
        return self._transport.devices()["items"]

    def info(self) -> Json:
        """The version and the limits."""
        return self._transport.info()
