import errno
import fcntl
import tempfile

import pytest

from normserve.pipeline.scratch import scratch_folder, sweep


def abandoned(folder):
    folder.mkdir()
    (folder / "normserve.lock").touch()
    (folder / "upload").touch()
    return folder


@pytest.mark.parametrize("hidden", [False, True])
def test_a_sweep_takes_only_our_folders_that_nobody_owns(tmp_path, monkeypatch, hidden):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    parent, prefix = (tmp_path, ".normserve-scratch-") if hidden else (None, "normserve-scratch-")
    abandoned(tmp_path / f"{prefix}orphan")
    (tmp_path / f"{prefix}link").symlink_to(abandoned(tmp_path / "other"))
    (tmp_path / f"{prefix}notes").mkdir()
    with scratch_folder(parent) as live:
        sweep(parent)
        assert {path.name for path in tmp_path.iterdir()} == {live.name, "other", f"{prefix}link", f"{prefix}notes"}
    assert not live.exists()
    assert (tmp_path / "other" / "upload").exists()


def test_a_folder_that_is_swept_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    lock, raced = fcntl.flock, []

    def sweep_first(file, operation):
        if not raced:
            raced.append(file.name)
            sweep(tmp_path)
        lock(file, operation)

    monkeypatch.setattr(fcntl, "flock", sweep_first)
    with scratch_folder(tmp_path) as folder:
        assert list(tmp_path.iterdir()) == [folder]
        assert folder.name not in raced[0]


def test_a_file_system_without_locks_is_used_but_never_swept(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with scratch_folder(tmp_path) as folder:
        sweep(tmp_path)
        assert folder.is_dir()
    assert not folder.exists()
