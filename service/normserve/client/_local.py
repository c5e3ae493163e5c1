"""Runs plans on the caller's own arrays, in the caller's process. `Client.run` and functions both come here.

A call views the caller's arrays as NumPy arrays (_arrays.py), gets a schedule for their shapes, and runs it. A CPU job
runs on the caller's thread, under the rules in `normserve.interrupt_safe`. A GPU job goes to the driver's thread, and
any other work to the event loop (_engine_thread.py). These modules take part:

    _shortcuts.py repeats a run of a single CPU kernel without its checks and choices;
    _teams.py and backends/cpu/openmp.py launch a kernel on PyTorch's threads while those are spinning;
    _opencl.py runs the schedule on the caller's own OpenCL queue, in a session from runtime/devices/caller_contexts.py;
    graph/layouts.py makes the NHWC form of a plan, which runs channels-last views;
    runtime/result_pool.py provides the memory for results, outside the memory budget.
"""

from collections.abc import Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from normserve.backends.buffer_pool import size_class
from normserve.client import _arrays, _fields
from normserve.client._engine_thread import EngineThread
from normserve.client._function import Function, Tensors, like_inputs, make_function, replaced
from normserve.client._shortcuts import Shortcuts
from normserve.client._teams import team_chooser
from normserve.client._transport import Outputs, PlanOrId, plan_id
from normserve.codecs import json
from normserve.engine.context import Context
from normserve.engine.lifecycle import RunOptions, RunOutcome
from normserve.engine.planning import Arrays
from normserve.engine.requests.schema import parse_selector
from normserve.errors import Invalid
from normserve.interrupt_safe import WeakKeyMap, cached_property
from normserve.runtime.devices.execution import Job
from normserve.runtime.plan import Plan
from normserve.runtime.schedule import Schedule
from normserve.tensors import as_contiguous, is_contiguous

if TYPE_CHECKING:
    from normserve.client._opencl import OpenCLRuns

_MAX_SELECTORS = 16


class LocalRuns:
    def __init__(self, thread: EngineThread) -> None:
        """Starts the engine. It closes when this object is collected, so a function keeps it open without a client."""
        thread.start(owner=self)
        self._thread, self._engine, self._results = thread, thread.engine, thread.results
        self._shortcuts: WeakKeyMap[Plan, dict[str | None, Shortcuts]] = WeakKeyMap()
        """The shortcuts that `run` has learned, by plan and device selector. A function keeps its own instead."""

    def _find(self, plan: PlanOrId) -> Plan:
        self._thread.check_open()
        name, registry = plan_id(plan), self._engine.registry
        return registry.peek(name) or self._thread.attempt(lambda _: self._thread.call(lambda: registry.get(name)))

    def function(self, plan: PlanOrId, device: str | None) -> Function:
        found, options = self._find(plan), _options(device, verify=False)
        if not isinstance(plan, str) and plan.get("digest", found.digest) != found.digest:
            raise replaced(plan_id(plan))
        shortcuts = Shortcuts(self._thread, self._results, returns_torch=True)

        def run(inputs: Tensors, out: Tensors) -> Tensors:
            if (results := shortcuts.run(inputs, out)) is not None:
                return results
            if any(map(_arrays.is_opencl, inputs.values())):
                return self._run_opencl(found, inputs, out, options, shortcuts)
            arrays = _fields.served_views(inputs)
            outputs = self._thread.attempt(
                lambda context: self.run_in_full(context, found, arrays, options, inputs, out, shortcuts)
            )
            return like_inputs(outputs, inputs, out)

        return make_function(found.graph.inputs, found.graph.outputs, run, shortcuts.run_one)

    def run(self, plan: PlanOrId, inputs: Any, out: Any, device: str | None, verify: bool) -> Outputs:
        found = self._find(plan)
        named = inputs if isinstance(inputs, Mapping) else {_fields.only_name(found.graph.inputs): inputs}
        out = _arrays.name_out(out, found.graph.outputs)
        if (by_device := self._shortcuts.get(found)) is None:
            by_device = self._shortcuts.setdefault(found, {})
        if (shortcuts := by_device.get(device)) is None:
            _options(device, verify)
            shortcuts = Shortcuts(self._thread, self._results, returns_torch=False)
            if len(by_device) < _MAX_SELECTORS:
                by_device[device] = shortcuts
        start = perf_counter()
        if not verify and (results := shortcuts.run(named, out)) is not None:
            return _timed_outputs(results, shortcuts.device, found, "kernel", start)
        if any(map(_arrays.is_opencl, named.values())):
            results = self._run_opencl(found, named, out, _options(device, verify), None)
            return _timed_outputs(results, "opencl", found, "queue", start)

        def work(context: Context) -> Outputs:
            typed = _fields.for_plan(named, lambda: {key: tensor.dtype for key, tensor in found.graph.inputs.items()})
            if (arrays := _fields.bare_arrays(typed)) is None:
                request = _fields.flat_request(typed)
                fields = json.parse(request.text, self._engine.limits)
                arrays = dict(self._engine.planner.parse_inputs(found, fields, request.arrays))
            return self.run_in_full(context, found, arrays, _options(device, verify), named, out, shortcuts)

        return self._thread.attempt(work)

    def _run_opencl(
        self, plan: Plan, inputs: Tensors, out: Tensors, options: RunOptions, shortcuts: Shortcuts | None
    ) -> dict[str, Any]:
        if options.verify:
            raise Invalid.at("verify", "wrong_type", "verify needs the data on the host; copy it there with .get()")
        if options.device not in (None, "auto", "opencl"):
            message = f"device is {options.device}, but a pyopencl Array runs on its own queue; leave device out"
            raise Invalid.at("device", "wrong_type", message)
        return self._opencl.run(plan, inputs, out, shortcuts)

    @cached_property
    def _opencl(self) -> "OpenCLRuns":
        from normserve.client._opencl import OpenCLRuns  # It imports pyopencl, which the caller has done by now.

        return OpenCLRuns(self._thread)

    def run_in_full(
        self,
        context: Context,
        plan: Plan,
        arrays: Arrays,
        options: RunOptions,
        given: Tensors,
        out: Tensors,
        shortcuts: Shortcuts | None,
    ) -> Outputs:
        """Checks everything, runs the plan as a server does, and teaches `shortcuts` the run if it can be repeated.

        `given` has the inputs as the caller passed them, and `arrays` has the same inputs as NumPy arrays.
        """
        for name, array in arrays.items():
            self._engine.limits.check_shape(name, array.shape)
        schedule = plan.schedule(arrays, keep_all=options.verify)
        results, channels_last = schedule.outputs, _arrays.runs_channels_last(arrays, plan.graph.inputs)
        views = _fields.data_views(given)
        targets = _arrays.checked_targets(out, results, channels_last, views)

        # For a channels-last run, `plan`, `arrays` and `places` (the views of `out`) now become their NHWC versions.
        places, transposed = dict(targets), list[str]()
        if channels_last and not options.verify and plan.channels_last:
            transposed = [name for name, tensor in results.items() if tensor.is_planar]
            arrays, places = _arrays.planar_to_nhwc(arrays, plan.graph.inputs), _arrays.planar_to_nhwc(targets, results)
            plan = plan.channels_last
            schedule = plan.schedule(arrays)
        inputs = {name: borrow(context, array) for name, array in arrays.items()}
        job = Job(plan, schedule, inputs, choose_team=lambda threads: team_chooser(given, threads)())
        _arrays.mark_written(out.values())
        outcome = self._run_job(context, job, options, places)

        outputs, taken = Outputs(), set(schedule.graph.sources)
        for name, value in schedule.graph.outputs.items():
            # An output may be an input, one of the plan's constants, or another output under a second name.
            array = np.array(outcome.outputs[name], copy=True if value in taken else None)
            outputs[name] = _arrays.to_nchw(array) if name in transposed else array
            taken.add(value)
        for name, array in outputs.items():
            outputs[name] = _arrays.deliver(array, targets.get(name), channels_last and results[name].is_planar)

        # A shortcut passes the caller's addresses to the kernel, so it can only repeat a run that copied no array.
        is_direct = all(name in views and np.may_share_memory(views[name], inputs[name]) for name in inputs)
        is_direct &= all(map(is_contiguous, places.values())) and channels_last == bool(transposed)
        if (
            shortcuts
            and is_direct
            and (schedule.is_one_kernel or (len(schedule.steps) == 1 and not transposed))
            and not options.verify
            and outcome.device.startswith("cpu")
            and (launches := self._engine.pool.settled_host_launches(options.device or plan.device, job))
        ):
            shortcuts.learn(job, launches[0], outcome.device, given, out, outputs)
        outputs.update(out)
        outputs.device, outputs.digest = outcome.device, outcome.digest
        outputs.timing = {stage: seconds * 1e3 for stage, seconds in outcome.seconds.items()}
        outputs.max_error, outputs.within_tolerance = outcome.max_error, outcome.within_tolerance
        return outputs

    def _run_job(self, context: Context, job: Job, options: RunOptions, places: Arrays) -> RunOutcome:
        engine = self._engine
        if not options.verify:
            job.targets = self._targets(job.schedule, job.inputs, places)
        else:
            # A server reserves the inputs' bytes with the request, and kernels may reuse that memory for results.
            # The caller's inputs must not be overwritten, so results may need that much memory in addition.
            context.reserve(job.schedule.upload_bytes, leased=True)
        if outcome := engine.run_on_this_thread(context, job, options, self._thread):
            return outcome
        # An interrupted job goes on in the background, where the CPU must not write to the caller's `out`.
        job.targets, job.choose_team = {}, None
        if not options.verify:
            context.reserve(job.schedule.upload_bytes, leased=True)
        return self._thread.call_reserved(context, lambda: engine.run(context, job, options))

    def _targets(self, schedule: Schedule, inputs: Arrays, places: Arrays) -> Arrays:
        """An array for each result that a kernel computes: the caller's `out` if that is safe, or else a new one."""
        wanted = {schedule.graph.outputs[name]: array for name, array in places.items() if is_contiguous(array)}
        targets = {}
        for value, nbytes, overwrites in (output for step in schedule.steps for output in step.outputs):
            if (array := wanted.get(value)) is not None and all(
                name == overwrites for name, source in inputs.items() if np.may_share_memory(array, source)
            ):
                targets[value] = array
            elif value in schedule.downloads:
                memory, offset, _ = self._results.take(size_class(nbytes))
                tensor = schedule.graph.descriptors[value]
                targets[value] = np.ndarray(tensor.shape, tensor.dtype.numpy, memory, offset)
        return targets


def _timed_outputs(results: Tensors, device: str, plan: Plan, stage: str, start: float) -> Outputs:
    """The outputs of a run that had only one stage."""
    outputs = Outputs(results)
    outputs.timing = {
        "queue": 0.0,
        "upload": 0.0,
        "kernel": 0.0,
        "download": 0.0,
        stage: (perf_counter() - start) * 1e3,
    }
    outputs.device, outputs.digest = device, plan.digest
    return outputs


def _options(device: str | None, verify: bool) -> RunOptions:
    return RunOptions(parse_selector(device) if device else None, verify)


def borrow(context: Context, array: np.ndarray) -> np.ndarray:
    """A read-only view of the caller's array, so that no kernel overwrites it, or a copy if it is not contiguous."""
    view = array.view()
    view.flags.writeable = False
    return as_contiguous(view, context.reserve)
