"""How far a sound kernel may be from the float64 reference, element by element. docs/bound.md has the derivation.

`u` is the unit roundoff of the type that the kernel computes in, and `v` that of the half type that it stores in.
"""

import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from normserve.kernels import Statistic
from normserve.operators.accuracy import STEP_TOLERANCE
from normserve.operators.activation import ActivationLayer
from normserve.operators.activation_functions import IDENTITY, Activation, Name
from normserve.operators.base import Activated, Arrays, Operator, along_channels
from normserve.operators.batch_normalization import BatchNormalization, gain
from normserve.operators.fuse_batch_normalization import FuseBatchNormalization, scale_weights
from normserve.operators.image_normalization import ImageNormalization
from normserve.operators.local_response_normalization import LocalResponseNormalization, window_sum
from normserve.operators.statistical import Statistical
from normserve.tensors import Descriptor, DType, Layout

_PRODUCT = 16
"""In u: a chain of about six products, quotients and roots, of which a GPU's may each be off by two last places."""
_ADDEND = 4
"""In u of each addend: two products and the sum, as in x · scale + (beta − mean · scale)."""
_RANDOM_WALK = 3
"""In u · sqrt(n) of the largest partial sum: five or more standard deviations of n independent roundings."""
_DRIFT = 2
"""The margin on what the textbook's own sum is measured to lose."""
_CANCELLATION = 8
"""In u of the terms that cancel in an activation's usual formula, as 1 and erf do in gelu."""
_HALF_MARGIN = 0.5
"""In v: what the root makes of one rounding of the squares or of their mean."""
_SECOND_ORDER = 2**-6
"""The share by which a few roundings to bfloat16 can enlarge an error that was there before."""


@dataclass(frozen=True)
class Terms:
    """An output, `activation(product + shift)`, with the error that computing its argument may leave."""

    product: np.ndarray
    error: np.ndarray | float
    shift: np.ndarray | None = None
    gamma: np.ndarray | float = 1.0
    """What multiplies the product's first rounding to a half type; 0 if the product is given, and needs none."""
    mean: np.ndarray | float = 0.0
    """What multiplies the rounding of a measured mean to a half type."""
    activation: Activation = IDENTITY


def roundoff(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps) / 2


def output_terms(operator: Operator, values: Arrays, data: Descriptor, compute: DType) -> dict[str, Terms]:
    """The terms of each output, for real values in float64 that are not empty."""
    if "residual" in values:
        return _with_residual(operator, dict(values), data, compute)
    u, layout = roundoff(compute), data.layout
    # A kernel may dequantize as s · q − s · z, which rounds at the size of s · z.
    offset = abs(data.quantization.scale * data.quantization.zero_point) if data.quantization else 0.0
    x = values[operator.slots[0].name]
    match operator:
        case Statistical():
            terms = _statistical(operator, values, data, compute, offset)
        case LocalResponseNormalization():
            terms = _local_response(operator, x, layout, u)
        case BatchNormalization():
            vectors = {slot: along_channels(each, x.ndim, layout) for slot, each in values.items() if each.ndim == 1}
            scale = gain(vectors["var"], operator.epsilon, vectors.get("gamma"))
            terms = _affine(x, vectors["mean"], scale, vectors.get("beta"), u, offset)
        case ImageNormalization():
            mean, std = (along_channels(values[slot], 4, operator.output_layout or layout) for slot in ("mean", "std"))
            rescaled = operator.reference({"input": x, "mean": np.zeros(1), "std": np.ones(1)}, layout)["output"]
            terms = _affine(rescaled, mean, 1 / std, None, u, offset * abs(operator.rescale))
        case FuseBatchNormalization():
            scale = gain(values["var"], operator.epsilon, values.get("gamma"))
            weights = scale_weights(x, scale, operator.weights_format, operator.groups)
            bias = _affine(values.get("bias", np.zeros_like(scale)), values["mean"], scale, values.get("beta"), u)
            return {"fused_weights": Terms(weights, _PRODUCT * u * np.abs(weights)), "fused_bias": bias}
        case _:
            assert isinstance(operator, ActivationLayer), f"{operator.operator} has no bound"
            terms = Terms(x, u * (np.abs(x) + _ADDEND * offset), gamma=0.0)
    return {"output": replace(terms, activation=operator.applied) if isinstance(operator, Activated) else terms}


def _with_residual(
    operator: Operator, values: dict[str, np.ndarray], data: Descriptor, compute: DType
) -> dict[str, Terms]:
    """The definition normalizes the rounded sum. Many kernels normalize it before they round it, which is as good."""
    residual = values.pop("residual")
    exact = values["input"] + residual
    rounded = data.dtype.round(exact).astype(np.float64)
    terms, other = (output_terms(operator, values | {"input": x}, data, compute)["output"] for x in (rounded, exact))
    error = terms.error + np.nan_to_num(np.abs(other.product - terms.product)) * (1 + _SECOND_ORDER)
    return {"output": replace(terms, error=error), "sum": Terms(rounded, np.abs(exact - rounded), gamma=0.0)}


def _affine(
    x: np.ndarray, mean: np.ndarray, scale: np.ndarray, shift: np.ndarray | None, u: float, offset: float = 0.0
) -> Terms:
    product = (x - mean) * scale
    addends = (np.abs(x) + np.abs(mean) + offset) * np.abs(scale) + (0 if shift is None else np.abs(shift))
    return Terms(product, u * (_PRODUCT * np.abs(product) + _ADDEND * addends), shift, np.maximum(1, np.abs(scale)))


def sum_error(rows: np.ndarray, compute: DType) -> np.ndarray:
    """What adding each row up, one by one, may lose: independent roundings, plus the drift of those that are not."""
    u, length = roundoff(compute), rows.shape[1]
    if compute is DType.FLOAT64:  # no wider type can measure the drift, and even the worst case is tight enough here
        return u * length * np.abs(rows).sum(axis=1, keepdims=True)
    terms = rows.astype(compute.numpy)
    exact = np.cumsum(terms, axis=1, dtype=np.float64)
    largest = np.abs(exact).max(axis=1, keepdims=True)
    # In another order the partial sums of mixed signs wander elsewhere, about as far as the row's Euclidean length.
    largest = np.maximum(largest, np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None])
    exact -= np.cumsum(terms, axis=1)
    drift = np.abs(exact, out=exact).max(axis=1, keepdims=True)
    return _RANDOM_WALK * u * math.sqrt(length) * largest + _DRIFT * drift


def _statistical(operator: Statistical, values: Arrays, data: Descriptor, compute: DType, offset: float) -> Terms:
    shape, layout, u = data.shape, data.layout, roundoff(compute)
    grouping = operator.grouping(shape, layout)
    rows, length = grouping.to_rows(values["input"]), grouping.length
    is_norm = operator.statistic is Statistic.NORM
    floor = operator.epsilon if is_norm else math.sqrt(operator.epsilon)
    # Scaling a row by a power of 2 changes no rounding, and keeps its squares in range.
    exponent = np.frexp(np.maximum(np.abs(rows).max(axis=1, keepdims=True), floor))[1]
    rows, floor_squared = np.ldexp(rows, -exponent), np.square(np.ldexp(floor, -exponent))
    input_error = np.ldexp(_ADDEND * u * offset, -exponent)

    if operator.statistic is Statistic.VARIANCE:
        mean = rows.mean(axis=1, keepdims=True)
        mean_error = sum_error(rows, compute) / length + 2 * u * np.abs(mean) + input_error
        centring_error = mean_error + _ADDEND * u * (np.abs(rows) + np.abs(mean))
        rows -= mean
    else:
        mean, mean_error, centring_error = 0.0, input_error, input_error
    squares, count = np.square(rows), 1 if is_norm else length
    power = squares.sum(axis=1, keepdims=True) / count
    # A mean that is off by e adds e² to a two-pass variance, and up to about e · deviation to Welford's.
    power_error = sum_error(squares, compute) / count + mean_error * (mean_error + np.sqrt(power * length / count))
    del squares
    radicand = np.maximum(power, floor_squared) if is_norm else power + floor_squared
    reciprocal = 1 / np.sqrt(radicand)
    rows *= reciprocal
    error = np.abs(rows) * (_PRODUCT * u + power_error / (2 * radicand)) + centring_error * reciprocal

    gamma = operator.scale(values, layout)
    shift = np.asarray(operator.shift(values, layout)) if "beta" in values else None
    error = grouping.from_rows(error, shape) * np.abs(gamma) + (0 if shift is None else _ADDEND * u * np.abs(shift))
    terms = Terms(grouping.from_rows(rows, shape) * gamma, error, shift, np.maximum(1, np.abs(gamma)))
    if data.dtype.itemsize != 2 or operator.statistic is not Statistic.VARIANCE:
        return terms
    # A mean that is stored in the half type does no harm while it is no larger than the deviation.
    harmless = np.broadcast_to(np.minimum(np.abs(mean) * reciprocal, 1), rows.shape)
    return replace(terms, mean=grouping.from_rows(harmless, shape) * np.abs(gamma))


def _local_response(operator: LocalResponseNormalization, x: np.ndarray, layout: Layout, u: float) -> Terms:
    axes = operator.axes(x.ndim, layout)
    total = np.square(x)
    for axis in axes:
        total = window_sum(total, axis, *operator.reach)
    # A running window, as Caffe's, adds and subtracts at each step along the axis, and keeps every rounding.
    squared = np.square(np.where(np.isfinite(total), total, 0))
    running = sum(np.sqrt(2 * np.cumsum(squared, axis)) for axis in axes)
    total_error = _RANDOM_WALK * u * (operator.size ** (len(axes) / 2) * total + running)
    base = operator.kappa + operator.coeff * total
    kappa_error = _RANDOM_WALK * u * abs(operator.kappa) * math.sqrt(2 * x.shape[axes[0]])
    base_error = (abs(operator.coeff) * total_error + kappa_error) / np.abs(base)
    # As exp(−beta · log base), the power turns the absolute error of its exponent into a relative one.
    relative = abs(operator.beta) * (base_error + _ADDEND * u * (1 + np.abs(np.log(np.abs(base))))) + _PRODUCT * u
    product = x / base**operator.beta
    return Terms(product, relative * np.abs(product))


def element_bounds(terms: Terms, data: DType, compute: DType, output: Descriptor) -> np.ndarray:
    """The largest error of a sound result that `output` describes, in real values."""
    # Integers that are made from half data may pass through that half type.
    stored = data if output.dtype.is_integer else output.dtype
    u, is_half = roundoff(compute), stored.itemsize == 2
    v = roundoff(stored) if is_half else 0.0
    # What a rounding loses near 0: half the spacing of a half type's subnormals, or all that a GPU flushes.
    underflow = float(np.finfo(compute.numpy).tiny)
    if is_half:
        underflow += v * float(ml_dtypes.finfo(stored.numpy).tiny)

    def rounding(value: np.ndarray) -> np.ndarray:
        return v * np.abs(value) + underflow

    value, error, activation = terms.product, terms.error, terms.activation
    if np.any(terms.gamma):
        error = error + (1 + _HALF_MARGIN) * rounding(value) + underflow * terms.gamma + v * terms.mean
    if terms.shift is not None:
        error = error + rounding(value) * (terms.shift != 0)
        value = value + terms.shift
    if activation.function is not Name.IDENTITY:
        if np.any(terms.gamma):
            error = error + rounding(value)
        value, error = _through_activation(activation, value, error, u)
        if activation.function not in _EXACT:
            error = error + rounding(value)
    if output.dtype.is_integer:
        return np.asarray(error + rounding(value) + STEP_TOLERANCE * output.step)
    # The last rounding loses half the spacing at the value, which is as little as half of v · |value|.
    spacing = np.ldexp(roundoff(stored), np.frexp(np.abs(value) + error)[1] - 1)
    return error + np.where(value == 0, 0, spacing) + underflow


_EXACT = (Name.RELU, Name.ABS, Name.BOUNDED_RELU, Name.LU_BOUNDED_RELU)
"""The activations that only choose among their arguments, and so need no rounding of their own."""


def _through_activation(
    activation: Activation, x: np.ndarray, error: np.ndarray | float, u: float
) -> tuple[np.ndarray, np.ndarray]:
    """f(x), and its error: how far f moves within the error of x, plus what computing f itself may lose."""
    value = activation.reference(x)
    # Rounding the argument of an exponential acts as one more relative error of x.
    error = error + _ADDEND * u * np.abs(x)
    below, above = activation.reference(x - error), activation.reference(x + error)
    moved = np.maximum(np.abs(below - value), np.abs(above - value))
    # Where the interval holds the edge of sqrt's domain, a number and NaN are both right.
    moved = np.where(np.isnan(below) != np.isnan(above), np.inf, moved)
    value = np.where(np.isnan(value), 0, value)
    cancelled: np.ndarray | float
    match activation.function:
        case Name.ELU:
            cancelled = (x <= 0) * abs(activation.scale or 0)
        case Name.TANH:
            cancelled = abs(activation.scale or 0)
        case Name.SOFT_RELU | Name.LOGISTIC:
            cancelled = 1.0
        case Name.SWISH | Name.HARD_SWISH | Name.GELU:
            cancelled = np.abs(x)
        case Name.LINEAR:
            cancelled = abs(activation.offset or 0)
        case _:
            cancelled = 0.0
    return value, moved + u * (_PRODUCT * np.abs(value) + _CANCELLATION * cancelled)
