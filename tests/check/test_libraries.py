"""Kernels that we did not write: check passes the sound ones, and finds a known fault in another."""

import pytest

from normserve.check import check
from tests.check.plain import codes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("same_process")]

NORMS = ["layer", "rms", "l2", "batch", "instance", "group", "local_response"]
SMALL = {"max_elements": 2**15}


@pytest.fixture
def pytorch():
    pytest.importorskip("torch")
    return pytest.importorskip("benchmarks.libraries.pytorch")


@pytest.mark.parametrize(
    ("norm", "dtype"),
    [(norm, "float32") for norm in NORMS]
    + [(norm, dtype) for norm in ("layer", "rms", "l2", "batch", "group") for dtype in ("float16", "bfloat16")],
)
def test_pytorch_is_right(pytorch, norm, dtype):
    operator = f"{norm}_normalization"
    report = check(operator, getattr(pytorch, operator), arrays="torch", dtype=dtype, **SMALL)
    assert (report.verdict, report.skipped) == ("right", 0), report


@pytest.mark.parametrize("norm", ["layer", "rms", "l2", "group"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_is_right_in_every_convention(pytorch, norm, dtype):
    operator = f"{norm}_normalization"
    report = check(operator, getattr(pytorch, operator), arrays="torch", dtype=dtype, with_="conventions", **SMALL)
    assert (report.verdict, report.skipped) == ("right", 0), report


def test_pytorchs_fusion_is_right(pytorch):
    report = check("fuse_batch_normalization", pytorch.fuse_batch_normalization, arrays="torch", weights_format="OIHW")
    assert report.verdict == "right", report


def test_pytorchs_channels_last_group_norm_has_a_one_pass_variance(pytorch):
    if not pytorch.torch.__version__.startswith("2.13"):
        pytest.skip("the fault is known of PyTorch 2.13")
    report = check("group_normalization", pytorch.group_normalization, arrays="torch", layout="NHWC", **SMALL)
    assert (report.verdict, codes(report)) == ("fragile", ["one_pass_variance"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_llamas_rms_norm_is_right(pytorch, dtype):
    pytest.importorskip("transformers")
    report = check("rms_normalization", pytorch.llama_rms_normalization, arrays="torch", dtype=dtype)
    assert report.verdict == "right", report


@pytest.mark.parametrize("norm", [norm for norm in NORMS if norm != "group"])
def test_onnx_runtime_is_right(norm):
    pytest.importorskip("onnxruntime")
    from benchmarks.libraries.onnx_runners import onnxruntime

    operator, options = f"{norm}_normalization", {"epsilon": 0} if norm == "l2" else {}
    report = check(operator, getattr(onnxruntime, operator), **options, **SMALL)
    assert report.verdict == "right", report
