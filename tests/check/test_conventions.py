"""Calling conventions, `--shape`, the stated limits, and the report of what was not tested."""

import json
from functools import partial

import numpy as np
import pytest

from normserve.check import check
from normserve.check.conventions import Convention
from normserve.check.job import write_cases
from normserve.check.options import ExportOptions, operator_named
from normserve.errors import Invalid
from tests.check import spellings
from tests.check.mutants import conventions as mutants
from tests.check.mutants.conventions import GROUP, LAYER, rms
from tests.check.plain import RMS, codes, padded, write_results
from tests.check.test_cases import cases_of

pytestmark = pytest.mark.usefixtures("same_process")
SMALL = {"max_elements": 2000}


def fills(input, gamma, epsilon, output):
    output[...] = rms(input, gamma, epsilon)


def calls_with(**options):
    seen = []

    def kernel(input, gamma, epsilon, output):
        seen.append((input, gamma, output))
        fills(input, gamma, epsilon, output)

    assert check(RMS, kernel, dtype="float16", **SMALL, **options).verdict == "right"
    return seen


WHAT_SHOWS = {
    "strides": lambda input, gamma, output: not (input.flags.c_contiguous and output.flags.c_contiguous),
    "higher-rank": lambda input, gamma, output: input.ndim > 2,
    "unaligned": lambda *arrays: any(array.ctypes.data % 16 for array in arrays),
    "in-place": lambda input, gamma, output: output is input,
    "empty": lambda input, gamma, output: len(input) == 0,
    "float32-parameters": lambda input, gamma, output: gamma.dtype == np.float32,
}


@pytest.mark.parametrize("asked", [(), *WHAT_SHOWS, "batch-invariance"])
def test_a_kernel_meets_only_the_convention_that_is_asked_for(asked):
    calls = calls_with(with_=asked)
    met = {name for name, shows in WHAT_SHOWS.items() if any(shows(*each) for each in calls)}
    assert met == {asked} & {*WHAT_SHOWS}


def test_the_report_says_what_was_not_tested():
    report = check(RMS, rms, with_="Higher_Rank", max_width=16, dtype="bfloat16")
    assert report.not_tested["strides"] == "--with strides"
    assert "parameter output" in report.not_tested["in-place"]
    assert {*Convention} - {*report.not_tested} == {"higher-rank"}
    assert report.lines()[-1].startswith(
        "Not tested: strides, unaligned, empty, float32-parameters, batch-invariance ("
    )
    assert "widths above 16 (a larger --max-width)" in report.lines()[-1]
    everything = check(RMS, fills, with_="conventions", without="empty", **SMALL)
    assert {*Convention} & {*everything.not_tested} == {"empty"}


@pytest.mark.slow
def test_the_last_line_is_there_when_every_convention_was_tested():
    lines = check(RMS, fills, with_="conventions").lines()
    assert lines[-1] == "Not tested: other shapes (--shape) and dtypes (--dtype)."


def test_a_convention_that_the_kernel_skips_was_not_tested():
    def kernel(input, gamma, epsilon):
        if input.ndim > 2:
            raise NotImplementedError
        return rms(input, gamma, epsilon)

    report = check(RMS, kernel, with_="conventions", **SMALL)
    assert (report.verdict, "all skipped" in report.not_tested["higher-rank"]) == ("right", True)


def test_a_wrong_formula_is_not_blamed_on_a_convention():
    report = check(RMS, padded, with_="conventions", without="batch-invariance,strides", **SMALL)
    assert codes(report) == ["padded_count"]
    assert report.summary == "The kernel fails only in cases with widths that are not a multiple of 8."


@pytest.mark.parametrize(
    ("kernel", "convention"),
    [(mutants.rows_taken_as_contiguous, "strides"), (mutants.a_single_row_is_split, "batch-invariance")],
)
def test_a_failure_can_be_run_again_and_saved(tmp_path, kernel, convention):
    assert check(RMS, kernel, **SMALL).verdict == "right"
    report = check(RMS, kernel, with_=convention, save=tmp_path, **SMALL)
    assert report.summary == f"The kernel fails only in the cases for {convention}."
    assert check(RMS, kernel, with_=convention, case=report.failures[0]["name"], **SMALL).failed == 1
    saved = check(RMS, tmp_path)
    assert (saved.failed, codes(saved)) == (report.failed, codes(report))


def test_files_carry_the_conventions_that_they_can_express(tmp_path):
    def write(**options):
        write_cases(operator_named(RMS), tmp_path, ExportOptions.parse(SMALL | options))
        return json.loads((tmp_path / "cases.json").read_text())

    with pytest.raises(Invalid, match="strides cannot be tested, because a file cannot say"):
        write(with_="strides")
    manifest = write(with_="conventions", dtype="float16", shape="3,5,7")
    write_results(tmp_path, manifest, rms)
    report = check(RMS, tmp_path, with_="conventions")
    assert (report.verdict, {*Convention} & {*report.not_tested}) == ("right", {"strides", "unaligned", "in-place"})
    write_results(tmp_path, manifest, lambda **given: rms(**given) * (1 if given["input"].ndim < 4 else -1))
    assert codes(check(RMS, tmp_path)) == ["ignores_leading_axes"]


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (rms, {"with_": "in-place"}, "no parameter named output"),
        (fills, {"with_": "in-place", "dtype": "uint8"}, "another dtype"),
        (rms, {"with_": "higher-rank", "axis": 1}, "does not suit"),
        (rms, {"with_": "stride"}, "did you mean 'strides'"),
        (rms, {"shape": "512,-1"}, "is not a shape"),
        (rms, {"shape": (10**5, 10**5)}, "elements together"),
        (rms, {"shape": (4, 300), "max_width": 256}, "past max_width"),
    ],
)
def test_what_cannot_be_tested_is_refused(kernel, options, message):
    with pytest.raises(Invalid, match=message):
        check(RMS, kernel, **options)


@pytest.mark.parametrize("shape", ["3,5,7", " 3 x 5 X 7", "[3, 5, 7]", (3, 5, 7), [(3, 5, 7)], ["3,5,7", "9"]])
def test_a_shape_is_added_however_it_is_written(shape):
    def kernel(input, gamma, epsilon):
        return rms(input, gamma, epsilon) * (-1 if input.shape == (3, 5, 7) else 1)

    assert check(RMS, kernel, shape=shape, max_elements=128).failures[0]["name"] == "shape-3x5x7"


def test_a_hint_is_found_among_shapes_of_several_ranks():
    assert codes(check(RMS, padded, shape=["3,5,7", "9", "2,2,2,3"], max_elements=128)) == ["padded_count"]


@pytest.mark.parametrize(
    ("operator", "options"),
    [
        *((name, {}) for name in ("activation", "l2_normalization", "instance_normalization", "batch_normalization")),
        (GROUP, {"layout": "NHWC"}),
        (GROUP, {"set": {"groups": 2}}),
        ("image_normalization", {"layout": "NHWC"}),
        ("local_response_normalization", {}),
        *(("fuse_batch_normalization", {"set": {"weights_format": each}}) for each in ("IOHW", "HWIO", "HWIM")),
    ],
)
def test_every_operator_takes_a_shape_limits_and_conventions(operator, options):
    cases = cases_of(operator, shape="6,4,5,3", max_width=70, max_rows=150, with_="conventions", **options)
    assert next(case for case in cases if case.name == "shape-6x4x5x3").data.shape == (6, 4, 5, 3)
    assert max(case.width for case in cases) <= 70
    assert max(case.recipe.items for case in cases) <= 150
    for case in (each for each in cases if each.data.size < 5000):
        tensors = case.tensors()
        assert not list(case.operator.check(case.descriptors(tensors), tensors))


def test_the_cases_reach_the_stated_limits_and_keep_their_multiple():
    shapes = [case.data.shape for case in cases_of(LAYER, max_width=3000, max_rows=300, multiple_of=16)]
    assert tuple(map(max, *shapes)) == (300, 2992)
    assert not any(width % 16 for _, width in shapes)


@pytest.mark.parametrize("arrays", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_fused_residual_is_right_in_every_convention(arrays):
    library = pytest.importorskip(arrays)

    def kernel(input, residual, gamma, epsilon, output, sum):
        sum[...] = input + residual
        output[...] = library.asarray(rms(*map(np.asarray, (sum, gamma)), epsilon))

    report = check(RMS, kernel, with_="conventions", dtype="float16", arrays=arrays, **SMALL)
    assert (report.verdict, {*Convention} & {*report.not_tested}) == ("right", set()), report


@pytest.mark.slow
@pytest.mark.parametrize("total", [spellings.one_by_one, spellings.backwards, partial(spellings.in_lanes, 8)])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "float32", "bfloat16"])
def test_float32_sums_are_right_on_the_largest_cases(total, dtype):
    kernel = partial(spellings.layer_norm, partial(spellings.two_passes, total), spellings.folded)
    is_integer = dtype.endswith("int8")
    kernel, case = (spellings.converting(kernel), "bright") if is_integer else (kernel, "matrix-512x4096")
    report = check(LAYER, kernel, dtype=dtype, case=case)
    assert report.verdict == "right", report
