"""Sums of squares that drift, overflow or underflow."""

import numpy as np
import pytest

from normserve.operators.accuracy import grade
from tests.backends.devices import adapter, lowered, run
from tests.cases.case import BF16, F32, F64, NCHW, NHWC, lrn, sprinkled, uniform

WINDOWS = [
    (F32, "cross_map", 5),
    *(
        pytest.param(*each, marks=pytest.mark.slow)
        for each in [(BF16, "in_map_1d", 3), (BF16, "in_map_2d", 5), (F32, "in_map_2d", 11), (F64, "cross_map", 5)]
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shape", "layout", "axis"),
    [
        ("cross_map", (1, 255, 1, 64), NCHW, 3),
        ("in_map_1d", (1, 64, 1, 255), NCHW, 1),
        ("in_map_2d", (1, 64, 255, 3), NHWC, 3),
    ],
)
def test_the_rounding_of_equal_terms_does_not_add_up(device, kind, shape, layout, axis):
    """They round the same way at each addition, so a long sum of them drifts unless it is taken in blocks."""

    def level(rng, shape):
        return np.broadcast_to(np.expand_dims(rng.uniform(1, 2, 64), [a for a in range(4) if a != axis]), shape)

    case = lrn("level", shape, layout=layout, fill=level, type=kind, size=255, kappa=0, alpha=0.25, beta=5)
    values = case.values()
    case.check(values, {"output": run(device, device.compile(lowered(case)), values["input"], None)})


@pytest.mark.parametrize(("dtype", "kind", "size"), WINDOWS)
@pytest.mark.parametrize(("beta", "alpha"), [(0.25, 1), (0.5, 1), (0.5, 1e30), (0.6, 1e-4), (0.75, 1e-4), (1, 1)])
def test_squares_that_overflow_give_no_wrong_number(device, dtype, kind, size, beta, alpha):
    huge = np.sqrt(dtype.highest) * np.array([1.1, -30, 1e11, 0.9, 1e-7, -1e15])
    case = lrn("huge", (2, 13, 11, 19), dtype, fill=sprinkled(huge), type=kind, size=size, alpha=alpha, beta=beta)
    if reason := device.check(lowered(case)):
        assert "float64" in reason
        return
    values = case.values()
    result = run(device, device.compile(lowered(case)), values["input"], None)
    lost = np.isnan(result)
    assert not grade(result, case.model.reference(values, case.layout)["output"]).wrong[~lost].any()
    assert lost.mean() < 0.2
    if beta >= 0.75 and size < 11:
        assert not lost.any()


def result_and_errors(device, case):
    if reason := device.check(lowered(case)):
        pytest.skip(reason)
    values = case.values()
    result = run(device, device.compile(lowered(case)), values["input"], None)
    return result, grade(result, case.model.reference(values, case.layout)["output"]).wrong


@pytest.mark.parametrize(("dtype", "kind", "size"), WINDOWS)
@pytest.mark.parametrize("kappa", [0, 2e-38, 1e-33])
@pytest.mark.parametrize(
    ("beta", "alpha"),
    [
        (0.5, 1),
        (0.75, 1e-4),
        (0.25, 1),
        (1, 1),
        (1.5, 1),
        (3, 1),
        (0.5, 1e30),
        (0.5, 1e-30),
        (0.1, 2e-36),
        (-0.05, 1e-35),
    ],
)
def test_squares_that_underflow_give_no_wrong_number(device, dtype, kind, size, kappa, beta, alpha):
    """Each item of the batch has a size of its own, from 1 down to where every square vanishes."""
    sizes = np.logspace(0, -250 if dtype is F64 else -33, 100).reshape(-1, 1, 1, 1)

    def fill(rng, shape):
        return rng.choice([-1, 1], shape) * 10 ** rng.uniform(-2, 0, shape) * sizes

    attributes = {"type": kind, "size": size, "kappa": kappa, "alpha": alpha, "beta": beta, "is_scaled": False}
    result, wrong = result_and_errors(device, lrn("tiny", (100, 7, 6, 9), dtype, fill=fill, **attributes))
    assert not wrong[~np.isnan(result)].any()
    assert alpha < 1e-4 or not np.isnan(result[:10]).any()


@pytest.mark.parametrize(("dtype", "kind", "size"), WINDOWS)
def test_small_values_whose_squares_are_normal_stay_right(device, device_id, dtype, kind, size):
    # A GPU may take a subnormal square for 0, and then cannot tell such a window from one that has lost a term.
    on_the_host = device.is_host or adapter(device_id).emulated
    least = 1e-150 if dtype is F64 else 3e-19 if on_the_host else 1e-15
    attributes = {"type": kind, "size": size, "kappa": 0, "beta": 0.5}
    case = lrn("small", (2, 13, 11, 19), dtype, fill=uniform(least, 3 * least), **attributes)
    assert not result_and_errors(device, case)[1].any()


def test_zeros_stay_zero_beside_a_tiny_kappa(device):
    case = lrn("zeros", (2, 13, 11, 19), fill=uniform(0, 0), kappa=2e-38, alpha=1e4, beta=0.5)
    assert not result_and_errors(device, case)[0].any()
