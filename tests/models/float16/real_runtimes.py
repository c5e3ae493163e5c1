"""Runs a float16 model on a runtime that really computes in float16. It shares no code with the product."""

import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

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


def is_present(runtime):
    return provider(runtime) is not None


@functools.cache
def runtime_process():
    """The runtimes get a process of their own.

    Other tests load the system's Mesa for GLES, and a newer Vulkan driver cannot be loaded beside its libraries.
    """
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def needs(runtime):
    """Skips the test if the runtime is absent, or fails it if REQUIRE_TARGETS names that one."""
    if not runtime_process().submit(is_present, runtime).result():
        required = runtime in os.environ.get("REQUIRE_TARGETS", "").split(",")
        (pytest.fail if required else pytest.skip)(f"needs the extra {runtime}, and a device or an emulator for it")


@functools.lru_cache(maxsize=1)
def session(runtime, model):
    # While one session lives, WebGPU gives the next its shaders, even an instance norm's with another epsilon.
    session.cache_clear()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_provider_for_devices(*provider(runtime))
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def run(runtime, model, feed):
    return session(runtime, model).run(None, {name: array.astype("float16") for name, array in feed.items()})


def on(runtime, model):
    """A function that runs the model. It is an error if a node would run on the CPU, in float32."""
    serialized = model.SerializeToString()
    return lambda **feed: runtime_process().submit(run, runtime, serialized, feed).result()
