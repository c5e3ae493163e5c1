"""Activations and powers on `Lanes`. Polynomials are fitted at compile time, with one degree for each float type."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.polynomial.polynomial import polyval

from normserve.backends.cpu import processor
from normserve.backends.cpu.jit.simd import DOUBLE, FLOAT, Lanes, call, concatenated
from normserve.kernels import EpilogueFunction

LN2 = math.log(2)
TANH_SATURATES = 8.7
"""From here on, tanh is within one float32 step of 1."""


def _nodes(low: float, high: float) -> np.ndarray:
    """Chebyshev nodes, at which a least-squares fit is close to minimax."""
    return (low + high) / 2 + (high - low) / 2 * np.polynomial.chebyshev.chebpts1(128)


def _polynomial(x: Lanes, coefficients: list[float]) -> Lanes:
    """Evaluates a polynomial by Horner's rule. The constant term comes first."""
    *lower, highest = coefficients
    result = x.like(highest)
    for coefficient in reversed(lower):
        result = result.fma(x, coefficient)
    return result


def _approximate(
    x: Lanes,
    function: Callable[[float], float],
    low: float,
    high: float,
    degrees: tuple[int, int],
    weight: Callable[[float], float] = lambda x: 1.0,
) -> Lanes:
    """Evaluates at `x` a polynomial that approximates `function` between `low` and `high`.

    `degrees` gives the degree for float32 and for float64. A high degree is stable only on an interval around 0.
    """
    nodes = _nodes(low, high)
    values, weights = [function(node) for node in nodes], [weight(node) for node in nodes]
    fit = Chebyshev.fit(nodes, values, degrees[x.element == DOUBLE], domain=[low, high], w=weights)
    return _polynomial(x, fit.convert(kind=Polynomial).coef.real.tolist())


def _rounded_exp2(x: Lanes, factor: Any) -> tuple[Lanes, Lanes]:
    """Returns n = round(x · factor) and 2^n. The power is 0 or infinite if n is just outside the normal exponents."""
    magic = 1.5 * 2.0**x.info.nmant + x.info.maxexp - 1  # Adding it leaves the biased exponent in the lowest bits.
    shifted = x.fma(factor, magic)
    return shifted - magic, (shifted.bits() << x.info.nmant).view(x.element)


def _exp2(x: Lanes, factor: Any) -> Lanes:
    """2^(x · factor). The product may be at most 1 outside the range of normal exponents."""
    n, power = _rounded_exp2(x, factor)
    return _approximate(x.fma(factor, -n), lambda r: 2**r, -0.5, 0.5, (5, 11), lambda r: 2**-r) * power


def _one_plus_exp_of_minus(x: Lanes) -> Lanes:
    """1 + e^−x, which overflows to infinity."""
    return _exp2(x.at_least(-x.info.maxexp * LN2).at_most(40.0), -1 / LN2) + 1.0


def _expm1(x: Lanes) -> Lanes:
    """e^x − 1 for x ≤ 40. The relative error is small near 0 too, because an activation's parameter may magnify it."""
    x = x.at_least(-40.0)
    n, power = _rounded_exp2(x, 1 / LN2)
    r = n.fma(-LN2, x)
    return (_approximate(r, lambda r: math.expm1(r) / r, -LN2 / 2, LN2 / 2, (4, 10)) * r).fma(power, power - 1.0)


def _log2(x: Lanes) -> Lanes:
    """log₂ x for a positive normal x, which is split as 2^e · (1 + f) with 1 + f in [√½, √2)."""
    bits = x.bits()
    exponent = (bits - x.like(math.sqrt(0.5)).bits()) >> x.info.nmant
    f = (bits - (exponent << x.info.nmant)).view(x.element) - 1.0
    ratio = _approximate(f, lambda f: math.log1p(f) / f / LN2, math.sqrt(0.5) - 1, math.sqrt(2) - 1, (7, 18))
    return ratio.fma(f, exponent)


def _soft_relu(x: Lanes) -> Lanes:
    """max(x, 0) + ln(1 + u), with u = e^−|x|."""
    u = _exp2(abs(x).at_most((x.info.maxexp - 1) * LN2), -1 / LN2)
    return _approximate(u - 0.5, lambda v: math.log1p(v + 0.5) / (v + 0.5), -0.5, 0.5, (7, 18)).fma(u, x.at_least(0.0))


@cache
def _tanh_ratio() -> tuple[list[float], list[float]]:
    """The coefficients of P and Q, of degrees 3 and 4, for which x · P(x²) / Q(x²) is within 4e-7 of tanh x.

    The equation P − Q · tanh(x) / x = 0 is linear in them. Dividing it by the last round's Q makes its residual the
    relative error (Sanathanan and Koerner), and raising the weights of large errors makes the fit minimax (Lawson).
    """
    x = _nodes(0.0, TANH_SATURATES)
    powers, ratio = np.vander(x * x, 5, increasing=True), np.tanh(x) / x
    q, weights = np.ones(1), np.ones_like(x)
    for _ in range(30):
        scale = np.sqrt(weights) / (ratio * polyval(x * x, q))
        terms = np.hstack([powers[:, 1:4], -ratio[:, None] * powers[:, 1:]]) * scale[:, None]
        norms = np.linalg.norm(terms, axis=0)
        solution = np.linalg.lstsq(terms / norms, (ratio - 1) * scale, rcond=None)[0] / norms
        p, q = np.append(1, solution[:3]), np.append(1, solution[3:])
        weights *= abs(polyval(x * x, p) / polyval(x * x, q) / ratio - 1)
        weights /= weights.mean()
    return (p / q[-1]).tolist(), (q / q[-1]).tolist()  # A leading 1 turns a multiply-add into a cheaper addition.


def _tanh(x: Lanes) -> Lanes:
    """Float32 uses a ratio of two polynomials, which do not wait for each other as the steps of e^2x do."""
    if x.element == DOUBLE:
        grown = _expm1((x + x).at_most(40.0))
        return grown / (grown + 2.0)
    # Once the square is at its limit, the result grows in proportion to x, and so is clamped to exactly ±1.
    square = (x * x).at_most(TANH_SATURATES**2)
    numerator, denominator = (_polynomial(square, coefficients) for coefficients in _tanh_ratio())
    return (x * numerator / denominator).at_least(-1.0).at_most(1.0)


def _normal_tail(x: float) -> float:
    """Φ(−x), where Φ is the standard normal distribution function."""
    return math.erfc(x / math.sqrt(2)) / 2


def _gelu_float32(x: Lanes) -> Lanes:
    """x · Φ(x) = max(x · t, x − x · t), with the tail t = Φ(−|x|) ≈ 1 / P(|x|)¹⁶, which needs no exponential.

    That is the form of Abramowitz and Stegun's 7.1.28. P keeps growing past the fitted range, so the tail goes to 0.
    The 16th power would multiply P's rounding error by 16. So P is written as 2^(1/16) · (1 + 2 · u), and the first two
    squarings work on the small u, before 1 is added to it.
    """
    u = _approximate(
        abs(x),
        lambda v: ((2 * _normal_tail(v)) ** (-1 / 16) - 1) / 2,
        0.0,
        5.5,
        (7, 7),
        lambda v: _normal_tail(v) ** (17 / 16),  # How much an error in P changes the tail.
    )
    w, root = u.fma(u, u), 2**0.25  # (1 + 2 · u)² = 1 + 4 · w
    divisor = w.fma(16 * root, 8 * root).fma(w, root)  # P⁴
    for _ in range(2):
        divisor *= divisor
    lost = x.at_most(float(x.info.max)) / divisor  # +∞ must give ∞ − 0, while −∞ gives NaN as the formula does.
    return lost.at_least(x - lost)


def _gelu_float64(x: Lanes) -> Lanes:
    """x · Φ(x), from the tail Φ(−|x|), whose logarithm is nearly a parabola. Past `end`, the tail rounds away."""
    end, centre, size = 8.5, 4.25, abs(x)
    logarithm = _approximate(
        size - centre,
        lambda v: math.log2(_normal_tail(v + centre)),
        -centre,
        centre,
        (26, 26),
        lambda v: _normal_tail(v + centre) ** 0.5,
    )
    tail = _exp2(logarithm, 1.0).replaced_where(size > end, 0.0)
    return x * tail.replaced_where(x > 0.0, 1.0 - tail)


EPILOGUES: dict[EpilogueFunction, Callable[[Lanes, Any, Any], Lanes]] = {
    EpilogueFunction.IDENTITY: lambda x, a, b: x,
    EpilogueFunction.CLAMP: lambda x, a, b: x.at_least(a).at_most(b),
    EpilogueFunction.LEAKY_RELU: lambda x, a, b: (x * a).replaced_where(x > 0.0, x),
    EpilogueFunction.ELU: lambda x, a, b: (_expm1(x) * a).replaced_where(x > 0.0, x),
    EpilogueFunction.SOFT_RELU: lambda x, a, b: _soft_relu(x),
    EpilogueFunction.LOGISTIC: lambda x, a, b: 1.0 / _one_plus_exp_of_minus(x),
    EpilogueFunction.TANH: lambda x, a, b: _tanh(x * b) * a,
    EpilogueFunction.HARD_SWISH: lambda x, a, b: x * ((x + 3.0).at_least(0.0).at_most(6.0) * (1 / 6)),
    EpilogueFunction.SWISH: lambda x, a, b: x / _one_plus_exp_of_minus(x * a),
    EpilogueFunction.GELU: lambda x, a, b: _gelu_float64(x) if x.element == DOUBLE else _gelu_float32(x),
    EpilogueFunction.ABS: lambda x, a, b: abs(x),
    EpilogueFunction.SQUARE: lambda x, a, b: x * x,
    EpilogueFunction.SQRT: lambda x, a, b: x.sqrt(),
}
COSTLY = {
    EpilogueFunction.ELU: (1.0, 0.0),
    EpilogueFunction.SOFT_RELU: (0.0, 0.0),
    EpilogueFunction.LOGISTIC: (0.0, 0.0),
    EpilogueFunction.TANH: (1.0, 1.0),
    EpilogueFunction.SWISH: (1.0, 0.0),
    EpilogueFunction.GELU: (0.0, 0.0),
}
"""The activations that are limited by arithmetic and not by memory, each with its usual parameters a and b."""


def _three_quarters_by_roots(base: Lanes) -> Lanes:
    """base^−¾ = 1 / √(base · √base), from AVX's 12-bit estimate of 1 / √ and one step of Newton's method.

    The square root runs in a unit of its own, so this leaves the multipliers half the work of `_three_quarters`.
    """
    builder, product = base.builder, base * base.sqrt()
    registers = [register.value for register in product.split(8)]
    root = concatenated([Lanes(builder, call(builder, "llvm.x86.avx.rsqrt.ps.256", r.type, r)) for r in registers])
    return (product * root).fma(root, -3.0) * (root * -0.5)


def _three_quarters(base: Lanes) -> Lanes:
    """base^−¾, computed as y³ · (1 − e)^−¾, which is faster than two square roots.

    y is a rough value of base^−¼ from integer arithmetic on the bits, and e = 1 − base · y⁴ is its error.
    """
    if processor.VECTORS == "AVX2" and base.element == FLOAT:
        return _three_quarters_by_roots(base)
    one = (base.info.maxexp - 1) << base.info.nmant
    y = (one * 5 // 4 - round(0.075 * 2**base.info.nmant) - (base.bits() >> 2)).view(base.element)
    square = y * y
    error = (-base).fma(square * square, 1.0)
    return _approximate(error, lambda e: (1 - e) ** -0.75, -0.14, 0.14, (5, 12)) * (square * y)


POWERS: dict[str, Callable[[Lanes, Any], Lanes]] = {
    "three_quarters": lambda base, beta: _three_quarters(base),
    "any": lambda base, beta: _exp2(_log2(base), -base.like(beta)),
}
"""base^−beta, for a positive normal base and a normal result."""
