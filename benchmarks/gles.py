"""`Client.run` on the first GLES device: the whole call, and the `kernel` stage of its `timing`.

GLES takes only arrays in the host's memory, so each call uploads and downloads. The kernel stage is one launch and
the wait for it, on a GPU that was idle. An emulated device gets a smaller batch.
"""

import time
from statistics import median

from benchmarks.gpu_cases import (
    ALEXNET,
    BATCH_NORM,
    BF16,
    F16,
    F32,
    GROUP,
    INSTANCE,
    LAYER,
    NHWC,
    RESNET,
    SECTIONS,
    Case,
    cases,
)
from benchmarks.timing import print_table
from normserve.client import Client
from normserve.operators import OPERATORS
from normserve.tensors import Layout

LRN = OPERATORS["local_response_normalization"](size=5, alpha=1, beta=0.75)
PLANAR_LRN = OPERATORS["local_response_normalization"](size=3, alpha=1, beta=0.75, type="in_map_2d")
CALLS = 3

CASES = [
    *cases("batch norm + ReLU", BATCH_NORM, [RESNET], [F32, F16, BF16]),
    Case("batch norm + ReLU", BATCH_NORM, RESNET, F32, NHWC),
    *cases("LRN 5", LRN, [ALEXNET], [F32], Layout),
    Case("LRN 3×3", PLANAR_LRN, RESNET),
    *cases("layer", LAYER, [(65536, 768), (2**20, 64), (8192, 8192), (32, 2_000_000)], [F32]),
    *cases("instance", INSTANCE, [RESNET], [F32], Layout),
    *cases("group, 32", GROUP, [(64, 320, 64, 64)], [F32], Layout),
    *(case.with_batch(1024) for case in SECTIONS["images"]),
    *(case.with_batch(16384) for case in SECTIONS["residuals"][:2]),
    *SECTIONS["int8"],
]


def measure(client, device, case):
    case = case.with_batch(max(1, case.logical[0] // 64)) if device["emulated"] else case
    plan, streamed = case.configure(client, device["id"]), case.streamed
    case.check(streamed, client.run(plan, streamed))
    calls, kernels = [], []
    for _ in range(CALLS):
        start = time.perf_counter()
        kernels.append(client.run(plan, streamed).timing["kernel"])
        calls.append((time.perf_counter() - start) * 1e3)
    return *case.cells, median(calls), median(kernels)


def main():
    with Client.in_process(backends="cpu,gles", request_seconds=300, memory_budget="16GiB") as client:
        if not (listed := [device for device in client.devices() if device["backend"] == "gles"]):
            return print("\nGLES lists no device, so its table is left out.")
        header = ["work", "shape", "input", "the call, ms", "its kernel stage, ms"]
        print_table(f"GLES on {listed[0]['name']}", header, (measure(client, listed[0], case) for case in CASES))


if __name__ == "__main__":
    main()
