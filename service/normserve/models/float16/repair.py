"""The work of `repair`: inspects a model, rewrites its norms, writes it, and inspects the file that was written.

If the outputs move by more than the tolerance in float32, a second try spells out each norm operator, unless a guard
can keep its output within 1e-6. If that fails too, `_explain_drift` compares each rewritten value with the old one.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from normserve.errors import Invalid, quoted
from normserve.models.accuracy import row_errors
from normserve.models.float16.conversion import to_float16
from normserve.models.float16.inspection import (
    Inspection,
    inputs_for,
    measure,
    open_model,
    raise_if_out_of_memory,
    read_model,
)
from normserve.models.float16.on_target import Need, open_targets
from normserve.models.float16.options import RepairOptions
from normserve.models.float16.probes import MAX_ERROR
from normserve.models.float16.report import (
    Float32Node,
    InspectedNorm,
    RepairedNorm,
    RepairReport,
    Safety,
    reported_error,
)
from normserve.models.float16.rewrite import Outcomes, Rewriter
from normserve.models.float16.trace import Trace, Weights
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.find import Findings, find_norms
from normserve.models.norms.norm import Norm, SpelledNorm
from normserve.models.norms.sums_of_squares import RootGroup
from normserve.models.onnx import inlining
from normserve.models.onnx.comparator import RunInputs
from normserve.models.onnx.constants import HALVES
from normserve.models.onnx.editor import Editor, open_editor
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.runtime import OrtRunner, RunnableModel, Unrunnable, utf8_path
from normserve.models.onnx.targets import Target
from normserve.models.refusals import unknown_name
from normserve.models.workspace import Workspace
from normserve.pipeline.options import option
from normserve.pipeline.publish import Destinations

_MAX_HARM = 0.005
"""A repair fails if it raises the error that is measured on a target by more than this."""
_FLOAT32_ROUNDING = 1e-5
"""A relative difference up to this size is float32's own rounding."""
_ONE_PASS_ROUNDING = 1e-6
"""The rounding error of a variance computed as mean(x²) − mean(x)² is at most this times (mean / deviation)²."""


@dataclass(frozen=True)
class _Written:
    """What one try at rewriting the model did, with the inspection of the original."""

    before: Inspection
    outcomes: list[tuple[bool, str]]
    """For each norm, whether it was repaired, and how or why not."""
    protected_roots: list[bool]
    """For each of the other roots, whether it was protected."""
    scaled_layers: list[str]
    changed: bool
    tolerance: float


class _BrokenModel(Exception):
    """The new model is invalid, or does not run, although the original is valid and runs."""


def repair_model(workspace: Workspace, options: RepairOptions) -> RepairReport:
    """Leaves the new model at `workspace.staged`."""
    # A model that is to be converted is first written and checked in its own types, in a folder of its own.
    draft = replace(workspace, staged=workspace.scratch / "draft" / "model") if options.dtype else workspace
    draft.staged.parent.mkdir(exist_ok=True)
    before, errors = None, {}
    with open_targets(workspace, options) as targets:
        try:
            # The first try keeps norm operators fused where it can, which is faster and nearly always accurate enough.
            for exact in (False, True):
                written = _write(draft, options, targets, before, exact)
                before = written.before
                error = errors[exact] = _float32_error(draft, written, options)
                if (error or 0) <= written.tolerance:
                    return _finish(workspace, draft, written, error, options, targets)
            for exact, error in errors.items() if options.max_error is None else ():
                if why := _explain_drift(workspace, options, written.before, exact):
                    written = _write(draft, options, targets, before, exact)
                    report = _finish(workspace, draft, written, error, options, targets)
                    report.warnings.append(f"the outputs move by {error:.2g} in float32: {why}")
                    return report
        except _BrokenModel as broken:
            return _report(written, None, None).model_copy(update={"failure": str(broken)})
    failure = (
        f"its outputs move by {error:.2g} in float32, and the tolerance is {written.tolerance:g}. "
        f"Set {option('max_error')} to accept that, or {option('exclude')} the norms at fault"
    )
    return _report(written, None, error).model_copy(update={"failure": failure})


def _float32_error(draft: Workspace, written: _Written, options: RepairOptions) -> float | None:
    """How far the rewrite moves the outputs in float32. None if that was not measured."""
    baseline = written.before.baseline
    if not written.changed:
        return 0.0 if baseline else None
    if options.no_verify:
        return None
    _check_validity(draft)
    if baseline is None:
        return None
    file, findings = _open_staged(draft)
    try:
        trace = Trace(findings, Weights(), strict=False)
        errors, _ = baseline.compare(trace, row_errors, partial(file.workspace.progress, "Running in float32"))
    except Unrunnable as reason:
        raise_if_out_of_memory(reason)
        raise _BrokenModel(f"the original runs, but the new model does not: {reason}") from None
    return reported_error(errors)


def _finish(
    workspace: Workspace,
    draft: Workspace,
    written: _Written,
    error: float | None,
    options: RepairOptions,
    targets: Sequence[Target],
) -> RepairReport:
    """Converts the new model if that was asked for, and inspects the file that the user will get."""
    kept: list[Float32Node] = []
    if options.dtype:
        kept = _convert(draft, workspace, options.keep_io_types)
    after: Inspection | None = written.before
    if options.dtype or written.changed or (written.before.report.float16_error or 0) > options.max_float16_error:
        after = None if options.no_verify else _inspect_staged(workspace, written.before, options, targets)
    report = _report(written, after, error).model_copy(update={"kept_float32": kept})
    for target in report.targets:
        old, new = target.float16_error, target.float16_error_after
        if old is not None and new is not None and new > old + _MAX_HARM:
            report.failure = (
                f"on {target.name} the error of its outputs rises from {old:.2g} to {new:.2g}. "
                f"Use {option('exclude')} to leave some norms as they are"
            )
    return report


def _convert(draft: Workspace, workspace: Workspace, keep_io_types: bool) -> list[Float32Node]:
    workspace.progress("Converting to float16", 0, None)
    file = read_model(replace(draft, source=draft.staged, destinations=Destinations()))
    editor = open_editor(file)
    kept = to_float16(editor, keep_io_types)
    replace(file, workspace=workspace).write(editor.model)
    return kept


def _write(
    workspace: Workspace, options: RepairOptions, targets: Sequence[Target], before: Inspection | None, exact: bool
) -> _Written:
    file, findings = open_model(workspace)
    excluded = _excluded(findings, options.exclude)
    if before is None:
        inputs = inputs_for(findings, options.sample)
        before = measure(file, findings, inputs, targets, convert=options.dtype is not None)
        if Need.SMALLER_INPUT in before.needs:
            before = _without_useless_rewrites(file, options, before)
    halves = not HALVES.isdisjoint(findings.facts.dtypes.values())
    tolerance = options.tolerance(halves)

    workspace.progress("Rewriting", 0, None)
    rewriter, outcomes = _rewrite(findings, options, before, exact)
    if rewriter.editor.touched:
        only_norms = not (rewriter.protected or rewriter.scaled_layers)
        keeps_calls = file.proto.functions and only_norms
        editor = _with_fewer_calls_inlined(file, rewriter, outcomes) if keeps_calls else rewriter.editor
        editor.sweep()
        file.write(editor.model)
    else:
        file.write_unchanged()
    listed = [
        outcomes.get(norm, (False, "it is excluded" if norm in excluded else _why_kept(row)))
        for norm, row in zip(findings.norms, before.report.norms, strict=True)
    ]
    protected = [root in rewriter.protected for root in findings.other_roots]
    return _Written(before, listed, protected, rewriter.scaled_layers, bool(rewriter.editor.touched), tolerance)


def _why_kept(norm: InspectedNorm) -> str:
    if norm.float16 is Safety.AT_RISK:
        return f"{norm.cause}, but no weights before it can be scaled down"
    return norm.cause or "it is safe"


def _rewrite(findings: Findings, options: RepairOptions, before: Inspection, exact: bool) -> tuple[Rewriter, Outcomes]:
    excluded, needs = _excluded(findings, options.exclude), zip(findings.norms, before.needs, strict=True)
    chosen = [norm for norm, need in needs if norm not in excluded and (options.all or need)]
    rewriter = Rewriter(findings, dict(zip(findings.norms, before.readings, strict=True)), exact)
    for group, at_risk in zip(findings.root_groups, before.roots_at_risk, strict=True):
        if (options.all or at_risk) and group not in excluded:
            rewriter.protect(group)
    return rewriter, rewriter.rewrite(chosen, before.large_layers)


def _without_useless_rewrites(file: ModelFile, options: RepairOptions, before: Inspection) -> Inspection:
    """Tries the rewrite on a copy, and drops each norm that needs only a smaller input but cannot be given one."""
    findings = find_norms(GraphFacts(open_editor(file)))
    scaled = _rewrite(findings, options, before, exact=False)[0].scaled
    pairs = zip(findings.norms, before.needs, strict=True)
    needs = [Need.NOTHING if need is Need.SMALLER_INPUT and norm not in scaled else need for norm, need in pairs]
    return replace(before, needs=needs)


def _explain_drift(workspace: Workspace, options: RepairOptions, before: Inspection, exact: bool) -> str | None:
    """Why the outputs moved past the tolerance, if the cause lies in the original model and not in the repair.

    A vocoder's phase or a quantizer's step turns any rounding error into a large one, whatever the rewrite. And a norm
    that computes its variance in one pass may be wrong in float32 too, where the repaired norm is right.
    """
    rewriter, outcomes = _rewrite(open_model(workspace)[1], options, before, exact)
    workspace.progress("Checking each rewritten value", 0, None)
    error = _largest_replacement_error(rewriter.facts, before.inputs)
    if error <= _FLOAT32_ROUNDING:
        return f"each rewritten value is within {error:.2g} of the old one, but this model amplifies rounding errors"
    for norm in outcomes:
        read = rewriter.readings[norm]
        if isinstance(norm, SpelledNorm) and norm.one_pass and read and error <= _ONE_PASS_ROUNDING * read.offset**2:
            return f"the old {norm.name} loses digits there too, since it takes the variance in one pass"
    return None


def _largest_replacement_error(facts: GraphFacts, inputs: RunInputs) -> float:
    """The largest difference between a replaced value and its replacement, relative to the peak of the value.

    The editor must not have been swept, so that both are still computed, from the same inputs. Probes compare them
    inside the graph, because all of these values together might not fit in memory as outputs.
    """
    editor = facts.editor
    partners = editor.replacements | {new: old for old, new in editor.replacements.items()}

    def probe_difference(trace: Trace, node: ir.Node) -> None:
        fp32 = trace.fp32
        for value in node.outputs:
            if facts.is_float(value) and value in partners and (partners[value], False) in trace.names:
                one, other = fp32.read(value), fp32.read(partners[value])
                peak = fp32("Add", fp32("ReduceMax", fp32("Abs", one)), 1e-30)
                trace.probe(value, "ReduceMax", fp32("Div", fp32("Abs", fp32("Sub", one, other)), peak))

    findings = find_norms(GraphFacts(Editor(editor.model, editor.names)))
    try:
        trace = Trace(findings, Weights(), strict=False, after_node=probe_difference)
        for run in range(inputs.runs):
            trace.run(inputs.feed(run))
    except Unrunnable:
        return np.inf
    return float(np.max(list(trace.readings(inputs.runs).values()), initial=0))


def _excluded(findings: Findings, names: list[str]) -> set[Norm | RootGroup]:
    """The norms and roots that the user excluded, by their name in the report or that of any of their nodes."""
    known: dict[str, set[Norm | RootGroup]] = {}
    for group in findings.root_groups:
        known |= {findings.facts.editor.labels[node]: {group} for node in group.nodes}
    for norm in findings.norms:
        for name in (norm.name, f"/{norm.name}", *(findings.facts.editor.labels[node] for node in norm.nodes)):
            known.setdefault(name, set()).add(norm)
    for name in names:
        if name not in known:
            raise unknown_name("exclude", name, "norm", [norm.name for norm in findings.norms])
    return {norm for name in names for norm in known[name]}


def _with_fewer_calls_inlined(file: ModelFile, rewriter: Rewriter, outcomes: Outcomes) -> Editor:
    """Repeats the rewrite with only the touched function calls inlined, so that the others stay as they were.

    If that does not give the same outcomes, the editor with all calls inlined is returned.
    """
    chosen = [norm for norm in rewriter.readings if norm in outcomes]
    needed = [*rewriter.editor.touched, *(node for norm in chosen for node in norm.nodes)]
    findings = find_norms(GraphFacts(open_editor(file, inlining.calls_around(needed))))
    by_place = {inlining.place(norm.anchor): norm for norm in findings.norms}
    matches = {norm: match for norm in rewriter.readings if (match := by_place.get(inlining.place(norm.anchor)))}
    if all(norm in matches and norm.formula == matches[norm].formula for norm in chosen):
        again = Rewriter(findings, {match: rewriter.readings[norm] for norm, match in matches.items()}, rewriter.exact)
        if again.rewrite([matches[norm] for norm in chosen], {}) == {matches[norm]: outcomes[norm] for norm in chosen}:
            return again.editor
    return rewriter.editor


def _checker_error(path: Path) -> str | None:
    try:
        onnx.checker.check_model(utf8_path(path))
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        # ONNX Runtime's fused norms become operators of its own that lie in ONNX's domain, and that the checker lacks.
        return (
            None
            if re.match(r"No Op registered for \w*LayerNormalization", str(error))
            else " ".join(str(error).split())
        )
    return None


def _check_validity(workspace: Workspace) -> None:
    workspace.progress("Checking", 0, None)
    if (complaint := _checker_error(workspace.staged)) and not _checker_error(workspace.source):
        raise _BrokenModel(f"ONNX's checker says: {quoted(complaint, 300)[1:-1]}")


def _check_types(workspace: Workspace) -> None:
    """Loads the converted file as it is, since the simulation would hide a node whose types do not match."""
    try:
        OrtRunner(RunnableModel(workspace.staged))
    except Unrunnable as reason:
        raise_if_out_of_memory(reason)
        if "NOT_IMPLEMENTED" not in str(reason):  # That means only that the CPU lacks a kernel.
            raise _BrokenModel(f"the original loads, but its conversion to float16 does not: {reason}") from None


def _open_staged(workspace: Workspace) -> tuple[ModelFile, Findings]:
    def progress(stage: str, done: int, total: int | None) -> None:
        workspace.progress(f"The new model: {stage.lower()}", done, total)

    return open_model(replace(workspace, source=workspace.staged, destinations=Destinations(), progress=progress))


def _inspect_staged(
    workspace: Workspace, before: Inspection, options: RepairOptions, targets: Sequence[Target]
) -> Inspection:
    if options.dtype:
        _check_validity(workspace)
    if options.dtype and before.baseline:
        _check_types(workspace)
    try:
        file, findings = _open_staged(workspace)
        limit = options.max_float16_error
        after = measure(file, findings, before.inputs, targets, original=before.baseline, max_error=limit)
    except Invalid as error:
        raise _BrokenModel(f"the original runs, but {error.detail}") from None
    if before.baseline and not after.baseline:
        raise _BrokenModel(f"the original runs, but {after.report.warnings[-1]}")
    return after


def _report(written: _Written, after: Inspection | None, error: float | None) -> RepairReport:
    """`after` is the inspection of the new model, or None if the new model was not inspected."""
    old, new = written.before.report, after.report if after else None
    norms = [
        RepairedNorm(**dict(norm), repaired=repaired, reason=reason)
        for norm, (repaired, reason) in zip(old.norms, written.outcomes, strict=True)
    ]
    remaining = new.norms if new else [norm for norm in norms if not norm.repaired]
    still_wrong = [norm.name for norm in remaining if norm.float16.is_wrong]
    warnings = list(dict.fromkeys([*old.warnings, *(new.warnings if new else ())]))
    if new and (new.float16_error or 0) > 2 * MAX_ERROR and not still_wrong and not new.overflow:
        warnings.append("nothing overflows in the new model; its error in float16 comes from rounding in other nodes")
    targets = [
        each.model_copy(update={"float16_error": was.float16_error, "float16_error_after": each.float16_error})
        for was, each in zip(old.targets, new.targets if new else (), strict=False)
    ] or old.targets
    failures = zip(old.targets, targets, strict=True)
    warnings += [
        f"{was.name} gave no result for the original model: {was.failure}"
        for was, now in failures
        if was.failure and not now.failure
    ]
    return RepairReport(
        float16_error=old.float16_error,
        float16_error_after=new.float16_error if new else None,
        float32_error=error,
        overflow=new.overflow if new else None,
        error_source=new.error_source if new else None,
        still_wrong=still_wrong,
        scaled_layers=written.scaled_layers,
        targets=targets,
        filled_inputs=old.filled_inputs,
        warnings=warnings,
        norms=norms,
        other_roots=[
            root.model_copy(update={"repaired": repaired})
            for root, repaired in zip(old.other_roots, written.protected_roots, strict=True)
        ],
    )
