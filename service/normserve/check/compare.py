"""The `compare` route: grades one result that a caller computed, names its mistake, and warns of a weak input."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from normserve import messages
from normserve.check.fitting import ONE_PASS
from normserve.check.grading import Graded, json_number
from normserve.check.hints import Evidence, explain, explain_one_pass
from normserve.check.hypotheses import predict
from normserve.check.mistakes import Mistake, hints_for
from normserve.kernels import Statistic
from normserve.operators.accuracy import TOLERANCE, ToleranceResult, grade
from normserve.operators.base import Arrays, Descriptors, Operator

_LISTED_MISMATCHES = 5
"""How many mismatches of each output are listed."""

_COMMON_TOLERANCE = 1e-4
"""Kernel tests commonly allow this error. An input proves little if merely copying it would pass such a test."""

_ROUNDING_ONLY = (
    "The result is within what a sound kernel loses to rounding on these values, "
    "such as sums taken one by one, or a second rounding to a half type."
)


def compare(
    operator: Operator,
    tensors: Arrays,
    descriptors: Descriptors,
    claimed: Arrays,
    tolerance: float | None,
    checkpoint: Callable[[], None] = lambda: None,
) -> messages.Comparison:
    """Grades the outputs `claimed`. The reply's `passed` is decided by the tolerance, and its `verdict` by the bound.

    `checkpoint` is called during the search for hints, and may raise an exception to end it.
    """
    with np.errstate(all="ignore"):
        graded = Graded.of(operator, tensors, descriptors, claimed)
        outputs = {
            slot: _summary(_grade(graded, slot, each, tolerance), graded, slot) for slot, each in claimed.items()
        }
        passed = not any(summary["mismatches"] for summary in outputs.values())
        if graded.passed:
            hints = {} if passed else {"rounding_only": _ROUNDING_ONLY}
        else:
            evidence = Evidence([graded], checkpoint=checkpoint)
            hints = hints_for(explain(evidence) or explain_one_pass([graded]))
        warnings = dict(_warnings(graded, passed, tolerance, hints))
    return {
        "passed": passed,
        "verdict": "right" if graded.passed else "wrong",
        "tolerance": TOLERANCE if tolerance is None else tolerance,
        "outputs": outputs,
        "hints": [{"code": code, "message": message} for code, message in hints.items()],
        "warnings": [{"code": code, "message": message} for code, message in warnings.items()],
    }


def _grade(graded: Graded, slot: str, result: np.ndarray, tolerance: float | None) -> ToleranceResult:
    """Holds a result, given in the output's own dtype, to the tolerance."""
    shift = graded.operator.shifts(graded.values, graded.layout)[slot]
    return grade(result, graded.references[slot], shift, tolerance, graded.outputs[slot].quantization)


def _summary(verdict: ToleranceResult, graded: Graded, slot: str) -> messages.Grade:
    result, reference = graded.results[slot], graded.references[slot]
    wrong = np.flatnonzero(verdict.wrong)
    worst = wrong[np.argsort(-verdict.errors.ravel()[wrong], kind="stable")[:_LISTED_MISMATCHES]]
    return {
        "max_error": json_number(verdict.max_error),
        "mismatches": wrong.size,
        "worst": [
            {
                "index": [int(index) for index in np.unravel_index(at, result.shape)],
                "expected": json_number(graded.in_elements(slot, reference.flat[at])),
                "actual": json_number(graded.in_elements(slot, result.flat[at])),
            }
            for at in worst
        ],
    }


def _warnings(
    graded: Graded, passed: bool, tolerance: float | None, hinted: Collection[str]
) -> Iterator[tuple[str, str]]:
    first = graded.operator.results[0]
    if passed and not graded.passed:
        message = (
            f"The result passes the tolerance, but its error is up to {graded.worst:.3g} times what a sound kernel "
            "loses on these values. The tolerance is too loose for them."
        )
        yield "passed_but_wrong", message
    if first in graded.results and graded.data.shape == graded.references[first].shape:
        copy = _grade(graded, first, graded.outputs[first].from_real(graded.data), tolerance)
        if copy.passed or copy.max_error <= _COMMON_TOLERANCE:
            message = (
                f"A plain copy of the input is within {copy.max_error:.1e} of the reference, so this input can hardly "
                "tell a right kernel from a copy. Use larger values, or parameters that change them more."
            )
            yield "copy_would_pass", message
            passed = False  # This warning says more than a list of hidden mistakes, so that is left out.
    if passed and (hidden := _hidden_mistakes(graded, tolerance, hinted)):
        message = (
            f"This input could not have shown {_listed(hidden)}. "
            "`normserve check` chooses inputs that do, as does the operator's cases route."
        )
        yield "mistakes_not_shown", message
    if unchecked := [slot for slot in graded.references if slot not in graded.results]:
        yield "output_not_checked", f"{unchecked[0]} has no data and was not checked."


def _hidden_mistakes(graded: Graded, tolerance: float | None, hinted: Collection[str]) -> list[str]:
    """The usual mistakes that this input hides: a kernel that made one of them would have passed too.

    `hinted` has the codes of the reply's hints. The input has shown those mistakes, if only within the tolerance.
    """

    def would_pass(mistake: Mistake, case: Graded) -> bool:
        prediction = predict((mistake,), case)
        assert prediction
        return all(
            _grade(case, slot, output.from_real(prediction[slot]), tolerance).passed
            or case.over_bound(slot, case.gap(slot, prediction[slot], case.references[slot])).max(initial=0) <= 1
            for slot, output in case.outputs.items()
        )

    if graded.data.size == 0:
        return []
    record = graded.record
    usual = (each for each in record.mistakes(graded.values, graded.layout) if each.warn_as and each.code not in hinted)
    cases = [graded.worst_items, graded] if graded.worst_items else [graded]
    hidden = [f"{each.warn_as} ({each.code})" for each in usual if all(would_pass(each, case) for case in cases)]
    # Nearly every input hides a one-pass variance, so that alone is no reason to warn.
    if hidden and record.statistic is Statistic.VARIANCE and ONE_PASS.code not in hinted:
        rows = record.grouping(graded.data.shape, graded.layout).to_rows(graded.data)
        if not (np.abs(rows.mean(axis=1)) > 100 * rows.std(axis=1)).any():
            hidden.append(f"a one-pass variance ({ONE_PASS.code})")
    return hidden


def _listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} or {items[-1]}"
