"""A kernel that cannot run its larger cases is `incomplete`, and one that fails in any other way is `wrong`."""

import ctypes
import time
from xml.etree import ElementTree

import pytest

from normserve.check import check, worker
from normserve.check.report import exit_code
from tests.check.mutants.arithmetic import as_groups, channel_affine, standardized
from tests.check.plain import RMS, codes, padded, rms

SMALL = {"max_elements": 5000}


def refusing(is_refused, otherwise=rms):
    def kernel(input, gamma, epsilon):
        if is_refused(*input.shape[-2:]):
            raise ValueError("the row does not fit")
        return otherwise(input, gamma, epsilon)

    return kernel


@pytest.mark.usefixtures("same_process")
class TestExceptions:
    @pytest.mark.parametrize(
        ("is_refused", "limits"),
        [
            (lambda rows, width: width > 256, {"max_width": 256}),
            (lambda rows, width: rows > 130, {"max_rows": 130}),
            (lambda rows, width: rows > 130 or width > 256, {"max_rows": 130, "max_width": 256}),
        ],
    )
    def test_the_flags_that_the_report_names_make_it_right(self, is_refused, limits):
        report = check(RMS, refusing(is_refused), with_="strides", **SMALL)
        assert (report.verdict, report.failed, report.hints) == ("incomplete", 0, [])
        assert exit_code(report.verdict, strict=True) == 3
        for name, limit in limits.items():
            assert f"--{name.replace('_', '-')} {limit}." in report.summary
        assert check(RMS, refusing(is_refused), with_="strides", **limits, **SMALL).verdict == "right"

    def test_the_traceback_leads_into_the_kernel(self, tmp_path):
        report = check(RMS, refusing(lambda rows, width: width > 256), junit=tmp_path / "junit.xml", **SMALL)
        error = ElementTree.parse(tmp_path / "junit.xml").find("testsuite/testcase/error")
        for text in (report["traceback"], str(report), error.text):
            assert 'raise ValueError("the row does not fit")' in text
            assert "worker.py" not in text

    def test_allow_missing_gives_the_verdict_of_the_rest(self):
        report = check(RMS, refusing(lambda rows, width: width > 256), allow_missing=True, **SMALL)
        assert (report.verdict, "could not run" in report.lines()[-1]) == ("right", True)

    @pytest.mark.parametrize(
        "is_refused",
        [
            lambda rows, width: width % 2,
            lambda rows, width: width > 1,
            lambda rows, width: width < 8,
            lambda rows, width: width > 256 or width == 7,
            lambda rows, width: width > 256 and width & (width - 1),
        ],
    )
    def test_any_other_exception_is_wrong(self, is_refused):
        report = check(RMS, refusing(is_refused), **SMALL)
        assert (report.verdict, codes(report)) == ("wrong", ["crash"])
        assert "in kernel" in report["traceback"]

    def test_a_kernel_that_is_wrong_below_its_limit_is_wrong(self):
        report = check(RMS, refusing(lambda rows, width: width > 256, padded), **SMALL)
        assert (report.verdict, codes(report)) == ("wrong", ["padded_count"])

    def test_a_fault_of_the_device_is_no_limit(self, monkeypatch):
        def collect(array):
            if array.shape[-1] > 4096:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")

        monkeypatch.setattr(worker.GuardedArray, "collect", collect)
        report = check(RMS, rms, **SMALL)
        assert (report.verdict, codes(report)) == ("wrong", ["crash"])

    def test_a_limit_on_the_plane_is_a_width(self):
        def kernel(input, gamma, beta, epsilon):
            assert input[0, 0].size <= 256
            return channel_affine(standardized(as_groups(input, len(gamma)), epsilon), gamma, beta, input)

        assert "--max-width 256." in check("instance_normalization", kernel, **SMALL).summary
        assert check("instance_normalization", kernel, max_width=256, **SMALL).verdict == "right"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_slow", "verdict"),
    [(lambda rows, width: rows > 130, "incomplete"), (lambda rows, width: width == 1025, "wrong")],
)
def test_a_timeout_is_a_hang_only_if_a_larger_case_finishes(is_slow, verdict):
    def kernel(input, gamma, epsilon):
        time.sleep(600 * is_slow(*input.shape))
        return rms(input, gamma, epsilon)

    report = check(RMS, kernel, timeout=2, **SMALL)
    assert report.verdict == verdict
    if verdict == "incomplete":
        assert (report.skipped, "--timeout" in report.summary) == (2, True)
    else:
        assert codes(report) == ["hang"]


@pytest.mark.slow
def test_a_signal_is_wrong_however_large_the_case():
    def kernel(input, gamma, epsilon):
        return ctypes.string_at(0) if input.shape[1] > 4096 else rms(input, gamma, epsilon)

    assert check(RMS, kernel, **SMALL).verdict == "wrong"


@pytest.mark.slow
def test_a_crash_in_one_convention_leaves_the_others_tested():
    def kernel(input, gamma, epsilon):
        return ctypes.string_at(0) if input.ctypes.data % 16 else rms(input, gamma, epsilon)

    report = check(RMS, kernel, with_="unaligned,empty", **SMALL)
    assert (codes(report), "empty" in report.not_tested) == (["needs_alignment", "crash"], False)


@pytest.mark.slow
def test_a_closure_has_its_source_in_the_traceback():
    report = check(RMS, refusing(lambda rows, width: True), case="odd-3")
    assert 'raise ValueError("the row does not fit")' in report["traceback"]


@pytest.mark.usefixtures("same_process")
def test_every_flag_that_narrows_the_cases_is_listed_as_not_tested():
    report = check(RMS, rms, multiple_of=8, max_elements=140_000)
    assert {"a smaller --multiple-of", "a larger --max-elements"} <= {*report.not_tested.values()}
