"""What the elements of an integer tensor stand for."""

from dataclasses import dataclass

import numpy as np

from normserve.tensors.dtypes import DType


@dataclass(frozen=True)
class Quantization:
    """An element `q` stands for the real value `scale · (q − zero_point)`."""

    scale: float = 1.0
    zero_point: int = 0

    def __str__(self) -> str:
        return f"scale {self.scale!r} and zero point {self.zero_point}"

    def dequantize(self, elements: np.ndarray) -> np.ndarray:
        """The real values, in float64."""
        return np.asarray(self.scale * (elements.astype(np.float64) - self.zero_point))

    def steps(self, values: np.ndarray, dtype: DType) -> np.ndarray:
        """Real values as multiples of the scale, not rounded, but clamped to what `dtype` can hold. NaN becomes 0."""
        with np.errstate(all="ignore"):
            steps = np.asarray(values, np.float64) / self.scale
        steps = np.where(np.isnan(steps), 0, steps)
        return np.clip(steps, dtype.lowest - self.zero_point, dtype.highest - self.zero_point)

    def quantize(self, values: np.ndarray, dtype: DType) -> np.ndarray:
        """`clamp(round(value / scale) + zero_point)`, with ties to even."""
        return np.asarray(np.rint(self.steps(values, dtype)) + self.zero_point).astype(dtype.numpy)


UNSCALED = Quantization()
"""That of an integer tensor that states none: each element stands for itself."""
