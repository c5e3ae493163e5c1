"""Sums of squares that drift, or overflow."""

import numpy as np
import pytest

from normserve.operators.accuracy import grade
from tests.backends.devices import lowered, run
from tests.cases.case import BF16, F32, F64, NCHW, NHWC, lrn, sprinkled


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


@pytest.mark.parametrize(
    ("dtype", "kind", "size"),
    [
        (F32, "cross_map", 5),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(BF16, "in_map_1d", 3), (BF16, "in_map_2d", 5), (F32, "in_map_2d", 11), (F64, "cross_map", 5)]
        ),
    ],
)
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
