"""The first half of fold's check: runs the original and the folded model, and compares their outputs.

This runs in a child process. verify.py starts it, and turns its results into a verdict.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from normserve.errors import Invalid, quoted
from normserve.models.accuracy import RunOutputs, distance, peak_errors
from normserve.models.fold.normalization import Normalization
from normserve.models.onnx.comparator import Baseline, InputsRejected, RunInputs, run_original
from normserve.models.onnx.runtime import Feed, OrtRunner, RunnableModel, Unrunnable

_NUDGES = 4
"""How many random perturbations ("nudges") of the new weights are tried when an output exceeds the tolerance."""
_NUDGE_MARGIN = 3
"""An output counts as too sensitive if the fold changes it by at most this many times as much as a nudge does.

A nudge is a small random perturbation of the new weights. See `_sensitive_outputs`.
"""


@dataclass(frozen=True)
class FoldInputs(RunInputs):
    """The inputs of the folded model.

    If input normalization was baked into that model, the original model receives the normalized form of these inputs.
    """

    normalization: Normalization | None = None

    def feed(self, run: int, *, original: bool = False) -> Feed:
        feed = super().feed(run)
        if (baked := self.normalization) is None:
            return feed
        raw = feed[baked.input] if self.samples else baked.plausible(feed[baked.input])
        return feed | {baked.input: baked.apply(raw) if original else raw}


@dataclass(frozen=True)
class OutputCheck:
    """What the child process needs to know to compare the two models."""

    original: RunnableModel
    folded: Path
    inputs: RunInputs
    tolerance: float
    unit_range: frozenset[str]
    """The outputs that come from a sigmoid, and so lie between 0 and 1."""
    new_weights: Sequence[str]
    """The names of the float constants that the folds wrote. If this is empty, no output is excused as too sensitive.
    """
    half: bool
    """Whether the model has float16 or bfloat16 values."""
    fold_outputs: Mapping[str, str]
    """Maps each value that is a fold's result in both models to the name of that fold, in graph order."""
    advice: str
    """Advice to add if the model does not run on seeded values.

    The parent process writes it, because only the parent knows whether to spell options as flags or as form fields.
    """


@dataclass(frozen=True)
class OriginalRan:
    """Sent before the folded model is loaded, so that the parent knows which model to blame for a crash or a hang."""

    inputs: RunInputs
    seconds: float


@dataclass(frozen=True)
class Compared:
    """Both models ran, and their outputs were compared."""

    error: float
    """The largest error among the outputs, leaving out those in `sensitive`."""
    output: str
    """The output that has this error."""
    sensitive: dict[str, float]
    """The errors of the outputs that are ignored because even a tiny change of the weights changes them as much."""
    first_at_fault: str | None
    """If the error is past the tolerance, the first fold whose own result is past it too."""


@dataclass(frozen=True)
class FoldedModelFails:
    """The original runs, and the folded model does not."""

    reason: str


@dataclass(frozen=True)
class NotCompared:
    """The original does not run, or its outputs are of no use for a comparison."""

    reason: str
    inputs: RunInputs | None = None
    """The inputs that the original ran on, if it did run."""


OutputResult = Compared | FoldedModelFails | NotCompared


def check_outputs(job: OutputCheck) -> Iterator[OriginalRan | OutputResult]:
    began = time.monotonic()
    try:
        baseline, repeatable = _run_original(job)
    except Unrunnable as reason:
        yield NotCompared(str(reason))
        return
    yield OriginalRan(baseline.inputs, time.monotonic() - began)
    yield _compare(job, baseline, repeatable)


def _run_original(job: OutputCheck) -> tuple[Baseline, bool]:
    """Runs the original, and says whether a second run on the same inputs gives the same outputs."""
    original = OrtRunner(job.original)
    try:
        baseline = run_original(original, job.inputs)
    except InputsRejected as reason:
        if reason.sample is None:
            raise Unrunnable(f"{reason}; {job.advice}") from None
        if reason.lacks_memory:
            raise
        message = f"the model does not run on the sample {quoted(reason.sample.name, 200)}: {reason}"
        raise Invalid.at("sample", "sample_mismatch", message) from None
    again = original.run(baseline.inputs.feed(0, original=True))
    return baseline, not any(peak_errors(baseline.outputs[0], again).values())


def _compare(job: OutputCheck, baseline: Baseline, repeatable: bool) -> OutputResult:
    inputs, measure = baseline.inputs, partial(peak_errors, unit_range=job.unit_range)
    try:
        errors, outputs = baseline.compare(OrtRunner(RunnableModel(job.folded)), measure)
    except Unrunnable as reason:
        if reason.lacks_memory:
            raise MemoryError from None
        return FoldedModelFails(str(reason))
    if not repeatable:
        return NotCompared("its outputs change from run to run", inputs)
    if not errors:
        return NotCompared(f"no output is finite on {'the samples' if inputs.samples else 'seeded inputs'}", inputs)
    past = [name for name, error in errors.items() if error > job.tolerance and name in outputs[0]]
    sensitive = {name: errors.pop(name) for name in _sensitive_outputs(job, past, baseline, outputs)}
    output = max(errors, key=errors.__getitem__, default="")
    error = errors.get(output, 0.0)
    return Compared(error, output, sensitive, _first_at_fault(job, inputs) if error > job.tolerance else None)


def _joined(runs: list[RunOutputs], name: str) -> list[np.ndarray]:
    return [array for outputs in runs for array in outputs[name]]


def _sensitive_outputs(job: OutputCheck, names: list[str], baseline: Baseline, folded: list[RunOutputs]) -> list[str]:
    """The named outputs that change about as much from a small perturbation of the new weights as from the fold.

    The perturbation is a tenth of the tolerance. An ArgMax near a tie is such an output: any rounding flips it, so its
    error says nothing about the fold.
    """
    pairs = {name: (_joined(baseline.outputs, name), _joined(folded, name)) for name in sorted(names)}
    fold_moves = {
        name: distance(*pair)
        for name, pair in pairs.items()
        if not (job.inputs.samples and _is_damaged(job, name, *pair))
    }
    if not (fold_moves and job.new_weights):
        return []
    found, folder = [], job.folded.parent
    proto, new_weights = onnx.load(job.folded, load_external_data=False), set(job.new_weights)
    tensors = [tensor for tensor in proto.graph.initializer if tensor.name in new_weights]
    arrays = [onnx.numpy_helper.to_array(tensor, str(folder)) for tensor in tensors]
    for seed in range(_NUDGES):
        random = np.random.default_rng(seed)
        for tensor, array in zip(tensors, arrays, strict=True):
            nudged = array * (1 + job.tolerance / 10 * random.standard_normal(array.shape, np.float32))
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(nudged, array.dtype), tensor.name))
        try:
            _, moved = baseline.compare(OrtRunner(RunnableModel(proto.SerializeToString(), folder)), peak_errors)
        except (Unrunnable, ValueError):  # protobuf raises ValueError if the weights take the model past 2 GiB
            break
        for name, fold_move in list(fold_moves.items()):
            if fold_move <= _NUDGE_MARGIN * distance(pairs[name][1], _joined(moved, name)):
                found.append(name)
                del fold_moves[name]
        if not fold_moves:
            break
    return found


def _is_damaged(job: OutputCheck, name: str, expected: list[np.ndarray], actual: list[np.ndarray]) -> bool:
    """Whether a float output is wrong in a way that counts on real samples, however sensitive the output is.

    An output is damaged if a finite value has become NaN or infinite. In a model with half types, it is also damaged if
    its root mean square error exceeds the tolerance. That second rule is needed because a nudge is no larger than
    half-precision rounding, so every error would otherwise be excused as sensitivity.
    """
    floats = [each[np.isfinite(each)] for each in expected if each.dtype.kind == "f"]
    if not floats or [each.shape for each in expected] != [each.shape for each in actual]:
        return False  # a sensitive output may change its shape, as when a detector finds one more box
    gap = distance(expected, actual)
    peak = max(float(np.abs(each).max(initial=name in job.unit_range)) for each in floats)
    return gap == np.inf or (job.half and gap > job.tolerance * peak * sum(map(len, floats)) ** 0.5)


def _first_at_fault(job: OutputCheck, inputs: RunInputs) -> str | None:
    """The first fold whose result differs between the two models by more than the tolerance."""
    if names := list(job.fold_outputs):
        with suppress(Unrunnable):
            original = OrtRunner(job.original, values=names)
            folded = OrtRunner(RunnableModel(job.folded, job.folded.parent), values=names)
            for run in range(inputs.runs):
                errors = peak_errors(original.run(inputs.feed(run, original=True)), folded.run(inputs.feed(run)))
                for name, error in errors.items():
                    if error > job.tolerance:
                        return job.fold_outputs[name]
    return None
