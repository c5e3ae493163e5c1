"""The input normalization to bake in: the new model takes `raw` where the old one took (raw · rescale − mean) / std."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Normalization:
    """How the new model's input differs from the old model's: its values, dtype, layout and channel order."""

    input: str
    """The name of the input."""
    mean: np.ndarray
    """One number, or one for each channel in the old model's order. `std` has the same form."""
    std: np.ndarray
    rescale: float
    reverse: bool
    """Whether the new input has its channels in the opposite order to the old one."""
    old_dtype: np.dtype
    new_dtype: np.dtype
    rank: int
    old_axis: int
    """The channel axis of the old input."""
    new_axis: int
    """The channel axis of the new input."""
    axis_is_known: bool
    """False if the model does not show its channel axis. All channels are then treated alike, and both axes are 0."""

    @property
    def channels(self) -> int | None:
        """The number of channels, or None if the mean and the std are single numbers."""
        return count if (count := max(self.mean.size, self.std.size)) > 1 else None

    @property
    def depends_on_axis(self) -> bool:
        """Whether choosing another channel axis would give a different model."""
        return bool(np.ptp(self.mean) or np.ptp(self.std) or self.reverse or self.new_axis != self.old_axis)

    @property
    def permutation(self) -> list[int]:
        """The `perm` attribute of the Transpose that turns the new layout into the old one."""
        order = [axis for axis in range(self.rank) if axis != self.new_axis]
        order.insert(self.old_axis, self.new_axis)
        return order

    def along(self, vector: np.ndarray, axis: int) -> np.ndarray:
        """Reshapes a vector of per-channel values so that it broadcasts along `axis` of the input."""
        return vector.reshape((-1,) + (1,) * (self.rank - 1 - axis) if vector.size > 1 else ())

    def apply(self, raw: np.ndarray) -> np.ndarray:
        """Turns an input of the new model into the matching input of the old one.

        Only verification uses this, so a mistake in the nodes that are baked into the model is not repeated here.
        """
        values = np.moveaxis(raw.astype(np.float64), self.new_axis, -1) * self.rescale
        values = ((values[..., ::-1] if self.reverse else values) - self.mean) / self.std
        return np.ascontiguousarray(np.moveaxis(values, -1, self.old_axis), self.old_dtype)

    def plausible(self, seeded: np.ndarray) -> np.ndarray:
        """Turns seeded noise into a realistic input of the new model, for a run that has no sample.

        Floats are scaled and shifted so that normalizing them gives the noise back. Integer pixels need no change.
        """
        if seeded.dtype.kind != "f":
            return seeded
        mean, std = (self.along(each[:: -1 if self.reverse else 1], self.new_axis) for each in (self.mean, self.std))
        return ((seeded * std + mean) / self.rescale).astype(seeded.dtype)
