"""What became of one case, however its result arrived."""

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
    findings: dict[str, str] = field(default_factory=dict)
    """What needs no formula to see, by hint code; each text completes "the kernel …"."""
    malformed: str = ""
    """Why the result cannot be graded; it too completes "the kernel …"."""
    results: Mapping[str, np.ndarray] = field(default_factory=dict)
    graded: Graded | None = None
    underflowed: bool = False
    """Whether it fails only because the kernel's squares vanish in float16."""

    @property
    def values(self) -> Values:
        """A variance near epsilon is an ordinary test of the formula, but a tiny magnitude to float16's squares."""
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
            # A half layer's bias is commonly kept in the type of its weights, where ours is float32.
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
                self.graded.worst  # noqa: B018 (cached while the warnings are off)


def _as_stored(array: np.ndarray, may_be_bfloat16: bool) -> np.ndarray:
    """The array in native byte order, and as bfloat16 if it holds that type's bits, as uint16 or as raw pairs."""
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    is_bits = array.dtype in (np.dtype(np.uint16), np.dtype("V2"))
    return array.view(DType.BFLOAT16.numpy) if may_be_bfloat16 and is_bits else array
