"""SIMD vectors with Python's operators. Each operation emits LLVM instructions that suit any instruction set.

Nothing is reordered, so NaN and infinity behave as IEEE 754 says.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
INT8, INT16, INT32, INT64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@contextmanager
def loop(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
    """Emits a counted loop that LLVM may not unroll. Most loops are short, and unrolling makes compiling far slower."""
    with cgutils.for_range_slice(builder, start, stop, INT64(step)) as (index, _):
        yield index
        latch = builder.block
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    identity = module.add_metadata([ir.MetaDataString(module, latch.name), hint])
    identity.operands = (identity, hint)
    latch.terminator.set_metadata("llvm.loop", identity)


def mangled(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def convert(builder: ir.IRBuilder, value: ir.Value, kind: ir.Type) -> ir.Value:
    """A scalar or vector as another type of the same shape. Integers widen as unsigned, and become floats as signed."""
    old, new = (getattr(each, "element", each) for each in (value.type, kind))
    if old == new:
        return value
    if isinstance(old, ir.IntType):
        if isinstance(new, ir.IntType):
            return (builder.trunc if new.width < old.width else builder.zext)(value, kind)
        return builder.sitofp(value, kind)
    wider = new == DOUBLE or old == ir.HalfType()
    return (builder.fpext if wider else builder.fptrunc)(value, kind)


def _bits(element: ir.Type) -> int:
    return int(element.intrinsic_name[1:])


def _arithmetic(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[["Lanes", Any], "Lanes"]:
    def operator(self: "Lanes", other: Any) -> "Lanes":
        operands = self.value, self.like(other).value
        emit = getattr(self.builder, on_integers if self.integral else on_floats)
        return Lanes(self.builder, emit(*(operands[::-1] if reflected else operands)))

    return operator


def _comparison(symbol: str) -> Callable[["Lanes", Any], "Lanes"]:
    def operator(self: "Lanes", other: Any) -> "Lanes":
        emit = self.builder.icmp_signed if self.integral else self.builder.fcmp_ordered
        return Lanes(self.builder, emit(symbol, self.value, self.like(other).value))

    return operator


class Lanes:
    """A vector in registers. The other operand of an operator is converted with `like`."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.element, self.width = value.type.element, value.type.count
        self.integral = isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", reflected=True)
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")

    def __neg__(self) -> "Lanes":
        return Lanes(self.builder, self.builder.fneg(self.value))

    def __invert__(self) -> "Lanes":
        return Lanes(self.builder, self.builder.not_(self.value))

    def __abs__(self) -> "Lanes":
        return self.intrinsic("fabs")

    @property
    def info(self) -> np.finfo:
        return np.finfo(np.float64 if self.element == DOUBLE else np.float32)

    def like(self, other: Any) -> "Lanes":
        """Converts a number, an LLVM scalar, other lanes, or the vector at a `Cursor` to lanes of this type."""
        kind = self.value.type
        if isinstance(other, int | float):
            return Lanes(self.builder, kind([self.element(other)] * self.width))
        if isinstance(other, ir.Value):
            first = self.builder.insert_element(kind(None), convert(self.builder, other, self.element), INT32(0))
            return Lanes(self.builder, first).shuffle([0] * self.width)
        return (other if isinstance(other, Lanes) else other.load()).to(self.element)

    def to(self, element: ir.Type) -> "Lanes":
        return Lanes(self.builder, convert(self.builder, self.value, ir.VectorType(element, self.width)))

    def view(self, element: ir.Type) -> "Lanes":
        """Reinterprets the bits as lanes of another type, which may change the number of lanes."""
        width = self.width * _bits(self.element) // _bits(element)
        return Lanes(self.builder, self.builder.bitcast(self.value, ir.VectorType(element, width)))

    def bits(self) -> "Lanes":
        return self.view(ir.IntType(self.info.bits))

    def shuffle(self, picks: Any) -> "Lanes":
        picks = ir.VectorType(INT32, len(picks))(list(picks))
        return Lanes(self.builder, self.builder.shuffle_vector(self.value, self.value.type(None), picks))

    def split(self, width: int) -> list["Lanes"]:
        return [self.shuffle(range(start, start + width)) for start in range(0, self.width, width)]

    def intrinsic(self, name: str, *others: Any) -> "Lanes":
        kind, operands = self.value.type, [self.like(other).value for other in others]
        return Lanes(self.builder, call(self.builder, f"llvm.{name}.{mangled(kind)}", kind, self.value, *operands))

    def fenced(self) -> "Lanes":
        """The same bits as floats, behind a barrier that keeps LLVM from merging their producer with their consumer."""
        return self.view(FLOAT).intrinsic("arithmetic.fence")

    def each(self, name: str, *scalars: ir.Value) -> "Lanes":
        """Calls the C library's function `name` on each lane in turn."""
        builder, result = self.builder, Variable(self)
        with loop(builder, INT64(0), INT64(self.width)) as lane:
            lanes = result.get().value
            answer = call(builder, name, self.element, builder.extract_element(lanes, lane), *scalars)
            result.set(Lanes(builder, builder.insert_element(lanes, answer, lane)))
        return result.get()

    def sqrt(self) -> "Lanes":
        return self.intrinsic("sqrt")

    def fma(self, factor: Any, addend: Any) -> "Lanes":
        """`self · factor + addend`, rounded once where the processor can."""
        return self.intrinsic("fmuladd", factor, addend)

    def replaced_where(self, condition: "Lanes", other: Any) -> "Lanes":
        """These lanes, but `other`'s where the condition holds."""
        return Lanes(self.builder, self.builder.select(condition.value, self.like(other).value, self.value))

    def at_least(self, bound: Any) -> "Lanes":
        """The larger of these lanes and `bound`. Like `at_most`, it keeps a NaN in these lanes."""
        bound = self.like(bound)
        return self.replaced_where(bound > self, bound)

    def at_most(self, bound: Any) -> "Lanes":
        bound = self.like(bound)
        return self.replaced_where(bound < self, bound)

    def is_nan(self) -> "Lanes":
        return Lanes(self.builder, self.builder.fcmp_unordered("uno", self.value, self.value))

    def indices(self) -> "Lanes":
        return Lanes(self.builder, ir.VectorType(INT32, self.width)(list(range(self.width))))

    def halved(self) -> "Lanes":
        """The sum of the lower and the upper half."""
        return self.shuffle(range(self.width // 2)) + self.shuffle(range(self.width // 2, self.width))

    def total(self) -> ir.Value:
        return self.builder.extract_element(self.totals(1).value, INT32(0))

    def totals(self, parts: int) -> "Lanes":
        """Divides the lanes into `parts` equal parts, and returns the sum of each."""
        if (half := self.width // parts // 2) == 0:
            return self
        lower = [lane for lane in range(self.width) if not lane & half]
        return (self.shuffle(lower) + self.shuffle([lane + half for lane in lower])).totals(parts)

    def any(self) -> ir.Value:
        return call(self.builder, f"llvm.vector.reduce.or.{mangled(self.value.type)}", ir.IntType(1), self.value)

    def any_outside(self, low: Any, high: Any, width: int) -> ir.Value:
        """Whether any lane fails low < lane < high, for positive bounds. `width` is the number of lanes in a register.

        Positive floats are ordered as their bits are, and the bits of a NaN or a negative number lie outside any such
        range. So integer minima and maxima can reduce several registers to one, before a single test.
        """
        least, *others = self.bits().split(width)
        most = least
        for register in others:
            least, most = least.at_most(register), most.at_least(register)
        low, high = (self.split(width)[0].like(bound).bits() for bound in (low, high))
        return ((least <= low) | (most >= high)).any()


def concatenated(vectors: list[Lanes]) -> Lanes:
    """Joins vectors of one type. The last one is repeated as needed to make the number of vectors a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    builder, picks = vectors[0].builder, list(range(2 * vectors[0].width))
    pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
    mask = ir.VectorType(INT32, len(picks))(picks)
    return concatenated([Lanes(builder, builder.shuffle_vector(low.value, high.value, mask)) for low, high in pairs])


class Variable:
    """Lanes that a loop or a branch changes: a stack slot, which LLVM turns back into a register."""

    def __init__(self, start: Lanes) -> None:
        self.builder = start.builder
        self.slot = cgutils.alloca_once_value(self.builder, start.value)

    def get(self) -> Lanes:
        return Lanes(self.builder, self.builder.load(self.slot))

    def set(self, lanes: Lanes) -> None:
        self.builder.store(lanes.value, self.slot)
