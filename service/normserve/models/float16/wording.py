"""Puts the reports of inspect and repair into words, for both the terminal and the page."""

from collections import Counter
from collections.abc import Iterator, Sequence

from normserve.models.float16.report import (
    NOT_FINITE,
    InspectedNorm,
    InspectReport,
    RepairedNorm,
    RepairReport,
    Safety,
    TargetResult,
)
from normserve.models.norms.formula import FLOAT16_MAX
from normserve.models.refusals import listed
from normserve.models.samples import describe_filled
from normserve.pipeline.document import Bar, Chart, Document, Row, Table, Tone
from normserve.pipeline.options import option

_TONES: dict[str, Tone] = {"overflows": "bad", "underflows": "bad", "at_risk": "warning", "unknown": "unknown"}
_HEADINGS = ("Norm", "Kind", "Epsilon", "Peak", "Float16")
_LIMITS = {"65,504: float16's limit": FLOAT16_MAX, "256: squares overflow": 256}
_LEGEND: dict[Tone, str] = {
    "bad": "goes wrong",
    "warning": "at risk",
    "good": "repaired",
    "unknown": "unknown",
    None: "safe",
}
_EMULATED = {True: "yes", False: "no", None: ""}
_MAX_NAMED = 5


def describe_inspection(report: InspectReport, what_was_written: str) -> Document:
    norms = Table("Norms", (*_HEADINGS, "Why"), [_row(norm, norm.cause or "") for norm in report.norms])
    lines = [_counts(report)]
    if report.targets:
        lines += _target_lines(report)
    elif report.float16_error is not None:
        lines.append(f"In strict float16 the outputs' worst row is {_error(report.float16_error)}.")
    if report.overflow:
        lines.append(f"Outside the norms, {report.overflow} is the first to overflow.")
    lines += _explanation(report)
    if any(norm.float16 not in ("safe", "unknown") for norm in report.norms):
        lines.append("normserve repair, with the same samples, rewrites the norms that are not safe.")
    if any(norm.float16 == "unknown" and not (report.targets and norm.cause) for norm in report.norms):
        lines.append(f"A norm stays unknown until a real input reaches it. Give one with {option('sample')}.")
    return _document(report, norms, [*lines, *_notes(report)], _inspection_summary(report))


def describe_repair(report: RepairReport, what_was_written: str) -> Document:
    rows = [_repaired_row(norm, norm.name in report.still_wrong) for norm in report.norms]
    norms = Table("Norms", (*_HEADINGS, "Result"), rows)
    lines = [_counts(report), *_outcome(report), what_was_written, *_notes(report)]
    return _document(report, norms, lines, _repair_summary(report))


def _document(report: InspectReport, norms: Table, lines: list[str], summary: str) -> Document:
    """`norms` has one row for each of the report's norms, in the model's order."""
    pairs = list(zip(report.norms, norms.rows, strict=True))
    # After a repair, the norms that are still wrong come before those that were.
    faulty = [row for _, row in pairs if row.tone == "bad"]
    faulty += [row for norm, row in pairs if norm.float16.is_wrong and row.tone != "bad"]
    bars = [Bar(f"{norm.name}: {_peak(norm) or 'not measured'}", norm.peak, row.tone) for norm, row in pairs]
    when = ", before the repair" if isinstance(report, RepairReport) else ""
    chart = Chart(f"The peak of each norm's input{when}", "The norms, in the model's order →", bars, _LIMITS, _LEGEND)
    return Document(
        [norms],
        lines,
        summary=summary,
        faults=Table(f"Faulty norms{when}", norms.headings, faulty),
        chart=chart if any(norm.peak is not None for norm in report.norms) else None,
        details=list(_details(report)),
    )


def _details(report: InspectReport) -> Iterator[Table]:
    errors = ("Worst row", "After the repair") if isinstance(report, RepairReport) else ("Worst row",)
    rows = [_target_row(target, len(errors)) for target in report.targets]
    yield Table("Targets", ("Target", "Version", "Device", "Emulated", *errors), rows)
    on_cpu = [Row((node, target.name)) for target in report.targets for node in target.cpu_nodes]
    yield Table("Nodes that fell back to the CPU", ("Node", "Target"), on_cpu)
    if isinstance(report, RepairReport):
        kept = [Row((node.name, node.reason)) for node in report.kept_float32]
        yield Table("Nodes that stay in float32", ("Node", "Why"), kept)
        yield Table("Layers that were scaled down", ("Layer",), [Row((name,), "good") for name in report.scaled_layers])
    roots = [
        Row((root.name, "repaired: " * root.repaired + root.reason), "good" if root.repaired else None)
        for root in report.other_roots
    ]
    yield Table("Square roots that are in no norm", ("Node", "What it is"), roots)


def _target_row(target: TargetResult, error_count: int) -> Row:
    errors = ["" if each is None else _error(each) for each in (target.float16_error, target.float16_error_after)]
    cells = (target.name, target.version or "", target.device or "", _EMULATED[target.emulated], *errors[:error_count])
    return Row(cells, "unknown" if target.failure else None)


def _inspection_summary(report: InspectReport) -> str:
    def named(verdict: Safety) -> list[str]:
        return [norm.name for norm in report.norms if norm.float16 is verdict]

    if wrong := [norm.name for norm in report.norms if norm.float16.is_wrong]:
        return f"{_share(wrong, report, 'goes', 'go')} wrong in float16: {listed(wrong, _MAX_NAMED)}."
    failed, unknown = [target.name for target in report.targets if target.failure], named(Safety.UNKNOWN)
    start = "No norm goes wrong in float16" if report.norms else "The model has no norms"
    if failed or unknown:
        start = "No norm was seen to go wrong in float16"
    if report.overflow:
        return f"{start}, but {report.overflow} overflows."
    if report.error_source and report.float16_error is not None:
        return f"{start}, but the outputs are {_error(report.float16_error)}, mostly from {report.error_source}."
    if failed:
        return f"{start}, but the model failed to run on {listed(failed, _MAX_NAMED)}."
    if unknown:
        return f"{start}, but {_share(unknown, report, 'was', 'were')} not measured."
    if not report.passed:
        error = report.float16_error
        return f"{start}, but the outputs {'were not measured' if error is None else f'are {_error(error)}'}."
    if at_risk := named(Safety.AT_RISK):
        return f"{start}, but {_share(at_risk, report, 'is', 'are')} at risk: {listed(at_risk, _MAX_NAMED)}."
    return f"{start}."


def _repair_summary(report: RepairReport) -> str:
    if report.failure:
        return f"The repaired model failed its check, and was not written: {report.failure}."
    # The faulty norms are named before those that were rewritten as a precaution.
    repaired = [norm.name for norm in sorted(report.norms, key=lambda n: not n.float16.is_wrong) if norm.repaired]
    start = f"{_share(repaired, report, 'was', 'were')} repaired" if repaired else "No norm was repaired"
    if roots := sum(root.repaired for root in report.other_roots):
        protected = f"{roots} other square root{'s were' if roots > 1 else ' was'} protected"
        start = f"{protected}, and {start}" if repaired else protected
    if wrong := report.still_wrong:
        verb = "goes" if len(wrong) == 1 else "go"
        return f"{start}, and {len(wrong)} still {verb} wrong in float16: {listed(wrong, _MAX_NAMED)}."
    names = f" ({listed(repaired, _MAX_NAMED)})" if repaired else ""
    if report.overflow:
        return f"{start}{names}, but {report.overflow} still overflows in float16."
    if report.float32_error is None or any(target.failure for target in report.targets):
        return f"{start}{names}, but the new model was not checked."
    if not report.passed and report.float16_error_after is not None:
        source = f", mostly from {report.error_source}" if report.error_source else ""
        return f"{start}{names}, but the outputs are still {_error(report.float16_error_after)} in float16{source}."
    if report.float16_error_after is None:
        return f"{start}{names}, but the outputs were not measured in float16."
    if unknown := [norm.name for norm in report.norms if norm.float16 is Safety.UNKNOWN and not norm.repaired]:
        return f"{start}{names}, but {_share(unknown, report, 'was', 'were')} not measured in float16."
    return f"{start}: {listed(repaired, _MAX_NAMED)}." if repaired else f"{start}, and no norm goes wrong in float16."


def _share(names: Sequence[str], report: InspectReport, singular: str, plural: str) -> str:
    """A subject and its verb, such as "2 of 13 norms go"."""
    total = len(report.norms)
    return f"{len(names)} of {total} norm{'s' * (total > 1)} {singular if len(names) == 1 else plural}"


def _repaired_row(norm: RepairedNorm, is_still_wrong: bool) -> Row:
    row = _row(norm, f"{'repaired' if norm.repaired else 'kept'}: {norm.reason}")
    return Row(row.cells, "bad" if is_still_wrong else "good" if norm.repaired else row.tone)


def _peak(norm: InspectedNorm) -> str:
    return "" if norm.peak is None else f"{norm.peak:,.0f}" if 100 <= norm.peak < 1e9 else f"{norm.peak:.3g}"


def _row(norm: InspectedNorm, last: str) -> Row:
    epsilon = "" if norm.epsilon is None else f"{norm.epsilon:.3g}"
    cells = [norm.name, norm.kind.removesuffix("_normalization"), epsilon, _peak(norm), norm.float16, last]
    return Row(cells, _TONES.get(norm.float16))


def _counts(report: InspectReport) -> str:
    counts = Counter(norm.float16 for norm in report.norms)
    parts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Safety if counts[verdict])
    return f"{len(report.norms)} {'norm' if len(report.norms) == 1 else 'norms'}: {parts}." if parts else "No norms."


def _error(error: float) -> str:
    return "not finite" if error >= NOT_FINITE else f"off by {error:.2g}"


def _outcome(report: RepairReport) -> Iterator[str]:
    repaired = f"Repaired {sum(norm.repaired for norm in report.norms)}."
    if report.float32_error is None:
        yield f"{repaired} The new model's outputs were not compared with the old one's."
    else:
        yield f"{repaired} In float32 the outputs move by {report.float32_error:.2g}."
    if report.targets:
        yield from _target_lines(report)
    elif report.float16_error is not None and report.float16_error_after is not None:
        before, after = _error(report.float16_error), _error(report.float16_error_after)
        yield f"In strict float16 their worst row was {before}, and is now {after}."
    if report.still_wrong:
        yield f"Still wrong in float16: {', '.join(report.still_wrong)}."
    if report.overflow:
        yield f"Outside the norms, {report.overflow} is the first node that still overflows."
    if report.scaled_layers:
        yield f"Scaled down, because their outputs passed 65,504: {listed(report.scaled_layers, 2)}."
    yield from _explanation(report)
    for reason in dict.fromkeys(node.reason for node in report.kept_float32):
        names = [node.name for node in report.kept_float32 if node.reason == reason]
        yield f"Kept in float32, because {reason}: {listed(names, 1)}."


def _explanation(report: InspectReport) -> Iterator[str]:
    if report.error_source:
        limit = option("max_float16_error")
        yield f"The outputs are further off than {limit} allows. Most of the error enters at {report.error_source}."
    if not report.targets and report.float16_error is not None:
        yield (
            "Strict float16 is the worst case: many runtimes compute their norm operators in float32. "
            f"Use {option('target')} to get the real answer for yours."
        )


def _target_lines(report: InspectReport) -> Iterator[str]:
    for target in report.targets:
        where = f"{target.name} {target.version} ({target.device})" if target.device else target.name
        before, after = target.float16_error, target.float16_error_after
        if before is not None and after is not None:
            yield f"On {where}, the outputs' worst row was {_error(before)}, and is now {_error(after)}."
        elif (error := after if before is None else before) is not None:
            tense = "was" if isinstance(report, RepairReport) and after is None else "is"
            yield f"On {where}, the outputs' worst row {tense} {_error(error)}."
        if target.failure:
            yield f"The target {where} failed: {target.failure}."
        if target.cpu_nodes:
            yield f"With {target.name}, these nodes fell back to the CPU: {listed(target.cpu_nodes, 2)}."


def _notes(report: InspectReport) -> Iterator[str]:
    if report.filled_inputs:
        yield describe_filled(report.filled_inputs)
    by_reason: dict[tuple[str, bool], list[str]] = {}
    for root in report.other_roots:
        by_reason.setdefault((root.reason, root.repaired), []).append(root.name)
    for (reason, repaired), names in by_reason.items():
        yield f"Not a norm{', but repaired' * repaired}: {listed(names, 1)}, {reason}."
    yield from (f"Warning: {warning}" for warning in report.warnings)
