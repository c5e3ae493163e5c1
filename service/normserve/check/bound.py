"""How far a sound kernel may be from the float64 reference, element by element. docs/bound.md has the formulas.

An operator's record gives its `ErrorTerms`, and `element_bounds` adds what all operators share: roundings to a half
type, the activation, and the final rounding. `u` is the unit roundoff of the type that the kernel computes in, and `v`
is that of the half type that it stores in.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from normserve.operators.accuracy import STEP_TOLERANCE
from normserve.operators.activation_functions import Activation, Name
from normserve.operators.base import Arrays
from normserve.tensors import Descriptor, DType

PRODUCT_ERROR = 16
"""In units of u. It covers about six products, quotients and roots, each of which may be off by 2 ulp on a GPU."""
ADDEND_ERROR = 4
"""In units of u times each addend. It covers two products and a sum, as in x · scale + (beta − mean · scale)."""
RANDOM_WALK_ERROR = 3
"""In units of u · sqrt(n) times the largest partial sum. It is five standard deviations of n independent roundings."""
_DRIFT_MARGIN = 2
"""The safety factor on the error that a plain running sum is measured to have."""
_CANCELLATION_ERROR = 8
"""In units of u times the terms that cancel in an activation's usual formula, such as 1 and erf in gelu."""
_HALF_MARGIN = 0.5
"""In units of v. It covers one rounding of the squares or of their mean, whose error the square root halves."""
_SECOND_ORDER = 2**-6
"""The fraction by which a few roundings to bfloat16 can enlarge an error that was there before."""
_EXACT_ACTIVATIONS = (Name.RELU, Name.ABS, Name.BOUNDED_RELU, Name.LU_BOUNDED_RELU)
"""These only select a value or change its sign, so they add no rounding error."""


@dataclass(frozen=True)
class ErrorTerms:
    """An output before its activation, written as `product + shift`, with the error of computing it."""

    product: np.ndarray
    error: np.ndarray | float
    """The largest error of `product + shift` in the compute type, before any rounding to a half type."""
    shift: np.ndarray | None = None
    gamma: np.ndarray | float = 1.0
    """The factor that magnifies an underflow in the half type. It is 0 if the product is an input, and so is exact."""
    mean: np.ndarray | float = 0.0
    """The error, in units of v, that comes from storing the computed mean in a half type."""


def roundoff(dtype: DType) -> float:
    """The unit roundoff: the largest relative error of one rounding to this type."""
    return float(ml_dtypes.finfo(dtype.numpy).eps) / 2


def dequantization_offset(data: Descriptor) -> float:
    """The size of s · z. A kernel may dequantize as s · q − s · z, and its rounding error is then relative to that."""
    return abs(data.quantization.scale * data.quantization.zero_point) if data.quantization else 0.0


def affine_terms(
    x: np.ndarray, mean: np.ndarray, scale: np.ndarray, shift: np.ndarray | None, compute: DType, offset: float = 0.0
) -> ErrorTerms:
    """The terms of `(x − mean) · scale + shift`. `offset` is the `dequantization_offset` of x."""
    product = (x - mean) * scale
    addends = (np.abs(x) + np.abs(mean) + offset) * np.abs(scale) + (0 if shift is None else np.abs(shift))
    error = roundoff(compute) * (PRODUCT_ERROR * np.abs(product) + ADDEND_ERROR * addends)
    return ErrorTerms(product, error, shift, np.maximum(1, np.abs(scale)))


def residual_terms(
    error_terms: Callable[[Arrays], dict[str, ErrorTerms]], values: Arrays, dtype: DType
) -> dict[str, ErrorTerms]:
    """The terms of an operator that first adds a residual, from the function that gives its terms without one.

    The definition normalizes the rounded sum. Many kernels normalize the sum before they round it, which is as good.
    """
    exact = values["input"] + values["residual"]
    rounded = dtype.round(exact).astype(np.float64)
    parameters = {slot: value for slot, value in values.items() if slot != "residual"}
    terms, unrounded = (error_terms(parameters | {"input": x})["output"] for x in (rounded, exact))
    error = terms.error + np.nan_to_num(np.abs(unrounded.product - terms.product)) * (1 + _SECOND_ORDER)
    return {"output": replace(terms, error=error), "sum": ErrorTerms(rounded, np.abs(exact - rounded), gamma=0.0)}


def sum_error(rows: np.ndarray, compute: DType) -> np.ndarray:
    """The largest error of summing each row in order: a random walk, plus the drift of roundings that go one way.

    The worst case, n · u · Σ|t|, is too loose for float32: at n = 100,000 it is 0.6%, which would hide 600 missing
    terms. Each addition rounds by at most u times its partial sum, with a standard deviation of at most 1/√3 of that,
    and independent roundings add up as a random walk. When small terms are added to a large sum, the roundings drift
    one way instead. No formula predicts that, so it is measured. Pairwise, blocked and vectorized sums lose less.
    """
    u, length = roundoff(compute), rows.shape[1]
    if compute is DType.FLOAT64:  # No wider type can measure the drift, but the worst case is tight enough.
        return u * length * np.abs(rows).sum(axis=1, keepdims=True)
    terms = rows.astype(compute.numpy)
    exact = np.cumsum(terms, axis=1, dtype=np.float64)
    largest = np.abs(exact).max(axis=1, keepdims=True)
    # In another order, the partial sums of mixed signs can grow to about the row's Euclidean length.
    largest = np.maximum(largest, np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None])
    exact -= np.cumsum(terms, axis=1)
    drift = np.abs(exact, out=exact).max(axis=1, keepdims=True)
    return RANDOM_WALK_ERROR * u * math.sqrt(length) * largest + _DRIFT_MARGIN * drift


def element_bounds(
    terms: ErrorTerms, activation: Activation | None, data: DType, compute: DType, output: Descriptor
) -> np.ndarray:
    """The largest error that a sound kernel may have in each element of `output`, in real (dequantized) values."""
    # A kernel that makes integers from half-precision data may round to that half type on the way.
    stored = data if output.dtype.is_integer else output.dtype
    u, is_half = roundoff(compute), stored.itemsize == 2
    v = roundoff(stored) if is_half else 0.0
    # Near 0, a GPU may flush a subnormal to zero, and a half type loses half the spacing of its subnormals.
    underflow = float(np.finfo(compute.numpy).tiny)
    if is_half:
        underflow += v * float(ml_dtypes.finfo(stored.numpy).tiny)

    def rounding(value: np.ndarray) -> np.ndarray:
        return v * np.abs(value) + underflow

    value, error = terms.product, terms.error
    if np.any(terms.gamma):
        error = error + (1 + _HALF_MARGIN) * rounding(value) + underflow * terms.gamma + v * terms.mean
    if terms.shift is not None:
        error = error + rounding(value) * (terms.shift != 0)
        value = value + terms.shift
    if activation and activation.function is not Name.IDENTITY:
        if np.any(terms.gamma):
            error = error + rounding(value)
        value, error = _through_activation(activation, value, error, u)
        if activation.function not in _EXACT_ACTIVATIONS:
            error = error + rounding(value)
    if output.dtype.is_integer:
        return np.asarray(error + rounding(value) + STEP_TOLERANCE * output.step)
    # The final rounding loses half the spacing of floats at the value. That is up to twice as tight as v · |value|.
    spacing = np.ldexp(roundoff(stored), np.frexp(np.abs(value) + error)[1] - 1)
    return error + np.where(value == 0, 0, spacing) + underflow


def _through_activation(
    activation: Activation, x: np.ndarray, error: np.ndarray | float, u: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns f(x) and its error, which is how far f moves within the error of x, plus the error of computing f."""
    value = activation.reference(x)
    # Rounding the argument of an exponential acts as one more relative error of x.
    error = error + ADDEND_ERROR * u * np.abs(x)
    below, above = activation.reference(x - error), activation.reference(x + error)
    moved = np.maximum(np.abs(below - value), np.abs(above - value))
    # If x is so near 0 that its sign is uncertain, sqrt may rightly give either a number or NaN.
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
    return value, moved + u * (PRODUCT_ERROR * np.abs(value) + _CANCELLATION_ERROR * cancelled)
