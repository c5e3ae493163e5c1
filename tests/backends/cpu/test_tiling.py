"""Each routine, with its work cut for any number of threads, covers every element once and touches nothing else."""

import numpy as np
import pytest

from normserve.backends import discover
from normserve.backends.cpu.abi import STAGE, TILE
from normserve.backends.cpu.tiling import tile
from normserve.kernels import Affine, Statistic, Statistics, Window
from tests.backends.devices import run
from tests.cases.case import (
    BF16,
    F16,
    F32,
    F64,
    GROUP,
    INSTANCE,
    L2,
    LAYER,
    NHWC,
    RMS,
    batch_norm,
    lrn,
    normal,
    statistical,
)


def outlier_first(rng, shape):
    values = rng.normal(1e4, 1, shape)
    values.flat[0] = -1e6
    return values


CASES = [
    ("runs", batch_norm("odd-runs", (5, 731, 7, 7))),
    ("runs", batch_norm("long-runs", (1, 3, 211, 223), F16)),
    ("columns", batch_norm("short-runs", (9, 1511, 3, 3))),
    ("columns", batch_norm("narrow", (1, 3, 211, 223), layout=NHWC)),
    ("columns", batch_norm("wide", (1, 2500, 7, 9), BF16, NHWC)),
    ("direct", lrn("deep", (2, 7, 101, 103))),
    ("direct", lrn("many", (3, 301, 11, 13), F16)),
    ("staged", lrn("channels-last", (2, 37, 41, 43), layout=NHWC)),
    ("staged", lrn("long", (1, 1, 2, 70_001), type="in_map_1d", size=255)),
    ("staged", lrn("maps", (3, 5, 97, 101), BF16, type="in_map_2d", beta=0.6)),
    ("staged", lrn("deep", (1, 75, 3, 800), layout=NHWC, type="in_map_2d", size=255)),
    ("along", statistical("short", LAYER, (20_001, 7))),
    ("along", statistical("one", LAYER, (1, 200_003), fill=outlier_first)),
    ("along", statistical("few", RMS, (3, 70_001), F16)),
    ("along", statistical("runs", GROUP, (1, 9, 101, 103), F64, groups=3)),
    ("along", statistical("wide", GROUP, (1, 1100, 11, 13), layout=NHWC, groups=1, fill=normal(1e4))),
    ("across", statistical("narrow", INSTANCE, (1, 3, 211, 223), layout=NHWC, fill=outlier_first)),
    ("across", statistical("tiles", GROUP, (3, 1330, 5, 7), F16, NHWC, groups=70)),
    ("across", statistical("middle", L2, (1, 53, 2501), axis=1)),
]


@pytest.fixture(scope="module", params=[1, 2, 3, 7])
def threaded(request):
    device = discover("cpu", request.param)[0].open()
    yield device
    device.close()


@pytest.mark.parametrize(("routine", "case"), CASES, ids=[case.id for _, case in CASES])
def test_any_number_of_threads(threaded, routine, case):
    values = case.values()
    (_, data), *parameters = values.items()
    kernel = case.model.lower(case.descriptors(values))
    assert tile(kernel, 2).structure[0] == routine
    launch, table = threaded.compile(kernel), case.model.coefficients(dict(parameters), case.dtype)
    for in_place in {False, kernel.in_place}:
        case.check(values, {"output": run(threaded, launch, data, table, in_place=in_place, lend=True)})


@pytest.mark.parametrize("inner", [1, 9, 49])
def test_each_group_has_its_own_coefficients(threaded, inner):
    rng = np.random.default_rng(inner)
    data, table = rng.random((37, 11, 13, inner), np.float32), rng.random((3, 37, 1, 13, 1), np.float32)
    result = run(threaded, threaded.compile(Affine(F32, *data.shape)), data, table, lend=True)
    np.testing.assert_allclose(result, (data - table[0]) * table[1] + table[2], atol=1e-6)


def kernels(size):
    yield Affine(F32, 1, 1, 1, size)
    yield Affine(F32, 1, size // 8, 8, 1)
    yield Window(F32, 1, 1, 8, size // 8, 2, 2, 1, 1, 0.75)
    yield Window(F32, 1, 8, size // 8, 1, 2, 2, 1, 1, 0.75)
    yield Statistics(F32, Statistic.VARIANCE, 1, 1, 1, size, 1, 0)
    yield Statistics(F32, Statistic.VARIANCE, 1, size // 8, 8, 1, 1, 0)


def test_a_small_job_stays_on_its_thread():
    assert {tile(kernel, 8).threads for kernel in kernels(4096)} == {1}


@pytest.mark.parametrize("size", [2**22, 2**34])
def test_a_large_job_has_work_for_every_thread_and_little_scratch(size):
    for kernel in kernels(size):
        tiling = tile(kernel, 8)
        assert tiling.threads == 8 <= tiling.units
        assert tiling.scratch_bytes < 2**20


def test_every_unit_fits_the_room_on_its_stack():
    rng = np.random.default_rng(0)
    for _ in range(5000):
        shape = np.maximum(1, 2 ** rng.integers(0, 16, 4) * rng.integers(0, 4, 4) + rng.integers(-1, 2, 4)).tolist()
        threads, size = int(rng.choice([1, 2, 3, 16, 192])), int(rng.integers(1, 256))
        for kernel in (
            Affine(F32, *shape),
            Window(F32, *shape, size // 2, (size - 1) // 2, 1, 1, 1),
            Statistics(F32, Statistic.VARIANCE, *shape, 1, 0),
        ):
            tiling = tile(kernel, threads)
            n = tiling.passes[0]
            match tiling.structure[0]:
                case "columns":
                    assert n.tile <= TILE, kernel
                case "staged":
                    assert n.batch * (n.left + n.span + n.right) * n.depth <= STAGE, kernel
                case "along":
                    assert n.batch <= TILE, kernel
                    assert n.parts == 1 or n.tile == 1, kernel
                case "across":
                    assert n.batch * n.tile * n.columns <= TILE, kernel
