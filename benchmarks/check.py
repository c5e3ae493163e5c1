"""What `normserve check` says of other libraries' kernels, and the independent confirmation of each adverse verdict."""

import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from normserve.check import check
from normserve.errors import Invalid

FOLDER = Path(__file__).with_name("libraries")
NORMS = ("layer", "rms", "l2", "batch", "instance", "group", "local_response")
ROWS = {norm: (f"{norm}_normalization", {}) for norm in NORMS}
TORCH_ROWS = ROWS | {"group, channels last": ("group_normalization", {"layout": "NHWC"})}
# ONNX defines its L2 norm with no epsilon.
ONNX_ROWS = ROWS | {"l2": ("l2_normalization", {"epsilon": 0})}
CAMERA = {"dtype": "uint8", "layout": "NHWC", "output_layout": "NCHW", "rescale": 1 / 255}
OPENCV_ROWS = ONNX_ROWS | {"image": ("image_normalization", CAMERA)}

# Each is a distribution, the start of its kernels' names, its rows, and the options of them all.
COLUMNS = {
    **{
        f"PyTorch {{}}, {dtype}": ("torch", "pytorch.py:", TORCH_ROWS, {"arrays": "torch", "dtype": dtype})
        for dtype in ("float32", "float16", "bfloat16")
    },
    "ONNX Runtime {}": ("onnxruntime", "onnx_runners.py:onnxruntime.", ONNX_ROWS, {}),
    "OpenVINO {}": ("openvino", "onnx_runners.py:openvino.", ONNX_ROWS, {}),
    "OpenCV {}": ("opencv-python-headless", "onnx_runners.py:opencv.", OPENCV_ROWS, {}),
}


def verdict(operator, kernel, options):
    try:
        report = check(operator, kernel, **options)
    except Invalid as error:
        if error.problems[0].code != "no_case_ran":
            raise
        return "not implemented"
    if report.verdict == "right":
        return "right"
    return f"**{report.verdict}**: " + (", ".join(f"`{hint['code']}`" for hint in report.hints) or report.summary)


def main():
    table = {}
    for heading, (distribution, prefix, rows, shared) in COLUMNS.items():
        try:
            heading = heading.format(version(distribution).partition("+")[0])
        except PackageNotFoundError:
            continue
        table[heading] = {
            row: verdict(operator, f"{FOLDER / prefix}{operator}", options | shared)
            for row, (operator, options) in rows.items()
        }
    print("| Norm |", " | ".join(table), "|\n" + "|---" * (1 + len(table)) + "|")
    for row in TORCH_ROWS | OPENCV_ROWS:
        print(f"| {row} |", " | ".join(column.get(row, "") for column in table.values()), "|")
    print(flush=True)
    return subprocess.call([sys.executable, FOLDER / "confirm.py"])


if __name__ == "__main__":
    sys.exit(main())
