"""Any spelling, on any axes, with any epsilon and at any scale, is found and repaired to within the bounds."""

import numpy as np
import pytest

from tests.marks import quick_if
from tests.models.float16.jobs import assert_within_bounds, far_rows, repair, rows
from tests.models.float16.strict import worst_row
from tests.models.norms.spellings import CHOICES, Spelling
from tests.models.onnx.models import Net, onnxruntime, session

LAYOUTS = [
    ((5, 48), (-1,)),
    ((48, 5), (0,)),
    ((2, 3, 768), (2,)),
    ((1, 2, 4096), (-1,)),
    ((2, 40, 7), (1,)),
    ((2, 6, 16), (-2, -1)),
    ((2, 3, 24, 24), (2, 3)),
    ((2, 9, 9, 4), (1, 2)),
    ((4, 3, 5, 5), (0, 2, 3)),
]


@pytest.mark.parametrize("seed", quick_if(lambda seed: seed < 12, range(120)))
def test_a_randomly_spelled_norm_is_repaired(seed):
    random = np.random.default_rng(seed)

    def draw(options):
        return options[random.integers(len(options))]

    spelling = Spelling(**{name: draw(options) for name, options in CHOICES.items()})
    (shape, axes), epsilon, scale = draw(LAYOUTS), draw([1e-12, 1e-8, 1e-6, 1e-5, 1e-3]), 10 ** random.uniform(-3, 3.3)
    dtype = draw([np.float32, np.float32, np.float16])
    epsilon = max(epsilon, 1e-6) if dtype == np.float16 and not spelling.casts else epsilon
    n = Net(draw([11, 13, 17, 18, 21]), dtype, ir_version=10)
    declared = [
        None if draw([False, True]) and axis not in np.mod(axes, len(shape)) else e for axis, e in enumerate(shape)
    ]
    old = n.model(spelling.write(n, n.input(*declared, name="x"), shape, axes, epsilon))

    new, report = repair(old, rows(shape, scale, dtype=dtype), all=True)

    [norm] = report.norms
    assert norm.kind.removesuffix("_normalization") in spelling.kinds
    assert (norm.repaired, report.passed, report.other_roots) == (True, True, [])
    assert norm.epsilon == pytest.approx(epsilon, rel=2e-2)
    if dtype == np.float32:  # ONNX Runtime's fusions must not misread the new nodes
        feed = {"x": rows(shape, scale, seed=1)}
        optimized = onnxruntime.InferenceSession(new.SerializeToString()).run(None, feed)[0]
        assert worst_row(optimized, session(old).run(None, feed)[0], axes, least=1e-3) <= 1e-4
    # The constants of a float16 model are rounded before and after.
    assert_within_bounds(old, new, far_rows(shape, scale), axes, 1e-4 if dtype == np.float32 else 2e-3)
