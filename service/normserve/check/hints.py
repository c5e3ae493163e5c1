"""Searches for the mistakes behind a kernel's failures.

It is a beam search over combinations of up to three of the operator's usual mistakes. A combination is accepted only if
it reproduces every failing case, and a mistake is named only if no combination without it does as well.

Cases of more than 2¹⁸ elements are searched only if no smaller one fails.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from normserve.check.fitting import (
    ONE_PASS,
    WRAPPED_SUM,
    fitted_epsilons,
    fitted_tails,
    predict_one_pass,
    predict_wrapped_sums,
)
from normserve.check.grading import LARGE_CASE, Graded
from normserve.check.hypotheses import Fit, Hypothesis, fit, predict
from normserve.check.mistakes import Mistake, other_epsilon, zero_point_mistakes
from normserve.operators.base import Arrays
from normserve.tensors import ceil_div

MAX_HINTS = 3
_SMALL_CASE = 2**15
"""In elements. To save time, mistakes are combined only if some failing case is this small.

Mistakes marked `one_of_many` are tried only if some failing case has at most 4 times as many elements.
"""
_BEAM_WIDTH = 4
"""How many of the closest hypotheses are extended by a further mistake."""
_EPSILON_CASES = 4
"""The number of cases to which an epsilon is fitted."""
_CLEAR_LEAD = 1.25
"""If two hypotheses both match, one is preferred if the other's residual is at least this many times larger."""
_DECISIVE_ERROR = 10
"""If a hypothesis explains one case whose error is this many times the bound, that case is evidence enough."""
_GROSS_ERROR = 0.05
"""A relative error this large is more than another order of summation in a half type could account for."""

_NO_EPSILON = replace(other_epsilon(0.0), attributes={"epsilon": 1e-37})
"""It is not exactly 0, because a kernel without an epsilon may still avoid a NaN for a row of zeros."""

Match = tuple[Hypothesis, float]
"""A hypothesis that explains every failure, with its mean residual."""


@dataclass(frozen=True)
class Evidence:
    """The graded cases that a hypothesis is tested against."""

    failing: Sequence[Graded]
    """The failing cases, smallest first."""
    passing: Sequence[Graded] = ()
    tiny: Sequence[Graded] = ()
    """Cases of tiny magnitudes, failing or not. They may fail for reasons of their own, so they only break ties."""
    checkpoint: Callable[[], None] = lambda: None
    """It is called between steps of the search, and may raise an exception to end it."""

    @property
    def smallest(self) -> Graded:
        return self.failing[0].worst_items or self.failing[0]

    def mistakes(self) -> list[Mistake]:
        # The list comes from the case of the lowest rank, because every axis that it names exists in the others too.
        graded = min(reversed(self.failing), key=lambda each: each.data.ndim)
        found = list(graded.record.mistakes(graded.values, graded.layout))
        if any(each.source.quantization and each.source.quantization.zero_point for each in self.failing):
            found += zero_point_mistakes()
        return [each for each in found if not each.one_of_many or self.smallest.data.size <= 4 * _SMALL_CASE]

    def fits(self, hypothesis: Hypothesis) -> list[Fit] | None:
        """The fit to each failing case, if the hypothesis explains them all."""
        self.checkpoint()
        mixes_items = any(mistake.mixes_items for mistake in hypothesis)
        worst_items = None if mixes_items else self.failing[0].worst_items
        if worst_items and not fit(worst_items, predict(hypothesis, worst_items)).matches:
            return None
        fits: list[Fit] = []
        for graded in self.failing if mixes_items else (each.sample for each in self.failing):
            fits.append(found := fit(graded, predict(hypothesis, graded)))
            if not found.matches:
                return None
        informative = [each for each in fits if each.explains_most and not each.degenerate]
        # Any result matches where a mistake divides by 0. Reject a combination that matches mostly for that reason.
        if len(hypothesis) > 1 and 2 * sum(each.degenerate and not each.explains_most for each in fits) > len(fits):
            return None
        if 2 * len(informative) >= len(fits) or any(each.error > _DECISIVE_ERROR for each in informative):
            return fits
        # NaN or constant outputs fit many bugs. Accept one only if it is a single common bug that predicts exactly
        # those cases.
        is_common = len(hypothesis) == 1 and not hypothesis[0].one_of_many
        explains_all_degenerate = all(each.explains_most for each in fits if each.degenerate)
        explains_half = 2 * sum(each.explains_most for each in fits) >= len(fits)
        return (
            fits
            if is_common and explains_all_degenerate and explains_half and not self.contradictions(hypothesis)
            else None
        )

    def contradictions(self, hypothesis: Hypothesis) -> int:
        """The number of small cases that passed, although a kernel with these mistakes would fail them."""
        fits = (fit(each, predict(hypothesis, each)) for each in self.passing if each.data.size <= _SMALL_CASE)
        return sum(not each.matches or each.degenerate for each in fits)


def explain(evidence: Evidence) -> Hypothesis:
    """The mistakes that explain every failing case. The tuple is empty if the search finds none."""
    mistakes = [each for each in evidence.mistakes() if each.code != "other_epsilon"]
    # If the right epsilon is tiny, a misplaced epsilon shows only if its value is wrong too.
    moved: list[Hypothesis] = [(each,) for each in mistakes if "epsilon_moved" in each.formula]
    bases: list[Hypothesis] = [()]
    most = MAX_HINTS if evidence.smallest.data.size <= _SMALL_CASE else 1
    for count in range(1, most + 1):
        tried = [(*base, each) for base in bases for each in mistakes if _can_combine(base, each)]
        # The `one_of_many` mistakes are numerous, so they are combined only with the single mistake that fits best.
        tried = [each for each in tried if not each[-1].one_of_many or (count <= 2 and each[:-1] == bases[0])]
        to_fit = bases + [each for each in moved if count == 2 and each not in bases]
        # A fitted number can imitate one of the listed mistakes, so fitting is tried only if none of those matches.
        if matching := list(_matching(evidence, tried)) or list(_matching_fitted(evidence, to_fit)):
            return _agreed_by_best(evidence, [*matching, *_matching(evidence, _without_moved_epsilon(matching))])
        if count == most:
            break
        bases = _nearest(evidence, tried)
        mistakes = [each for each in mistakes if each.code != "half_accumulation"]
    return ()


def _can_combine(base: Hypothesis, mistake: Mistake) -> bool:
    return not any(each.changes & mistake.changes or (each.one_of_many and mistake.one_of_many) for each in base)


def _matching(evidence: Evidence, candidates: Iterable[Hypothesis]) -> Iterator[Match]:
    for hypothesis in candidates:
        if fits := evidence.fits(hypothesis):
            yield hypothesis, float(np.mean([each.residual for each in fits]))


def _without_moved_epsilon(matching: Sequence[Match]) -> Iterator[Hypothesis]:
    """The rival hypotheses with no epsilon. In a half type, a small epsilon outside the root looks just like none."""
    for hypothesis, _ in matching:
        others = tuple(each for each in hypothesis if "epsilon_moved" not in each.formula)
        if others != hypothesis and _can_combine(others, _NO_EPSILON):
            yield *others, _NO_EPSILON


def _matching_fitted(evidence: Evidence, bases: Sequence[Hypothesis]) -> Iterator[Match]:
    if evidence.smallest.record.epsilon is not None:
        # Epsilon can be estimated best where it has a large effect, but not so large that the result is almost 0.
        small = [each for each in evidence.failing if each.data.size <= _SMALL_CASE] or [evidence.smallest]
        clearest = sorted(small, key=_effect_of_epsilon)[-_EPSILON_CASES:]
        for base in bases:
            roundest_first = ((*base, mistake) for mistake in fitted_epsilons(clearest, base))
            yield from islice(_matching(evidence, roundest_first), 1)
    if () in bases:
        yield from _matching(
            evidence, ((mistake,) for mistake in fitted_tails([each.sample for each in evidence.failing]))
        )


def _effect_of_epsilon(graded: Graded) -> float:
    """How far doubling epsilon would move the output, as a multiple of the bound."""
    doubled = predict((other_epsilon(2 * (graded.record.epsilon or 0) + 1e-6),), graded)
    slot = next(iter(graded.results))
    assert doubled
    return float(np.nan_to_num(np.abs(doubled[slot] - graded.references[slot]) / graded.bounds[slot]).mean())


def _agreed_by_best(evidence: Evidence, matching: list[Match]) -> Hypothesis:
    """The mistakes that all of the best hypotheses agree on."""
    least = min(residual for _, residual in matching)
    best = [hypothesis for hypothesis, residual in matching if residual <= _CLEAR_LEAD * least + 1e-3]
    if len(best) > 1:
        against = [
            (evidence.contradictions(one), sum(not fit(each, predict(one, each)).matches for each in evidence.tiny))
            for one in best
        ]
        best = [one for one, counts in zip(best, against, strict=True) if counts == min(against)]
    return tuple(each for each in best[0] if all(each.code in {other.code for other in one} for one in best))


def _nearest(evidence: Evidence, hypotheses: Iterable[Hypothesis]) -> list[Hypothesis]:
    """The hypotheses that come closest to a few small failing cases, keeping one for each set of hint codes."""
    small = [each for each in evidence.failing if each.data.size <= _SMALL_CASE // 8] or [evidence.smallest]
    probes = small[:: ceil_div(len(small), 6)]
    nearest: dict[frozenset[str], tuple[float, Hypothesis]] = {}
    for hypothesis in hypotheses:
        if hypothesis[-1].code == "half_accumulation":
            continue
        evidence.checkpoint()
        score = sum(fit(graded, predict(hypothesis, graded)).log_distance for graded in probes)
        codes = frozenset(mistake.code for mistake in hypothesis)
        if codes not in nearest or score < nearest[codes][0]:
            nearest[codes] = score, hypothesis
    return [hypothesis for _, hypothesis in sorted(nearest.values(), key=lambda each: each[0])[:_BEAM_WIDTH]]


def explain_one_pass(failing: Sequence[Graded], others: Hypothesis = ()) -> Hypothesis:
    """Returns the one-pass variance if it explains these failures, together with the mistakes `others`."""
    fits = [fit(graded, predict_one_pass(graded, others)) for graded in failing]
    return (ONE_PASS,) if all(each.matches for each in fits) and any(each.explains_most for each in fits) else ()


def explain_wrapped_sums(failing: Sequence[Graded]) -> Hypothesis:
    """Returns the overflow of a 32-bit sum if that explains these failures."""
    fits = (fit(graded, predict_wrapped_sums(graded)) for graded in failing)
    return (WRAPPED_SUM,) if all(each.matches for each in fits) else ()


def explain_half_overflow(evidence: Evidence, others: Hypothesis = ()) -> Hypothesis:
    """Looks for squares in float16. Any overflow gives zeros, so the passing cases must fit this mistake too."""
    for mistake in (each for each in evidence.mistakes() if each.code == "half_overflow"):
        hypothesis = (*others, mistake)
        if evidence.fits(hypothesis) and not evidence.contradictions(hypothesis):
            return (mistake,)
    return ()


def explain_half_accumulation(evidence: Evidence) -> Hypothesis:
    """Looks for sums in a half type, taken in an order that `explain` cannot reproduce exactly.

    On short rows, two orders give errors that agree only in size. On long rows a running sum stops growing, or
    overflows, at about the same place in any order, and that is what tells this mistake from others.
    """
    sums = [each for each in evidence.mistakes() if each.code == "half_accumulation"]
    cases = [each for each in (*evidence.failing, *evidence.passing) if each.data.size <= LARGE_CASE] or [
        evidence.smallest
    ]
    cases.sort(key=lambda graded: graded.data.size)
    # The longest rows are the best evidence, so they are all kept.
    step = ceil_div(len(cases), 40)
    cases = [each for index, each in enumerate(cases) if index % step == 0 or each.data.shape[-1] > _SMALL_CASE // 4]
    errors = [_relative_distance(each, each.results, each.references) for each in cases] if sums else []
    # Only results with a large error can reproduce a gross effect. Trying those first rules a mistake out soonest.
    far_off = [index for index, error in enumerate(errors) if error > _GROSS_ERROR / 2]

    def explains(mistake: Mistake) -> bool:
        # These count the cases whose error is far above the mistake's effect, the cases on which it would have a gross
        # effect, and those among the latter whose result it reproduces.
        too_large = gross = reproduced = 0
        for done, index in enumerate(dict.fromkeys([*far_off, *range(len(cases))])):
            if reproduced + max(len(far_off) - done, 0) < max(2, 0.6 * gross):
                return False
            evidence.checkpoint()
            graded = cases[index]
            prediction = predict((mistake,), graded)
            assert prediction
            effect = _relative_distance(graded, prediction, graded.references)
            too_large += not graded.passed and errors[index] > 5 * effect
            if effect > _GROSS_ERROR:
                gross += 1
                reproduced += _relative_distance(graded, graded.results, prediction) < effect / 2
            if too_large > len(cases) / 8 or gross - reproduced > 2 + reproduced:
                return False
        return reproduced >= max(2, 0.6 * gross)

    return tuple(islice(filter(explains, sums), 1))


def _relative_distance(graded: Graded, one: Arrays, other: Arrays) -> float:
    """‖one − other‖ / ‖reference‖. A NaN counts as 0, because an overflow can lead to either."""
    gap = graded.gap("output", *(np.nan_to_num(each["output"], posinf=0, neginf=0) for each in (one, other)))
    return float(np.sqrt(np.square(gap).sum() / (np.nansum(np.square(graded.references["output"])) or 1)))
