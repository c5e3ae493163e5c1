"""What `normserve check` says of other libraries' kernels, and the independent confirmation of each adverse verdict."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from normserve.check import check
from normserve.check.conventions import MEMORY_CONVENTIONS, Convention
from normserve.errors import Invalid

FOLDER = Path(__file__).with_name("libraries")
NORMS = ("layer", "rms", "l2", "batch", "instance", "group", "local_response")
DTYPES = ("float32", "float16", "bfloat16")
NHWC = {"layout": "NHWC"}
# Each is the operator and its options, by the heading of its column.
COLUMNS = {norm: (f"{norm}_normalization", {}) for norm in NORMS} | {
    "group, channels last": ("group_normalization", NHWC),
    "instance, channels last": ("instance_normalization", NHWC),
    "image": ("image_normalization", {"dtype": "uint8", **NHWC, "output_layout": "NCHW", "rescale": 1 / 255}),
}
CHANNELS_LAST = ("layer", "rms", "group, channels last", "instance, channels last")
COPIED = {"without": [*MEMORY_CONVENTIONS]}
"""For a library whose wrapper copies the arrays, so that their place in memory never reaches the kernel."""


@dataclass(frozen=True)
class Library:
    title: str
    kernels: str
    """The start of its kernels' names, which end with the operator."""
    norms: tuple[str, ...]
    options: dict = field(default_factory=dict)

    def report(self, norm, **options):
        """None if the library has no kernel for this dtype."""
        operator, own = COLUMNS[norm]
        if norm == "l2" and self.kernels.startswith("onnx"):
            own = {"epsilon": 0}  # ONNX defines its L2 norm with no epsilon.
        try:
            return check(operator, f"{FOLDER / self.kernels}{operator}", **self.options | own | options)
        except Invalid as error:
            if error.problems[0].code != "no_case_ran":
                raise
            return None


def installed(distribution):
    try:
        return version(distribution).partition("+")[0]
    except PackageNotFoundError:
        return None


def liger():
    """On a GPU if there is one. Triton's interpreter takes one row at a time, so it gets fewer of them."""
    if not (release := installed("liger-kernel")):
        return
    cuda = import_module("torch").cuda
    where, options = "Triton's interpreter", {"arrays": "torch", "max_rows": 512}
    if cuda.is_available():
        where, options = cuda.get_device_name(), {"arrays": "torch:cuda", "timeout": 120}
    for dtype in DTYPES:
        shared = options | {"dtype": dtype, "max_width": 65536}
        yield Library(f"Liger-Kernel {release} on {where}, {dtype}", "liger.py:", ("layer", "rms"), shared)


def libraries():
    for dtype in DTYPES if (release := installed("torch")) else ():
        options = {"arrays": "torch", "dtype": dtype}
        yield Library(f"PyTorch {release}, {dtype}", "pytorch.py:", (*NORMS, "group, channels last"), options)
    for title, distribution, kernels, norms in (
        ("ONNX Runtime", "onnxruntime", "onnx_runners.py:onnxruntime.", NORMS),
        ("OpenVINO", "openvino", "onnx_runners.py:openvino.", NORMS),
        ("OpenCV", "opencv-python-headless", "onnx_runners.py:opencv.", (*NORMS, "image")),
        ("MLX", "mlx", "apple_mlx.py:", CHANNELS_LAST),
        ("flax", "flax", "flax_linen.py:", CHANNELS_LAST),
    ):
        if release := installed(distribution):
            yield Library(f"{title} {release}", kernels, norms, COPIED)
    if "GGML_LIBRARIES" in os.environ:
        release = import_module("benchmarks.libraries.ggml").VERSION
        yield Library(f"ggml {release}", "ggml.py:", ("layer", "rms", "l2", "group"))
    yield from liger()


def verdict(report):
    if report is None or report.verdict == "right":
        return "right" if report else "not implemented"
    return f"**{report.verdict}**: " + (", ".join(f"`{hint['code']}`" for hint in report.hints) or report.summary)


def convention_cell(convention, reports):
    """`reports` has, for each norm, the reports without and with the conventions."""
    tested = {norm: report for norm, (_, report) in reports.items() if convention not in report.not_tested}
    if any(plain.verdict == "wrong" for plain, _ in reports.values()) or not tested:
        return ""
    failing = [norm for norm, report in tested.items() if convention in report.summary]
    return f"**wrong**: {', '.join(failing)}" if failing else "right"


def rows(library):
    """The library's row in the table of verdicts, and in the table of conventions."""
    plain = {norm: library.report(norm) for norm in library.norms}
    reports = {norm: (plain[norm], library.report(norm, with_="conventions")) for norm in ("layer", "rms")}
    conventions = {each.value: convention_cell(each, reports) for each in Convention}
    if library.options.get("dtype", "float32") == "float32":
        del conventions[Convention.FLOAT32_PARAMETERS]
    return {norm: verdict(report) for norm, report in plain.items()}, conventions


def print_table(columns, cells_by_library):
    columns = [column for column in columns if any(column in cells for cells in cells_by_library.values())]
    print("| Library |", " | ".join(columns), "|\n" + "|---" * (1 + len(columns)) + "|")
    for title, cells in cells_by_library.items():
        print(f"| {title} |", " | ".join(cells.get(column, "") for column in columns), "|")
    print(flush=True)


def main():
    """A word on the command line chooses the libraries whose titles have it, and skips the confirmations."""
    chosen = [each for each in libraries() if all(word in each.title for word in sys.argv[1:])]
    with ThreadPoolExecutor(max(os.cpu_count() // 4, 1)) as pool:
        results = dict(zip((each.title for each in chosen), pool.map(rows, chosen), strict=True))
    print_table(COLUMNS, {title: verdicts for title, (verdicts, _) in results.items()})
    print_table(list(Convention), {title: conventions for title, (_, conventions) in results.items()})
    return 0 if sys.argv[1:] else subprocess.call([sys.executable, FOLDER / "confirm.py"])


if __name__ == "__main__":
    sys.exit(main())
