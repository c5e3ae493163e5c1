"""Runs a float16 model on a runtime that really computes in float16. It shares no code with the product."""

import functools
import importlib
import os

import pytest

from tests.models.onnx.models import onnxruntime

PLUGINS = {"webgpu": "onnxruntime_ep_webgpu", "qnn": "onnxruntime_qnn"}


@functools.cache
def provider(runtime):
    """The runtime's first device and its options, or None if it is not installed or has no device."""
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    try:
        plugin = importlib.import_module(PLUGINS[runtime])
    except ImportError:
        return None

    def devices():
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]

    if not devices():
        onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    options = {}
    if runtime == "qnn":  # a Snapdragon 8 Gen 3
        options = {"backend_path": plugin.get_qnn_htp_path(), "htp_arch": "75", "soc_model": "57"}
        options["enable_htp_fp16_precision"] = "1"
    return (devices()[:1], options) if devices() else None


def needs(runtime):
    """Skips the test if the runtime is absent, or fails it if REQUIRE_TARGETS names that one."""
    if provider(runtime) is None:
        required = runtime in os.environ.get("REQUIRE_TARGETS", "").split(",")
        (pytest.fail if required else pytest.skip)(f"needs the extra {runtime}, and a device or an emulator for it")


def on(runtime, model):
    """A function that runs the model. It is an error if a node would run on the CPU, in float32."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_provider_for_devices(*provider(runtime))
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    return lambda **feed: session.run(None, {name: array.astype("float16") for name, array in feed.items()})
