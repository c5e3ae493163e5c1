"""What became of one case, however its result arrived."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from normserve.check.cases import Case
from normserve.check.grading import Graded
from normserve.tensors import BY_NUMPY, DType


@dataclass
class Outcome:
    case: Case
    skipped: str | None = None
    """Why the case did not run."""
    findings: dict[str, str] = field(default_factory=dict)
    """What needs no formula to see, by hint code; each text completes "the kernel …"."""
    malformed: str = ""
    """Why the result cannot be graded; it too completes "the kernel …"."""
    results: Mapping[str, np.ndarray] = field(default_factory=dict)
    graded: Graded | None = None

    @property
    def inaccurate(self) -> bool:
        return self.graded is not None and not self.graded.passed

    @property
    def failed(self) -> bool:
        return bool(self.findings or self.malformed or self.inaccurate)

    def grade(self, tensors: Mapping[str, np.ndarray], results: Mapping[str, np.ndarray]) -> None:
        case, accepted = self.case, {}
        for slot, wanted in case.outputs(tensors).items():
            accepted[slot] = result = as_dtype(results[slot], wanted.dtype)
            # A half layer's bias is commonly kept in the type of its weights, where ours is float32.
            dtypes = {wanted.dtype, case.options.dtype} if slot in case.operator.derived else {wanted.dtype}
            if not any(BY_NUMPY.get(as_dtype(result, dtype).dtype) is dtype for dtype in dtypes):
                self.malformed = f"gave {slot} as {result.dtype.name}, where it should be {wanted.dtype}"
            elif result.shape != wanted.shape:
                self.malformed = f"gave {slot} the shape {list(result.shape)}, where it should be {list(wanted.shape)}"
            accepted[slot] = as_dtype(result, case.options.dtype)
        if not self.malformed:
            self.results = accepted
            with np.errstate(all="ignore"):
                self.graded = Graded.of(case.operator, tensors, case.options.layout, accepted)
                self.graded.worst  # noqa: B018 (cached while the warnings are off)


def as_dtype(array: np.ndarray, dtype: DType) -> np.ndarray:
    """The array in native byte order, and as bfloat16 if it holds that type's bits, as uint16 or as raw pairs."""
    array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
    is_bits = array.dtype in (np.dtype(np.uint16), np.dtype("V2"))
    return array.view(dtype.numpy) if dtype is DType.BFLOAT16 and is_bits else array
