"""The disk cache, and code for other processors, each seen from a new process."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import normserve
from normserve.backends.cpu import loader, processor

DOUBLE = """
import sys
import numpy as np
from normserve.backends import discover
from normserve.kernels import Affine
from normserve.tensors import DType

device = discover("cpu", 2)[0].open()
data, table = np.ones(100, np.float32), np.float32([0, 2, 0])
buffer = device.borrow(data.view(np.uint8))
device.compile(Affine(DType.FLOAT32, 1, 1, 1, 100))([buffer, device.borrow(table.view(np.uint8))], [buffer])
print(data.sum(), "compiled" if "numba" in sys.modules else "loaded")
"""
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")


def python(*arguments, **environment):
    environment = {name: str(value) for name, value in {**os.environ, **environment}.items()}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    assert python("-c", DOUBLE, NUMBA_CACHE_DIR=folder) == "200.0 compiled"
    return folder


@pytest.fixture
def warm(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "cache")


def test_a_warm_start_needs_no_numba(warm):
    assert python("-c", DOUBLE, NUMBA_CACHE_DIR=warm) == "200.0 loaded"


@pytest.mark.slow
def test_a_damaged_file_is_replaced(warm):
    (path,) = warm.rglob("runs-*")
    path.write_bytes(path.read_bytes()[:-100])
    assert python("-c", DOUBLE, NUMBA_CACHE_DIR=warm) == "200.0 compiled"
    assert python("-c", DOUBLE, NUMBA_CACHE_DIR=warm) == "200.0 loaded"


@pytest.mark.slow
def test_an_edit_to_a_callee_takes_effect(warm, tmp_path):
    package = shutil.copytree(Path(normserve.__file__).parent, tmp_path / "normserve")
    source = package / "backends/cpu/jit/vector_math.py"
    source.write_text(source.read_text() + "\nEPILOGUES[EpilogueFunction.IDENTITY] = lambda x, a, b: -x\n")
    assert python("-c", DOUBLE, NUMBA_CACHE_DIR=warm, PYTHONPATH=tmp_path) == "-200.0 compiled"


@pytest.mark.parametrize("compiler", ["numba", "llvmlite"])
def test_another_version_of_a_compiler_has_files_of_its_own(monkeypatch, compiler):
    before, version = loader._digest_of_sources(), loader.version
    monkeypatch.setattr(loader, "version", lambda package: version(package) + ".post1" * (package == compiler))
    assert loader._digest_of_sources() != before


def test_a_process_that_has_compiled_much_leaves_the_rest_to_children(monkeypatch):
    monkeypatch.setattr(loader, "MAX_COMPILES_IN_PROCESS", 0)
    monkeypatch.setitem(sys.modules, "normserve.backends.cpu.jit.compiler", None)  # Importing it here would fail.
    assert loader._link(loader._compile(("lookup",)))
    with pytest.raises(RuntimeError, match="no_such_routine"):
        loader._compile(("no_such_routine",))


def test_code_from_sources_that_changed_under_the_process_is_not_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(loader, "_fingerprint", lambda: "at-the-start")
    assert loader._object_code(("worker_loop",))
    assert not list(tmp_path.rglob("*.o"))


@pytest.mark.slow
def test_a_sound_file_under_another_name_is_not_run(warm):
    (path,), (other,) = warm.rglob("runs-*"), warm.rglob("worker_loop-*")
    shutil.copy(other, path)
    assert python("-c", DOUBLE, NUMBA_CACHE_DIR=warm) == "200.0 compiled"


@pytest.mark.slow
@x86_only
def test_a_lesser_processor_has_its_own_code_and_refuses_what_it_cannot_convert(warm):
    script = DOUBLE + "print(device.check(Affine(DType.FLOAT16, 1, 1, 1, 1)))"
    doubled, refusal = python("-c", script, NUMBA_CACHE_DIR=warm, NUMBA_CPU_NAME="generic").splitlines()
    assert doubled == "200.0 compiled"
    assert "no float16 conversions" in refusal


@pytest.mark.slow
def test_a_folder_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    assert python("-c", DOUBLE, NUMBA_CACHE_DIR=tmp_path / "file") == "200.0 compiled"


def test_a_file_that_could_not_be_stored_leaves_no_draft(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(IsADirectoryError):
        loader._store(tmp_path / "taken", b"code")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_the_oldest_files_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "MAX_FILES", 2)
    for age, name in enumerate("abc"):
        loader._store(tmp_path / name, b"code")
        os.utime(tmp_path / name, (age, age))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "c"]


AVX2 = "+avx2,+fma,+f16c"
LESSER_PROCESSORS = [
    # Each has code that the others lack: non-temporal stores of 32 bytes, pshufb on 64, and no shuffles or masks.
    pytest.param("znver2", f"{AVX2},-sse4a", "", id="AVX2"),  # An Intel host could not run AMD's SSE4a.
    pytest.param("skylake-avx512", f"{AVX2},+avx512bw,+avx512vl", "table or bfloat16", id="AVX-512 of 2017"),
    pytest.param("x86-64", "+sse2", "bfloat16 or not float16", id="SSE2"),
]


@pytest.mark.slow
@pytest.mark.skipif(processor.VECTORS != "AVX-512", reason="it must be able to run the code of each")
@pytest.mark.parametrize(("name", "features", "chosen"), LESSER_PROCESSORS)
def test_a_lesser_processor_gives_the_same_answers(name, features, chosen):
    tests = [str(Path(__file__).with_name(f"test_{file}.py")) for file in ("tiling", "halves")]
    python("-m", "pytest", "-qx", "--all", "-k", chosen, *tests, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)


SCATTERED = """
import mmap
from normserve.backends.cpu import loader
from normserve.kernels import EpilogueFunction
from normserve.tensors import DType

code = loader._object_code(("columns", DType.FLOAT32, EpilogueFunction.IDENTITY, DType.FLOAT32, "plain"))
def reserve(nbytes):
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE, prot=0)
for pages in range(1, 9):
    plugs = [reserve(mmap.PAGESIZE) for _ in range(4000)]
    pairs = [(reserve(pages * mmap.PAGESIZE), reserve(3 * 2**30 + mmap.PAGESIZE)) for _ in range(6)]
    plugs += [reserve(mmap.PAGESIZE) for _ in range(4000)]
    for hole, _ in pairs:
        hole.close()
    print(bool(loader._link(code)), end=" ")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
def test_code_links_when_the_free_pages_lie_gigabytes_apart():
    """Code reaches its constants by 32-bit offsets, and LLVM aborts the process if one does not fit."""
    assert python("-c", SCATTERED).split() == ["True"] * 8
