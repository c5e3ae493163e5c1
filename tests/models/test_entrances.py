"""The rules of docs/commands.md, on each way to reach fold, inspect and repair."""

import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import typer

from normserve.cli.commands import app
from normserve.client import Client
from normserve.errors import Invalid, NormserveError
from normserve.models.float16 import INSPECT, REPAIR
from normserve.models.fold import FOLD
from tests.servers import Server, wait_for

onnx = pytest.importorskip("onnx")

from tests.models.onnx.models import Net  # noqa: E402
from tests.models.onnx.parts import endless  # noqa: E402

NORMSERVE = [sys.executable, "-m", "normserve"]
LATIN_1 = os.fsdecode(b"caf\xe9")
WIDTH = 128


def norms(copies=1):
    """A batch norm to fold and a layer norm to repair. The fold gives each copy weights of its own."""
    net = Net()
    weights, x = net.constant(net.normal(WIDTH, WIDTH)), net.input(2, WIDTH, name="x")
    outputs = [net.LayerNormalization(net.bn(net.MatMul(x, weights), WIDTH), net.normal(WIDTH)) for _ in range(copies)]
    return net.model(outputs)


def unrunnable():
    """A layer norm behind an operator that no runtime has."""
    net = Net()
    return net.model(net.LayerNormalization(net.Opaque(net.input(2, WIDTH), domain="example"), net.normal(WIDTH)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(norms(), "model.onnx")
    onnx.save(unrunnable(), "unrunnable.onnx")
    np.save("sample.npy", np.random.default_rng(0).normal(0, 300, (2, WIDTH)).astype(np.float32))
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@dataclass
class Ending:
    report: dict | None = None
    error: str = ""
    exit_code: int | None = None
    status: int | None = None


def command(job, model, output=None, prefix=(), **options):
    words = [job, model, *(["-o", output] if output else []), "--report", "/dev/stderr"]
    for name, value in options.items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    done = subprocess.run([*prefix, *NORMSERVE, *words], capture_output=True, text=True)
    report, _, error = done.stderr.partition("normserve: ")
    assert error.count("\n") <= 1
    return Ending(json.loads(report) if report else None, error, exit_code=done.returncode)


def over_http(server):
    def post(job, model, output=None, sample=None, **options):
        files = {name: Path(path).read_bytes() for name, path in (("model", model), ("sample", sample)) if path}
        accept = {"accept": "application/zip" if output else "application/json"}
        reply = server.http.post(f"/v1/models/{job}", files=files, data=options, headers=accept)
        if reply.is_error:
            return Ending(error=reply.json()["detail"], status=reply.status_code)
        if reply.headers["content-type"] != "application/zip":
            return Ending(reply.json())
        archive = zipfile.ZipFile(io.BytesIO(reply.content))
        Path(output).write_bytes(archive.read("model.onnx"))
        return Ending(json.loads(archive.read("report.json")))

    return post


def through(client):
    def call(job, *paths, **options):
        try:
            return Ending(getattr(client, job)(*paths, **options))
        except NormserveError as error:
            return Ending(error=error.detail, status=error.status)

    return call


@pytest.fixture(scope="module")
def engine():
    with Client.in_process(backends="cpu") as client:
        yield client


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(params=["command", *slow("http", "client", "in_process")])
def run(request):
    if request.param == "command":
        yield command
    elif request.param == "in_process":
        yield through(request.getfixturevalue("engine"))
    elif request.param == "http":
        yield over_http(request.getfixturevalue("server"))
    else:
        with Client(request.getfixturevalue("server").url) as client:
            yield through(client)


with_local_files = pytest.mark.parametrize("run", ["command", "client", "in_process"], indirect=True)


@pytest.mark.parametrize("job", [FOLD, INSPECT, REPAIR], ids=lambda job: job.name)
def test_every_option_is_a_flag_and_a_form_field(http, job):
    flags = {flag for each in typer.main.get_command(app).commands[job.name].params for flag in each.opts}
    route = http.get("/openapi.json").json()["paths"][f"/v1/models/{job.name}"]["post"]
    fields = route["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
    assert flags >= {f"--{name.replace('_', '-')}" for name in job.options.model_fields}
    assert fields.keys() == {"model", *job.options.model_fields} - {"target_option"}  # It can name a library to load.


@with_local_files
@pytest.mark.parametrize("job", ["fold", "repair"])
def test_an_input_is_never_replaced_under_any_name(run, folder, job):
    os.link("model.onnx", "second-name.onnx")
    Path("link").symlink_to(folder)
    before = contents(folder)
    for output in ("model.onnx", "link/second-name.onnx", "sample.npy"):
        ending = run(job, "model.onnx", output, sample="sample.npy")
        assert "is part of the input" in ending.error
        assert ending.exit_code == 2 or ending.status == 422
    assert contents(folder) == before


@with_local_files
def test_a_config_is_never_replaced(run):
    Path("config.json").write_text(text := '{"image_mean": [0.5], "image_std": [2]}')
    assert "is part of the input" in run("fold", "model.onnx", "config.json", preprocessor_config="config.json").error
    assert Path("config.json").read_text() == text


@with_local_files
def test_an_earlier_output_is_replaced_and_stays_private(run, folder):
    Path("out.onnx").touch(0o600)
    names = set(os.listdir())
    report = run("fold", "model.onnx", "out.onnx", no_verify=True).report
    assert (report["passed"], report["written"], set(os.listdir())) == (True, True, names)
    assert (len(onnx.load("out.onnx").graph.node), os.stat("out.onnx").st_mode & 0o777) == (2, 0o600)


@pytest.mark.slow
def test_external_data_is_replaced_only_with_the_model_that_refers_to_it(folder):
    onnx.save(norms(), "model.onnx", save_as_external_data=True, location="weights")
    for _ in range(2):
        assert command("fold", "model.onnx", "out.onnx", no_verify=True).exit_code == 0
    os.rename("out.onnx", "kept.onnx")
    before = contents(folder)
    ending = command("fold", "model.onnx", "out.onnx", no_verify=True)
    assert (ending.exit_code, "may belong to another model" in ending.error, contents(folder)) == (2, True, before)


@pytest.mark.parametrize("output", ["out.onnx", "long" * 40 + ".onnx"], ids=["short", "long"])
def test_external_data_stays_if_the_output_only_seems_to_own_it(folder, output):
    onnx.save(norms(), "model.onnx", save_as_external_data=True, location="weights")
    options = FOLD.options(no_verify=True)
    for name in (output, output, f"old-{output}"):
        FOLD.run("model.onnx", name, options)
    os.rename(output, "kept.onnx")
    for make_output in (lambda: os.symlink("kept.onnx", output), lambda: os.replace(f"old-{output}", output)):
        make_output()
        before = contents(folder)
        with pytest.raises(Invalid, match="may belong to another model"):
            FOLD.run("model.onnx", output, options)
        assert contents(folder) == before


@pytest.mark.parametrize("model", ["unrunnable.onnx", *slow("model.onnx")])
def test_inspect_does_not_pass_a_norm_that_it_did_not_measure(run, model):
    ending = run("inspect", model)
    assert "unknown" in [norm["float16"] for norm in ending.report["norms"]]
    assert ending.report["passed"] is False
    assert ending.exit_code in (3, None)


@pytest.mark.parametrize("job", ["fold", "repair"])
def test_a_model_that_never_ran_is_written_only_on_request(run, job):
    ending = run(job, "unrunnable.onnx", "out.onnx")
    assert ("could not be checked" in ending.error, os.path.exists("out.onnx")) == (True, False)
    assert ending.status == 422 or (ending.exit_code, ending.report["written"]) == (3, False)

    dry = run(job, "unrunnable.onnx", dry_run=True)
    assert (dry.report["passed"], dry.report["written"]) == (False, False)

    report = run(job, "unrunnable.onnx", "out.onnx", no_verify=True).report
    assert (report["passed"], report["written"], os.path.exists("out.onnx")) == (True, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["fold", "repair"])
def test_a_model_that_fails_its_check_is_not_written(run, job):
    ending = run(job, "model.onnx", "out.onnx", sample="sample.npy", max_error=0)
    assert ("was not written" in ending.error, os.path.exists("out.onnx")) == (True, False)
    assert ending.status == 422 or (ending.exit_code, ending.report["passed"], ending.report["written"]) == (1, 0, 0)


@pytest.mark.slow
def test_a_repair_that_leaves_a_norm_wrong_is_written_but_does_not_pass(run):
    [name] = [norm["name"] for norm in run("inspect", "model.onnx").report["norms"] if "layer" in norm["kind"]]
    for options in ({}, {"no_verify": True}):
        ending = run("repair", "model.onnx", "out.onnx", sample="sample.npy", exclude=name, **options)
        assert (ending.report["passed"], ending.report["written"], ending.report["still_wrong"]) == (
            False,
            True,
            [name],
        )
        assert ending.exit_code in (1, None)


@pytest.mark.slow
@with_local_files
@pytest.mark.parametrize("job", ["fold", "repair"])
def test_names_in_latin_1_work(run, job):
    os.mkdir(LATIN_1)
    os.rename("model.onnx", model := f"{LATIN_1}/{LATIN_1}.onnx")
    os.rename("sample.npy", sample := f"{LATIN_1}/{LATIN_1}.npy")
    report = run(job, model, output := f"{LATIN_1}/new-{LATIN_1}.onnx", sample=sample).report
    assert (report["passed"], report.get("verified", "model"), os.path.exists(output)) == (True, "model", True)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["fold", "repair"])
def test_external_data_in_a_latin_1_folder_works(job):
    onnx.save(norms(), "model.onnx", save_as_external_data=True, location="weights")
    os.renames("model.onnx", f"{LATIN_1}/model.onnx")
    os.rename("weights", f"{LATIN_1}/weights")
    report = command(job, f"{LATIN_1}/model.onnx", f"{LATIN_1}/out.onnx", sample="sample.npy").report
    assert (report["passed"], report.get("verified", "model")) == (True, "model")
    assert "only in UTF-8" in command(job, f"{LATIN_1}/model.onnx", f"{LATIN_1}.onnx").error


@pytest.mark.slow
def test_a_server_whose_temporary_folder_is_in_latin_1(folder):
    os.mkdir(LATIN_1)
    with Server(env={"TMPDIR": str(folder / LATIN_1)}) as server:
        assert over_http(server)("fold", "model.onnx", "out.onnx").report["verified"] == "model"
        assert over_http(server)("repair", "model.onnx", "out.onnx", sample="sample.npy").report["passed"]


def ulimit(flag, kibibytes):
    return ["bash", "-c", f'ulimit {flag} {kibibytes}; exec "$@"', "bash"]


SMALL_DISK = ulimit("-f", 150)
"""Writes past this size fail as they do on a full disk. There is room for `norms(4)`, but not for its fold."""

CLIENT_ON_A_SMALL_DISK = """
import sys
from normserve.client import Client
from normserve.errors import StoreFull

with Client(sys.argv[1]) if sys.argv[1:] else Client.in_process(backends="cpu") as client:
    try:
        client.fold("model.onnx", "out.onnx")
    except StoreFull as error:
        print(error.detail)
"""


@pytest.mark.parametrize("entrance", ["command", *slow("http", "client", "in_process")])
def test_a_full_disk_is_named_and_loses_nothing(request, folder, entrance):
    onnx.save(norms(4), "model.onnx")
    Path("out.onnx").write_text("an earlier result")
    before = contents(folder)
    if entrance == "command":
        ending = command("fold", "model.onnx", "out.onnx", prefix=SMALL_DISK)
    elif entrance == "http":
        with Server(command=(*SMALL_DISK, *NORMSERVE)) as server:
            ending = over_http(server)("fold", "model.onnx", "out.onnx")
    else:
        url = [request.getfixturevalue("server").url] if entrance == "client" else []
        script = [*SMALL_DISK, sys.executable, "-c", CLIENT_ON_A_SMALL_DISK, *url]
        ending = Ending(error=subprocess.run(script, capture_output=True, text=True, check=True).stdout, status=507)
    assert ("the disk has no room" in ending.error, contents(folder)) == (True, before)
    assert ending.exit_code == 2 or ending.status == 507


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
@pytest.mark.parametrize("job", ["fold", "repair"])
def test_any_memory_limit_gives_a_result_or_one_line_and_code_2(job):
    endings = [
        command(job, "model.onnx", "out.onnx", sample="sample.npy", prefix=ulimit("-v", mebibytes * 1024))
        for mebibytes in (60, 120, 190, 220, 260, 2000)
    ]
    assert all(each.exit_code == 0 or (each.exit_code == 2 and "memory" in each.error) for each in endings), endings
    assert (endings[0].exit_code, endings[-1].exit_code) == (2, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("job", "ending"), [("fold", "SIGHUP"), ("repair", "SIGHUP"), ("fold", "SIGKILL")])
def test_a_signal_leaves_no_copy_of_the_model_for_good(folder, job, ending):
    onnx.save(endless(), "endless.onnx")
    names = set(os.listdir())
    with subprocess.Popen([*NORMSERVE, job, "endless.onnx", "-o", "out.onnx"]) as process:
        try:
            wait_for(lambda: list(folder.glob(".normserve*/**/result")))
        finally:
            process.send_signal(getattr(signal, ending))
    if ending == "SIGKILL":
        assert set(os.listdir()) > names
        assert command("fold", "model.onnx", "out.onnx", no_verify=True).exit_code == 0
        names.add("out.onnx")
    assert set(os.listdir()) == names


@pytest.mark.slow
def test_what_a_killed_client_left_is_swept_by_the_next(folder, engine):
    onnx.save(endless(), "endless.onnx")
    script = "from normserve.client import Client; Client.in_process(backends='cpu').fold('endless.onnx', 'out.onnx')"
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(folder)}) as process:
        try:
            wait_for(lambda: list(folder.glob(".normserve*/**/result")))
        finally:
            process.send_signal(signal.SIGHUP)
    engine.fold("model.onnx", "out.onnx", no_verify=True)
    assert not list(folder.glob(".normserve*"))


def test_a_form_cannot_name_a_file_of_the_server():
    with pytest.raises(Invalid, match="cannot be given as a form field"):
        FOLD.options.from_form({"sample": [b"sample.npy"]}, {})
