"""The report of a check, as JSON, as lines for a terminal, and as JUnit XML."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np

from normserve import messages
from normserve.check import diagnosis
from normserve.check.cases import Case, unsuitable_conventions
from normserve.check.conventions import EVERY_CONVENTION, MEMORY_CONVENTIONS, Convention
from normserve.check.hints import MAX_HINTS
from normserve.check.options import RESIDUAL, CheckOptions
from normserve.check.outcome import CaseOutcome, compare_with_controls, failures_to_regrade
from normserve.check.recipes import Purpose
from normserve.check.summary import describe_failures
from normserve.errors import Invalid
from normserve.pipeline import ExitCode
from normserve.pipeline.options import option


class Report(dict[str, Any]):
    """`{verdict, summary, cases, failed, skipped, hints, failures, not_tested}`. Each key is an attribute too."""

    verdict: str
    summary: str
    cases: int
    failed: int
    skipped: int
    hints: list[dict[str, str]]
    failures: list[dict[str, Any]]
    """Ordinary cases before hard ones, and smallest first."""
    not_tested: dict[str, str]
    """What the verdict does not cover, each with the flag that tests it."""
    notes: Sequence[str] = ()
    """Lines that are printed but are not in the JSON: why cases were skipped, and which tensors they lacked."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(name)

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        lines = [*self._findings(), *self.get("traceback", "").splitlines(), *self.notes]
        return lines if self.verdict == "wrong" else [*lines, self._not_tested_line()]

    def _not_tested_line(self) -> str:
        # Conventions whose advice differs only in their own name are listed together.
        groups: dict[str, list[str]] = {}
        for what, flag in self.not_tested.items():
            groups.setdefault(flag.replace(what, "NAME"), []).append(what)
        parts = []
        for flag, names in groups.items():
            for_all = f", or --with {EVERY_CONVENTION} for all" if flag == "--with NAME" and len(names) > 1 else ""
            name = names[0] + " and so on" * (len(names) > 1)
            parts.append(f"{', '.join(names)} ({flag.replace('NAME', name)}{for_all})")
        return f"Not tested: {'; '.join(parts) or 'other shapes (--shape) and dtypes (--dtype)'}."

    def _findings(self) -> Iterator[str]:
        skipped = f"; {self.skipped} skipped" if self.skipped else ""
        if not self.failures:
            ran = self.cases - self.skipped
            yield f"{self.verdict}: {ran} case{'s' * (ran > 1)} within the bound{skipped}"
            if self.verdict == "incomplete":
                yield self.summary
            return
        yield f"{self.verdict}: {self.failed} of {self.cases} cases failed{skipped}"
        for hint in self.hints:
            yield f"{hint['code']}: {hint['message'][0].lower()}{hint['message'][1:]}"
        yield self.summary
        first = self.failures[0]
        data, shape = next(iter(first["shapes"].items()))
        yield f"Smallest failing case: {data} {shape}. Run it again with --case {first['name']}."
        yield f"  {first['message']}"


def notes(outcomes: Sequence[CaseOutcome]) -> Iterator[str]:
    """Lines on skipped cases and absent tensors. Without them, a misspelt parameter or file name would go unnoticed."""
    if skipped := next((each for each in outcomes if each.skipped is not None), None):
        yield f"First skipped case, {skipped.case.name}: {skipped.skipped}"
    case = outcomes[0].case
    if absent := [slot.name for slot in case.operator.slots if slot.name not in (*case.slots, RESIDUAL)]:
        yield f"The cases had no {' or '.join(absent)}."


def _not_tested(outcomes: Sequence[CaseOutcome], options: CheckOptions, from_files: bool) -> dict[str, str]:
    ran = [each.case for each in outcomes if each.skipped is None]
    smallest = min(ran, key=lambda case: case.data.size)
    used, unsuited, found = smallest.options, unsuitable_conventions(smallest.control or smallest), {}
    for convention in Convention:
        if convention in unsuited or any(case.tests(convention) for case in ran):
            continue
        flag = f"--with {convention}"
        if from_files and convention in MEMORY_CONVENTIONS:
            flag += ", for a Python function"
        elif convention is Convention.IN_PLACE and convention in {*used.without} - {*options.without}:
            flag += f", for a function with the parameter {smallest.operator.results[0]}"
        elif any(each.case.tests(convention) for each in outcomes):
            flag += ", whose cases were all skipped"
        found[convention.value] = flag
    if used.max_width:
        found[f"widths above {used.max_width:,}"] = "a larger --max-width"
    if used.max_rows:
        found[f"more than {used.max_rows:,} rows"] = "a larger --max-rows"
    if used.multiple_of > 1:
        found[f"sizes that are not a multiple of {used.multiple_of:,}"] = "a smaller --multiple-of"
    if used.max_elements or all(case.recipe.purpose is not Purpose.MODEL for case in ran):
        flag = "a larger --max-elements" if used.max_elements else "--shape"
        found[f"more than {max(case.data.size for case in ran):,} elements"] = flag
    if any(each.advice for each in outcomes):
        remedy = "raise the kernel's limit" if any(each.raised for each in outcomes) else "a larger --timeout"
        found["the large cases that the kernel could not run"] = remedy
    return found


def make_report(
    outcomes: Sequence[CaseOutcome],
    options: CheckOptions,
    from_files: bool,
    checkpoint: Callable[[], None] = lambda: None,
    reserve: Callable[[list[Case]], None] = lambda cases: None,
) -> messages.CheckReport:
    """Diagnoses the outcomes. `reserve` is told which cases will be graded again, and may refuse them the memory."""
    skipped = [each.skipped for each in outcomes if each.skipped is not None]
    if len(skipped) == len(outcomes):
        raise Invalid.at("cases", "no_case_ran", f"no case ran: {skipped[0]}")
    compare_with_controls(outcomes)
    again = failures_to_regrade(outcomes)
    reserve([each.case for each in again])
    for outcome in again:
        outcome.graded = outcome.regrade()
    diagnosis.mark_underflow(outcomes)
    ordered = sorted(outcomes, key=lambda each: (each.values.hard, each.control_passed is False, each.case.data.size))
    failing = [each for each in ordered if each.failed]
    hints, summary = [], "Every case that ran is within the bound."
    if failing:
        with np.errstate(all="ignore"):
            hints = list(diagnosis.hints(ordered, checkpoint).items())[:MAX_HINTS]
            summary = describe_failures(outcomes, has_hint=bool(hints))
    if malformed := next((each.malformed for each in failing if each.malformed), None):
        summary += f" The kernel {malformed}."
    verdict = diagnosis.verdict(outcomes)
    missing = 0 if options.allow_missing else sum(each.missing for each in outcomes)
    incomplete = missing and exit_code(verdict, options.strict) is ExitCode.PASSED
    if advice := dict.fromkeys(each.advice for each in ordered if each.advice):
        summary = " ".join([summary, *advice])
    elif incomplete:
        summary += (
            f" No result was found for {missing} of the {len(outcomes)} cases. Add the missing results, or set "
            f"{option('allow_missing')} to get the verdict of the other cases."
        )
    report = messages.CheckReport(
        verdict="incomplete" if incomplete else verdict,
        summary=summary,
        cases=len(outcomes),
        failed=len(failing),
        skipped=len(skipped),
        hints=[{"code": code, "message": message} for code, message in hints],
        failures=[_failure(each) for each in failing],
        not_tested=_not_tested(outcomes, options, from_files),
    )
    if raised := [each for each in (*failing, *(ordered if missing else ())) if each.traceback]:
        report["traceback"] = f"In the case {raised[0].case.name}:\n{raised[0].traceback}"
    return report


def exit_code(verdict: str, strict: bool) -> ExitCode:
    if verdict == "wrong" or (strict and verdict == "fragile"):
        return ExitCode.FAILED
    return ExitCode.INCOMPLETE if verdict == "incomplete" else ExitCode.PASSED


def _failure(outcome: CaseOutcome) -> messages.Failure:
    case, wrong = outcome.case, outcome.wrong
    sentences = [f"The kernel {text}." for text in (*outcome.findings.values(), outcome.malformed) if text]
    if wrong:
        sentences.append(wrong.sentence)
    return {
        "name": case.name,
        "hard": outcome.values.hard,
        "shapes": {case.slots[0]: list(case.data.shape)},
        "attributes": dict(case.attributes),
        "message": " ".join(sentences),
        "worst": wrong.worst if wrong else None,
    }


def to_junit(report: Report, outcomes: Sequence[CaseOutcome], strict: bool) -> bytes:
    """One test for each case, so that the tests pass exactly when the exit code is 0."""
    operator = outcomes[0].case.operator.operator
    counts = exit_code(report.verdict, strict) is ExitCode.FAILED
    errors = {each.case.name for each in outcomes if each.missing and report.verdict == "incomplete"}
    texts = {failure["name"]: _xml_text(failure["message"]) for failure in report.failures}
    root = ElementTree.Element("testsuites")
    totals = {"tests": report.cases, "failures": report.failed * counts}
    totals |= {"errors": len(errors), "skipped": report.skipped - len(errors)}
    suite = ElementTree.SubElement(root, "testsuite", {key: str(count) for key, count in totals.items()}, name=operator)
    advice = "\n".join(
        map(_xml_text, [*(f"{hint['code']}: {hint['message']}" for hint in report.hints), report.summary])
    )
    for outcome in outcomes:
        name, trace = outcome.case.name, [_xml_text(line) for line in outcome.traceback.splitlines()]
        test = ElementTree.SubElement(suite, "testcase", classname=operator, name=name)
        if outcome.skipped is not None:
            tag, text = "error" if name in errors else "skipped", "\n".join(filter(None, [outcome.advice, *trace]))
            ElementTree.SubElement(test, tag, message=_xml_text(outcome.skipped)).text = text or None
        elif name in texts and counts:
            ElementTree.SubElement(test, "failure", message=texts[name]).text = "\n".join([advice, *trace])
        elif name in texts:
            ElementTree.SubElement(test, "system-out").text = f"fragile: {texts[name]}\n{advice}"
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)


def _xml_text(text: str) -> str:
    """XML 1.0 cannot hold control characters, which a kernel's exception may."""
    return "".join(each if each.isprintable() else "?" for each in text)
