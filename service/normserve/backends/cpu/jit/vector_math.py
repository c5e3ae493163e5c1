"""Activations and powers on `Lanes`. Polynomials are fitted at compile time, with one degree for each float type."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from normserve.backends.cpu.jit.simd import DOUBLE, Lanes
from normserve.kernels import Function

LN2 = math.log(2)


def _approximate(
    x: Lanes,
    function: Callable[[float], float],
    low: float,
    high: float,
    degrees: tuple[int, int],
    weight: Callable[[float], float] = lambda x: 1.0,
) -> Lanes:
    """Evaluates at `x` a polynomial that approximates `function` between `low` and `high`.

    `degrees` gives the degree for float32 and for float64. The fit is by least squares at Chebyshev nodes, which is
    close to minimax. A high degree is numerically stable only on an interval around 0.
    """
    nodes = (low + high) / 2 + (high - low) / 2 * np.polynomial.chebyshev.chebpts1(128)
    values, weights = [function(node) for node in nodes], [weight(node) for node in nodes]
    fit = Chebyshev.fit(nodes, values, degrees[x.element == DOUBLE], domain=[low, high], w=weights)
    *lower, highest = fit.convert(kind=Polynomial).coef.tolist()
    result = x.like(highest)
    for coefficient in reversed(lower):
        result = result.fma(x, coefficient)
    return result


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


def _tanh(x: Lanes) -> Lanes:
    grown = _expm1((x + x).at_most(40.0))
    return grown / (grown + 2.0)


def _gelu(x: Lanes) -> Lanes:
    """x · Φ(x), from the tail Φ(−|x|), whose logarithm is nearly a parabola. Past `end`, the tail rounds away."""
    end = 8.5 if x.element == DOUBLE else 5.5
    centre = end / 2 if x.element == DOUBLE else 0.0

    def tail(v: float) -> float:
        return math.erfc((v + centre) / math.sqrt(2)) / 2

    size = abs(x)
    fitted = _approximate(
        size - centre, lambda v: math.log2(tail(v)), -centre, end - centre, (6, 26), lambda v: tail(v) ** 0.5
    )
    beyond = _exp2(fitted, 1.0).replaced_where(size > end, 0.0)
    return x * beyond.replaced_where(x > 0.0, 1.0 - beyond)


EPILOGUES: dict[Function, Callable[[Lanes, Any, Any], Lanes]] = {
    Function.IDENTITY: lambda x, a, b: x,
    Function.CLAMP: lambda x, a, b: x.at_least(a).at_most(b),
    Function.LEAKY_RELU: lambda x, a, b: (x * a).replaced_where(x > 0.0, x),
    Function.ELU: lambda x, a, b: (_expm1(x) * a).replaced_where(x > 0.0, x),
    Function.SOFT_RELU: lambda x, a, b: _soft_relu(x),
    Function.LOGISTIC: lambda x, a, b: 1.0 / _one_plus_exp_of_minus(x),
    Function.TANH: lambda x, a, b: _tanh(x * b) * a,
    Function.HARD_SWISH: lambda x, a, b: x * ((x + 3.0).at_least(0.0).at_most(6.0) * (1 / 6)),
    Function.SWISH: lambda x, a, b: x / _one_plus_exp_of_minus(x * a),
    Function.GELU: lambda x, a, b: _gelu(x),
    Function.ABS: lambda x, a, b: abs(x),
    Function.SQUARE: lambda x, a, b: x * x,
    Function.SQRT: lambda x, a, b: x.sqrt(),
}
LATENCY_BOUND = {Function.ELU, Function.SOFT_RELU, Function.LOGISTIC, Function.TANH, Function.SWISH, Function.GELU}
"""The activations that are one long chain of dependent instructions. They run faster on several vectors at once."""


def _three_quarters(base: Lanes) -> Lanes:
    """base^−¾, computed as y³ · (1 − e)^−¾, which is faster than two square roots.

    y is a rough value of base^−¼ from integer arithmetic on the bits, and e = 1 − base · y⁴ is its error.
    """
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
