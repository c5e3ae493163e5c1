"""The GLES device: hands each call to its context's thread, and plays a kernel's steps there."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from cachetools import LRUCache
from OpenGL import GLES3 as gl
from OpenGL.error import Error

from normserve.backends.base import Buffer, Device, DeviceFault, Launch
from normserve.backends.gles.affine import affine_steps
from normserve.backends.gles.context import Context, translate
from normserve.backends.gles.memory import Block, Memory, copy
from normserve.backends.gles.program import Program, glsl
from normserve.backends.gles.statistics import statistics_steps
from normserve.backends.gles.steps import BINDINGS, Copy, Dispatch, Limits, Shader, Step, scratch_sizes
from normserve.backends.gles.window import window_steps
from normserve.kernels import Affine, Kernel, Statistics, Window
from normserve.tensors import DType

PROGRAMS = 256


def steps_of(kernel: Kernel, limits: Limits) -> list[Step]:
    match kernel:
        case Affine():
            return list(affine_steps(kernel, limits))
        case Window():
            return list(window_steps(kernel, limits))
        case Statistics():
            return list(statistics_steps(kernel, limits))
    raise NotImplementedError(kernel)


class GlesBuffer(Buffer):
    def __init__(self, context: Context, memory: Memory, nbytes: int) -> None:
        self._context, self._memory = context, memory
        self.block = context.call(partial(memory.take, nbytes))
        self._give_back = context.post_when_dropped(self, partial(memory.give, self.block))

    def write(self, host: np.ndarray) -> None:
        self._context.call(partial(self._memory.write, self.block, host))

    def read(self, host: np.ndarray) -> None:
        def job() -> None:
            self._memory.read(self.block, host)
            self._context.require_alive()

        self._context.call(job)

    def release(self) -> None:
        self._give_back()


class GlesDevice(Device):
    def __init__(self, egl_device: Any) -> None:
        self._context = Context(egl_device)
        self._memory = Memory(self._context.driver.renderer)
        self._programs: LRUCache[Shader, Program] = LRUCache(PROGRAMS)
        self.limits = self._context.driver.limits

    def check(self, kernel: Kernel) -> str | None:
        if kernel.dtype is DType.FLOAT64:
            return "OpenGL ES has no float64; it runs on cpu"
        if kernel.conversion or kernel.residual or not isinstance(kernel, Affine | Window | Statistics):
            return "OpenGL ES has no kernels for integers, output_dtype, images or residuals; use cpu"
        return None

    def compile(self, kernel: Kernel) -> Launch:
        steps = steps_of(kernel, self.limits)
        scratch = scratch_sizes(steps)
        shaders = {step.shader for step in steps if isinstance(step, Dispatch)}
        programs = {shader: self._context.call(partial(self._program, shader)) for shader in shaders}

        def launch(inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
            given = {"source": inputs[0], "target": outputs[0], "table": inputs[-1] if kernel.coefficients else None}
            blocks = {role: cast(GlesBuffer, buffer).block for role, buffer in given.items() if buffer}
            self._context.call(partial(self._run, steps, programs, blocks, scratch))

        return launch

    def allocate(self, nbytes: int) -> Buffer:
        return GlesBuffer(self._context, self._memory, nbytes)

    def finish(self) -> None:
        def job() -> None:
            gl.glFinish()
            self._context.require_alive()

        self._context.call(job)

    def trim(self) -> None:
        self._context.call(self._memory.trim)

    def close(self) -> None:
        self._context.close()

    def _program(self, shader: Shader) -> Program:
        if shader not in self._programs:
            program = Program(f"{shader.name}.comp ({', '.join(shader.flags)})", glsl(shader))
            # A launch keeps its programs when the cache drops them.
            self._context.post_when_dropped(program, partial(gl.glDeleteProgram, program.name))
            # Drivers generate code at the first dispatch. With its uniforms still 0, a shader has no elements.
            block = self._memory.take(1)
            for binding in range(BINDINGS):
                gl.glBindBufferBase(gl.GL_SHADER_STORAGE_BUFFER, binding, block.name)
            program.dispatch(1, {})
            self._memory.give(block)
            self._programs[shader] = program
        return self._programs[shader]

    def _run(
        self,
        steps: Sequence[Step],
        programs: Mapping[Shader, Program],
        given: Mapping[str, Block],
        scratch: Mapping[str, int],
    ) -> None:
        taken: dict[str, Block] = {}
        try:
            for role, nbytes in scratch.items():
                taken[role] = self._memory.take(nbytes)
            _play(steps, programs, {**given, **taken})
        finally:
            for block in taken.values():
                self._memory.give(block)


def _play(steps: Sequence[Step], programs: Mapping[Shader, Program], blocks: Mapping[str, Block]) -> None:
    try:
        for step in steps:
            if isinstance(step, Copy):
                source, target = step
                copy(blocks[source.role], source.offset, blocks[target.role], target.offset, source.nbytes)
                continue
            for binding, (role, offset, nbytes) in step.ranges.items():
                gl.glBindBufferRange(gl.GL_SHADER_STORAGE_BUFFER, binding, blocks[role].name, offset, nbytes)
            programs[step.shader].dispatch(step.groups, step.uniforms)
        gl.glFlush()
    except Error as error:
        # A fault even if memory ran out: a kernel in place may have overwritten part of its input.
        raise DeviceFault(str(translate(error))) from error
