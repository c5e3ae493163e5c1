"""Folds one pair of a layer and its batch norm: checks that their tensors fit, computes new ones, and verifies them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from normserve.errors import Invalid, Problem, quoted
from normserve.models.accuracy import relative_error
from normserve.models.checkpoint.file import FLOATS, CheckpointEntry, computed
from normserve.models.fold import int8
from normserve.models.fold.checkpoint.architectures import NORM_KEYS
from normserve.models.fold.checkpoint.keys import key
from normserve.models.fold.options import Pair, Treatment
from normserve.models.refusals import CannotRewrite, unknown_name
from normserve.models.rounding import check_fits, check_statistics, fits, largest, scaled
from normserve.operators.batch_normalization import BatchNormalization
from normserve.operators.fuse_batch_normalization import (
    FuseBatchNormalization,
    WeightsFormat,
    fold_statistics,
    weights_view,
)
from normserve.pipeline.options import option
from normserve.tensors import Descriptor, DType, Layout

Entries = Mapping[str, CheckpointEntry]
"""A checkpoint's tensors by their canonical keys (see keys.py)."""
_TEST_PATCHES = 8


def prefixes(entries: Entries, name: str) -> list[str]:
    """The names of the modules that have a tensor called `name`."""
    return [prefix for prefix, _, last in (each.rpartition(".") for each in entries) if last == name]


@dataclass(frozen=True)
class ResolvedPair:
    """A layer and the batch norm after it, with the defaults for the weights' format and epsilon filled in."""

    layer: str
    norm: str
    weights_format: WeightsFormat
    groups: int
    epsilon: float

    @classmethod
    def of(cls, pair: Pair, epsilon: float | None, weights_format: WeightsFormat) -> "ResolvedPair":
        epsilon = epsilon if pair.epsilon is None else pair.epsilon
        if epsilon is None:
            raise no_epsilon()
        return cls(pair.layer, pair.norm, pair.weights_format or weights_format, pair.groups, epsilon)

    def keys(self, entries: Entries) -> dict[str, str]:
        """The keys of the pair's tensors that exist, by the input names of the fuse_batch_normalization operator."""
        names = {"weights": key(self.layer, "weight"), "bias": key(self.layer, "bias")}
        names |= {
            slot: key(self.norm, name)
            for slot, name in zip(("gamma", "beta", "mean", "var"), NORM_KEYS[:4], strict=True)
        }
        return {slot: name for slot, name in names.items() if name in entries}

    def check(self, entries: Entries, field: str) -> Iterator[Problem]:
        """Yields the problems that make this an invalid pair. `field` is its place in the options, such as pairs[0]."""
        keys = self.keys(entries)
        if "weights" not in keys:
            raise unknown_name(f"{field}.layer", self.layer, "layer", prefixes(entries, "weight"))
        if "var" not in keys or "mean" not in keys:
            raise unknown_name(f"{field}.norm", self.norm, "batch norm", prefixes(entries, "running_var"))
        if key(self.layer, "running_var") in entries:
            message = f"{field}.layer: {quoted(self.layer, 200)} is a batch norm, not a convolution or a dense layer"
            yield Problem("bad_pair", f"{field}.layer", message)
        fuse = FuseBatchNormalization(epsilon=self.epsilon, weights_format=self.weights_format, groups=self.groups)
        for problem in fuse.check({slot: Descriptor(entries[name].shape) for slot, name in keys.items()}, {}):
            yield Problem(problem.code, field, f"{field}, {quoted(self.norm, 200)}: {problem.message}")

    def fold(self, entries: Entries, treatment: Treatment) -> dict[str, CheckpointEntry | None]:
        """Returns the new tensor for each key that changes, or None for a key that is removed."""
        keys = self.keys(entries)
        for name in keys.values():
            if entries[name].dtype not in FLOATS:
                raise CannotRewrite(
                    f"{name} is {entries[name].dtype}, and only float types of 16 bits or more can be scaled"
                )
        weights = entries[keys["weights"]]
        if not weights.nbytes:
            raise CannotRewrite(f"{keys['weights']} is empty")
        scale, bias = self._scale_and_bias(entries)
        check_statistics(scale, bias)

        def product(dtype: DType) -> np.ndarray:
            return scaled(weights.values(), {(self.weights_format, self.groups): scale}, dtype)

        kind = FLOATS[weights.dtype]
        # The product of the maxima is only an upper bound, so compute the real weights before refusing.
        if not fits(largest(weights.values()) * largest(scale), kind):
            check_fits(product(DType.FLOAT64), kind, keys["weights"])
        changes: dict[str, CheckpointEntry | None] = {
            keys["weights"]: computed(weights.dtype, weights.shape, lambda: product(kind))
        }

        def vector(name: str, values: np.ndarray | float) -> None:
            dtype, full = entries.get(name, weights).dtype, np.full(scale.shape, values, np.float64)
            check_fits(full, FLOATS[dtype], name)
            changes[name] = computed(dtype, scale.shape, lambda: full)

        if treatment is Treatment.REMOVE:
            changes |= {key(self.norm, name): None for name in NORM_KEYS if key(self.norm, name) in entries}
            vector(key(self.layer, "bias"), bias)
        else:
            # A neutral batch norm only adds the fused bias. If it has no beta, a mean of −bias does that.
            mean = 0 if "beta" in keys else -bias
            for slot, values in (("bias", 0), ("gamma", 1), ("beta", bias), ("mean", mean), ("var", 1 - self.epsilon)):
                if slot in keys:
                    vector(keys[slot], values)
        return changes

    def _scale_and_bias(self, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
        vectors = {slot: entries[name].values() for slot, name in self.keys(entries).items() if slot != "weights"}
        return fold_statistics(epsilon=self.epsilon, **vectors)

    def scaled(self, entries: Entries) -> int8.ScaledLayer:
        """The layer and the factors that the fold applies to it, for the warning about int8 quantization."""
        factors = {(self.weights_format, self.groups): self._scale_and_bias(entries)[0]}
        return int8.ScaledLayer(self.layer, entries[key(self.layer, "weight")].values, factors)

    def error(self, original: Entries, folded: Entries) -> float | None:
        """The relative difference between the pair's outputs before and after the fold."""
        return relative_error(self._run(original), self._run(folded))

    def _run(self, entries: Entries) -> np.ndarray:
        """Applies the layer to seeded patches, one for each output position, and then the batch norm, if any."""
        values = {slot: entries[name].values().astype(np.float64) for slot, name in self.keys(entries).items()}
        weights = values.pop("weights")
        groups, outer, _, inner = view = weights_view(weights.shape, self.weights_format, self.groups)
        patches = np.random.default_rng(0).standard_normal((_TEST_PATCHES, groups, outer, inner))
        output = np.einsum("ngoi,goci->ngc", patches, weights.reshape(view), optimize=True).reshape(_TEST_PATCHES, -1)
        output += values.pop("bias", 0)
        if not values:
            return output
        return BatchNormalization(epsilon=self.epsilon, activation=None).reference(
            {"input": output, **values}, Layout.NCHW
        )["output"]


def no_epsilon() -> Invalid:
    message = (
        f"a checkpoint does not store its epsilon, so {option('epsilon')} is required: PyTorch trains with 1e-5 by "
        "default and Keras with 1e-3, and the wrong one gives wrong numbers that no check here can notice"
    )
    return Invalid.at("epsilon", "missing_field", message)
