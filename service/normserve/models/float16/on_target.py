"""Measures a model on real runtimes, in place of the simulation: the error of its outputs, and each norm's verdict.

The whole model runs on the target, and a float32 model is converted to float16 for that run. Then each norm runs there
by itself, on the input that it gets in float32, with the neighbouring nodes that decide how the runtime fuses it.
"""

import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from pathlib import Path

import onnx

from normserve.models.accuracy import RunOutputs, row_errors
from normserve.models.float16.conversion import computes_in_float16, to_float16
from normserve.models.float16.error_source import error_source
from normserve.models.float16.excerpts import NormErrors, excerpts
from normserve.models.float16.options import InspectOptions
from normserve.models.float16.probes import HEADROOM, Readings, error_limit
from normserve.models.float16.report import Safety, TargetResult, reported_error
from normserve.models.float16.trace import Weights
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.find import Findings
from normserve.models.norms.formula import FLOAT16_MAX
from normserve.models.norms.norm import Norm
from normserve.models.onnx.comparator import Baseline
from normserve.models.onnx.editor import open_editor
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.graph import op
from normserve.models.onnx.runtime import Feed, RunnableModel, Unrunnable
from normserve.models.onnx.stand_ins import bodies
from normserve.models.onnx.targets import Target
from normserve.models.refusals import CannotRewrite
from normserve.models.workspace import Workspace

_WORST_FIRST = (Safety.OVERFLOWS, Safety.UNDERFLOWS, Safety.UNKNOWN, Safety.AT_RISK, Safety.SAFE)


@contextmanager
def open_targets(workspace: Workspace, options: InspectOptions) -> Iterator[list[Target]]:
    """Starts each target. They share the job's time evenly, so that one that hangs leaves time for the others."""
    with ExitStack() as stack:
        if options.target:
            workspace.progress("Starting the targets", 0, None)
        seconds = workspace.limits.seconds / max(len(options.target), 1)
        yield [stack.enter_context(Target(name, options.target_option, seconds)) for name in options.target]


class Need(IntEnum):
    """What a repair has to do for a norm."""

    NOTHING = 0
    SMALLER_INPUT = 1
    """The norm is right on any input that float16 holds, so a rewrite helps only if it also scales the input down."""
    REWRITE = 2


@dataclass(frozen=True)
class NormVerdict:
    safety: Safety
    cause: str | None
    need: Need


@dataclass
class TargetMeasurement:
    """What one target did with one model."""

    target: Target
    error: float | None = None
    failure: str | None = None
    cpu_nodes: dict[str, None] = field(default_factory=dict)
    """An ordered set of names."""
    norms: dict[Norm, list[NormErrors | str]] = field(default_factory=lambda: defaultdict(list))
    """For each run that reached a norm, its errors, or why the target gave none."""

    def result(self) -> TargetResult:
        version, device, emulated = self.target.device or (None, None, None)
        return TargetResult(
            name=self.target.name,
            version=version,
            device=device,
            emulated=emulated,
            float16_error=self.error,
            float16_error_after=None,
            cpu_nodes=list(self.cpu_nodes),
            failure=self.failure,
        )


def measure_on_targets(
    file: ModelFile,
    findings: Findings,
    weights: Weights,
    baseline: Baseline | None,
    readings: Sequence[Readings | None],
    targets: Sequence[Target],
    convert: bool,
) -> list[TargetMeasurement]:
    """Runs the whole model, and then each norm by itself. With `convert`, even a float16 model is converted first."""
    measurements = [TargetMeasurement(target) for target in targets]
    if baseline is None or not targets:
        return measurements
    progress, convert = file.workspace.progress, convert or not computes_in_float16(findings.facts)
    with _for_targets(file, convert) as (model, folder):
        for each in measurements:
            runner = TargetRunner(each.target, model, folder)
            try:
                errors, _ = baseline.compare(runner, row_errors, partial(progress, f"Running on {each.target.name}"))
                each.error = reported_error(errors)
            except Unrunnable as reason:
                each.failure = str(reason)
            each.cpu_nodes = runner.cpu_nodes
    peaks = {norm: read.peak for norm, read in zip(findings.norms, readings, strict=True) if read}
    try:
        for excerpt in excerpts(findings, weights, baseline.inputs, peaks, convert):
            progress("Running each norm on the targets", findings.norms.index(excerpt.norm), len(findings.norms))
            for each in measurements:
                try:
                    each.norms[excerpt.norm].append(excerpt.errors(each.target))
                except Unrunnable as reason:
                    each.norms[excerpt.norm].append(str(reason))
                    each.failure = each.failure or f"at the norm {excerpt.norm.name}, {reason}"
    except (Unrunnable, CannotRewrite) as reason:
        for each in measurements:
            for norm in findings.norms:
                each.norms[norm].append(f"the norms could not be cut out of the model ({reason})")
    return measurements


def error_source_on(
    target: Target, file: ModelFile, findings: Findings, weights: Weights, baseline: Baseline, convert: bool
) -> str | None:
    """The node where most of the error enters on this target."""
    with _for_targets(file, convert or not computes_in_float16(findings.facts)) as (model, folder):
        return error_source(findings, weights, baseline, partial(TargetRunner, target, model, folder))


@contextmanager
def _for_targets(file: ModelFile, convert: bool) -> Iterator[tuple[RunnableModel, Path]]:
    """The model that the targets run, and a folder for its variants."""
    folder = Path(tempfile.mkdtemp(dir=file.workspace.scratch))
    try:
        if convert:
            editor = open_editor(file)
            to_float16(editor, keep_io_types=False)
            workspace = replace(file.workspace, staged=folder / "converted.onnx", self_contained=False)
            replace(file, workspace=workspace, external_bytes=0).write(editor.model)
        yield RunnableModel(folder / "converted.onnx", folder) if convert else file.runnable(), folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class TargetRunner:
    """A whole model on a target. It is a `Runner`, so the comparator can use it."""

    def __init__(self, target: Target, model: RunnableModel, folder: Path, values: Sequence[str] = ()) -> None:
        """A run gives the named `values` of the main graph too."""
        self.target, self.model, self.path, self.values = target, model, folder / "variant.onnx", values
        self.cpu_nodes: dict[str, None] = {}

    def run(self, feed: Feed) -> RunOutputs:
        assert isinstance(self.model.model, Path)
        proto = onnx.ModelProto.FromString(self.model.model.read_bytes())
        for node in (node for body in bodies(proto) for node in body.node if not node.name and node.output):
            node.name = f"{node.op_type}:{node.output[0]}"  # The runtime can then say where the node ran.
        for info in proto.graph.input if self.target.needs_fixed_shapes else ():
            if info.name in feed and info.type.HasField("tensor_type"):
                info.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(info.type.tensor_type.elem_type, feed[info.name].shape)
                )
        inner = {name for node in proto.graph.node for name in node.output} - {each.name for each in proto.graph.output}
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.values if name in inner)
        self.path.write_bytes(proto.SerializeToString())
        del proto
        run = self.target.run(RunnableModel(self.path, self.model.data_folder), [feed])
        self.cpu_nodes |= dict.fromkeys(name or op_type for name, op_type in run.cpu_nodes)
        return run.outputs[0]


def judge_on_targets(
    facts: GraphFacts,
    norm: Norm,
    measurements: Sequence[TargetMeasurement],
    simulated: NormVerdict,
    readings: Readings | None,
    sampled: bool,
) -> NormVerdict:
    """The norm's worst verdict on any target. Where no target can tell, the simulation says whether to repair it."""
    if readings is None or not math.isfinite(readings.peak):
        return simulated
    # An operator that a runtime has fused is named after one of its nodes, as in "Mul_1/LayerNormFusion/".
    computing = (node for node in norm.nodes if op(node) != "Cast" and facts.is_float(node.outputs[0]))
    names = tuple(f"{facts.editor.labels[node]}/" for node in computing if facts.from_shapes(node.outputs[0]) is None)
    may_overflow = readings.peak**2 * ((norm.formula and norm.formula.count) or 1) > FLOAT16_MAX
    wrong = simulated.safety if simulated.safety.is_wrong else Safety.OVERFLOWS if may_overflow else Safety.UNDERFLOWS
    limit = error_limit(norm)

    def judge(measured: TargetMeasurement) -> NormVerdict:
        name, runs = measured.target.name, measured.norms[norm]
        results = [each for each in runs if isinstance(each, NormErrors)]
        if (error := max((each.error for each in results), default=0)) > limit:
            if readings.peak > FLOAT16_MAX:
                return NormVerdict(Safety.OVERFLOWS, "its input itself passes 65,504", Need.REWRITE)
            how = f"off by {error:.2g}" if math.isfinite(error) else "not finite"
            return NormVerdict(wrong, f"on {name} its result is {how}", Need.REWRITE)
        if len(results) < len(runs) or not runs:
            why = next((each for each in runs if isinstance(each, str)), "its input is empty")
            return NormVerdict(Safety.UNKNOWN, f"{name} gave no result: {why}", simulated.need)
        if any(each.on_cpu for each in results) or any(f"{each}/".startswith(names) for each in measured.cpu_nodes):
            return NormVerdict(
                Safety.UNKNOWN, f"with {name} it ran on the CPU, which computes in float32", Need.NOTHING
            )
        if max(each.enlarged_error for each in results) > limit:
            return NormVerdict(
                Safety.AT_RISK, f"on {name}, inputs {HEADROOM} times as large would break it", Need.REWRITE
            )
        if not sampled:
            return NormVerdict(Safety.UNKNOWN, None, Need.REWRITE)
        if not all(each.input_has_headroom for each in results):
            cause = f"an input {HEADROOM} times as large would itself pass 65,504"
            return NormVerdict(Safety.AT_RISK, cause, Need.SMALLER_INPUT)
        return NormVerdict(Safety.SAFE, None, Need.NOTHING)

    verdicts = list(map(judge, measurements))
    worst = min(verdicts, key=lambda each: _WORST_FIRST.index(each.safety))
    return replace(worst, need=max(each.need for each in verdicts))
