"""Makes Numba and the `pocl` extra's driver compile as they do on an AMD Zen 3, which has AVX2 and no AVX-512.

Numba reads the processor from two variables. PoCL 3.0 has no such setting: it asks the LLVM that is linked into it. So
the tests load a copy of the driver in which LLVM's `getHostCPUName` always answers "znver3". The driver picks its
library of built-in functions by the host's features, so in the copy the library for AVX-512 is the one for AVX2.

In that environment, `python -m tests.backends.avx2 cpu` or `opencl` runs the sample on that back end.
"""

import re
import shutil
import struct
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

from normserve.runtime.devices.proof import prove
from tests.backends.devices import adapter, hold_to, lowered
from tests.cases import CASES, SAMPLE, residuals
from tests.cases.case import F64, LRN

PROCESSOR = "znver3"
_GET_HOST_CPU_NAME = "_ZN4llvm3sys14getHostCPUNameEv"


def environment(folder):
    """The variables for a process that compiles for AVX2 alone. Its driver and its empty caches go into `folder`."""
    vendors = folder / "vendors"
    vendors.mkdir()
    (vendors / "pocl.icd").write_text(str(_copy_driver(folder)))
    return {
        "NUMBA_CPU_NAME": PROCESSOR,
        "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,-sse4a",  # An Intel host could not run AMD's SSE4a.
        "NUMBA_CACHE_DIR": str(folder / "numba"),
        "OCL_ICD_VENDORS": str(vendors),
        "POCL_CACHE_DIR": str(folder / "pocl"),
    }


def _copy_driver(folder):
    """The wheel's files keep their relative places, because that is how the driver finds them."""
    for file in files("pocl-binary-distribution"):
        source, copy = Path(file.locate()), folder / file
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file.name.startswith("libpocl"):
            driver = shutil.copy(source, copy)
        else:
            copy.symlink_to(source.with_name(file.name.replace("avx512", "avx2")))
    _fix_processor_name(driver)
    return driver


def _fix_processor_name(driver):
    command = ["objdump", "--file-offsets", f"--disassemble={_GET_HOST_CPU_NAME}", driver]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    offset = re.search(rf"<{_GET_HOST_CPU_NAME}> \(File Offset: (\w+)\):", listing)[1]
    # lea rax, [rip + 6]; mov edx, length; ret. That returns the text after it, as a pointer and a length.
    code = b"\x48\x8d\x05\x06\x00\x00\x00\xba" + struct.pack("<I", len(PROCESSOR)) + b"\xc3"
    with open(driver, "r+b") as file:
        file.seek(int(offset, 16))
        file.write(code + PROCESSOR.encode() + b"\0")


def sample():
    """The quick tests' sample, every short row with a residual, and a case of each kind of window in each half type."""
    chosen = {case.id: case for case in [*residuals.short_rows(), *(case for case in CASES if case.id in SAMPLE)]}
    for case in CASES:
        if case.operator == LRN and case.dtype.itemsize == 2 and case.size > 1000:
            chosen.setdefault((case.dtype, case.attributes["type"]), case)
    return list(chosen.values())


def main(backend):
    found = adapter(f"{backend}:0")
    if backend == "opencl":
        assert found.details["driver"].startswith("3.0"), f"this is not the extra's driver: {found.details}"
    device = found.open()
    for case in sample():
        if device.is_host or case.dtype is not F64:
            hold_to(case, device)
            if not device.is_host:
                prove(device, kernel := lowered(case), device.compile(kernel).programs)
    device.close()


if __name__ == "__main__":
    main(sys.argv[1])
