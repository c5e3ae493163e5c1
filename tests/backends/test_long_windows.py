"""Equal terms round the same way at each addition, so a long sum of them drifts unless it is taken in blocks."""

import numpy as np
import pytest

from tests.backends.devices import run
from tests.cases.case import NCHW, NHWC, lrn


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
    def level(rng, shape):
        return np.broadcast_to(np.expand_dims(rng.uniform(1, 2, 64), [a for a in range(4) if a != axis]), shape)

    case = lrn("level", shape, layout=layout, fill=level, type=kind, size=255, kappa=0, alpha=0.25, beta=5)
    values = case.values()
    launch = device.compile(case.model.lower(case.descriptors(values)))
    case.check(values, {"output": run(device, launch, values["input"], None)})
