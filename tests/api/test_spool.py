import tempfile

from normserve.api import spool


def test_a_sweep_takes_only_folders_that_nobody_owns(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("normserve-fold-orphan", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "upload").touch()
    (tmp_path / "normserve-fold-link").symlink_to(tmp_path / "other")
    with spool.spool_folder() as live:
        spool.sweep()
        assert {path.name for path in tmp_path.iterdir()} == {live.name, "other", "normserve-fold-link"}
    assert not live.exists()
    assert (tmp_path / "other" / "upload").exists()


def test_a_folder_that_is_swept_before_its_lock_is_made_again(tmp_path, monkeypatch):
    made, make = [], tempfile.mkdtemp

    def raced(prefix):
        made.append(make(prefix=prefix))
        if len(made) == 1:
            spool.sweep()
        return made[-1]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile, "mkdtemp", raced)
    with spool.spool_folder() as folder:
        assert (str(folder), folder.is_dir()) == (made[1], True)
