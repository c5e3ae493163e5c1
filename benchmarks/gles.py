"""GLES kernels against a copy of the same bytes on the device: `python -m benchmarks.gles`.

The copy is the fastest of glCopyBufferSubData, a shader that only copies and, where PyTorch sees the same GPU, CUDA's.
A kernel is timed from one buffer to another, and in place if it may be: the bytes read and written are the same.
Times are the wall clock's, over a burst of launches. An emulated device gets a smaller batch.
"""

import os
import time
from functools import partial
from importlib.util import find_spec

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
    Loaded,
    cases,
)
from benchmarks.timing import interleave, print_table
from normserve.backends import discover
from normserve.operators import OPERATORS
from normserve.tensors import Layout

LRN = OPERATORS["local_response_normalization"](size=5, alpha=1, beta=0.75)
PLANAR_LRN = OPERATORS["local_response_normalization"](size=3, alpha=1, beta=0.75, type="in_map_2d")

CASES = [
    *cases("batch norm + ReLU", BATCH_NORM, [RESNET], [F32, F16, BF16]),
    *cases("batch norm + ReLU", BATCH_NORM, [(64, *RESNET[1:]), ALEXNET], [F32]),
    Case("batch norm + ReLU", BATCH_NORM, RESNET, F32, NHWC),
    *cases("LRN 5", LRN, [RESNET, ALEXNET], [F32], Layout),
    Case("LRN 3×3", PLANAR_LRN, RESNET),
    Case("LRN 15×15", PLANAR_LRN.replaced(size=15), RESNET),
    *cases("layer", LAYER, [(65536, 768)]),
    *cases("layer", LAYER, [(2**20, 64), (8192, 8192), (65536, 767), (32, 2_000_000)], [F32]),
    *cases("instance", INSTANCE, [RESNET], [F32], Layout),
    *cases("group, 32", GROUP, [(64, 320, 64, 64)], [F32], Layout),
    *SECTIONS["images"],
    *(case.with_batch(1024) for case in SECTIONS["images"]),  # At 128, a launch takes the host longer than the GPU.
    *SECTIONS["residuals"],
    *SECTIONS["int8"],
]

COPY_SHADER = """#version 310 es
layout(local_size_x = 128) in;
layout(std430, binding = 0) readonly buffer Source { uvec4 source[]; };
layout(std430, binding = 1) writeonly buffer Target { uvec4 target[]; };
void main() {
    int i = int(gl_GlobalInvocationID.x);
    if (i < source.length()) target[i] = source[i];
}"""


def timed(launch, finish, burst):
    def call():
        finish()
        start = time.perf_counter()
        for _ in range(burst):
            launch()
        finish()
        return (time.perf_counter() - start) * 1e3 / burst

    return call


def cuda_copy(adapter, nbytes, burst):
    if adapter.emulated or not find_spec("torch"):
        return {}
    import torch

    if not torch.cuda.is_available() or torch.cuda.get_device_name() not in adapter.name:
        return {}
    source = torch.randint(256, (nbytes,), dtype=torch.uint8, device="cuda")
    return {"CUDA": timed(partial(torch.empty_like(source).copy_, source), torch.cuda.synchronize, burst)}


def gl_copies(device, source, target, nbytes, burst):
    from OpenGL import GLES3 as gl

    from normserve.backends.gles.buffers import copy
    from normserve.backends.gles.program import ShaderProgram

    on_thread, most = device._context.call, device.limits.tile // 128 * 128 * 16
    program = on_thread(partial(ShaderProgram, "the copy", COPY_SHADER))

    def by_shader():
        for offset in range(0, nbytes, most):
            length = min(most, nbytes - offset)
            for binding, buffer in enumerate((source, target)):
                gl.glBindBufferRange(gl.GL_SHADER_STORAGE_BUFFER, binding, buffer.block.name, offset, length)
            program.dispatch(-(-length // (128 * 16)), {})
        gl.glFlush()

    by_driver = partial(copy, source.block, 0, target.block, 0, nbytes)
    return {
        "driver": timed(partial(on_thread, by_driver), device.finish, min(burst, 5)),
        "shader": timed(partial(on_thread, by_shader), device.finish, burst),
    }


def measure(adapter, device, case):
    case, burst = (case.with_batch(case.logical[0] // 32), 1) if adapter.emulated else (case, 30)
    with Loaded(device, case) as loaded:
        inputs, outputs, nbytes = loaded.inputs, loaded.outputs, loaded.copy_bytes
        ways = {"apart": inputs}
        if loaded.kernel.may_overwrite(0):
            ways["in place"] = [*outputs, *inputs[len(outputs) :]]
        kernels = {
            way: timed(partial(loaded.launch, each, outputs), device.finish, burst) for way, each in ways.items()
        }
        copies = gl_copies(device, loaded.copy_source, loaded.copy_target, nbytes, burst)
        copies |= cuda_copy(adapter, nbytes, burst)
        times = interleave(kernels | copies, seconds=0.2, min_rounds=3)
    fastest = min(times[copy] for copy in copies)
    shares = {way: f"{times[way]:.3g} ({fastest / times[way]:.0%})" for way in ways}
    return *case.cells, shares["apart"], shares.get("in place"), times["driver"], times["shader"], times.get("CUDA")


def main():
    adapter = discover("gles", os.cpu_count())[0]
    device = adapter.open()
    header = ["work", "shape", "input", "two buffers", "in place", "driver copy", "shader copy", "CUDA copy"]
    title = f"GLES on {adapter.name}, ms (share of the fastest copy's speed)"
    print_table(title, header, (measure(adapter, device, case) for case in CASES))
    device.close()


if __name__ == "__main__":
    main()
