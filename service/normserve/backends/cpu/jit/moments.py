"""Counts, means and sums of squared deviations, in float64, from short blocks that are summed in the compute type.

A *state* is four arrays that start PITCH apart. Three hold those moments. The fourth holds the *factor*: the power of
two by which the elements were multiplied before they were measured. The factor is 1, unless a first attempt showed that
the squares overflow or underflow in the compute type.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from normserve.backends.cpu.abi import MOMENTS, PITCH, SAFE_RANGES
from normserve.backends.cpu.jit.memory import Cursor
from normserve.backends.cpu.jit.simd import INT64, Lanes, Variable
from normserve.backends.cpu.jit.vector_loops import emitted, iterations, vector_loop, width_of
from normserve.tensors import DType

COUNT, MEAN, SQUARES, FACTOR = (i * PITCH for i in range(MOMENTS))


def merged(count: Any, mean: Any, squares: Any, more: Any, their_mean: Any, their_squares: Any) -> tuple[Any, Any, Any]:
    """The moments of two sets together (Chan, Golub and LeVeque), for scalars and for `Lanes`."""
    gap = their_mean - mean
    move = gap * (more / (count + more))
    return count + more, mean + move, squares + their_squares + count * move * gap


def summed(deviations: list[Lanes]) -> tuple[Lanes, Lanes]:
    """Σd and Σd² of a few vectors. Adding these subtotals to a long sum rounds it less often than adding each
    vector.
    """
    first, *others = deviations
    squares = first * first
    for deviation in others:
        squares = deviation.fma(deviation, squares)
    return sum(others, first), squares


@vector_loop(DType.FLOAT64)
def clear(state: Cursor) -> None:
    """Sets the counts, means and sums of squares to 0, and leaves the factors unchanged."""
    for offset in (COUNT, MEAN, SQUARES):
        state.at(offset).store(state.load().like(0.0))


@vector_loop(DType.FLOAT64)
def reset_factors(state: Cursor) -> None:
    state.at(FACTOR).store(state.load().like(1.0))


@vector_loop(DType.FLOAT64)
def save(state: Cursor, saved: Cursor, pitch: Any) -> None:
    """Copies a part's state to scratch memory, where its arrays lie `pitch` apart."""
    for offset in (COUNT, MEAN, SQUARES, FACTOR):
        saved.store(state.at(offset).load())
        saved = saved.at(pitch)


@vector_loop(DType.FLOAT64)
def merge_saved(state: Cursor, saved: Cursor, pitch: Any, parts: Any) -> None:
    """Merges the saved states of each statistic's parts. The result uses the smallest factor among the parts."""
    builder = state.builder
    mean_at, squares_at, factor_at, stride = (builder.mul(pitch, INT64(i)) for i in range(1, MOMENTS + 1))
    factor = Variable(saved.at(factor_at).load())
    for part in saved.every(stride, parts):
        factor.set(factor.get().at_most(part.at(factor_at).load()))
    whole = [Variable(factor.get().like(0.0)) for _ in range(3)]
    for part in saved.every(stride, parts):
        ratio = factor.get() / part.at(factor_at).load()
        own = part.load(), part.at(mean_at).load() * ratio, part.at(squares_at).load() * ratio * ratio
        count, mean, squares = (variable.get() for variable in whole)
        for variable, lanes in zip(whole, merged(count, mean, squares, *own), strict=True):
            variable.set(lanes)
    for offset, variable in zip((COUNT, MEAN, SQUARES, FACTOR), (*whole, factor), strict=True):
        state.at(offset).store(variable.get())


def factor_chooser(dtype: DType) -> Any:
    """Returns a function `(count, state, n)` that sets the factor of each out-of-range statistic, and says if any
    was.
    """
    safe = SAFE_RANGES[dtype.compute]

    def emit(builder: ir.IRBuilder, count: ir.Value, bind: Any) -> ir.Value:
        found = cgutils.alloca_once_value(builder, ir.IntType(1)(0))
        for iteration in iterations(builder, count, [width_of(DType.FLOAT64)]):
            state, n = bind(iteration)
            size, squares = abs(state.at(MEAN).load()), state.at(SQUARES).load()
            bounded = (squares < safe.most_squares) & (size < safe.most_mean)  # False for a NaN too.
            tiny = (squares < n.least) & (size < safe.small_mean)
            unusual = tiny | ~bounded
            with builder.if_then((unusual if iteration.mask is None else unusual & iteration.mask).any(), likely=False):
                state.at(FACTOR).store(
                    size.like(safe.shrink).replaced_where(bounded, 1.0).replaced_where(tiny, safe.grow)
                )
                builder.store(ir.IntType(1)(1), found)
        return builder.load(found)

    return emitted(emit, types.boolean)


@vector_loop(DType.FLOAT64)
def to_coefficients(state: Cursor, coefficients: Cursor, scale: Any, shift: Any, n: Any) -> None:
    """Turns a state into centres, scales, shifts and factors, PITCH apart: `(x · factor − centre) · scale + shift`.

    The centre is the mean rounded to the compute type, and the shift makes up for that rounding.
    """
    mean, squares, factor = (state.at(offset).load() for offset in (MEAN, SQUARES, FACTOR))
    centre = coefficients.load().like(mean)
    # A positive epsilon must stay positive when it is scaled down, or a constant row would give 0 / 0.
    epsilon = (factor * n.epsilon * factor).at_least(mean.like(n.epsilon).at_most(1e-300))
    divisor = squares.at_least(0.0).fma(n.weight, epsilon).sqrt().at_least(factor * n.floor)
    gain, most = mean.like(scale) / divisor, float(centre.info.max)
    # The gain is kept finite, so that a deviation of 0 gives 0 with any positive epsilon.
    gain = gain.replaced_where(divisor > 0.0, gain.at_least(-most).at_most(most))
    for i, lanes in enumerate((centre, gain, (mean.like(centre) - mean).fma(gain, shift), factor)):
        coefficients.at(i * PITCH).store(lanes)
