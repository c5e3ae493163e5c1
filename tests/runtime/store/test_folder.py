import errno
import os
import stat
import time

import pytest

from normserve.errors import StoreFull, Unavailable
from normserve.runtime.document import DamagedPlan
from normserve.runtime.shared_counters import SharedFlag
from normserve.runtime.store import open_store


@pytest.mark.parametrize(("change", "step"), [("create", "link"), ("replace", "replace")])
def test_a_file_is_synced_before_it_is_named_and_the_folder_after(tmp_path, monkeypatch, change, step):
    store, steps, real = open_store(str(tmp_path)), [], getattr(os, step)

    def fsync(descriptor):
        status = os.fstat(descriptor)
        steps.append("folder" if stat.S_ISDIR(status.st_mode) else status.st_size)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, step, lambda *paths: steps.append(step) or real(*paths))
    getattr(store, change)("a", [b"123", b"45"])
    assert steps == [5, step, "folder"]


@pytest.mark.parametrize(
    ("code", "kind"), [(errno.ENOSPC, StoreFull), (errno.EDQUOT, StoreFull), (errno.EIO, Unavailable)]
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, code, kind):
    def pieces():
        yield b"new"
        raise OSError(code, os.strerror(code))

    store = open_store(str(tmp_path))
    version = store.create("a", [b"old"])
    with pytest.raises(kind, match=os.strerror(code)):
        store.replace("a", pieces())
    assert store.read("a") == (b"old", version)
    assert os.listdir(tmp_path) == ["a.safetensors"]


def test_only_its_own_abandoned_files_are_swept(tmp_path):
    abandoned, in_use, foreign = (tmp_path / f".{word}.tmp" for word in ("a" * 32, "b" * 32, "notes"))
    for file in (abandoned, in_use, foreign):
        file.touch()
    for file in (abandoned, foreign):
        os.utime(file, (0, time.time() - 7200))
    open_store(str(tmp_path), read_only=True).names()
    assert abandoned.exists()
    open_store(str(tmp_path)).names()
    assert set(tmp_path.iterdir()) == {in_use, foreign}


@pytest.mark.parametrize("spoil", [os.mkdir, lambda path: path.symlink_to("gone"), lambda path: path.symlink_to(path)])
def test_a_file_that_cannot_be_read_is_damage_and_not_an_outage(tmp_path, spoil):
    spoil(tmp_path / "a.safetensors")
    with pytest.raises(DamagedPlan, match="cannot be read"):
        open_store(str(tmp_path)).read("a")


def test_a_read_only_store_needs_no_folder_but_is_down_if_its_folder_vanishes(tmp_path):
    store = open_store(str(folder := tmp_path / "plans"), read_only=True)
    assert (store.names(), store.read("a"), folder.exists()) == ([], None, False)
    folder.mkdir()
    store.names()
    folder.rmdir()
    with pytest.raises(Unavailable):
        store.version("a")


@pytest.mark.parametrize("read_only", [False, True])
def test_a_folder_that_another_worker_has_seen_is_down_while_away_and_used_once_back(tmp_path, read_only):
    folder, away, seen = tmp_path / "plans", tmp_path / "away", SharedFlag()
    first = open_store(str(folder), read_only=read_only, folder_seen=seen)
    open_store(str(folder)).create("a", [b"x"])
    assert first.version("other") is None
    folder.rename(away)
    replacement = open_store(str(folder), read_only=read_only, folder_seen=seen)
    for use in (replacement.names, lambda: replacement.version("a"), lambda: replacement.create("b", [b"y"])):
        with pytest.raises(Unavailable):
            use()
    assert not folder.exists()
    away.rename(folder)
    assert replacement.names() == ["a"]


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match=r"file/plans: Not a directory\. Choose another --store"):
        open_store(str(tmp_path / "file/plans"))
