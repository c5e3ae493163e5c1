import json
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest

from normserve.check import check
from normserve.check.job import write_cases
from normserve.check.options import ExportOptions, operator_named
from normserve.errors import Invalid
from tests.check.plain import RMS, codes, padded, rms, write_results


def written(folder, raw=False, **options):
    write_cases(operator_named(RMS), folder, ExportOptions.parse({"max_elements": 64, "raw": raw} | options))
    return json.loads((folder / "cases.json").read_text())


def test_results_are_graded_with_the_recorded_options(tmp_path):
    manifest = written(tmp_path, dtype="float16", seed=7, set="epsilon=1e-6")
    with pytest.raises(Invalid, match="no case ran: there is no result odd-1/output"):
        check(RMS, tmp_path)
    write_results(tmp_path, manifest, padded)
    assert codes(check(RMS, tmp_path)) == ["padded_count"]
    assert check(RMS, tmp_path, case="even-8", dtype="float16").verdict == "right"
    with pytest.raises(Invalid, match="dtype differs"):
        check(RMS, tmp_path, dtype="float32")
    with pytest.raises(Invalid, match="the cases are for"):
        check("layer_normalization", tmp_path)

    write_results(tmp_path, manifest, rms)
    (tmp_path / "odd-3/output.npy").unlink()
    report = check(RMS, tmp_path)
    assert (report.verdict, report.skipped) == ("incomplete", 1)
    assert check(RMS, tmp_path, allow_missing=True).verdict == "right"


def test_new_cases_are_not_graded_by_old_results(tmp_path):
    write_results(tmp_path, written(tmp_path), rms)
    written(tmp_path, seed=1, force=True)
    assert not list(tmp_path.glob("*/output.npy"))


def test_results_may_come_back_in_upper_case(tmp_path):
    write_results(tmp_path, written(tmp_path), rms)
    for result in list(tmp_path.glob("*/output.npy")):
        result.rename(result.with_name("OUTPUT.NPY"))
    report = check(RMS, tmp_path)
    assert (report.verdict, report.skipped) == ("right", 0)


def test_attributes_that_were_edited_in_the_manifest_are_refused(tmp_path):
    manifest = written(tmp_path)
    manifest["cases"][0]["attributes"]["epsilon"] = 0.125
    write_results(tmp_path, manifest, rms)
    (tmp_path / "cases.json").write_text(json.dumps(manifest))
    with pytest.raises(Invalid, match="was edited"):
        check(RMS, tmp_path)


def test_bfloat16_is_its_bits(tmp_path):
    def kernel(input, gamma, epsilon):
        assert input.dtype == np.uint16
        return rms(input.view(ml_dtypes.bfloat16), gamma.view(ml_dtypes.bfloat16), epsilon).view(np.uint16)

    write_results(tmp_path, written(tmp_path, dtype="bfloat16"), kernel)
    assert check(RMS, tmp_path).verdict == "right"


def test_the_byte_order_and_memory_order_of_a_result_are_free(tmp_path):
    write_results(tmp_path, written(tmp_path), lambda **given: np.asfortranarray(rms(**given), ">f4"))
    manifest = tmp_path / "cases.json"
    manifest.write_bytes(manifest.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert check(RMS, tmp_path).verdict == "right"


@pytest.mark.parametrize(
    ("raw", "contents", "words"),
    [
        (True, bytes(8), "wrote 8 bytes to odd-3/output.bin; float32 [1, 3] has 12"),
        (False, bytes(12), "not a whole npy file of float32 [1, 3]"),
        (False, b"", "not a whole npy file"),
    ],
)
def test_a_broken_result_is_wrong(tmp_path, raw, contents, words):
    [case] = written(tmp_path, raw, case="odd-3")["cases"]
    (tmp_path / case["outputs"]["output"]).write_bytes(contents)
    report = check(RMS, tmp_path)
    assert report.verdict == "wrong"
    assert words in report.summary


def test_a_manifest_that_is_not_ours_is_neither_used_nor_overwritten(tmp_path):
    (tmp_path / "cases.json").write_text('{"mine": 1}')
    with pytest.raises(Invalid, match="is not as `normserve cases` wrote it"):
        check(RMS, tmp_path)
    with pytest.raises(Invalid, match="was not written by normserve"):
        written(tmp_path)


@pytest.mark.usefixtures("same_process")
def test_the_reports_and_the_saved_failures_agree(tmp_path):
    paths = {"save": tmp_path / "saved", "report": tmp_path / "out/report.json", "junit": tmp_path / "junit.xml"}
    report = check(RMS, padded, max_elements=64, epsilon=np.float32(0.5), **paths)
    assert list(report) == ["verdict", "summary", "cases", "failed", "skipped", "hints", "failures", "not_tested"]
    assert report.summary == "The kernel fails only in cases with widths that are not a multiple of 8."
    assert json.loads(paths["report"].read_text()) == report

    tests = ElementTree.parse(paths["junit"]).findall("testsuite/testcase")
    failed = {test.get("name") for test in tests if test.find("failure") is not None}
    assert (len(tests), failed) == (report.cases, {failure["name"] for failure in report.failures})
    assert check(RMS, paths["save"]).failures == report.failures
