"""Grades a caller's own result, and looks for the usual mistake that would explain it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from normserve import messages
from normserve.operators.accuracy import TOLERANCE, Grade, grade
from normserve.operators.base import Arrays, Operator
from normserve.tensors import Layout

WORST = 5
"""How many mismatches of each output are listed."""

LOOSE_TOLERANCE = 1e-4
"""What kernel tests commonly allow; an input that a copy passes at this proves little."""


def compare(
    operator: Operator, values: Arrays, layout: Layout, claimed: Arrays, tolerance: float | None
) -> messages.Comparison:
    shifts = operator.shifts(values, layout)

    def grades(results: Arrays, references: Arrays) -> dict[str, Grade]:
        return {slot: grade(result, references[slot], shifts[slot], tolerance) for slot, result in results.items()}

    def fit(results: Arrays, references: Arrays) -> bool:
        return all(verdict.passed for verdict in grades(results, references).values())

    def warnings() -> Iterator[messages.Remark]:
        data, first = values[operator.slots[0].name], operator.results[0]
        copy = grades({first: data}, references)[first]
        if first in claimed and (copy.passed or copy.max_error <= LOOSE_TOLERANCE):
            message = (
                f"A plain copy of the input is within {copy.max_error:.1e} of the reference, so this input can hardly "
                "tell a right kernel from a copy. Use larger values, or parameters that change them more."
            )
            yield {"code": "copy_would_pass", "message": message}
        if unchecked := [slot for slot in operator.results if slot not in claimed]:
            yield {"code": "output_not_checked", "message": f"{unchecked[0]} has no data and was not checked."}

    with np.errstate(all="ignore"):
        references = operator.reference(values, layout)
        verdicts = grades(claimed, references)
        passed = all(verdict.passed for verdict in verdicts.values())
        hints: dict[str, str] = {}
        for mistake in () if passed else operator.mistakes(values, layout):
            if mistake.code not in hints and fit(claimed, mistake.outputs()):
                hints[mistake.code] = mistake.message
    return {
        "passed": passed,
        "tolerance": TOLERANCE if tolerance is None else tolerance,
        "outputs": {slot: _summary(verdict, claimed[slot], references[slot]) for slot, verdict in verdicts.items()},
        "hints": [{"code": code, "message": message} for code, message in hints.items()],
        "warnings": list(warnings()),
    }


def _summary(verdict: Grade, result: np.ndarray, reference: np.ndarray) -> messages.Grade:
    wrong = np.flatnonzero(verdict.wrong)
    worst = wrong[np.argsort(-verdict.errors.ravel()[wrong], kind="stable")[:WORST]]
    return {
        "max_error": _number(verdict.max_error),
        "mismatches": wrong.size,
        "worst": [
            {
                "index": [int(index) for index in np.unravel_index(at, result.shape)],
                "expected": _number(reference.flat[at]),
                "actual": _number(result.flat[at]),
            }
            for at in worst
        ],
    }


def _number(value: Any) -> messages.Figure:
    words: dict[str, messages.Figure] = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
    return words.get(repr(float(value)), float(value))
