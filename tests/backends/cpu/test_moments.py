"""Statistics that are measured several at once, or block by block, are as right as those that are measured alone."""

import numpy as np
import pytest

from normserve.backends.cpu.jit.vector_loops import width_of
from normserve.kernels import Statistic, Statistics
from tests.backends.devices import run
from tests.cases.case import F32

BACKENDS = ("cpu",)


def normalized(device, data, statistic=Statistic.VARIANCE, gamma=1):
    """`data` is `[outer, rows, kept, columns]`."""
    kernel = Statistics(F32, statistic, *data.shape, 1, 0.0)
    table = np.float32([gamma, 0]).repeat(kernel.kept * kernel.columns)
    return run(device, device.compile(kernel), data, table)


def error(result, data, gamma=1):
    exact = data.astype(np.float64)
    exact = gamma * (exact - exact.mean((1, 3), keepdims=True)) / exact.std((1, 3), keepdims=True)
    return (np.abs(result - exact) / np.maximum(1, np.abs(exact))).max()


def awkward_lines(length):
    """Two batches of ordinary lines, then each kind of line that is measured twice, among ordinary ones."""
    lines = np.random.default_rng(length).normal(3, 1, (23, length))
    sampled = width_of(F32) if length >= width_of(F32) else 1
    last = length - sampled
    for place in 0, last // 4, last // 2, last:  # The guess at its mean is far off.
        lines[9, place : place + sampled] = 1e3
    lines[14] *= 1e30
    lines[19] *= 1e-30
    return np.float32(lines).reshape(23, 1, 1, length)


@pytest.mark.parametrize("length", [7, 100, 128, 500, 2049])
def test_lines_that_are_measured_twice_among_others(device, length):
    data = awkward_lines(length)
    assert error(normalized(device, data), data) < 1e-6


@pytest.mark.parametrize("statistic", [Statistic.VARIANCE, Statistic.MEAN_SQUARE])
@pytest.mark.parametrize("length", [7, 100, 128, 500, 2049])
def test_a_line_gives_the_same_bits_alone_and_in_a_batch(device, length, statistic):
    data = awkward_lines(length)
    alone = np.concatenate([normalized(device, line[None], statistic) for line in data])
    assert np.array_equal(normalized(device, data, statistic), alone)


@pytest.mark.parametrize("shape", [(8192, 1, 1, 49), (512, 1, 1, 768), (256, 1, 1, 2048), (16, 16, 1024, 1)], ids=str)
def test_means_are_exact_enough_for_a_gamma_of_90(device, shape):
    data = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert error(normalized(device, data, gamma=90), data, gamma=90) < 1e-5


@pytest.mark.parametrize("rows", [2, 3, 4, 7, 49, 131, 4099])
def test_columns_whose_first_rows_say_little_about_their_mean(device, rows):
    data = np.random.default_rng(rows).normal(0, 1, (1, rows, 80, 1))
    data[0, :, :20] += 1e5
    data[0, 0, 10:30] -= 1e4
    data[0, :, 30:50, 0] += np.linspace(0, 1e3, rows)[:, None]
    data[0, rows // 8 :, 50:70] += 1e3
    data = np.float32(data)
    assert error(normalized(device, data), data) < 1e-6
