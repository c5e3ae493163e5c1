"""Computes a candidate's scale and shift, and checks that folding them does not cost too much precision.

A fold rounds s · W to the weights' dtype. The terms s · mean and t then have to cancel each other. If the mean is many
standard deviations from zero, as with raw features, both terms are large, and so is the rounding error compared with
the signal that is left.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from normserve.models.accuracy import default_tolerance
from normserve.models.fold.onnx.affine import AffineMap
from normserve.models.fold.onnx.draft import DEFAULT_EPSILON, STANDARD_NORMAL, FoldDraft, InputStatistics
from normserve.models.onnx.graph import NORM, attribute, op, operands
from normserve.models.refusals import CannotRewrite
from normserve.models.rounding import unit_roundoff

_NEGLIGIBLE_GAMMA = 1e-2
"""A channel counts as switched off by training if its gamma is below this fraction of the largest gamma."""
_DEVIATIONS = 3
"""The largest values of a tensor are assumed to lie this many standard deviations from its mean."""
_HEADROOM = 16
"""When a fold crosses a Cast, the largest values must stay this factor inside both ends of the narrower range."""


@dataclass(frozen=True)
class ChannelScaling:
    """What a candidate computes: y = scale · x + shift. The arrays align with the tensor's first axes."""

    scale: np.ndarray
    shift: np.ndarray
    statistics: InputStatistics

    @property
    def affine(self) -> AffineMap:
        return AffineMap(self.scale, self.shift)

    @property
    def is_identity(self) -> bool:
        return bool((self.scale == 1).all() and not self.shift.any())

    def largest_output(self, given: InputStatistics) -> float:
        """An estimate of the largest |y| for an input with the given statistics."""
        centre = self.scale * given.mean + self.shift
        return float(np.max(np.abs(centre) + _DEVIATIONS * np.abs(self.scale) * given.deviation))


def scaling_of(draft: FoldDraft) -> ChannelScaling:
    """The scale and shift of the draft's candidate. This also sets the draft's `smallest_scale`."""
    if draft.candidate.is_norm:
        [norm] = draft.candidate.nodes
        scaling, gamma = _of_norm(draft, norm), draft.read_float64(norm, 1, "gamma")[None]
    else:
        scaling = _of_chain(draft)
        gamma = scaling.scale
    active = np.abs(gamma) > _NEGLIGIBLE_GAMMA * np.abs(gamma).max()
    draft.smallest_scale = float(np.abs(scaling.scale[active]).min(initial=np.inf))
    return scaling


def _of_norm(draft: FoldDraft, norm: ir.Node) -> ChannelScaling:
    _, scale, shift = draft.statistics(norm)
    shape = draft.editor.shapes.get(operands(norm)[0], ())
    if any(isinstance(a, int) and a != b for a, b in zip(shape[1:], scale.shape, strict=False)):
        raise CannotRewrite(
            f"{draft.possessive(norm)} parameters have shape {list(scale.shape)}, which does not fit its input"
        )
    deviation = np.sqrt(draft.read_float64(norm, 4, "var") + attribute(norm, "epsilon", DEFAULT_EPSILON))
    return ChannelScaling(
        scale[None], shift[None], InputStatistics(draft.read_float64(norm, 3, "mean")[None], deviation[None])
    )


def _of_chain(draft: FoldDraft) -> ChannelScaling:
    scale, shift, data = np.ones(()), np.zeros(()), draft.candidate.data
    for node in draft.candidate.nodes:
        draft.check_broadcast(node)
        index = operands(node).index(data)
        constant, data = draft.read_float64(node, 1 - index, "constant"), node.outputs[0]
        if op(node) == "Mul":
            scale, shift = scale * constant, shift * constant
        elif op(node) == "Div":
            scale, shift = scale / constant, shift / constant
        elif op(node) == "Add":
            shift = shift + constant
        else:
            scale, shift = (-scale, constant - shift) if index else (scale, shift - constant)
    scale, shift = (_aligned(draft, array) for array in np.broadcast_arrays(scale, shift))
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        raise CannotRewrite("it divides by zero, or one of its constants is not finite")
    # A chain stores no statistics. To be safe, assume that its shift subtracts the input's mean, as in a batch norm.
    divisor = np.where(scale == 0, np.inf, scale)
    guess = InputStatistics(-shift / divisor, np.maximum(1, 1 / np.abs(divisor)))
    return ChannelScaling(scale, shift, draft.candidate.statistics or guess)


def _aligned(draft: FoldDraft, array: np.ndarray) -> np.ndarray:
    """Gives a constant the rank of the data. Broadcasting aligns it with the last axes, but a map needs the first."""
    if array.size == 1 and array.ndim < 2:
        return array.reshape(())
    shape = draft.shape(draft.candidate.data, draft.candidate.nodes[0])
    array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    if any(extent not in (1, own) for extent, own in zip(array.shape, shape, strict=True)):
        raise CannotRewrite("its constants may broadcast its input across the channels")
    return array


def check_precision(draft: FoldDraft, scaling: ChannelScaling, into_producer: bool) -> None:
    """Refuses a drafted fold if the model's dtypes lack the precision or the range for it."""
    # A fold that changes only a bias does not round the weights again, so it cannot lose the signal.
    only_a_bias = into_producer and not draft.cast_to and (scaling.scale == 1).all()
    if not only_a_bias:
        _check_cancellation(draft, scaling, "it")
    # A batch norm that absorbs the candidate has its own mean moved into its beta, where it must cancel too.
    for norm in (node for node in draft.targets if op(node) == NORM and not into_producer):
        _check_cancellation(draft, _of_norm(draft, norm), draft.name(norm))
    if not into_producer:
        mean, deviation = scaling.statistics
        largest = float(np.max(np.abs(mean) + _DEVIATIONS * deviation))
    else:  # a layer's output before a chain is assumed to have mean 0 and standard deviation 1
        largest = scaling.largest_output(scaling.statistics if draft.candidate.is_norm else STANDARD_NORMAL)
    for dtype in sorted(draft.cast_to):
        limits = ml_dtypes.finfo(dtype.numpy)
        if not _HEADROOM * float(limits.smallest_normal) <= largest <= float(limits.max) / _HEADROOM:
            raise CannotRewrite(f"values of about {largest:.3g} would have to pass through {dtype}")


def _check_cancellation(draft: FoldDraft, scaling: ChannelScaling, who: str) -> None:
    """Refuses the fold if the mean is so large that rounding loses the signal. `who` starts the message."""
    mean = scaling.statistics.mean
    ratio = np.abs(scaling.scale * mean).max() / scaling.largest_output(scaling.statistics)
    for dtype in sorted(draft.rounded_to | draft.cast_to):
        if (loss := unit_roundoff(dtype) * ratio) > default_tolerance(dtype.itemsize == 2) / 2:
            raise CannotRewrite(
                f"{who} subtracts a mean of up to {np.abs(mean).max():.4g}, so rounding would lose the signal in "
                f"{dtype} (an error of up to {loss:.1g})"
            )
