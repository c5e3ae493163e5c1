"""Repeats an in-process run without repeating its checks and choices.

When a run turns out to be a single kernel on the CPU, working directly on the caller's arrays, its launch is remembered
under the *signatures* of those arrays: their shapes, strides, dtypes and flags. A later call with the same signatures
has to check only what depends on the addresses, which is overlap. Whatever is unusual is left to the full run, so
nothing here raises an error of its own.

This code runs on the caller's thread, under the rules in `normserve.interrupt_safe`.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from normserve.backends.base import HostLaunch
from normserve.backends.buffer_pool import size_class
from normserve.client import _arrays
from normserve.client._engine_thread import EngineThread
from normserve.client._run_parameters import RunParameters
from normserve.client._teams import ChooseTeam, team_chooser
from normserve.interrupt_safe import put_bounded
from normserve.runtime.devices.execution import Job
from normserve.runtime.result_pool import ResultPool
from normserve.tensors import address_of

if TYPE_CHECKING:
    from normserve.client._opencl_shortcuts import QueueShortcuts

_MAX_SHORTCUTS = 256
_NUMPY_POOLED_FROM = 2**13
"""Below this many bytes, `np.empty` saves more time than the pool's alignment to a cache line would."""
_TORCH_POOLED_FROM = 2**22
"""Below this many bytes, PyTorch's allocator is better: it returns memory that the model has just used and freed, which
is still in the cache. Above it, that allocator often has to fault pages in.
"""

Inspect = Callable[[Any], tuple[Hashable, int]]
"""Returns an array's signature and address. The signature is None if the array is of no use to a shortcut."""
Allocate = Callable[[Any], tuple[Any, int]]
"""Takes the run's main input, and returns a new result with its address."""


def _inspect_numpy(array: np.ndarray) -> tuple[Hashable, int]:
    return (array.shape, array.strides, array.dtype, array.flags.num), address_of(array)


def _torch_inspector(torch: Any) -> Inspect:
    # A dispatch mode may be recording a trace, or may make `empty_like` return a tensor that has no memory.
    count_dispatch_modes, has_memory = torch._C._len_torch_dispatch_stack, _arrays.has_memory

    def inspect(tensor: Any) -> tuple[Hashable, int]:
        try:
            if count_dispatch_modes() or not has_memory(tensor, address := tensor.data_ptr()):
                return None, 0
            return (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu, tensor.is_neg(), address % 8), address
        except RuntimeError:  # It is sparse, or is a wrapper such as those of `torch.vmap`.
            return None, 0

    return inspect


_INSPECTORS: dict[type, Inspect] = {np.ndarray: _inspect_numpy, np.memmap: _inspect_numpy}
"""How to inspect an array, by its exact type, since a subclass may change what the attributes mean.

PyTorch's types are added after the first run on one of its tensors.
"""


@dataclass(frozen=True, slots=True)
class _Shortcut:
    launch: Callable[..., None]
    team: ChooseTeam
    table: tuple[int, ...]
    """The address of the coefficients, if the kernel has any."""
    inputs: tuple[tuple[str, int], ...]
    """The name and the size in bytes of each, in the kernel's order."""
    outputs: tuple[tuple[str, int, bool, Allocate], ...]
    """For each output: its name, its bytes, whether it may overwrite the input at the same index, and its allocator."""
    results: dict[str, Any]
    """The outputs' names in the plan's order, with no values yet."""
    mark_written: Callable[[Any], None] | None
    """If `out` has a PyTorch tensor, the function that tells autograd of a change to one."""
    coefficients: np.ndarray | None
    """Keeps the memory of `table` alive."""
    parameters: RunParameters | None
    """Computes the coefficients at each call, if the parameters come with the call. `table` is then empty."""


class Shortcuts:
    """The shortcuts of one plan on one device selector. They do not keep the plan alive."""

    def __init__(self, thread: EngineThread, pool: ResultPool, *, returns_torch: bool) -> None:
        self._thread, self._pool, self._returns_torch = thread, pool, returns_torch
        self._known: dict[Hashable, _Shortcut] = {}
        """The shortcuts by their arrays' signatures. Readers take no lock; writers take `_lock`."""
        self._lock = threading.Lock()
        self.device = ""
        """The name of the device that they run on."""
        self.on_queues: QueueShortcuts | None = None
        """The shortcuts for pyopencl's arrays, once the plan has run on one."""

    def run_one(self, tensor: Any, out: Any) -> Any:
        """`run` for a plan with one input and one output, which returns that output. It avoids `run`'s dicts."""
        if self._thread.closed:
            return None
        if (inspect := _INSPECTORS.get(type(tensor))) is None:
            return self.on_queues.run_one(tensor, out) if self.on_queues else None
        key, source = inspect(tensor)
        if out is not None:
            if (inspect := _INSPECTORS.get(type(out))) is None:
                return None
            out_signature, target = inspect(out)
            key = key, out_signature
        if (shortcut := self._known.get(key)) is None:
            return None
        _, target_bytes, may_overwrite, allocate = shortcut.outputs[0]
        if out is None:
            out, target = allocate(tensor)
        elif -target_bytes < target - source < shortcut.inputs[0][1] and not (may_overwrite and target == source):
            return None
        elif shortcut.mark_written:
            shortcut.mark_written(out)
        shortcut.launch(shortcut.team(), source, *shortcut.table, target)
        return out

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any]) -> dict[str, Any] | None:
        """Runs the plan and returns its outputs by name, or does nothing and returns None."""
        sources: dict[str, int] = {}
        targets: dict[str, int] = {}
        key = _signatures(inputs, sources), _signatures(out, targets) if out else (), "by name"
        if (shortcut := self._known.get(key)) is None or self._thread.closed:
            return None
        if out and _overlaps(shortcut, sources, targets):
            return None
        if shortcut.mark_written:
            _arrays.mark_written(out.values())
        addresses, results = [], shortcut.results.copy()
        for name, _ in shortcut.inputs:
            addresses.append(sources[name])
        main_input = inputs[shortcut.inputs[0][0]]
        addresses += shortcut.table
        if shortcut.parameters and (coefficients := shortcut.parameters.compute(inputs, results)) is not None:
            addresses.append(address_of(coefficients))
        for name, _, _, allocate in shortcut.outputs:
            results[name], address = (out[name], targets[name]) if name in out else allocate(main_input)
            addresses.append(address)
        shortcut.launch(shortcut.team(), *addresses)
        return results

    def learn(
        self,
        job: Job,
        launch: HostLaunch,
        device: str,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any],
        results: Mapping[str, np.ndarray],
    ) -> None:
        """Remembers a full run that was one launch. `inputs` and `out` are the caller's own, and were not copied."""
        torch = sys.modules.get("torch")
        # The module alone proves nothing, since another thread may be in the middle of importing it.
        if torch and any(map(_arrays.is_torch, (*inputs.values(), *out.values()))):
            _INSPECTORS.update(dict.fromkeys([torch.Tensor, torch.nn.Parameter], _torch_inspector(torch)))
        given, written = _signatures(inputs, {}), _signatures(out, {})
        if any(signature is None for signature in (*given, *written)):
            return
        (step,), graph = job.schedule.steps, job.schedule.graph
        names = {value: name for name, value in graph.outputs.items()}
        as_torch = self._returns_torch and any(map(_arrays.is_torch, inputs.values()))
        parameters, coefficients = None, None
        if job.schedule.is_one_kernel:
            coefficients = job.plan.constant_coefficients[step.node.name]
        elif not (parameters := RunParameters.of(job.schedule, as_torch)) or parameters.derived.keys() & out.keys():
            return
        main_input = inputs[step.node.data]
        outputs = [
            (names[value], nbytes, bool(overwrites), self._allocator(results[names[value]], main_input, as_torch))
            for value, nbytes, overwrites in step.outputs
        ]
        shortcut = _Shortcut(
            launch.at,
            team_chooser(inputs, launch.threads),
            () if coefficients is None else (address_of(coefficients),),
            tuple((name, job.inputs[name].nbytes) for name in step.node.streamed),
            tuple(outputs),
            dict.fromkeys(graph.outputs),
            torch.autograd.graph.increment_version if torch and any(map(_arrays.is_torch, out.values())) else None,
            coefficients,
            parameters,
        )
        self.device = device
        with self._lock:
            put_bounded(self._known, (given, written, "by name"), shortcut, _MAX_SHORTCUTS)
            if len(inputs) == len(outputs) == 1 and not parameters:
                put_bounded(self._known, (given[1], written[1]) if out else given[1], shortcut, _MAX_SHORTCUTS)

    def _allocator(self, result: np.ndarray, main_input: Any, as_torch: bool) -> Allocate:
        """Returns a function that allocates arrays like `result`."""
        shape, dtype, strides, take = result.shape, result.dtype, result.strides, self._pool.take
        size = size_class(result.nbytes)

        def numpy_result(_: object) -> tuple[Any, int]:
            memory, offset, address = take(size)
            return np.ndarray(shape, dtype, memory, offset, strides), address

        def small_numpy_result(_: object) -> tuple[Any, int]:
            array = np.empty(shape, dtype)
            return array, address_of(array)

        if not as_torch:
            is_small = result.nbytes < _NUMPY_POOLED_FROM
            return small_numpy_result if is_small and result.flags.c_contiguous else numpy_result
        torch, example = sys.modules["torch"], _arrays.to_torch(result)
        empty_like, to_torch = (
            torch.empty_like,
            _arrays.to_torch if example.dtype is torch.bfloat16 else torch.from_numpy,
        )

        def small_torch_result(main_input: Any) -> tuple[Any, int]:
            tensor = empty_like(main_input)
            return tensor, tensor.data_ptr()

        def torch_result(_: object) -> tuple[Any, int]:
            array, address = numpy_result(None)
            return to_torch(array), address

        is_alike = _arrays.is_torch(main_input) and (main_input.shape, main_input.dtype) == (shape, example.dtype)
        is_small = result.nbytes < _TORCH_POOLED_FROM
        return small_torch_result if is_small and is_alike and main_input.stride() == example.stride() else torch_result


def _signatures(arrays: Mapping[str, Any], addresses: dict[str, int]) -> tuple[Hashable, ...]:
    """Each array's name followed by its signature. The arrays' addresses are put in `addresses`."""
    signatures: list[Hashable] = []
    for name, array in arrays.items():
        inspect = _INSPECTORS.get(type(array))
        signature, addresses[name] = inspect(array) if inspect else (None, 0)
        signatures += name, signature
    return tuple(signatures)


def _overlaps(shortcut: _Shortcut, sources: Mapping[str, int], targets: Mapping[str, int]) -> bool:
    """Whether any of the caller's outputs shares memory with another array in a way that the kernel does not allow."""
    spans = [(sources[name], nbytes) for name, nbytes in shortcut.inputs]
    if shortcut.parameters:
        spans += [(sources[name], nbytes) for name, nbytes in shortcut.parameters.sizes.items()]
    for position, (name, nbytes, may_overwrite, _) in enumerate(shortcut.outputs):
        if name in targets:
            target = targets[name]
            for index, (start, length) in enumerate(spans):
                if -nbytes < target - start < length and not (may_overwrite and index == position and target == start):
                    return True
            spans.append((target, nbytes))
    return False
