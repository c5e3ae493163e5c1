"""The processor to compile for: this one, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name an older one."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import llvmlite.binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

TRIPLE = llvm.get_process_triple()
NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", "" if NAME == "generic" else llvm.get_host_cpu_features().flatten())

_ARM = TRIPLE.startswith(("aarch64", "arm64"))
ENABLED = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
_X86_SETS = {"avx512bw": "AVX-512", "avx2": "AVX2", "avx": "AVX"}

VECTORS = "NEON" if _ARM else next((name for flag, name in _X86_SETS.items() if flag in ENABLED), "SSE2")
VECTOR_BYTES = 64 if VECTORS == "AVX-512" else 32
"""The size of a kernel's vectors. With 16-byte registers a vector is a pair of them, which hides instruction
latency.
"""
CONVERTS_FLOAT16 = _ARM or "f16c" in ENABLED
CONVERTS_BFLOAT16 = VECTORS == "AVX-512" and "avx512bf16" in ENABLED
STREAMS = NAME.startswith("znver")
"""Whether non-temporal stores are known to be faster than prefetched ones, for a tensor that no cache holds."""
PREFETCHES_IN_PLACE = NAME.startswith("znver")
"""Whether the hardware prefetcher is known to be faster than software prefetches for one sequential pass in place."""
FAST_LAST_CACHE = NAME.startswith("znver")
"""Whether data in the last-level cache is known to be read faster without software prefetches."""


def target_machine() -> llvm.TargetMachine:
    target = llvm.Target.from_triple(TRIPLE)
    return target.create_target_machine(cpu=NAME, features=FEATURES, opt=2, reloc="pic", codemodel="small", jit=True)


def model() -> str:
    """The processor's model name, or its architecture and LLVM's name for it if the system does not report a model."""
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return f"{platform.machine()} {NAME}"
