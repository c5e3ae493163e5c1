"""How far a sound kernel may be from the float64 reference, element by element. docs/check.md has the derivation.

`u` is the unit roundoff of the type that the kernel computes in, and `v` that of the half type that it stores in.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from normserve.kernels import Statistic
from normserve.operators.activation_functions import IDENTITY, Activation, Name
from normserve.operators.base import Activated, Arrays, Operator, along_channels
from normserve.operators.batch_normalization import BatchNormalization, gain
from normserve.operators.fuse_batch_normalization import FuseBatchNormalization, scale_weights
from normserve.operators.local_response_normalization import LocalResponseNormalization, window_sum
from normserve.operators.statistical import Statistical
from normserve.tensors import DType, Layout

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
_STEP_MARGIN = 0.01


@dataclass(frozen=True)
class Terms:
    """An output before its activation, `product + shift`, with the error that computing it may leave."""

    product: np.ndarray
    error: np.ndarray | float
    shift: np.ndarray | None = None
    gamma: np.ndarray | float = 1.0
    """What multiplies the product's first rounding to a half type."""


def roundoff(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps) / 2


def output_terms(operator: Operator, values: Arrays, layout: Layout, compute: DType) -> dict[str, Terms]:
    """The terms of each output, for float64 values that are not empty."""
    u = roundoff(compute)
    match operator:
        case Statistical():
            return {"output": _statistical(operator, values, layout, compute)}
        case LocalResponseNormalization():
            return {"output": _local_response(operator, values["input"], layout, u)}
        case BatchNormalization():
            vectors = {slot: along_channels(value, values["input"].ndim, layout) for slot, value in values.items()
                       if value.ndim == 1}  # fmt: skip
            scale = gain(vectors["var"], operator.epsilon, vectors.get("gamma"))
            return {"output": _affine(values["input"], vectors["mean"], scale, vectors.get("beta"), u)}
        case FuseBatchNormalization():
            scale = gain(values["var"], operator.epsilon, values.get("gamma"))
            weights = scale_weights(values["weights"], scale, operator.weights_format, operator.groups)
            bias = _affine(values.get("bias", np.zeros_like(scale)), values["mean"], scale, values.get("beta"), u)
            return {"fused_weights": Terms(weights, _PRODUCT * u * np.abs(weights)), "fused_bias": bias}
        case _:
            # An activation alone starts from exact values, unless they were dequantized.
            return {"output": Terms(values["input"], u * np.abs(values["input"]), gamma=0.0)}


def _affine(x: np.ndarray, mean: np.ndarray, scale: np.ndarray, shift: np.ndarray | None, u: float) -> Terms:
    product = (x - mean) * scale
    addends = (np.abs(x) + np.abs(mean)) * np.abs(scale) + (0 if shift is None else np.abs(shift))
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


def _statistical(operator: Statistical, values: Arrays, layout: Layout, compute: DType) -> Terms:
    shape, u = values["input"].shape, roundoff(compute)
    grouping = operator.grouping(shape, layout)
    rows, length = grouping.to_rows(values["input"]), grouping.length
    is_norm = operator.statistic is Statistic.NORM
    floor = operator.epsilon if is_norm else math.sqrt(operator.epsilon)
    # Scaling a row by a power of 2 changes no rounding, and keeps its squares in range.
    exponent = np.frexp(np.maximum(np.abs(rows).max(axis=1, keepdims=True), floor))[1]
    rows, floor_squared = np.ldexp(rows, -exponent), np.square(np.ldexp(floor, -exponent))

    if operator.statistic is Statistic.VARIANCE:
        mean = rows.mean(axis=1, keepdims=True)
        mean_error = sum_error(rows, compute) / length + 2 * u * np.abs(mean)
        centring_error = mean_error + _ADDEND * u * (np.abs(rows) + np.abs(mean))
        rows -= mean
    else:
        mean_error = centring_error = np.zeros((1, 1))
    squares, count = np.square(rows), 1 if is_norm else length
    power = squares.sum(axis=1, keepdims=True) / count
    # A mean that is off by e adds e² to a two-pass variance, and up to about e · deviation to Welford's.
    power_error = sum_error(squares, compute) / count + mean_error * (mean_error + np.sqrt(power))
    del squares
    radicand = np.maximum(power, floor_squared) if is_norm else power + floor_squared
    reciprocal = 1 / np.sqrt(radicand)
    rows *= reciprocal
    error = np.abs(rows) * (_PRODUCT * u + power_error / (2 * radicand)) + centring_error * reciprocal

    gamma = operator.scale(values, layout)
    shift = np.asarray(operator.shift(values, layout)) if "beta" in values else None
    error = grouping.from_rows(error, shape) * np.abs(gamma) + (0 if shift is None else _ADDEND * u * np.abs(shift))
    return Terms(grouping.from_rows(rows, shape) * gamma, error, shift, np.maximum(1, np.abs(gamma)))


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


def element_bounds(operator: Operator, terms: Terms, compute: DType, stored: DType, step: float = 1.0) -> np.ndarray:
    """The largest error of a sound result in the dtype `stored`. `step` is the scale of an integer result."""
    u, is_integer = roundoff(compute), stored.numpy.kind in "iu"
    is_half = not is_integer and stored.itemsize == 2
    v = roundoff(stored) if is_half else 0.0
    # What a rounding loses near 0: half the spacing of a half type's subnormals, or all that a GPU flushes.
    underflow = float(np.finfo(compute.numpy).tiny)
    if is_half:
        underflow += v * float(ml_dtypes.finfo(stored.numpy).tiny)

    def rounding(value: np.ndarray) -> np.ndarray:
        return v * np.abs(value) + underflow

    value, error = terms.product, terms.error
    if np.any(terms.gamma):
        error = error + rounding(value) + underflow * terms.gamma
    if terms.shift is not None:
        error = error + rounding(value)
        value = value + terms.shift
    activation = operator.applied if isinstance(operator, Activated) else IDENTITY
    if activation.function is not Name.IDENTITY:
        if np.any(terms.gamma):
            error = error + rounding(value)
        value, error = _through_activation(activation, value, error, u)
        if activation.function not in _EXACT:
            error = error + rounding(value)
    if is_integer:
        return np.asarray(error + (0.5 + _STEP_MARGIN) * step)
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
