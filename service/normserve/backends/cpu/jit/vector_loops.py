"""Vector loops over memory, as functions that Numba code can call.

LLVM's own vectorizer gives up on tensors that may overlap and on half types, and leaves short rows to scalar code.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from normserve.backends.cpu.jit.conversions import DTYPES
from normserve.backends.cpu.jit.memory import Cursor, Tensors, is_tensors
from normserve.backends.cpu.jit.simd import INT32, INT64, Lanes, loop
from normserve.backends.cpu.processor import VECTOR_BYTES
from normserve.tensors import DType


def width_of(dtype: DType) -> int:
    """How many elements a vector has once they are loaded."""
    return VECTOR_BYTES // dtype.compute.itemsize


class Iteration(NamedTuple):
    index: ir.Value
    width: int
    mask: Lanes | None = None


def iterations(builder: ir.IRBuilder, count: ir.Value, widths: list[int]) -> Iterator[Iteration]:
    """Emits a loop for each width in turn, and one masked vector for the remainder. The caller emits each body."""
    start = INT64(0)
    for width in widths:
        stop = builder.and_(count, INT64(-width))
        with loop(builder, start, stop, width) as index:
            yield Iteration(index, width)
        start = stop
    rest = builder.and_(count, INT64(width - 1))
    with builder.if_then(builder.icmp_signed("!=", rest, INT64(0))):
        yield Iteration(start, width, Lanes(builder, ir.VectorType(INT32, width)(None)).indices() < rest)


def operand(builder: ir.IRBuilder, kind: Any, value: ir.Value, iteration: Iteration) -> Any:
    """A value of the Numba type `kind`, as the body of a loop sees it in one iteration.

    A pointer becomes a `Cursor`, and a tuple of pointers `Tensors`. Another tuple becomes a list, or the same named
    tuple, of LLVM scalars.
    """
    if isinstance(kind, types.CPointer):
        return Cursor(builder, value, DTYPES[kind.dtype], iteration.width, iteration.mask, iteration.index).at(
            iteration.index
        )
    if not isinstance(kind, types.BaseTuple):
        return value
    values = cgutils.unpack_tuple(builder, value, len(kind))
    members = [operand(builder, *member, iteration) for member in zip(kind, values, strict=True)]
    if isinstance(kind, types.BaseNamedTuple):
        return kind.instance_class(*members)
    return Tensors(members) if is_tensors(kind) else members


def emitted(emit: Callable[..., ir.Value | None], result: Any = types.void) -> Any:
    """Returns a Numba function `(count, *operands)`, whose instructions are written by `emit(builder, count, bind)`.

    `bind(iteration)` gives the operands as that iteration sees them.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value | None:
        given = list(zip(signature.args[1], cgutils.unpack_tuple(builder, arguments[1]), strict=True))
        returned = emit(builder, arguments[0], lambda iteration: [operand(builder, *each, iteration) for each in given])
        return context.make_tuple(builder, result, returned) if isinstance(returned, list) else returned

    @intrinsic
    def function(context: Any, count: Any, *operands: Any) -> Any:
        return result(types.int64, types.StarArgTuple(operands)), generate

    return function


def _emit_next_cache_line(builder: ir.IRBuilder, offset: ir.Value, bind: Any) -> ir.Value:
    (start,) = bind(Iteration(offset, 1))
    return builder.add(offset, start.elements_to_cache_line())


next_cache_line = emitted(_emit_next_cache_line, types.int64)
"""`next_cache_line(offset, pointer)` rounds an offset from the pointer up to the start of a cache line."""


def vector_loop(dtype: DType, unroll: int = 1, then: int = 1) -> Callable[[Callable[..., None]], Any]:
    """Turns `body(*operands)` into `function(count, *operands)`, which runs it over `count` ≥ 0 elements.

    All pointers advance together. A first loop processes `unroll` vectors per iteration while that many remain. Further
    loops process `then` vectors, one vector, and the masked remainder.
    """
    widths = sorted({vectors * width_of(dtype) for vectors in (unroll, then, 1)}, reverse=True)

    def decorate(body: Callable[..., None]) -> Any:
        def emit(builder: ir.IRBuilder, count: ir.Value, bind: Any) -> None:
            for iteration in iterations(builder, count, widths):
                body(*bind(iteration))

        return emitted(emit)

    return decorate
