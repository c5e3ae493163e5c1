"""Print every table. Each benchmark has a process to itself, and leaves out what this machine lacks."""

import subprocess
import sys

ALL = [
    "cpu",
    "gpu",
    "gles",
    "pool",
    "in_process",
    "http",
    "workers",
    "load",
    "fold",
    "fold_published",
    "float16",
    "check",
]

failed = [name for name in sys.argv[1:] or ALL if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])]
sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)
