"""The kernel families. A kernel is all that a back end is told about a job, and this file is the back ends' contract.

**Operands.** A launch takes one buffer for each of `kernel.inputs` and `kernel.outputs`, in that order:

    inputs:  the data, then the residual (if `kernel.residual`), then the coefficients (if the family has any)
    outputs: the output, then the sum (if `kernel.residual`)

Every buffer is contiguous. Every buffer except the coefficients has `kernel.size` elements, and no dimension is 0. A
kernel writes its outputs and nothing else. If `kernel.may_overwrite(i)` is true, output `i` may be the same buffer as
input `i`, whatever the other outputs do. An output never shares memory with any other buffer, but the data and the
residual may be the same buffer.

**Each element** goes through these stages, in one pass over memory, in the type `kernel.dtype.compute`:

1. Load. A half type or an integer becomes the float of the same value. The host has already folded an integer input's
   scale into the coefficients or into epsilon, and its zero point too, except in `Statistics` (see its `zero_point`).
2. Add, if `kernel.residual`. `x = data + residual` is rounded to `kernel.dtype` (nearest even) and stored as the sum.
   The later stages see that rounded value. `kernel.dtype` is then a float type.
3. The family's formula, which ends in its epilogue and gives `y`.
4. Store, as `kernel.output_dtype`. A float type is rounded once, to nearest even. An integer type gets
   `clamp(round(y · multiplier) + zero_point)`, with the numbers of `kernel.conversion`: `round` takes ties to even and
   comes before the addition, `clamp` is to the type's range (infinities too), and a NaN becomes `zero_point`.

The input is float64 if and only if the output is. Any other pair of dtypes can occur, unless the family forbids it.

**Structure and numbers.** A kernel's *structure* is the part of it that selects compiled code: the dtypes, the flags,
the enumerations, and which of a few classes its shape falls in. Every other field is passed to the code as an argument,
so requests can cause only a bounded number of compilations.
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
"""A Window result no larger than this meets the error bound even if its divisor is several times too large or small."""


class EpilogueFunction(StrEnum):
    """The activation that ends a kernel. Each propagates NaN, and treats infinity as its formula does in IEEE 754."""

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
    function: EpilogueFunction = EpilogueFunction.IDENTITY
    a: float = 0.0
    b: float = 0.0


@dataclass(frozen=True)
class Conversion:
    """The type and quantization of the output. A kernel has none if it writes the same float type that it reads."""

    dtype: DType
    multiplier: float = 1.0
    """For an integer type, the reciprocal of its scale, which is a positive normal float32. For a float type, 1."""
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
    """Whether the output may overwrite the input, because an element is never read after its result is written."""

    dtype: DType
    """The type of the data, and also of the residual and the sum."""
    _: KW_ONLY
    conversion: Conversion | None = None
    residual: bool = False

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of elements of the data."""

    @property
    def coefficients(self) -> Operand | None:
        """The kernel's table of coefficients, if it has one.

        The host computes the table from the operator's parameters in float64, and rounds it once.
        """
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

    The sum runs from `before` positions below an element to `after` positions above it, along both the height and the
    width. For a window on one axis, `height` is 1. Positions outside the tensor add 0. `before` and `after` are each at
    most 127, and may be longer than the axis. The data is of a float type. There are no coefficients, no residual and
    no conversion.

    The *base* is `kappa + coeff · Σ x²`. If the divisor overflows, plain arithmetic gives 0. Where 0 could be wrong,
    the kernel must write NaN instead: see `largest_zeroed`. If the divisor underflows, the kernel must also write NaN,
    unless the result is negligible: see `least_base`.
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
        """The largest |x| whose true result is certainly within 1e-5 of 0 when the base overflows.

        The limit may be infinite. A base that overflows is at least `least`, and is also at least coeff · x². So for a
        beta of ½ or more, the result is largest at the x where those two bounds are equal.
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
        """The |base| below which underflow may have made the divisor wrong, or 0 if kappa keeps every base above that.

        For a smaller base the result must be NaN, unless both the result and `x` are within NEGLIGIBLE of 0.
        `subnormals` says whether the device keeps subnormal numbers. `power_dtype` is the type in which the device
        computes the power, and defaults to the compute type.
        """
        if not self.beta or not (self.kappa or self.coeff):  # The divisor is exactly 1, 0 or infinite.
            return 0.0
        info, least = np.finfo(self.dtype.compute.numpy), 0.0
        if self.coeff:
            # Underflow can take up to `loss` from each square, and from the product with coeff. The total error must
            # stay below 2^-18 of the base, even after the power has multiplied it by beta.
            loss = float(info.smallest_subnormal if subnormals else info.tiny)
            terms = (self.before + self.after + 1) ** (1 if self.height == 1 else 2)
            least = 2**18 * loss * (abs(self.coeff) * terms + 1) * max(1, abs(self.beta))
        if self.beta > 1:  # The power can underflow where the base does not.
            least = max(least, float(np.finfo((power_dtype or self.dtype.compute).numpy).tiny) ** (1 / self.beta))
        return least if abs(self.kappa) < least else 0.0


class Statistic(StrEnum):
    VARIANCE = "variance"  # (x − mean) / sqrt(population variance + epsilon)
    MEAN_SQUARE = "mean_square"  # x / sqrt(mean of x² + epsilon)
    NORM = "norm"  # x / max(sqrt(Σ x²), epsilon), or NaN if the sum is NaN


@dataclass(frozen=True)
class Statistics(Family):
    """`epilogue(normalized · scale[j] + shift[j])` over `[outer, rows, kept, columns]`.

    The statistic is taken over `rows` and `columns` together, once for each `outer` and `kept`.
    `j = (k · columns + column) // repeat`, and the coefficients are `[2, kept · columns // repeat]`: scales, shifts.
    `repeat` divides `columns`, or is `kept · columns`. `epsilon` is 0, or a positive normal number of the compute type.

    With a residual, `rows` and `kept` are 1, and each input is read from memory only once if a row fits in the caches.

    The result must be right for all finite elements, even if their squares or differences overflow or underflow in the
    compute type: `[1e30, −1e30]` has the norm 1.41e30. A kernel detects this case from the sum of squares, which is
    either not finite, or tiny while epsilon is tiny too. It then computes that statistic again, with the elements and
    epsilon scaled by a power of two. This check must not slow down ordinary data. A GPU may flush subnormal numbers to
    0.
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
    shifts_differ: bool = True
    """If not, all the shifts are equal, so the CPU reads only the first, and has more cache for long rows."""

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

    `channels` is 2 or more, with no upper limit. The cases that must be fastest are 3 and 4 channels, from uint8 NHWC
    to NCHW. If no element changes its position, the operator uses `Affine` instead.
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
    """`output[i] = table[input[i]]`, on bytes. One compiled kernel thus serves every activation between 8-bit types.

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
