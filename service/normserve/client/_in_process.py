"""The transport to an engine in the caller's process.

Requests are parsed on the caller's thread, and CPU runs happen there too. Everything else goes to the engine's own
threads, where Ctrl-C cannot leave it half done.
"""

import math
import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import orjson

from normserve.client._engine_thread import EngineThread
from normserve.client._fields import Request
from normserve.client._local import LocalRuns, borrow
from normserve.client._transport import Json, Outputs
from normserve.codecs import json
from normserve.engine.context import Context
from normserve.engine.lifecycle import MAX_PAGE, RunOptions
from normserve.engine.model_plans import propose_model, store_model
from normserve.engine.planning import Arrays
from normserve.engine.requests.schema import no_such_operator
from normserve.engine.settings import EngineSettings
from normserve.models.job import UploadLimits
from normserve.models.plans.job import CONFIGURE, ModelNorms
from normserve.operators import OPERATORS
from normserve.operators.base import Operator
from normserve.validation import Wording, validated

if TYPE_CHECKING:
    from normserve.client._model_jobs import JobRequest


class InProcessTransport:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._thread = EngineThread(_parse_settings(settings))
        self.runs = LocalRuns(self._thread)
        self._engine, self._model_turn = self._thread.engine, threading.Lock()
        self._attempt, self._on_loop = self._thread.attempt, self._thread.call_reserved

    def close(self) -> None:
        self._thread.close()

    def _unpack(self, context: Context, request: Request) -> tuple[object, Arrays]:
        for name, array in request.arrays.items():
            self._engine.limits.check_shape(name, array.shape)
        arrays = {name: borrow(context, array) for name, array in request.arrays.items()}
        return json.parse(request.text, self._engine.limits), arrays

    def submit(self, step: str, operator: str, request: Request) -> Json:
        engine = self._engine

        def work(context: Context) -> Mapping[str, object]:
            if step == "compare":
                parsed = engine.planner.parse_comparison(context, _operator(operator), *self._unpack(context, request))
                return self._on_loop(context, lambda: engine.compare(context, parsed))
            kind = None if operator == "graph" else _operator(operator)
            if step == "configure":
                engine.registry.check_writable()
            proposal = engine.planner.propose(context, kind, *self._unpack(context, request))
            if step == "validate":
                return self._on_loop(context, lambda: engine.validate(context, proposal))
            # Compiling is a step of its own, so that an interrupt during that long wait stores nothing.
            self._on_loop(context, lambda: engine.compile(proposal))
            return self._on_loop(context, lambda: engine.configure(context, proposal), changes_plans=True)[0]

        return _as_json(self._attempt(work))

    def run_once(self, operator: str, request: Request, verify: bool) -> Outputs:
        kind = None if operator == "graph" else _operator(operator)

        def work(context: Context) -> Outputs:
            plan, inputs = self._engine.planner.plan_one_run(context, kind, *self._unpack(context, request))
            return self.runs.run_in_full(context, plan, inputs, RunOptions(verify=verify), {}, {}, None)

        return self._attempt(work)

    def model_job(self, request: "JobRequest", timeout: float | None) -> Json:
        self._thread.check_open()
        if request.job is CONFIGURE:
            self._engine.registry.check_writable()
        options = request.job.options.from_form(request.fields, request.files)
        limits = UploadLimits(timeout or math.inf, self._engine.settings.memory_budget, lambda: self._thread.closed)
        with self._model_turn:
            try:
                report = request.job.serve(request.model, request.output, options, limits)
            finally:
                self._thread.check_open()
        return self._store_norms(report) if request.job is CONFIGURE else orjson.loads(report.to_json())

    def _store_norms(self, norms: ModelNorms) -> Json:
        engine = self._engine

        def work(context: Context) -> Mapping[str, object]:
            model = propose_model(engine, context, norms)
            for _, proposal in model.plans:  # As in `submit`, an interrupt during a compile stores nothing.
                self._on_loop(context, partial(engine.compile, proposal))
            return self._on_loop(context, lambda: store_model(engine, context, model), changes_plans=True)[0]

        return _as_json(self._attempt(work))

    def plans(self, after: str) -> Json:
        return _as_json(self._thread.call(lambda: self._engine.list_plans(MAX_PAGE, after)))

    def plan(self, name: str) -> Json:
        engine = self._engine
        plan = self._thread.call(lambda: engine.registry.get(name))

        def work(context: Context) -> Mapping[str, object]:
            return self._on_loop(context, lambda: engine.describe(context, plan, name))

        return _as_json(self._attempt(work))

    def delete(self, name: str) -> None:
        self._thread.call(lambda: self._engine.registry.delete(name), changes_plans=True)

    def devices(self) -> Json:
        return _as_json(self._thread.call(self._engine.list_devices))

    def info(self) -> Json:
        return _as_json(self._engine.info())


def _parse_settings(given: Mapping[str, Any]) -> EngineSettings:
    wording = Wording("engine setting", bad_value_code="wrong_type")
    return validated(EngineSettings, {name: value for name, value in given.items() if value is not None}, wording)


def _operator(name: str) -> type[Operator]:
    if name not in OPERATORS:
        raise no_such_operator(name)
    return OPERATORS[name]


def _as_json(description: Mapping[str, object]) -> Json:
    """Plain lists, dicts and strings, as a server's reply has, and none that the engine still holds."""
    return orjson.loads(orjson.dumps(description))
