"""The work of `inspect`: finds a model's norms, runs it in float32 and in float16, and judges each norm.

Float16 is simulated (trace.py), unless the user names targets to measure it on (on_target.py).
"""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir

from normserve.errors import Invalid, quoted
from normserve.models.accuracy import RunOutputs, row_errors, shapes
from normserve.models.float16.error_source import error_source, simulated
from normserve.models.float16.on_target import (
    Need,
    NormVerdict,
    error_source_on,
    judge_on_targets,
    measure_on_targets,
    open_targets,
)
from normserve.models.float16.options import InspectOptions
from normserve.models.float16.overflows import first_overflow
from normserve.models.float16.probes import MAX_ERROR, NormProbes, Readings, judge, needs_protection, readings_of
from normserve.models.float16.report import InspectedNorm, InspectReport, OtherRoot, Safety, reported_error
from normserve.models.float16.trace import Key, Trace, Weights
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.find import Findings, find_norms
from normserve.models.norms.formula import FLOAT16_ROUNDS_TO_MAX
from normserve.models.onnx.comparator import Baseline, InputsRejected, RunInputs, run_original
from normserve.models.onnx.editor import open_editor
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.inputs import inferred_input_types, input_types
from normserve.models.onnx.runtime import Unrunnable
from normserve.models.onnx.targets import Target
from normserve.models.samples import filled_inputs
from normserve.models.workspace import Workspace
from normserve.pipeline import Progress
from normserve.pipeline.options import option

_LARGE_BYTES = 2**24


@dataclass
class Inspection:
    report: InspectReport
    readings: list[Readings | None]
    """What the probes measured, for each norm of the report."""
    needs: list[Need]
    roots_at_risk: list[bool]
    """For each group of other roots, whether it needs protection."""
    large_layers: dict[str, float]
    """The peak of each layer's output that passes 65,504, by the output's name."""
    inputs: RunInputs
    baseline: Baseline | None
    """The model's outputs in float32. None if it does not run."""


def inspect_model(workspace: Workspace, options: InspectOptions) -> InspectReport:
    with open_targets(workspace, options) as targets:
        file, findings = open_model(workspace)
        inputs = inputs_for(findings, options.sample)
        return measure(file, findings, inputs, targets, max_error=options.max_float16_error).report


def inputs_for(findings: Findings, samples: Sequence[Path]) -> RunInputs:
    """The samples, or made-up inputs if there are none."""
    editor = findings.facts.editor
    return RunInputs(input_types(editor.model) if samples else inferred_input_types(editor), samples)


def read_model(workspace: Workspace) -> ModelFile:
    workspace.progress("Reading", 0, None)
    if workspace.source.stat().st_size > _LARGE_BYTES:
        gc.collect()  # free the weights of any graph that was read earlier, which reference cycles keep alive
    return ModelFile.read(workspace)


def open_model(workspace: Workspace) -> tuple[ModelFile, Findings]:
    file = read_model(workspace)
    workspace.progress("Finding norms", 0, None)
    return file, find_norms(GraphFacts(open_editor(file)))


def measure(
    file: ModelFile,
    findings: Findings,
    inputs: RunInputs,
    targets: Sequence[Target],
    *,
    convert: bool = False,
    original: Baseline | None = None,
    max_error: float = math.inf,
) -> Inspection:
    """Runs the model, and judges each norm and then the model as a whole.

    With `convert`, the targets get even a float16 model as a conversion would leave it. If this is a repaired model,
    its outputs are compared with those of the `original`, so that the rounding of its weights counts too. If the
    outputs are off by more than `max_error`, the report says where the error enters.
    """
    progress = file.workspace.progress
    weights, warnings, sampled = Weights(), list(findings.warnings), bool(inputs.samples)
    filled = filled_inputs(inputs.samples, inputs.types)  # This also refuses a sample that does not fit the model.
    baseline = error = overflow = None
    probed: dict[Key, float] = {}
    try:
        baseline, probed = _run_in_float32(findings, weights, inputs, progress)
    except Unrunnable as reason:
        raise_if_out_of_memory(reason)
        if sampled:
            sample = reason.sample if isinstance(reason, InputsRejected) and reason.sample else inputs.samples[0]
            message = f"the model does not run on the sample {quoted(sample.name, 200)}: {reason}"
            raise Invalid.at("model", "cannot_run", message) from None
        why = f"the model does not run on made-up inputs: {reason}"
        warnings.append(f"nothing was measured, since {why}; a {option('sample')} may help")
    if baseline and not sampled:
        warnings.append(
            f"the inputs were made up, and real ones often overflow where these do not; give a {option('sample')}"
        )

    readings = [readings_of(norm, probed) for norm in findings.norms]
    roots_at_risk = [needs_protection(group, probed, sampled) for group in findings.root_groups]
    large_layers = {
        key.name or "": peak
        for key, peak in probed.items()
        if isinstance(key, ir.Value) and FLOAT16_ROUNDS_TO_MAX < peak < math.inf
    }
    reference = baseline and (original or baseline)
    measured = measure_on_targets(file, findings, weights, reference, readings, targets, convert)
    rows, needs = [], []
    for norm, read in zip(findings.norms, readings, strict=True):
        safety, cause = judge(norm, read, sampled)
        verdict = NormVerdict(safety, cause, Need.NOTHING if safety is Safety.SAFE else Need.REWRITE)
        if targets:
            verdict = judge_on_targets(findings.facts, norm, measured, verdict, read, sampled)
        needs.append(verdict.need)
        rows.append(
            InspectedNorm(
                name=norm.name,
                kind=norm.kind,
                epsilon=norm.epsilon and float(f"{norm.epsilon:.6g}"),  # 1e-05, and not float32's 9.9999997e-06
                nodes=len(norm.nodes),
                peak=float(f"{read.peak:.7g}") if read and math.isfinite(read.peak) else None,
                float16=verdict.safety,
                cause=verdict.cause,
            )
        )

    if targets:
        error = max((each.error for each in measured if each.error is not None), default=None)
    elif reference:
        try:
            error = _strict_error(findings, weights, reference, warnings, progress)
            if error is None or error > MAX_ERROR or large_layers:
                progress("Looking for other overflows", 0, None)
                overflow = first_overflow(findings, weights, reference.inputs)
        except Unrunnable as reason:
            raise_if_out_of_memory(reason)
            warnings.append(f"the whole model does not run in strict float16 ({reason})")
    source = None
    if reference and (error or 0) > max_error:
        progress("Looking for where the error enters", 0, None)
        try:
            source = next((row.name for row in rows if row.float16.is_wrong), None)
            if source is None and targets:
                worst = next(each.target for each in measured if each.error == error)
                source = error_source_on(worst, file, findings, weights, reference, convert)
            elif source is None:
                source = error_source(findings, weights, reference, partial(simulated, findings, weights))
        except Unrunnable as reason:
            warnings.append(f"the search for where the error enters failed ({reason})")
    labels = findings.facts.editor.labels
    roots = [OtherRoot(name=labels[node], reason=reason) for node, reason in findings.other_roots.items()]
    report = InspectReport(
        float16_error=error,
        overflow=overflow,
        error_source=source,
        targets=[each.result() for each in measured],
        filled_inputs=filled,
        warnings=warnings,
        norms=rows,
        other_roots=roots,
    )
    return Inspection(
        report, readings, needs, roots_at_risk, large_layers, baseline.inputs if baseline else inputs, baseline
    )


def raise_if_out_of_memory(reason: Unrunnable) -> None:
    if reason.lacks_memory:
        raise MemoryError from None


def _run_in_float32(
    findings: Findings, weights: Weights, inputs: RunInputs, progress: Progress
) -> tuple[Baseline, dict[Key, float]]:
    progress("Measuring the norms", 0, None)
    trace = Trace(findings, weights, strict=False, after_node=NormProbes(findings).add)
    baseline = run_original(trace, inputs, partial(progress, "Measuring the norms"))
    return baseline, trace.readings(inputs.runs)


def _strict_error(
    findings: Findings, weights: Weights, baseline: Baseline, warnings: list[str], progress: Progress
) -> float | None:
    """The error of the outputs in strict float16. A run whose outputs change shape is left out, with a warning."""
    reshaped = "in strict float16 the outputs have other shapes than in float32, so they cannot be compared"

    def errors_if_comparable(expected: RunOutputs, actual: RunOutputs) -> dict[str, float]:
        if shapes(expected) == shapes(actual):
            return row_errors(expected, actual)
        if reshaped not in warnings:
            warnings.append(reshaped)
        return {}

    trace = Trace(findings, weights, strict=True)
    errors, _ = baseline.compare(trace, errors_if_comparable, partial(progress, "Running in strict float16"))
    return reported_error(errors)
