"""The machine code does its arithmetic, and its conversions of half types, on whole vectors."""

import re
from functools import cache

import pytest

from normserve.backends.cpu import processor
from normserve.backends.cpu.abi import PLAIN, RESIDUAL
from normserve.backends.cpu.jit.compiler import lower
from normserve.kernels import EpilogueFunction
from tests.cases.case import BF16, F16, F32, F64, I8, NCHW, NHWC, U8

_WIDEST = {"AVX-512": "zmm", "AVX2": "ymm"}.get(processor.VECTORS)
if processor.VECTORS == "NEON":
    MULTIPLY_ADD = {F32: r"fmla\s+v\d+\.4s", F64: r"fmla\s+v\d+\.2d"}
    CONVERSIONS = {
        F16: [r"fcvtl2?\s+v\d+\.4s", r"fcvtn2?\s+v\d+\.[48]h"],
        BF16: [r"shll2?\s+v\d+\.4s", r"(uzp2|shrn2?)\s+v\d+\.[48]h"],
    }
else:
    _TO_BFLOAT16 = "vcvtne2?ps2bf16" if processor.CONVERTS_BFLOAT16 else "vpaddd"
    MULTIPLY_ADD = {F32: rf"vfmadd\d+ps\s.*%{_WIDEST}", F64: rf"vfmadd\d+pd\s.*%{_WIDEST}"}
    CONVERSIONS = {
        F16: [rf"vcvtph2psx?\s.*%{_WIDEST}", rf"vcvtps2phx?\s.*%{_WIDEST}"],
        BF16: [rf"(vpmovzxwd|vperm\w*w)\s.*%{_WIDEST}", rf"{_TO_BFLOAT16}\s.*%{_WIDEST}"],
    }
    pytestmark = pytest.mark.skipif(not _WIDEST, reason="the patterns are those of AVX2, AVX-512 and NEON")

STRUCTURES = [
    ("runs", F32, EpilogueFunction.CLAMP, F32, PLAIN),
    ("runs", F16, EpilogueFunction.GELU, F16, PLAIN),
    ("runs", F64, EpilogueFunction.TANH, F64, PLAIN),
    ("columns", BF16, EpilogueFunction.SOFT_RELU, BF16, PLAIN),
    ("direct", F16, "three_quarters", "short"),
    ("staged", BF16, "any", "long"),
    ("along", F16, EpilogueFunction.SWISH, F16, PLAIN),
    ("along", BF16, EpilogueFunction.IDENTITY, BF16, RESIDUAL),
    ("runs", I8, EpilogueFunction.IDENTITY, U8, PLAIN),
    ("image", U8, F32, NHWC, NCHW, "3"),
    ("across", F32, EpilogueFunction.ELU, F32, PLAIN),
]


@cache
def assembly(structure):
    return processor.target_machine().emit_assembly(lower(structure))


@pytest.mark.slow
@pytest.mark.parametrize("structure", STRUCTURES, ids="-".join)
def test_arithmetic_and_conversions_are_vector_instructions(structure):
    dtype = structure[1]
    for pattern in MULTIPLY_ADD[dtype.compute], *CONVERSIONS.get(dtype, []):
        assert re.search(pattern, assembly(structure)), pattern


@pytest.mark.slow
@pytest.mark.skipif(not processor.STREAMS, reason="this processor is given no non-temporal stores")
@pytest.mark.parametrize("structure", [s for s in STRUCTURES if s[0] not in ("direct", "staged")], ids="-".join)
def test_results_of_every_type_can_bypass_the_caches(structure):
    assert re.search(r"\bv?movnt", assembly(structure))


def test_a_table_is_looked_up_by_shuffles():
    assert re.search(r"\b(tbl|vperm[it]2b|vpshufb)\s", assembly(("lookup",)))


@pytest.mark.slow
@pytest.mark.parametrize("structure", STRUCTURES, ids="-".join)
def test_no_mathematics_is_left_to_a_library_but_the_special_cases_of_pow(structure):
    code = assembly(structure)
    called = set(re.findall(r"^\s+(?:callq?|bl)\s+([\w.]+)", code, re.MULTILINE))
    foreign = {name.lstrip("_") for name in called if f"\n{name}:" not in code}
    assert foreign - {"memcpy", "memset"} == ({"pow"} if structure[0] in ("direct", "staged") else set())
