"""What a batch norm or a chain computes, the values that it will see, and whether they survive a fold.

Folding s · x + t rounds s · W, and leaves the large terms s · mean and t to cancel after that. Where the mean is many
deviations from zero, as with raw features, the rounding error is no longer small beside what is left.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from normserve.models.accuracy import default_tolerance
from normserve.models.fold.onnx.affine import Affine
from normserve.models.fold.onnx.move import DEFAULT_EPSILON, Move
from normserve.models.fold.onnx.subjects import STANDARD, Statistics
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
    statistics: Statistics

    @property
    def affine(self) -> Affine:
        return Affine(self.scale, self.shift)

    @property
    def is_identity(self) -> bool:
        return bool((self.scale == 1).all() and not self.shift.any())

    def largest_output(self, given: Statistics) -> float:
        centre = self.scale * given.mean + self.shift
        return float(np.max(np.abs(centre) + _DEVIATIONS * np.abs(self.scale) * given.deviation))


def scaling_of(move: Move) -> Scaling:
    if move.subject.is_norm:
        [norm] = move.subject.nodes
        scaling, gamma = _of_norm(move, norm), move.exact(norm, 1, "gamma")[None]
    else:
        scaling = _of_chain(move)
        gamma = scaling.scale
    matter = np.abs(gamma) > _NEGLIGIBLE_GAMMA * np.abs(gamma).max()
    move.least_scale = float(np.abs(scaling.scale[matter]).min(initial=np.inf))
    return scaling


def _of_norm(move: Move, norm: ir.Node) -> Scaling:
    _, scale, shift = move.statistics(norm)
    shape = move.editor.shapes.get(operands(norm)[0], ())
    if any(isinstance(a, int) and a != b for a, b in zip(shape[1:], scale.shape, strict=False)):
        raise CannotRewrite(
            f"{move.whose(norm)} parameters have shape {list(scale.shape)}, which does not fit its input"
        )
    deviation = np.sqrt(move.exact(norm, 4, "var") + attribute(norm, "epsilon", DEFAULT_EPSILON))
    return Scaling(scale[None], shift[None], Statistics(move.exact(norm, 3, "mean")[None], deviation[None]))


def _of_chain(move: Move) -> Scaling:
    scale, shift, data = np.ones(()), np.zeros(()), move.subject.data
    for node in move.subject.nodes:
        move.check_broadcast(node)
        index = operands(node).index(data)
        constant, data = move.exact(node, 1 - index, "constant"), node.outputs[0]
        if op(node) == "Mul":
            scale, shift = scale * constant, shift * constant
        elif op(node) == "Div":
            scale, shift = scale / constant, shift / constant
        elif op(node) == "Add":
            shift = shift + constant
        else:
            scale, shift = (-scale, constant - shift) if index else (scale, shift - constant)
    scale, shift = (_aligned(move, array) for array in np.broadcast_arrays(scale, shift))
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        raise CannotRewrite("it divides by zero, or one of its constants is not finite")
    # A chain has no statistics. The careful guess is that its shift takes a mean away, as a batch norm's does.
    divisor = np.where(scale == 0, np.inf, scale)
    guess = Statistics(-shift / divisor, np.maximum(1, 1 / np.abs(divisor)))
    return Scaling(scale, shift, move.subject.statistics or guess)


def _aligned(move: Move, array: np.ndarray) -> np.ndarray:
    """Broadcasting lines a constant up with the last axes of the data; this gives it all of them."""
    if array.size == 1 and array.ndim < 2:
        return array.reshape(())
    shape = move.shape(move.subject.data, move.subject.nodes[0])
    array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    if any(extent not in (1, own) for extent, own in zip(array.shape, shape, strict=True)):
        raise CannotRewrite("its constants may broadcast its input across the channels")
    return array


def check_precision(move: Move, scaling: Scaling, into_producer: bool) -> None:
    """Refuses a planned fold that the model's types are too narrow for."""
    only_a_bias = into_producer and not move.cast_to and (scaling.scale == 1).all()  # no weight is rounded again
    if not only_a_bias:
        _check_cancellation(move, scaling, "it")
    for norm in (node for node in move.into if op(node) == NORM and not into_producer):  # whose mean goes into its beta
        _check_cancellation(move, _of_norm(move, norm), move.name(norm))
    if not into_producer:
        mean, deviation = scaling.statistics
        largest = float(np.max(np.abs(mean) + _DEVIATIONS * deviation))
    else:  # what a layer hands to a chain is taken to be standard
        largest = scaling.largest_output(scaling.statistics if move.subject.is_norm else STANDARD)
    for dtype in sorted(move.cast_to):
        limits = ml_dtypes.finfo(dtype.numpy)
        if not _HEADROOM * float(limits.smallest_normal) <= largest <= float(limits.max) / _HEADROOM:
            raise CannotRewrite(f"values of about {largest:.3g} would have to pass through {dtype}")


def _check_cancellation(move: Move, scaling: Scaling, who: str) -> None:
    mean = scaling.statistics.mean
    ratio = np.abs(scaling.scale * mean).max() / scaling.largest_output(scaling.statistics)
    for dtype in sorted(move.rounded_to | move.cast_to):
        if (loss := unit_roundoff(dtype) * ratio) > default_tolerance(dtype.itemsize == 2) / 2:
            raise CannotRewrite(
                f"{who} takes away a mean of up to {np.abs(mean).max():.4g}, which would drown the rest in {dtype} "
                f"(an error of up to {loss:.1g})"
            )
