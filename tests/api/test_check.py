"""The cases and check routes."""

import io
import json
import shutil
import zipfile

import pytest

from tests.apps import App
from tests.check.plain import RMS, codes, padded, rms, write_results

BASE = f"/v1/operators/{RMS}"
ZIP = {"content-type": "application/zip"}


def zipped(files):
    with zipfile.ZipFile(body := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return body.getvalue()


def download(http, **query):
    reply = http.get(f"{BASE}/cases", params=query)
    assert reply.headers["content-type"] == "application/zip"
    return zipfile.ZipFile(io.BytesIO(reply.content))


def test_cases_go_out_and_results_come_back(http, tmp_path):
    download(http, dtype="float16", max_elements=64, set=["epsilon=1e-6", "axis=1"]).extractall(tmp_path / "cases")
    manifest = json.loads((tmp_path / "cases/cases.json").read_text())
    assert manifest["cases"][0]["attributes"] == {"epsilon": 1e-6, "axis": 1}
    write_results(tmp_path / "cases", manifest, lambda axis, **others: padded(**others))
    for root, base in ((tmp_path / "cases", "."), (tmp_path, "cases")):
        shutil.make_archive(tmp_path / "results", "zip", root, base)
        report = http.post(f"{BASE}/check", content=(tmp_path / "results.zip").read_bytes(), headers=ZIP).json()
        assert (report["verdict"], codes(report), report["skipped"]) == ("wrong", ["padded_count"], 0)


def test_shapes_limits_and_conventions_go_through_the_routes(http, tmp_path):
    query = {"shape": ["3,5,7", "9x2"], "max_width": 16, "max_rows": 40, "with": "conventions"}
    download(http, **query).extractall(tmp_path / "cases")
    manifest = json.loads((tmp_path / "cases/cases.json").read_text())
    assert {(3, 5, 7), (9, 2), (0, 8), (2, 8, 8)} < {tuple(case["shapes"]["input"]) for case in manifest["cases"]}
    write_results(tmp_path / "cases", manifest, rms)
    shutil.make_archive(tmp_path / "results", "zip", tmp_path / "cases")
    report = http.post(f"{BASE}/check", content=(tmp_path / "results.zip").read_bytes(), headers=ZIP).json()
    assert (report["verdict"], "strides" in report["not_tested"]) == ("right", True)
    assert "higher-rank" not in report["not_tested"]


@pytest.mark.parametrize(
    "query",
    ["with=strides", "shape=0,4", "dtype=float8", "set=epsilon", "seed=-1", "raw=perhaps", "colour=red", "axis=2"],
)
def test_a_bad_option_is_refused(http, query):
    assert http.get(f"{BASE}/cases?{query}").status_code == 422


def test_a_bad_upload_is_refused(http):
    manifest = download(http, case="odd-3").read("cases.json")
    for body, status, words in (
        (b"not a zip", 400, "not a readable zip"),
        (b"", 400, "not a readable zip"),
        (zipped({"other.txt": ""}), 422, "there is no cases.json"),
        (zipped({"cases.json": "[]"}), 422, "not as `normserve cases` wrote it"),
        (zipped({"cases.json": manifest}), 422, "no case ran"),
        (zipped({"cases.json": manifest.replace(b'"seed": 0', b'"seed": 1')}), 422, "was edited"),
        (zipped({"cases.json": manifest, "odd-3/output.npy": bytes(2**24)}), 413, "unpacks to 16,777,216 bytes"),
        (zipped(dict.fromkeys(map(str, range(6000)), "")), 413, "more than 5,000 entries"),
    ):
        reply = http.post(f"{BASE}/check", content=body, headers=ZIP)
        assert (reply.status_code, words in reply.json()["detail"]) == (status, True), reply.text
    assert http.post(f"{BASE}/check", json={}).status_code == 415


@pytest.mark.slow
def test_the_limits_of_a_body_and_of_memory_hold():
    with App(max_body_bytes=2**20, memory_budget=2**24) as app:
        assert app.http.post(f"{BASE}/check", content=bytes(2**21), headers=ZIP).status_code == 413
        assert "max_elements" in app.http.get(f"{BASE}/cases").json()["detail"]
        assert download(app.http, max_elements=64).testzip() is None


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "verdict"), [(rms, "right"), (padded, "wrong")])
def test_the_budget_of_a_1_gib_container_grades_the_default_cases(tmp_path, kernel, verdict):
    with App(memory_budget=384 * 2**20) as app:
        download(app.http).extractall(tmp_path / "cases")
        write_results(tmp_path / "cases", json.loads((tmp_path / "cases/cases.json").read_text()), kernel)
        sent = [tmp_path / "cases/cases.json", *tmp_path.glob("cases/*/output.npy")]
        body = zipped({str(path.relative_to(tmp_path)): path.read_bytes() for path in sent})
        assert app.http.post(f"{BASE}/check", content=body, headers=ZIP).json().get("verdict") == verdict
