"""The input normalization to bake in: the new model takes `raw` where the old one took (raw · rescale − mean) / std."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Normalization:
    input: str
    mean: np.ndarray
    """One number, or one for each of the old model's channels. So is `std`."""
    std: np.ndarray
    rescale: float
    reverse: bool
    old_dtype: np.dtype
    new_dtype: np.dtype
    rank: int
    old_axis: int
    """That of the channels."""
    new_axis: int

    @property
    def channels(self) -> int | None:
        """How many there are, if the mean or the deviation tells."""
        return count if (count := max(self.mean.size, self.std.size)) > 1 else None

    @property
    def permutation(self) -> list[int]:
        """Of the Transpose from the new layout to the old."""
        order = [axis for axis in range(self.rank) if axis != self.new_axis]
        order.insert(self.old_axis, self.new_axis)
        return order

    def along(self, vector: np.ndarray, axis: int) -> np.ndarray:
        """Shaped so that it broadcasts along `axis` of the input."""
        return vector.reshape((-1,) + (1,) * (self.rank - 1 - axis) if vector.size > 1 else ())

    def apply(self, raw: np.ndarray) -> np.ndarray:
        """What the old model takes for `raw`. The check uses this, and the rewrite does not."""
        values = np.moveaxis(raw.astype(np.float64), self.new_axis, -1) * self.rescale
        values = ((values[..., ::-1] if self.reverse else values) - self.mean) / self.std
        return np.ascontiguousarray(np.moveaxis(values, -1, self.old_axis), self.old_dtype)

    def plausible(self, seeded: np.ndarray) -> np.ndarray:
        """Raw values for a run with no sample. Floats are those that normalize to the seeded ones."""
        if seeded.dtype.kind != "f":
            return seeded
        mean, std = (self.along(each[:: -1 if self.reverse else 1], self.new_axis) for each in (self.mean, self.std))
        return ((seeded * std + mean) / self.rescale).astype(seeded.dtype)
