"""Each routine, with its work cut for any number of threads, covers every element once and touches nothing else."""

import ctypes
import mmap
from collections import Counter

import numpy as np
import pytest

from normserve.backends import discover
from normserve.backends.cpu import tiling
from normserve.backends.cpu.abi import STAGE, TILE
from normserve.backends.cpu.tiling import tile
from normserve.kernels import (
    Affine,
    Conversion,
    Epilogue,
    EpilogueFunction,
    Image,
    Lookup,
    Statistic,
    Statistics,
    Window,
)
from normserve.tensors import raw_bytes
from tests.backends.devices import hold_to, kernel_inputs, lowered, run
from tests.cases.case import (
    BF16,
    F16,
    F32,
    F64,
    GROUP,
    I8,
    INSTANCE,
    L2,
    LAYER,
    NCHW,
    NHWC,
    RMS,
    U8,
    activation,
    batch_norm,
    image,
    lrn,
    normal,
    statistical,
)

BACKENDS = ("cpu",)


def treat_every_tensor_as_large(monkeypatch):
    for name in "CACHED_BYTES", "STREAMING_BYTES", "LEAST_STREAMED_RUN":
        monkeypatch.setattr(tiling, name, 0)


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
    ("along", statistical("banded", LAYER, (70, 2101), F16)),
    ("along", statistical("one", LAYER, (1, 200_003), fill=outlier_first)),
    ("along", statistical("few", RMS, (3, 70_001), F16)),
    ("along", statistical("runs", GROUP, (1, 9, 101, 103), F64, groups=3)),
    ("along", statistical("wide", GROUP, (1, 1100, 11, 13), layout=NHWC, groups=1, fill=normal(1e4))),
    ("across", statistical("narrow", INSTANCE, (1, 3, 211, 223), layout=NHWC, fill=outlier_first)),
    ("across", statistical("tiles", GROUP, (3, 1330, 5, 7), F16, NHWC, groups=70)),
    ("across", statistical("middle", L2, (1, 53, 2501), axis=1)),
    ("along", statistical("rows", RMS, (37, 1040), BF16).with_residual()),
    ("along", statistical("banded", LAYER, (70, 2112)).with_residual()),
    ("along", statistical("one", LAYER, (1, 100_003)).with_residual()),
    ("along", statistical("rows", LAYER, (67, 768)).quantized(I8, 0.04, -9).converting(I8, 0.025, 7)),
    ("image", image("planes", (3, 3, 96, 101), output_layout="NCHW")),
    ("image", image("pixels", (3, 3, 96, 101), U8, NCHW, output_layout="NHWC")),
    ("image", image("halves", (2, 3, 64, 65), output_layout="NCHW").converting(F16)),
    ("image", image("bytes", (2, 3, 64, 65), reverse_channels=True).converting(I8, 0.02, -14)),
    ("image", image("gathered", (2, 7, 61, 67), output_layout="NCHW", reverse_channels=True)),
    ("lookup", activation("table", (70_001,), "gelu").quantized(I8, 0.04, -9).converting(U8, 0.02, 14)),
]


@pytest.fixture(scope="module", params=[1, 2, 3, 7])
def threaded(request):
    device = discover("cpu", request.param)[0].open()
    yield device
    device.close()


@pytest.mark.slow
@pytest.mark.parametrize(("routine", "case"), CASES, ids=[case.id for _, case in CASES])
def test_any_number_of_threads(threaded, routine, case):
    assert tile(lowered(case), 2).structure[0] == routine
    hold_to(case, threaded)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for name, case in CASES if name != "staged"], ids=lambda case: case.id)
def test_the_way_that_large_tensors_take_through_the_caches(monkeypatch, device, case):
    """The device's own memory is aligned, so results are streamed to it. Lent memory is not."""
    treat_every_tensor_as_large(monkeypatch)
    (arguments, *_) = tile(lowered(case), 2).passes
    assert arguments.ahead
    assert arguments.streaming
    hold_to(case, device)


def beside_a_forbidden_page(contents, side):
    """A copy of the bytes that ends, or begins, where any access raises SIGSEGV."""
    page, nbytes = mmap.PAGESIZE, contents.nbytes
    pages = np.frombuffer(mmap.mmap(-1, (nbytes // page + 3) * page), np.uint8)
    for forbidden in pages[:page], pages[-page:]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(forbidden.ctypes.data), ctypes.c_size_t(page), 0) == 0
    copy = pages[page : page + nbytes] if side == "start" else pages[-page - nbytes : -page]
    copy[:] = contents
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("case", [case for _, case in CASES], ids=lambda case: case.id)
def test_nothing_outside_a_tensor_is_read(device, case, side):
    """A stray read changes no result, so only a crash can show it."""
    values, kernel = case.values(), lowered(case)
    inputs = [raw_bytes(array) for array in kernel_inputs(case, values)]
    outputs = [np.zeros(operand.nbytes, np.uint8) for operand in kernel.outputs]
    guarded = [[beside_a_forbidden_page(array, side) for array in arrays] for arrays in (inputs, outputs)]
    for operands in (inputs, outputs), guarded:
        device.compile(kernel)(*([device.borrow(array) for array in arrays] for arrays in operands))
    assert all(map(np.array_equal, outputs, guarded[1]))


STREAMED = [
    Window(F32, 2, 1, 7, 2503, 2, 2, 1, 0.02, 0.75),
    Window(F16, 2, 1, 7, 1217, 2, 2, 1, 0.02, 0.75),
    Window(F64, 1, 1, 5, 67, 1, 1, 1, 0.02, 0.6),
    Image(U8, 2, 3, 45_001, NHWC, NCHW, conversion=Conversion(F32)),
    Image(I8, 3, 2, 1031, NHWC, NCHW, reverse=True, conversion=Conversion(F16)),
    Image(U8, 2, 4, 1088, NHWC, NCHW, reverse=True, conversion=Conversion(I8, 0.5, 3)),
    Image(F32, 2, 3, 1025, NHWC, NCHW),
]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", STREAMED, ids=lambda k: f"{type(k).__name__}-{k.dtype}-to-{k.output_dtype}")
def test_streaming_changes_no_bit_wherever_the_output_begins(monkeypatch, device, kernel):
    """Streamed results are cut at the output's cache lines. Huge values send some windows through `pow`."""
    rng = np.random.default_rng(0)
    if kernel.dtype.is_integer:
        data = rng.integers(0, 256, kernel.size, np.uint8)
    else:
        data = kernel.dtype.round(rng.normal(size=kernel.size) * rng.choice([1, 1e9], kernel.size, p=[0.99, 0.01]))
    tables = [rng.random(kernel.coefficients.size, np.float32)] if kernel.coefficients else []
    inputs = [device.borrow(beside_a_forbidden_page(raw_bytes(array), "end")) for array in (data, *tables)]
    nbytes, itemsize = kernel.outputs[0].nbytes, kernel.output_dtype.itemsize
    expected = np.empty(nbytes, np.uint8)
    device.compile(kernel)(inputs, [device.borrow(expected)])

    treat_every_tensor_as_large(monkeypatch)
    launch = device.compile(kernel)
    for offset in range(0, 64, itemsize):
        memory = np.full(nbytes + 128, 0x7B, np.uint8)
        launch(inputs, [device.borrow(memory[offset : offset + nbytes])])
        assert np.array_equal(memory[offset : offset + nbytes], expected)
        assert (np.delete(memory, np.s_[offset : offset + nbytes]) == 0x7B).all()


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
        cut = tile(kernel, 8)
        assert cut.threads == 8 <= cut.units
        assert cut.scratch_bytes < 2**20


def test_no_extent_or_number_makes_a_new_structure():
    rng, structures = np.random.default_rng(0), set()
    for _ in range(2000):
        shape, (a, b, step) = (2 ** rng.integers(0, 12, 4) + rng.integers(0, 3, 4)).tolist(), rng.random(3).tolist()
        ending = {
            "epilogue": Epilogue(EpilogueFunction.CLAMP, a, b),
            "conversion": Conversion(I8, step, shape[0] % 100),
        }
        for kernel in (
            Affine(U8, 1, *shape[1:], **ending),
            Statistics(U8, list(Statistic)[shape[2] % 3], *shape, 1, a, zero_point=shape[1] % 256, **ending),
            Image(U8, shape[0], shape[1] + 1, shape[2], NHWC, NCHW, a < b, conversion=ending["conversion"]),
            Lookup(U8 if a < b else I8, shape[0], conversion=ending["conversion"]),
        ):
            structures.add(tile(kernel, int(rng.integers(1, 64))).structure)
    routines = Counter(structure[0] for structure in structures)
    assert routines == {"runs": 1, "columns": 1, "along": 1, "across": 1, "image": 4, "lookup": 1}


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
            cut = tile(kernel, threads)
            n = cut.passes[0]
            match cut.structure[0]:
                case "columns":
                    assert n.tile <= TILE, kernel
                case "staged":
                    assert n.batch * (n.left + n.span + n.right) * n.depth <= STAGE, kernel
                case "along":
                    assert n.batch <= TILE, kernel
                    assert n.parts == 1 or n.tile == 1, kernel
                case "across":
                    assert n.batch * n.tile * n.columns <= TILE, kernel
