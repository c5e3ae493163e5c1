import json
import os
import pickle
import pty
import subprocess
import sys
import zipfile

import psutil
import pytest
from safetensors.numpy import save_file

from normserve import cli
from tests.models.fold.checkpoint.states import resnet, unit
from tests.servers import wait_for

COMMAND = [sys.executable, "-m", "normserve", "fold"]


@pytest.fixture
def fold(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds the checkpoint `in`; gives its error or else 0, and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    save_file(resnet(), "in")

    def fold(*arguments):
        monkeypatch.setattr(sys, "argv", ["normserve", "fold", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed, errors = capsys.readouterr()
        assert ended.value.code == (1 if "--max-error" in arguments else 2 if errors else 0)
        return errors.removesuffix("\n") or ended.value.code, printed

    return fold


def test_the_report_is_printed_and_written(fold, tmp_path):
    status, printed = fold("in", "-o", "out", "--epsilon", "1e-5", "--exclude", "bn1", "--report", "report.json")
    rows = [line.split(maxsplit=2) for line in map(str.rstrip, printed.splitlines())]
    assert status == 0
    assert ["bn1", "kept", "it is excluded"] in rows
    assert ["layer1.0.bn1", "folded", "layer1.0.conv1"] in rows
    assert "Added 0 keys, removed 0." in printed
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["folded"], report["kept"], report["verified"]) == (9, 1, "layers")
    assert sorted(os.listdir()) == ["in", "out", "report.json"]


def test_the_printed_proposal_is_a_pairs_file(fold, tmp_path):
    save_file(unit("[red]\x1b.conv", "[red]\x1b.bn", (3, 2)), "in")
    _, printed = fold("in", "--dry-run", "--epsilon", "0.001")
    assert ("\x1b" in printed, "[red]\\x1b.bn" in printed, os.listdir()) == (False, True, ["in"])
    (tmp_path / "pairs").write_text(printed.partition("--pairs:")[2])
    assert "Folded 1, kept 0" in fold("in", "-o", "out", "--pairs", "pairs")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent -o out", "'absent': No such file"),
        (". -o out", "is a folder"),
        ("in", "with -o"),
        ("in -o in", "part of the input"),
        ("in -o .", "regular file"),
        ("in -o no/out", "folder that exists"),
        ("in -o out --report in", "part of the input"),
        ("in -o out --report out", "would replace"),
        ("in -o pairs --pairs pairs", "part of the input"),
        ("in -o out --report pairs --pairs pairs", "part of the input"),
        (f"in -o out --epsilon 1e-5 --report {'r' * 300}", "too long"),
        ("in -o out --report no/report", "folder that exists"),
        ("in -o out", "epsilon is required"),
        ("in -o out --epsilon nan", "finite"),
        ("in -o out --epsilon 1e-5 --max-error 0", "not written"),
        ("in -o out --pairs absent", "'absent': No such file"),
        ("in -o out --batch-norm drop", "'remove' or 'neutral'"),
        ("in -o out --input-shape x=1,-3", "NAME=1,3,224,224"),
        ("in -o out --input-std 0", "--input-std[0]: Input should be greater than 0"),
        ("in -o out --input-rescale 1:255", "--input-rescale: '1:255' is not a number"),
        ("in -o out --epsilon 1e-5 --input-mean 0.5", "--input-mean: a checkpoint has no input"),
        ("in -o out --input-mean 0.4, 0.5, 0.6", "'0.5, 0.6' is left over"),
        ("in -o out --preprocessor-config absent", "'absent': No such file"),
        ("in -o text --preprocessor-config text", "part of the input"),
        ("pickle -o out", "can run code"),
        ("zip -o out", "can run code"),
        ("pointer -o out", "Git LFS"),
        ("text -o out", "neither an ONNX model nor"),
        ("empty -o out", "empty"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(fold, tmp_path, line, message):
    pointer = b"version https://git-lfs.github.com/spec/v1"
    files = {"pickle": pickle.dumps({}), "pointer": pointer, "text": b"{}", "pairs": b"[]", "empty": b""}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with zipfile.ZipFile("zip", "w") as archive:
        archive.writestr("data.pkl", "")
    (tmp_path / "out").write_text("an earlier result")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    said, _ = fold(*line.split())
    assert message in said
    assert "\n" not in said
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_report_that_cannot_be_written_leaves_no_model(fold):
    os.symlink("absent/report", "report")
    said, _ = fold("in", "-o", "out", "--epsilon", "1e-5", "--report", "report")
    assert ("No such file" in said, sorted(os.listdir())) == (True, ["in", "report"])


def test_only_onnx_models_need_the_extra(tmp_path):
    save_file(resnet(), tmp_path / "checkpoint")
    (tmp_path / "model").write_bytes(b"\x08\x08")
    script = "import sys; sys.modules['onnx'] = None; from normserve.cli import main; main()"

    def run(*arguments):
        command = [sys.executable, "-c", script, "fold", *arguments, "-o", "out"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run("checkpoint", "--epsilon", "1e-5").returncode == 0
    refused = run("model")
    assert (refused.returncode, refused.stderr.count("\n"), "normserve[onnx]" in refused.stderr) == (2, 1, True)


def test_a_terminal_shows_progress_and_a_signal_leaves_nothing(tmp_path):
    pytest.importorskip("onnx")
    from tests.models.onnx.parts import endless

    (tmp_path / "in").write_bytes(endless().SerializeToString())
    ours, theirs = pty.openpty()
    command, environment = [*COMMAND, "in", "-o", "out"], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=tmp_path, stderr=theirs, env=environment) as process:
        os.close(theirs)
        try:
            shown = b""
            while b"Verifying" not in shown:
                shown += os.read(ours, 4096)
            [checker] = wait_for(psutil.Process(process.pid).children)
            wait_for(lambda: checker.num_threads() > 1)  # it has its work; test_child.py has a signal before that
        finally:
            process.terminate()
    os.close(ours)
    assert (process.returncode, os.listdir(tmp_path), checker.is_running()) == (130, ["in"], False)
