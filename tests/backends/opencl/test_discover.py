import os
import subprocess
import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest

from normserve.backends import discover
from normserve.backends.base import BackendAbsent


def platform(name, *devices):
    self = SimpleNamespace(name=name)
    usual = {
        "platform": self,
        "type": cl.device_type.GPU,
        "opencl_c_version": "OpenCL C 1.2 ",
        **dict.fromkeys(["available", "compiler_available", "endian_little", "max_compute_units"], 1),
        **{"driver_version": "1.0", "global_mem_size": 2**30},
    }
    self.get_devices = lambda: [SimpleNamespace(**usual | device) for device in devices]
    return self


def broken():
    """Raises what a driver does."""
    cl.Context(devices=[])


def test_each_device_is_listed_once_with_hardware_first(monkeypatch):
    twins = [{"name": "card"}, {"name": "card"}]
    platforms = [
        platform("soft", {"name": "host", "type": cl.device_type.CPU}),
        SimpleNamespace(name="no hardware", get_devices=broken),
        platform("one", *twins, {"name": "old", "opencl_c_version": "OpenCL C 1.1 "}),
        platform("two", *twins, {"name": "no compiler", "compiler_available": 0}),
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    found = [(each.name, each.emulated, each.details["platform"]) for each in discover("opencl", 2)]
    assert found == [("card", False, "one"), ("card", False, "one"), ("host", True, "soft")]


@pytest.mark.parametrize(
    ("platforms", "cause"), [(broken, "No OpenCL driver"), (lambda: [platform("PoCL")], r"\(PoCL\).*cache folder")]
)
def test_absence_gives_the_cause_and_what_to_install(monkeypatch, platforms, cause):
    monkeypatch.setattr(cl, "get_platforms", platforms)
    with pytest.raises(BackendAbsent, match=rf"{cause}.*vendor's driver.*RUSTICL_ENABLE.*normserve\[pocl\]"):
        discover("opencl", 2)


def test_one_pocl_serves_and_never_one_that_does_not_know_the_processor(monkeypatch):
    def pocl(target):
        device = {"name": target, "type": cl.device_type.CPU, "version": f"PoCL HSTR: x86_64-linux-gnu-{target}"}
        return platform("Portable Computing Language", device)

    monkeypatch.setattr(cl, "get_platforms", lambda: [pocl("generic"), pocl("skylake"), pocl("haswell")])
    assert [each.name for each in discover("opencl", 2)] == ["skylake"]
    monkeypatch.setattr(cl, "get_platforms", lambda: [pocl("generic")])
    with pytest.raises(BackendAbsent, match=r"older than the processor.*pocl-opencl-icd.*RUSTICL_ENABLE"):
        discover("opencl", 2)


def test_only_the_driver_needs_a_writable_cache_folder(fresh, tmp_path):
    (blocked := tmp_path / "file").touch()
    script = (
        "from normserve.backends import discover; from normserve.kernels import *\n"
        "discover('opencl', 1)[0].open().compile(Affine(DType.FLOAT32, 1, 1, 1, 1))"
    )
    folders = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "POCL_CACHE_DIR": str(tmp_path / "pocl")}
    environment = {name: value for name, value in os.environ.items() if name != "PYOPENCL_NO_CACHE"} | folders
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
