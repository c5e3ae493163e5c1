import pytest

from normserve.models.fold import Options, fold_file

onnx = pytest.importorskip("onnx")


@pytest.fixture
def fold(tmp_path):
    """Folds a model, unchecked unless asked, and gives the report and the result."""

    def fold(model, verify=False, limits=None, **options):
        source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
        source.write_bytes(model.SerializeToString())
        extra = {"limits": limits} if limits else {}
        report = fold_file(source, target, Options(no_verify=not verify, **options), **extra)
        return report, onnx.load(target)

    return fold
