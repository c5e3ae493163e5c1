"""What runs in the child process that calls a kernel. It imports little of normserve, so that it starts quickly.

The worker loads the kernel and answers with its signature. After that it answers each call that the parent sends. Every
answer is a tuple of a tag and its data.
"""

import contextlib
import importlib
import importlib.util
import inspect
import math
import os
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from normserve.child import Channel
from normserve.memory_errors import is_out_of_memory, memory_is_limited

# Floats are filled with NaNs of three different payloads, so that a NaN that was only copied can be traced.
INPUT_GUARD, OUTPUT_GUARD, POISON = 0x5A, 0x6B, 0x7C
_ALIGNMENT = 256
_MOST_GUARD_BYTES = 2**20
_MOST_TRACEBACK_LINES = 60


class Placement(NamedTuple):
    """Where an array lies in memory, in elements. By default it is contiguous, and starts at an aligned address."""

    strides: tuple[int, ...] = ()
    offset: int = 0

    def span(self, shape: tuple[int, ...]) -> int:
        """The distance from its first element to just past its last."""
        if not self.strides:
            return math.prod(shape)
        return 1 + sum((extent - 1) * stride for extent, stride in zip(shape, self.strides, strict=True))


class KernelCall(NamedTuple):
    """The arguments of one call of the kernel."""

    tensors: Mapping[str, np.ndarray]
    others: Mapping[str, Any]
    """The arguments that are not arrays."""
    to_fill: Mapping[str, tuple[tuple[int, ...], np.dtype]]
    """The shape and the dtype of each output that the kernel is given."""
    placements: Mapping[str, Placement]
    aliases: Mapping[str, str]
    """For each output that is one of the inputs, that input's name."""


def filler(dtype: np.dtype, mark: int) -> np.ndarray:
    """The bits of a marker value: a NaN whose lowest byte has `mark`, or `mark` itself for an 8-bit type."""
    bits = np.dtype(f"u{dtype.itemsize}")
    quiet_nan = 0 if dtype.itemsize == 1 else int(np.array(np.nan, dtype).view(bits))
    return np.array(quiet_nan | mark, bits)


class GuardedArray:
    """An array between two guard zones, each of them long enough to take a row that overruns by its own length.

    The gaps of a strided array are guards too. `least_guard` is in elements.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype, mark: int, placement: Placement, least_guard: int = 0
    ) -> None:
        span = placement.span(shape)
        guard_bytes = max(min(span * dtype.itemsize, _MOST_GUARD_BYTES), least_guard * dtype.itemsize)
        guard = (guard_bytes // _ALIGNMENT + 64) * _ALIGNMENT // dtype.itemsize
        memory = np.empty((span + 2 * guard) * dtype.itemsize + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        self.shape, self.dtype, self.filler, self.strides = shape, dtype, filler(dtype, mark), placement.strides
        self.bits = memory[start : start - _ALIGNMENT].view(self.filler.dtype)
        self.inside = slice(guard + placement.offset, guard + placement.offset + span)
        self.bits[:] = self.filler
        self.tensor: Any = None

    def share(self, arrays: str) -> Any:
        """What the kernel is given."""
        if arrays == "numpy":
            return self.array
        import torch

        self.tensor = torch.from_numpy(self.bits.view(np.uint8)).to(arrays.partition(":")[2] or "cpu")
        inside = self.tensor.view(getattr(torch, self.dtype.name))[self.inside]
        return inside.as_strided(self.shape, self.strides) if self.strides else inside.view(self.shape)

    def collect(self) -> None:
        if self.tensor is not None:
            self.bits = self.tensor.cpu().numpy().view(self.filler.dtype)

    @property
    def elements(self) -> np.ndarray:
        """The array as unsigned integers."""
        strides = [stride * self.dtype.itemsize for stride in self.strides] or None
        return np.ndarray(self.shape, self.filler.dtype, self.bits[self.inside], strides=strides)

    @property
    def array(self) -> np.ndarray:
        return self.elements.view(self.dtype)

    def overrun(self, name: str) -> str:
        def changed(zone: np.ndarray) -> int:
            return int(np.count_nonzero(zone != self.filler))

        for count, where in (
            (changed(self.bits[self.inside.stop :]), "past the end"),
            (changed(self.bits[: self.inside.start]), "before the start"),
            (changed(self.bits[self.inside]) - changed(self.elements) if self.strides else 0, "between the rows"),
        ):
            if count:
                return f"wrote {count:,} element{'s' * (count > 1)} {where} of {name}"
        return ""


def _import_file(path: Path, name: str) -> Any:
    loader = SourceFileLoader(name, str(path)) if path.suffix.lower() == ".py" else None
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_path(path: Path) -> Any:
    """Imports a file so that it can import its neighbours. A file inside a package is imported under its full name."""
    packages = list(takewhile(lambda each: each.name.isidentifier() and (each / "__init__.py").is_file(), path.parents))
    if not packages or not path.stem.isidentifier() or path.suffix != ".py":
        sys.path[:] = [str(path.parent), *sys.path, os.getcwd()]
        return _import_file(path, path.stem + "_" * (path.stem in sys.modules))
    sys.path[:] = [str(packages[-1].parent), *sys.path, str(path.parent), os.getcwd()]
    return importlib.import_module(".".join([*(package.name for package in reversed(packages)), path.stem]))


def _find(target: str) -> Any:
    source, _, name = target.replace("::", ":").rpartition(":")
    if source.lower().endswith(".py") or os.sep in source:
        path = Path(source).resolve()
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {source}")
        found = _import_path(path)
    else:
        sys.path.insert(0, os.getcwd())  # as `python -m` has it
        found = importlib.import_module(source)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def _load(target: Any, files: Mapping[str, str]) -> Callable[..., Any]:
    if isinstance(target, bytes):
        for name, file in files.items():
            try:
                importlib.import_module(name)
            except ModuleNotFoundError:
                _import_file(Path(file), name)
                sys.modules.setdefault(package := name.partition(".")[0], types.ModuleType(package))
        target, source = pickle.loads(target)
        if source and target.__code__.co_filename != source:
            target.__code__ = target.__code__.replace(co_filename=source)
    function = _find(target) if isinstance(target, str) else target
    if not callable(function):
        raise TypeError(f"it is a {type(function).__name__}, not a function")
    return function


def parameters_of(function: Callable[..., Any]) -> list[tuple[str, str, bool]]:
    """Each one's name, its kind in `inspect`, and whether it lacks a default."""
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind.name, each.default is each.empty) for each in parameters]


def _describe(error: BaseException) -> str:
    """The exception in one line, with the last place in the caller's own code that it passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    frames = [frame for frame in frames if not frame.filename.startswith(("<frozen", os.path.dirname(os.__file__)))]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    # A function that was pickled by value has no file name, so the function's name is shown instead.
    places = [(frame.name if frame.filename[0] == "<" else Path(frame.filename).name, frame.lineno) for frame in own]
    where = " ({}, line {})".format(*places[-1]) if places else ""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}{': ' * bool(text)}{text[:300]}{where}"


def _traceback(error: BaseException) -> str:
    """The traceback as Python prints it, from the kernel's own function on. A very long one loses its middle."""
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [frame for frame in described.stack if frame.filename != __file__]
    lines, half = [line[:300] for line in "".join(described.format()).splitlines()], _MOST_TRACEBACK_LINES // 2
    return "\n".join(lines if len(lines) <= 2 * half else [*lines[:half], "  …", *lines[-half:]])


def _to_numpy(value: Any) -> np.ndarray | str:
    """The array, or else the name of what it is."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.dtype is torch.bfloat16:
            return value.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return value.numpy()
    if hasattr(value, "__array__") and not (array := np.asarray(value)).dtype.hasobject:
        return array
    return "None" if value is None else f"a {type(value).__name__}"


def _guarded_arrays(request: KernelCall) -> dict[str, GuardedArray]:
    forms = {name: (array.shape, array.dtype) for name, array in request.tensors.items()}
    forms |= {name: form for name, form in request.to_fill.items() if name not in request.aliases}
    # The guard zones are as long as the longest strided array, in case the kernel uses its strides for another array.
    reach = max((each.span(forms[name][0]) for name, each in request.placements.items() if each.strides), default=0)
    given = {}
    for name, (shape, dtype) in forms.items():
        contents = request.tensors.get(name)
        mark, placement = OUTPUT_GUARD if contents is None else INPUT_GUARD, request.placements.get(name, Placement())
        given[name] = guarded = GuardedArray(shape, dtype, mark, placement, reach)
        guarded.elements[...] = filler(dtype, POISON) if contents is None else contents.view(guarded.filler.dtype)
    return given


def call(function: Callable[..., Any], arrays: str, request: KernelCall) -> tuple[str, Any]:
    given, aliases = _guarded_arrays(request), request.aliases
    try:
        shared = {name: each.share(arrays) for name, each in given.items()}
        returned = function(**shared, **{name: shared[source] for name, source in aliases.items()}, **request.others)
        if isinstance(returned, Mapping):
            returned = {str(name): _to_numpy(value) for name, value in returned.items()}
        else:
            is_several = isinstance(returned, tuple | list) and len(returned) < 8
            returned = [_to_numpy(value) for value in (returned if is_several else [returned])]
        for each in given.values():
            each.collect()  # a GPU reports its faults here
    except NotImplementedError as error:
        return "skipped", " ".join(str(error).split())[:300]
    except BaseException as error:
        if memory_is_limited() and is_out_of_memory(error):
            raise  # The limit is at fault, and not the kernel.
        wants_tensors = arrays == "numpy" and "torch" in sys.modules and "numpy.ndarray" in str(error)
        described = _describe(error) + " (if it takes tensors, add --arrays torch)" * wants_tensors, _traceback(error)
        try:
            for each in given.values():
                each.collect()
        except Exception:  # After an illegal access, a GPU refuses every further call from this process.
            return "faulted", (*described, [])
        return "raised", (*described, _overruns(given))
    changed = [
        name
        for name, array in request.tensors.items()
        if name not in aliases.values() and given[name].array.tobytes() != array.tobytes()
    ]
    filled = {name: given[aliases.get(name, name)].array for name in request.to_fill}
    return "returned", (returned, filled, _overruns(given), changed)


def _overruns(given: Mapping[str, GuardedArray]) -> list[str]:
    return [text for name, each in given.items() if (text := each.overrun(name))]


def loaded_files() -> set[str]:
    """The files of the modules that this process has imported, and on Linux of the libraries that it has loaded."""
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
    with contextlib.suppress(OSError):
        mappings = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        files |= {line[line.index("/") :] for line in mappings if "/" in line}
    return {file for file in files if isinstance(file, str)}


def serve(target: Any, module_files: Mapping[str, str], arrays: str, parent: Channel) -> None:
    """Loads the kernel, and calls it until the parent sends None. Then it lists the files that it has loaded.

    `target` is the kernel's name, its pickle, or in a forked process the function itself. `module_files` gives the
    file of each module that the pickle names.
    """
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # This is a fork, which lacks the threads of PyTorch's pool and would wait for them.
    try:
        function = _load(target, module_files)
        parameters = parameters_of(function)
        if arrays != "numpy":
            GuardedArray((1,), np.dtype(np.float32), POISON, Placement()).share(arrays)
    except BaseException as error:
        parent.send(("raised", _describe(error)))
        return
    parent.send(("loaded", (parameters, loaded_files())))
    while (request := parent.receive()) is not None:
        answer = call(function, arrays, request)
        with contextlib.suppress(Exception):  # The kernel may have closed or replaced it.
            sys.stdout.flush()
        parent.send(answer)
    parent.send(loaded_files())
