"""Puts the report of fold into words, for both the terminal and the page."""

from collections.abc import Iterator

from normserve.models.fold.report import BakedInput, FoldOutcome, FoldReport
from normserve.models.refusals import listed
from normserve.pipeline.document import Document, Row, Table
from normserve.pipeline.options import option

_HOW = {"model": "Verified on the whole model", "layers": "Verified by layers", "none": "Not verified"}
_HEADINGS = ("Result", "Into, or why not")
_MAX_NAMED = 5
_MAX_KEPT_CHAINS = 10
"""If more chains than this were kept, the terminal omits their rows.

Every constant Add or Mul inside an activation function is a chain, so such rows would bury the others.
"""


def describe_fold(report: FoldReport, what_was_written: str) -> Document:
    chains = report.chains or []
    kept = sum(not chain.into for chain in chains)
    tables = [
        Table("Batch norms", ("Batch norm", *_HEADINGS), [_row(each) for each in report.batch_norms]),
        Table("Chains of Mul and Add", ("Chain", *_HEADINGS), [_row(each, kept > _MAX_KEPT_CHAINS) for each in chains]),
    ]

    lines = [f"Folded {report.folded}, kept {report.kept}."]
    if chains:
        folded = sum(chain.folded for chain in chains)
        shortened = f", took the scale of {len(chains) - folded - kept}" if folded + kept < len(chains) else ""
        lines.append(f"Chains: folded {folded}{shortened}, kept {kept}.")
    if report.input_normalization:
        lines += _input_lines(report.input_normalization)
    if report.frozen_initializers is not None:
        lines.append(f"Froze {report.frozen_initializers} initializers.")
    if report.added_keys is not None and report.removed_keys is not None:
        lines.append(f"Added {len(report.added_keys)} keys, removed {len(report.removed_keys)}.")
    nodes = "" if report.nodes_before is None else f"Nodes: {report.nodes_before:,} to {report.nodes_after:,}. "
    lines.append(f"{nodes}Bytes: {report.bytes_before:,} to {report.bytes_after:,}.")
    why = f": {report.reason}" if report.reason else ""
    error = "" if report.max_error is None else f", with a largest error of {report.max_error:.2g}"
    lines.append(f"{_HOW[report.verified]}{error}{why}.")
    lines.append(what_was_written)
    lines += [f"Warning: {warning}" for warning in report.warnings]
    faults = Table("Batch norms that were kept", tables[0].headings, [row for row in tables[0].rows if row.tone])
    return Document(tables, lines, _proposed_pairs(report), summary=_summary(report), faults=faults)


def _summary(report: FoldReport) -> str:
    if report.failure:
        at_fault = f" because of {listed(report.at_fault, _MAX_NAMED)}" if report.at_fault else ""
        return f"The folded model failed its check{at_fault}, and was not written."
    done = [
        f"folded {sum(each.folded for each in found)} of {len(found)} {noun}{'s' * (len(found) > 1)}"
        for noun, found in (("batch norm", report.batch_norms), ("chain", report.chains))
        if found
    ]
    done += ["baked the input normalization in"] if report.input_normalization else []
    verified = _HOW[report.verified].lower()
    return f"{(' and '.join(done) or 'found nothing to fold').capitalize()}; the result was {verified}."


def _proposed_pairs(report: FoldReport) -> list[str]:
    if not report.pairs:
        return []
    pairs = [f"  {pair.model_dump_json()}," for pair in report.pairs]
    return [f"Proposed for {option('pairs')}:", "[", *pairs[:-1], pairs[-1].removesuffix(","), "]"]


def _row(outcome: FoldOutcome, too_many_kept: bool = False) -> Row:
    if outcome.folded:
        return Row((outcome.name, "folded", outcome.into or ""))
    if outcome.into:
        return Row((outcome.name, "scale", f"{outcome.into}; {outcome.reason}"))
    return Row((outcome.name, "kept", outcome.reason or ""), "warning", page_only=too_many_kept)


def _input_lines(baked: BakedInput) -> Iterator[str]:
    form = filter(None, (baked.dtype, baked.layout, "with its channels reversed" if baked.reverse_channels else None))
    mean, std = (",".join(f"{number:g}" for number in numbers) for numbers in (baked.mean, baked.std))
    yield f"Input {baked.input} now takes {' '.join(form)}. {baked.note}"
    axis = "" if baked.channel_axis is None else f", along axis {baked.channel_axis}"
    into = f"; into {baked.into}" if baked.into else ""
    yield f"  Rescale {baked.rescale:.6g}, mean {mean}, std {std}{axis}{into}."
    for step in baked.stayed:
        yield f"  {step.operator} {step.name}: {step.reason}."
