"""What depends on how this back end cuts up its work. The case list for all back ends covers the operators."""

import numpy as np
import pytest

from normserve.operators import OPERATORS
from normserve.tensors import DType, Layout
from tests.backends.devices import adapter
from tests.backends.opencl.variants import JOBS, LONG_JOBS, compute, group, layer, lrn, verify

pytestmark = pytest.mark.slow

BACKENDS = ("opencl",)


@pytest.mark.parametrize("job", JOBS + LONG_JOBS, ids=str)
def test_variant_matches_the_definition(device, device_id, job):
    # PoCL takes a second to compile a variant, and oclgrind's run has checked float32 for such machines.
    for dtype in [DType.FLOAT16] if adapter(device_id).emulated else [DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16]:
        verify(device, *job.draw(dtype), Layout(job.layout))


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
def test_every_half_value_is_rounded_as_numpy_does(device, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    operator = OPERATORS["activation"](activation={"function": "linear", "slope": 1.5, "offset": 0})
    result = compute(device, operator, {"input": values})
    expected = operator.reference({"input": values}, Layout.NCHW)["output"]
    kept = ~(np.abs(expected) < 2 * np.finfo(np.float32).tiny)  # OpenCL lets a device flush float32's subnormals.
    np.testing.assert_array_equal(result.astype(np.float32)[kept], dtype.round(expected).astype(np.float32)[kept])


HARD_VALUES = {
    "offset": lambda x: x + 1e4,
    "constant": lambda x: np.full_like(x, 1234.567),
    "first is an outlier": lambda x: np.where(np.arange(x.size).reshape(x.shape) == 0, 1e7, x),
    "the sampled eighth is apart": lambda x: x + np.float32(1e3) * (np.indices(x.shape)[1] < x.shape[1] // 8),
    "one differs by a last place": lambda x: np.where(x == x.max(), np.float32(1e4 + 1e-3), np.float32(1e4)),
    "infinity": lambda x: np.where(x == x.max(), np.inf, x),
}


@pytest.mark.parametrize("epsilon", [1e-5, 0])
@pytest.mark.parametrize("change", HARD_VALUES)
@pytest.mark.parametrize(
    "job",
    [layer((5, 776)), layer((2, 1_000_008)), group((3, 37, 8), "NHWC", 8), group((1, 30_001, 40), "NHWC", 8)],
    ids=str,
)
def test_moments_survive_hard_values_in_one_tile_or_many(device, job, change, epsilon):
    operator, values = job.draw(DType.FLOAT32)
    values["input"] = HARD_VALUES[change](values["input"])
    verify(device, operator.replaced(epsilon=epsilon), values, Layout(job.layout))


@pytest.mark.parametrize(
    ("kappa", "alpha", "beta"),
    [
        (1, 1, 0.25),
        (0, 1, 0.5),
        (-7, 1e-9, 3),
        (-7, 1e-9, 0.5),
        (1, 0, 0),
        (1, -1e-9, 0),
        (2, 1e-20, -2),
        (1, 1e-30, 9),
    ],
)
def test_quick_power_gives_way_to_pow(device, kappa, alpha, beta):
    operator, values = lrn((2, 19, 24)).draw(DType.FLOAT32)
    values["input"] *= np.float32([0, 1e-3, 1, 10, 100, 1e6, 1e15, 1] * 3)
    values["input"][0, 3, 7], values["input"][1, 9, 15] = np.nan, np.inf
    verify(device, operator.replaced(kappa=kappa, alpha=alpha, beta=beta), values)
