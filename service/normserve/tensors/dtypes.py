"""The element types: each one's range and its name in every file format, and the quantization of integer types."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import ml_dtypes
import numpy as np


class Choice(StrEnum):
    """The base class of enumerations that a request gives as text. Looking up a member ignores letter case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return {member.lower(): member for member in cls}.get(value.lower()) if isinstance(value, str) else None


class DType(Choice):
    """An element type. `DType(text)` accepts its name, its safetensors or /v2 name, or an alias, in any letter case."""

    numpy: np.dtype
    itemsize: int
    is_integer: bool
    lowest: float
    highest: float
    """`lowest` and `highest` are the ends of the type's finite range."""
    npy: str | None
    """Its `descr` in an npy header, without the byte order; None if the format cannot hold it."""
    safetensors: str
    v2: str
    """Its `datatype` in the Open Inference Protocol."""
    aliases: tuple[str, ...]

    # name, NumPy's type, npy, safetensors, /v2, aliases
    FLOAT32 = "float32", np.float32, "f4", "F32", "FP32"
    FLOAT16 = "float16", np.float16, "f2", "F16", "FP16"
    BFLOAT16 = "bfloat16", ml_dtypes.bfloat16, None, "BF16", "BF16"
    FLOAT64 = "float64", np.float64, "f8", "F64", "FP64"
    UINT8 = "uint8", np.uint8, "u1", "U8", "UINT8", "QASYMM8"
    INT8 = "int8", np.int8, "i1", "I8", "INT8", "S8", "QASYMM8_SIGNED"

    def __new__(
        cls, name: str, scalar: type = float, npy: str | None = None, safetensors: str = "", v2: str = "", *aliases: str
    ) -> Self:
        # Only the member definitions above call this. The defaults let a type checker accept the look-up `DType(text)`.
        member = str.__new__(cls, name)
        member._value_ = name
        member.numpy = np.dtype(scalar)
        member.itemsize = member.numpy.itemsize
        member.is_integer = member.numpy.kind in "iu"
        limits = (ml_dtypes.iinfo if member.is_integer else ml_dtypes.finfo)(scalar)
        member.lowest, member.highest = float(limits.min), float(limits.max)
        member.npy, member.safetensors, member.v2, member.aliases = npy, safetensors, v2, aliases
        return member

    @classmethod
    def _missing_(cls, value: object) -> "DType | None":
        return _BY_ANY_NAME.get(value.lower()) if isinstance(value, str) else None

    @staticmethod
    def of(array: np.ndarray) -> "DType":
        return BY_NUMPY[array.dtype]

    @property
    def compute(self) -> "DType":
        """The type that kernels calculate in. Every type narrower than float32 is for storage only."""
        return self if self is DType.FLOAT64 else DType.FLOAT32

    def round(self, values: np.ndarray) -> np.ndarray:
        """Rounds `values` to this float type in a single step. Values that are too large for it become infinite."""
        with np.errstate(over="ignore", invalid="ignore"):
            if self is DType.BFLOAT16 and values.dtype == np.float64:
                # ml_dtypes rounds to float32 first, which can turn a near-tie into a tie and so round twice. Rounding
                # to float32 with "round to odd" avoids that.
                near = values.astype(np.float32)
                towards_zero = near.view(np.uint32) - (np.abs(near) > np.abs(values))
                values = np.asarray(towards_zero | (near != values), np.uint32).view(np.float32)
            return values.astype(self.numpy, copy=False)


FLOATS = tuple(dtype for dtype in DType if not dtype.is_integer)

BY_NUMPY = {dtype.numpy: dtype for dtype in DType}
BY_NPY = {dtype.npy: dtype for dtype in DType if dtype.npy}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in DType}
_BY_ANY_NAME = {name.lower(): dtype for dtype in DType for name in (dtype, dtype.safetensors, dtype.v2, *dtype.aliases)}


@dataclass(frozen=True)
class Quantization:
    """An element `q` stands for the real value `scale · (q − zero_point)`."""

    scale: float = 1.0
    zero_point: int = 0

    def __str__(self) -> str:
        return f"scale {self.scale!r} and zero point {self.zero_point}"

    def dequantize(self, elements: np.ndarray) -> np.ndarray:
        """Returns the real values that the elements stand for, in float64."""
        return np.asarray(self.scale * (elements.astype(np.float64) - self.zero_point))

    def steps(self, values: np.ndarray, dtype: DType) -> np.ndarray:
        """Divides real values by the scale and clamps them to the range of `dtype`, without rounding. NaN becomes 0."""
        with np.errstate(all="ignore"):
            steps = np.asarray(values, np.float64) / self.scale
        steps = np.where(np.isnan(steps), 0, steps)
        return np.clip(steps, dtype.lowest - self.zero_point, dtype.highest - self.zero_point)

    def quantize(self, values: np.ndarray, dtype: DType) -> np.ndarray:
        """`clamp(round(value / scale) + zero_point)`, with ties to even."""
        return np.asarray(np.rint(self.steps(values, dtype)) + self.zero_point).astype(dtype.numpy)


UNSCALED = Quantization()
"""The quantization of an integer tensor that specifies none: each element stands for its own value."""
