"""What a batch norm or a chain computes, the values that it will see, and whether they survive a fold.

Folding s · x + t rounds s · W, and leaves the large terms s · mean and t to cancel after that. Where the mean is many
deviations from zero, as with raw features, the rounding error is no longer small beside what is left.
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
_DEVIATIONS = 3
"""How far from their mean the largest values lie."""
_HEADROOM = 16
"""How far from both ends of a narrow type's range the largest values must stay."""


@dataclass(frozen=True)
class Scaling:
    """y = scale · x + shift. The arrays line up with the tensor's first axes."""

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
        centre = self.scale * given.mean + self.shift
        return float(np.max(np.abs(centre) + _DEVIATIONS * np.abs(self.scale) * given.deviation))


def scaling_of(draft: FoldDraft) -> Scaling:
    if draft.candidate.is_norm:
        [norm] = draft.candidate.nodes
        scaling, gamma = _of_norm(draft, norm), draft.read_float64(norm, 1, "gamma")[None]
    else:
        scaling = _of_chain(draft)
        gamma = scaling.scale
    matter = np.abs(gamma) > _NEGLIGIBLE_GAMMA * np.abs(gamma).max()
    draft.smallest_scale = float(np.abs(scaling.scale[matter]).min(initial=np.inf))
    return scaling


def _of_norm(draft: FoldDraft, norm: ir.Node) -> Scaling:
    _, scale, shift = draft.statistics(norm)
    shape = draft.editor.shapes.get(operands(norm)[0], ())
    if any(isinstance(a, int) and a != b for a, b in zip(shape[1:], scale.shape, strict=False)):
        raise CannotRewrite(
            f"{draft.possessive(norm)} parameters have shape {list(scale.shape)}, which does not fit its input"
        )
    deviation = np.sqrt(draft.read_float64(norm, 4, "var") + attribute(norm, "epsilon", DEFAULT_EPSILON))
    return Scaling(
        scale[None], shift[None], InputStatistics(draft.read_float64(norm, 3, "mean")[None], deviation[None])
    )


def _of_chain(draft: FoldDraft) -> Scaling:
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
    # A chain has no statistics. The careful guess is that its shift takes a mean away, as a batch norm's does.
    divisor = np.where(scale == 0, np.inf, scale)
    guess = InputStatistics(-shift / divisor, np.maximum(1, 1 / np.abs(divisor)))
    return Scaling(scale, shift, draft.candidate.statistics or guess)


def _aligned(draft: FoldDraft, array: np.ndarray) -> np.ndarray:
    """Broadcasting lines a constant up with the last axes of the data; this gives it all of them."""
    if array.size == 1 and array.ndim < 2:
        return array.reshape(())
    shape = draft.shape(draft.candidate.data, draft.candidate.nodes[0])
    array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    if any(extent not in (1, own) for extent, own in zip(array.shape, shape, strict=True)):
        raise CannotRewrite("its constants may broadcast its input across the channels")
    return array


def check_precision(draft: FoldDraft, scaling: Scaling, into_producer: bool) -> None:
    """Refuses a planned fold that the model's types are too narrow for."""
    only_a_bias = into_producer and not draft.cast_to and (scaling.scale == 1).all()  # no weight is rounded again
    if not only_a_bias:
        _check_cancellation(draft, scaling, "it")
    for norm in (
        node for node in draft.targets if op(node) == NORM and not into_producer
    ):  # whose mean goes into its beta
        _check_cancellation(draft, _of_norm(draft, norm), draft.name(norm))
    if not into_producer:
        mean, deviation = scaling.statistics
        largest = float(np.max(np.abs(mean) + _DEVIATIONS * deviation))
    else:  # what a layer hands to a chain is taken to be standard
        largest = scaling.largest_output(scaling.statistics if draft.candidate.is_norm else STANDARD_NORMAL)
    for dtype in sorted(draft.cast_to):
        limits = ml_dtypes.finfo(dtype.numpy)
        if not _HEADROOM * float(limits.smallest_normal) <= largest <= float(limits.max) / _HEADROOM:
            raise CannotRewrite(f"values of about {largest:.3g} would have to pass through {dtype}")


def _check_cancellation(draft: FoldDraft, scaling: Scaling, who: str) -> None:
    mean = scaling.statistics.mean
    ratio = np.abs(scaling.scale * mean).max() / scaling.largest_output(scaling.statistics)
    for dtype in sorted(draft.rounded_to | draft.cast_to):
        if (loss := unit_roundoff(dtype) * ratio) > default_tolerance(dtype.itemsize == 2) / 2:
            raise CannotRewrite(
                f"{who} takes away a mean of up to {np.abs(mean).max():.4g}, which would drown the rest in {dtype} "
                f"(an error of up to {loss:.1g})"
            )
