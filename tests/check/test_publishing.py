"""The rules of docs/commands.md for check and cases: which files may change, and what counts as passing."""

import inspect
import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from normserve.check import check
from normserve.cli.commands import app
from normserve.errors import Invalid
from tests.check import plain
from tests.check.plain import RMS, padded, rms, write_results

SMALL = "--max-elements", "64"


def normserve(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Holds a kernel that imports a module beside it, and the folder `cases` with right results."""
    monkeypatch.chdir(tmp_path)
    Path("library.py").write_text(inspect.getsource(plain))
    Path("kernel.py").write_text("from library import padded, rms\n")
    assert normserve("cases", RMS, "-o", "cases", *SMALL).exit_code == 0
    write_results(tmp_path / "cases", json.loads(Path("cases/cases.json").read_text()), rms)
    return tmp_path


def assert_refused(words, *arguments):
    before = contents()
    done = normserve(*arguments)
    assert (done.exit_code, done.stderr.count("\n"), words in done.stderr) == (2, 1, True), done.output
    assert contents() == before


@pytest.mark.parametrize("flag", ["--report", pytest.param("--junit", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kernel", "target"),
    [
        ("kernel.py:rms", "kernel.py"),
        ("kernel:rms", "library.py"),
        ("cases", "cases/cases.json"),
        ("cases", "cases/odd-3/output.npy"),
    ],
)
def test_a_report_never_replaces_an_input(flag, kernel, target):
    assert_refused("is part of the input", "check", RMS, kernel, flag, target)


def test_a_report_never_replaces_a_module_that_the_kernel_imports_when_it_is_called():
    body = "    import library\n    return library.rms(input, gamma, epsilon)\n"
    Path("late.py").write_text(f"def rms(input, gamma, epsilon):\n{body}")
    assert_refused("is part of the input", "check", RMS, "late.py:rms", "--case", "odd-3", "--report", "library.py")


@pytest.mark.slow
def test_a_full_disk_for_the_printed_text_gives_exit_code_2():
    command = [sys.executable, "-m", "normserve", "cases", RMS, "-o", "new", "--case", "odd-3"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=full, env=os.environ | {"PYTHONUNBUFFERED": ""})
    assert done.returncode == 2


def test_in_python_a_report_never_replaces_the_kernel_or_the_cases(monkeypatch, folder):
    monkeypatch.syspath_prepend(folder)
    before = contents()
    try:
        for kernel, target in ((__import__("library").rms, "library.py"), ("cases", "cases/cases.json")):
            with pytest.raises(Invalid, match="is part of the input"):
                check(RMS, kernel, junit=target)
    finally:
        del sys.modules["library"]
    assert contents() == before


def test_a_report_replaces_an_earlier_one_but_not_another_result():
    Path("cases/report.json").write_text("an earlier report")
    assert normserve("check", RMS, "cases", "--report", "cases/report.json").exit_code == 0
    assert json.loads(Path("cases/report.json").read_text())["verdict"] == "right"
    assert_refused("another result", "check", RMS, "cases", "--report", "same", "--junit", "./same")
    assert_refused("another result", "check", RMS, "cases", "--save", "saved", "--report", "saved/cases.json")


def test_results_are_deleted_only_with_force_and_other_files_stay():
    mine = [Path("cases/notes.txt"), Path("cases/odd-3/mine.npy"), Path("cases/odd-5/mine.npy")]
    for path in mine:
        path.write_text("mine")
    os.rename("cases/odd-7/output.npy", "cases/odd-7/OUTPUT.NPY")
    assert_refused("--force", "cases", RMS, "-o", "cases")
    for flags in (["--force"], ["--raw"], []):
        assert normserve("cases", RMS, "-o", "cases", "--case", "odd-3", *flags).exit_code == 0
    ours = {Path("cases", name) for name in ("cases.json", "odd-3/input.npy", "odd-3/gamma.npy")}
    assert {path for path in Path("cases").rglob("*") if path.is_file()} == {*ours, *mine}


@pytest.mark.parametrize("name", ["odd-3/input.npy", "odd-3/output.npy", "odd-3", "cases.json"])
def test_a_file_that_we_did_not_write_is_not_replaced_even_with_force(name):
    Path("mine", name).parent.mkdir(parents=True)
    Path("mine", name).write_text('{"cases": []}')
    assert_refused("was not written by normserve", "cases", RMS, "-o", "mine", "--force", *SMALL)
    with pytest.raises(Invalid, match="was not written by normserve"):
        check(RMS, padded, case="odd-3", save="mine", force=True)


def test_a_manifest_cannot_lead_to_files_outside_its_folder():
    Path("outside").mkdir()
    Path("outside/input.npy").write_text("mine")
    entry = {"name": "../outside", "tensors": {"input": "../outside/input.npy"}, "outputs": {}, "checksum": 0}
    Path("other").mkdir()
    Path("other/cases.json").write_text(json.dumps({"cases": [entry]}))
    assert normserve("cases", RMS, "-o", "other", "--force", *SMALL).exit_code == 0
    assert Path("outside/input.npy").read_text() == "mine"


def test_saving_failures_keeps_earlier_results_unless_forced():
    wrong = "check", RMS, "kernel.py:padded", *SMALL
    assert_refused("--force", *wrong, "--save", "cases")
    assert_refused("another folder", "check", RMS, "cases", "--save", "cases", "--force")
    assert normserve(*wrong, "--save", "cases", "--force").exit_code == 1
    report = check(RMS, "cases")
    assert (report.failed, report.verdict) == (report.cases, "wrong")


def test_missing_results_are_incomplete_on_every_entrance(http):
    for result in sorted(Path("cases").glob("*/output.npy"))[1:]:
        result.unlink()
    for flags, code, verdict in (
        ([], 3, "incomplete"),
        (["--strict"], 3, "incomplete"),
        (["--allow-missing"], 0, "right"),
    ):
        done = normserve("check", RMS, "cases", "--junit", "junit.xml", *flags)
        assert (done.exit_code, done.stdout.split(":")[0]) == (code, verdict)
        assert bool(ElementTree.parse("junit.xml").findall(".//error")) == (code == 3)
    assert (check(RMS, "cases").verdict, check(RMS, "cases", allow_missing=True).verdict) == ("incomplete", "right")

    with zipfile.ZipFile(body := io.BytesIO(), "w") as archive:
        for path in Path("cases").rglob("*"):
            archive.write(path)
    for query, verdict in (("", "incomplete"), ("?allow_missing=true", "right")):
        assert http.post(f"/v1/operators/{RMS}/check{query}", content=body.getvalue()).json()["verdict"] == verdict


def test_a_wrong_result_is_wrong_although_others_are_missing(folder):
    write_results(folder / "cases", json.loads(Path("cases/cases.json").read_text()), padded)
    os.remove("cases/odd-1/output.npy")
    assert normserve("check", RMS, "cases").exit_code == 1


def in_a_process(*arguments, limit="-c 0", environment=None):
    command = ["bash", "-c", f'ulimit {limit}; exec "$@"', "bash", sys.executable, "-m", "normserve", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (environment or {}))


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_nothing():
    before = contents()
    done = in_a_process("cases", RMS, "-o", "cases", "--force", limit="-f 64")
    assert (done.returncode, done.stderr.count("\n"), "the disk has no room" in done.stderr) == (2, 1, True)
    assert contents() == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_a_memory_limit_never_makes_a_right_kernel_wrong():
    runs = [in_a_process("check", RMS, "kernel.py:rms", limit=f"-v {size}000") for size in (60, 120, 200, 250, 4000)]
    for done in runs:
        assert done.returncode == 0 or (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert (runs[0].returncode, "out of memory" in runs[0].stderr, runs[-1].returncode) == (2, True, 0)

    Path("hungry.py").write_text("def rms(input, epsilon):\n    return bytearray(2**33)\n")
    done = in_a_process("check", RMS, "hungry.py:rms", limit="-v 4000000")
    assert (done.returncode, "ran out of memory" in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_folder_with_a_latin_1_name_works():
    os.mkdir(name := os.fsdecode(b"caf\xe9"))
    Path(name, "kernel.py").write_text("def rms(input, epsilon):\n    raise ValueError(__file__)\n")
    os.rename("cases", f"{name}/cases")
    for kernel, code in ((f"{name}/cases", 0), (f"{name}/kernel.py:rms", 1)):
        done = in_a_process("check", RMS, kernel, "--report", f"{name}/report", "--junit", f"{name}/junit")
        assert (done.returncode, "Traceback" in done.stderr) == (code, False)


AS_ON_WINDOWS = """
import os, signal, subprocess, sys
import asyncio  # It chooses its own code by the real platform.

for owner, names in ((os, "fork killpg setsid setpgid WNOHANG O_DIRECTORY"), (signal, "SIGHUP")):
    for name in names.split():
        delattr(owner, name)
sys.modules["fcntl"] = sys.modules["resource"] = None


def start(self, *arguments, original=subprocess.Popen.__init__, **options):
    assert not {"pass_fds", "process_group", "preexec_fn"} & options.keys()
    original(self, *arguments, **options)


subprocess.Popen.__init__ = start
"""


@pytest.mark.slow
def test_check_needs_nothing_that_windows_lacks(folder):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(AS_ON_WINDOWS)
    environment = {"PYTHONPATH": str(folder / "site")}
    done = in_a_process("check", RMS, "kernel.py:rms", *SMALL, "--report", "report.json", environment=environment)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(Path("report.json").read_text())["verdict"] == "right"


def test_without_fork_a_closure_that_cannot_be_pickled_is_refused(monkeypatch):
    monkeypatch.delattr(os, "fork")
    unpicklable = (each for each in ())
    with pytest.raises(Invalid, match=r"cannot be pickled.*FILE\.py:NAME"):
        check(RMS, lambda input, epsilon: unpicklable)
