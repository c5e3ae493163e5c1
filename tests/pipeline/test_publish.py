"""A result appears whole or not at all, wherever its path leads."""

import errno
import os
import resource
from pathlib import Path

import pytest

from normserve.errors import Invalid
from normserve.models.workspace import open_workspace
from normserve.pipeline.publish import FolderContents, file_errors, publish


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_file_behind_a_link_survives_a_full_disk():
    (earlier := Path("earlier")).write_text("an earlier report")
    (link := Path("link")).symlink_to(earlier)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            publish({link: bytes(101)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert earlier.read_text() == "an earlier report"
    publish({link: b"new"})
    assert (link.is_symlink(), earlier.read_text()) == (True, "new")


def test_a_log_that_is_open_for_appending_keeps_its_text():
    Path("log").write_text("before ")
    with open("log", "a") as log:
        Path("stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        publish({Path("stdout"): b"report "})
        log.write("after")
    assert Path("log").read_text() == "before report after"


@pytest.mark.parametrize("report", ["saved/odd-3/input.npy", "saved/odd-3", "saved/odd-3/input.npy/report"])
def test_results_that_need_the_same_path_are_refused_before_any_is_written(report):
    with pytest.raises(Invalid, match="two results"):
        publish({Path("saved"): FolderContents([("odd-3/input.npy", b"input")], []), Path(report): b"report"})
    assert os.listdir() == []


def test_ctrl_c_does_not_leave_an_earlier_model_beside_new_weights(monkeypatch):
    paths, replace = [Path("model.data"), Path("model")], Path.replace
    for path in paths:
        path.write_text("earlier")

    def replace_and_interrupt(staged, path):
        monkeypatch.setattr(Path, "replace", replace)
        replace(staged, path)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        publish(dict.fromkeys(paths, b"new"))
    assert [path.read_text() for path in paths] == ["new", "new"]


def test_an_empty_private_folder_stays_private():
    Path("out").mkdir(0o700)
    Path("staged").mkdir(0o755)
    publish({Path("out"): Path("staged")})
    assert os.stat("out").st_mode & 0o777 == 0o700


def test_an_error_names_the_folder_that_cannot_be_written():
    with pytest.raises(Invalid, match=r"^'/proc': "), file_errors("report"):
        publish({Path("/proc/report"): b"report"})


def test_a_checkpoint_cannot_replace_a_link_and_says_so_before_the_work():
    for name in ("checkpoint", "empty"):
        os.mkdir(name)
    os.symlink("empty", "link")
    with pytest.raises(Invalid, match="name a folder inside it"), open_workspace(Path("checkpoint"), Path("link")):
        pass
