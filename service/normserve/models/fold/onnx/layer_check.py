"""The second half of fold's check: runs the few nodes around each fold, before and after it, and compares them.

The nodes run on the values that the original model feeds them. They also run on seeded values that follow the batch
norm's statistics, which reach the channels and branches that a real run may leave idle.

The parent process prepares one `LayerCheck` for each fold, and a child process runs `check_layers` on them.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from normserve.models.accuracy import RunOutputs, peak_errors, shapes
from normserve.models.fold.onnx.draft import STANDARD_NORMAL, InputStatistics
from normserve.models.fold.onnx.magnitudes import AVERAGED_TERMS, MagnitudeSubgraph, magnitude_of
from normserve.models.onnx.comparator import RunInputs
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.inputs import DYNAMIC_SIZES
from normserve.models.onnx.runtime import Feed, OrtRunner, RunnableModel, Runner, Unrunnable
from normserve.models.onnx.subgraph import NodeSnapshot
from normserve.models.rounding import unit_roundoff
from normserve.tensors import DType

_DYNAMIC_SIZES = ((2, 8), *DYNAMIC_SIZES[:-1])
"""The sizes to try for dynamic dimensions: one for the first axis, and one for the others.

An intermediate tensor has many channels, so the first try is smaller than for a model's input, and the audio-length
size is left out.
"""
_MATRIX_ROWS = 32
"""The first size to try for the dynamic batch of a vector or a matrix, since two rows would be too few values."""
_SUM_ERROR = 2.0**-19
"""The error allowed in a float32 sum, relative to the sum of its terms' magnitudes. It equals 32 roundings in the same
direction.
"""
_VALUE_ERROR = 2e-5
"""An additional error allowed relative to the result. It covers long sums whose terms all have the same sign."""


class LayerInput(NamedTuple):
    """An input of the nodes around a fold."""

    name: str
    shape: tuple[int | str | None, ...]
    original_name: str | None
    """Its name in the original model, if a run of that model can give its value."""
    mean: np.ndarray
    """The mean of its seeded values."""
    deviation: np.ndarray
    """The standard deviation of its seeded values."""


@dataclass(frozen=True)
class LayerCheck:
    """The nodes around one fold as two small models, in a form that can be sent to the child process."""

    before: RunnableModel
    after: RunnableModel
    inputs: list[LayerInput]
    outputs: list[str]
    dtypes: frozenset[DType]
    nodes: int
    """The number of nodes before the fold. Each of them rounds its result once."""


@dataclass(frozen=True)
class FoldRecord:
    """The nodes that one fold changed or crossed, as they were before it and after it."""

    name: str
    before: list[NodeSnapshot]
    after: list[NodeSnapshot]
    original_names: dict[ir.Value, str]
    """The names in the original model of the values that these nodes read and write."""
    data: ir.Value
    """The input of the batch norm or chain that was folded."""
    statistics: InputStatistics
    """The mean and the deviation that `data` is expected to have."""
    dtypes: frozenset[DType]
    """The dtypes that the fold's new constants are rounded to, or that it crosses a Cast to."""

    @property
    def outputs(self) -> list[ir.Value]:
        read = {value for node in self.before for value in node.inputs}
        return [value for node in self.before for value in node.outputs if value not in read]

    def layer_check(self, editor: Editor, observable: set[str]) -> LayerCheck:
        """Builds the two small models that the child process compares.

        `observable` names the values that a run of the original model can return.
        """
        names: dict[ir.Value, str] = {}
        before, after = (MagnitudeSubgraph(editor, nodes, names) for nodes in (self.before, self.after))
        inputs = []
        for value in before.inputs:
            original_name = name if (name := self.original_names.get(value)) in observable else None
            statistics = self.statistics if value is self.data else STANDARD_NORMAL
            inputs.append(LayerInput(names[value], self._shape(editor, value), original_name, *statistics))
        outputs = self.outputs
        models = before.with_magnitudes(outputs), after.with_magnitudes(outputs)
        return LayerCheck(*models, inputs, [names[value] for value in outputs], self.dtypes, len(self.before))

    def _shape(self, editor: Editor, value: ir.Value) -> tuple[int | str | None, ...]:
        """The inferred shape of an input. For `data`, the shape of its statistics supplies the number of channels."""
        shape: tuple[int | str | None, ...] = editor.shapes.get(value, (None,))
        if value is not self.data:
            return shape
        own = self.statistics.mean.shape
        shape += (None,) * (len(own) - len(shape))
        leading = (known if known > 1 else extent for known, extent in zip(own, shape, strict=False))
        return (*leading, *shape[len(own) :])


@dataclass(frozen=True)
class LayerResult:
    """How the nodes around one fold compare before and after it."""

    error: float | None = None
    """The largest difference, relative to the largest value of its output. None if the nodes could not be run."""
    wrong: bool = False
    """Whether some value differs by more than rounding can explain."""
    reason: str = ""
    """Why the nodes could not be run."""

    def merged(self, other: "LayerResult") -> "LayerResult":
        """The worse of two results for the same fold."""
        errors = [each.error for each in (self, other) if each.error is not None]
        return LayerResult(max(errors, default=None), self.wrong or other.wrong, self.reason or other.reason)


_BROKEN = LayerResult(np.inf, wrong=True)


def check_layers(
    checks: Path, names: Sequence[str], original: RunnableModel, inputs: RunInputs | None
) -> Iterator[tuple[int, LayerResult]]:
    """Yields the index of a fold and its result, once for each run of the original model.

    The file `checks` holds one pickle for each fold: its LayerCheck, or None. `names` are the values of the original
    that the checks read. With no `inputs` the original is not run, and the checks get seeded values alone.
    """
    for run, values in enumerate(_original_values(names, original, inputs)):
        with checks.open("rb") as file:
            index = 0
            while file.peek(1):
                if (check := pickle.load(file)) is not None:
                    yield index, _run_check(check, values, also_seeded=run == 0)
                index += 1


def _original_values(names: Sequence[str], original: RunnableModel, inputs: RunInputs | None) -> Iterator[Feed]:
    """Yields the named values from each run of the original model.

    If the model cannot run, this yields one empty dict, so that the checks still run on seeded values.
    """
    ran = False
    if inputs and names:
        computed = [name for name in names if name not in inputs.types]
        with suppress(Unrunnable):
            runner = OrtRunner(original, values=computed) if computed else None
            for run in range(len(inputs.samples) or 1):
                feed = inputs.feed(run, original=True)
                yield feed | {name: array for name, [array] in (runner.run(feed) if runner else {}).items()}
                ran = True
    if not ran:
        yield {}


def _run_check(check: LayerCheck, values: Feed, also_seeded: bool) -> LayerResult:
    real = {i.name: np.asarray(values[i.original_name], np.float32) for i in check.inputs if i.original_name in values}
    has_real_inputs = len(real) == len(check.inputs)
    if not (has_real_inputs or also_seeded):
        return LayerResult()
    try:
        before = OrtRunner(check.before, threads=1)
    except Unrunnable as reason:
        return LayerResult(reason=str(reason))
    try:
        after = OrtRunner(check.after, threads=1)
    except Unrunnable:
        return _BROKEN
    result = _compare(check, before, after, real) if has_real_inputs else LayerResult()
    # Seeded values take the shapes of the real ones if those ran, and otherwise the first shapes that do run.
    candidates = [[real[each.name].shape for each in check.inputs]] if result.error is not None else []
    candidates += [[_fixed_shape(each, sizes) for each in check.inputs] for sizes in _DYNAMIC_SIZES]
    for input_shapes in candidates if also_seeded else ():
        try:
            seeded = _compare(check, before, after, _seeded_feed(check, input_shapes))
        except ValueError:
            seeded = LayerResult(reason=f"no input can be made with the shapes {input_shapes}")
        result = result.merged(seeded)
        if seeded.error is not None:
            break
    return result


def _fixed_shape(wanted: LayerInput, sizes: tuple[int, int]) -> tuple[int, ...]:
    batch = _MATRIX_ROWS if len(wanted.shape) < 3 and sizes == _DYNAMIC_SIZES[0] else sizes[0]
    return tuple(e if isinstance(e, int) else sizes[1] if axis else batch for axis, e in enumerate(wanted.shape))


def _seeded_feed(check: LayerCheck, input_shapes: list[tuple[int, ...]]) -> Feed:
    random, feed = np.random.default_rng(0), {}
    for wanted, shape in zip(check.inputs, input_shapes, strict=True):
        mean, deviation = (
            np.float32(each).reshape(each.shape + (1,) * (len(shape) - each.ndim))
            for each in (wanted.mean, wanted.deviation)
        )
        feed[wanted.name] = np.asarray(random.standard_normal(shape, np.float32) * deviation + mean)
    return feed


def _compare(check: LayerCheck, before: Runner, after: Runner, feed: Feed) -> LayerResult:
    try:
        expected = before.run(feed)
    except Unrunnable as reason:
        return LayerResult(reason=str(reason))
    try:
        actual = after.run(feed)
    except Unrunnable as reason:
        return LayerResult(reason=str(reason)) if reason.lacks_memory else _BROKEN
    if shapes(expected) != shapes(actual):
        return _BROKEN
    if not (errors := peak_errors({name: expected[name] for name in check.outputs}, actual)):
        return LayerResult(reason="none of its values is finite")
    return LayerResult(max(errors.values()), _exceeds_rounding(check, expected, actual))


def _exceeds_rounding(check: LayerCheck, expected: RunOutputs, actual: RunOutputs) -> bool:
    """Whether any element differs by more than the bound on its rounding error."""
    # A runtime adds up an average term by term, and on a flat image all of those roundings go the same way.
    rounding = _SUM_ERROR + (check.nodes + float(expected[AVERAGED_TERMS][0]) / 2) * unit_roundoff(DType.FLOAT32)
    rounding += 2 * max(map(unit_roundoff, check.dtypes), default=0)
    largest = min(float(ml_dtypes.finfo(dtype.numpy).max) for dtype in (DType.FLOAT32, *check.dtypes))
    for name in check.outputs:
        [old], [new] = expected[name], actual[name]
        with np.errstate(all="ignore"):
            magnitude = np.abs(expected[magnitude_of(name)][0]) + np.abs(actual[magnitude_of(name)][0])
            near = np.abs(new - old) <= rounding * magnitude + _VALUE_ERROR * np.abs(old)
        if (np.isfinite(old) & (magnitude < largest) & ~near).any():  # a larger magnitude may have overflowed
            return True
    return False
