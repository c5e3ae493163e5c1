"""The report of a check, as JSON, as lines for a terminal, and as JUnit XML."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np

from normserve import messages
from normserve.check import diagnosis
from normserve.check.grading import json_number
from normserve.check.hints import MAX_HINTS
from normserve.check.options import ONLY_ON_REQUEST, CheckOptions
from normserve.check.outcome import CaseOutcome
from normserve.check.summary import describe_failures
from normserve.errors import Invalid
from normserve.pipeline import ExitCode
from normserve.pipeline.options import option


class Report(dict[str, Any]):
    """`{verdict, summary, cases, failed, skipped, hints, failures}`. Each key is an attribute too."""

    verdict: str
    summary: str
    cases: int
    failed: int
    skipped: int
    hints: list[dict[str, str]]
    failures: list[dict[str, Any]]
    """Ordinary cases before hard ones, and smallest first."""
    untested: Sequence[str] = ()
    """No key, but the last lines of the text: what the verdict does not cover."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(name)

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        return [*self._findings(), *self.untested]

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


def untested(outcomes: Sequence[CaseOutcome]) -> Iterator[str]:
    """A misspelt parameter or file name leaves something out, and would otherwise pass for a right kernel."""
    if skipped := next((each for each in outcomes if each.skipped is not None), None):
        yield f"First skipped case, {skipped.case.name}: {skipped.skipped}"
    case = outcomes[0].case
    if absent := [slot.name for slot in case.operator.slots if slot.name not in (*case.slots, ONLY_ON_REQUEST)]:
        yield f"The cases had no {' or '.join(absent)}."


def make_report(
    outcomes: Sequence[CaseOutcome], options: CheckOptions, checkpoint: Callable[[], None] = lambda: None
) -> messages.CheckReport:
    skipped = [each.skipped for each in outcomes if each.skipped is not None]
    if len(skipped) == len(outcomes):
        raise Invalid.at("cases", "no_case_ran", f"no case ran: {skipped[0]}")
    diagnosis.mark_underflow(outcomes)
    ordered = sorted(outcomes, key=lambda each: (each.values.hard, each.case.recipe.size))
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
    if incomplete:
        summary += (
            f" No result was found for {missing} of the {len(outcomes)} cases. Add the missing results, or set "
            f"{option('allow_missing')} to get the verdict of the other cases."
        )
    return messages.CheckReport(
        verdict="incomplete" if incomplete else verdict,
        summary=summary,
        cases=len(outcomes),
        failed=len(failing),
        skipped=len(skipped),
        hints=[{"code": code, "message": message} for code, message in hints],
        failures=[_failure(each) for each in failing],
    )


def exit_code(verdict: str, strict: bool) -> ExitCode:
    if verdict == "wrong" or (strict and verdict == "fragile"):
        return ExitCode.FAILED
    return ExitCode.INCOMPLETE if verdict == "incomplete" else ExitCode.PASSED


def _failure(outcome: CaseOutcome) -> messages.Failure:
    case, graded = outcome.case, outcome.graded
    sentences = [f"The kernel {text}." for text in (*outcome.findings.values(), outcome.malformed) if text]
    worst: messages.WrongElement | None = None
    if graded and outcome.inaccurate:
        slot = max(graded.errors, key=lambda name: graded.errors[name].max())
        errors = graded.errors[slot]
        index = np.unravel_index(errors.argmax(), errors.shape)
        expected, actual = (graded.in_elements(slot, each[slot][index]) for each in (graded.references, graded.results))
        bound = graded.bounds[slot][index] / graded.outputs[slot].step
        worst = messages.WrongElement(
            output=slot,
            index=[int(each) for each in index],
            expected=json_number(expected),
            actual=json_number(actual),
            bound=json_number(bound),
        )
        sentences.append(
            f"{np.count_nonzero(errors > 1):,} of {errors.size:,} elements are wrong: "
            f"{slot}{worst['index']} is {actual:.9g}, and should be {expected:.9g} ± {bound:.2g}."
        )
    return {
        "name": case.name,
        "hard": outcome.values.hard,
        "shapes": {case.slots[0]: list(case.data.shape)},
        "attributes": dict(case.attributes),
        "message": " ".join(sentences),
        "worst": worst,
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
        name = outcome.case.name
        test = ElementTree.SubElement(suite, "testcase", classname=operator, name=name)
        if outcome.skipped is not None:
            ElementTree.SubElement(test, "error" if name in errors else "skipped", message=_xml_text(outcome.skipped))
        elif name in texts and counts:
            ElementTree.SubElement(test, "failure", message=texts[name]).text = advice
        elif name in texts:
            ElementTree.SubElement(test, "system-out").text = f"fragile: {texts[name]}\n{advice}"
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)


def _xml_text(text: str) -> str:
    """XML 1.0 cannot hold control characters, which a kernel's exception may."""
    return "".join(each if each.isprintable() else "?" for each in text)
