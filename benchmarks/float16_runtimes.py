"""Measures an ONNX model on a runtime that really computes in float16. It shares no code with normserve.

python -m benchmarks.float16_runtimes webgpu|qnn FLOAT32.onnx FLOAT16.onnx SAMPLE.npz ...

For each sample it prints the worst row's relative error of the first output, against the first model on the CPU.
"""

import functools
import importlib
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")

import numpy as np
import onnx
import onnxruntime

PLUGINS = {"webgpu": "onnxruntime_ep_webgpu", "qnn": "onnxruntime_qnn"}


@functools.cache
def provider(runtime):
    """The runtime's device, which is an emulator if this machine has no other, and its options."""
    plugin = importlib.import_module(PLUGINS[runtime])
    onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    if runtime == "webgpu":
        return devices[:1], {}
    htp = {"backend_path": plugin.get_qnn_htp_path(), "htp_arch": "75", "soc_model": "57"}
    return devices[:1], htp | {"enable_htp_fp16_precision": "1"}


def run(runtime, path, feed, fall_back=True):
    """The model's first output, on `runtime` or on the "cpu". Without `fall_back`, a node on the CPU is an error."""
    model, options = onnx.load(path), onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if runtime == "cpu":  # At level 4, the CPU would round a quantized layer's input to int8.
        for attribute in (each for node in model.graph.node for each in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 1
    else:
        options.add_provider_for_devices(*provider(runtime))
        options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not fall_back)))
    typed = {}
    for given in model.graph.input:
        kind = given.type.tensor_type
        typed[given.name] = feed[given.name].astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        for dim, size in zip(kind.shape.dim, feed[given.name].shape, strict=True) if runtime == "qnn" else ():
            dim.dim_value = size  # An NPU takes only fixed shapes.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    return session.run(None, typed)[0].astype(np.float64)


def worst_row(actual, expected):
    error = np.max(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
    return float(error) if np.isfinite(error) else np.inf


if __name__ == "__main__":
    name, original, converted, *samples = sys.argv[1:]
    for sample in map(Path, samples):
        inputs = dict(np.load(sample))
        print(f"{sample.name}: {worst_row(run(name, converted, inputs), run('cpu', original, inputs)):.3g}")
