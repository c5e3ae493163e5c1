"""The kernel families: all that a back end is told about a job, and the contract that it must keep.

**Operands.** A launch takes one buffer for each of `kernel.inputs` and `kernel.outputs`, in that order:

    inputs:  the data, then the residual (if `kernel.residual`), then the coefficients (if the family has any)
    outputs: the output, then the sum (if `kernel.residual`)

All are contiguous. All but the coefficients have `kernel.size` elements, and no extent is 0. A kernel writes its
outputs and nothing else. Where `kernel.may_overwrite(i)`, output `i` may be the very buffer of input `i`; each pair is
chosen on its own. No other buffer is shared with an output, but the data and the residual may be one buffer.

**Each element** goes through these stages, in one pass over memory, in the type `kernel.dtype.compute`:

1. Load. A half type or an integer becomes the float of the same value. The host has already folded an integer input's
   scale into the coefficients or into epsilon, and its zero point too, but for `Statistics.zero_point`.
2. Add, if `kernel.residual`. `x = data + residual` is rounded to `kernel.dtype` (nearest even) and stored as the sum.
   The later stages see that rounded value. `kernel.dtype` is then a float type.
3. The family's formula, which ends in its epilogue and gives `y`.
4. Store, as `kernel.output_dtype`. A float type is rounded once, to nearest even. An integer type gets
   `clamp(round(y · multiplier) + zero_point)`, with the numbers of `kernel.conversion`: `round` takes ties to even and
   comes before the addition, `clamp` is to the type's range (infinities too), and a NaN becomes `zero_point`.

The input is float64 exactly when the output is. Every other pair of dtypes occurs, unless the family says otherwise.

**Structure and numbers.** Compiled code may depend on the dtypes, the flags, the enumerations, and a class of the
extents that has few members. Every other field is passed as an argument, so no request can compile without end.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import ClassVar, NamedTuple

import numpy as np

from normserve.tensors import DType, Layout

BACKENDS = ("cpu", "opencl", "gles")
"""The packages in `backends/`, each of which implements every family."""

NEGLIGIBLE = 1e-6
"""A Window's result of this size is within the error bound even if its divisor is off by a factor of several."""


class Function(StrEnum):
    """The last step of a kernel. Each keeps a NaN, and treats infinities as its formula does in IEEE arithmetic."""

    IDENTITY = "identity"
    CLAMP = "clamp"  # min(b, max(a, x)); either bound may be infinite
    LEAKY_RELU = "leaky_relu"  # x if x > 0, else a · x
    ELU = "elu"  # x if x > 0, else a · (e^x − 1)
    SOFT_RELU = "soft_relu"  # ln(1 + e^x), without overflow
    LOGISTIC = "logistic"  # 1 / (1 + e^−x)
    TANH = "tanh"  # a · tanh(b · x)
    HARD_SWISH = "hard_swish"  # x · (min(max(x + 3, 0), 6) / 6)
    SWISH = "swish"  # x / (1 + e^(−a · x))
    GELU = "gelu"  # x · ((1 + erf(x / √2)) / 2)
    ABS = "abs"
    SQUARE = "square"
    SQRT = "sqrt"


@dataclass(frozen=True)
class Epilogue:
    function: Function = Function.IDENTITY
    a: float = 0.0
    b: float = 0.0


@dataclass(frozen=True)
class Conversion:
    """How results are stored, unless that is in the input's own float type."""

    dtype: DType
    multiplier: float = 1.0
    """For an integer type, 1 / its scale: a positive normal float32. It is 1 for a float type."""
    zero_point: int = 0


class Operand(NamedTuple):
    """What one buffer of a launch holds."""

    dtype: DType
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Family(ABC):
    """What all kernels have in common."""

    in_place: ClassVar[bool] = True
    """Whether each result goes where its element came from, after the last time that the element is needed."""

    dtype: DType
    """That of the data, and of the residual and the sum."""
    _: KW_ONLY
    conversion: Conversion | None = None
    residual: bool = False

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of elements of the data."""

    @property
    def coefficients(self) -> Operand | None:
        """The table that the host derives from an operator's parameters, in float64, and rounds once."""
        return None

    @property
    def output_dtype(self) -> DType:
        return self.conversion.dtype if self.conversion else self.dtype

    @property
    def inputs(self) -> tuple[Operand, ...]:
        streamed = (Operand(self.dtype, self.size),) * (1 + self.residual)
        return (*streamed, self.coefficients) if self.coefficients else streamed

    @property
    def outputs(self) -> tuple[Operand, ...]:
        output = Operand(self.output_dtype, self.size)
        return (output, Operand(self.dtype, self.size)) if self.residual else (output,)

    def may_overwrite(self, position: int) -> bool:
        """Whether the output at `position` may be the same buffer as the input there."""
        return self.in_place and self.outputs[position].nbytes == self.inputs[position].nbytes


@dataclass(frozen=True)
class Affine(Family):
    """`epilogue((x − centre[k]) · scale[k] + shift[k])` over `[groups, outer, channels, inner]`.

    `k = group · channels + channel`, and the coefficients are `[3, groups · channels]`: centres, scales, shifts.
    With a residual or a conversion, `groups` is 1.
    """

    groups: int
    outer: int
    channels: int
    inner: int
    epilogue: Epilogue = Epilogue()

    @property
    def size(self) -> int:
        return self.groups * self.outer * self.channels * self.inner

    @property
    def coefficients(self) -> Operand:
        return Operand(self.dtype.compute, 3 * self.groups * self.channels)


@dataclass(frozen=True)
class Window(Family):
    """`x / (kappa + coeff · Σ x²)^beta` over `[outer, height, width, inner]`.

    The sum runs from `before` positions below to `after` above, along both the height and the width (so `height` is 1
    for a window on one axis). Positions outside add 0. Each is at most 127, and may exceed the axis.
    The data is of a float type. There are no coefficients, no residual and no conversion.

    A divisor that overflows makes the result 0. Where that could be wrong, it must be NaN: see `largest_zeroed`.
    Likewise a divisor that underflows must give NaN, unless the result is negligible: see `least_base`.
    """

    in_place: ClassVar[bool] = False

    outer: int
    height: int
    width: int
    inner: int
    before: int
    after: int
    kappa: float
    coeff: float
    beta: float

    @property
    def size(self) -> int:
        return self.outer * self.height * self.width * self.inner

    @property
    def largest_zeroed(self) -> float:
        """The largest |x| whose true result is surely within 1e-5 of 0 if its base has overflowed. It may be infinite.

        Such a base is at least `least`, and also coeff · x², so from a beta of ½ on, results peak where those two meet.
        """
        highest, weight = self.dtype.compute.highest, abs(self.coeff)
        terms = (self.before + self.after + 1) ** 2
        if self.beta <= 0 or not weight or self.dtype.highest * math.sqrt(max(1, weight) * terms) < math.sqrt(highest):
            return math.inf
        least = min(1, weight) * highest
        logarithm = math.log(1e-5) + self.beta * math.log(least)
        if logarithm >= (math.log(least / weight) / 2 if self.beta >= 0.5 else math.log(highest)):
            return math.inf
        return math.exp(logarithm)

    def least_base(self, *, subnormals: bool, power_dtype: DType | None = None) -> float:
        """The |base| below which underflow may have spoiled the divisor. It is 0 if kappa keeps the base above that.

        Below it, the result must be NaN unless both it and `x` are within NEGLIGIBLE of 0. `subnormals` says whether
        the device keeps subnormal numbers. `power_dtype` is what it takes the power in, by default the compute type.
        """
        if not self.beta or not (self.kappa or self.coeff):  # The divisor is exactly 1, 0 or infinite.
            return 0.0
        info, least = np.finfo(self.dtype.compute.numpy), 0.0
        if self.coeff:
            # Each square can lose `loss`, and so can the product with coeff. All that must stay below 2^-18 of the
            # base, even after beta has magnified it.
            loss = float(info.smallest_subnormal if subnormals else info.tiny)
            terms = (self.before + self.after + 1) ** (1 if self.height == 1 else 2)
            least = 2**18 * loss * (abs(self.coeff) * terms + 1) * max(1, abs(self.beta))
        if self.beta > 1:  # The power can underflow where the base does not.
            least = max(least, float(np.finfo((power_dtype or self.dtype.compute).numpy).tiny) ** (1 / self.beta))
        return least if abs(self.kappa) < least else 0.0


class Statistic(StrEnum):
    VARIANCE = "variance"  # (x − mean) / sqrt(population variance + epsilon)
    MEAN_SQUARE = "mean_square"  # x / sqrt(mean of x² + epsilon)
    NORM = "norm"  # x / max(sqrt(Σ x²), epsilon), NaN if the sum is


@dataclass(frozen=True)
class Statistics(Family):
    """`epilogue(normalized · scale[j] + shift[j])` over `[outer, rows, kept, columns]`.

    The statistic is taken over `rows` and `columns` together, once for each `outer` and `kept`.
    `j = (k · columns + column) // repeat`, and the coefficients are `[2, kept · columns // repeat]`: scales, shifts.
    `repeat` divides `columns`, or is `kept · columns`. `epsilon` is 0, or a positive normal number of the compute type.

    With a residual, `rows` and `kept` are 1, and each input is read once if a row fits the caches.

    The result must be right for all finite elements, even where their squares or their differences overflow or vanish
    in the compute type: `[1e30, −1e30]` has the norm 1.41e30. A kernel notices such a statistic by its sum of squares,
    which is not finite, or is tiny and not outweighed by epsilon. It then measures it again, with the elements and
    epsilon scaled by a power of two. Ordinary statistics must not pay for that. A GPU may take a subnormal for 0.
    """

    statistic: Statistic
    outer: int
    rows: int
    kept: int
    columns: int
    repeat: int
    epsilon: float
    epilogue: Epilogue = Epilogue()
    zero_point: int = 0
    """Subtracted from each integer element as it is loaded. It is 0 for floats, and for VARIANCE, where it cancels."""

    @property
    def size(self) -> int:
        return self.outer * self.rows * self.kept * self.columns

    @property
    def coefficients(self) -> Operand:
        return Operand(self.dtype.compute, 2 * self.kept * self.columns // self.repeat)


@dataclass(frozen=True)
class Image(Family):
    """`(x − centre[c]) · scale[c] + shift[c]`, while the channels are moved to another axis, reversed, or both.

    NCHW is `[batch, channels, pixels]` and NHWC is `[batch, pixels, channels]`. Output channel `c` comes from input
    channel `channels − 1 − c` if `reverse`, and else from `c`. The coefficients are `[3, channels]`: centres, scales,
    shifts, in the output's order. There is no epilogue and no residual.

    `channels` is 2 or more, with no upper limit; 3 and 4, from uint8 NHWC to NCHW, are what must be fastest.
    Where no element moves, the operator uses `Affine`.
    """

    in_place: ClassVar[bool] = False

    batch: int
    channels: int
    pixels: int
    input_layout: Layout
    output_layout: Layout
    reverse: bool = False

    @property
    def size(self) -> int:
        return self.batch * self.channels * self.pixels

    @property
    def coefficients(self) -> Operand:
        return Operand(self.dtype.compute, 3 * self.channels)


@dataclass(frozen=True)
class Lookup(Family):
    """`output[i] = table[input[i]]`, on bytes: any activation from one 8-bit type to another, in one structure.

    The coefficients are the table, 256 bytes, and the index is the input's byte read as unsigned. The host has done all
    the arithmetic, so a kernel ignores both dtypes and the numbers of the conversion. There is no residual.
    """

    count: int

    @property
    def size(self) -> int:
        return self.count

    @property
    def coefficients(self) -> Operand:
        return Operand(self.output_dtype, 256)


Kernel = Affine | Window | Statistics | Image | Lookup
