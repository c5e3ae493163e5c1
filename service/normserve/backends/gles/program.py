"""Compiles shaders and dispatches them. Everything except `glsl` must run on a context's thread."""

import re
from collections.abc import Mapping
from importlib.resources import files

from OpenGL import GLES3 as gl

from normserve.backends.base import CompileError
from normserve.backends.gles.commands import Shader, Uniform

_SHADERS = files(__package__) / "shaders"


def glsl(shader: Shader) -> str:
    def read(name: str) -> str:
        return (_SHADERS / name).read_text(encoding="utf-8")

    text = re.sub(r'#include "(.+)"', lambda include: read(include[1]), read(f"{shader.name}.comp"))
    head = [
        "#version 310 es",
        *(f"#define {flag}" for flag in shader.flags),
        f"#define WIDTH {shader.width}",
        f"#define QUADS {shader.quads}",
        "precision highp float;",
        "precision highp int;",
        "layout(local_size_x = WIDTH) in;",
    ]
    # Some compilers refuse anything but ASCII, even in a comment.
    return "\n".join([*head, re.sub("//.*", "", text)])


class ShaderProgram:
    def __init__(self, label: str, text: str) -> None:
        stage = gl.glCreateShader(gl.GL_COMPUTE_SHADER)
        gl.glShaderSource(stage, text)
        gl.glCompileShader(stage)
        self.name = int(gl.glCreateProgram())
        gl.glAttachShader(self.name, stage)
        gl.glDeleteShader(stage)  # The driver keeps the shader until the program is deleted.
        gl.glLinkProgram(self.name)
        if not gl.glGetProgramiv(self.name, gl.GL_LINK_STATUS):
            logs = gl.glGetShaderInfoLog(stage), gl.glGetProgramInfoLog(self.name)
            log = "\n".join(part.decode(errors="replace") for part in logs if part)
            gl.glDeleteProgram(self.name)
            raise CompileError(f"{label} did not compile:\n{log}")
        self._locations: dict[str, int] = {}

    def dispatch(self, groups: int, uniforms: Mapping[str, Uniform]) -> None:
        gl.glUseProgram(self.name)
        for name, value in uniforms.items():
            if name not in self._locations:
                self._locations[name] = int(gl.glGetUniformLocation(self.name, name))
            location = self._locations[name]
            if isinstance(value, tuple):
                gl.glUniform3i(location, *value)
            elif isinstance(value, float):
                gl.glUniform1f(location, value)
            else:
                gl.glUniform1i(location, value)
        gl.glDispatchCompute(groups, 1, 1)
        gl.glMemoryBarrier(gl.GL_SHADER_STORAGE_BARRIER_BIT | gl.GL_BUFFER_UPDATE_BARRIER_BIT)
