"""Nothing that happens to a driver's cache on the disk may end the process."""

import os
import subprocess
import sys

import pytest

from normserve.backends import mesa
from normserve.backends.base import DeviceFault
from normserve.backends.opencl import pocl
from tests.backends.devices import adapter

UNSHARE = ["unshare", "--map-root-user", "--mount"]
ON_A_SMALL_DISK = 'mount -t tmpfs -o size=16m tmpfs "$XDG_CACHE_HOME" && exec "$@"'
RUN_ON_POCL = """
from normserve.backends import discover
from tests.backends.opencl.variants import DType, batch, verify
[adapter] = (each for each in discover("opencl", 1) if each.emulated)
verify(adapter.open(), *batch((2, 3, 8)).draw(DType.FLOAT32))"""


def caching_in(folder):
    chosen = ("POCL_CACHE_DIR", "MESA_SHADER_CACHE_DIR", "MESA_SHADER_CACHE_DISABLE")
    return {name: value for name, value in os.environ.items() if name not in chosen} | {"XDG_CACHE_HOME": str(folder)}


def need_pocl():
    if adapter("opencl:0").details["platform"] != pocl.PLATFORM:
        pytest.skip("the first OpenCL device is not PoCL's")


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["gles", "gles_full_at_the_start", "opencl"])
def test_a_full_disk_at_worst_takes_the_device_down_until_there_is_room(tmp_path, scenario):
    need_pocl() if scenario == "opencl" else adapter("gles:0")
    command, environment = [*UNSHARE, "sh", "-c", ON_A_SMALL_DISK, "sh"], caching_in(tmp_path)
    if subprocess.run([*command, "true"], env=environment).returncode:
        pytest.skip("this user may not mount a tmpfs")
    subprocess.run([*command, sys.executable, "-m", "tests.backends.full_disk", scenario], env=environment, check=True)


@pytest.mark.slow
def test_a_truncated_pocl_cache_is_repaired(tmp_path):
    need_pocl()
    subprocess.run([sys.executable, "-c", RUN_ON_POCL], env=caching_in(tmp_path), check=True)
    for pattern in ("program.bc", "*.so"):
        [file] = tmp_path.glob(f"pocl/kcache/*/*/**/{pattern}")
        size = file.stat().st_size
        os.truncate(file, size // 4)
        subprocess.run([sys.executable, "-c", RUN_ON_POCL], env=caching_in(tmp_path), check=True)
        assert file.stat().st_size > size // 2


def test_a_pocl_cache_that_cannot_be_written_is_a_fault_that_names_it(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(DeviceFault, match=r"file/cache.*Not a directory"):
        pocl.PoclCompiler("any").compile(None)


@pytest.mark.skipif(sys.platform != "linux", reason="Mesa's cache is only guarded on Linux")
def test_mesas_index_is_allocated_in_full_or_its_cache_is_turned_off(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    mesa.reserve_cache_index()
    index = tmp_path / "mesa_shader_cache" / "index"
    assert index.stat().st_blocks * 512 >= index.stat().st_size > 2**20
    assert "MESA_SHADER_CACHE_DISABLE" not in os.environ
    os.environ["MESA_SHADER_CACHE_DIR"] = str(index)
    mesa.reserve_cache_index()
    assert os.environ["MESA_SHADER_CACHE_DISABLE"] == "true"
