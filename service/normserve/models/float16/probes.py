"""Judges each norm by itself.

In a strict run of the whole model, the first norm that goes wrong spoils the inputs of all that follow. So the model
runs in float32, and beside each norm stand three copies of it that take its true input, rounded to float16: one in
float32 to compare with, one in strict float16, and one in strict float16 on an input four times as large.
"""

import math
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
import onnx_ir as ir

from normserve.models.float16.report import Safety
from normserve.models.float16.trace import NEVER_RAN, Trace, Writer
from normserve.models.norms.find import Findings
from normserve.models.norms.formula import FLOAT16_MAX, FLOAT16_ROUNDS_TO_MAX
from normserve.models.norms.norm import Norm, OperatorNorm, SpelledBatchNorm, SpelledNorm
from normserve.models.norms.operators import BatchNorm
from normserve.models.onnx.graph import NORM, op, operands

MAX_ERROR = 1e-2
"""A result is wrong past this relative error."""
HEADROOM = 4

_LEAST_ROW = 1e-3
"""The error of a smaller row counts against this size. Such a row is nearly all epsilon, and moves nothing."""


@dataclass(frozen=True)
class Readings:
    """Each is the largest over the samples. The sums tell only whether their tensor is finite."""

    peak: float
    error: float
    reference_sum: float
    result_sum: float
    largest_root: float
    root_sum: float
    enlarged_sum: float
    offset: float = 0
    """How many deviations a row's mean lies from zero."""


class NormProbes:
    def __init__(self, findings: Findings) -> None:
        order = {node: index for index, node in enumerate(findings.facts.editor.model.graph.all_nodes())}
        self._nodes = {norm: sorted(norm.needed_nodes(), key=order.__getitem__) for norm in findings.norms}
        self._ending: dict[ir.Node, list[Norm]] = defaultdict(list)
        for norm, nodes in self._nodes.items():
            self._ending[nodes[-1]].append(norm)

    def add(self, trace: Trace, node: ir.Node) -> None:
        for norm in self._ending.get(node, ()):
            self._probe(trace, norm)

    def _probe(self, trace: Trace, norm: Norm) -> None:
        wide, strict = trace.wide, trace.strict
        if isinstance(norm, OperatorNorm) and norm.guard is None:
            x = norm.operator.source(wide, wide.inputs_of(norm.anchor))
        else:
            x = wide.read(norm.input)
        rounded = strict.rounded(x)
        reference, true_root = self._copy(wide, norm, rounded)
        result, root = self._copy(strict, norm, rounded)
        enlarged = self._copy(strict, norm, strict("Mul", rounded, float(HEADROOM)))

        if _has_stored_statistics(norm):  # its rounding errors are those of any Mul and Add, unless its root is wrong
            error = wide("Abs", wide("Sub", wide("Div", root, true_root), 1.0))
        else:
            wrong, right = (
                _mean_square(wide, each, _row_axes(norm)) for each in (wide("Sub", result, reference), reference)
            )
            error = wide("Sqrt", wide("Div", wrong, wide("Add", right, _LEAST_ROW**2)))
        trace.probe((norm, "peak"), "ReduceMax", wide("Abs", x))
        trace.probe((norm, "error"), "ReduceMax", error)
        trace.probe((norm, "largest_root"), "ReduceMax", true_root)
        trace.probe((norm, "reference_sum"), "ReduceL1", reference)
        trace.probe((norm, "result_sum"), "ReduceL1", result)
        trace.probe((norm, "root_sum"), "ReduceL1", root)
        trace.probe((norm, "enlarged_sum"), "ReduceL1", wide("Add", *(wide("ReduceL1", each) for each in enlarged)))
        formula = norm.formula
        if formula is not None and formula.centred:
            rows = norm.operator.rows(wide, x) if isinstance(norm, OperatorNorm) else x
            mean = wide.along("ReduceMean", rows, formula.axes)
            variance = wide(
                "Add", _mean_square(wide, wide("Sub", rows, mean), formula.axes), (norm.epsilon or 0) + 1e-30
            )
            trace.probe((norm, "offset"), "ReduceMax", wide("Div", wide("Abs", mean), wide("Sqrt", variance)))

    def _copy(self, write: Writer, norm: Norm, x: str) -> tuple[str, str]:
        """The norm's result on `x`, and its root."""
        trace = write.trace
        outer, trace.names = trace.names, ChainMap({(norm.input, write.strict): x}, trace.names)
        try:
            for node in self._nodes[norm]:
                if not (isinstance(norm, OperatorNorm) and node is norm.anchor):
                    write.copy(node)
            if isinstance(norm, OperatorNorm):
                return norm.operator.normalize(write, write.read(norm.anchor.inputs[0]), write.inputs_of(norm.anchor))
            return write.read(norm.result), _root(write, norm)
        finally:
            trace.names = outer


def readings_of(norm: Norm, readings: Mapping[tuple[Norm, str], float]) -> Readings | None:
    """Picks one norm's readings from those of a whole run. None if no run reached the norm."""
    own = {field.name: readings[norm, field.name] for field in fields(Readings) if (norm, field.name) in readings}
    return None if own.get("peak", NEVER_RAN) < 0 else Readings(**own)


def _mean_square(write: Writer, x: str, axes: Sequence[int]) -> str:
    return write.along("ReduceMean", write("Mul", x, x), axes)


def _root(write: Writer, norm: Norm) -> str:
    """A value that grows with the rows, so that an overflow shows in it. An inverse root would turn that into 0."""
    if op(norm.anchor) == "ReduceL2":
        return write.read(norm.anchor.outputs[0])
    radicand = operands(norm.anchor)[4 if op(norm.anchor) == NORM else 0]
    if (node := radicand.producer()) in norm.nodes and node is not None:
        inverts = op(node) == "Reciprocal" or (op(node) == "Div" and node.inputs[0] in write.trace.facts.constants)
        radicand = operands(node)[-1] if inverts else radicand
    wide = write.trace.wide
    return wide("Sqrt", wide("Abs", write.read(radicand)))


def _has_stored_statistics(norm: Norm) -> bool:
    operator = norm.operator if isinstance(norm, OperatorNorm) else None
    return isinstance(norm, SpelledBatchNorm) or (isinstance(operator, BatchNorm) and not operator.is_training)


def _row_axes(norm: Norm) -> Sequence[int]:
    moved = isinstance(norm, SpelledNorm) and bool(norm.results[0].layout.steps)
    return (-1,) if moved else norm.formula.axes if norm.formula else (1,)


def judge(norm: Norm, readings: Readings | None, sampled: bool) -> tuple[Safety, str | None]:
    """What float16 does to the norm, and why. Made-up inputs can show that it is wrong, but not that it is right."""
    if readings is None:
        return Safety.UNKNOWN, "no sample reaches it" if sampled else None
    if not math.isfinite(readings.peak):
        return Safety.UNKNOWN, "its input is not finite in float32 either"
    if readings.peak > FLOAT16_ROUNDS_TO_MAX:
        return Safety.OVERFLOWS, "its input itself passes 65,504"
    if not math.isfinite(readings.root_sum):
        return Safety.OVERFLOWS, "its squares, or their sum, pass 65,504"

    # An earlier repair's epsilon is scaled up, and the epsilon of stored statistics matters only where it shows.
    epsilon = norm.formula.epsilon if norm.formula and norm.epsilon is not None else norm.epsilon
    vanishes = epsilon is not None and np.float16(min(epsilon, 1)) == 0
    if math.isfinite(readings.reference_sum) and not (
        math.isfinite(readings.result_sum) and readings.error <= MAX_ERROR
    ):
        if _has_stored_statistics(norm) and readings.largest_root**2 > FLOAT16_MAX:
            return Safety.OVERFLOWS, "its variance passes 65,504"
        if not math.isfinite(readings.result_sum) and readings.peak > math.sqrt(FLOAT16_MAX) and not vanishes:
            return Safety.OVERFLOWS, "its result passes 65,504"
        if readings.offset > HEADROOM and not vanishes:
            return Safety.UNDERFLOWS, "its rows lie so far from 0 that their deviations lose their digits"
        return Safety.UNDERFLOWS, "its squares or its epsilon are too small to keep their digits"
    if math.isfinite(readings.reference_sum) and not math.isfinite(readings.enlarged_sum):
        return Safety.AT_RISK, f"inputs {HEADROOM} times as large would overflow"
    if not sampled:
        return Safety.UNKNOWN, "its epsilon rounds to 0" if vanishes else None
    return (Safety.AT_RISK, "its epsilon rounds to 0") if vanishes else (Safety.SAFE, None)
