"""Puts the reports of inspect and repair into words, for both the terminal and the page."""

from collections import Counter
from collections.abc import Iterator

from normserve.models.float16.report import NOT_FINITE, InspectedNorm, InspectReport, RepairReport, Safety
from normserve.models.refusals import listed
from normserve.models.samples import describe_filled
from normserve.pipeline.document import Document, Row, Table, Tone
from normserve.pipeline.options import option

_TONES: dict[str, Tone] = {"overflows": "bad", "underflows": "bad", "at_risk": "warning", "unknown": "unknown"}
_HEADINGS = ("Norm", "Kind", "Epsilon", "Peak", "Float16")


def describe_inspection(report: InspectReport, what_was_written: str) -> Document:
    norms = Table("Norms", (*_HEADINGS, "Why"), [_row(norm, norm.cause or "") for norm in report.norms])
    lines = [_counts(report)]
    if report.float16_error is not None:
        lines.append(f"In strict float16 the outputs' worst row is {_error(report.float16_error)}.")
    if report.overflow:
        lines.append(f"Outside the norms, {report.overflow} is the first to overflow.")
    if any(norm.float16 not in ("safe", "unknown") for norm in report.norms):
        lines.append("normserve repair, with the same samples, rewrites the norms that are not safe.")
    if any(norm.float16 == "unknown" for norm in report.norms):
        lines.append(f"A norm stays unknown until a real input reaches it. Give one with {option('sample')}.")
    return Document([norms], [*lines, *_notes(report)])


def describe_repair(report: RepairReport, what_was_written: str) -> Document:
    rows = [_row(norm, f"{'repaired' if norm.repaired else 'kept'}: {norm.reason}") for norm in report.norms]
    norms = Table("Norms", (*_HEADINGS, "Result"), rows)
    return Document([norms], [_counts(report), *_outcome(report), what_was_written, *_notes(report)])


def _row(norm: InspectedNorm, last: str) -> Row:
    epsilon = "" if norm.epsilon is None else f"{norm.epsilon:.3g}"
    peak = "" if norm.peak is None else f"{norm.peak:,.0f}" if norm.peak >= 100 else f"{norm.peak:.3g}"
    cells = [norm.name, norm.kind.removesuffix("_normalization"), epsilon, peak, norm.float16, last]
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
    if report.float16_error is not None and report.float16_error_after is not None:
        before, after = _error(report.float16_error), _error(report.float16_error_after)
        yield f"In strict float16 their worst row was {before}, and is now {after}."
    if report.still_wrong:
        yield f"Still wrong in float16: {', '.join(report.still_wrong)}."
    if report.overflow:
        yield f"Outside the norms, {report.overflow} still overflows, and is the first to."


def _notes(report: InspectReport) -> Iterator[str]:
    if report.filled_inputs:
        yield describe_filled(report.filled_inputs)
    by_reason: dict[str, list[str]] = {}
    for root in report.other_roots:
        by_reason.setdefault(root.reason, []).append(root.name)
    for reason, names in by_reason.items():
        yield f"Not a norm: {listed(names, 1)}, {reason}."
    yield from (f"Warning: {warning}" for warning in report.warnings)
