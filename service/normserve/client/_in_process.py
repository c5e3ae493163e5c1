"""The transport to an engine in the caller's process.

Requests are parsed on the caller's thread, and CPU runs happen there too. Everything else goes to the engine's own
threads, where Ctrl-C cannot leave it half done.
"""

import asyncio
import contextvars
import math
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import orjson

from normserve.client import _fields
from normserve.client._engine_thread import EngineThread
from normserve.client._fields import Request
from normserve.client._transport import Json, Outputs, PlanOrId, plan_id
from normserve.codecs import json
from normserve.engine.context import Context
from normserve.engine.lifecycle import MAX_PAGE, RunOptions
from normserve.engine.planning import Arrays
from normserve.engine.requests.schema import no_such_operator, parse_selector
from normserve.engine.settings import EngineSettings
from normserve.errors import Busy
from normserve.operators import OPERATORS
from normserve.operators.base import Operator
from normserve.runtime.devices.execution import Job
from normserve.runtime.plan import Plan
from normserve.tensors import as_contiguous
from normserve.validation import Wording, validated

if TYPE_CHECKING:
    from normserve.client._model_jobs import JobRequest

T = TypeVar("T")

_BUSY_PAUSE = 0.005


class InProcessTransport:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._thread = EngineThread(_parse_settings(settings))
        self._thread.start(owner=self)
        self._engine, self._model_turn = self._thread.engine, threading.Lock()

    def close(self) -> None:
        self._thread.close()

    def _on_loop(self, context: Context, start: Callable[[], Awaitable[T]], changes_plans: bool = False) -> T:
        """Run a coroutine on the engine's loop. It holds the reservation too, since it may outlast the wait."""

        async def reserved() -> T:
            with context.reservation:
                return await start()

        return self._thread.call(reserved, changes_plans=changes_plans)

    def _attempt(self, work: Callable[[Context], T]) -> T:
        """While other threads fill the memory budget, try again until the deadline, as the HTTP client does."""
        self._thread.check_open()
        context = self._engine.context()
        while True:
            try:
                # In a copy of the context variables, so that an interrupt cannot leave `np.errstate` changed.
                return contextvars.copy_context().run(context.reservation.hold_during, work, context)
            except Busy:
                if time.monotonic() + _BUSY_PAUSE > context.deadline:
                    raise
            self._thread.call(self._pause)

    async def _pause(self) -> None:
        self._engine.registry.cache.settle()  # in case an interrupt stopped a plan that died from asking for this
        await asyncio.sleep(_BUSY_PAUSE)

    def _borrow(self, context: Context, arrays: Arrays) -> Arrays:
        """The caller's arrays as the engine may use them. It writes to none that is read-only."""
        borrowed = {}
        for name, array in arrays.items():
            self._engine.limits.check_shape(name, array.shape)
            view = array.view()
            view.flags.writeable = False
            borrowed[name] = as_contiguous(view, context.reserve)
        return borrowed

    def _unpack(self, context: Context, request: Request) -> tuple[object, Arrays]:
        return json.parse(request.text, self._engine.limits), self._borrow(context, request.arrays)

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

    def run(self, plan: PlanOrId, inputs: Any, device: str | None, verify: bool) -> Outputs:
        options, registry = RunOptions(parse_selector(device) if device else None, verify), self._engine.registry

        def work(context: Context) -> Outputs:
            name = plan_id(plan)
            found = registry.peek(name) or self._thread.call(lambda: registry.get(name))
            named = inputs if isinstance(inputs, Mapping) else {_fields.only_name(found.graph.inputs): inputs}
            named = _fields.for_plan(named, lambda: {key: tensor.dtype for key, tensor in found.graph.inputs.items()})
            if (arrays := _fields.bare_arrays(named)) is not None:
                return self._run(context, found, self._borrow(context, arrays), options)
            given = self._unpack(context, _fields.flat_request(named))
            return self._run(context, found, self._engine.planner.parse_inputs(found, *given), options)

        return self._attempt(work)

    def run_once(self, operator: str, request: Request, verify: bool) -> Outputs:
        kind = None if operator == "graph" else _operator(operator)

        def work(context: Context) -> Outputs:
            plan, inputs = self._engine.planner.plan_one_run(context, kind, *self._unpack(context, request))
            return self._run(context, plan, inputs, RunOptions(verify=verify))

        return self._attempt(work)

    def _run(self, context: Context, plan: Plan, inputs: Arrays, options: RunOptions) -> Outputs:
        engine, job = self._engine, Job(plan, plan.schedule(inputs, keep_all=options.verify), inputs)
        # No body was reserved, and an output that would have taken a read-only input's memory needs its own.
        context.reserve(job.schedule.upload_bytes, leased=True)
        outcome = engine.run_on_this_thread(context, job, options, self._thread.call)
        outcome = outcome or self._on_loop(context, lambda: engine.run(context, job, options))
        outputs, graph = Outputs(), plan.optimized
        taken = set(graph.sources)
        for name, value in graph.outputs.items():
            # An output may be an input, one of the plan's constants, or another output under a second name.
            outputs[name] = np.array(outcome.outputs[name], copy=True if value in taken else None)
            taken.add(value)
        outputs.device, outputs.digest = outcome.device, outcome.digest
        outputs.timing = {stage: seconds * 1e3 for stage, seconds in outcome.seconds.items()}
        outputs.max_error, outputs.within_tolerance = outcome.max_error, outcome.within_tolerance
        return outputs

    def model_job(self, request: "JobRequest", timeout: float | None) -> Json:
        from normserve.models.job import UploadLimits

        self._thread.check_open()
        options = request.job.options.from_form(request.fields, request.files)
        limits = UploadLimits(timeout or math.inf, self._engine.settings.memory_budget, lambda: self._thread.closed)
        with self._model_turn:
            try:
                report = request.job.serve(request.model, request.output, options, limits)
            finally:
                self._thread.check_open()
        return orjson.loads(report.to_json())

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
