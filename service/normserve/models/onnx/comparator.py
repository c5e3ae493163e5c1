"""Compares a rewritten model with its original. Fold, inspect and repair all do that here.

    baseline = run_original(OrtRunner(original), RunInputs(types, samples))
    errors, outputs = baseline.compare(OrtRunner(rewritten, provider), row_errors)

Either side can be any `Runner`, so the two may also be one model on two runtimes. The error measures are in
accuracy.py. To compare a few nodes instead of a whole model, cut them out with subgraph.py.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from normserve.models.accuracy import ErrorMeasure, RunOutputs
from normserve.models.onnx.inputs import DYNAMIC_SIZES, seeded_feed, sizes_to_try
from normserve.models.onnx.runtime import Feed, Runner, Unrunnable
from normserve.models.samples import InputType, read_samples

_SEEDED_RUNS = 2

RunProgress = Callable[[int, int], None]
"""Called before each run with the number of finished runs and the total number."""


@dataclass(frozen=True)
class RunInputs:
    """The inputs that both models run on: the user's samples or, if there are none, seeded random values."""

    types: Mapping[str, InputType]
    samples: Sequence[Path]
    """One file for each run. A file is read when its run starts."""
    dynamic_sizes: tuple[int, int] | None = None
    """The sizes that seeded values give to dynamic dimensions. With None, `run_original` finds sizes that work."""

    @property
    def runs(self) -> int:
        return len(self.samples) or _SEEDED_RUNS

    def feed(self, run: int, *, original: bool = False) -> Feed:
        """The inputs of one run. If a rewrite changes the model's inputs, a subclass converts them for the original."""
        if self.samples:
            return read_samples([self.samples[run]], self.types)[0].arrays
        return seeded_feed(self.types, run, self.dynamic_sizes or DYNAMIC_SIZES[0])


class InputsRejected(Unrunnable):
    """The original model loads, but does not run on the inputs."""

    def __init__(self, reason: str, sample: Path | None = None) -> None:
        super().__init__(reason)
        self.sample = sample
        """The sample that it failed on, or None for seeded values."""


@dataclass(frozen=True)
class Baseline:
    """The inputs that the original model ran on, and its outputs in each run."""

    inputs: RunInputs
    outputs: list[RunOutputs]

    def compare(
        self, rewritten: Runner, measure: ErrorMeasure, progress: RunProgress | None = None
    ) -> tuple[dict[str, float], list[RunOutputs]]:
        """Runs `rewritten` on the same inputs. Returns the `errors` of its outputs, and the outputs themselves."""
        outputs = list(_runs(rewritten, self.inputs, False, progress))
        return self.errors(outputs, measure), outputs

    def errors(self, outputs: Iterable[RunOutputs], measure: ErrorMeasure) -> dict[str, float]:
        """The largest error of each output in any run. An output that the measure could never judge is left out."""
        errors: dict[str, float] = {}
        for expected, actual in zip(self.outputs, outputs, strict=True):
            errors |= {name: max(error, errors.get(name, 0)) for name, error in measure(expected, actual).items()}
        return errors


def run_original(original: Runner, inputs: RunInputs, progress: RunProgress | None = None) -> Baseline:
    """Runs the original model on all the inputs, or raises InputsRejected.

    A model may accept only some sizes of its dynamic dimensions, so seeded values are tried in several sizes.
    """
    settled = inputs.samples or inputs.dynamic_sizes
    failures = []
    for attempt in [inputs] if settled else [replace(inputs, dynamic_sizes=s) for s in sizes_to_try(inputs.types)]:
        outputs = []
        try:
            for output in _runs(original, attempt, True, progress):
                outputs.append(output)
            return Baseline(attempt, outputs)
        except Unrunnable as reason:
            failures.append(InputsRejected(str(reason), inputs.samples[len(outputs)] if inputs.samples else None))
    raise failures[0]


def _runs(runner: Runner, inputs: RunInputs, original: bool, progress: RunProgress | None) -> Iterator[RunOutputs]:
    for run in range(inputs.runs):
        if progress:
            progress(run, inputs.runs)
        yield runner.run(inputs.feed(run, original=original))
