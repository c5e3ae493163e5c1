"""The mutation test: each wrong kernel gets its main hint first and no false hint, and each sound kernel passes."""

import pytest

from normserve.check import check
from normserve.operators import OPERATORS
from tests.check.mutants import MUTANTS
from tests.check.mutants.as_called import SOUND_AS_CALLED
from tests.check.sound_kernels import SOUND
from tests.marks import quick_if

QUICK = {
    "lrn_window_over_height",
    "instance_gamma_by_plane",
    "group_without_swish",
    "rms_divides_by_block_size",
    "layer_one_pass_variance",
    "batch_epsilon_outside_root",
    "rms_as_llama",
}


def test_the_mutants_cover_the_operators_and_dtypes():
    assert len(MUTANTS) >= 60
    assert {kernel.options["dtype"] for kernel in MUTANTS} >= {"float32", "float16", "bfloat16"}
    assert {kernel.operator for kernel in MUTANTS} == set(OPERATORS)


@pytest.mark.parametrize(
    "kernel", quick_if(lambda each: each.name in QUICK, MUTANTS + SOUND + SOUND_AS_CALLED), ids=lambda each: each.name
)
def test_the_verdict_and_the_hints(kernel, request):
    if kernel.hint not in ("crash", "hang"):
        request.getfixturevalue("same_process")
    report = check(kernel.operator, kernel.function, timeout=2, **kernel.options)
    codes = [hint["code"] for hint in report.hints]
    assert report.verdict == kernel.verdict, report
    assert set(codes) <= {kernel.hint, *kernel.also}, report
    if kernel.hint:
        assert codes[:1] == [kernel.hint], report
