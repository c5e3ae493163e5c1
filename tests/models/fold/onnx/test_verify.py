"""The check: that it passes right folds, stops wrong ones, and outlives models that cannot be run."""

import ml_dtypes
import numpy as np
import pytest

from normserve.errors import Invalid
from normserve.models import child
from normserve.models.child import ChildLimits
from normserve.models.fold.onnx import move
from tests.models.fold.onnx.cases import CASES
from tests.models.onnx.models import Net
from tests.models.onnx.parts import either, endless


@pytest.fixture
def in_process(monkeypatch):
    """Saves the second that each child takes to start."""
    monkeypatch.setattr(child, "call", lambda work, *limits: work())


@pytest.fixture
def wrong_epsilon(monkeypatch):
    right = move.fold_statistics
    monkeypatch.setattr(move, "fold_statistics", lambda mean, var, epsilon, **rest: right(mean, var, 0.1, **rest))


def with_unknown_operator(case):
    net = Net(**case.options)
    outputs = case.build(net)
    unknown = net.Opaque(net.input(1), domain="example")
    return net.model([*([outputs] if isinstance(outputs, str) else outputs), unknown], case.ranks)


def test_a_child_runs_both_models(fold):
    report, _ = fold(CASES["inside_loop"].model(), verify=True)
    assert (report.verified, report.reason) == ("model", None)
    assert 0 < report.max_error < 1e-5


@pytest.mark.usefixtures("in_process")
def test_every_case_passes_as_a_whole(fold):
    for name, case in CASES.items():
        assert fold(case.model(), verify=True)[0].verified == ("layers" if "unknown" in name else "model"), name


@pytest.mark.usefixtures("in_process")
def test_every_fold_passes_by_layers(fold):
    for name, case in CASES.items():
        report, _ = fold(with_unknown_operator(case), verify=True)
        assert report.verified == ("layers" if report.folded else "none"), (name, report.reason)
        assert "Opaque" in report.reason


@pytest.mark.parametrize("build", [lambda case: case.model(), with_unknown_operator])
@pytest.mark.usefixtures("in_process", "wrong_epsilon")
def test_a_wrong_fold_is_not_written(fold, tmp_path, build):
    model = build(CASES["conv_opset_9"])
    with pytest.raises(Invalid, match=r"the bar is 0\.0001") as caught:
        fold(model, verify=True)
    assert caught.value.problems[0].code == "verification_failed"
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]
    assert fold(model, verify=True, max_error=0.5)[0].max_error > 1e-4


@pytest.mark.usefixtures("in_process", "wrong_epsilon")
def test_a_branch_that_no_trial_takes_is_checked_too(fold):
    net = Net()
    x = net.input(2, 3, 5, 5)
    y = either(net, lambda: net.bn(net.conv(x, 3, 4), 4), lambda: net.conv(x, 3, 4))
    net.nodes[-1].input[0] = net.constant(False)
    with pytest.raises(Invalid, match="not written"):
        fold(net.model(y), verify=True)


@pytest.mark.parametrize(("dtype", "bar"), [(np.float64, 1e-6), (ml_dtypes.bfloat16, 1e-2)])
@pytest.mark.usefixtures("in_process")
def test_types_that_the_runtime_lacks_are_checked_by_layers(fold, dtype, bar):
    net = Net(dtype=dtype, opset=22, ir_version=10)
    report, _ = fold(net.model(net.bn(net.stem(), 4)), verify=True)
    assert report.verified == "layers"
    assert report.max_error < bar


@pytest.mark.usefixtures("in_process")
def test_opset_6_folds_only_what_is_marked_as_inference(fold):
    net = Net(opset=6, ir_version=3)
    report, _ = fold(net.model([net.bn(net.stem(), 4, is_test=1), net.bn(net.stem(), 4)]), verify=True)
    assert ([each.folded for each in report.batch_norms], report.verified) == ([True, False], "layers")


@pytest.mark.usefixtures("in_process")
def test_outputs_that_are_not_finite_are_left_out(fold):
    net = Net()
    y = net.bn(net.stem(), 4)
    assert fold(net.model(net.Concat(y, net.Div(y, net.floats(0)), axis=0)), verify=True)[0].verified == "model"
    assert "no output is finite" in fold(net.model(net.Div(y, net.floats(0))), verify=True)[0].reason


@pytest.mark.usefixtures("in_process")
def test_a_random_model_is_checked_by_layers(fold):
    net = Net()
    y = net.bn(net.stem(), 4)
    report, _ = fold(net.model(net.Add(y, net.RandomNormalLike(y))), verify=True)
    assert (report.verified, "from run to run" in report.reason) == ("layers", True)


@pytest.mark.usefixtures("in_process")
def test_input_shape_gives_the_extents_that_a_model_needs(fold):
    net = Net()
    model = net.model(net.Reshape(net.bn(net.stem(4, ("N", "H", "W")), 4), [3, 4 * 11 * 13]))
    assert "input_shape may help" in fold(model, verify=True)[0].reason
    assert fold(model, verify=True, input_shape=["x1=3,3,13,15"])[0].verified == "model"
    for given, message in [("x=1,3,8,8", "did you mean 'x1'"), ("x1=1,4,8,8", "but it has"), ("x1=3", "but it has")]:
        with pytest.raises(Invalid, match=message):
            fold(model, input_shape=[given])


def test_a_model_that_never_ends_is_stopped(fold):
    report, _ = fold(endless(), verify=True, limits=ChildLimits(seconds=6))
    assert report.verified != "model"
    assert "took more than 3 s" in report.reason


def test_a_model_that_wants_too_much_memory_is_checked_by_layers(fold):
    net = Net()
    huge = net.Expand(net.bn(net.stem(), 4), [2**22, 2, 4, 4, 4])  # 2 GiB
    report, _ = fold(net.model(net.ReduceSum(huge)), verify=True, limits=ChildLimits(memory=2**30))
    assert report.verified == "layers"


@pytest.mark.usefixtures("in_process")
def test_extents_that_no_array_can_have_leave_the_check_to_layers(fold):
    net = Net()
    model = net.model(net.bn(net.stem(4, ("N", "H", "W")), 4))
    report, _ = fold(model, verify=True, input_shape=[f"x1={10**9},3,{10**9},{10**9}"])
    assert (report.verified, "cannot be made" in report.reason) == ("layers", True)
