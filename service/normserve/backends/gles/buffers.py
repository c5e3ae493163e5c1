"""Creates buffer objects, and copies to and from them. All of it runs on the context's thread."""

import ctypes
from typing import NamedTuple

import numpy as np
from OpenGL import GLES3 as gl

from normserve.backends.base import DeviceFault
from normserve.backends.buffer_pool import MAX_IDLE_HOST_BYTES, BufferPool, size_class

MAX_IDLE_BYTES = 2**30
_STAGING_BYTES = 16 << 20
_CARD_MAKERS = ("nvidia", "radeon")


class Block(NamedTuple):
    name: int
    capacity: int


class Buffers:
    def __init__(self, renderer: str) -> None:
        # OpenGL ES cannot report whether a device has its own memory, so this goes by the renderer's name. Software
        # renderers, and the GPUs of phones and boards, use the host's memory.
        has_own_memory = any(maker in renderer.lower() for maker in _CARD_MAKERS)
        self.pool = BufferPool(MAX_IDLE_BYTES if has_own_memory else MAX_IDLE_HOST_BYTES, free=_delete)
        self._staging: Block | None = None

    def take(self, nbytes: int) -> Block:
        # This is a whole number of quads, because shaders load the end of a tensor as a full quad.
        capacity = size_class(nbytes)
        return self.pool.take(capacity) or create(capacity)

    def give(self, block: Block) -> None:
        """Commands run in order, so the block may be taken again while queued ones still use it."""
        self.pool.give(block, block.capacity)

    def write(self, block: Block, host: np.ndarray) -> None:
        gl.glBindBuffer(gl.GL_COPY_WRITE_BUFFER, block.name)
        gl.glBufferSubData(gl.GL_COPY_WRITE_BUFFER, 0, host.nbytes, ctypes.c_void_p(host.ctypes.data))

    def read(self, block: Block, host: np.ndarray) -> None:
        """Reads through a staging buffer, because a driver may move a mapped buffer to the host's memory for good."""
        self._staging = self._staging or create(_STAGING_BYTES, gl.GL_STREAM_READ)
        for start in range(0, host.nbytes, _STAGING_BYTES):
            nbytes = min(_STAGING_BYTES, host.nbytes - start)
            copy(block, start, self._staging, 0, nbytes)
            mapped = gl.glMapBufferRange(gl.GL_COPY_WRITE_BUFFER, 0, nbytes, gl.GL_MAP_READ_BIT)
            if not mapped:
                raise DeviceFault("the driver could not map a buffer")
            ctypes.memmove(host.ctypes.data + start, mapped, nbytes)
            if not gl.glUnmapBuffer(gl.GL_COPY_WRITE_BUFFER):
                raise DeviceFault("a buffer lost its contents while it was read")


def copy(source: Block, source_offset: int, target: Block, target_offset: int, nbytes: int) -> None:
    """Leaves `target` bound to GL_COPY_WRITE_BUFFER."""
    gl.glBindBuffer(gl.GL_COPY_READ_BUFFER, source.name)
    gl.glBindBuffer(gl.GL_COPY_WRITE_BUFFER, target.name)
    gl.glCopyBufferSubData(gl.GL_COPY_READ_BUFFER, gl.GL_COPY_WRITE_BUFFER, source_offset, target_offset, nbytes)


def create(capacity: int, usage: int = gl.GL_STATIC_COPY) -> Block:
    block = Block(int(gl.glGenBuffers(1)), capacity)
    try:
        gl.glBindBuffer(gl.GL_COPY_WRITE_BUFFER, block.name)
        gl.glBufferData(gl.GL_COPY_WRITE_BUFFER, capacity, None, usage)
    except BaseException:
        _delete(block)
        raise
    return block


def _delete(block: Block) -> None:
    gl.glDeleteBuffers(1, [block.name])
