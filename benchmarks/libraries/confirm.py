"""Shows each fault that `normserve check` reports of these libraries, with nothing of normserve.

Each function gives the largest error of a library's result, against the formula in float64 by default.
"""

import contextlib
import os
import sys
from functools import partial

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # Without this package, OpenVINO uses a stub that sends nothing.

NOISE = np.random.default_rng(0).normal(size=(1, 1, 1, 1024)).astype(np.float32)


def model(node):
    """A model of one node, which reads x, and may read a gamma of 1, a beta of 0, and a row of ones."""
    import onnx.parser

    constants = "float[1] gamma = {1}, float[1] beta = {0}, float[1024] ones = {" + ",".join("1" * 1024) + "}"
    graph = f"g (float[1,1,1,1024] x) => (float[1,1,1,1024] y) <{constants}>"
    text = f'<ir_version: 10, opset_import: ["": 21]> {graph} {{ y = {node} }}'
    return onnx.parser.parse_model(text).SerializeToString()


def onnxruntime(node, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model(node), options).run(None, {"x": x})[0]


def openvino(node, x):
    import openvino

    core = openvino.Core()
    return core.compile_model(core.read_model(model(node)), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]


def opencv(node, x):
    import cv2

    net = cv2.dnn.readNetFromONNX(np.frombuffer(model(node), np.uint8))
    net.setInput(x)
    return net.forward()


def standardized(x):
    x = np.asarray(x, np.float64)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def large_mean(library, node, mean):
    x = NOISE + np.float32(mean)
    return np.abs(library(node, x) - standardized(x)).max()


def short_vectors(library, size):
    x = NOISE * np.float32(size)
    exact = x / np.linalg.norm(x.astype(np.float64), axis=3, keepdims=True)
    return np.abs(library("LpNormalization <p = 2, axis = 3> (x)", x) - exact).max()


def lrn(library, bias):
    exact = NOISE / (bias + NOISE.astype(np.float64) ** 2) ** 0.75
    return np.abs(library(f"LRN <size = 1, alpha = 1.0, beta = 0.75, bias = {bias}> (x)", NOISE) - exact).max()


def pytorch_group(dtype, mean):
    import torch

    x = (torch.randn(2, 32, 64, 64, generator=torch.manual_seed(0)) + mean).to(getattr(torch, dtype))
    y = torch.nn.functional.group_norm(x.contiguous(memory_format=torch.channels_last), 8)
    return np.abs(y.double().numpy().reshape(16, -1) - standardized(x.double().numpy().reshape(16, -1))).max()


def pytorch_instance(dtype, mean):
    import torch

    x = (torch.from_numpy(NOISE) + mean).to(getattr(torch, dtype))
    return np.abs(torch.nn.functional.instance_norm(x).double().numpy() - standardized(x.double().numpy())).max()


def mlx_group(pytorch_compatible):
    import mlx.core as mx
    from mlx import nn

    x = NOISE.reshape(1, 256, 4) + np.float32([0, 0, 3, 3])
    y = np.array(nn.GroupNorm(2, 4, pytorch_compatible=pytorch_compatible)(mx.array(x)))
    return np.abs(y[0].T.reshape(2, -1) - standardized(x[0].T.reshape(2, -1))).max()


def flax(name, x, **settings):
    import jax
    from flax import linen

    layer = getattr(linen, name)(epsilon=1e-5, **settings)
    return np.array(jax.jit(layer.apply)(layer.init(jax.random.key(0), x), x))


def flax_large_mean(name, shape, mean, **settings):
    x = NOISE + np.float32(mean)
    return np.abs(flax(name, x.reshape(shape), **settings).reshape(x.shape) - standardized(x)).max()


def flax_alone(name, rows):
    """Against the result for the same rows in a batch of 16."""
    x = NOISE.reshape(-1, 8)[:16]
    parts = [flax(name, x[start : start + rows]) for start in range(0, 16, rows)]
    return np.abs(np.concatenate(parts) - flax(name, x)).max()


def liger_interpreted(norm, dtype):
    """In units of the last place, of which rounding loses half at most."""
    os.environ["TRITON_INTERPRET"] = "1"
    import torch
    import triton.language as tl
    from triton.language.extra import libdevice

    libdevice.rsqrt = lambda x: tl.rsqrt(x)  # The interpreter lacks NVIDIA's math library.
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    x = torch.from_numpy(NOISE).to(getattr(torch, dtype))
    ones, wide = torch.ones_like(x.ravel()), x.double().numpy()
    if norm == "layer":
        y, exact = LigerLayerNormFunction.apply(x, ones, 0 * ones, 1e-5), standardized(wide)
    else:
        y, exact = LigerRMSNormFunction.apply(x, ones, 1e-5), wide / np.sqrt(np.mean(wide**2) + 1e-5)
    last_place = np.ldexp(torch.finfo(x.dtype).eps, np.frexp(exact)[1] - 1)
    return (np.abs(y.double().numpy() - exact) / last_place).max()


GROUP, INSTANCE = "GroupNormalization <num_groups = 1> (x, gamma, beta)", "InstanceNormalization (x, gamma, beta)"
LAYER = "LayerNormalization (x, ones)"
# Each has a setting at which the library is right, as a control, and one at which it is not.
FAULTS = {
    "PyTorch, channels-last group norm, float32": (partial(pytorch_group, "float32"), "mean", 0, 1000),
    "PyTorch, channels-last group norm, float16": (partial(pytorch_group, "float16"), "mean", 0, 1000),
    "PyTorch, channels-last group norm, bfloat16": (partial(pytorch_group, "bfloat16"), "mean", 0, 200),
    "PyTorch, instance norm, float16": (partial(pytorch_instance, "float16"), "mean", 0, 1000.2),
    "PyTorch, instance norm, bfloat16": (partial(pytorch_instance, "bfloat16"), "mean", 0, 100.2),
    "ONNX Runtime, group norm": (partial(large_mean, onnxruntime, GROUP), "mean", 0, 1000),
    "OpenVINO, L2 norm": (partial(short_vectors, openvino), "deviation", 1, 1e-5),
    "OpenVINO, LRN": (partial(lrn, openvino), "kappa", 1.0, 0.5),
    "OpenCV, layer norm": (partial(large_mean, opencv, LAYER), "mean", 0, 1000),
    "OpenCV, instance norm": (partial(large_mean, opencv, INSTANCE), "mean", 0, 10_000),
    "OpenCV, group norm": (partial(large_mean, opencv, GROUP), "mean", 0, 10_000),
    "OpenCV, L2 norm": (partial(short_vectors, opencv), "deviation", 1, 1e-9),
    "MLX, group norm": (mlx_group, "pytorch_compatible", True, False),
    "flax, layer norm": (partial(flax_large_mean, "LayerNorm", (1, -1)), "mean", 0, 1000),
    "flax, instance norm": (partial(flax_large_mean, "InstanceNorm", (1, -1, 1)), "mean", 0, 1000),
    "flax, group norm": (partial(flax_large_mean, "GroupNorm", (1, -1, 2), num_groups=1), "mean", 0, 1000),
    **{
        f"flax, {norm} norm, against a batch of 16": (partial(flax_alone, name), "batch size", 16, 1)
        for norm, name in (("layer", "LayerNorm"), ("RMS", "RMSNorm"))
    },
    **{
        f"Liger-Kernel on the interpreter, {norm} norm, in units of the last place": (
            *(partial(liger_interpreted, norm), "dtype"),
            *("float16", "bfloat16"),
        )
        for norm in ("layer", "RMS")
    },
}

if __name__ == "__main__":
    print("| Noise through | Largest error, as a control | Largest error |\n|---|---|---|")
    for name, (measure, setting, *values) in FAULTS.items():
        with contextlib.suppress(ModuleNotFoundError):
            texts = [str(each) if isinstance(each, str | bool) else f"{each:,g}" for each in values]
            errors = [float(f"{measure(each):.2g}") for each in values]
            cells = (f"{error:,g} at {setting} {text}" for error, text in zip(errors, texts, strict=True))
            print(f"| {name} |", " | ".join(cells), "|")
