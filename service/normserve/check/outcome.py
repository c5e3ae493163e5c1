"""The outcome of one case, whether its result came from a Python function or from a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from normserve.check.cases import Case
from normserve.check.conventions import Variant
from normserve.check.grading import LARGE_CASE, Graded
from normserve.check.recipes import Values
from normserve.check.wrong_elements import WrongElements
from normserve.tensors import BY_NUMPY, DType


@dataclass
class CaseOutcome:
    case: Case
    skipped: str | None = None
    """Why the case did not run."""
    missing: bool = False
    """Whether the skip makes the verdict `incomplete`: the result file is absent, or the case was too large to run."""
    advice: str = ""
    """For a case that was too large to run: what happened, and which flag helps."""
    raised: bool = False
    """Whether the kernel raised an exception without writing out of bounds or causing a fault on the GPU."""
    traceback: str = ""
    seconds: float = 0
    findings: dict[str, str] = field(default_factory=dict)
    """Faults that were seen directly, such as a crash, by hint code. Each text completes "The kernel …"."""
    malformed: str = ""
    """Why the result cannot be graded, such as a wrong shape. The text completes "The kernel …"."""
    results: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The kernel's outputs, if they could be graded."""
    wrong: WrongElements | None = None
    """It is set if any element of the results is outside the bound."""
    graded: Graded | None = None
    """The float64 arrays that the search for hints uses. They take much memory, so a large case keeps few or none."""
    underflowed: bool = False
    """Whether the case fails only because the kernel's squares underflow in float16."""
    control_passed: bool | None = None
    """For a case that tests a calling convention, whether its control passed. It is None if the control did not run."""

    def mark_too_large(self, advice: str) -> None:
        """Turns a failure that only shows a limit on the size into a missing result."""
        self.skipped = f"the kernel {' and '.join(self.findings.values())}"
        self.findings, self.missing, self.advice = {}, True, advice

    @property
    def values(self) -> Values:
        """The case's kind of values. A variance near epsilon counts as a tiny magnitude if its squares underflowed."""
        return Values.TINY if self.underflowed else self.case.recipe.values

    @property
    def inaccurate(self) -> bool:
        return self.wrong is not None

    @property
    def failed(self) -> bool:
        return bool(self.findings or self.malformed or self.inaccurate)

    def grade(self, tensors: Mapping[str, np.ndarray], results: Mapping[str, np.ndarray]) -> None:
        case, accepted = self.case, {}
        for slot, wanted in case.outputs(tensors).items():
            # Our fused bias is float32, but many kernels keep it in the half type of the weights. Both are accepted.
            dtypes = {wanted.dtype, case.options.dtype} if slot in case.operator.derived else {wanted.dtype}
            accepted[slot] = result = _as_stored(results[slot], DType.BFLOAT16 in dtypes)
            if BY_NUMPY.get(result.dtype) not in dtypes:
                self.malformed = f"gave {slot} as {result.dtype.name}, where it should be {wanted.dtype}"
            elif result.shape != wanted.shape:
                self.malformed = f"gave {slot} the shape {list(result.shape)}, where it should be {list(wanted.shape)}"
        if not self.malformed:
            self.results = accepted
            with np.errstate(all="ignore"):
                graded = Graded.of(case.operator, tensors, case.descriptors(tensors), accepted)
                self.wrong = None if graded.passed else WrongElements.of(graded)
                kept = (graded.worst_items or graded) if graded.passed and is_large(case) else graded
            if kept.data.size <= LARGE_CASE and not case.variant:
                self.graded = kept

    def regrade(self) -> Graded:
        """Computes the float64 arrays of the whole case again."""
        case, tensors = self.case, self.case.tensors()
        with np.errstate(all="ignore"):
            return Graded.of(case.operator, tensors, case.descriptors(tensors), self.results)


def is_large(case: Case) -> bool:
    return case.data.size > LARGE_CASE


def failures_to_regrade(outcomes: Sequence[CaseOutcome]) -> list[CaseOutcome]:
    """The failing cases that the search for hints needs, but that did not keep their float64 arrays.

    For each kind of values this is the smallest failing case, unless a failing case of that kind has its arrays.
    """
    failing = [each for each in outcomes if each.inaccurate and each.control_passed is None]
    smallest: dict[Values, CaseOutcome] = {}
    for each in sorted(failing, key=lambda each: (each.graded is None, each.case.data.size)):
        smallest.setdefault(each.values, each)
    return [each for each in smallest.values() if each.graded is None]


def compare_with_controls(outcomes: Sequence[CaseOutcome]) -> None:
    """Notes whether each variant's control passed, and whether a part of a batch has the bits that it had there."""
    ran = {each.case.name: each for each in outcomes if each.skipped is None}
    for outcome in ran.values():
        case = outcome.case
        if not (case.variant and case.control and (control := ran.get(case.control.name))):
            continue
        outcome.control_passed = not control.failed
        if case.compared_with and (items := case.variant.items) and outcome.control_passed:
            for slot, result in outcome.results.items():
                bits = f"u{result.itemsize}"
                differs = result.view(bits) != control.results[slot][items.start : items.stop].view(bits)
                if count := np.count_nonzero(differs):
                    rows = f"row {items.start} alone" if len(items) == 1 else f"the last {len(items)} rows alone"
                    outcome.findings.setdefault(
                        "batch_variant",
                        f"gave other bits for {rows} than in a batch of {control.case.data.shape[0]:,} "
                        f"({count:,} of {result.size:,} elements of {slot} differ)",
                    )


def convention_failures(outcomes: Sequence[CaseOutcome]) -> list[tuple[CaseOutcome, Variant]]:
    """The variants that fail although their controls pass. A combination counts only if its parts pass on their own."""
    failing = [
        (each, each.case.variant) for each in outcomes if each.failed and each.control_passed and each.case.variant
    ]
    alone = {variant.conventions[0] for _, variant in failing if len(variant.conventions) == 1}
    return [each for each in failing if len(each[1].conventions) == 1 or alone.isdisjoint(each[1].conventions)]


def _as_stored(array: np.ndarray, may_be_bfloat16: bool) -> np.ndarray:
    """The array in native byte order. Where bfloat16 is expected, uint16 or raw 2-byte elements are its bits."""
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    is_bits = array.dtype in (np.dtype(np.uint16), np.dtype("V2"))
    return array.view(DType.BFLOAT16.numpy) if may_be_bfloat16 and is_bits else array
