"""The transport to an engine in the caller's process.

Runs and the parsing of requests happen on the caller's thread. All else goes to an event loop on a thread of its own.
"""

import asyncio
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import orjson

from normserve.client import _fields
from normserve.client._fields import Request
from normserve.client._transport import Json, Outputs, PlanOrId, plan_id
from normserve.codecs import json
from normserve.engine import startup
from normserve.engine.context import Context, deadline_passed
from normserve.engine.lifecycle import MAX_PAGE, Engine, RunOptions
from normserve.engine.planning import Arrays
from normserve.engine.requests.schema import no_such_operator, parse_selector
from normserve.engine.settings import EngineSettings
from normserve.errors import Busy, Unavailable
from normserve.operators import OPERATORS
from normserve.operators.base import Operator
from normserve.runtime.plan import Plan
from normserve.tensors import as_contiguous
from normserve.validation import Wording, validated

if TYPE_CHECKING:
    from normserve.client._model_jobs import JobRequest

T = TypeVar("T")

_BUSY_PAUSE = 0.005
_START_SECONDS = 600


class InProcessTransport:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._engine = engine = Engine(_parse_settings(settings))
        self._process, self._loop = os.getpid(), asyncio.new_event_loop()
        self._model_turn = threading.Lock()
        threading.Thread(target=_run_loop, args=(self._loop, engine), name="normserve", daemon=True).start()
        # This also runs at exit, so that no driver is unloaded while a thread still compiles in it.
        self._close = weakref.finalize(self, _shut_down, engine, self._loop, self._process)
        try:
            self._wait(lambda: startup.start(engine), _START_SECONDS)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._close()

    def _check_open(self) -> None:
        if not self._close.alive:
            raise Unavailable("This client is closed")
        if os.getpid() != self._process:
            raise Unavailable("An engine's threads do not survive a fork; call Client.in_process in the child")

    def _wait(self, start: Callable[[], Coroutine[Any, Any, T]], seconds: float | None = None) -> T:
        """Run a coroutine on the engine's loop."""
        self._check_open()
        seconds = seconds or self._engine.settings.request_seconds
        future = asyncio.run_coroutine_threadsafe(start(), self._loop)
        try:
            return future.result(min(seconds, threading.TIMEOUT_MAX))
        except TimeoutError:
            raise deadline_passed(seconds) from None
        except CancelledError:
            raise Unavailable("This client is closed") from None
        finally:
            future.cancel()

    def _attempt(self, work: Callable[[Context], T]) -> T:
        """While other threads fill the memory budget, try again until the deadline, as the HTTP client does."""
        self._check_open()
        context = self._engine.context()
        while True:
            try:
                with context.reservation:
                    return work(context)
            except Busy:
                if time.monotonic() + _BUSY_PAUSE > context.deadline:
                    raise
            time.sleep(_BUSY_PAUSE)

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
                return self._wait(lambda: engine.compare(context, parsed))
            kind = None if operator == "graph" else _operator(operator)
            if step == "configure":
                engine.registry.check_writable()
            proposal = engine.planner.propose(context, kind, *self._unpack(context, request))
            if step == "validate":
                return self._wait(lambda: engine.validate(context, proposal))
            return self._wait(lambda: engine.configure(context, proposal))[0]

        return _as_json(self._attempt(work))

    def run(self, plan: PlanOrId, inputs: Any, device: str | None, verify: bool) -> Outputs:
        options, registry = RunOptions(parse_selector(device) if device else None, verify), self._engine.registry

        def work(context: Context) -> Outputs:
            name = plan_id(plan)
            found = registry.peek(name) or self._wait(lambda: registry.get(name))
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
        outcome = self._engine.run_blocking(context, plan, inputs, options)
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

        self._check_open()
        options = request.job.options.from_form(request.fields, request.files)
        limits = UploadLimits(timeout or math.inf, self._engine.settings.memory_budget, lambda: not self._close.alive)
        with self._model_turn:
            try:
                report = request.job.serve(request.model, request.output, options, limits)
            finally:
                self._check_open()
        return orjson.loads(report.to_json())

    def plans(self, after: str) -> Json:
        return _as_json(self._wait(lambda: self._engine.list_plans(MAX_PAGE, after)))

    def plan(self, name: str) -> Json:
        engine = self._engine
        plan = self._wait(lambda: engine.registry.get(name))
        return _as_json(self._attempt(lambda context: self._wait(lambda: engine.describe(context, plan, name))))

    def delete(self, name: str) -> None:
        self._wait(lambda: self._engine.registry.delete(name))

    def devices(self) -> Json:
        return _as_json(self._wait(self._engine.list_devices))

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


def _run_loop(loop: asyncio.AbstractEventLoop, engine: Engine) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # leaving it cancels what is under way, and closes the loop
        watch = loop.create_task(engine.registry.watch())
        loop.run_forever()
        watch.cancel()


def _shut_down(engine: Engine, loop: asyncio.AbstractEventLoop, process: int) -> None:
    if os.getpid() == process:
        engine.close()
        loop.call_soon_threadsafe(loop.stop)
