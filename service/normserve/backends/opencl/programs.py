"""Compiled OpenCL kernels, by structure."""

import threading
from collections.abc import Sequence
from importlib.resources import files

import numpy as np
import pyopencl as cl

from normserve.backends.base import CompileError
from normserve.backends.compiled import CompiledCode
from normserve.backends.opencl.dispatch import Dispatch, Role, Structure
from normserve.backends.opencl.errors import translated
from normserve.backends.opencl.pocl import PoclCompiler
from normserve.backends.opencl.source import ProgramSource
from normserve.tensors import ceil_div


class Program:
    def __init__(self, source: ProgramSource, built: cl.Program, queue: cl.CommandQueue) -> None:
        self._kernel, self._group = source.kernel_of(built), source.group
        self._lock = threading.Lock()  # A kernel's arguments are shared state until it is queued.
        # A kernel that needs many registers may allow fewer work-items than its device does. NVIDIA is exempt from this
        # test: its compiler always meets the required work-group size, but its driver reports 256 for every kernel.
        allowed = self._kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device)
        self.fits = allowed >= source.group or bool(_compute_capability(queue.device))
        """False if the kernel must be compiled again, for a smaller work-group."""
        if self.fits:
            source.warm_up(self._kernel, queue)

    def enqueue(
        self,
        queue: cl.CommandQueue,
        items: int,
        arguments: Sequence[cl.Buffer | np.ndarray | None],
        after: list[cl.Event],
    ) -> cl.Event:
        with self._lock:
            return self._kernel(
                queue, (ceil_div(items, self._group) * self._group,), (self._group,), *arguments, wait_for=after
            )


class Programs:
    def __init__(self, context: cl.Context, pocl: PoclCompiler | None, borrows: bool) -> None:
        self._queue, self._pocl, self._borrows = cl.CommandQueue(context), pocl, borrows
        self._compiled: CompiledCode[Structure, Program] = CompiledCode()

    def find(self, dispatch: Dispatch) -> Program | None:
        return self._compiled.find(dispatch.structure)

    def compile(self, dispatch: Dispatch) -> Program:
        return self._compiled.get(dispatch.structure, lambda: self._build(dispatch))

    def close(self) -> None:
        self._compiled.clear()
        if self._pocl:
            self._pocl.interrupt()

    def _build(self, dispatch: Dispatch) -> Program:
        context, device = self._queue.context, self._queue.device
        source = _source(dispatch, device, self._borrows)
        with translated(f"compile {source.entry}.cl"):
            if self._pocl:
                built = cl.Program(context, [device], [self._pocl.compile(source)]).build()
            else:
                try:
                    built = source.build(context)
                except cl.Error as error:
                    if error.code != cl.status_code.BUILD_PROGRAM_FAILURE:
                        raise
                    raise CompileError(f"OpenCL could not compile {source.entry}.cl: {error}") from error
            return Program(source, built, self._queue)


def _source(dispatch: Dispatch, device: cl.Device, borrows: bool) -> ProgramSource:
    structure = dispatch.structure
    parts = [files(__package__).joinpath(f"{name}.cl") for name in ("vectors", *structure.files)]
    text = "".join(f'#line 1 "{part.name}"\n{part.read_text("utf-8")}' for part in parts)
    has_half = "cl_khr_fp16" in device.extensions.split()
    macros = [*structure.macros, f"PTX={_compute_capability(device)}", f"BORROWS={borrows:d}", f"HAS_HALF={has_half:d}"]
    macros += f"LANES={structure.lanes}", f"GROUP={structure.group}", f"DEPTH={structure.depth}"
    for side, dtype in (("INPUT", structure.dtype), ("OUTPUT", structure.output_dtype)):
        macros += f"{side}={dtype.name}", f"{side}_BYTES={dtype.itemsize}"
        macros.append(f"{side}_VECTOR_BYTES={dtype.itemsize * structure.lanes}")
    options = "-cl-std=CL1.2", "-w", *(f"-D{macro}" for macro in macros)
    argument_bytes = tuple(None if isinstance(each, Role) else each.nbytes for each in dispatch.arguments)
    return ProgramSource(text, options, structure.files[-1], structure.group, argument_bytes)


def _compute_capability(device: cl.Device) -> int:
    """The compute capability, such as 90 for an H100. It is 0 except on NVIDIA's own driver, which accepts inline
    PTX.
    """
    if device.platform.name != "NVIDIA CUDA":
        return 0
    return 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
