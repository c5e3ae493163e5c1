"""The outcome of one case, whether its result came from a Python function or from a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from normserve.check.cases import Case
from normserve.check.grading import Graded
from normserve.check.recipes import Values
from normserve.tensors import BY_NUMPY, DType


@dataclass
class CaseOutcome:
    case: Case
    skipped: str | None = None
    """Why the case did not run."""
    missing: bool = False
    """Whether it was skipped because a folder or a zip lacks its result, rather than by the kernel's own choice."""
    findings: dict[str, str] = field(default_factory=dict)
    """Faults that were seen directly, such as a crash, by hint code. Each text completes "The kernel …"."""
    malformed: str = ""
    """Why the result cannot be graded, such as a wrong shape. The text completes "The kernel …"."""
    results: Mapping[str, np.ndarray] = field(default_factory=dict)
    graded: Graded | None = None
    underflowed: bool = False
    """Whether the case fails only because the kernel's squares underflow in float16."""

    @property
    def values(self) -> Values:
        """The case's kind of values. A variance near epsilon counts as a tiny magnitude if its squares underflowed."""
        return Values.TINY if self.underflowed else self.case.recipe.values

    @property
    def inaccurate(self) -> bool:
        return self.graded is not None and not self.graded.passed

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
                self.graded = Graded.of(case.operator, tensors, case.descriptors(tensors), accepted)
                self.graded.worst  # noqa: B018 (computes and caches the errors while NumPy's warnings are off)


def _as_stored(array: np.ndarray, may_be_bfloat16: bool) -> np.ndarray:
    """The array in native byte order. Where bfloat16 is expected, uint16 or raw 2-byte elements are its bits."""
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    is_bits = array.dtype in (np.dtype(np.uint16), np.dtype("V2"))
    return array.view(DType.BFLOAT16.numpy) if may_be_bfloat16 and is_bits else array
