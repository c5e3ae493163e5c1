"""Runs a plan on `pyopencl.array.Array`s, on their own context and queue, with no host copy and no wait.

This code runs on the caller's thread, under the rules in `normserve.interrupt_safe`. Compiling happens on the engine's.
"""

import contextvars
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Any, cast

import numpy as np

from normserve.backends import opencl
from normserve.backends.base import DeviceFault, OutOfDeviceMemory
from normserve.backends.buffer_pool import BufferPool
from normserve.backends.opencl import queues
from normserve.backends.opencl.device import OpenCLLaunch
from normserve.backends.opencl.errors import translated
from normserve.backends.opencl.queues import BufferSpan, Commands
from normserve.client import _arrays, _fields
from normserve.client._engine_thread import EngineThread
from normserve.client._function import Tensors
from normserve.client._opencl_shortcuts import QueueShortcuts
from normserve.client._shortcuts import Shortcuts
from normserve.errors import Invalid
from normserve.interrupt_safe import WeakKeyMap, put_bounded
from normserve.runtime.devices.caller_contexts import as_error
from normserve.runtime.devices.execution import Job
from normserve.runtime.devices.session import Session
from normserve.runtime.plan import Plan
from normserve.runtime.schedule import Schedule
from normserve.tensors import raw_bytes

_MAX_PREPARED = 256
_MAX_IDLE_TEMPORARY_BYTES = 2**30


@dataclass(frozen=True)
class _Prepared:
    """What the checks and choices came to, for one set of shapes, strides and dtypes."""

    schedule: Schedule
    launches: list[OpenCLLaunch]
    channels_last: bool
    """Whether `schedule` is that of `Plan.channels_last`."""
    transposed: frozenset[str]
    """The outputs that the schedule then computes in NHWC, and that the caller gets as NCHW views."""
    constants: dict[str, Any]
    """The plan's constants and coefficients that have been uploaded to this context."""


@dataclass
class _PlanState:
    prepared: dict[Hashable, _Prepared] = field(default_factory=dict)
    constants: dict[bool, dict[str, Any]] = field(default_factory=dict)


@dataclass
class _ContextState:
    """What we keep in one of the caller's contexts, for as long as its session lasts."""

    temporaries: queues.Temporaries = field(default_factory=lambda: BufferPool(_MAX_IDLE_TEMPORARY_BYTES))
    plans: WeakKeyMap[Plan, _PlanState] = field(default_factory=WeakKeyMap)


class OpenCLRuns:
    def __init__(self, thread: EngineThread) -> None:
        self._thread, self._contexts = thread, thread.engine.caller_contexts
        self._states: WeakKeyMap[Session, _ContextState] = WeakKeyMap()
        self._lock = threading.Lock()

    def run(self, plan: Plan, inputs: Tensors, out: Tensors, shortcuts: Shortcuts | None) -> dict[str, Any]:
        """At least one input is an `Array`. Any other is in the host's memory, as parameters must be."""
        self._thread.check_open()
        arrays = {name: value for name, value in inputs.items() if _arrays.is_opencl(value)}
        on_host = _fields.served_views({name: value for name, value in inputs.items() if name not in arrays})
        first = _check_places(arrays, out)
        queue = first.queue
        context_key = queue.context.int_ptr, queue.device.int_ptr
        key = _signatures(arrays), _signatures(on_host), _signatures(out)

        session = self._contexts.sessions.get(context_key)
        state = self._states.get(session) if session else None
        known = state.plans.get(plan) if state else None
        if not (state and known and (prepared := known.prepared.get(key))):
            state, prepared = self._prepare(plan, arrays, on_host, out, queue, context_key, key)
        if prepared.channels_last:
            on_host = _arrays.planar_to_nhwc(on_host, plan.graph.inputs)
            plan = cast(Plan, plan.channels_last)
        try:
            with translated("queue a run"):
                aliases = _aliases(arrays, out, plan) if out else {}
                after = [event for array in (*arrays.values(), *out.values()) for event in array.events]
                commands = Commands(queue, first.allocator, after, state.temporaries)
                job = Job(plan, prepared.schedule, on_host)
                results = _enqueue(commands, queue.context, job, prepared, arrays, out, aliases)
        except (DeviceFault, OutOfDeviceMemory) as failure:
            raise as_error(failure) from None
        if (
            shortcuts
            and prepared.schedule.is_one_kernel
            and len(inputs) == 1
            and not prepared.launches[0].scratch_bytes
        ):
            (step,), (result,) = prepared.schedule.steps, results.values()
            table = prepared.constants.get(f"coefficients of {step.node.name}")
            shortcuts.on_queues = shortcuts.on_queues or QueueShortcuts()
            shortcuts.on_queues.learn(
                first, result, bool(out), prepared.launches[0], table, bool(step.outputs[0].overwrites)
            )
        return results

    def _prepare(
        self,
        plan: Plan,
        arrays: Tensors,
        on_host: Tensors,
        out: Tensors,
        queue: Any,
        context_key: Hashable,
        key: Hashable,
    ) -> tuple[_ContextState, _Prepared]:
        # These stand-ins have the arrays' shapes and dtypes, which is all that a schedule needs.
        shapes = _fields.served_views(
            {name: np.broadcast_to(np.zeros((), x.dtype), x.shape) for name, x in arrays.items()}
        )
        shapes |= on_host
        schedule = plan.schedule(shapes)
        if needed := [name for name in arrays if name in schedule.host_inputs]:
            advice = "kernels read coefficients that the host derives from it, so bind it or pass a NumPy array"
            raise _arrays.refusal(needed[0], arrays[needed[0]], advice)
        twin = plan.channels_last if _arrays.runs_channels_last(arrays, plan.graph.inputs) else None
        for name, array in arrays.items():
            moved = twin and plan.graph.inputs[name].is_planar
            if not array.dtype.isnative or not (_arrays.to_nhwc(array) if moved else array).flags.c_contiguous:
                order = "channels last, as the first input is" if moved else "contiguous in C order"
                message = f"{name} must be {order} for this plan, and in the machine's byte order"
                raise Invalid.at(name, "layout_mismatch", message)
        for name, array in out.items():
            _arrays.check_form(_arrays.out_field(name, schedule.outputs), array, schedule.outputs[name], bool(twin))
        transposed = frozenset(name for name, tensor in schedule.outputs.items() if twin and tensor.is_planar)
        if twin:
            schedule = twin.schedule(_arrays.planar_to_nhwc(shapes, plan.graph.inputs))

        open_device = partial(opencl.open_in_context, queue.context, queue.device)
        session, launches = self._thread.call(lambda: self._contexts.launches(context_key, open_device, schedule))
        state = self._states.setdefault(session, _ContextState())
        known = state.plans.setdefault(plan, _PlanState())
        constants = known.constants.setdefault(bool(twin), {})
        prepared = _Prepared(schedule, cast("list[OpenCLLaunch]", launches), bool(twin), transposed, constants)
        with self._lock:
            put_bounded(known.prepared, key, prepared, _MAX_PREPARED)
        return state, prepared


def _signatures(arrays: Tensors) -> Hashable:
    return tuple([(name, array.shape, array.strides, array.dtype) for name, array in arrays.items()])


def _check_places(arrays: Tensors, out: Tensors) -> Any:
    """Checks that all the arrays are in buffers of one context. Returns the first, whose queue the run uses."""
    first_name, first = next(iter(arrays.items()))
    if first.queue is None:
        raise _arrays.refusal(first_name, first, "give it one with .with_queue(queue)", " with no queue")
    for name, array in (*arrays.items(), *(("out", array) for array in out.values())):
        if not _arrays.is_opencl(array):
            raise _arrays.refusal(name, array, f"it must be a pyopencl Array, as {first_name} is")
        if array is not first and array.context != first.context:
            raise _arrays.refusal(name, array, f"it must be in the context of {first_name}", " of another context")
        if not queues.is_in_a_buffer(array):
            raise _arrays.refusal(name, array, "allocate it in a Buffer", " in shared virtual memory")
    return first


def _aliases(arrays: Tensors, out: Tensors, plan: Plan) -> dict[str, list[str]]:
    """For each array of `out`, the inputs that it lies exactly on. Raises `Invalid` if it may not be written."""
    sources = {name: BufferSpan.of(array) for name, array in arrays.items() if array.size}
    targets = {name: BufferSpan.of(array) for name, array in out.items() if array.size}
    field_of = partial(_arrays.out_field, outputs=plan.graph.outputs)
    for name, target in targets.items():
        if queues.is_read_only(out[name]):
            raise Invalid.at(field_of(name), "read_only", f"{field_of(name)} is read-only")
        for source, span in sources.items():
            if span != target and span.overlaps(target):
                raise _arrays.overlap(field_of(name), f"part of {source}")
    for one, other in combinations(targets, 2):
        if targets[one].overlaps(targets[other]):
            raise _arrays.overlap(field_of(one), field_of(other))
    return {name: [source for source, span in sources.items() if span == target] for name, target in targets.items()}


def _enqueue(
    commands: Commands,
    context: Any,
    job: Job,
    prepared: _Prepared,
    arrays: Tensors,
    out: Tensors,
    aliases: Mapping[str, list[str]],
) -> dict[str, Any]:
    schedule, graph = job.schedule, job.schedule.graph
    # This runs in a copy of the context variables, so that an interrupt cannot leave `np.errstate` changed.
    on_host, derived = contextvars.copy_context().run(job.compute_on_host)
    buffers: dict[str, Any] = {}

    def uploaded(key: str, array: np.ndarray, *, constant: bool) -> Any:
        home = prepared.constants if constant else buffers
        return home.get(key) or home.setdefault(key, queues.upload(context, raw_bytes(np.ascontiguousarray(array))))

    def buffer_of(value: str) -> Any:
        if value in buffers:
            return buffers[value]
        if value not in arrays:
            return uploaded(value, on_host[value], constant=value in graph.constants)
        if queues.is_usable_directly(array := arrays[value]):
            return array.base_data
        buffers[value] = commands.temporary(array.nbytes)
        commands.copy(buffers[value], array.base_data, array.nbytes, source_offset=array.offset)
        return buffers[value]

    # `written` has the memory of each output that a kernel writes where the caller will find it.
    names, written = {value: name for name, value in graph.outputs.items()}, dict[str, Any]()
    for step, launch in zip(schedule.steps, prepared.launches, strict=True):
        operands, node = [buffer_of(value) for value in step.node.streamed], step.node.name
        if (table := derived[node] if node in derived else job.plan.constant_coefficients[node]) is not None:
            operands.append(uploaded(f"coefficients of {node}", table, constant=node not in derived))
        for value, nbytes, overwrites in step.outputs:
            name = names.get(value)
            if name is not None and name not in out:
                buffers[value] = written[name] = commands.result(nbytes)
            elif name is not None and aliases[name] in ([], [overwrites]) and queues.is_usable_directly(out[name]):
                buffers[value] = written[name] = out[name].base_data
            elif overwrites is not None and overwrites not in graph.sources:
                buffers[value] = buffers[overwrites]
            else:
                buffers[value] = commands.temporary(nbytes)
        commands.launch(launch, operands, [buffers[value] for value, _, _ in step.outputs])

    # The other outputs are copied. An input that is also an output goes first, since a later copy may overwrite it.
    sizes = {name: 0 if 0 in tensor.shape else tensor.nbytes for name, tensor in schedule.outputs.items()}
    pending = {name: buffer_of(value) for name, value in graph.outputs.items() if name not in written and sizes[name]}
    for name in [name for name in pending if name not in out or graph.outputs[name] in arrays]:
        copy = commands.temporary(sizes[name]) if name in out else commands.result(sizes[name])
        commands.copy(copy, pending.pop(name), sizes[name])
        (pending if name in out else written)[name] = copy
    for name, source in pending.items():
        commands.copy(out[name].base_data, source, sizes[name], target_offset=out[name].offset)
    events = commands.submit()

    results = {}
    for name, tensor in schedule.outputs.items():
        if name in out:
            results[name] = out[name]
            out[name].events[:] = events  # They end after its old ones. `add_event` would wait when it has a dozen.
        else:
            array = commands.array(written.get(name), tensor.shape, tensor.dtype.numpy)
            results[name] = _arrays.to_nchw(array) if name in prepared.transposed else array
    return results
