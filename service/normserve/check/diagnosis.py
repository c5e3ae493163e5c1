"""Turns the outcomes of all cases into a verdict and hints."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np

from normserve.check.conventions import Convention
from normserve.check.grading import MAX_ROUNDING_ERROR, Graded, is_degenerate
from normserve.check.hints import (
    Evidence,
    explain,
    explain_half_accumulation,
    explain_half_overflow,
    explain_one_pass,
    explain_wrapped_sums,
)
from normserve.check.hypotheses import Hypothesis, fit, predict
from normserve.check.mistakes import hints_for
from normserve.check.outcome import CaseOutcome, convention_failures
from normserve.check.recipes import Values
from normserve.check.truncation import explain_truncation

_MAX_DEGENERATE_SHARE = 0.9
"""If a larger share of the results is NaN or constant, they say nothing about the formula, and no hint is sought."""
_MEMORY_FINDINGS = {"not_written", "out_of_bounds"}
"""After these findings a result holds stray memory, so it cannot be used to identify a wrong formula."""
_CONVENTION_HINTS = {
    Convention.STRIDES: ("ignores_strides", "Use each array's own strides, or make the arrays contiguous first."),
    Convention.HIGHER_RANK: ("ignores_leading_axes", "Count the rows over all axes but the last."),
    Convention.UNALIGNED: ("needs_alignment", "Test the address of every array before using vector instructions."),
    Convention.IN_PLACE: ("unsafe_in_place", "Finish reading each value before overwriting it."),
}


def mark_underflow(outcomes: Sequence[CaseOutcome]) -> None:
    """Marks the cases near epsilon as hard if they fail only because the kernel's float16 squares underflow."""
    failing = [each for each in outcomes if each.failed and not each.values.hard]
    if not all(each.results and each.values is Values.NEAR_EPSILON for each in failing):
        return
    graded = [each.graded for each in failing if each.graded]
    with np.errstate(all="ignore"):
        if graded and explain_half_overflow(Evidence(graded)):
            for each in failing:
                each.underflowed = True


def verdict(outcomes: Sequence[CaseOutcome]) -> Literal["right", "fragile", "wrong"]:
    if not any(each.failed for each in outcomes):
        return "right"
    broken = (each.findings or each.malformed or not each.values.hard for each in outcomes if each.failed)
    return "wrong" if any(broken) else "fragile"


def hints(outcomes: Sequence[CaseOutcome], checkpoint: Callable[[], None]) -> dict[str, str]:
    """The hints' messages by code, the most certain first.

    `outcomes` must be sorted by size, smallest first. The caller must silence NumPy's floating-point warnings.
    """
    found: dict[str, str] = {}
    plain = [each for each in outcomes if each.control_passed is None]
    for outcome in plain:
        for code, text in outcome.findings.items():
            found.setdefault(code, f"The kernel {text}, in the case {outcome.case.name}.")
    usable = [
        each
        for each in plain
        if each.graded and each.case.data.size and not (each.inaccurate and _MEMORY_FINDINGS & each.findings.keys())
    ]
    of_conventions = _convention_hints(outcomes)
    for code, message in (*_formula_hints(usable, checkpoint), *of_conventions):
        found.setdefault(code, message)
    return found


def _convention_hints(outcomes: Sequence[CaseOutcome]) -> Iterator[tuple[str, str]]:
    others = []
    for outcome, variant in convention_failures(outcomes):
        convention, name, findings = variant.conventions[0], outcome.case.name, outcome.findings
        # An exception means that the kernel refuses the convention, so "ignores_…" would be a false hint. But
        # "needs_alignment" is true whether the kernel raises, crashes or gives wrong numbers.
        is_mishandled = outcome.results or outcome.malformed or convention is Convention.UNALIGNED
        # Slight errors come from a fallback that reads the right elements, but computes less accurately.
        is_slight = outcome.wrong and not findings and outcome.wrong.relative_error < MAX_ROUNDING_ERROR
        if is_mishandled and (convention is Convention.IN_PLACE or not is_slight) and convention in _CONVENTION_HINTS:
            code, advice = _CONVENTION_HINTS[convention]
            yield code, f"With {variant.words}, the kernel fails on values that it otherwise gets right. {advice}"
            # Unwritten elements and stray reads or writes follow from that mistake, so they get no hint of their own.
            findings = {code: text for code, text in findings.items() if code in ("crash", "hang")}
        others += [(code, f"The kernel {text}, in the case {name}.") for code, text in findings.items()]
    yield from others


def _formula_hints(outcomes: Sequence[CaseOutcome], checkpoint: Callable[[], None]) -> Iterator[tuple[str, str]]:
    def graded(failed: bool, *kinds: Values) -> list[Graded]:
        chosen = (each for each in outcomes if each.values in kinds and each.inaccurate == failed)
        return [each.graded for each in chosen if each.graded]

    ordinary = [kind for kind in Values if not kind.hard]
    failing = graded(True, *ordinary)
    if failing and (exact := explain_truncation(failing) or explain_wrapped_sums(failing)):
        yield from hints_for(exact).items()
        return
    # The case `bright` sums millions of values, so its bound is wide enough for unrelated mistakes to fit.
    outcomes = [each for each in outcomes if not each.case.recipe.is_bright]
    mistakes: Hypothesis = ()
    if failing := graded(True, *ordinary):
        tiny = graded(True, Values.TINY) + graded(False, Values.TINY)
        evidence = Evidence(failing, graded(False, *ordinary), tiny, checkpoint)
        degenerate = sum(is_degenerate(next(iter(each.results.values()))) for each in failing)
        if degenerate > _MAX_DEGENERATE_SHARE * (len(failing) + len(evidence.passing)):
            return
        mistakes = explain(evidence)
        if not mistakes and (left := _unwritten_tail(failing)):
            yield "not_written", f"The wrong elements all lie at the end of a row or of the output, and {left}."
            return
        mistakes = mistakes or explain_half_accumulation(evidence)
        yield from hints_for(mistakes).items()

    # A case with hard values may fail for a further reason than the mistakes that have been found.
    def unexplained(kind: Values) -> list[Graded]:
        return [each for each in graded(True, kind) if not (mistakes and fit(each, predict(mistakes, each)).matches)]

    if any(each.code == "half_accumulation" for each in mistakes):
        return
    if extreme := unexplained(Values.LARGE) or unexplained(Values.TINY):
        overflow = explain_half_overflow(
            Evidence(extreme, graded(False, Values.LARGE), checkpoint=checkpoint), mistakes
        )
        yield from hints_for(overflow).items()
    # With a large mean, any wrong scale looks like cancellation. So all ordinary failures must be explained first.
    if (mistakes or not failing) and (cancelling := unexplained(Values.LARGE_MEAN)):
        yield from hints_for(explain_one_pass(cancelling, mistakes)).items()


def _unwritten_tail(failing: Sequence[Graded]) -> str:
    """Detects unwritten elements in an output that the kernel allocated itself, where there is no marker to look for.

    Returns "are 0" or "equal the input" if that is true of a tail that holds all the wrong elements.
    """
    for words in ("are 0", "equal the input"):
        partly = False
        for graded in failing:
            slot = next(iter(graded.results))
            wrong = graded.errors[slot] > 1
            initial = 0 if words == "are 0" else graded.data.reshape(wrong.shape)
            untouched = graded.in_elements(slot, graded.results[slot]) == initial
            tails = [_trailing(untouched, axis) for axis in range(wrong.ndim)]
            if not wrong.any() or not any((wrong <= tail).all() for tail in tails):
                break
            partly = partly or not untouched.all()
        else:
            if partly:
                return words
    return ""


def _trailing(mask: np.ndarray, axis: int) -> np.ndarray:
    """The positions from which `mask` holds to the end of every row, where a row is the axes from `axis` on."""
    columns = np.asarray(mask.reshape(-1, np.prod(mask.shape[axis:])).all(axis=0))
    return np.logical_and.accumulate(columns[::-1])[::-1].reshape(mask.shape[axis:])
