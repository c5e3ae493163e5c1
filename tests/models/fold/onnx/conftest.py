import pytest

from normserve import child
from normserve.models.fold import FoldOptions
from tests.models.fold.jobs import fold_file

onnx = pytest.importorskip("onnx")


@pytest.fixture
def fold(tmp_path):
    """A function that folds a model and returns the report and the new model. It verifies only if asked to."""

    def fold(model, verify=False, limits=None, report=None, **options):
        source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
        source.write_bytes(model.SerializeToString())
        extra = ({"limits": limits} if limits else {}) | {"report": report}
        result = fold_file(source, target, FoldOptions.parse({"no_verify": not verify, **options}), **extra)
        return result, onnx.load(target)

    return fold


@pytest.fixture
def in_process(monkeypatch):
    """Runs the work of child processes in this process, which saves about a second for each."""
    monkeypatch.setattr(child, "stream", lambda work, *limits: work())
