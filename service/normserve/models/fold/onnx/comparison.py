"""Runs a model and its folded twin on the same seeded inputs. This is the child process's side of the check."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from normserve.models.accuracy import relative_error
from normserve.models.fold.report import check_failed
from normserve.models.onnx.runtime import Unrunnable, open_session, run

Shapes = Mapping[str, Sequence[int | str | None]]
Feeds = dict[str, np.ndarray]

_OPEN_EXTENTS = ((2, 32), (1, 64), (1, 224), (2, 7), (8, 8), (1, 1))
"""Values for an open first axis and for the other open axes, tried in turn until the original runs."""
_TRIALS = 2
_MAX_THREADS = 4


def compare(pairs: Sequence[tuple[Path, Path]], shapes: Shapes) -> list[float | str]:
    """For each original and its twin, the error, or the reason why the original gives nothing to compare with."""
    results: list[float | str] = []
    for original, folded in pairs:
        try:
            results.append(_compare(original, folded, shapes))
        except Unrunnable as reason:
            results.append(str(reason))
    return results


def _compare(original: Path, folded: Path, shapes: Shapes) -> float:
    feeds, expected = _baseline(original, shapes)
    try:
        actual = _run(open_session(folded), feeds)
    except Unrunnable as reason:
        if "alloc" in str(reason):
            raise MemoryError from None
        raise check_failed(f"the original runs and it does not; {reason}") from None
    error = _worst(expected, actual)
    if error is None:
        raise Unrunnable("no output is finite on seeded inputs")
    return error


def _baseline(original: Path, shapes: Shapes) -> tuple[list[Feeds], list[np.ndarray]]:
    session = open_session(original)
    inputs = sorted((each.name, each.type, shapes.get(each.name, each.shape)) for each in session.get_inputs())
    is_open = any(not isinstance(extent, int) for _, _, shape in inputs for extent in shape)
    reasons = []
    for first, other in _OPEN_EXTENTS if is_open else _OPEN_EXTENTS[:1]:
        feeds: list[Feeds] = [{} for _ in range(_TRIALS)]
        for trial, feed in enumerate(feeds):
            random = np.random.default_rng(trial)
            for name, kind, shape in inputs:
                extents = [e if isinstance(e, int) else other if axis else first for axis, e in enumerate(shape)]
                try:
                    feed[name] = _values(random, trial, name, kind, extents)
                except ValueError:
                    raise Unrunnable(f"input {name} cannot be made with the extents {extents}") from None
        try:
            expected = _run(session, feeds)
        except Unrunnable as reason:
            reasons.append(f"{reason}; input_shape may help" if is_open else str(reason))
            continue
        if _worst(expected[: len(again := _run(session, feeds[:1]))], again):
            raise Unrunnable("its outputs change from run to run")
        return feeds, expected
    raise Unrunnable(reasons[0])


def _values(random: np.random.Generator, trial: int, name: str, kind: str, shape: list[int]) -> np.ndarray:
    try:
        element = kind.removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype({"float": "float32"}.get(element, element))
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind == "f":
        return np.asarray(random.standard_normal(shape, np.float32), dtype)
    if dtype.kind not in "biu":
        raise Unrunnable(f"input {name} is a {kind}, for which there are no seeded values")
    if np.prod(shape) == 1:  # a condition or a trip count: take both branches, and loop once and twice
        return np.full(shape, trial == 0 if dtype.kind == "b" else trial + 1, dtype)
    pixels = dtype == np.uint8  # other integers are indices or masks
    return random.integers(0, 256 if pixels else 2, shape).astype(dtype)


def _run(session: Any, feeds: list[Feeds]) -> list[np.ndarray]:
    return [array for feed in feeds for array in run(session, feed)]


def _worst(expected: list[np.ndarray], actual: list[np.ndarray]) -> float | None:
    if len(expected) != len(actual):
        return np.inf
    errors = (
        relative_error(one, other) if one.dtype.kind in "fbiu" else 0 if np.array_equal(one, other) else np.inf
        for one, other in zip(expected, actual, strict=True)
    )
    return max((error for error in errors if error is not None), default=None)
