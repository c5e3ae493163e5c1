"""Judges each fold where it happens, by running its excerpts. This is work for the child process.

An excerpt runs on the values that the original model feeds it, and on seeded values that follow the subject's
statistics, which reach channels and branches that a run may leave idle.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from normserve.models.accuracy import relative_error
from normserve.models.fold.onnx.comparison import Inputs, open_with_outputs
from normserve.models.onnx.inputs import OPEN_EXTENTS
from normserve.models.onnx.runtime import Feed, Source, Unrunnable, open_session, run
from normserve.models.rounding import unit_roundoff
from normserve.tensors import DType

_OPEN_EXTENTS = ((2, 8), *OPEN_EXTENTS[:-1])
"""An inner value has many channels, so it starts smaller than an input, and is never as long as audio."""
_LEAST_ROWS = 32
_ARITHMETIC = 2.0**-19
"""The error of float32 sums, over the magnitudes of their terms: 32 roundings that all go one way."""
_SLACK = 2e-5
"""Of each value itself. A layer's long sums of one sign need it."""


class Probe(NamedTuple):
    """An input of an excerpt."""

    name: str
    shape: tuple[int | str | None, ...]
    tap: str | None
    """Its name in the original model, if a run of that can give it."""
    mean: np.ndarray
    deviation: np.ndarray


@dataclass(frozen=True)
class Trial:
    before: bytes
    after: bytes
    probes: list[Probe]
    dtypes: frozenset[DType]
    nodes: int
    """Before the fold. Each rounds once more."""


@dataclass(frozen=True)
class Finding:
    error: float | None = None
    """Relative to the largest value of each output. None if the excerpt could not be run."""
    wrong: bool = False
    """Whether some value is further off than rounding can explain."""
    reason: str = ""
    """Why it could not be run."""

    def worse(self, other: "Finding") -> "Finding":
        errors = [each.error for each in (self, other) if each.error is not None]
        return Finding(max(errors, default=None), self.wrong or other.wrong, self.reason or other.reason)


def run_trials(
    trials: Path, taps: Sequence[str], original: Source, inputs: Inputs | None
) -> Iterator[tuple[int, Finding]]:
    """Findings by the index of the trial. `trials` holds one pickle for each; with no `inputs`, nothing is tapped."""
    for number, tapped in enumerate(_tapped(taps, original, inputs)):
        with trials.open("rb") as file:
            index = 0
            while file.peek(1):
                if (trial := pickle.load(file)) is not None:
                    yield index, _judge(trial, tapped, seeded=number == 0)
                index += 1


def _tapped(taps: Sequence[str], original: Source, inputs: Inputs | None) -> Iterator[Feed]:
    """The original's values in each run. There is always one item, for the seeded values to run with."""
    runs = 0
    if inputs and taps:
        with suppress(Unrunnable):
            session = open_with_outputs(original, taps)
            for feed, _ in inputs.feeds(seeded=1):
                computed = [name for name in taps if name not in feed]
                yield feed | dict(zip(computed, run(session, feed, computed) if computed else (), strict=True))
                runs += 1
    if not runs:
        yield {}


def _judge(trial: Trial, tapped: Feed, seeded: bool) -> Finding:
    real = {probe.name: np.asarray(tapped[probe.tap], np.float32) for probe in trial.probes if probe.tap in tapped}
    is_whole = len(real) == len(trial.probes)
    if not (is_whole or seeded):
        return Finding()
    try:
        before = open_session(trial.before, threads=1)
    except Unrunnable as reason:
        return Finding(reason=str(reason))
    try:
        after = open_session(trial.after, threads=1)
    except Unrunnable:
        return Finding(np.inf, wrong=True)
    finding = _compare(trial, before, after, real) if is_whole else Finding()
    candidates = [[real[probe.name].shape for probe in trial.probes]] if finding.error is not None else []
    candidates += [[_extents(probe, extents) for probe in trial.probes] for extents in _OPEN_EXTENTS]
    for shapes in candidates if seeded else ():
        try:
            made_up = _compare(trial, before, after, _seeded(trial, shapes))
        except ValueError:
            made_up = Finding(reason=f"no input can be made with the extents {shapes}")
        finding = finding.worse(made_up)
        if made_up.error is not None:
            break
    return finding


def _extents(probe: Probe, open_extents: tuple[int, int]) -> tuple[int, ...]:
    first = _LEAST_ROWS if len(probe.shape) < 3 and open_extents == _OPEN_EXTENTS[0] else open_extents[0]
    return tuple(e if isinstance(e, int) else open_extents[1] if axis else first for axis, e in enumerate(probe.shape))


def _seeded(trial: Trial, shapes: list[tuple[int, ...]]) -> Feed:
    random, feed = np.random.default_rng(0), {}
    for probe, shape in zip(trial.probes, shapes, strict=True):
        mean, deviation = (
            np.float32(each).reshape(each.shape + (1,) * (len(shape) - each.ndim))
            for each in (probe.mean, probe.deviation)
        )
        feed[probe.name] = np.asarray(random.standard_normal(shape, np.float32) * deviation + mean)
    return feed


def _compare(trial: Trial, before: Any, after: Any, feed: Feed) -> Finding:
    try:
        *expected, averaged = run(before, feed)
    except Unrunnable as reason:
        return Finding(reason=str(reason))
    try:
        *actual, _ = run(after, feed)
    except Unrunnable as reason:
        return Finding(reason=str(reason)) if reason.lacks_memory else Finding(np.inf, wrong=True)
    # A runtime adds up an average term by term, and on a flat image all those roundings go one way.
    rounding = _ARITHMETIC + (trial.nodes + float(averaged) / 2) * unit_roundoff(DType.FLOAT32)
    rounding += 2 * max(map(unit_roundoff, trial.dtypes), default=0)
    limit = min(float(ml_dtypes.finfo(dtype.numpy).max) for dtype in (DType.FLOAT32, *trial.dtypes))
    finding, count = Finding(), len(expected) // 2
    for old, new, *terms in zip(expected[:count], actual[:count], expected[count:], actual[count:], strict=True):
        if old.shape != new.shape:
            return Finding(np.inf, wrong=True)
        with np.errstate(all="ignore"):
            magnitude = np.abs(terms[0]) + np.abs(terms[1])
            near = np.abs(new - old) <= rounding * magnitude + _SLACK * np.abs(old)
        wrong = (np.isfinite(old) & (magnitude < limit) & ~near).any()  # past the limit, it may have overflowed
        finding = finding.worse(Finding(relative_error(old, new), bool(wrong)))
    return finding if finding.error is not None else Finding(reason="none of its values is finite")
