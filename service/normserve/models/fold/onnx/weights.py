"""Multiplies a layer's weights by one factor for each channel, whether the weights are float or quantized.

Quantized weights are (q − zero) · step, where step is the quantization scale. A factor s goes into the step: (q − zero)
· (step · s). The step must stay positive, so where s < 0 it is multiplied by |s|, and the integers are mirrored about
the zero point: q' − zero' = −(q − zero). Where s = 0, the step stays and every q is set to the zero point.
"""

import math
from functools import partial

import ml_dtypes
import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx.draft import FoldDraft
from normserve.models.onnx.constants import Scaled
from normserve.models.onnx.graph import attribute, op, operand, operands
from normserve.models.refusals import CannotRewrite
from normserve.models.rounding import check_fits, fits, largest
from normserve.operators.fuse_batch_normalization import WeightsFormat, scale_weights
from normserve.tensors import DType

_MIN_RESOLUTION = 128
"""The largest weight must stay at least this many times its dtype's smallest subnormal number.

Its rounding error is then at most 0.4%. The relative rounding error of a quantization scale is likewise limited to 1 /
128.
"""
_MAX_COPIED_ELEMENTS = 2**18
"""The largest shared weights that may be copied in order to fold a chain.

Without a limit, folding into a language model's head would duplicate the embedding that it is tied to.
"""


def weights_shape(draft: FoldDraft, layer: ir.Node, index: int = 1) -> tuple[int, ...]:
    value = draft.constant(layer, index, "weight")
    stored = draft.constants.stored(value)
    return tuple(stored.shape.numpy()) if stored else draft.constants.read(value).shape


def scale(
    draft: FoldDraft, layer: ir.Node, index: int, factor: np.ndarray, form: WeightsFormat, groups: int = 1
) -> None:
    """Adds the edits that multiply the layer's weights, which are its input `index`, by `factor`."""
    value = draft.constant(layer, index, "weight")
    draft.targets[layer] = None
    if (factor == 1).all():
        return
    if (
        not draft.candidate.is_norm
        and math.prod(weights_shape(draft, layer, index)) > _MAX_COPIED_ELEMENTS
        and _is_shared(value)
    ):
        raise CannotRewrite(f"{draft.name(layer)} shares its weights, and they are too large to copy")
    if chain := _dequantization(value):
        factors = scale_weights(np.ones(weights_shape(draft, layer, index), np.int8), factor, form, groups)
        for node in reversed(chain):
            if op(node) == "Transpose":
                factors = factors.transpose(np.argsort(attribute(node, "perm") or range(factors.ndim)[::-1]))
        _scale_quantized(draft, layer, index, chain, factors)
        return
    if draft.constants.is_quantized(value):
        raise CannotRewrite(f"{draft.name(layer)}'s quantized weights would become float")
    dtype, what = draft.dtype(layer, index), f"{draft.name(layer)}'s folded weights"
    before = draft.constants.scaled.get(value) or Scaled(value, {}, largest(draft.constants.read(value)))
    after = before.times(factor, form, groups)
    peak_before, peak = (math.prod(map(largest, each.factors.values()), start=each.peak) for each in (before, after))
    if not fits(peak, dtype):  # `peak` is only an upper bound, so compute the real weights before refusing
        check_fits(draft.constants.product(after), dtype, what)
    floor = _MIN_RESOLUTION * float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)
    if peak_before * draft.smallest_scale < floor <= peak_before:
        raise CannotRewrite(
            f"{what} would shrink to {peak_before * draft.smallest_scale:.3g}, where {dtype} loses precision"
        )
    draft.rounded_to.add(dtype)
    draft.set_constant(layer, index, draft.constants.of_scaled(after, dtype, weights_shape(draft, layer, index)))


def _is_shared(weights: ir.Value) -> bool:
    """Whether another node uses these weights, or a constant that they are computed from."""
    while len(weights.uses()) == 1:
        node = weights.producer()
        if node is None or not operands(node):
            return False
        weights = operands(node)[0]
    return True


def _dequantization(weights: ir.Value) -> list[ir.Node]:
    """The DequantizeLinear that produces the weights, if any, and then each Transpose or Identity after it."""
    chain: list[ir.Node] = []
    node = weights.producer()
    while node is not None and op(node) in ("Transpose", "Identity"):
        chain.append(node)
        node = operands(node)[0].producer()
    return [node, *reversed(chain)] if node is not None and op(node) == "DequantizeLinear" else []


def _scale_quantized(draft: FoldDraft, layer: ir.Node, index: int, chain: list[ir.Node], factors: np.ndarray) -> None:
    """`chain` is the result of `_dequantization`, and `factors` has one factor for each quantized weight."""
    name, constants, source = draft.name(layer), draft.constants, chain[0]
    integers, steps = constants.read(draft.constant(source, 0, "input")), draft.read_float64(source, 1, "scale")
    given, dtype = operand(source, 2), draft.dtype(source, 1)
    zeros = constants.read(given) if given is not None else np.zeros((), integers.dtype)
    axes = [axis for axis in range(factors.ndim) if (factors != factors.take([0], axis)).any()]
    axis = attribute(source, "axis", 1) % factors.ndim if steps.size > 1 else min(axes, default=0)
    if attribute(source, "block_size") or axes not in ([], [axis]):
        raise CannotRewrite(f"{name}'s weights are not quantized channel by channel along the batch norm's axis")
    if steps.size == 1 and not axes and factors.flat[0] > 0:
        step = _checked_steps(name, steps * factors.flat[0], dtype)
        check_fits(
            draft.read_float64(layer, index, "weight") * factors.flat[0], draft.dtype(layer, index), f"{name}'s weights"
        )
        only_step = [None, draft.new_constant(layer, "quantization scale", step, dtype)]
        draft.edits.append(partial(draft.editor.requantize, layer, index, chain, None, only_step))
        return
    if draft.editor.opset < 13:
        raise CannotRewrite(f"{name}'s weights have one quantization scale, and one for each channel needs opset 13")

    rows = np.moveaxis(integers, axis, 0)
    factor = np.moveaxis(factors, axis, 0).reshape(len(rows), -1)[:, 0]
    steps = _checked_steps(name, steps.ravel() * np.where(factor == 0, 1, np.abs(factor)), dtype)
    new_rows, new_zeros = _mirror(rows.reshape(len(rows), -1), np.broadcast_to(zeros.ravel(), len(rows)), factor)
    reach = np.abs(new_rows.astype(np.float64) - new_zeros.astype(np.float64)[:, None]).max(axis=1)
    check_fits(reach * dtype.round(steps).astype(np.float64), draft.dtype(layer, index), f"{name}'s folded weights")
    parts = [
        None if (factor > 0).all() else constants.of_integers(np.moveaxis(new_rows.reshape(rows.shape), 0, axis)),
        draft.new_constant(layer, "quantization scales", steps, dtype),
        constants.of_integers(new_zeros) if given is not None or new_zeros.any() else None,
    ]
    draft.edits.append(partial(draft.editor.requantize, layer, index, chain, axis, parts))


def _checked_steps(layer: str, steps: np.ndarray, dtype: DType) -> np.ndarray:
    steps = np.asarray(steps)
    if (np.abs(dtype.round(steps).astype(np.float64) - steps) > np.abs(steps) / _MIN_RESOLUTION).any():
        raise CannotRewrite(f"{layer}'s folded quantization scales would not fit their type")
    return steps


def _mirror(rows: np.ndarray, zeros: np.ndarray, factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the integers and zero points for the sign of each channel's factor. `rows` has one row per channel."""
    values, zero, sign = rows.astype(np.float64), zeros.astype(np.float64)[:, None], np.sign(factor)[:, None]
    values = zero + sign * (values - zero)
    if ir.DataType.from_numpy(rows.dtype).is_integer():
        # Mirroring about the zero point keeps symmetric weights symmetric. If a result is out of range, as −(−128)
        # is for int8, mirror that channel about the middle of the range instead, together with its zero point.
        limits = ml_dtypes.iinfo(rows.dtype)
        outside = ((values < limits.min) | (values > limits.max)).any(axis=1, keepdims=True)
        offset = np.where(outside, limits.min + limits.max - 2 * zero, 0)
        values, zero = values + offset, zero + offset
    return values.astype(rows.dtype), zero[:, 0].astype(rows.dtype)
