"""Numba intrinsics for code that works on raw pointers."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, register_jitable, type_callable

from normserve.backends.cpu.abi import PLAIN, RESIDUAL
from normserve.backends.cpu.jit.conversions import STORED
from normserve.backends.cpu.jit.memory import is_tensors
from normserve.backends.cpu.jit.simd import INT64
from normserve.tensors import DType

WORDS = types.CPointer(types.int64)

Routine = tuple[Any, Callable[..., None]]
"""A C signature, and the function to compile for it."""

KERNEL_SIGNATURE = types.void(WORDS, WORDS, types.int64)
"""(arguments, addresses, unit), as `abi` describes them."""

OPTIONS = {"error_model": "numpy", "_nrt": False}
"""Numba's options for code that never raises an exception and never allocates memory."""
subroutine = register_jitable(**OPTIONS, forceinline=True)


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    """Lets Numba code write `pointer + offset`, and `tensors + offset`, which moves every pointer in the tuple."""

    def result(base: Any, offset: Any) -> Any:
        movable = isinstance(base, types.CPointer) or is_tensors(base)
        return base if movable and isinstance(offset, types.Integer) else None

    return result


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _offset_pointer(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    return builder.gep(arguments[0], [arguments[1]])


@lower_builtin(operator.add, types.BaseTuple, types.Integer)
def _offset_tensors(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    moved = [builder.gep(pointer, [arguments[1]]) for pointer in cgutils.unpack_tuple(builder, arguments[0])]
    return context.make_tuple(builder, signature.return_type, moved)


@intrinsic
def unpack(context: Any, words: Any, named_tuple: Any) -> Any:
    """Reads back the named tuple of arguments that `thread_pool.pack_task` packed."""
    fields = [
        types.float64 if kind is float else types.int64 for kind in named_tuple.instance_class.__annotations__.values()
    ]
    result = types.BaseTuple.from_types(fields, named_tuple.instance_class)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.load(builder.bitcast(arguments[0], context.get_value_type(result).as_pointer()))

    return result(words, named_tuple), emit


def buffer_reader(dtype: DType, output_dtype: DType, coefficients: DType | None, residual: str = PLAIN) -> Any:
    """A function that turns a launch's addresses into typed pointers: `(tensors, coefficients, scratch)`.

    `tensors` is `(output, data)`, or `(output, data, residual, sum)`. So its last member is what gets normalized.
    """
    adds = residual == RESIDUAL
    last_input = 1 + adds + (coefficients is not None)  # Word 0 is the scratch memory.
    places = [(last_input + 1, output_dtype), (1, dtype), *[(2, dtype), (last_input + 2, dtype)] * adds]
    tensors = types.Tuple([types.CPointer(STORED[kind]) for _, kind in places])
    result = types.Tuple([tensors, types.CPointer(STORED[coefficients or dtype]), types.CPointer(types.float64)])

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        def pointer(word: int, kind: Any) -> ir.Value:
            address = builder.load(builder.gep(arguments[0], [INT64(word)]))
            return builder.inttoptr(address, context.get_value_type(kind))

        streamed = [pointer(word, kind) for (word, _), kind in zip(places, tensors, strict=True)]
        members = context.make_tuple(builder, tensors, streamed), pointer(last_input, result[1]), pointer(0, result[2])
        return context.make_tuple(builder, result, members)

    return intrinsic(lambda context, addresses: (result(WORDS), emit))


def stack_array(dtype: DType, count: int) -> Any:
    """Returns a function that allocates `count` elements on its caller's stack, aligned to a cache line."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        with builder.goto_entry_block():
            room = builder.alloca(context.get_value_type(STORED[dtype]), count)
        room.align = 64
        return room

    return intrinsic(lambda context: (types.CPointer(STORED[dtype])(), emit))


@intrinsic
def udivmod(context: Any, dividend: Any, divisor: Any) -> Any:
    """`divmod` of numbers that are not negative, without the branches that Python's signs need."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return context.make_tuple(builder, signature.return_type, [builder.udiv(*arguments), builder.urem(*arguments)])

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), emit


def _select_by(symbol: str) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.select(builder.icmp_signed(symbol, *arguments), *arguments)

    return intrinsic(lambda context, one, other: (types.int64(types.int64, types.int64), emit))


# Numba's `min` and `max` are compiled from Python on first use, which would lengthen every cold start.
minimum, maximum = _select_by("<"), _select_by(">")
