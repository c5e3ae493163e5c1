"""Runs a model in ONNX Runtime. Call these from work that `child` runs, since a model can crash or hang the runtime."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Feed = dict[str, np.ndarray]
"""The inputs of one run, by name."""

_MAX_THREADS = 4


class Unrunnable(Exception):
    """The model cannot be loaded or run. The message says why, in one line."""

    @property
    def lacks_memory(self) -> bool:
        return bool(re.search(r"bad_alloc|(to|not) allocate", str(self)))


class Source(NamedTuple):
    """A model to run."""

    model: Path | bytes
    data_folder: Path | None = None
    """What the locations of its external data are relative to, unless that is the folder of its file."""


def open_session(source: Source | Path | bytes, threads: int = _MAX_THREADS, *, in_order: bool = False) -> Any:
    """A session on the CPU that runs the graph as it is written: optimizations would rewrite what we want to see.

    `in_order` runs the nodes in the file's order. Else a side branch may run last, and keep its input until then.
    """
    import onnxruntime  # only in the child, whose environment switches its telemetry off

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = min(threads, os.cpu_count() or 1)
    options.enable_cpu_mem_arena = False
    if in_order:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model, data_folder = source if isinstance(source, Source) else Source(source)
    if data_folder:
        model = model.read_bytes() if isinstance(model, Path) else model
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(data_folder))
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # its errors have no other common base
        raise _unrunnable(error, model if isinstance(model, Path) else None) from None


def run(session: Any, feed: Feed, outputs: Sequence[str] | None = None) -> list[np.ndarray]:
    """The named outputs, or all. A sequence gives its tensors one by one, and a map gives one array of its values."""
    try:
        return list(_arrays(session.run(outputs, feed)))
    except Exception as error:
        raise _unrunnable(error) from None


def _unrunnable(error: Exception, path: Path | None = None) -> Unrunnable:
    message = " ".join(str(error).replace(f"Load model from {path} failed:", "").split())
    message = re.sub(r"\S+\.(cc|h):\d+ [^(]*\(.*?\) ", "", message)  # a C++ signature, which would fill the line
    return Unrunnable(f"ONNX Runtime says: {message.removeprefix('[ONNXRuntimeError] : ')[:300]}")


def _arrays(output: Any) -> Iterator[np.ndarray]:
    if isinstance(output, dict):
        yield np.array(list(output.values()))
    elif isinstance(output, list):
        for item in output:
            yield from _arrays(item)
    elif output is not None:  # an optional output may be absent
        yield np.asarray(output)
