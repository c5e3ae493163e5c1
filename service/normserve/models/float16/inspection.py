"""Inspects one model: find its norms, run it in float32 and in strict float16, and judge each norm."""

import gc
import math
from dataclasses import dataclass, field

import numpy as np

from normserve.errors import Invalid, quoted
from normserve.models.float16.options import InspectOptions
from normserve.models.float16.overflows import first_overflow
from normserve.models.float16.probes import MAX_ERROR, NormProbes, Readings, judge
from normserve.models.float16.report import NOT_FINITE, InspectedNorm, InspectReport, OtherRoot
from normserve.models.float16.trace import Trace, Weights
from normserve.models.norms.facts import Facts
from normserve.models.norms.find import Findings, find_norms
from normserve.models.onnx import inputs
from normserve.models.onnx.editor import open_editor
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.runtime import Feed, Unrunnable
from normserve.models.option_names import option
from normserve.models.progress import Progress
from normserve.models.samples import Sample, read_samples
from normserve.models.workspace import Workspace

_MADE_UP_RUNS = 2
_LARGE_BYTES = 2**24
_LEAST_ROW = 1e-2
"""A row's error counts against at least this share of its tensor's usual row, so that one near zero cannot rule."""

Outputs = list[list[np.ndarray]]
"""For each run."""


@dataclass
class Inspection:
    report: InspectReport
    readings: list[Readings | None]
    """For each of the report's norms."""
    samples: list[Sample] = field(default_factory=list)
    """What the model ran on, given or made up. There are none if it cannot run."""
    outputs: Outputs = field(default_factory=list)
    """In float32."""


def inspect_model(workspace: Workspace, options: InspectOptions) -> InspectReport:
    _, findings = open_model(workspace)
    samples = read_samples(options.sample, inputs.input_types(findings.facts.editor.model))
    return measure(findings, samples, bool(samples), workspace.progress).report


def open_model(workspace: Workspace) -> tuple[ModelFile, Findings]:
    workspace.progress("Reading", 0, None)
    if workspace.source.stat().st_size > _LARGE_BYTES:
        gc.collect()  # a graph that was read before has cycles, and holds its weights
    file = ModelFile.read(workspace)
    workspace.progress("Finding norms", 0, None)
    return file, find_norms(Facts(open_editor(file)))


def measure(findings: Findings, samples: list[Sample], given: bool, progress: Progress) -> Inspection:
    """Without samples it makes some up. `given` says whether they are real inputs, which alone can show safety."""
    weights, probes, warnings = Weights(), NormProbes(findings), list(findings.warnings)
    error = overflow = None
    try:
        samples, outputs = _run_in_float32(findings, weights, probes, samples, progress)
    except Unrunnable as reason:
        _raise_if_out_of_memory(reason)
        if given:
            raise Invalid.at("model", "cannot_run", f"the model does not run {reason}") from None
        samples, outputs = [], []
        warnings.append(f"nothing was measured, since the model does not run {reason}; a {option('sample')} may help")
    if samples and not given:
        warnings.append(
            f"the inputs were made up, and real ones often overflow where these do not; give a {option('sample')}"
        )

    readings = [probes.readings(norm) for norm in findings.norms]
    rows = []
    for norm, read in zip(findings.norms, readings, strict=True):
        verdict, cause = judge(norm, read, given)
        rows.append(
            InspectedNorm(
                name=norm.name,
                kind=norm.kind,
                epsilon=norm.epsilon and float(f"{norm.epsilon:.6g}"),  # as it was typed, before float32 held it
                nodes=len(norm.nodes),
                peak=float(f"{read.peak:.7g}") if read and math.isfinite(read.peak) else None,
                float16=verdict,
                cause=cause,
            )
        )

    if samples:
        feeds = [sample.arrays for sample in samples]
        try:
            error = _strict_error(findings, weights, feeds, outputs, warnings, progress)
            if error is None or error > MAX_ERROR:
                progress("Looking for other overflows", 0, None)
                overflow = first_overflow(findings, weights, feeds)
        except Unrunnable as reason:
            _raise_if_out_of_memory(reason)
            warnings.append(f"the whole model does not run in strict float16 ({reason})")
    labels = findings.facts.editor.labels
    roots = [OtherRoot(name=labels[node], reason=reason) for node, reason in findings.other_roots.items()]
    passed = not any(row.float16.is_wrong for row in rows)
    report = InspectReport(
        passed=passed, float16_error=error, overflow=overflow, warnings=warnings, norms=rows, other_roots=roots
    )
    return Inspection(report, readings, samples, outputs)


def _raise_if_out_of_memory(reason: Unrunnable) -> None:
    if reason.lacks_memory:
        raise MemoryError from None


def _run_in_float32(
    findings: Findings, weights: Weights, probes: NormProbes, samples: list[Sample], progress: Progress
) -> tuple[list[Sample], Outputs]:
    """Raises Unrunnable with words that complete "the model does not run ..."."""
    progress("Measuring the norms", 0, len(samples) or None)
    wanted = inputs.inferred_input_types(findings.facts.editor)
    trace, reasons = None, []
    for extents in inputs.OPEN_EXTENTS[:1] if samples else inputs.extents_to_try(wanted):
        results = []
        try:
            trace = trace or Trace(findings, weights, strict=False, after_node=probes.add)
            runs = samples or [Sample("", inputs.seeded_feed(wanted, seed, extents)) for seed in range(_MADE_UP_RUNS)]
            for sample in runs:
                results.append(trace.run(sample.arrays))
                progress("Measuring the norms", len(results), len(samples) or None)
        except Unrunnable as reason:
            name = samples[len(results)].name if samples else ""
            reasons.append(f"on {f'the sample {quoted(name, 200)}' if name else 'made-up inputs'}: {reason}")
            continue
        for _, readings in results:
            probes.record(readings)
        return runs, [outputs for outputs, _ in results]
    raise Unrunnable(reasons[0])


def _strict_error(
    findings: Findings, weights: Weights, feeds: list[Feed], expected: Outputs, warnings: list[str], progress: Progress
) -> float | None:
    trace, errors, reshaped = Trace(findings, weights, strict=True), [], False
    for done, (feed, right) in enumerate(zip(feeds, expected, strict=True)):
        progress("Running in strict float16", done, len(feeds))
        outputs = trace.run(feed)[0]
        if [each.shape for each in outputs] == [each.shape for each in right]:
            errors.append(worst_row_error(right, outputs))
        else:
            reshaped = True
    if reshaped:
        warnings.append("in strict float16 the outputs have other shapes than in float32, so they cannot be compared")
    return max((error for error in errors if error is not None), default=None)


def worst_row_error(expected: list[np.ndarray], actual: list[np.ndarray]) -> float | None:
    """The largest |actual − expected| / |expected| over the rows along the last axis, where `expected` is finite.

    Integer outputs count only if there are no others, since a class may flip on the smallest difference.
    """
    if [each.shape for each in expected] != [each.shape for each in actual]:
        return NOT_FINITE
    kinds = "f" if any(each.dtype.kind == "f" for each in expected) else "biu"
    errors = []
    for right, got in zip(expected, actual, strict=True):
        if right.dtype.kind not in kinds or not (finite := np.isfinite(right)).any():
            continue
        right, got = (np.atleast_1d(np.where(finite, each, 0).astype(np.float32, copy=False)) for each in (right, got))
        with np.errstate(all="ignore"):
            lengths, distances = (np.sqrt(np.square(v).sum(axis=-1, dtype=np.float64)) for v in (right, got - right))
            error = np.max(distances / np.maximum(lengths, _LEAST_ROW * np.median(lengths) or lengths.max() or 1))
        errors.append(min(float(error), NOT_FINITE) if np.isfinite(error) else NOT_FINITE)
    return max(errors, default=None)
