"""Checks a driver's programs against known answers before their first use.

A driver compiles each program separately, and can miscompile one while all the others are right. So each set of
programs first runs a few small trials, whose results must meet the same error bound as those of any job.
"""

import math
from collections.abc import Hashable
from contextlib import ExitStack

import numpy as np

from normserve.backends.base import Buffer, CompileError, Device
from normserve.kernels import Affine, Epilogue, EpilogueFunction, Image, Kernel, Lookup, Statistic, Statistics, Window
from normserve.operators.accuracy import grade
from normserve.operators.activation_functions import PARAMETERS, Activation, Name
from normserve.operators.local_response_normalization import window_sum
from normserve.runtime.devices.trials import Trial, find_trials, spread_of
from normserve.tensors import Layout, Quantization, raw_bytes

_POISON = 0x7B
"""The byte that fills the outputs, and a margin after each operand, before a trial.

Repeated, it reads as a large finite float, so an element that the kernel fails to write is seen to be wrong.
"""
_MARGIN_BYTES = 64


def prove(device: Device, kernel: Kernel, programs: frozenset[Hashable]) -> None:
    """Raises `CompileError` if `programs`, which the device launches for `kernel`, give a wrong answer."""
    for trial in find_trials(device, kernel, programs):
        inputs = _draw_inputs(trial.kernel)
        if failure := _failure(trial.kernel, inputs, _run(device, trial, inputs)):
            raise CompileError(
                f"the driver compiled this kernel wrongly, so it is refused on this device. It failed its known-answer "
                f"check: {failure}, in the trial {trial.kernel}"
            )


def _draw_inputs(kernel: Kernel) -> list[np.ndarray]:
    """Draws the data, the residual if any, and the coefficients, so that the epilogue's inputs are of order 1."""
    random, dtype, spread = np.random.default_rng(0), kernel.dtype, spread_of(kernel)
    if dtype.is_integer:
        inputs = [random.integers(0, 256, kernel.size, np.uint8).view(dtype.numpy)]
    else:
        # No element is near 0, because a Window with a kappa of 0 would divide by almost 0 there.
        values = random.uniform(-1.5, 2, (1 + kernel.residual, kernel.size))
        inputs = list(dtype.round((values + np.copysign(0.25, values)) * spread))
    if kernel.coefficients is None:
        return inputs
    if isinstance(kernel, Lookup):
        return [*inputs, random.permutation(256).astype(np.uint8)]

    entries = kernel.coefficients.size // (2 if isinstance(kernel, Statistics) else 3)
    scales, shifts = random.uniform(0.5, 1.25, entries), random.uniform(-0.5, 0.5, entries)
    if isinstance(kernel, Affine | Statistics) and kernel.epilogue.function is EpilogueFunction.SQRT:
        shifts += 4
    if isinstance(kernel, Statistics):
        table = [
            scales * (math.sqrt(kernel.rows * kernel.columns) if kernel.statistic is Statistic.NORM else 1),
            shifts,
        ]
    else:
        middle = dtype.lowest + 128 if dtype.is_integer else 0
        table = [middle + random.uniform(-0.5, 0.5, entries) * spread, scales / spread, shifts]
    return [*inputs, dtype.compute.round(np.stack(table))]


def _run(device: Device, trial: Trial, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Runs the trial, and returns the bytes of each output together with the margin after it."""
    with ExitStack() as stack:

        def upload(nbytes: int, contents: np.ndarray | None = None) -> Buffer:
            host = np.full(nbytes + _MARGIN_BYTES, _POISON, np.uint8)
            if contents is not None:
                host[:nbytes] = raw_bytes(contents)
            buffer = device.allocate(host.size)
            stack.callback(buffer.release)
            buffer.write(host)
            return buffer

        kernel, sources = trial.kernel, [upload(array.nbytes, array) for array in inputs]
        targets = [
            sources[position] if trial.in_place and kernel.may_overwrite(position) else upload(output.nbytes)
            for position, output in enumerate(kernel.outputs)
        ]
        trial.launch(sources, targets)
        results = [np.empty(output.nbytes + _MARGIN_BYTES, np.uint8) for output in kernel.outputs]
        for target, result in zip(targets, results, strict=True):
            target.read(result)
        return results


def _failure(kernel: Kernel, inputs: list[np.ndarray], results: list[np.ndarray]) -> str | None:
    if any((result[-_MARGIN_BYTES:] != _POISON).any() for result in results):
        return "it wrote past the end of an output"
    output, *sums = (
        result[:-_MARGIN_BYTES].view(operand.dtype.numpy)
        for result, operand in zip(results, kernel.outputs, strict=True)
    )
    if isinstance(kernel, Lookup):
        return _describe("output", raw_bytes(output) != inputs[-1][raw_bytes(inputs[0])])
    x = inputs[0].astype(np.float64)
    if kernel.residual:
        x = kernel.dtype.round(x + inputs[1].astype(np.float64)).astype(np.float64)
        if failure := _describe("sum", sums[0].astype(np.float64) != x):
            return failure

    expected = _formula(kernel, x, inputs[-1].astype(np.float64)).ravel()
    is_stable: np.ndarray | bool = True
    if isinstance(kernel, Affine | Statistics):
        if kernel.epilogue.function is EpilogueFunction.SQRT:  # Near 0 it magnifies rounding without limit.
            is_stable, expected = expected > 0.25, np.abs(expected)
        expected = _activation(kernel.epilogue).reference(expected)
    conversion = kernel.conversion
    quantization = Quantization(1 / conversion.multiplier, conversion.zero_point) if conversion else None
    return _describe("output", grade(output, expected, quantization=quantization).wrong & is_stable)


def _describe(name: str, wrong: np.ndarray) -> str | None:
    if not wrong.any():
        return None
    return f"{wrong.sum():,} of the {name}'s {wrong.size:,} elements are wrong, the first at index {wrong.argmax():,}"


def _formula(kernel: Affine | Window | Statistics | Image, x: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The family's formula as kernels.py states it, in float64, up to the epilogue."""
    match kernel:
        case Affine():
            centre, scale, shift = table.reshape(3, kernel.groups, 1, kernel.channels, 1)
            return (x.reshape(kernel.groups, kernel.outer, kernel.channels, kernel.inner) - centre) * scale + shift
        case Window():
            x = x.reshape(kernel.outer, kernel.height, kernel.width, kernel.inner)
            total = np.square(x)
            for axis in (1, 2):
                total = window_sum(total, axis, kernel.before, kernel.after)
            return x / (kernel.kappa + kernel.coeff * total) ** kernel.beta
        case Statistics():
            x = x.reshape(kernel.outer, kernel.rows, kernel.kept, kernel.columns) - kernel.zero_point
            if kernel.statistic is Statistic.VARIANCE:
                x -= x.mean((1, 3), keepdims=True)
            squares = np.square(x).sum((1, 3), keepdims=True)
            if kernel.statistic is Statistic.NORM:
                divisor = np.maximum(np.sqrt(squares), kernel.epsilon)
            else:
                divisor = np.sqrt(squares / (kernel.rows * kernel.columns) + kernel.epsilon)
            scale, shift = np.repeat(table, kernel.repeat, axis=1).reshape(2, kernel.kept, kernel.columns)
            return x / divisor * scale + shift
        case Image():
            if kernel.input_layout is Layout.NCHW:
                x = x.reshape(kernel.batch, kernel.channels, kernel.pixels).swapaxes(1, 2)
            x = x.reshape(kernel.batch, kernel.pixels, kernel.channels)
            centre, scale, shift = table
            y = ((x[..., ::-1] if kernel.reverse else x) - centre) * scale + shift
            return y.swapaxes(1, 2) if kernel.output_layout is Layout.NCHW else y


def _activation(epilogue: Epilogue) -> Activation:
    name = Name.LU_BOUNDED_RELU if epilogue.function is EpilogueFunction.CLAMP else Name(epilogue.function.value)
    return Activation.named(name, **dict(zip(PARAMETERS.get(name, ()), (epilogue.a, epilogue.b), strict=False)))
