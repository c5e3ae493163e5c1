"""Discovery, threads, memory and faults."""

import gc
import os
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from normserve.backends.base import CompileError, DeviceFault, OutOfDeviceMemory
from normserve.kernels import Affine, Statistic, Statistics, Window
from normserve.tensors import DType, raw_bytes
from tests.backends.gles.running import run, upload


@pytest.fixture
def fresh(adapter):
    device = adapter.open()
    yield device
    device.close()


def module(name):
    """Importable only once discovery has found PyOpenGL."""
    return import_module(f"normserve.backends.gles.{name}")


def assert_works(device, size=1000):
    data = np.arange(size, dtype=np.float32)
    result = run(device, Affine(DType.FLOAT32, 1, 1, 1, size), data, np.float32([1, 2, 3]))
    np.testing.assert_array_equal(result, 2 * data + 1)


def python(script, **environment):
    command = [sys.executable, "-c", f"from normserve.backends import gles\n{script}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=60)


def test_absence_of_pyopengl_names_the_extra():
    outcome = python("import sys; sys.modules['OpenGL'] = None; gles.discover(1)")
    assert "BackendAbsent: PyOpenGL is not installed" in outcome.stderr
    assert "normserve[gles]" in outcome.stderr


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize("library", ["EGL", "GLESv2"])
def test_absence_of_a_library_names_the_package(library):
    script = f"""
import ctypes
load = ctypes.CDLL.__init__
ctypes.CDLL.__init__ = lambda self, name, *rest, **more: load(self, name.replace({library!r}, "absent"), *rest, **more)
gles.discover(1)"""
    assert "BackendAbsent: libEGL and libGLESv2 could not be loaded" in python(script).stderr


@pytest.mark.usefixtures("adapter")
def test_absence_of_a_driver_says_what_to_install(tmp_path):
    outcome = python("gles.discover(1)", __EGL_VENDOR_LIBRARY_FILENAMES=str(tmp_path / "none.json"))
    assert "BackendAbsent: No device offers OpenGL ES 3.1: EGL lists no device. Install" in outcome.stderr


def test_llvmpipe_is_emulated_and_is_refused_below_3_1(adapter):
    if "llvmpipe" not in adapter.name:
        pytest.skip("the first device is not llvmpipe")
    assert adapter.emulated
    outcome = python("gles.discover(1)", MESA_GLES_VERSION_OVERRIDE="3.0")
    assert "BackendAbsent: No device offers OpenGL ES 3.1: eglCreateContext failed" in outcome.stderr


def test_float64_is_sent_to_cpu(device):
    assert "cpu" in device.check(Affine(DType.FLOAT64, 1, 1, 1, 1))
    assert device.check(Affine(DType.BFLOAT16, 1, 1, 1, 1)) is None


def test_a_device_reopens_while_another_stays_open(adapter, device):
    for _ in range(3):
        other = adapter.open()
        assert_works(other)
        buffer = other.allocate(4)
        other.close()
        other.close()
        with pytest.raises(DeviceFault, match="closed"):
            buffer.read(np.empty(4, np.uint8))
        buffer.release()
        assert_works(device)


def test_any_thread_may_call(device):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda size: assert_works(device, size), range(1, 200)))


@pytest.mark.usefixtures("adapter")
def test_a_hung_driver_blocks_neither_release_nor_close_nor_exit():
    script = """
import threading
device = gles.discover(1)[0].open()
gles.context.CLOSE_SECONDS = 0.1
buffer, hung = device.allocate(4), threading.Event()
gles.device.gl.glFinish = lambda: (hung.set(), threading.Event().wait())
threading.Thread(target=device.finish, daemon=True).start()
hung.wait()
buffer.release()
device.close()"""
    outcome = python(script)
    assert (outcome.returncode, outcome.stderr) == (0, "")


def test_a_host_array_is_not_held_after_a_transfer(device):
    host, buffer = np.zeros(64, np.uint8), device.allocate(64)
    buffer.write(host)
    buffer.read(host)
    alive = weakref.ref(host)
    del host
    assert alive() is None


def test_buffers_are_reused_once_and_the_pool_is_capped(fresh):
    fresh._buffers.pool.cap = 4096
    first = fresh.allocate(1000)
    first.release()
    first.release()
    second, third = fresh.allocate(1001), fresh.allocate(1002)
    assert first.block == second.block != third.block

    buffers = [fresh.allocate(nbytes) for nbytes in [1024] * 10 + [5000]]
    del buffers
    fresh.finish()
    assert [idle.size for idle in fresh._buffers.pool._idle] == [1024] * 4
    fresh.trim()
    assert not fresh._buffers.pool.idle_bytes


def test_little_of_the_hosts_memory_is_kept_idle(adapter, fresh):
    if not adapter.emulated:
        pytest.skip("the first device may have memory of its own")
    for buffer in [fresh.allocate(2**25) for _ in range(4)]:
        buffer.release()
    fresh.finish()
    assert 0 < fresh._buffers.pool.idle_bytes <= 2**26


def test_running_out_of_memory_is_no_fault(device, fresh):
    for each in (device, fresh):
        with pytest.raises(OutOfDeviceMemory):
            each.allocate(1 << 50)
        assert_works(each)


def test_a_failed_compile_gives_the_log(fresh, monkeypatch):
    glsl = module("device").glsl
    monkeypatch.setattr(module("device"), "glsl", lambda shader: glsl(shader).replace("= channel_of", "= mistyped"))
    with pytest.raises(CompileError, match=r"(?s)affine\.comp.*mistyped"):
        assert_works(fresh)
    monkeypatch.undo()
    with pytest.raises(CompileError, match="mistyped"):  # It is not compiled again.
        assert_works(fresh)
    assert_works(fresh, 1001)


def test_a_job_runs_while_the_compiler_is_busy(fresh):
    assert_works(fresh)
    building, finish = threading.Event(), threading.Event()
    glsl_compile = module("program").gl.glCompileShader
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as threads:
        patch.setattr(
            module("program").gl, "glCompileShader", lambda name: (building.set(), finish.wait(20), glsl_compile(name))
        )
        slow = threads.submit(fresh.compile, Affine(DType.FLOAT32, 1, 1, 1, 1001))
        building.wait(20)
        assert_works(fresh, 2000)
        assert not slow.done()
        finish.set()


@pytest.mark.usefixtures("adapter")
@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@pytest.mark.parametrize("platform", ["surfaceless", "x11"], ids=["default display", "no default display"])
def test_a_driver_that_cannot_list_devices_is_found(tmp_path, platform):
    source = Path(__file__).with_name("no_device_enumeration.c")
    libraries = "-ldl", "-Wl,--no-as-needed", "-l:libEGL.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "shim.so", source, *libraries], check=True)
    script = f"""
import ctypes
load = ctypes.CDLL.__init__
shim = {str(tmp_path / "shim.so")!r}
ctypes.CDLL.__init__ = lambda self, name, *rest, **more: load(self, shim if "libEGL" in name else name, *rest, **more)
[adapter] = gles.discover(1)
assert not list(gles.displays.device_displays())
from tests.backends.gles.test_device import assert_works
assert_works(adapter.open())"""
    outcome = python(script, EGL_PLATFORM=platform, DISPLAY="")
    assert outcome.returncode == 0, outcome.stderr


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        ("glBufferSubData", 0x0507, "context was lost"),
        ("glMapBufferRange", 0x0502, "0x0502"),
        ("glBindBufferRange", 0x0505, "out of device memory"),
    ],
)
def test_driver_errors_are_faults(fresh, monkeypatch, call, code, message):
    def fail(*_):
        raise import_module("OpenGL.error").GLError(code)

    monkeypatch.setattr(module("device").gl, call, fail)
    with pytest.raises(DeviceFault, match=message):
        assert_works(fresh)


def test_nothing_is_read_from_a_context_that_was_reset(fresh):
    buffer = fresh.allocate(4)
    fresh._context._reset_status = lambda: 0x8255  # GL_UNKNOWN_CONTEXT_RESET
    for call in (fresh.finish, lambda: buffer.read(np.empty(4, np.uint8))):
        with pytest.raises(DeviceFault, match="context was lost"):
            call()


def test_a_driver_that_hangs_on_opening_is_a_fault(adapter, monkeypatch):
    context, wake = module("context"), threading.Event()
    monkeypatch.setattr(context, "OPEN_SECONDS", 0.05)
    monkeypatch.setattr(context, "CLOSE_SECONDS", 0.05)
    monkeypatch.setattr(context.EglContext, "_create", lambda *_: wake.wait())
    with pytest.raises(DeviceFault, match="did not answer"):
        adapter.open()
    wake.set()


def test_numbers_pick_no_program(fresh):
    for n in range(2, 30):
        fresh.compile(Affine(DType.FLOAT32, n, n, n, 4 * n))
        fresh.compile(Window(DType.FLOAT32, n, 1, n, 4 * n, n, n, n, n, n))
        fresh.compile(Statistics(DType.FLOAT32, Statistic.VARIANCE, n, 1, 1, 4 * n, 1, n))
    assert len(fresh._programs._code) == 3


def test_a_launch_outlives_its_program_in_the_cache(fresh):
    data = np.float32([1, 2, 3])
    launch = fresh.compile(Affine(DType.FLOAT32, 1, 1, 1, 3))
    fresh._programs.clear()
    gc.collect()
    buffer = upload(fresh, data)
    launch([buffer, upload(fresh, np.float32([0, 2, 0]))], [buffer])
    buffer.read(raw_bytes(data))
    assert data.tolist() == [2, 4, 6]
