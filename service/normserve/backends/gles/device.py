"""The GLES device: hands each call to its context's thread, and runs a kernel's commands there."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np
from OpenGL import GLES3 as gl
from OpenGL.error import Error

from normserve.backends.base import Buffer, Device, DeviceFault, DriverLaunch, Launch
from normserve.backends.compiled import CompiledCode
from normserve.backends.gles.affine import affine_commands
from normserve.backends.gles.buffers import Block, Buffers, copy, create
from normserve.backends.gles.commands import (
    RESIDUAL_BINDINGS,
    Command,
    Copy,
    DriverLimits,
    Shader,
    ShaderDispatch,
    scratch_sizes,
)
from normserve.backends.gles.context import Display, EglContext, translate
from normserve.backends.gles.image import image_commands
from normserve.backends.gles.lookup import lookup_commands
from normserve.backends.gles.program import ShaderProgram, glsl
from normserve.backends.gles.statistics import statistics_commands
from normserve.backends.gles.window import window_commands
from normserve.kernels import Affine, Image, Kernel, Lookup, Statistics, Window
from normserve.tensors import DType


def commands_of(kernel: Kernel, limits: DriverLimits) -> list[Command]:
    match kernel:
        case Affine():
            return list(affine_commands(kernel, limits))
        case Window():
            return list(window_commands(kernel, limits))
        case Statistics():
            return list(statistics_commands(kernel, limits))
        case Image():
            return list(image_commands(kernel, limits))
        case Lookup():
            return list(lookup_commands(kernel, limits))


class GlesBuffer(Buffer):
    def __init__(self, context: EglContext, buffers: Buffers, nbytes: int) -> None:
        self._context, self._buffers = context, buffers
        self.block = context.call(partial(buffers.take, nbytes))
        self._give_back = context.post_when_dropped(self, partial(buffers.give, self.block))

    def write(self, host: np.ndarray) -> None:
        self._context.call(partial(self._buffers.write, self.block, host))

    def read(self, host: np.ndarray) -> None:
        def job() -> None:
            self._buffers.read(self.block, host)
            self._context.require_alive()

        self._context.call(job)

    def release(self) -> None:
        self._give_back()


class GlesDevice(Device):
    """A second context, which shares its objects with the first, compiles, so that no job waits for a compile."""

    def __init__(self, display: Display) -> None:
        self._context = EglContext(display)
        try:
            self._compiler = EglContext(display, shares=self._context)
            self._placeholder = self._compiler.call(partial(create, 256))
        except BaseException:
            self._context.close()
            raise
        self._buffers = Buffers(self._context.driver.renderer)
        self._programs: CompiledCode[Shader, ShaderProgram] = CompiledCode()
        self.limits = self._context.driver.limits

    def check(self, kernel: Kernel) -> str | None:
        if kernel.dtype is DType.FLOAT64:
            return "OpenGL ES has no float64; it runs on cpu"
        if kernel.residual and (allowed := self.limits.bindings) < RESIDUAL_BINDINGS:
            return f"a residual needs {RESIDUAL_BINDINGS} storage blocks, and this driver allows {allowed}; use cpu"
        return None

    def compile(self, kernel: Kernel) -> Launch:
        launch = self._launch_of(
            kernel, self.limits, lambda shader: self._programs.get(shader, partial(self._build, shader))
        )
        assert launch is not None
        return launch

    def bind(self, kernel: Kernel) -> Launch | None:
        return self._launch_of(kernel, self.limits, self._programs.find)

    def bind_in_pieces(self, kernel: Kernel, elements: int) -> Launch | None:
        return self._launch_of(kernel, self.limits.with_tile(elements), self._programs.find)

    def _launch_of(
        self, kernel: Kernel, limits: DriverLimits, program_of: Callable[[Shader], ShaderProgram | None]
    ) -> Launch | None:
        commands = commands_of(kernel, limits)
        scratch = scratch_sizes(commands)
        shaders = {command.shader for command in commands if isinstance(command, ShaderDispatch)}
        programs = {shader: program for shader in shaders if (program := program_of(shader))}
        if len(programs) < len(shaders):
            return None

        def launch(inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
            given = {"source": inputs[0], "target": outputs[0], "table": inputs[-1] if kernel.coefficients else None}
            if kernel.residual:
                given |= {"residual": inputs[1], "sum": outputs[1]}
            blocks = {role: cast(GlesBuffer, buffer).block for role, buffer in given.items() if buffer}
            self._context.call(partial(self._run, commands, programs, blocks, scratch))

        return DriverLaunch(frozenset(shaders), launch)

    def allocate(self, nbytes: int) -> Buffer:
        return GlesBuffer(self._context, self._buffers, nbytes)

    def finish(self) -> None:
        def job() -> None:
            gl.glFinish()
            self._context.require_alive()

        self._context.call(job)

    def trim(self) -> None:
        self._context.call(self._buffers.pool.shrink)

    def close(self) -> None:
        self._compiler.close()
        self._context.close()

    def _build(self, shader: Shader) -> ShaderProgram:
        label = f"{shader.name}.comp ({', '.join(shader.flags)})"
        program = self._compiler.call(partial(ShaderProgram, label, glsl(shader)))
        # The program is deleted when its last reference goes, because a launch may still use it after the cache has
        # dropped it.
        self._context.post_when_dropped(program, partial(gl.glDeleteProgram, program.name))
        # llvmpipe generates code for each context. The second time it finds that code in its cache.
        for context in (self._compiler, self._context):
            context.call(partial(self._warm_up, program))
        return program

    def _warm_up(self, program: ShaderProgram) -> None:
        """Dispatches the program once, which is when drivers generate code. Its uniforms are 0, so it touches
        nothing.
        """
        for binding in range(min(self.limits.bindings, RESIDUAL_BINDINGS)):
            gl.glBindBufferBase(gl.GL_SHADER_STORAGE_BUFFER, binding, self._placeholder.name)
        program.dispatch(1, {})
        gl.glFinish()  # Another context is only sure to see an object once the commands on it have completed.

    def _run(
        self,
        commands: Sequence[Command],
        programs: Mapping[Shader, ShaderProgram],
        given: Mapping[str, Block],
        scratch: Mapping[str, int],
    ) -> None:
        taken: dict[str, Block] = {}
        try:
            for role, nbytes in scratch.items():
                taken[role] = self._buffers.take(nbytes)
            _issue(commands, programs, {**given, **taken})
        finally:
            for block in taken.values():
                self._buffers.give(block)


def _issue(commands: Sequence[Command], programs: Mapping[Shader, ShaderProgram], blocks: Mapping[str, Block]) -> None:
    try:
        for command in commands:
            if isinstance(command, Copy):
                source, target = command
                copy(blocks[source.role], source.offset, blocks[target.role], target.offset, source.nbytes)
                continue
            for binding, (role, offset, nbytes) in command.ranges.items():
                gl.glBindBufferRange(gl.GL_SHADER_STORAGE_BUFFER, binding, blocks[role].name, offset, nbytes)
            programs[command.shader].dispatch(command.groups, command.uniforms)
        gl.glFlush()
    except Error as error:
        # Even running out of memory is a fault here, because a kernel that runs in place may already have overwritten
        # part of its input.
        raise DeviceFault(str(translate(error))) from error
