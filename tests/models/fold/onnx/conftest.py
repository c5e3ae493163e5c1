import pytest

from normserve.models import child
from normserve.models.fold import Options, fold_file

onnx = pytest.importorskip("onnx")


@pytest.fixture
def fold(tmp_path):
    """Folds a model, unchecked unless asked, and gives the report and the result."""

    def fold(model, verify=False, limits=None, report=None, **options):
        source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
        source.write_bytes(model.SerializeToString())
        extra = ({"limits": limits} if limits else {}) | {"report": report}
        result = fold_file(source, target, Options.parse({"no_verify": not verify, **options}), **extra)
        return result, onnx.load(target)

    return fold


@pytest.fixture
def in_process(monkeypatch):
    """Saves the second that each child takes to start."""
    monkeypatch.setattr(child, "stream", lambda work, *limits: work())
