"""The files that a client's `fold` writes."""

import json
import os

import pytest

from normserve.client import Client
from normserve.errors import Invalid, StoreFull

onnx = pytest.importorskip("onnx")

from tests.models.onnx.models import Net  # noqa: E402


@pytest.fixture(params=["in process", "server"])
def fold(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    n = Net()
    onnx.save(n.model(n.bn(n.Conv(n.input(1, 2, 3, 3), n.normal(2, 2, 1, 1)), 2)), "model.onnx")
    served = request.param == "server"
    with Client(request.getfixturevalue("server").url) if served else Client.in_process(backends="cpu") as client:
        yield lambda output, **options: client.fold("model.onnx", output, no_verify=True, **options)


def test_the_model_and_its_report_are_written_and_nothing_else(fold, tmp_path):
    assert fold("new.onnx", report="report.json") == json.loads((tmp_path / "report.json").read_text())
    assert [node.op_type for node in onnx.load("new.onnx").graph.node] == ["Conv"]
    assert sorted(os.listdir()) == ["model.onnx", "new.onnx", "report.json"]


# Not even root can make a file in /proc, or write to /dev/full.
@pytest.mark.parametrize(("report", "error"), [("/proc/report.json", Invalid), ("/dev/full", StoreFull)])
def test_a_report_that_cannot_be_written_leaves_the_earlier_model(fold, tmp_path, report, error):
    (tmp_path / "new.onnx").write_text("earlier")
    with pytest.raises(error):
        fold("new.onnx", report=report)
    assert ((tmp_path / "new.onnx").read_bytes(), sorted(os.listdir())) == (b"earlier", ["model.onnx", "new.onnx"])


def test_an_output_that_cannot_be_written_is_invalid(fold):
    with pytest.raises(Invalid) as raised:
        fold("/proc/new.onnx", report="report.json")
    assert (raised.value.problems[0].field, os.listdir()) == ("output", ["model.onnx"])
