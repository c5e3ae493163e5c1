"""Finds the mistakes, up to three together, that explain every failure and that the evidence singles out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from normserve.check.fitting import ONE_PASS, fitted_epsilons, fitted_tails, predict_one_pass
from normserve.check.grading import Graded
from normserve.check.hypotheses import Fit, Hypothesis, fit, predict
from normserve.check.mistakes import Mistake, other_epsilon
from normserve.operators.base import Arrays
from normserve.tensors import ceil_div

MAX_HINTS = 3
_SMALL = 2**15
"""Elements. The long series of mistakes, and combinations, are tried only if a failing case is no larger."""
_BEAM = 4
"""How many of the nearest hypotheses are extended by a further mistake."""
_EPSILON_CASES = 4
"""To how many cases an epsilon is fitted."""
_CLEAR_LEAD = 1.25
"""Of two hypotheses that both match, one is singled out if the other's residual is so many times its own."""
_FAR_OFF = 10
"""In bounds: one case that is so far off, and that a hypothesis explains, bears it out alone."""
_GROSS = 0.05
"""An error of this share of a result's length is more than the order of a half type's sums accounts for."""

_NO_EPSILON = replace(other_epsilon(0.0), attributes={"epsilon": 1e-37})
"""Not quite 0, since a kernel without an epsilon may still give no NaN for a row of zeros."""

Match = tuple[Hypothesis, float]
"""A hypothesis that explains every failure, with its typical residual."""


@dataclass(frozen=True)
class Evidence:
    failing: Sequence[Graded]
    """Smallest first."""
    passing: Sequence[Graded] = ()
    tiny: Sequence[Graded] = ()
    """Cases of tiny magnitudes, failing or not. They may fail for reasons of their own, so they only break ties."""
    checkpoint: Callable[[], None] = lambda: None
    """Called between steps; it may raise to end the search."""

    @property
    def smallest(self) -> Graded:
        return self.failing[0].excerpt or self.failing[0]

    def mistakes(self) -> list[Mistake]:
        # All cases have one rank and the same tensors, so any of them can list the mistakes.
        graded = self.failing[-1]
        found = graded.record.mistakes(graded.values, graded.layout)
        return [each for each in found if not each.one_of_many or self.smallest.data.size <= 4 * _SMALL]

    def fits(self, hypothesis: Hypothesis) -> list[Fit] | None:
        """The fit to each failing case, if the hypothesis explains them all."""
        self.checkpoint()
        excerpt = None if any(mistake.mixes_items for mistake in hypothesis) else self.failing[0].excerpt
        if excerpt and not fit(excerpt, predict(hypothesis, excerpt)).matches:
            return None
        fits: list[Fit] = []
        for graded in self.failing:
            fits.append(found := fit(graded, predict(hypothesis, graded)))
            if not found.matches:
                return None
        in_numbers = [each for each in fits if each.telling and not each.blank]
        # Any value matches where a mistake divides by 0, so it would excuse whatever the others leave unexplained.
        if len(hypothesis) > 1 and 2 * sum(each.blank and not each.telling for each in fits) > len(fits):
            return None
        if 2 * len(in_numbers) >= len(fits) or any(each.error > _FAR_OFF for each in in_numbers):
            return fits
        # Blank results bear out only one plain mistake, and only if they are in just the cases where it predicts them.
        is_plain = len(hypothesis) == 1 and not hypothesis[0].one_of_many
        telling = all(each.telling for each in fits if each.blank) and 2 * sum(f.telling for f in fits) >= len(fits)
        return fits if is_plain and telling and not self.contradictions(hypothesis) else None

    def contradictions(self, hypothesis: Hypothesis) -> int:
        """How many small cases pass that a kernel with these mistakes would fail."""
        fits = (fit(each, predict(hypothesis, each)) for each in self.passing if each.data.size <= _SMALL)
        return sum(not each.matches or each.blank for each in fits)


def explain(evidence: Evidence) -> Hypothesis:
    """The mistakes in the formula that explain every failing case, or none."""
    mistakes = [each for each in evidence.mistakes() if each.code != "other_epsilon"]
    # Where the right epsilon is tiny, its place in the formula shows only together with another value.
    moved: list[Hypothesis] = [(each,) for each in mistakes if "epsilon_moved" in each.formula]
    bases: list[Hypothesis] = [()]
    most = MAX_HINTS if evidence.smallest.data.size <= _SMALL else 1
    for count in range(1, most + 1):
        tried = [(*base, each) for base in bases for each in mistakes if _can_join(base, each)]
        # The long series would take most of the time, so they join only the nearest single mistake.
        tried = [each for each in tried if not each[-1].one_of_many or (count <= 2 and each[:-1] == bases[0])]
        to_fit = bases + [each for each in moved if count == 2 and each not in bases]
        # A fitted number can imitate a plain mistake, so it comes second.
        if matching := list(_matching(evidence, tried)) or list(_matching_fitted(evidence, to_fit)):
            return _singled_out(evidence, [*matching, *_matching(evidence, _without_moved_epsilon(matching))])
        if count == most:
            break
        bases = _nearest(evidence, tried)
        mistakes = [each for each in mistakes if each.code != "half_accumulation"]
    return ()


def _can_join(base: Hypothesis, mistake: Mistake) -> bool:
    return not any(each.changes & mistake.changes or (each.one_of_many and mistake.one_of_many) for each in base)


def _matching(evidence: Evidence, candidates: Iterable[Hypothesis]) -> Iterator[Match]:
    for hypothesis in candidates:
        if fits := evidence.fits(hypothesis):
            yield hypothesis, float(np.mean([each.residual for each in fits]))


def _without_moved_epsilon(matching: Sequence[Match]) -> Iterator[Hypothesis]:
    """Outside the root, a small epsilon does so little that a half type cannot tell it from none."""
    for hypothesis, _ in matching:
        others = tuple(each for each in hypothesis if "epsilon_moved" not in each.formula)
        if others != hypothesis and _can_join(others, _NO_EPSILON):
            yield *others, _NO_EPSILON


def _matching_fitted(evidence: Evidence, bases: Sequence[Hypothesis]) -> Iterator[Match]:
    if evidence.smallest.record.epsilon is not None:
        # Epsilon is read best where it has much effect, but not so much that the result is all but 0.
        small = [each for each in evidence.failing if each.data.size <= _SMALL] or [evidence.smallest]
        clearest = sorted(small, key=_effect_of_epsilon)[-_EPSILON_CASES:]
        for base in bases:
            roundest_first = ((*base, mistake) for mistake in fitted_epsilons(clearest, base))
            yield from islice(_matching(evidence, roundest_first), 1)
    if () in bases:
        yield from _matching(evidence, ((mistake,) for mistake in fitted_tails(evidence.failing)))


def _effect_of_epsilon(graded: Graded) -> float:
    doubled = predict((other_epsilon(2 * (graded.record.epsilon or 0) + 1e-6),), graded)
    slot = next(iter(graded.results))
    assert doubled
    return float(np.nan_to_num(np.abs(doubled[slot] - graded.references[slot]) / graded.bounds[slot]).mean())


def _singled_out(evidence: Evidence, matching: list[Match]) -> Hypothesis:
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
    """Those that bring the prediction nearest to a few small failures, with no two of the same codes."""
    small = [each for each in evidence.failing if each.data.size <= _SMALL // 8] or [evidence.smallest]
    probes = small[:: ceil_div(len(small), 6)]
    nearest: dict[frozenset[str], tuple[float, Hypothesis]] = {}
    for hypothesis in hypotheses:
        if hypothesis[-1].code == "half_accumulation":
            continue
        evidence.checkpoint()
        score = sum(fit(graded, predict(hypothesis, graded)).remoteness for graded in probes)
        codes = frozenset(mistake.code for mistake in hypothesis)
        if codes not in nearest or score < nearest[codes][0]:
            nearest[codes] = score, hypothesis
    return [hypothesis for _, hypothesis in sorted(nearest.values(), key=lambda each: each[0])[:_BEAM]]


def explain_one_pass(failing: Sequence[Graded], others: Hypothesis = ()) -> Hypothesis:
    fits = [fit(graded, predict_one_pass(graded, others)) for graded in failing]
    return (ONE_PASS,) if all(each.matches for each in fits) and any(each.telling for each in fits) else ()


def explain_half_overflow(evidence: Evidence, others: Hypothesis = ()) -> Hypothesis:
    """Any overflow gives zeros, so the cases that pass must be those whose squares fit."""
    for mistake in (each for each in evidence.mistakes() if each.code == "half_overflow"):
        hypothesis = (*others, mistake)
        if evidence.fits(hypothesis) and not evidence.contradictions(hypothesis):
            return (mistake,)
    return ()


def explain_half_accumulation(evidence: Evidence) -> Hypothesis:
    """Sums in a half type, taken in another order than those that `explain` reproduces.

    On short rows the errors of two orders are alike only in size. On long rows a running sum stops growing, or
    overflows, at about the same place in any order, and that is what tells this mistake from others.
    """
    sums = [each for each in evidence.mistakes() if each.code == "half_accumulation"]
    cases = sorted([*evidence.failing, *evidence.passing], key=lambda graded: graded.data.size)
    cases = cases[:: ceil_div(len(cases), 40)]
    errors = [_distance(each, each.results, each.references) for each in cases] if sums else []
    # Only a result that is far off can reproduce a gross effect, so those rule a mistake out soonest.
    far_off = [index for index, error in enumerate(errors) if error > _GROSS / 2]

    def explains(mistake: Mistake) -> bool:
        unlike = gross = reproduced = 0
        for done, index in enumerate(dict.fromkeys([*far_off, *range(len(cases))])):
            if reproduced + max(len(far_off) - done, 0) < max(2, 0.6 * gross):
                return False
            evidence.checkpoint()
            graded = cases[index]
            prediction = predict((mistake,), graded)
            assert prediction
            effect = _distance(graded, prediction, graded.references)
            unlike += not graded.passed and errors[index] > 5 * effect
            if effect > _GROSS:
                gross += 1
                reproduced += _distance(graded, graded.results, prediction) < effect / 2
            if unlike > len(cases) / 8 or gross - reproduced > 2 + reproduced:
                return False
        return reproduced >= max(2, 0.6 * gross)

    return tuple(islice(filter(explains, sums), 1))


def _distance(graded: Graded, one: Arrays, other: Arrays) -> float:
    """Between two outputs, relative to the reference's length. A NaN counts as a 0, since overflow leads to either."""
    gap = graded.gap("output", *(np.nan_to_num(each["output"], posinf=0, neginf=0) for each in (one, other)))
    return float(np.sqrt(np.square(gap).sum() / (np.nansum(np.square(graded.references["output"])) or 1)))
