"""What a batch norm or a chain computes, the values that it will see, and whether they survive a fold.

Folding s · x + t rounds s · W, and leaves the large terms s · mean and t to cancel after that. Where the mean is many
deviations from zero, as with raw features, the rounding error is no longer small beside what is left.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from normserve.models.fold.onnx.affine import Affine
from normserve.models.fold.onnx.move import Move
from normserve.models.fold.onnx.subjects import Statistics
from normserve.models.fold.options import default_bar
from normserve.models.onnx.graph import attribute, op, operands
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


def scaling_of(move: Move, into_producer: bool) -> Scaling:
    if move.subject.is_norm:
        gamma, scaling = _of_norm(move)
    else:
        scaling = _of_chain(move, into_producer)
        gamma = scaling.scale
    matter = np.abs(gamma) > _NEGLIGIBLE_GAMMA * np.abs(gamma).max()
    move.least_scale = float(np.abs(scaling.scale[matter]).min(initial=np.inf))
    return scaling


def _of_norm(move: Move) -> tuple[np.ndarray, Scaling]:
    [norm] = move.subject.nodes
    gamma, scale, shift = move.statistics(norm)
    shape = move.editor.shapes.get(move.subject.data, ())
    if any(isinstance(a, int) and a != b for a, b in zip(shape[1:], scale.shape, strict=False)):
        raise CannotRewrite(f"its parameters have shape {list(scale.shape)}, which does not fit its input")
    deviation = np.sqrt(move.exact(norm, 4, "var") + attribute(norm, "epsilon", 1e-5))
    return gamma[None], Scaling(
        scale[None], shift[None], Statistics(move.exact(norm, 3, "mean")[None], deviation[None])
    )


def _of_chain(move: Move, into_producer: bool) -> Scaling:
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
    # A chain has no statistics. A layer's output is taken to be standard, and so is what a chain hands to a layer.
    divisor = np.where(scale == 0, np.inf, scale)
    guess = Statistics(-shift / divisor, np.maximum(1, 1 / np.abs(divisor)))
    standard = Statistics(np.zeros(()), np.ones(()))
    return Scaling(scale, shift, move.subject.statistics or (standard if into_producer else guess))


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
    mean, deviation = scaling.statistics
    centre = scaling.scale * mean
    largest_input = np.max(np.abs(mean) + _DEVIATIONS * deviation)
    largest_output = np.max(np.abs(centre + scaling.shift) + _DEVIATIONS * np.abs(scaling.scale) * deviation)
    for dtype in sorted(move.rounded_to | move.cast_to):
        loss = unit_roundoff(dtype) * np.abs(centre).max() / largest_output
        if loss > default_bar(dtype.itemsize == 2) / 2:
            raise CannotRewrite(
                f"it takes away a mean of up to {np.abs(mean).max():.4g}, which would drown the rest in {dtype} "
                f"(an error of up to {loss:.1g})"
            )
    largest = largest_output if into_producer else largest_input
    for dtype in sorted(move.cast_to):
        limits = ml_dtypes.finfo(dtype.numpy)
        if not _HEADROOM * float(limits.smallest_normal) <= largest <= float(limits.max) / _HEADROOM:
            raise CannotRewrite(f"values of about {largest:.3g} would have to pass through {dtype}")
