"""Runs the cases through a Python function in a child process, passing it what its signature names."""

import os
import pickletools
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, Self

import cloudpickle
import numpy as np

from normserve.check import limits, worker
from normserve.check.cases import Case, make_cases, varied_attributes
from normserve.check.conventions import Convention
from normserve.check.options import DEFAULT_TIMEOUT, QUANTIZATION, RESIDUAL, CaseOptions, settable
from normserve.check.outcome import CaseOutcome
from normserve.child import ChildProcess, OutOfMemory, OutOfTime, Stopped
from normserve.errors import Invalid, quoted
from normserve.operators.base import Operator
from normserve.pipeline import Progress
from normserve.pipeline.options import option
from normserve.pipeline.publish import Destinations
from normserve.suggestions import suggestion

Kernel = str | Callable[..., Any]
"""A function, or its name as `FILE.py:NAME` or `module:NAME`."""

_MAX_CRASHES = 4
"""Each crash costs a new process. After this many, only widths that are multiples of `_WIDEST_VECTOR` are tried.

If one of those crashes too, the remaining cases are skipped.
"""
_WIDEST_VECTOR = 64
"""In elements. A kernel that crashes on the first, narrow cases often assumes a multiple of its vector width."""
_MAX_TIMEOUTS = 3
"""After this many, no case is tried that is at least as large as one that took too long."""


def _cannot_run(message: str) -> Invalid:
    return Invalid.at("kernel", "cannot_run", message)


@dataclass(frozen=True)
class Signature:
    """The parameters of a kernel that `check` knows how to pass, and those of its parameters that have no default."""

    named: frozenset[str]
    required: frozenset[str]

    @classmethod
    def of(cls, kind: type[Operator], parameters: Sequence[tuple[str, str, bool]]) -> Self:
        parameters = [each for each in parameters if not each[1].startswith("VAR_")]
        known = [*(slot.name for slot in kind.slots), *settable(kind), *kind.results, "layout"]
        for name, how, required in parameters:
            if required and name not in known:
                hint = suggestion(name, known) or f"; it may name {', '.join(known)}"
                raise _cannot_run(f"the kernel's parameter {quoted(name)} means nothing for {kind.operator}{hint}")
            if required and how == "POSITIONAL_ONLY":
                raise _cannot_run(f"the kernel's parameter {name} is positional only, but it is called by keyword")
        named = frozenset(name for name, how, _ in parameters if name in known and how != "POSITIONAL_ONLY")
        if missing := [slot.name for slot in kind.slots if not slot.optional and slot.name not in named]:
            raise _cannot_run(f"the kernel must have a parameter named {missing[0]}, since it is called by keyword")
        return cls(named, frozenset(name for name, _, required in parameters if required))

    def complete(self, kind: type[Operator], options: CaseOptions) -> CaseOptions:
        """Adds to the options what the signature implies: which tensors are absent, and which attributes are fixed."""
        optional = {slot.name for slot in kind.slots if slot.optional}
        if unnamed := [name for name in options.with_ if name in optional - self.named]:
            raise _cannot_run(f"the kernel is to be checked with {unnamed[0]}, but has no parameter of that name")
        settings = dict(options.settings)
        for name in varied_attributes(kind, options.settings):
            if name not in self.named:
                if kind.model_fields[name].is_required():
                    message = (
                        f"the kernel has no parameter {name}; add one, or say what it uses with --set {name}=VALUE"
                    )
                    raise Invalid.at(name, "missing_field", message)
                settings[name] = kind.model_fields[name].default
        if QUANTIZATION in self.named and options.dtype.is_integer:
            settings.setdefault(QUANTIZATION, "varied")
        if (output := kind.results[0]) not in self.named:
            options = options.excluding([Convention.IN_PLACE], f"the kernel has no parameter named {output}")
        without = sorted({*options.without, *(optional - self.named - {RESIDUAL})})
        with_ = sorted({*options.with_, *(optional & self.named & {RESIDUAL})})
        return options.model_copy(update={"settings": settings, "without": tuple(without), "with_": tuple(with_)})

    def request(self, case: Case, tensors: Mapping[str, np.ndarray]) -> worker.KernelCall:
        operator, outputs = case.operator, case.outputs(tensors)
        to_fill = {slot: (each.shape, each.dtype.numpy) for slot, each in outputs.items() if slot in self.named}
        absent = {slot: None for slot in operator.results if slot in self.required and slot not in outputs}
        placements, aliases = {}, {}
        if case.tests(Convention.IN_PLACE):
            # A kernel that adds a residual in place leaves the sum in the residual's buffer.
            pairs = {operator.results[0]: case.slots[0], "sum": RESIDUAL}
            aliases = {output: source for output, source in pairs.items() if output in to_fill}
        if case.variant:
            shapes = {slot: each.shape for slot, each in tensors.items()}
            shapes |= {slot: shape for slot, (shape, _) in to_fill.items() if slot not in operator.derived}
            roles = dict.fromkeys(tensors, "parameter") | dict.fromkeys(to_fill, "output")
            placements = case.variant.placements(shapes, roles | {case.slots[0]: "data", RESIDUAL: "residual"})
        return worker.KernelCall(tensors, self._arguments(case) | absent, to_fill, placements, aliases)

    def _arguments(self, case: Case) -> dict[str, Any]:
        """The keyword arguments for one case, except for the arrays."""
        operator = case.operator
        absent = {slot.name: None for slot in operator.slots if slot.name in self.required - set(case.slots)}
        attributes = {name: _as_json(getattr(operator, name)) for name in type(operator).model_fields}
        attributes[QUANTIZATION] = case.data.to_json().get(QUANTIZATION)
        if isinstance(case.attributes.get("activation"), str):
            attributes["activation"] = attributes["activation"]["function"]
        named = {name: value for name, value in attributes.items() if name in self.named}
        return absent | named | ({"layout": case.options.layout.value} if "layout" in self.named else {})


def _as_json(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value.model_dump() if hasattr(value, "model_dump") else value


def start_worker(kernel: Kernel, arrays: str) -> ChildProcess:
    """Starts a child process that loads the kernel."""
    try:
        # A function that is pickled whole loses the name of its file, which a traceback needs to show its lines.
        file = kernel.__code__.co_filename if isinstance(kernel, FunctionType) else None
        target = kernel if isinstance(kernel, str) else cloudpickle.dumps((kernel, file))
    except Exception as error:  # An object's own __reduce__ may raise anything.
        # A closure over something that cannot be pickled, such as a ctypes function, has to be inherited.
        if not hasattr(os, "fork"):
            raise _cannot_run(f"the kernel cannot be pickled ({error}); name it as FILE.py:NAME instead") from None
        return ChildProcess(partial(worker.serve, kernel, {}, arrays), fork=True)
    return ChildProcess(partial(worker.serve, target, _modules_in(target) if isinstance(target, bytes) else {}, arrays))


def _modules_in(pickled: bytes) -> dict[str, str]:
    """The file of each module that a pickle names. pytest imports some modules under names that no path leads to."""
    texts = (text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str) and text != "__main__")
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in texts}
    return {name: file for name, file in files.items() if file}


class FunctionRunner:
    def __init__(
        self, kind: type[Operator], kernel: Kernel, arrays: str, timeout: float, destinations: Destinations
    ) -> None:
        self._destinations = destinations
        self.kind, self.kernel, self.arrays, self.timeout = kind, kernel, arrays.lower(), timeout
        if not re.fullmatch(r"numpy|torch(:[a-z]+(:\d+)?)?", self.arrays):
            raise Invalid.at("arrays", "unknown_value", f"arrays is {quoted(arrays)}; use numpy, torch or torch:cuda")
        if not 0 < timeout < 1e6:
            raise Invalid.at("timeout", "out_of_range", f"timeout is {timeout:g}; it must be positive, in seconds")
        if isinstance(kernel, str) and not all(kernel.rpartition(":")):
            raise _cannot_run(f"{quoted(kernel, 200)} is no folder of cases, and no FILE.py:NAME or module:NAME")

    def _start(self) -> tuple[ChildProcess, Signature]:
        child = start_worker(self.kernel, self.arrays)
        name = quoted(self.kernel, 200) if isinstance(self.kernel, str) else "the kernel"
        try:
            tag, answer = child.receive(2 * max(self.timeout, DEFAULT_TIMEOUT))  # Imports can take a long time.
            if tag != "loaded":
                raise _cannot_run(f"cannot load {name}: {answer}")
            parameters, files = answer
            self._destinations.protect(map(Path, files | worker.loaded_files()))
            return child, Signature.of(self.kind, parameters)
        except BaseException as error:
            child.close()
            if isinstance(error, Stopped):
                raise _cannot_run(f"cannot load {name}: it {error}") from None
            raise

    def run(self, options: CaseOptions, progress: Progress) -> list[CaseOutcome]:
        """Runs all cases in one process, so that any state that the kernel keeps between calls shows."""
        child, signature = self._start()
        outcomes: list[CaseOutcome] = []
        try:
            cases = make_cases(self.kind, signature.complete(self.kind, options))
            stopped: list[CaseOutcome] = []
            for case in cases:
                progress("Checking", len(outcomes), len(cases))
                outcomes.append(outcome := CaseOutcome(case))
                if cause := self._reason_to_skip(case, stopped, outcomes):
                    outcome.missing = "hang" in cause.findings
                    outcome.skipped = f"not run after {cause.case.name} {'timed out' if outcome.missing else 'crashed'}"
                    continue
                if child.closed:
                    child = self._start()[0]
                try:
                    self._call(child, signature, outcome)
                except OutOfMemory:
                    message = f"the case {case.name} ran out of memory; allow more, or set {option('max_elements')}"
                    raise _cannot_run(message) from None
                except Stopped as stop:
                    outcome.findings["hang" if isinstance(stop, OutOfTime) else "crash"] = str(stop)
                    stopped.append(outcome)
            if not child.closed:  # A kernel may import a module, or load a library, only when it is called.
                child.send(None)
                with suppress(Stopped):
                    self._destinations.protect(map(Path, child.receive(self.timeout)))
        finally:
            child.close()
        limits.mark_slow_cases(outcomes, self.timeout)
        limits.mark_refused_sizes(outcomes)
        return outcomes

    def _reason_to_skip(
        self, case: Case, stopped: Sequence[CaseOutcome], outcomes: Sequence[CaseOutcome]
    ) -> CaseOutcome | None:
        """The earlier crash or timeout, if any, after which this case is not worth a new process or a long wait."""
        conventions = {*case.variant.conventions} if case.variant else set()
        crashes: list[CaseOutcome] = []
        timeouts: list[CaseOutcome] = []
        for each in stopped:
            if not each.case.variant:
                (timeouts if "hang" in each.findings else crashes).append(each)
            elif conventions >= {*each.case.variant.conventions}:
                return each  # A crash or timeout in a convention skips only that convention's other cases.
        if len(crashes) > _MAX_CRASHES or (len(crashes) == _MAX_CRASHES and case.data.shape[-1] % _WIDEST_VECTOR):
            return crashes[-1]
        for each in timeouts:
            is_hopeless = (len(timeouts) >= _MAX_TIMEOUTS or case.variant) and limits.is_no_larger(each.case, case)
            if is_hopeless or limits.is_hang(each.case, outcomes, self.timeout):
                return each
        return None

    def passes_alone(self, case: Case) -> bool:
        """Whether a case passes as the first call of a new process."""
        child, signature = self._start()
        try:
            self._call(child, signature, outcome := CaseOutcome(case))
        except Stopped:
            return False
        finally:
            child.close()
        return outcome.skipped is None and not outcome.failed

    def _call(self, child: ChildProcess, signature: Signature, outcome: CaseOutcome) -> None:
        case = outcome.case
        tensors = case.tensors()
        child.send(signature.request(case, tensors))
        start = time.monotonic()
        tag, answer = child.receive(self.timeout)
        outcome.seconds = time.monotonic() - start
        if tag == "skipped":
            outcome.skipped = answer or "the kernel raised NotImplementedError"
            return
        if tag in ("raised", "faulted"):
            exception, outcome.traceback, overruns = answer
            outcome.findings["crash"], outcome.raised = f"raised {exception}", not overruns and tag == "raised"
            if overruns:
                outcome.findings["out_of_bounds"] = overruns[0]
            if tag == "faulted":
                child.close()
                raise Stopped(outcome.findings["crash"])
            return
        returned, filled, overruns, changed = answer
        if overruns:
            outcome.findings["out_of_bounds"] = overruns[0]
        if changed:
            outcome.findings["input_overwritten"] = f"changed its argument {changed[0]}"
        try:
            results = _results(returned, filled, list(case.outputs(tensors)))
        except ValueError as error:
            outcome.malformed = str(error)
            return
        outcome.grade(tensors, results)
        _find_markers(outcome, filled)


def _results(returned: Any, filled: Mapping[str, np.ndarray], slots: list[str]) -> dict[str, np.ndarray]:
    """The outputs by name. An array that the kernel was given to fill is used, whatever the kernel returns."""
    wanted = [slot for slot in slots if slot not in filled]
    if wanted and isinstance(returned, list):
        if len(returned) not in (len(wanted), len(slots)):
            only = f"only {returned[0]}" if len(returned) == 1 and isinstance(returned[0], str) else None
            count = only or f"{len(returned)} value{'s' * (len(returned) != 1)}"
            raise ValueError(f"returned {count}, where it should return {' and '.join(wanted)}")
        returned = dict(zip(wanted if len(returned) == len(wanted) else slots, returned, strict=True))
    for slot in wanted:
        if slot not in returned:
            raise ValueError(f"returned a dict without the key {slot}")
        if isinstance(returned[slot], str):
            raise ValueError(f"returned {returned[slot]} for {slot}, where it should return an array")
    return {**{slot: returned[slot] for slot in wanted}, **filled}


def _find_markers(outcome: CaseOutcome, filled: Mapping[str, np.ndarray]) -> None:
    """Looks among the wrong elements for an output's initial poison value, and for the inputs' guard values."""
    if not outcome.wrong:
        return
    for slot, result in outcome.results.items():
        wrong = result[outcome.wrong.masks[slot]]
        poison, guard = (worker.filler(result.dtype, mark) for mark in (worker.POISON, worker.INPUT_GUARD))
        bits = wrong.view(poison.dtype)
        unwritten = np.count_nonzero(bits == poison) if slot in filled else 0
        # An integer marker is also a valid result, so it counts only if every wrong element has that value.
        if unwritten and (result.itemsize > 1 or unwritten == bits.size > 1):
            outcome.findings["not_written"] = f"left {unwritten:,} of the {result.size:,} elements of {slot} unwritten"
        if result.itemsize > 1 and (bits == guard).any():
            outcome.findings.setdefault("out_of_bounds", f"read outside an input, and carried that into {slot}")
