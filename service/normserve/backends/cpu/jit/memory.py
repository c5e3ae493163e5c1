"""Loading, storing and prefetching vectors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from normserve.backends.cpu import processor
from normserve.backends.cpu.abi import CACHE_LINE
from normserve.backends.cpu.jit.conversions import FLOATS, decode, encode
from normserve.backends.cpu.jit.simd import INT32, INT64, Lanes, call, loop, mangled
from normserve.tensors import DType


@dataclass(frozen=True)
class Cursor:
    """A vector loop's position in one array. Lanes past the end of the loop load 0 and store nothing."""

    builder: ir.IRBuilder
    pointer: ir.Value
    dtype: DType
    width: int
    mask: Lanes | None
    index: ir.Value
    """How many elements the loop has passed."""

    def at(self, offset: ir.Value | int) -> "Cursor":
        return replace(self, pointer=self.builder.gep(self.pointer, [INT64(offset) if type(offset) is int else offset]))

    def spanning(self, times: int) -> "Cursor":
        """A cursor that is `times` as wide and advances `times` as fast.

        A loop that processes `times` consecutive lines at once uses it to prefetch them as one sequential run.
        """
        return replace(self.at(self.builder.mul(self.index, INT64(times - 1))), width=times * self.width)

    def every(self, stride: ir.Value, count: ir.Value) -> Iterator["Cursor"]:
        """Emits a loop over `count` vectors that are `stride` apart. The body of the caller's `for` is the loop's
        body.
        """
        with loop(self.builder, INT64(0), count) as index:
            yield self.at(self.builder.mul(index, stride))

    def load(self) -> Lanes:
        return decode(self.load_raw(), self.dtype)

    def store(self, values: Lanes) -> None:
        for place, piece in self.pieces(encode(values, self.dtype)):
            place.store_raw(piece)

    def load_raw(self) -> Lanes:
        builder, kind = self.builder, ir.VectorType(self.pointer.type.pointee, self.width)
        pointer = builder.bitcast(self.pointer, kind.as_pointer())
        if self.mask is None:
            return Lanes(builder, builder.load(pointer, align=1))
        name = f"llvm.masked.load.{mangled(kind)}.p0"
        return Lanes(builder, call(builder, name, kind, pointer, INT32(1), self.mask.value, kind(None)))

    def store_raw(self, raw: Lanes) -> None:
        pointer = self.builder.bitcast(self.pointer, raw.value.type.as_pointer())
        if self.mask is None:
            self.builder.store(raw.value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{mangled(raw.value.type)}.p0"
            call(self.builder, name, ir.VoidType(), raw.value, pointer, INT32(1), self.mask.value)

    def pieces(self, raw: Lanes) -> list[tuple["Cursor", Lanes]]:
        """Splits encoded results into stores. Float16 results fill half a register, and two stores beat joining
        them.
        """
        if self.dtype is not DType.FLOAT16 or self.mask is not None:
            return [(self, raw)]
        return [(replace(self.at(i * FLOATS), width=FLOATS), half) for i, half in enumerate(raw.split(FLOATS))]

    def opaque(self) -> "Cursor":
        """Hides from LLVM how the pointer advances. LLVM would run out of registers by keeping each derived address."""
        kind = self.pointer.type
        return replace(self, pointer=self.builder.asm(ir.FunctionType(kind, [kind]), "", "=r,0", [self.pointer], False))

    def stream(self, raw: Lanes) -> None:
        """Stores a whole vector past the caches (a non-temporal store). The address must be a multiple of
        `alignment`.
        """
        pointer = self.builder.bitcast(self.pointer, raw.value.type.as_pointer())
        store = self.builder.store(raw.value, pointer, self.alignment)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([INT32(1)]))

    @property
    def alignment(self) -> int:
        nbytes = self.width * self.dtype.itemsize
        return min(nbytes & -nbytes, processor.VECTOR_BYTES)

    def elements_to_cache_line(self) -> ir.Value:
        """How many elements there are from here to the start of the next cache line, or 0 if this is at one."""
        builder = self.builder
        nbytes = builder.and_(builder.neg(builder.ptrtoint(self.pointer, INT64)), INT64(CACHE_LINE - 1))
        return builder.udiv(nbytes, INT64(self.dtype.itemsize))

    def prefetch(self, writing: bool = False) -> None:
        """Start bringing this vector into the cache. The address need not be valid."""
        for offset in range(0, self.width, CACHE_LINE // self.dtype.itemsize):
            pointer = self.builder.bitcast(self.at(offset).pointer, cgutils.voidptr_t)
            call(self.builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(int(writing)), INT32(3), INT32(1))


def is_tensors(kind: Any) -> bool:
    """Whether a Numba type is that of a tuple of pointers, which stands for a kernel's streamed tensors."""
    return isinstance(kind, types.BaseTuple) and len(kind) > 0 and all(isinstance(k, types.CPointer) for k in kind)


class Tensors:
    """Cursors at the same element of a kernel's streamed tensors: output and data, then perhaps residual and sum."""

    def __init__(self, cursors: Sequence[Cursor]) -> None:
        self._cursors = cursors
        self.output, self.data = cursors[:2]
        self.builder = self.data.builder
        self.has_residual = len(cursors) > 2
        self.inputs = cursors[1:3]
        self.normalized = cursors[-1]
        """What the operator is applied to: the sum if there is one, and else the data."""

    def at(self, offset: ir.Value | int) -> "Tensors":
        return Tensors([cursor.at(offset) for cursor in self._cursors])

    def opaque(self) -> "Tensors":
        return Tensors([cursor.opaque() for cursor in self._cursors])

    def read(self) -> Lanes:
        """Loads the data. With a residual, it stores the rounded sum of the two, and returns that sum."""
        if not self.has_residual:
            return self.data.load()
        data, residual = self.inputs
        self.normalized.store_raw(raw := encode(data.load() + residual.load(), data.dtype))
        return decode(raw, data.dtype)

    def prefetch(self) -> None:
        """Prefetches every tensor except the output, which `write_results` prefetches."""
        for cursor in self.inputs:
            cursor.prefetch()
        if self.has_residual:
            self.normalized.prefetch(writing=True)


def write_results(
    targets: Sequence[Cursor], results: Sequence[Lanes], upcoming: Sequence[Cursor | Tensors], ahead: ir.Value, n: Any
) -> None:
    """Ends an iteration by storing its encoded results, in the way that suits the tensor's size.

    If the tensor fits in the caches, `n.ahead` is 0 and the results are simply stored. Otherwise `upcoming` is
    prefetched, and the targets are prefetched `ahead` elements further on, unless `ahead` is 0. If `n.streaming` is
    set, aligned results bypass the caches instead, so that the processor need not read the memory that they overwrite.
    """
    builder, first = targets[0].builder, targets[0]
    stores = [piece for target, raw in zip(targets, results, strict=True) for piece in target.pieces(raw)]
    done = builder.append_basic_block()
    with builder.if_then(builder.icmp_signed("!=", n.ahead, INT64(0)), likely=False):
        for each in upcoming:
            each.prefetch()
        if processor.STREAMS and first.mask is None:
            with builder.if_then(builder.icmp_signed("!=", n.streaming, INT64(0)), likely=False):
                addresses = reduce(builder.or_, (builder.ptrtoint(target.pointer, INT64) for target in targets))
                offset = builder.and_(addresses, INT64(first.alignment - 1))
                with builder.if_then(builder.icmp_signed("==", offset, INT64(0))):
                    for target, raw in stores:
                        target.stream(raw)
                    builder.branch(done)
        with builder.if_then(builder.icmp_signed("!=", ahead, INT64(0))):
            for target in targets:
                target.at(ahead).prefetch(writing=True)
    for target, raw in stores:
        target.store_raw(raw)
    builder.branch(done)
    builder.position_at_end(done)
