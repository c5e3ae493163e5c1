"""inspect and repair with --target, on the real runtimes and on stand-ins for a provider that misbehaves."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

onnx = pytest.importorskip("onnx")

from normserve.child import ChildLimits  # noqa: E402
from normserve.client import Client  # noqa: E402
from normserve.errors import Invalid, NormserveError  # noqa: E402
from normserve.models.float16 import INSPECT, REPAIR, excerpts  # noqa: E402
from tests.models.float16.jobs import INSPECT_HERE, REPAIR_HERE, rows, saved  # noqa: E402
from tests.models.float16.real_runtimes import needs  # noqa: E402
from tests.models.norms.spellings import Spelling  # noqa: E402
from tests.models.onnx.models import Net  # noqa: E402
from tests.servers import Server, wait_for  # noqa: E402

SHAPE = (1, 4, 256)
RMS = Spelling(centre=None, divide="one over")


@pytest.fixture
def target(request):
    needs(request.param)
    return request.param


def on(*names):
    return pytest.mark.parametrize("target", [pytest.param(n, marks=pytest.mark.slow) for n in names], indirect=True)


def three_norms():
    """On rows of size 300: a layer norm that runtimes fuse, an RMS norm that they do not, and one of small rows."""
    n = Net(opset=14)
    x = n.input("batch", None, SHAPE[-1], name="x")
    small = n.Mul(x, n.floats(1e-3))
    layer_norm = n.Add(n.Mul(Spelling(affine=None).write(n, x, SHAPE), n.normal(256)), n.normal(256))
    return n.model([layer_norm, RMS.write(n, x, SHAPE), RMS.write(n, small, SHAPE)])


def inspect(model, *samples, limits=ChildLimits(), **options):  # noqa: B008
    with saved(model, samples) as (source, paths):
        return INSPECT_HERE.run(source, None, INSPECT.options(sample=paths, **options), limits=limits)


def repair(model, *samples, **options):
    with saved(model, samples) as (source, paths):
        target = source.with_name("out.onnx")
        report = REPAIR_HERE.run(source, target, REPAIR.options(sample=paths, **options))
        return onnx.load(target) if target.exists() else None, report


def verdicts(report):
    return [norm.float16 for norm in report.norms]


@on("webgpu", "qnn")
def test_a_repair_rewrites_only_what_breaks_on_the_target(target, monkeypatch):
    monkeypatch.delenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", raising=False)
    monkeypatch.setattr(excerpts, "_MAX_CAPTURED_ELEMENTS", 2000)
    assert verdicts(inspect(three_norms(), rows(SHAPE, 300)))[0] == "overflows"
    _, report = repair(three_norms(), rows(SHAPE, 300), rows((1, 2, 256), 200), target=[target], dtype="float16")
    assert verdicts(report) == ["safe", "overflows", "safe"]
    assert [norm.repaired for norm in report.norms] == [False, True, False]
    [result] = report.targets
    assert (result.name, result.cpu_nodes, result.failure, report.passed) == (target, [], None, True)
    assert result.version[0].isdigit()
    assert result.float16_error == report.float16_error > 0.1
    assert 0 < result.float16_error_after == report.float16_error_after < 0.01


@on("webgpu")
def test_a_norm_that_larger_inputs_would_break_is_repaired_too(target):
    _, report = repair(three_norms(), rows(SHAPE, 8), target=[target])
    assert (verdicts(report)[:2], report.norms[1].repaired) == (["safe", "at_risk"], True)


@on("webgpu")
def test_a_float16_model_runs_as_it_is_unless_it_is_to_be_converted(target):
    n = Net(dtype=np.float16)
    model = n.model(Spelling(centre=None, divide="Reciprocal", casts=True).write(n, n.input(*SHAPE), SHAPE))
    assert verdicts(inspect(model, rows(SHAPE, 300), target=[target])) == ["safe"]
    _, report = repair(model, rows(SHAPE, 300), target=[target], dtype="float16")
    assert (verdicts(report), report.passed) == (["overflows"], True)


@on("webgpu")
@pytest.mark.parametrize(
    ("scale", "skip", "verdict"), [(300, 1, "safe"), (3000, 1, "at_risk"), (9000, -0.9, "at_risk")]
)
def test_a_fused_norm_that_is_right_there_is_left_alone(target, scale, skip, verdict):
    """No guard helps where the sum, or one of its terms, would itself overflow."""
    n = Net(dtype=np.float16)
    x = n.input(*SHAPE, name="x")
    y = n.SkipSimplifiedLayerNormalization(
        x, n.input(*SHAPE, name="skip"), n.normal(256), epsilon=1e-5, domain="com.microsoft"
    )
    model = n.model(y, ranks=3)
    new, report = repair(model, {"x": rows(SHAPE, scale), "skip": rows(SHAPE, scale) * skip}, target=[target])
    assert (verdicts(report), report.passed, new) == ([verdict], True, model)


@on("webgpu")
def test_norms_in_branches_and_loops_are_measured(target):
    n = Net()
    x, flag = n.input(*SHAPE, name="x"), n.input(dtype=bool, name="flag")
    carried = [n.info("turn", (), np.int64), n.info("go", (), bool)]
    body = n.subgraph(lambda: [n.Identity("go"), RMS.write(n, n.Mul(x, n.Cast("turn", to=1)), SHAPE)], carried)
    branches = {name: n.subgraph(lambda: RMS.write(n, x, SHAPE)) for name in ("else_branch", "then_branch")}
    model = n.model([n.If(flag, **branches), n.Loop(np.int64(30), np.array(True), body=body)])
    report = inspect(model, {"x": rows(SHAPE), "flag": np.array(True)}, target=[target])
    assert verdicts(report) == ["unknown", "safe", "overflows"]


@on("qnn")
def test_an_attention_mask_does_not_push_the_later_layers_off_the_npu(target):
    n = Net(opset=14)
    x = n.input(*SHAPE, name="x")
    model = n.model(RMS.write(n, n.Where(n.LessOrEqual(x, n.floats(1)), x, n.floats(0)), SHAPE), ranks=3)
    assert verdicts(inspect(model, rows(SHAPE), target=[target])) == ["safe"]


def test_a_norm_that_ran_on_the_cpu_is_unknown():
    n = Net()
    model = n.model(n.LayerNormalization(n.input(*SHAPE), n.normal(256)))
    model.graph.node[0].name = ""
    report = inspect(model, rows(SHAPE, 300), target=["CPUExecutionProvider", "cpu"])
    assert (verdicts(report), report.passed) == (["unknown"], False)
    assert "ran on the CPU" in report.norms[0].cause
    assert [each.cpu_nodes for each in report.targets] == [[report.norms[0].name]]


def test_a_repair_does_not_call_a_norm_right_that_ran_on_the_cpu():
    n = Net()
    _, report = repair(n.model(RMS.write(n, n.input(*SHAPE), SHAPE)), rows(SHAPE, 300), target=["cpu"])
    assert report.summary == "No norm was repaired, but 1 of 1 norm was not measured in float16."


@on("webgpu")
def test_a_float32_model_that_only_casts_its_result_to_float16_is_converted(target):
    n = Net()
    model = n.model(n.Cast(RMS.write(n, n.input(*SHAPE), SHAPE), to=onnx.TensorProto.FLOAT16))
    assert verdicts(inspect(model, rows(SHAPE, 300), target=[target])) == ["overflows"]


def test_a_conversion_whose_outputs_cannot_be_compared_is_written_but_does_not_pass():
    n = Net()
    x, offset = n.input(256), n.floats(4000)  # Float16 loses a small x in x + 4,000, so fewer elements are chosen.
    new, report = repair(n.model(n.Compress(x, n.Greater(n.Add(x, offset), offset))), rows((256,)), dtype="float16")
    assert (new is not None, report.passed, report.exit_code(REPAIR.options(dtype="float16"))) == (True, False, 3)
    assert report.summary == "No norm was repaired, but the outputs were not measured in float16."


STAND_IN = """
import os, time
import onnxruntime

def get_ep_name(): return "CPUExecutionProvider"
get_library_path = get_qnn_htp_path = str
onnxruntime.register_execution_provider_library = lambda *_: None
plain_run = onnxruntime.InferenceSession.run

def run(session, names, feed):
    outputs = plain_run(session, names, feed)
    is_first_try = outputs[0].ndim == 1
    parts = session.get_provider_graph_assignment_info()
    is_repaired = any(node.op_type == "ReduceMax" for part in parts for node in part.get_nodes())
    {}
    return outputs

onnxruntime.InferenceSession.run = run
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a module in the place of the qnn extra, for the child processes. It runs on the CPU, and then misbehaves."""
    monkeypatch.syspath_prepend(tmp_path)
    return lambda statement, source=STAND_IN: (tmp_path / "onnxruntime_qnn.py").write_text(source.format(statement))


@pytest.mark.parametrize(
    ("statement", "failure"),
    [
        ("os.abort()", "it crashed (Aborted)"),
        ("is_first_try or (print('no device'), os.abort())", "it crashed (Aborted); its last words were 'no device'"),
        pytest.param("is_first_try or time.sleep(600)", "it hung", marks=pytest.mark.slow),
    ],
)
def test_a_target_that_crashes_or_hangs_is_reported(stand_in, statement, failure):
    stand_in(statement)
    n = Net()
    model = n.model(RMS.write(n, n.input(*SHAPE), SHAPE))
    report = inspect(model, rows(SHAPE), target=["qnn", "cpu"], limits=ChildLimits(20 if "hung" in failure else 600))
    assert report.targets[0].failure.startswith(failure)
    assert (verdicts(report), report.exit_code(INSPECT.options()), report.targets[1].failure) == (["unknown"], 3, None)
    assert "failed to run on qnn" in report.summary


def test_a_repair_that_a_target_cannot_check_is_not_written(stand_in):
    stand_in("is_repaired and os.abort()")
    new, report = repair(three_norms(), rows(SHAPE, 300), target=["qnn"], all=True)
    assert (new, report.written, report.exit_code(REPAIR.options())) == (None, False, 3)
    assert "qnn gave no result: it crashed" in report.refusal(REPAIR.options()).detail


@pytest.mark.parametrize(("factor", "written"), [(1.003, True), (1.008, False)])
def test_a_repair_that_makes_the_error_worse_is_not_written(stand_in, factor, written):
    stand_in(f"outputs = [each * {factor} ** is_repaired for each in outputs]")
    new, report = repair(three_norms(), rows(SHAPE), target=["qnn"], all=True)
    assert (new is not None, report.written, report.passed) == (written,) * 3
    assert written or report.failure.startswith("on qnn the error of its outputs rises")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(three_norms(), "model.onnx")
    np.save("x.npy", rows(SHAPE, 300))


def normserve(*words):
    return subprocess.run([sys.executable, "-m", "normserve", *words], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--target", "qnn"], 'install the extra with pip install ".[qnn]"'),
        (["--target", "tensorrt"], "no such provider; install a build that has it"),
        (["--target", "qnn,webgpu"], "repeat the option for each"),
        (["--target-option", "a=b"], "--target-option needs a --target"),
        (["--target", "cpu", "--target-option", "a"], "KEY=VALUE"),
    ],
)
def test_a_missing_target_gets_one_line_and_exit_code_2(files, stand_in, words, message):
    stand_in("", "raise ImportError")  # python -m looks in the current folder first.
    done = normserve("repair", "model.onnx", "-o", "out.onnx", *words)
    assert (done.returncode, done.stdout, done.stderr.count("\n"), Path("out.onnx").exists()) == (2, "", 1, False)
    assert message in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_a_target_that_hangs_ends_with_the_command(files, stand_in):
    stand_in("import ctypes; os.symlink(str(os.getpid()), 'pid'); ctypes.PyDLL(None).sleep(120)")  # It keeps the GIL.
    with subprocess.Popen([sys.executable, "-m", "normserve", "inspect", "model.onnx", "--target", "qnn"]) as command:
        wait_for(Path("pid").is_symlink)
        target = psutil.Process(int(str(Path("pid").readlink())))
        command.terminate()
    wait_for(lambda: not target.is_running() or target.status() == psutil.STATUS_ZOMBIE)


@on("webgpu")
def test_options_reach_the_provider(files, target):
    option = "forceCpuNodeNames=reducemean3"
    done = normserve(
        "inspect",
        "model.onnx",
        "--sample",
        "x.npy",
        "--target",
        target,
        "--target-option",
        option,
        "--report",
        "r.json",
    )
    assert json.loads(Path("r.json").read_text())["targets"][0]["cpu_nodes"] == ["reducemean3"]
    assert "fell back to the CPU: reducemean3" in done.stdout


@pytest.mark.slow
def test_a_server_runs_only_the_allowed_targets(files, server):
    with Client(server.url) as client, pytest.raises(NormserveError, match="--allowed-targets") as refused:
        client.inspect("model.onnx", target="cpu")
    assert refused.value.status == 403
    with (
        Server("--allowed-targets", "CPU,qnn") as other,
        Client(other.url) as remote,
        Client.in_process(backends="cpu") as local,
    ):
        for client in (remote, local):
            report = client.repair(
                "model.onnx", "out.onnx", sample="x.npy", target=["cpu"], dtype=np.float16, keep_io_types=True
            )
            assert [each["name"] for each in report["targets"]] == ["cpu"]
            assert {each.data_type for each in onnx.load("out.onnx").graph.initializer} <= {10, 7}
            with pytest.raises(Invalid, match="target_option cannot be given"):
                client.inspect("model.onnx", target="cpu", target_option={"backend_path": "library.so"})


@pytest.mark.slow
@pytest.mark.parametrize("job", ["inspect", "repair", "fold"])
def test_an_upload_with_an_ep_context_node_is_refused(files, server, job):
    n = Net()
    x, flag = n.input(2, 4), n.input(dtype=bool)
    branch = n.subgraph(lambda: n.EPContext(x, domain="com.microsoft"))
    onnx.save(n.model(n.If(flag, then_branch=branch, else_branch=branch)), "compiled.onnx")
    with Client(server.url) as client, pytest.raises(Invalid, match="EPContext"):
        getattr(client, job)("compiled.onnx")
