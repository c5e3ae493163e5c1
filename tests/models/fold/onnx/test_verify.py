"""Fold's check: it passes right folds, stops wrong ones, and copes with models that crash, hang or do not run."""

import json
import os
import signal

import ml_dtypes
import numpy as np
import onnx
import pytest

from normserve.child import ChildLimits
from normserve.errors import Invalid
from normserve.models.fold import FOLD
from normserve.models.fold.onnx import draft, output_check, scaling, verify
from normserve.models.onnx.file import ModelFile
from tests.models.fold.onnx.cases import CASES
from tests.models.onnx.models import Net, session
from tests.models.onnx.parts import either, endless


@pytest.fixture
def wrong_epsilon(monkeypatch):
    right = draft.fold_statistics
    monkeypatch.setattr(draft, "fold_statistics", lambda mean, var, epsilon, **rest: right(mean, var, 0.1, **rest))


def with_unknown_operator(case):
    net = Net(**case.options)
    outputs = case.build(net)
    unknown = net.Opaque(net.input(1), domain="example")
    return net.model([*([outputs] if isinstance(outputs, str) else outputs), unknown], case.ranks)


def test_a_child_runs_both_models(fold):
    report, _ = fold(CASES["inside_loop"].model(), verify=True)
    assert (report.verified, report.reason) == ("model", None)
    assert 0 < report.max_error < 1e-5


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_every_case_passes_as_a_whole(fold):
    for name, case in CASES.items():
        report, _ = fold(case.model(), verify=True)
        assert (report.verified, report.kept) == ("layers" if "unknown" in name else "model", case.left), name
        assert not [warning for warning in report.warnings if "int8" not in warning], name


@pytest.mark.usefixtures("in_process")
def test_every_fold_passes_by_layers(tmp_path):
    for name, case in CASES.items():
        (source := tmp_path / "in.onnx").write_bytes(with_unknown_operator(case).SerializeToString())
        report = FOLD.run(source, tmp_path / "out.onnx")
        assert report.written == report.passed == (report.verified == "layers")
        assert report.verified == ("layers" if report.folded or any(c.into for c in report.chains) else "none"), (
            name,
            report.reason,
        )
        assert "Opaque" in report.reason


@pytest.mark.parametrize("build", [lambda case: case.model(), with_unknown_operator])
@pytest.mark.usefixtures("in_process", "wrong_epsilon")
def test_a_wrong_fold_is_not_written(fold, tmp_path, build):
    model = build(CASES["conv_opset_9"])
    with pytest.raises(Invalid, match=r"the tolerance is 0\.0001\. At fault: 'bn1'") as caught:
        fold(model, verify=True)
    assert caught.value.problems[0].code == "verification_failed"
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]
    assert fold(model, verify=True, max_error=0.5)[0].max_error > 1e-4


@pytest.mark.usefixtures("in_process", "wrong_epsilon")
def test_a_branch_that_no_run_takes_is_checked_too(fold):
    net = Net()
    x = net.input(2, 3, 5, 5)
    y = either(net, lambda: net.bn(net.conv(x, 3, 4), 4), lambda: net.conv(x, 3, 4))
    net.nodes[-1].input[0] = net.constant(False)
    with pytest.raises(Invalid, match="not written"):
        fold(net.model(y), verify=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (ml_dtypes.bfloat16, 1e-2)])
@pytest.mark.usefixtures("in_process")
def test_types_that_the_runtime_lacks_are_checked_by_layers(fold, dtype, tolerance):
    net = Net(dtype=dtype, opset=22, ir_version=10)
    report, _ = fold(net.model(net.bn(net.stem(), 4)), verify=True)
    assert report.verified == "layers"
    assert report.max_error < tolerance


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
    assert (report.verified, report.reason) == (
        "layers",
        "the whole model runs, but its outputs change from run to run",
    )


@pytest.mark.usefixtures("in_process")
def test_input_shape_gives_the_sizes_that_a_model_needs(fold):
    net = Net()
    model = net.model(net.Reshape(net.bn(net.stem(4, ("N", "H", "W")), 4), [3, 4 * 11 * 13]))
    assert "input_shape may help" in fold(model, verify=True)[0].reason
    assert fold(model, verify=True, input_shape=["x1=3,3,13,15"])[0].verified == "model"
    for given, message in [("x=1,3,8,8", "did you mean 'x1'"), ("x1=1,4,8,8", "but it has"), ("x1=3", "but it has")]:
        with pytest.raises(Invalid, match=message):
            fold(model, input_shape=[given])


@pytest.mark.slow
def test_a_model_that_never_ends_is_stopped(fold):
    report, _ = fold(endless(), verify=True, limits=ChildLimits(seconds=6))
    assert report.verified != "model"
    assert "took more than" in report.reason


@pytest.mark.slow
def test_a_model_that_wants_too_much_memory_is_checked_by_layers(fold):
    net = Net()
    huge = net.Expand(net.bn(net.stem(), 4), [2**22, 2, 4, 4, 4])  # 2 GiB
    report, _ = fold(net.model(net.ReduceSum(huge)), verify=True, limits=ChildLimits(memory=2**30))
    assert report.verified == "layers"


@pytest.mark.usefixtures("in_process")
def test_an_input_shape_too_large_for_an_array_is_checked_by_layers(fold):
    net = Net()
    model = net.model(net.bn(net.stem(4, ("N", "H", "W")), 4))
    report, _ = fold(model, verify=True, input_shape=[f"x1={10**9},3,{10**9},{10**9}"])
    assert (report.verified, "cannot be made" in report.reason) == ("layers", True)


@pytest.mark.usefixtures("in_process")
def test_a_fold_across_a_reshape_to_several_unknown_dimensions_is_checked(fold):
    net = Net()
    tokens = net.MatMul(x := net.input("N", "T", 4), net.normal(4, 6))
    extents = net.Abs(net.Slice(net.Shape(x), [0], [2]))  # which hides them from inference
    heads = net.Reshape(tokens, net.Concat(extents, [2, 3], axis=0))
    report, _ = fold(net.model(net.Mul(heads, net.floats(0.3))), verify=True)
    assert ([chain.into for chain in report.chains], report.verified, report.warnings) == (["matmul1"], "model", [])


def tower(net, depth=3):
    y = net.input(2, 4, 5, 5)
    for _ in range(depth):
        y = net.Relu(net.bn(net.conv(y, 4, 4, (1, 1)), 4))
        y = net.Tanh(net.Add(net.Mul(net.conv(y, 4, 4, (1, 1)), net.normal(4, 1, 1)), net.normal(4, 1, 1)))
    return y


MISTAKES = {
    "scale off by 0.03%": lambda scale, shift: (scale * 1.0003, shift),
    "shift off by 0.001": lambda scale, shift: (scale, shift + 1e-3),
    "one channel off by 0.1%": lambda scale, shift: (scale * np.reshape([1, 1, 1.001, 1], scale.shape), shift),
    "no shift": lambda scale, shift: (scale, 0 * shift),
    "channels reversed": lambda scale, shift: (scale[:, ::-1], shift[:, ::-1]),
}


def plant(monkeypatch, name, mistake):
    def scaling_of(planned):
        right = scaling.scaling_of(planned)
        wrong = mistake(right.scale, right.shift) if planned.candidate.name == name else (right.scale, right.shift)
        return scaling.ChannelScaling(*wrong, right.statistics)

    monkeypatch.setattr("normserve.models.fold.onnx.driver.scaling_of", scaling_of)


@pytest.mark.parametrize("name", ["bn2", "mul2"])
@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.usefixtures("in_process")
def test_a_planted_mistake_is_named_though_the_output_hides_it(fold, tmp_path, monkeypatch, name, mistake):
    plant(monkeypatch, name, MISTAKES[mistake])
    net = Net()
    model = net.model(net.Sigmoid(net.Max(tower(net), net.floats(2))))
    with pytest.raises(Invalid, match=f"At fault: '{name}'[.]") as caught:
        fold(model, verify=True, report=tmp_path / "report.json")
    assert [problem.message for problem in caught.value.problems[1:]] == [name]
    assert json.loads((tmp_path / "report.json").read_text())["at_fault"] == [name]
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(("dtype", "factor"), [(np.float32, 1.001), (np.float16, 1.02)])
@pytest.mark.usefixtures("in_process")
def test_a_mistake_in_a_faint_channel_is_caught(fold, monkeypatch, dtype, factor):
    plant(monkeypatch, "bn1", lambda scale, shift: (scale * [1, 1, 1, factor], shift))
    net = Net(dtype=dtype)
    faint = net.floats([100, 100, 100, 0.01])
    with pytest.raises(Invalid, match="At fault: 'bn1'"):
        fold(net.model(net.bn(net.stem(), 4, gamma=faint, beta=faint)), verify=True)


@pytest.mark.usefixtures("in_process")
def test_a_weight_that_is_damaged_during_writing_is_traced_to_its_fold(fold, monkeypatch):
    write = ModelFile.write

    def damage(file, model):
        write(file, model)
        proto = onnx.load(file.workspace.staged)
        name = next(node for node in proto.graph.node if node.name == "conv3").input[2]
        next(each for each in proto.graph.initializer if each.name == name).raw_data = bytes(16)
        onnx.save(proto, file.workspace.staged)

    monkeypatch.setattr(ModelFile, "write", damage)
    net = Net()
    with pytest.raises(Invalid, match=r"at the output.*At fault: 'bn2'[.]"):
        fold(net.model(tower(net)), verify=True)


def compare_and_crash(job):
    for item in output_check.check_outputs(job):
        yield item
        os.kill(os.getpid(), signal.SIGSEGV)


@pytest.mark.slow
def test_a_folded_model_that_crashes_the_runtime_is_not_written(fold, tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(request.config.rootpath), os.getenv("PYTHONPATH", "")]))
    monkeypatch.setattr(verify, "check_outputs", compare_and_crash)
    with pytest.raises(Invalid, match=r"the original runs and the folded model does not \(it crashed"):
        fold(CASES["conv_opset_9"].model(), verify=True)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.usefixtures("in_process")
def test_a_sigmoid_whose_output_is_nearly_zero_does_not_refuse_a_right_fold(fold):
    net = Net()
    y = net.bn(net.stem(1, (1, 64, 64)), 1, gamma=net.floats([0.02]), beta=net.floats([-14]))
    report, _ = fold(net.model(net.Sigmoid(y)), verify=True)
    assert (report.verified, report.warnings, report.max_error < 1e-5) == ("model", [], True)


@pytest.mark.usefixtures("in_process")
def test_an_output_too_sensitive_to_compare_is_checked_by_layers_unless_max_error_is_given(fold):
    net = Net()
    y = net.Floor(net.Mul(net.Tanh(net.bn(net.stem(4, (2, 40, 40)), 4)), net.floats(3000)))
    model = net.model(y)
    report, _ = fold(model, verify=True)
    assert report.verified == "layers"
    assert "too sensitive" in report.reason
    assert "floor1_out differs by" in report.warnings[0]
    with pytest.raises(Invalid, match="at the output"):
        fold(model, verify=True, max_error=1e-4)


@pytest.mark.usefixtures("in_process")
def test_a_fold_that_loses_digits_on_the_sample_is_left_out(fold, tmp_path):
    """The layer subtracts two large features. Only the sample shows that, since a chain has no statistics."""
    net = Net(dtype=np.float16)
    x = net.input("N", 2)
    y = net.Gemm(net.Mul(x, net.floats([0.37, 0.74])), net.floats([[1.3, 2.2], [-0.65, -1.1]]) + net.floats([1e-3, 0]))
    model = net.model([y, net.bn(net.Gemm(x, net.normal(2, 4)), 4)])
    np.save(tmp_path / "x.npy", 1000 + net.normal(8, 2))
    assert fold(model, verify=True)[0].chains[0].folded
    report, _ = fold(model, verify=True, sample=[tmp_path / "x.npy"])
    assert (report.folded, "rounding the fold would cost" in report.chains[0].reason) == (1, True)


@pytest.mark.usefixtures("in_process")
def test_samples_run_a_model_that_seeded_inputs_cannot(fold, tmp_path):
    net = Net()
    model = net.model(net.Reshape(net.bn(net.stem(4, ("N", "H", "W")), 4), [3, 4 * 11 * 13]))
    np.save(tmp_path / "good.npy", net.normal(3, 3, 13, 15))
    np.savez(tmp_path / "small.npz", x1=net.normal(1, 3, 8, 8))
    np.save(tmp_path / "grey.npy", net.normal(3, 1, 13, 15))
    for name, message in [("small.npz", "does not run on the sample 'small.npz'"), ("grey.npy", "wants 'x1' as")]:
        with pytest.raises(Invalid, match=message):
            fold(model, verify=True, sample=[tmp_path / "good.npy", tmp_path / name])
    assert not (tmp_path / "out.onnx").exists()
    assert fold(model, verify=True, sample=[tmp_path / "good.npy"])[0].verified == "model"


@pytest.mark.usefixtures("in_process")
def test_float16_rounding_that_a_later_node_magnifies_in_every_element_fails_the_check(fold, tmp_path):
    net = Net(dtype=np.float16)
    model = net.model(net.Sin(net.bn(net.stem(), 4, gamma=net.floats([100] * 4))))
    np.save(tmp_path / "x.npy", net.normal(2, 3, 6, 6))
    with pytest.raises(Invalid, match=r"no single fold exceeds the tolerance.*At fault: 'bn1'"):
        fold(model, verify=True, sample=[tmp_path / "x.npy"])


@pytest.mark.usefixtures("in_process")
def test_a_nan_that_the_fold_causes_on_a_sample_fails_the_check(fold, tmp_path):
    """The sample puts the original's square roots at exactly 0."""
    net = Net()
    y = net.bn(net.MatMul(net.input(1, 16), net.normal(16, 16)), 16)
    model = net.model(net.Sqrt(net.Sub(y, net.input(1, 16))))
    feed = {"x1": net.normal(1, 16), "x2": net.floats(np.zeros((1, 16)))}
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    probe.graph.output.add(name=y)
    np.savez(tmp_path / "x.npz", **feed | {"x2": session(probe).run([y], feed)[0]})
    with pytest.raises(Invalid, match="at the output 'sqrt1_out', its error is inf"):
        fold(model, verify=True, sample=[tmp_path / "x.npz"])


@pytest.mark.usefixtures("in_process")
def test_the_negative_weights_of_a_cubic_resize_do_not_refuse_a_right_fold(fold):
    net = Net(dtype=np.float16)
    y = net.Resize(net.Mul(net.input(1, 1, 128, 128), net.floats(0.37)), "", np.float32([1, 1, 2, 2]), mode="cubic")
    report, _ = fold(net.model(net.conv(y, 1, 4, (1, 1), bias=False)), verify=True)
    assert (report.chains[0].folded, report.verified) == (True, "model")


@pytest.mark.parametrize(
    "average",
    [
        lambda n, x: n.GlobalAveragePool(x),
        lambda n, x: n.AveragePool(x, kernel_shape=[400, 400]),
        lambda n, x: n.ReduceMean(x, axes=[2, 3]),
    ],
)
@pytest.mark.usefixtures("in_process")
def test_the_rounding_of_a_long_average_over_a_blank_image_does_not_refuse_a_right_fold(fold, tmp_path, average):
    net = Net()
    model = net.model(net.conv(average(net, net.bn(net.input(1, 4, 400, 400), 4)), 4, 2, (1, 1)))
    np.save(tmp_path / "blank.npy", np.full((1, 4, 400, 400), 0.7, np.float32))
    [outcome] = fold(model, verify=True, sample=[tmp_path / "blank.npy"])[0].batch_norms
    assert outcome.folded or "rounding the fold would cost" in outcome.reason
