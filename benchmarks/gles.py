"""GLES kernels against a copy of the same bytes on the device: `python -m benchmarks.gles`.

The copy is the fastest of glCopyBufferSubData, a shader that only copies and, where PyTorch sees the same GPU, CUDA's.
A kernel is timed from one buffer to another, and in place if it may be: the bytes read and written are the same.
Times are the wall clock's, over a burst of launches. An emulated device gets a smaller batch.
"""

import os
import time
from functools import partial
from importlib.util import find_spec

import numpy as np

from benchmarks.timing import interleave, print_table
from normserve.backends import discover
from normserve.operators import OPERATORS
from normserve.operators.accuracy import grade
from normserve.tensors import Descriptor, DType, Layout, raw_bytes

F32, F16, BF16 = DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16
NCHW, NHWC = Layout.NCHW, Layout.NHWC

BATCH_NORM = OPERATORS["batch_normalization"](epsilon=1e-5, activation="relu")
LRN = OPERATORS["local_response_normalization"](size=5, alpha=1, beta=0.75)
LAYER_NORM = OPERATORS["layer_normalization"](epsilon=1e-5)
INSTANCE_NORM = OPERATORS["instance_normalization"](epsilon=1e-5)
GROUP_NORM = OPERATORS["group_normalization"](epsilon=1e-5, groups=32)
PLANAR_LRN = OPERATORS["local_response_normalization"](size=3, alpha=1, beta=0.75, type="in_map_2d")

CASES = [
    ("batch norm + ReLU", BATCH_NORM, (128, 256, 56, 56), F32, NCHW),
    ("batch norm + ReLU", BATCH_NORM, (64, 256, 56, 56), F32, NCHW),
    ("batch norm + ReLU", BATCH_NORM, (128, 56, 56, 256), F32, NHWC),
    ("batch norm + ReLU", BATCH_NORM, (128, 256, 55, 55), F32, NCHW),
    ("batch norm + ReLU", BATCH_NORM, (128, 256, 56, 56), F16, NCHW),
    ("batch norm + ReLU", BATCH_NORM, (128, 256, 56, 56), BF16, NCHW),
    ("LRN 5", LRN, (128, 256, 56, 56), F32, NCHW),
    ("LRN 5", LRN, (64, 256, 56, 56), F32, NCHW),
    ("LRN 5", LRN, (128, 56, 56, 256), F32, NHWC),
    ("LRN 5", LRN, (128, 256, 55, 55), F32, NCHW),
    ("LRN 5, beta 0.6", LRN.replaced(beta=0.6), (128, 256, 56, 56), F32, NCHW),
    ("LRN 3×3", PLANAR_LRN, (128, 256, 56, 56), F32, NCHW),
    ("LRN 15×15", PLANAR_LRN.replaced(size=15), (128, 256, 56, 56), F32, NCHW),
    ("layer norm", LAYER_NORM, (65536, 768), F32, NCHW),
    ("layer norm", LAYER_NORM, (65536, 768), F16, NCHW),
    ("layer norm", LAYER_NORM, (1048576, 64), F32, NCHW),
    ("layer norm", LAYER_NORM, (8192, 8192), F32, NCHW),
    ("layer norm", LAYER_NORM, (65536, 767), F32, NCHW),
    ("layer norm", LAYER_NORM, (32, 2_000_000), F32, NCHW),
    ("instance norm", INSTANCE_NORM, (128, 256, 56, 56), F32, NCHW),
    ("instance norm", INSTANCE_NORM, (128, 56, 56, 256), F32, NHWC),
    ("group norm", GROUP_NORM, (64, 320, 64, 64), F32, NCHW),
    ("group norm", GROUP_NORM, (64, 64, 64, 320), F32, NHWC),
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
    from normserve.backends.gles.program import Program

    on_thread, most = device._context.call, device.limits.tile // 128 * 128 * 16
    program = on_thread(partial(Program, "the copy", COPY_SHADER))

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


def upload(device, array):
    buffer = device.allocate(array.nbytes)
    buffer.write(raw_bytes(array))
    return buffer


def measure(adapter, device, name, operator, shape, dtype, layout):
    batch, burst = (shape[0] // 32, 1) if adapter.emulated else (shape[0], 30)
    shape = (batch, *shape[1:])
    rng = np.random.default_rng(0)
    data = dtype.round(rng.standard_normal(shape, np.float32))
    length = shape[layout.channel_axis(len(shape))]
    parameters = {slot.name: rng.uniform(0.5, 2, length) for slot in operator.slots[1:]}
    tensors = {slot: Descriptor.of(value, layout) for slot, value in {"input": data, **parameters}.items()}
    table = operator.coefficients(parameters, dtype)
    source, target = upload(device, data), upload(device, data)
    table = None if table is None else upload(device, table)
    kernel = operator.lower(tensors)
    launch = device.compile(kernel)

    tables = [table] if table else []
    launch([source, *tables], [target])
    result = np.empty_like(data)
    target.read(raw_bytes(result))
    items = sorted({0, batch // 2, batch - 1})
    sample = {"input": data[items], **parameters}
    verdict = grade(result[items], operator.reference(sample, layout)["output"], operator.shift(sample, layout))
    if not verdict.passed:
        raise SystemExit(f"{name} at {shape} is wrong by {verdict.max_error:g}")

    ways = {"apart": source, "in place": target} if kernel.in_place else {"apart": source}
    kernels = {
        way: timed(partial(launch, [start, *tables], [target]), device.finish, burst) for way, start in ways.items()
    }
    copies = gl_copies(device, source, target, data.nbytes, burst) | cuda_copy(adapter, data.nbytes, burst)
    times = interleave(kernels | copies, seconds=0.2, min_rounds=3)
    fastest = min(times[copy] for copy in copies)
    shares = {way: f"{times[way]:.3g} ({fastest / times[way]:.0%})" for way in ways}
    case = name, "×".join(map(str, shape)), f"{dtype} {layout}" if len(shape) > 2 else dtype
    return *case, shares["apart"], shares.get("in place"), times["driver"], times["shader"], times.get("CUDA")


def main():
    adapter = discover("gles", os.cpu_count())[0]
    device = adapter.open()
    header = ["operator", "shape", "type", "two buffers", "in place", "driver copy", "shader copy", "CUDA copy"]
    title = f"GLES on {adapter.name}, ms (share of the fastest copy's speed)"
    print_table(title, header, (measure(adapter, device, *case) for case in CASES))
    device.close()


if __name__ == "__main__":
    main()
