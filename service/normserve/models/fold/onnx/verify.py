"""Fold's check: decides whether a folded ONNX model is right, and names the folds at fault if it is not.

It has two halves, each in a child process. output_check.py compares the outputs of the whole model, where ONNX Runtime
can run it. layer_check.py compares the nodes around each fold.
"""

import pickle
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

import onnx_ir as ir

from normserve import child
from normserve.child import ChildLimits
from normserve.errors import quoted
from normserve.memory_errors import memory_is_limited
from normserve.models.accuracy import default_tolerance
from normserve.models.fold.onnx.layer_check import FoldRecord, LayerResult, check_layers
from normserve.models.fold.onnx.output_check import (
    Compared,
    FoldedModelFails,
    NotCompared,
    OriginalRan,
    OutputCheck,
    OutputResult,
    check_outputs,
)
from normserve.models.fold.options import FoldOptions
from normserve.models.fold.report import FoldVerdict, past_the_tolerance
from normserve.models.onnx.comparator import RunInputs
from normserve.models.onnx.constants import FLOATS, HALVES
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.graph import REARRANGING, op, operand
from normserve.models.onnx.runtime import RunnableModel
from normserve.models.refusals import CannotRewrite
from normserve.pipeline.options import option

_HANG_FACTOR = 10
"""A folded model that times out counts as hung if it had this many times as long as the original took."""
_MAX_SUSPECTS = 3


@dataclass
class FoldVerifier:
    """Checks the folded model that has been written to the workspace."""

    file: ModelFile
    editor: Editor
    records: list[FoldRecord]
    inputs: RunInputs
    options: FoldOptions
    deadline: float
    lossy: dict[str, str] = field(default_factory=dict)
    """Filled by `run`: the folds that are algebraically right but lose too many digits, with the reason for each."""

    def run(self) -> FoldVerdict:
        self.file.workspace.progress("Verifying", 0, None)
        original = self.file.runnable()
        half = not HALVES.isdisjoint(self.editor.constants.dtypes.values()) or any(
            tensor.dtype in HALVES for graph in self.editor.model.graphs() for tensor in graph.initializers.tensors()
        )
        whole, usable_inputs = self._check_outputs(original, half)
        results = self._check_layers(original, usable_inputs)
        verdict = self._verdict(whole, results)

        if faults := self._faults(results):
            error, tolerance = max(faults.values())
            why = (
                past_the_tolerance(error, tolerance)
                if error > tolerance
                else f"an error of {error:.2g} is more than rounding explains"
            )
            return verdict.failed(f"where a fold happens, {why}", list(faults))
        if isinstance(whole, FoldedModelFails):
            return verdict.failed(f"the original runs and the folded model does not ({whole.reason})", [])
        if isinstance(whole, Compared) and whole.error > (tolerance := self.options.tolerance(half)):
            why = f"at the output {quoted(whole.output, 200)}, {past_the_tolerance(whole.error, tolerance)}"
            if whole.first_at_fault:
                return verdict.failed(why, [whole.first_at_fault])
            ranked = sorted(zip(self.records, results, strict=True), key=lambda pair: -(pair[1].error or 0))
            suspects = [record.name for record, _ in ranked[:_MAX_SUSPECTS]]
            return verdict.failed(
                f"{why}; no single fold exceeds the tolerance, so those with the largest errors are named", suspects
            )
        return verdict

    def _limits(self, share: float) -> ChildLimits:
        """Limits for a child process that may use the fraction `share` of the remaining time."""
        return replace(self.file.workspace.limits, seconds=share * max(self.deadline - time.monotonic(), 0))

    def _check_outputs(self, original: RunnableModel, half: bool) -> tuple[OutputResult, RunInputs | None]:
        """Compares the outputs. Also returns the inputs that the original ran on, or None if it did not run."""
        graph = self.editor.model.graph
        floats = (v for v in self.editor.new_constants if v.is_initializer() and v.graph is graph and v.dtype in FLOATS)
        job = OutputCheck(
            original,
            self.file.workspace.staged,
            self.inputs,
            self.options.tolerance(half),
            frozenset(value.name or "" for value in graph.outputs if _comes_from_sigmoid(value)),
            new_weights=[value.name or "" for value in floats if self.options.max_error is None],
            half=half,
            fold_outputs=self._fold_outputs(),
            advice=f"{option('sample')} or {option('input_shape')} may help",
        )
        limits, original_ran = self._limits(0.5), None
        try:
            for item in child.stream(partial(check_outputs, job), limits, self.file.nbytes):
                if isinstance(item, OriginalRan):
                    original_ran = item
                elif isinstance(item, NotCompared):
                    return item, item.inputs
                else:
                    return item, original_ran.inputs if original_ran else None
        except child.Stopped as stopped:
            slow = (
                isinstance(stopped, child.OutOfTime)
                and original_ran
                and _HANG_FACTOR * original_ran.seconds > limits.seconds
            )
            if original_ran is None or slow or isinstance(stopped, child.OutOfMemory):
                return NotCompared(f"it {stopped}"), None
            return FoldedModelFails(f"it {stopped}"), None
        raise AssertionError("check_outputs ends with a result")

    def _observable(self) -> set[str]:
        """The names of the values that a run of the original can give: those of its main graph."""
        graph = self.file.proto.graph
        inputs = (name for name, kind in self.inputs.types.items() if not kind.optional)
        return {*inputs, *(name for node in graph.node for name in node.output if name)}

    def _fold_outputs(self) -> dict[str, str]:
        """Maps the name of each fold's output to the name of the fold.

        An output that another fold crossed is left out, because its value is meant to differ between the two models.
        """
        nodes = (node for record in self.records for node in record.before)
        touched = Counter(value for node in nodes for value in node.outputs)
        folds = {
            record.original_names.get(value): record.name
            for record in self.records
            for value in record.outputs
            if touched[value] == 1 or value is record.after[-1].outputs[0]
        }
        observable = self._observable()
        names = (value.name for node in self.editor.model.graph for value in node.outputs)
        return {name: folds[name] for name in names if name in folds and name in observable}

    def _check_layers(self, original: RunnableModel, usable_inputs: RunInputs | None) -> list[LayerResult]:
        """Compares the nodes around each fold. There is one result for each record."""
        workspace, total = self.file.workspace, len(self.records)
        results, observable = [LayerResult()] * total, self._observable()
        needed: dict[str, None] = {}
        path = workspace.scratch / "layer_checks"
        with path.open("wb") as file:
            for index, record in enumerate(self.records):
                workspace.progress("Preparing the check", index, total)
                try:
                    check = record.layer_check(self.editor, observable)
                except CannotRewrite as reason:
                    pickle.dump(None, file)
                    results[index] = LayerResult(reason=str(reason))
                else:
                    pickle.dump(check, file)
                    needed |= dict.fromkeys(each.original_name for each in check.inputs if each.original_name)
        # The original's inner values may not fit in memory. The second attempt then uses seeded values alone.
        attempts = [usable_inputs, None] if usable_inputs else [None]
        for inputs in attempts if total else ():
            work = partial(check_layers, path, list(needed), original, inputs)
            steps = total * max(len(inputs.samples) if inputs else 1, 1)
            try:
                limits = self._limits(0.75 if inputs else 1)
                for done, (index, result) in enumerate(child.stream(work, limits, self.file.nbytes)):
                    workspace.progress("Verifying each fold", done, steps)
                    results[index] = results[index].merged(result)
                break
            except child.Stopped as stopped:
                if isinstance(stopped, child.OutOfMemory) and not inputs and memory_is_limited():
                    raise MemoryError from None  # The user's own limit leaves no room even for the smallest check.
                results = [result.merged(LayerResult(reason=f"it {stopped}")) for result in results]
        path.unlink()
        return results

    def _faults(self, results: list[LayerResult]) -> dict[str, tuple[float, float]]:
        """The error and the tolerance of each fold that fails.

        A fold whose error is more than rounding can explain is wrong. It fails even within the tolerance, unless the
        user has raised the tolerance above the default. If any fold is wrong, the folds that merely lose precision are
        left out of the result.
        """
        faults = {}
        for record, result in zip(self.records, results, strict=True):
            half = any(dtype.itemsize == 2 for dtype in record.dtypes)
            error, tolerance = result.error or 0, self.options.tolerance(half)
            if error > tolerance or (result.wrong and tolerance <= default_tolerance(half)):
                faults[record.name] = error, tolerance
                if not result.wrong and error > default_tolerance(half):
                    self.lossy[record.name] = f"rounding the fold would cost an error of {error:.2g} on its values"
        if any(result.wrong for result in results):
            faults = {name: fault for name, fault in faults.items() if name not in self.lossy} or faults
        return faults

    def _verdict(self, whole: OutputResult, results: list[LayerResult]) -> FoldVerdict:
        """Says how much was verified: the whole `model`, only the `layers` around each fold, or `none`."""
        errors = [result.error for result in results if result.error is not None]
        unchecked = [
            (fold.name, each.reason) for fold, each in zip(self.records, results, strict=True) if each.error is None
        ]
        warnings = []
        if isinstance(whole, NotCompared) and whole.inputs:
            reason = f"the whole model runs, but {whole.reason}"
        elif not isinstance(whole, Compared):
            reason = f"the whole model could not be run ({whole.reason})"
        elif whole.sensitive:
            reason = "an output past the tolerance is too sensitive to judge the folds"
            warnings = [
                f"The output {name} differs by {error:.2g}, and moves as far when the new weights are nudged by a "
                "tenth of the tolerance. Compare the two models on your own data."
                for name, error in whole.sensitive.items()
            ]
        else:
            for name, why in unchecked[:1]:
                warnings.append(
                    f"{len(unchecked)} of the folds, such as {name}, were checked only at the model's outputs: {why}"
                )
            return FoldVerdict("model", max([whole.error, *errors]), warnings=warnings)
        if unchecked:
            name, why = unchecked[0]
            return FoldVerdict(
                "none", None, f"{reason}, and the nodes around {name} could not be run ({why})", warnings
            )
        if not errors:
            return FoldVerdict("none", None, f"{reason}, and nothing was folded", warnings)
        return FoldVerdict("layers", max(errors), reason, warnings)


def _comes_from_sigmoid(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()) is not None and op(node) in REARRANGING:
        value = operand(node, 0)
    return value is not None and op(value.producer()) in ("Sigmoid", "HardSigmoid")
