"""Broadcasts a coefficient for each channel to one for each column of a tile."""

from functools import cache
from typing import Any

from normserve.backends.cpu.jit.intrinsics import minimum, subroutine, udivmod
from normserve.backends.cpu.jit.memory import Cursor
from normserve.backends.cpu.jit.vector_loops import vector_loop, width_of
from normserve.tensors import DType


@cache
def broadcaster(dtype: DType) -> Any:
    width = width_of(dtype)
    copy = vector_loop(dtype)(lambda source, target: target.store(source.load()))

    @vector_loop(dtype)
    def fill(target: Cursor, value: Any) -> None:
        target.store(target.load().like(value))

    @subroutine
    def broadcast(values: Any, channels: int, repeat: int, first: int, count: int, out: Any) -> None:
        """`out[i] = values[(first + i) // repeat % channels]` for i < count. May write a vector further."""
        channel, into = udivmod(first, repeat)
        channel = udivmod(channel, channels)[1]
        at = 0
        while at < count:
            if repeat == 1:
                length = minimum(channels - channel, count - at)
                copy(length, values + channel, out + at)
                channel = 0
            else:
                length = minimum(repeat - into, count - at)
                fill((length + width - 1) & -width, out + at, values[channel])
                channel, into = 0 if channel + 1 == channels else channel + 1, 0
            at += length

    return broadcast
