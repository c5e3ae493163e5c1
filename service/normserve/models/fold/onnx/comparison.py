"""Runs a model and its folded twin on the same inputs, and compares the outputs. This is work for the child process."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from normserve.errors import Invalid, quoted
from normserve.models.accuracy import relative_error
from normserve.models.fold.normalization import Normalization
from normserve.models.onnx.inputs import OPEN_EXTENTS, extents_to_try, seeded_feed
from normserve.models.onnx.runtime import Feed, Source, Unrunnable, open_session, run
from normserve.models.samples import InputType, read_samples

_SEEDED_RUNS = 2
_NUDGES = 4
_NUDGE_MARGIN = 3

Outputs = dict[str, list[np.ndarray]]
"""By name. A sequence has several tensors."""


@dataclass(frozen=True)
class Inputs:
    """Where the inputs of the runs come from: the samples, or else seeds."""

    types: Mapping[str, InputType]
    """Of the new model."""
    samples: Sequence[Path]
    normalization: Normalization | None
    open_extents: tuple[int, int] = OPEN_EXTENTS[0]

    def feeds(self, seeded: int = _SEEDED_RUNS) -> Iterator[tuple[Feed, Feed]]:
        """For the original model and for the new one."""
        for index in range(len(self.samples) or seeded):
            if self.samples:
                feed = read_samples([self.samples[index]], self.types)[0].arrays
            else:
                feed = seeded_feed(self.types, index, self.open_extents)
            if (baked := self.normalization) is None:
                yield feed, feed
                continue
            raw = feed[baked.input] if self.samples else baked.plausible(feed[baked.input])
            yield feed | {baked.input: baked.apply(raw)}, feed | {baked.input: raw}


@dataclass(frozen=True)
class Comparison:
    original: Source
    folded: Path
    inputs: Inputs
    bar: float
    bounded: frozenset[str]
    """Outputs that lie between 0 and 1. A runtime's sigmoid is only accurate against that range."""
    nudged: Sequence[str]
    """The constants that the folds wrote, if an output may be excused for being sensitive to them."""
    half: bool
    """Whether the model has half types."""
    landmarks: Mapping[str, str]
    """The name of a fold by that of a value that it gives in both models, in the order of the graph."""
    advice: str
    """For a model that loads, but does not run on seeded inputs. Only the parent knows how to spell an option."""


@dataclass(frozen=True)
class Baseline:
    """Says that the original has run."""

    inputs: Inputs
    seconds: float


@dataclass(frozen=True)
class Difference:
    error: float
    """Of the outputs that can judge a fold."""
    output: str = ""
    """The one that is furthest off."""
    sensitive: dict[str, float] = field(default_factory=dict)
    """The errors of the others, which a nudge to the weights moves as far."""
    first_at_fault: str | None = None


@dataclass(frozen=True)
class Broken:
    """The original runs, and the folded model does not."""

    reason: str


@dataclass(frozen=True)
class NoBaseline:
    reason: str
    runs: Inputs | None = None
    """On which the original does run, though its outputs cannot be compared."""


def compare(job: Comparison) -> Iterator[Baseline | Difference | Broken | NoBaseline]:
    began = time.monotonic()
    try:
        inputs, expected, repeatable = _baseline(job)
    except Unrunnable as reason:
        yield NoBaseline(str(reason))
        return
    yield Baseline(inputs, time.monotonic() - began)
    job = replace(job, inputs=inputs)
    try:
        actual = _run_folded(open_session(job.folded), inputs)
    except Unrunnable as reason:
        if reason.lacks_memory:
            raise MemoryError from None
        yield Broken(str(reason))
        return
    if not repeatable:
        yield NoBaseline("its outputs change from run to run", inputs)
        return
    errors = {name: _error(expected[name], actual.get(name, []), name in job.bounded) for name in expected}
    finite = {name: error for name, error in errors.items() if error is not None}
    if not finite:
        yield NoBaseline(f"no output is finite on {'the samples' if inputs.samples else 'seeded inputs'}", inputs)
        return
    past = [name for name, error in finite.items() if error > job.bar and name in actual]
    sensitive = {name: finite.pop(name) for name in _sensitive(job, past, expected, actual)}
    output = max(finite, key=finite.__getitem__, default="")
    error = finite.get(output, 0.0)
    yield Difference(error, output, sensitive, _first_at_fault(job) if error > job.bar else None)


def open_with_outputs(source: Source, names: Sequence[str]) -> Any:
    """A session in which the named values of the main graph are outputs too."""
    proto = onnx.ModelProto.FromString(source.model.read_bytes() if isinstance(source.model, Path) else source.model)
    present = {info.name for info in (*proto.graph.input, *proto.graph.output)}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    return open_session(Source(proto.SerializeToString(), source.data_folder))


def _baseline(job: Comparison) -> tuple[Inputs, Outputs, bool]:
    """The inputs on which the original runs, its outputs, and whether a second run repeats them."""
    session, samples = open_session(job.original), job.inputs.samples
    reasons = []
    for extents in OPEN_EXTENTS[:1] if samples else extents_to_try(job.inputs.types):
        inputs, runs = replace(job.inputs, open_extents=extents), []
        try:
            for feed, _ in inputs.feeds():
                runs.append(_run(session, feed))
        except Unrunnable as reason:
            if samples and not reason.lacks_memory:
                message = f"the model does not run on the sample {quoted(samples[len(runs)].name, 200)}: {reason}"
                raise Invalid.at("sample", "sample_mismatch", message) from None
            reasons.append(reason)
            continue
        again = _run(session, next(inputs.feeds())[0])
        return inputs, _joined(runs), not any(_error(runs[0][name], again[name]) for name in again)
    raise Unrunnable(str(reasons[0]) + ("" if samples else f"; {job.advice}"))


def _run(session: Any, feed: Feed) -> Outputs:
    outputs = session.get_outputs()
    if all(each.type.startswith("tensor") for each in outputs):
        return {each.name: [array] for each, array in zip(outputs, run(session, feed), strict=True)}
    return {each.name: run(session, feed, [each.name]) for each in outputs}


def _run_folded(session: Any, inputs: Inputs) -> Outputs:
    return _joined([_run(session, feed) for _, feed in inputs.feeds()])


def _joined(runs: list[Outputs]) -> Outputs:
    return {name: [array for outputs in runs for array in outputs[name]] for name in runs[0]}


def _error(expected: list[np.ndarray], actual: list[np.ndarray], bounded: bool = False) -> float | None:
    if len(expected) != len(actual):
        return np.inf
    errors = (
        relative_error(one, other, float(bounded))
        if one.dtype.kind in "fbiu"
        else (0 if np.array_equal(one, other) else np.inf)
        for one, other in zip(expected, actual, strict=True)
    )
    return max((error for error in errors if error is not None), default=None)


def _distance(first: list[np.ndarray], second: list[np.ndarray]) -> float:
    """Euclidean, so that one flipped step is far less than many."""
    if [each.shape for each in first] != [each.shape for each in second]:
        return np.inf
    total = 0.0
    for one, other in zip(first, second, strict=True):
        if one.dtype.kind not in "fbiu":
            total += np.count_nonzero(one != other)
            continue
        finite = np.isfinite(one)
        gap = np.subtract(one[finite], other[finite], dtype=np.float64)
        total += float(gap @ gap) if np.isfinite(gap).all() else np.inf
    return total**0.5


def _sensitive(job: Comparison, suspects: list[str], expected: Outputs, actual: Outputs) -> list[str]:
    """Those that move as far when the new constants are nudged by a tenth of the bar, as an ArgMax near a tie does."""
    left = {name for name in suspects if not (job.inputs.samples and _is_damaged(job, name, expected, actual))}
    if not (left and job.nudged):
        return []
    found, folder = [], job.folded.parent
    proto, names = onnx.load(job.folded, load_external_data=False), set(job.nudged)
    tensors = [tensor for tensor in proto.graph.initializer if tensor.name in names]
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor, str(folder)) for tensor in tensors}
    for seed in range(_NUDGES):
        random = np.random.default_rng(seed)
        for tensor in tensors:
            array = arrays[tensor.name]
            nudged = array * (1 + job.bar / 10 * random.standard_normal(array.shape, np.float32))
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(nudged, array.dtype), tensor.name))
        try:
            moved = _run_folded(open_session(Source(proto.SerializeToString(), folder)), job.inputs)
        except (Unrunnable, ValueError):  # the second where the constants take the model past 2 GiB
            break
        for name in sorted(left):
            if _distance(expected[name], actual[name]) <= _NUDGE_MARGIN * _distance(actual[name], moved[name]):
                found.append(name)
                left.remove(name)
        if not left:
            break
    return found


def _is_damaged(job: Comparison, name: str, expected: Outputs, actual: Outputs) -> bool:
    """Whether a float output is off in a way that nothing excuses on real inputs.

    That is a value that is no longer finite or, with half types, a root mean square error past the bar: there a nudge
    is no larger than the fold's own rounding, so it would excuse any error that rounding causes.
    """
    floats = [each[np.isfinite(each)] for each in expected[name] if each.dtype.kind == "f"]
    if not floats or [each.shape for each in expected[name]] != [each.shape for each in actual[name]]:
        return False  # as when a detector finds one box more
    distance = _distance(expected[name], actual[name])
    peak = max(float(np.abs(each).max(initial=name in job.bounded)) for each in floats)
    return distance == np.inf or (job.half and distance > job.bar * peak * sum(map(len, floats)) ** 0.5)


def _first_at_fault(job: Comparison) -> str | None:
    """The first fold behind which the two models have parted."""
    names = list(job.landmarks)
    if not names:
        return None
    try:
        sessions = (
            open_with_outputs(job.original, names),
            open_with_outputs(Source(job.folded, job.folded.parent), names),
        )
        for feeds in job.inputs.feeds():
            values = (run(session, feed, names) for session, feed in zip(sessions, feeds, strict=True))
            for name, old, new in zip(names, *values, strict=True):
                if (relative_error(old, new) or 0) > job.bar:
                    return job.landmarks[name]
    except Unrunnable:
        pass
    return None
