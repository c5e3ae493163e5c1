"""Checks a folded model at its outputs, where ONNX Runtime can run it, and each fold where it happens."""

import pickle
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

import onnx_ir as ir

from normserve.errors import quoted
from normserve.models import child
from normserve.models.accuracy import default_bar
from normserve.models.child import ChildLimits
from normserve.models.fold.onnx.comparison import Baseline, Broken, Comparison, Difference, Inputs, NoBaseline, compare
from normserve.models.fold.onnx.excerpts import Excerpt
from normserve.models.fold.onnx.trials import Finding, run_trials
from normserve.models.fold.options import Options
from normserve.models.fold.report import Verdict, past_the_bar
from normserve.models.onnx.constants import FLOATS, HALVES
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.graph import REARRANGING, op, operand
from normserve.models.onnx.runtime import Source
from normserve.models.option_names import option
from normserve.models.refusals import CannotRewrite

_HANGS = 10
"""A folded model that is stopped after this many times the original's time does not count as merely slow."""
_MAX_SUSPECTS = 3


@dataclass
class Check:
    file: ModelFile
    editor: Editor
    excerpts: list[Excerpt]
    inputs: Inputs
    options: Options
    deadline: float
    lossy: dict[str, str] = field(default_factory=dict)
    """After `run`: the folds whose algebra is right, but which lose too many digits, with the reason to keep each."""

    def run(self) -> Verdict:
        self.file.workspace.progress("Verifying", 0, None)
        original = self.file.runnable()
        half = not HALVES.isdisjoint(self.editor.constants.dtypes.values()) or any(
            tensor.dtype in HALVES for graph in self.editor.model.graphs() for tensor in graph.initializers.tensors()
        )
        whole, runs = self._compare(original, half)
        findings = self._try_each(original, runs)
        verdict = self._verdict(whole, findings)

        if faults := self._faults(findings):
            error, bar = max(faults.values())
            why = past_the_bar(error, bar) if error > bar else f"an error of {error:.2g} is more than rounding explains"
            return verdict.failed(f"where a fold happens, {why}", list(faults))
        if isinstance(whole, Broken):
            return verdict.failed(f"the original runs and the folded model does not ({whole.reason})", [])
        if isinstance(whole, Difference) and whole.error > self.options.bar(half):
            why = f"at the output {quoted(whole.output, 200)}, {past_the_bar(whole.error, self.options.bar(half))}"
            if whole.first_at_fault:
                return verdict.failed(why, [whole.first_at_fault])
            ranked = sorted(zip(self.excerpts, findings, strict=True), key=lambda pair: -(pair[1].error or 0))
            suspects = [excerpt.name for excerpt, _ in ranked[:_MAX_SUSPECTS]]
            return verdict.failed(
                f"{why}; no one fold is past it, so those with the largest errors are named", suspects
            )
        return verdict

    def _limits(self, share: float) -> ChildLimits:
        return replace(self.file.workspace.limits, seconds=share * max(self.deadline - time.monotonic(), 0))

    def _compare(self, original: Source, half: bool) -> tuple[Difference | Broken | NoBaseline, Inputs | None]:
        """How the outputs compare, and the inputs on which the original runs."""
        graph = self.editor.model.graph
        floats = (v for v in self.editor.new_constants if v.is_initializer() and v.graph is graph and v.dtype in FLOATS)
        job = Comparison(
            original,
            self.file.workspace.staged,
            self.inputs,
            self.options.bar(half),
            frozenset(value.name or "" for value in graph.outputs if _is_bounded(value)),
            nudged=[value.name or "" for value in floats if self.options.max_error is None],
            half=half,
            landmarks=self._landmarks(),
            advice=f"{option('sample')} or {option('input_shape')} may help",
        )
        limits, baseline = self._limits(0.5), None
        try:
            for item in child.stream(partial(compare, job), limits, self.file.nbytes):
                if isinstance(item, Baseline):
                    baseline = item
                elif isinstance(item, NoBaseline):
                    return item, item.runs
                else:
                    return item, baseline.inputs if baseline else None
        except child.Stopped as stopped:
            slow = isinstance(stopped, child.OutOfTime) and baseline and _HANGS * baseline.seconds > limits.seconds
            if baseline is None or slow or isinstance(stopped, child.OutOfMemory):
                return NoBaseline(f"it {stopped}"), None
            return Broken(f"it {stopped}"), None
        raise AssertionError("compare ends with a result")

    def _computed(self) -> set[str]:
        """The values of the original's main graph."""
        graph = self.file.proto.graph
        inputs = (name for name, kind in self.inputs.types.items() if not kind.optional)
        return {*inputs, *(name for node in graph.node for name in node.output if name)}

    def _landmarks(self) -> dict[str, str]:
        """Each fold's results, but for those that another fold has changed by passing through them."""
        steps = (step for excerpt in self.excerpts for step in excerpt.before)
        touched = Counter(value for step in steps for value in step.outputs)
        folds = {
            excerpt.original_names.get(value): excerpt.name
            for excerpt in self.excerpts
            for value in excerpt.outputs
            if touched[value] == 1 or value is excerpt.after[-1].outputs[0]
        }
        computed = self._computed()
        names = (value.name for node in self.editor.model.graph for value in node.outputs)
        return {name: folds[name] for name in names if name in folds and name in computed}

    def _try_each(self, original: Source, runs: Inputs | None) -> list[Finding]:
        workspace, total = self.file.workspace, len(self.excerpts)
        findings, tappable = [Finding()] * total, self._computed()
        taps: dict[str, None] = {}
        path = workspace.scratch / "trials"
        with path.open("wb") as file:
            for index, excerpt in enumerate(self.excerpts):
                workspace.progress("Preparing the check", index, total)
                try:
                    trial = excerpt.trial(self.editor, tappable)
                except CannotRewrite as reason:
                    pickle.dump(None, file)
                    findings[index] = Finding(reason=str(reason))
                else:
                    pickle.dump(trial, file)
                    taps |= dict.fromkeys(probe.tap for probe in trial.probes if probe.tap)
        attempts = [runs, None] if runs else [None]  # tapped values may not fit in memory, and seeded ones must then do
        for inputs in attempts if total else ():
            work = partial(run_trials, path, list(taps), original, inputs)
            steps = total * max(len(inputs.samples) if inputs else 1, 1)
            try:
                limits = self._limits(0.75 if inputs else 1)
                for done, (index, finding) in enumerate(child.stream(work, limits, self.file.nbytes)):
                    workspace.progress("Verifying each fold", done, steps)
                    findings[index] = findings[index].worse(finding)
                break
            except child.Stopped as stopped:
                findings = [finding.worse(Finding(reason=f"it {stopped}")) for finding in findings]
        path.unlink()
        return findings

    def _faults(self, findings: list[Finding]) -> dict[str, tuple[float, float]]:
        """The errors and the bars of the folds that fail. A bar that the caller has raised excuses even a wrong one."""
        faults = {}
        for excerpt, finding in zip(self.excerpts, findings, strict=True):
            half = any(dtype.itemsize == 2 for dtype in excerpt.dtypes)
            error, bar = finding.error or 0, self.options.bar(half)
            if error > bar or (finding.wrong and bar <= default_bar(half)):
                faults[excerpt.name] = error, bar
                if not finding.wrong and error > default_bar(half):
                    self.lossy[excerpt.name] = f"rounding the fold would cost an error of {error:.2g} on its values"
        if any(finding.wrong for finding in findings):
            faults = {name: fault for name, fault in faults.items() if name not in self.lossy} or faults
        return faults

    def _verdict(self, whole: Difference | Broken | NoBaseline, findings: list[Finding]) -> Verdict:
        errors = [finding.error for finding in findings if finding.error is not None]
        untried = [(e.name, f.reason) for e, f in zip(self.excerpts, findings, strict=True) if f.error is None]
        warnings = []
        if isinstance(whole, NoBaseline) and whole.runs:
            reason = f"the whole model runs, but {whole.reason}"
        elif not isinstance(whole, Difference):
            reason = f"the whole model could not be run ({whole.reason})"
        elif whole.sensitive:
            reason = "an output past the bar is too sensitive to judge the folds"
            warnings = [
                f"The output {name} differs by {error:.2g}, and moves as far when the new weights are nudged by a "
                "tenth of the bar. Compare the two models on your own data."
                for name, error in whole.sensitive.items()
            ]
        else:
            for name, why in untried[:1]:
                warnings.append(f"{len(untried)} of the folds, such as {name}, were judged at the outputs alone: {why}")
            return Verdict("model", max([whole.error, *errors]), warnings=warnings)
        if untried:
            name, why = untried[0]
            return Verdict("none", None, f"{reason}, and the nodes around {name} could not be run ({why})", warnings)
        if not errors:
            return Verdict("none", None, f"{reason}, and nothing was folded", warnings)
        return Verdict("layers", max(errors), reason, warnings)


def _is_bounded(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()) is not None and op(node) in REARRANGING:
        value = operand(node, 0)
    return value is not None and op(value.producer()) in ("Sigmoid", "HardSigmoid")
