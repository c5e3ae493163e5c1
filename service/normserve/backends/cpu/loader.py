"""Finds the machine code of a structure in memory or in the disk cache, and compiles it if neither has it.

Numba's own disk cache does not notice edits to the functions that a routine calls, and using it means importing Numba.
So this cache holds plain object files. Each is named by a digest of everything that affects its code, and ends in a
checksum. If the cache is full, damaged or read-only, the only effect is that code is compiled again.

There are about 2,500 structures, and each takes some 16 KiB once it is loaded, which bounds the code in memory.
"""

import hashlib
import itertools
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs

from normserve.backends.cpu import processor
from normserve.backends.cpu.abi import ENTRY, Structure
from normserve.backends.forks import fork_safe_lock

MAX_FILES = 4096
MAX_COMPILES_IN_PROCESS = 128
"""Numba never frees about 1.5 MiB per compile. After this many, compiles run in a child process, which adds 1 s
each.
"""

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_addresses: dict[Structure, int] = {}
_compiles = itertools.count()
_lock = fork_safe_lock()


def load(structure: Structure) -> int:
    """The address of the structure's function, valid until the process ends."""
    if structure not in _addresses:
        with _lock:
            if structure not in _addresses:
                _addresses[structure] = _link(_object_code(structure))
    return _addresses[structure]


def _link(code: bytes) -> int:
    # llvmlite's memory manager keeps the sections together. LLVM's may map them too far apart for a 32-bit offset.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), processor.target_machine(), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(ENTRY)
    engine.detach()  # Never freed: a thread may still run the code while the interpreter exits.
    return address


def _object_code(structure: Structure) -> bytes:
    path = _folder() / f"{'-'.join(structure)}-{_fingerprint()}.o"
    with suppress(OSError):
        stored = path.read_bytes()
        code, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if _checksum(path, code) == checksum:
            return code

    code = _compile(structure)
    with suppress(OSError):  # With nowhere to write, the next process compiles again.
        # `jit/` is imported late, so after an upgrade under a running process this code is a mix of two versions.
        if _digest_of_sources() == _fingerprint():
            _store(path, code + _checksum(path, code))
    return code


def _compile(structure: Structure) -> bytes:
    if next(_compiles) < MAX_COMPILES_IN_PROCESS:
        from normserve.backends.cpu.jit.compiler import object_code

        return object_code(structure)
    command = [sys.executable, "-P", "-m", f"{__package__}.jit", *structure]
    child = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    if child.returncode < 0:  # A signal, perhaps for want of memory, says nothing about the structure.
        raise ChildProcessError(f"the compiler was ended by signal {-child.returncode}")
    if child.returncode:
        raise RuntimeError(child.stderr.decode(errors="replace")[-500:])
    return child.stdout


def _checksum(path: Path, code: bytes) -> bytes:
    """The checksum covers the file's name too, so that valid code is never run under another structure's name."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.chmod(temporary, 0o644)  # An image's cache is read by another user than the one that built it.
        os.replace(temporary, path)
    except OSError:
        os.unlink(temporary)
        raise
    for stale in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MAX_FILES]:
        stale.unlink()


def _folder() -> Path:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(chosen, "normserve-cpu")
    with suppress(RuntimeError):
        if (usual := platformdirs.user_cache_path("normserve")).is_absolute():
            return usual / "cpu"
    return Path(os.devnull)  # A user id with no home: nothing can be read or written under this.


def _digest_of_sources() -> str:
    """A digest of all that affects the machine code: the compilers' versions, the processor and this package's
    source.
    """
    versions = version("numba"), version("llvmlite")
    digest = hashlib.sha256(" ".join([*versions, processor.TRIPLE, processor.NAME, processor.FEATURES]).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


_fingerprint = cache(_digest_of_sources)
