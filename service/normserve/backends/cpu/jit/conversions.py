"""Conversions between the type that elements are stored in and the type that kernels compute in."""

import operator
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types

from normserve.backends.cpu import processor
from normserve.backends.cpu.jit.simd import FLOAT, INT8, INT16, INT32, Lanes, Variable, call, concatenated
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

FLOATS = processor.VECTOR_BYTES // DType.FLOAT32.itemsize
"""How many float32 values a vector has."""

_SUBNORMAL = 0x20  # The bit that makes `vfpclassps` test for subnormal numbers.
_ROUNDER = 1.5 * 2**23
"""Adding this to a float32 rounds it to a whole number, ties to even, and leaves that number in the lowest bits."""


def decode(raw: Lanes, dtype: DType) -> Lanes:
    """Converts stored elements to floats that have the same values."""
    match dtype:
        case DType.FLOAT16:
            return raw.view(ir.HalfType()).to(FLOAT)
        case DType.BFLOAT16 if processor.VECTORS == "AVX-512":  # One permutation puts 16 zero bits below each.
            picks = [pick for lane in range(raw.width) for pick in (raw.width, lane)]
            return concatenated([raw, raw.like(0)]).shuffle(picks).view(FLOAT)
        case DType.BFLOAT16:
            return (raw.to(INT32) << 16).view(FLOAT)
        case DType.UINT8:
            return raw.to(INT32).to(FLOAT)
        case DType.INT8:
            return raw.to(FLOAT)
    return raw


def encode(values: Lanes, dtype: DType, conversion: Any = None, normal: ir.Value | None = None) -> Lanes:
    """Converts floats to stored elements. For an integer type, `conversion` gives the `multiplier` and `zero_point`.

    Where the flag `normal` is true, the caller knows that no value is subnormal.
    """
    match dtype:
        case DType.FLOAT16:
            # Without the fence, LLVM either drops the non-temporal hint from the store, or uses the form of the
            # conversion that writes straight to memory, which is slower.
            halves = [register.to(ir.HalfType()).fenced() for register in values.split(FLOATS)]
            return concatenated([half.view(INT16) for half in halves])
        case DType.BFLOAT16:
            return _to_bfloat16(values, normal)
        case DType.UINT8 | DType.INT8:
            steps, zero_point = values * conversion.multiplier, values.like(conversion.zero_point)
            steps = steps.replaced_where(values.is_nan(), 0.0)
            steps = steps.at_least(dtype.lowest - zero_point).at_most(dtype.highest - zero_point)
            return (steps + _ROUNDER).bits().to(INT8) + conversion.zero_point
    return values.to(FLOAT if dtype is DType.FLOAT32 else ir.DoubleType())


def _round_to_bfloat16(values: Lanes) -> Lanes:
    """Rounds to nearest even with integer arithmetic. A NaN is truncated, since a carry could turn it into a number."""
    bits = values.bits()
    rounded = bits + bits.like(0x7FFF).replaced_where(bits & 0x10000 > 0, 0x8000)
    return rounded.replaced_where(values.is_nan(), bits).view(INT16).shuffle(range(1, 2 * values.width, 2))


def _to_bfloat16(values: Lanes, normal: ir.Value | None) -> Lanes:
    """Uses AVX-512's conversion where it exists. That flushes subnormals to 0, so those are rounded by hand."""
    if not processor.CONVERTS_BFLOAT16:
        return _round_to_bfloat16(values)
    builder, registers = values.builder, [each.value for each in values.split(16)]

    def convert(name: str, *sources: ir.Value) -> Lanes:
        kind = ir.VectorType(INT16, 16 * len(sources))
        return Lanes(builder, call(builder, f"llvm.x86.avx512bf16.{name}.512", kind, *sources))

    if len(registers) == 1:
        result = Variable(convert("cvtneps2bf16", registers[0]))
    else:
        pairs = zip(registers[1::2], registers[::2], strict=True)
        result = Variable(concatenated([convert("cvtne2ps2bf16", high, low) for high, low in pairs]))
    with builder.if_then(ir.IntType(1)(1) if normal is None else builder.not_(normal), likely=False):
        flags, name = ir.VectorType(ir.IntType(1), 16), "llvm.x86.avx512.fpclass.ps.512"
        subnormal = (Lanes(builder, call(builder, name, flags, each, INT32(_SUBNORMAL))) for each in registers)
        with builder.if_then(reduce(operator.or_, subnormal).any(), likely=False):
            result.set(_round_to_bfloat16(values))
    return result.get()
