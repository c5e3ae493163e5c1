"""Loads and runs a model in ONNX Runtime. Do that only in a child process, since a model can crash or hang it."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx

from normserve.models.accuracy import RunOutputs

Feed = dict[str, np.ndarray]
"""The inputs of one run, by name."""

Provider = Callable[[Any], list[Any] | None]
"""Chooses where a session runs. It may change the SessionOptions that it is given, and returns the execution
providers as InferenceSession takes them, or None if it has added a provider to the options."""

_MAX_THREADS = 4


class Unrunnable(Exception):
    """The model cannot be loaded or run. The message says why, in one line."""

    @property
    def lacks_memory(self) -> bool:
        return bool(re.search(r"bad_alloc|(to|not) allocate", str(self)))


class RunnableModel(NamedTuple):
    """An ONNX model in a form that a runtime can load: a file, or its serialized bytes."""

    model: Path | bytes
    data_folder: Path | None = None
    """The folder that holds its external data. With None, that is the folder of the model's file."""


class Runner(Protocol):
    """A model that is loaded on some runtime: an `OrtRunner`, or the float16 simulation of inspect and repair."""

    def run(self, feed: Feed) -> RunOutputs:
        """Raises Unrunnable if the run fails."""


def plain_cpu(options: Any) -> list[str]:
    """The CPU provider with graph optimizations off, since they would rewrite the nodes that are being checked."""
    options.graph_optimization_level = type(options.graph_optimization_level).ORT_DISABLE_ALL
    return ["CPUExecutionProvider"]


class OrtRunner:
    """A model that is loaded in ONNX Runtime."""

    def __init__(
        self,
        source: RunnableModel,
        provider: Provider = plain_cpu,
        *,
        values: Sequence[str] = (),
        threads: int = _MAX_THREADS,
        in_order: bool = False,
    ) -> None:
        """Raises Unrunnable if the model does not load.

        If `values` names values that the main graph computes, a run gives those instead of the model's outputs.
        `in_order` runs the nodes in the file's order. Otherwise a side branch may run last, and its input then stays
        in memory for the whole run.
        """
        import onnxruntime  # imported only in the child, whose environment switches its telemetry off

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = min(threads, os.cpu_count() or 1)
        options.enable_cpu_mem_arena = False
        if in_order:
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
            options.enable_mem_pattern = False
        options.log_severity_level = 4
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model, folder = source
        if folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", utf8_path(folder))
        if folder or values:
            model = model.read_bytes() if isinstance(model, Path) else model
            model = _with_outputs(model, values) if values else model
        providers, model_or_path = provider(options), utf8_path(model) if isinstance(model, Path) else model
        try:
            self.session = onnxruntime.InferenceSession(model_or_path, options, providers, enable_fallback=False)
        except Exception as error:  # its errors have no other common base class
            raise _unrunnable(error, model_or_path if isinstance(model_or_path, str) else None) from None
        self._names = list(values) or [output.name for output in self.session.get_outputs()]

    def run(self, feed: Feed) -> RunOutputs:
        try:
            outputs = self.session.run(self._names, feed)
        except Exception as error:
            raise _unrunnable(error) from None
        return {name: list(_arrays(output)) for name, output in zip(self._names, outputs, strict=True)}


def is_utf8(path: Path | str) -> bool:
    """Whether the operating system stores this path as UTF-8, the only encoding that ONNX can use for a file name."""
    return os.fsencode(path) == str(path).encode(errors="replace")


def utf8_path(path: Path) -> str:
    """A name for the file that ONNX and ONNX Runtime can open, even if a part of its path is in Latin-1 or the like.

    Such a part is reached through a descriptor in Linux's /proc, which stays open until this child process ends.
    """
    if is_utf8(path) or sys.platform != "linux":
        return str(path)
    if is_utf8(path.name):  # Replace only the folder, so that the external data beside the model is still found.
        return f"/proc/self/fd/{os.open(path.parent, os.O_RDONLY)}/{path.name}"
    return f"/proc/self/fd/{os.open(path, os.O_RDONLY)}"


def _with_outputs(model: bytes, names: Sequence[str]) -> bytes:
    proto = onnx.ModelProto.FromString(model)
    present = {info.name for info in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    return proto.SerializeToString()


def _unrunnable(error: Exception, path: str | None = None) -> Unrunnable:
    message = " ".join(str(error).replace(f"Load model from {path} failed:", "").split())
    message = re.sub(r"\S+\.(cc|h):\d+ [^(]*\(.*?\)>? ", "", message)  # a C++ signature, which would fill the line
    return Unrunnable(f"ONNX Runtime says: {message.removeprefix('[ONNXRuntimeError] : ')[:300]}")


def _arrays(output: Any) -> Iterator[np.ndarray]:
    """The arrays in one output: each tensor of a sequence, or one array of the values of a map."""
    if isinstance(output, dict):
        yield np.array(list(output.values()))
    elif isinstance(output, list):
        for item in output:
            yield from _arrays(item)
    elif output is not None:  # an optional output may be absent
        yield np.asarray(output)
