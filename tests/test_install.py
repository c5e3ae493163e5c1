"""The package as users get it: with no extras, away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.servers import Server
from tests.test_manual import ROOT, curl_examples, try_example

pytestmark = pytest.mark.slow


def sh(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_serves_the_readme(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    sh(sys.executable, "-m", "venv", "venv")
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/normserve"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        shutil.copytree(ROOT / "service", "copy/service", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, "copy")
        sources = {str(file.relative_to("copy/service")) for file in Path("copy/service").rglob("*.*")}
        sh(pip, "wheel", "--no-deps", "./copy")
        (package,) = tmp_path.glob("*.whl")
        assert sources <= set(zipfile.ZipFile(package).namelist())
    sh(pip, "install", "-c", ROOT / "constraints.txt", package)

    assert "absent" in sh(command, "devices")
    with Server("--backends", "cpu,opencl,gles", command=[command]) as server:
        for script, shown in curl_examples(ROOT / "README.md"):
            try_example(script, shown, server.url, tmp_path)
        assert server.http.get("/docs").status_code == 200
        assert "normserve[gles]" in server.http.get("/v1/devices").json()["absent"]["gles"]
