"""Loading and storing vectors, with the conversions between a storage type and the type that kernels compute in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from normserve.backends.cpu.jit.simd import FLOAT, INT8, INT16, INT32, INT64, Lanes, call, loop, mangled
from normserve.tensors import DType

# Numba has no half types, so a 16-bit integer type stands for each.
STORED = {
    DType.FLOAT32: types.float32,
    DType.FLOAT64: types.float64,
    DType.FLOAT16: types.uint16,
    DType.BFLOAT16: types.int16,
    DType.UINT8: types.uint8,
    DType.INT8: types.int8,
}
DTYPES = {stored: dtype for dtype, stored in STORED.items()}

CACHE_LINE = 64
_ROUNDER = 1.5 * 2**23
"""Adding this to a float32 rounds it to a whole number, ties to even, and leaves that number in the lowest bits."""


def decode(raw: Lanes, dtype: DType) -> Lanes:
    """Stored elements as floats of the same values."""
    match dtype:
        case DType.FLOAT16:
            return raw.view(ir.HalfType()).to(FLOAT)
        case DType.BFLOAT16:
            return (raw.to(INT32) << 16).view(FLOAT)
        case DType.UINT8:
            return raw.to(INT32).to(FLOAT)
        case DType.INT8:
            return raw.to(FLOAT)
    return raw


def encode(values: Lanes, dtype: DType, conversion: Any = None) -> Lanes:
    """Floats as stored elements. For an integer type, `conversion` has the `multiplier` and the `zero_point`."""
    match dtype:
        case DType.FLOAT16:
            return values.to(ir.HalfType()).view(INT16)
        case DType.BFLOAT16:
            return _round_to_bfloat16(values).view(INT16).shuffle(range(1, 2 * values.width, 2))
        case DType.UINT8 | DType.INT8:
            steps, zero_point = values * conversion.multiplier, values.like(conversion.zero_point)
            steps = steps.unless(values.is_nan(), 0.0)
            steps = steps.at_least(dtype.lowest - zero_point).at_most(dtype.highest - zero_point)
            return (steps + _ROUNDER).bits().to(INT8) + conversion.zero_point
    return values.to(FLOAT if dtype is DType.FLOAT32 else ir.DoubleType())


def _round_to_bfloat16(values: Lanes) -> Lanes:
    """Bits whose upper half is rounded to nearest even. A NaN is left alone, since a carry could make it a number."""
    bits = values.bits()
    rounded = bits + bits.like(0x7FFF).unless(bits & 0x10000 > 0, 0x8000)
    return rounded.unless(values.is_nan(), bits)


@dataclass(frozen=True)
class Cursor:
    """The vector that a loop has reached in one array. Lanes past the loop's end load 0 and store nothing."""

    builder: ir.IRBuilder
    pointer: ir.Value
    dtype: DType
    width: int
    mask: Lanes | None

    def at(self, offset: ir.Value | int) -> "Cursor":
        return replace(self, pointer=self.builder.gep(self.pointer, [INT64(offset) if type(offset) is int else offset]))

    def every(self, stride: ir.Value, count: ir.Value) -> Iterator["Cursor"]:
        """For a `for` statement, whose body becomes that of a loop over `count` vectors that lie `stride` apart."""
        with loop(self.builder, INT64(0), count) as index:
            yield self.at(self.builder.mul(index, stride))

    def load(self) -> Lanes:
        return decode(self.load_raw(), self.dtype)

    def store(self, values: Lanes, conversion: Any = None) -> None:
        self.store_raw(encode(values, self.dtype, conversion))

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
        self.has_residual = len(cursors) > 2
        self.inputs = cursors[1:3]
        self.normalized = cursors[-1]
        """What the operator is applied to: the sum if there is one, and else the data."""

    def at(self, offset: ir.Value | int) -> "Tensors":
        return Tensors([cursor.at(offset) for cursor in self._cursors])

    def read(self) -> Lanes:
        """The data. With a residual it is their rounded sum, which is stored too."""
        if not self.has_residual:
            return self.data.load()
        data, residual = self.inputs
        total = data.load() + residual.load()
        if data.dtype is DType.BFLOAT16:  # Masking is cheaper than widening what was just narrowed.
            bits = _round_to_bfloat16(total)
            self.normalized.store_raw(bits.view(INT16).shuffle(range(1, 2 * total.width, 2)))
            return (bits & -0x10000).view(FLOAT)
        self.normalized.store_raw(raw := encode(total, data.dtype))
        return decode(raw, data.dtype)

    def prefetch(self) -> None:
        for cursor in self.inputs:
            cursor.prefetch()
        for cursor in (self.output, *self._cursors[3:]):
            cursor.prefetch(writing=True)
