"""With s = gamma / sqrt(var + epsilon): fused_weights = weights · s[c], fused_bias = (bias − mean) · s + beta."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from normserve.errors import Problem
from normserve.kernels import Affine
from normserve.operators import rules
from normserve.operators.base import Arrays, Descriptors, Epsilon, Operator, Slot, widen
from normserve.operators.batch_normalization import BETA, GAMMA, MEAN, VAR, gain
from normserve.operators.fields import Integer
from normserve.tensors import OPEN, Choice, Descriptor, Layout, Shape


class WeightsFormat(Choice):
    # The axes of the weights: O and I are output and input channels, H and W the window, M a depthwise multiplier.
    OIHW = "OIHW"
    OHWI = "OHWI"
    HWIO = "HWIO"
    HWIM = "HWIM"
    IOHW = "IOHW"
    HWOI = "HWOI"

    @property
    def least_rank(self) -> int:
        return 1 if self in ("OIHW", "OHWI", "HWIO") else 2


def weights_view(shape: Shape, weights_format: WeightsFormat, groups: int = 1) -> tuple[int, int, int, int]:
    """The weights as `[groups, outer, channels, inner]`; the output channel is `group · channels + channel`."""
    rank = len(shape)
    first, last = {
        WeightsFormat.OIHW: (0, 1),
        WeightsFormat.OHWI: (0, 1),
        WeightsFormat.HWIO: (rank - 1, rank),
        WeightsFormat.HWIM: (rank - 2, rank),
        WeightsFormat.IOHW: (1, 2),
        WeightsFormat.HWOI: (rank - 2, rank - 1),
    }[weights_format]
    channels = OPEN if OPEN in shape[first:last] else math.prod(shape[first:last])
    return groups, math.prod(shape[:first]) // groups, channels, math.prod(shape[last:])


def fold_statistics(
    mean: np.ndarray,
    var: np.ndarray,
    epsilon: float,
    *,
    gamma: np.ndarray | None = None,
    beta: np.ndarray | None = None,
    bias: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The scale of each output channel, and the fused bias, in float64."""
    given = {"mean": mean, "var": var, "gamma": gamma, "beta": beta, "bias": bias}
    with np.errstate(all="ignore"):
        return _fold(widen({slot: vector for slot, vector in given.items() if vector is not None}), epsilon)


def _fold(wide: Arrays, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
    scale = gain(wide["var"], epsilon, wide.get("gamma"))
    return scale, (wide.get("bias", 0.0) - wide["mean"]) * scale + wide.get("beta", 0.0)


def scale_weights(weights: np.ndarray, scale: np.ndarray, weights_format: WeightsFormat, groups: int = 1) -> np.ndarray:
    """The fused weights in float64."""
    if weights.size == 0:  # `groups` can then be huge, and NumPy refuses a view whose other extents overflow.
        return np.empty(weights.shape)
    view = weights_view(weights.shape, weights_format, groups)
    with np.errstate(all="ignore"):
        scaled = np.multiply(weights.reshape(view), scale.reshape(groups, 1, view[2], 1), dtype=np.float64)
    return scaled.reshape(weights.shape)


class FuseBatchNormalization(Operator):
    """Folds a batch normalization into the weights and bias of the layer before it."""

    operator = "fuse_batch_normalization"
    family = Affine
    slots = (
        Slot("weights", "The weights of a convolution or dense layer, stored as weights_format says.", streamed=True),
        MEAN,
        VAR,
        Slot("bias", "The layer's own bias, one value per channel. It is 0 if absent.", optional=True),
        BETA,
        GAMMA,
    )
    results = ("fused_weights", "fused_bias")
    derived = ("fused_bias",)
    example: ClassVar[dict[str, Any]] = {
        "weights": [[1, 2, 3], [4, 5, 6]],
        "bias": [3, 0],
        "mean": [1, 2],
        "var": [4, 1],
        "gamma": [4, 0.5],
        "epsilon": 1e-5,
        "weights_format": "OIHW",
    }

    epsilon: Epsilon
    weights_format: WeightsFormat = Field(
        description="Where the output channel is: OIHW or OHWI (first axis: PyTorch, ONNX), HWIO (last: Keras), "
        "HWIM (last two: Keras depthwise), IOHW (transposed convolution) or HWOI (Keras's). "
        "There is no default, because square weights in the wrong format pass every rule."
    )
    groups: Integer = Field(
        1,
        description="The number of groups of a transposed convolution. Only IOHW takes a value other than 1.",
        json_schema_extra={"minimum": 1},
    )

    def _check(self, tensors: Descriptors, constants: Arrays) -> Iterator[Problem]:
        weights = tensors["weights"]
        if weights.layout is not Layout.NCHW:
            message = "weights take no layout; leave it out, and say where the output channel is in weights_format"
            yield Problem("layout_mismatch", "weights.layout", message)
        structure = list(self._check_structure(weights))
        yield from structure
        if not structure:
            channels = self._channels(weights.shape)
            expected = f"weights {list(weights.shape)} have {channels} output channels as {self.weights_format}"
            vectors = {field: tensor for field, tensor in tensors.items() if field != "weights"}
            yield from rules.check_vectors(vectors, channels, expected, self._would_fit(weights.shape))
        yield from rules.check_epsilon(self.epsilon)
        yield from rules.check_gain(constants, self.epsilon, weights)

    def _check_structure(self, weights: Descriptor) -> Iterator[Problem]:
        yield from rules.check_rank("weights", weights, self.weights_format.least_rank, f"as {self.weights_format}")
        if self.groups < 1:
            yield Problem("out_of_range", "groups", f"groups is {self.groups}; it must be 1 or more")
        elif self.groups > 1 and self.weights_format is not WeightsFormat.IOHW:
            message = f"groups is {self.groups}, but only IOHW needs it; leave it out for {self.weights_format}"
            yield Problem("groups_mismatch", "groups", message)
        elif weights.rank and weights.shape[0] != OPEN and weights.shape[0] % self.groups:
            message = f"groups is {self.groups}, which does not divide the {weights.shape[0]} of the weights' axis 0"
            yield Problem("groups_mismatch", "groups", message)

    def _channels(self, shape: Shape) -> int:
        channels = weights_view(shape, self.weights_format)[2]
        return OPEN if channels == OPEN else channels * self.groups

    def _other_formats(self, shape: Shape) -> dict[WeightsFormat, int]:
        others = (other for other in WeightsFormat if len(shape) >= other.least_rank)
        return {other: weights_view(shape, other)[2] for other in others}

    def _would_fit(self, shape: Shape) -> dict[int, str]:
        """For each wrong length that a per-channel vector might have, names the formats or shape that would fit it."""
        formats = self._other_formats(shape)
        would_fit = {
            count: f"; weights_format {' or '.join(f for f in formats if formats[f] == count)} would fit"
            for count in formats.values()
        }
        backwards = self._channels(shape[::-1])
        would_fit[backwards] = (
            would_fit.get(backwards, "") + "; " + rules.REVERSED_SHAPE_ADVICE.format(list(shape[::-1]))
        )
        return would_fit

    def infer_outputs(self, tensors: Descriptors) -> dict[str, Descriptor]:
        weights = tensors["weights"]
        channels = OPEN if any(self._check_structure(weights)) else self._channels(weights.shape)
        lengths = (tensor.shape[0] for field, tensor in tensors.items() if field != "weights" and tensor.rank == 1)
        channels = max(lengths, default=OPEN) if channels == OPEN else channels
        return {"fused_weights": weights, "fused_bias": Descriptor((channels,), weights.dtype.compute)}

    def lower(self, tensors: Descriptors) -> Affine:
        weights = tensors["weights"]
        return Affine(weights.dtype, *weights_view(weights.shape, self.weights_format, self.groups))

    def shifts(self, values: Arrays, layout: Layout) -> Mapping[str, np.ndarray | float]:
        return {"fused_weights": 0.0, "fused_bias": values.get("beta", 0.0)}

    def _reference(self, values: Arrays, layout: Layout) -> Arrays:
        scale, bias = _fold(values, self.epsilon)
        weights = scale_weights(values["weights"], scale, self.weights_format, self.groups)
        return {"fused_weights": weights, "fused_bias": bias}

    def _coefficients(self, parameters: Arrays, data: Descriptor) -> np.ndarray:
        table = np.zeros((3, parameters["var"].size))
        table[1] = gain(parameters["var"], self.epsilon, parameters.get("gamma"))
        table[2] = -0.0  # Adding −0 keeps the sign of a zero weight.
        return table

    def _derive(self, parameters: Arrays) -> Arrays:
        return {"fused_bias": _fold(parameters, self.epsilon)[1]}
