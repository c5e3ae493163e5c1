"""What it takes to build one OpenCL program, as plain data that can be sent to another process."""

import warnings
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

# NVIDIA's log of a clean build is a line break, which pyopencl reports as a warning.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


@dataclass(frozen=True)
class ProgramSource:
    text: str
    options: tuple[str, ...]
    entry: str
    group: int
    argument_bytes: tuple[int | None, ...]
    """The size of each argument, or None if the argument is a buffer."""

    def build(self, context: cl.Context) -> cl.Program:
        return cl.Program(context, self.text).build(self.options)

    def kernel_of(self, program: cl.Program) -> cl.Kernel:
        kernel = cl.Kernel(program, self.entry)
        # Without the types, pyopencl tries each in turn, which takes far longer than the launch.
        kernel.set_scalar_arg_dtypes([np.dtype((np.void, size)) if size else None for size in self.argument_bytes])
        return kernel

    def warm_up(self, kernel: cl.Kernel, queue: cl.CommandQueue) -> None:
        """Launch with every argument 0, which touches no memory. Drivers finish compiling at the first launch."""
        zeros = [np.zeros(size, np.uint8) if size else None for size in self.argument_bytes]
        kernel(queue, (self.group,), (self.group,), *zeros).wait()
