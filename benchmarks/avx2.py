"""Holds normserve, the baseline loop and the peers to AVX2, as on a processor without AVX-512.

ONNX Runtime has no such setting, so it keeps the widest instructions that the processor has.
"""

import os
import sys

from normserve.backends.cpu import processor

SETTINGS = {
    # The kernels choose their prefetches and stores by the processor's maker, so that stays the same.
    "NUMBA_CPU_NAME": "znver3" if processor.NAME.startswith("znver") else "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # OpenVINO's kernels, and those that PyTorch takes from oneDNN
    "ATEN_CPU_CAPABILITY": "avx2",  # PyTorch's own kernels
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX512-CLX",
    "OPENCV_IPP": "avx2",
}


def hold_to_avx2():
    """Starts this command again with the settings, unless it has them. Each library reads its own as it is loaded."""
    if not processor.VECTORS.startswith(("AVX2", "AVX-512")):
        sys.exit(f"--avx2 needs a processor with AVX2, and this one has {processor.VECTORS}.")
    if not SETTINGS.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | SETTINGS)
