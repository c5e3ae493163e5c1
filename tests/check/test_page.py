"""The report of a check as a page."""

import io
import json
import zipfile

import pytest

from normserve.check import check
from tests.check.plain import RMS, padded, rms, write_results
from tests.pipeline.pages import MARKUP, Page

pytestmark = pytest.mark.usefixtures("same_process")


def raises_markup(input, gamma, epsilon):
    if input.shape[-1] % 2:
        raise ValueError(MARKUP)
    return rms(input, gamma, epsilon)


@pytest.mark.parametrize(("kernel", "verdict"), [(rms, "Right"), (padded, "Wrong"), (raises_markup, "Wrong")])
def test_the_page_has_the_verdict_the_terminals_lines_and_every_failure(tmp_path, kernel, verdict):
    report = check(RMS, kernel, max_elements=64, report=tmp_path / "report.html")
    text = Page((tmp_path / "report.html").read_bytes()).text
    assert text.startswith(f"{verdict} normserve check {RMS}")
    expected = [
        *report.lines(),
        *report.not_tested,
        *(failure[key] for failure in report.failures for key in ("name", "message")),
    ]
    assert [line for line in expected if " ".join(line.split()) not in text] == []


def test_the_route_serves_the_page_only_to_a_caller_who_prefers_it(http, tmp_path):
    base = f"/v1/operators/{RMS}"
    zipfile.ZipFile(io.BytesIO(http.get(f"{base}/cases?max_elements=64").content)).extractall(tmp_path)
    write_results(tmp_path, json.loads((tmp_path / "cases.json").read_text()), padded)
    with zipfile.ZipFile(body := io.BytesIO(), "w") as archive:
        for path in tmp_path.rglob("*"):
            archive.write(path, path.relative_to(tmp_path))
    page, *others = (
        http.post(f"{base}/check", content=body.getvalue(), headers={"accept": accept})
        for accept in ("text/html", "*/*", "application/zip")
    )
    assert page.headers["content-security-policy"] == "sandbox"
    assert [reply.json()["summary"] in Page(page.content).text for reply in others] == [True, True]
