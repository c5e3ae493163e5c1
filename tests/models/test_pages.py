"""The reports of fold, inspect and repair as pages, from the command, the routes and the client."""

import email
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from normserve.client import Client
from normserve.errors import Invalid
from normserve.models.float16 import INSPECT, REPAIR
from normserve.models.fold import FOLD
from tests.pipeline.pages import MARKUP, Page

onnx = pytest.importorskip("onnx")

from tests.models.test_entrances import WIDTH, norms, unrunnable  # noqa: E402

FAULTY = f"loud{MARKUP}"


def quiet_then_loud():
    """Two spelled-out RMS norms, of which only the second overflows."""
    rms = "s{0} = Mul({1}, {1}) m{0} = ReduceMean<axes = [-1]>(s{0}) a{0} = Add(m{0}, e) r{0} = Sqrt(a{0}) "
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> net (float[2, {WIDTH}] x) => (float[2, {WIDTH}] y) '
        f"<float e = {{1e-6}}, float k = {{900.0}}> {{ {rms.format(1, 'x')} n = Div(x, r1) "
        f"z = Mul(k, n) w = Add(z, x) {rms.format(2, 'w')} y = Div(w, r2) }}"
    )
    for node in model.graph.node[-5:]:
        node.name = f"/{FAULTY}/{node.op_type}"
    return model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(quiet_then_loud(), "model.onnx")
    onnx.save(norms(), "batch.onnx")
    onnx.save(unrunnable(), "unrunnable.onnx")
    np.save("x.npy", np.random.default_rng(0).normal(0, 1, (2, WIDTH)).astype(np.float32))


def command(*words):
    return subprocess.run([sys.executable, "-m", "normserve", *words], capture_output=True, text=True)


def post(server, job, accept, model="model.onnx", **fields):
    files = {"model": (model, Path(model).read_bytes()), "sample": Path("x.npy").read_bytes()}
    return server.http.post(f"/v1/models/{job}", files=files, data=fields, headers={"accept": accept}, timeout=120)


def form_files(reply):
    message = email.message_from_bytes(
        f"Content-Type: {reply.headers['content-type']}\r\n\r\n".encode() + reply.content
    )
    parts = message.get_payload()
    return {part.get_param("name", header="content-disposition"): part.get_payload(decode=True) for part in parts}


@pytest.mark.parametrize(
    ("words", "verdict"),
    [
        (["inspect", "model.onnx", "--sample", "x.npy"], "Failed"),
        (["inspect", "unrunnable.onnx"], "Incomplete"),
        (["repair", "model.onnx", "--sample", "x.npy", "-o", "new.onnx"], "Passed"),
        (["fold", "batch.onnx", "-o", "new.onnx"], "Passed"),
    ],
)
def test_the_page_has_the_verdict_and_everything_that_the_terminal_prints(words, verdict):
    printed = command(*words, "--report", "report.HTML").stdout.splitlines()
    page = Page(Path("report.HTML").read_bytes())
    assert page.text.startswith(f"{verdict} normserve {words[0]} {words[1]}")
    assert len(printed) > 4
    assert [line for line in printed if " ".join(line.split()) not in page.text] == []


@pytest.mark.parametrize("job", [INSPECT, REPAIR], ids=["inspect", "repair"])
def test_the_json_and_the_page_open_with_the_faulty_norm_and_the_chart_has_both(job):
    options = job.options(sample=["x.npy"])
    report = job.run("model.onnx", "new.onnx", options, report=Path("report.json"))
    (field, summary), *_ = json.loads(Path("report.json").read_text()).items()
    quiet, loud = (norm.name for norm in report.norms)
    assert (field, FAULTY in loud, loud in summary, quiet in summary.replace(loud, "")) == (
        "summary",
        True,
        True,
        False,
    )
    page = Page(job.page(report, options, "model.onnx", None))
    assert f"model.onnx {summary} Faulty norms" in page.text
    first, second = page.numbers("rect", "height")
    assert first < second


def test_the_page_lists_in_full_what_the_terminal_cuts_short():
    report = REPAIR.run("model.onnx", "new.onnx", REPAIR.options(sample=["x.npy"])).model_dump()
    cpu, wide, roots, scaled = ([f"{kind}{number}" for number in range(5)] for kind in ("cpu", "wide", "root", "layer"))
    target = {"name": "qnn", "version": "2.1", "device": "HTP", "emulated": True, "failure": None, "cpu_nodes": cpu}
    report |= {
        "targets": [target | {"float16_error": 9.8, "float16_error_after": 0.007}],
        "kept_float32": [{"name": name, "reason": "it reads positions"} for name in wide],
        "other_roots": [{"name": name, "reason": "it is a distance", "repaired": True} for name in roots],
        "scaled_layers": scaled,
        "error_source": "mlp/down",
        "filled_inputs": {"attention_mask": "ones"},
    }
    text = Page(REPAIR.page(REPAIR.report.model_validate(report), REPAIR.options(), "model.onnx", None)).text
    expected = [
        *cpu,
        *wide,
        *roots,
        *scaled,
        "root4 repaired",
        "enters at mlp/down",
        "qnn 2.1 HTP yes off by 9.8 off by 0.007",
        "attention_mask",
    ]
    assert [each for each in expected if each not in text] == []


@pytest.mark.parametrize(
    ("fault", "ending"),
    [
        ({}, "1 of 1 norm was not measured."),
        ({"overflow": "mlp/up"}, "mlp/up overflows."),
        ({"float16_error": 0.3, "error_source": "mlp/down"}, "off by 0.3, mostly from mlp/down."),
    ],
)
def test_the_summary_puts_a_fault_outside_the_norms_before_an_unknown_norm(fault, ending):
    norm = {"name": "norm", "kind": "rms_normalization", "epsilon": 0, "nodes": 1, "peak": None, "cause": None}
    fields = {"float16_error": None, "overflow": None, "warnings": [], "other_roots": []}
    report = INSPECT.report.model_validate(fields | fault | {"norms": [norm | {"float16": "unknown"}]})
    assert INSPECT.describe(report, "").summary.endswith(ending)


def test_a_norm_that_a_repair_leaves_wrong_is_named():
    loud = INSPECT.run("model.onnx", None, INSPECT.options(sample=["x.npy"])).norms[1].name
    report = REPAIR.run("model.onnx", "new.onnx", REPAIR.options(sample=["x.npy"], exclude=[loud]))
    assert report.summary.endswith(f"1 still goes wrong in float16: {loud}.")


def test_the_page_of_a_model_that_was_not_written_says_why():
    FOLD.run("batch.onnx", "new.onnx", FOLD.options(max_error=0), report=Path("failed.html"))
    text = Page(Path("failed.html").read_bytes()).text
    assert (text.startswith("Failed"), "the tolerance is 0" in text, "Verified" in text) == (True, True, False)
    REPAIR.run("unrunnable.onnx", "new.onnx", report=Path("unchecked.html"))
    text = Page(Path("unchecked.html").read_bytes()).text
    assert (text.startswith("Incomplete"), "because it could not be checked" in text) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "model"), [("inspect", "model.onnx"), ("repair", "model.onnx"), ("fold", "batch.onnx")]
)
def test_a_route_serves_the_page_in_a_sandbox(server, job, model):
    reply = post(server, job, "text/html,application/xhtml+xml,*/*;q=0.8", model)
    assert reply.headers["content-type"] == "text/html; charset=utf-8"
    assert reply.headers["content-security-policy"] == "sandbox"
    text = Page(reply.content).text
    assert (f"normserve {job} {model}" in text, "Wrote" in text) == (True, False)


@pytest.mark.slow
def test_a_caller_who_likes_anything_better_than_the_page_does_not_get_it(server):
    assert post(server, "inspect", "text/html;q=0.1, */*").json()["norms"]


@pytest.mark.slow
def test_one_reply_holds_the_page_the_json_and_the_model(server):
    files = form_files(post(server, "repair", "multipart/form-data"))
    assert json.loads(files["report"])["summary"] in Page(files["page"]).text
    assert files["model"] == post(server, "repair", "*/*").content
    assert form_files(post(server, "repair", "multipart/form-data", dry_run="true")).keys() == {"page", "report"}


@pytest.mark.slow
@pytest.mark.parametrize("remote", [True, False], ids=["http", "in_process"])
def test_the_client_writes_the_report_as_the_command_does(server, remote):
    command("repair", "model.onnx", "--sample", "x.npy", "-o", "new.onnx", "--report", "command.html")
    with Client(server.url) if remote else Client.in_process(backends="cpu") as client:
        client.repair("model.onnx", "new.onnx", sample="x.npy", report="client.html")
        assert Path("client.html").read_text() == Path("command.html").read_text().replace("--target", "target")
        assert client.fold("batch.onnx", report=Path("fold.json")) == json.loads(Path("fold.json").read_text())
        with pytest.raises(Invalid, match="is part of the input"):
            client.inspect("model.onnx", sample="x.npy", report="x.npy")
