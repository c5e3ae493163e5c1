"""Runs models on a target: an execution provider of ONNX Runtime, on this machine's GPU or NPU or on its emulator.

A provider may crash or hang, so each target runs in its own child process, and the job continues if that process fails.
"""

import ctypes
import importlib
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple, Self

import numpy as np
import onnx

from normserve import child
from normserve.errors import Invalid, quoted
from normserve.models.accuracy import RunOutputs
from normserve.models.onnx.runtime import Feed, OrtRunner, Provider, RunnableModel, Unrunnable
from normserve.pipeline.options import option

_CPU = "CPUExecutionProvider"
_MAX_START_SECONDS = 120
_SET_PARENT_DEATH_SIGNAL = 1
_PLUGINS = {"webgpu": "onnxruntime_ep_webgpu", "qnn": "onnxruntime_qnn"}
"""The module that each of our extras installs."""
_ENVIRONMENT = {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
"""Without this, the WebGPU provider lists no device on a machine that has no GPU."""
_HTP_EMULATOR = {"htp_arch": "75", "soc_model": "57", "enable_htp_fp16_precision": "1"}
"""The chip that Qualcomm's HTP emulator imitates, which is the Snapdragon 8 Gen 3. The emulator requires this setting.
"""


class TargetDevice(NamedTuple):
    version: str
    description: str
    emulated: bool | None
    """None for a provider that does not say where it runs."""


class TargetRun(NamedTuple):
    outputs: list[RunOutputs]
    """One entry for each feed."""
    cpu_nodes: list[tuple[str, str]]
    """The name and the operator of each node that fell back to the CPU."""


@dataclass
class Target:
    """A target that is open for a job. Entering it raises Invalid if this machine lacks the target."""

    name: str
    options: Mapping[str, str]
    seconds: float
    """The time that is left for all of its runs together."""
    device: TargetDevice | None = None
    _process: child.ChildProcess | None = None
    _ended: str | None = None
    """Why no more runs are tried."""

    @property
    def needs_fixed_shapes(self) -> bool:
        return self.name == "qnn"

    def __enter__(self) -> Self:
        try:
            self._start()
        except Unrunnable as reason:
            self._ended = str(reason)
        except Invalid as error:
            self.__exit__()
            raise Invalid.at("target", "target_missing", f"{option('target')} {self.name}: {error.detail}") from None
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.close()

    def run(self, model: RunnableModel, feeds: Sequence[Feed]) -> TargetRun:
        """Loads the model and runs it on each feed. Raises Unrunnable if the provider refuses, crashes or hangs."""
        if self._ended:
            raise Unrunnable(self._ended)
        if self._process is None or self._process.closed:
            self._start()
        assert self._process is not None
        self._process.send((model, feeds))
        if isinstance(answer := self._receive(self.seconds), str):
            raise Unrunnable(answer)
        return answer

    def _start(self) -> None:
        environment = {key: value for key, value in _ENVIRONMENT.items() if key not in os.environ}
        work = partial(_serve, self.name, self.options)
        self._process = child.ChildProcess(work, environment=environment, quiet=True)
        self.device = self._receive(min(self.seconds, _MAX_START_SECONDS))

    def _receive(self, seconds: float) -> Any:
        assert self._process is not None
        start = time.monotonic()
        try:
            return self._process.receive(seconds)
        except child.OutOfTime:
            self._ended = "it hung, or is too slow to finish within the job's time limit"
            raise Unrunnable(self._ended) from None
        except child.Stopped as stopped:
            self._process.close()
            last_words = self._process.last_output().rpartition("\n")[2]
            raise Unrunnable(
                f"it {stopped}" + f"; its last words were {quoted(last_words, 200)}" * bool(last_words)
            ) from None
        finally:
            self.seconds -= time.monotonic() - start


def _serve(name: str, options: Mapping[str, str], parent: child.Channel) -> None:
    """The main loop of the target's process.

    It first sends a description of the device. It then answers each request with a TargetRun, or with the reason why
    the model could not run.
    """
    if sys.platform == "linux":  # A provider that hangs may hold the GIL, and then nothing notices that the job ended.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    provider_name, provider, device = _find(name, options)
    _try_out(name, provider_name, provider)
    parent.send(device)
    while True:
        try:
            parent.send(_run(provider, *parent.receive()))
        except Unrunnable as reason:
            parent.send(str(reason))


def _find(name: str, given: Mapping[str, str]) -> tuple[str, Provider, TargetDevice]:
    import onnxruntime

    if not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"):
        raise Invalid("this ONNX Runtime cannot say which nodes fall back to the CPU; install version 1.24 or later")
    onnxruntime.set_default_logger_severity(4)
    plugin = None
    with suppress(KeyError, ImportError):
        plugin = importlib.import_module(_PLUGINS[name])
        try:
            onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
        except Exception as error:  # ONNX Runtime's errors have no other common base class.
            raise Invalid(f"its library does not load: {quoted(error, 300)}") from None
    available = {each.removesuffix("ExecutionProvider").lower(): each for each in onnxruntime.get_available_providers()}
    if plugin is None and name not in available:
        if name in _PLUGINS:
            raise Invalid(f'it is not installed; install the extra with pip install ".[{name}]"')
        others = ", ".join(sorted({*available, *_PLUGINS} - {"azure", "cpu"}))
        raise Invalid(f"this ONNX Runtime has no such provider; install a build that has it, or choose from {others}")

    provider_name = plugin.get_ep_name() if plugin else available[name]
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == provider_name]
    devices.sort(key=lambda each: ("NPU", "GPU", "CPU").index(each.device.type.name))
    if plugin and not devices:
        raise Invalid(f"its provider finds no device on this machine{_driver_advice(name)}")
    device = TargetDevice(onnxruntime.__version__, "the provider's default device", None)
    if devices:
        hardware, metadata = devices[0].device, devices[0].ep_metadata
        emulated = bool(plugin) and hardware.type.name == "CPU"
        described = hardware.metadata.get("Description") or f"{hardware.vendor} {hardware.type.name}".strip()
        number = metadata.get("version") or (version(_PLUGINS[name]) if plugin else device.version)
        device = TargetDevice(number, f"an emulator on the {described}" if emulated else described, emulated)
    options = dict(given)
    if name == "qnn":
        options = (_HTP_EMULATOR if device.emulated else {}) | options
        if {"backend_path", "backend_type"}.isdisjoint(given):  # QNN refuses to be given both.
            options |= {"backend_path": plugin.get_qnn_htp_path()} if plugin else {"backend_type": "htp"}

    def provider(session_options: Any) -> list[Any] | None:
        session_options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if plugin is None:
            return [(provider_name, options)]
        session_options.add_provider_for_devices(devices[:1], options)
        return None

    return provider_name, provider, device


def _driver_advice(name: str) -> str:
    return "; install a Vulkan, Metal or Direct3D driver that has float16" if name == "webgpu" else ""


def _try_out(name: str, provider_name: str, provider: Provider) -> None:
    """Runs one node, since a provider looks for its driver and reads its options only when a model is loaded."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 14]> g (float16[8] x) => (y) { y = Add(x, x) }')
    try:
        runner = OrtRunner(RunnableModel(model.SerializeToString()), provider)
        if provider_name not in runner.session.get_providers():
            raise Unrunnable("ONNX Runtime fell back to the CPU; install the provider's libraries and its driver")
        runner.run({"x": np.ones(8, np.float16)})
    except Unrunnable as reason:
        raise Invalid(f"it does not start{_driver_advice(name)}. {reason}") from None


def _run(provider: Provider, model: RunnableModel, feeds: Sequence[Feed]) -> TargetRun:
    runner = OrtRunner(model, provider)
    session = runner.session
    halves = {
        each.name
        for each in (*session.get_inputs(), *session.get_overridable_initializers())
        if each.type == "tensor(float16)"
    }
    with np.errstate(over="ignore"):
        outputs = [
            runner.run({n: a.astype(np.float16) if n in halves else a for n, a in feed.items()}) for feed in feeds
        ]
    on_cpu = (part for part in session.get_provider_graph_assignment_info() if part.ep_name == _CPU)
    return TargetRun(outputs, [(node.name, node.op_type) for part in on_cpu for node in part.get_nodes()])
