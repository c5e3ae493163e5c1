"""Measures what float16 does to each norm by itself, and turns the measurements into a verdict.

In a strict float16 run of the whole model, the first norm that goes wrong spoils the inputs of all later ones. So the
model runs in float32 instead, and three copies of each norm are added beside it. They take the norm's true input,
rounded to float16. The reference copy computes in float32, the second in strict float16, and the third in strict
float16 on an input that is four times as large.
"""

import math
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
import onnx_ir as ir

from normserve.models.float16.report import Safety
from normserve.models.float16.trace import NEVER_RAN, Key, Trace, TraceBuilder
from normserve.models.norms.find import Findings
from normserve.models.norms.formula import FLOAT16_MAX, FLOAT16_ROUNDS_TO_MAX
from normserve.models.norms.norm import Norm, OperatorNorm, SpelledBatchNorm, SpelledNorm
from normserve.models.norms.operators import BatchNorm
from normserve.models.norms.sums_of_squares import RootGroup
from normserve.models.onnx.graph import NORM, op, operands

MAX_ERROR = 1e-2
"""A norm is wrong if a row of its result has a larger relative error than this."""
HEADROOM = 4
"""A norm is at risk if an input this many times as large would overflow."""

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

_CONVERTER_LIMIT = 1e4
MIN_ROW_RMS = 1e-3
"""The error of an output row is relative to at least this size. A smaller row hardly affects later layers."""


@dataclass(frozen=True)
class Readings:
    """What the probes measured on one norm, each as the largest over all runs.

    The fields that end in `_sum` are sums of magnitudes, and serve only to tell whether a tensor is finite.
    """

    peak: float
    """The largest magnitude in the norm's input."""
    error: float
    """The relative error of the worst row in strict float16."""
    reference_sum: float
    result_sum: float
    largest_root: float
    """The largest square root in the reference copy."""
    root_sum: float
    enlarged_sum: float
    offset: float = 0
    """How many standard deviations a row's mean lies from zero."""


class NormProbes:
    """Adds the three copies of each norm, and the probes on them, to a trace."""

    def __init__(self, findings: Findings) -> None:
        order = {node: index for index, node in enumerate(findings.facts.editor.model.graph.all_nodes())}
        self._nodes = {norm: sorted(norm.needed_nodes(), key=order.__getitem__) for norm in findings.norms}
        self._ending: dict[ir.Node, list[Norm]] = defaultdict(list)
        for norm, nodes in self._nodes.items():
            self._ending[nodes[-1]].append(norm)
        self._groups = {group.nodes[-1]: group for group in findings.root_groups}

    def add(self, trace: Trace, node: ir.Node) -> None:
        """Probes each norm or group of roots that ends at this node, and the peak of the output if it is a layer.

        A trace takes this method as its `after_node`.
        """
        for norm in self._ending.get(node, ()):
            self._probe(trace, norm)
        if node in self._groups:
            _probe_roots(trace, self._groups[node])
        scales = op(node) == "Mul" and any((trace.facts.scalar(value) or 0) > 1 for value in operands(node))
        if (op(node) in LAYERS or scales) and node.outputs and trace.facts.is_float(node.outputs[0]):
            trace.probe(node.outputs[0], "ReduceMax", trace.fp32("Abs", trace.fp32.read(node.outputs[0])))

    def _probe(self, trace: Trace, norm: Norm) -> None:
        fp32, strict = trace.fp32, trace.strict
        if isinstance(norm, OperatorNorm) and norm.guard is None:
            x = norm.operator.source(fp32, fp32.inputs_of(norm.anchor))
        else:
            x = fp32.read(norm.input)
        rounded = strict.rounded(x)
        reference, true_root = self._copy(fp32, norm, rounded)
        result, root = self._copy(strict, norm, rounded)
        enlarged = self._copy(strict, norm, strict("Mul", rounded, float(HEADROOM)))

        if _has_stored_statistics(norm):  # only a batch norm's root can go wrong; the rest rounds as any Mul and Add do
            error = fp32("Abs", fp32("Sub", fp32("Div", root, true_root), 1.0))
        else:
            wrong, right = (
                _mean_square(fp32, each, _row_axes(norm)) for each in (fp32("Sub", result, reference), reference)
            )
            error = fp32("Sqrt", fp32("Div", wrong, fp32("Add", right, MIN_ROW_RMS**2)))
        trace.probe((norm, "peak"), "ReduceMax", fp32("Abs", x))
        trace.probe((norm, "error"), "ReduceMax", error)
        trace.probe((norm, "largest_root"), "ReduceMax", true_root)
        trace.probe((norm, "reference_sum"), "ReduceL1", reference)
        trace.probe((norm, "result_sum"), "ReduceL1", result)
        trace.probe((norm, "root_sum"), "ReduceL1", root)
        trace.probe((norm, "enlarged_sum"), "ReduceL1", fp32("Add", *(fp32("ReduceL1", each) for each in enlarged)))
        formula = norm.formula
        if formula is not None and formula.centred:
            rows = norm.operator.rows(fp32, x) if isinstance(norm, OperatorNorm) else x
            mean = fp32.along("ReduceMean", rows, formula.axes)
            variance = fp32(
                "Add", _mean_square(fp32, fp32("Sub", rows, mean), formula.axes), (norm.epsilon or 0) + 1e-30
            )
            trace.probe((norm, "offset"), "ReduceMax", fp32("Div", fp32("Abs", mean), fp32("Sqrt", variance)))

    def _copy(self, write: TraceBuilder, norm: Norm, x: str) -> tuple[str, str]:
        """Adds a copy of the norm that reads `x`. Returns its result and its square root."""
        trace = write.trace
        outer, trace.names = trace.names, ChainMap({(norm.input, write.strict): x}, trace.names)
        try:
            for node in self._nodes[norm]:
                if not (isinstance(norm, OperatorNorm) and node is norm.anchor):
                    write.copy(node)
            if isinstance(norm, OperatorNorm):
                rows, inputs = write.read(norm.anchor.inputs[0]), write.inputs_of(norm.anchor)
                return norm.operator.normalize(write.within(norm.operator), rows, inputs)
            return write.read(norm.result), _root(write, norm)
        finally:
            trace.names = outer


def _probe_roots(trace: Trace, group: RootGroup) -> None:
    """Measures the relative error of some roots in strict float16. It is NaN if larger inputs would overflow."""
    fp32, strict, outer = trace.fp32, trace.strict, trace.names
    nodes = [node for node in group.nodes if all((v, False) in outer for v in node.outputs)]  # not those of a subgraph

    def copy(node: ir.Node) -> None:
        """Copies a node, and first the products that it sums."""
        for value in operands(node):
            if (product := value.producer()) is None or op(product) not in ("Mul", "Pow") or product in nodes:
                continue
            if value not in factors and (node in group.sums or not factors.isdisjoint(operands(product))):
                copy(product)
        strict.copy(node)

    factors = {value for node in nodes if node in group.sums for value in group.sums[node].factors}
    for factor in (1, HEADROOM):
        trace.names = ChainMap({}, outer)
        for value in factors:
            trace.names[value, True] = strict.rounded(fp32.times(fp32.read(value), factor))
        for node in nodes:
            copy(node)
            result, right = strict.read(node.outputs[0]), fp32.read(node.outputs[0])
            error = fp32("Mul", fp32("ReduceL1", result, keepdims=0), 0.0)
            if factor == 1 and node in group.roots:
                error = fp32("Add", error, fp32("Div", fp32("Sub", result, right), fp32("Add", right, 1e-30)))
            trace.probe((group, node, factor), "ReduceMax", fp32("Abs", error))
    trace.names = outer


def needs_protection(group: RootGroup, readings: Mapping[Key, float], sampled: bool) -> bool:
    """Whether the roots go wrong in strict float16, or would on larger inputs, or were not seen on a real input."""
    errors = [readings.get((group, node, factor), NEVER_RAN) for node in group.nodes for factor in (1, HEADROOM)]
    return not (sampled and all(0 <= error <= MAX_ERROR for error in errors))


def readings_of(norm: Norm, readings: Mapping[tuple[Norm, str], float]) -> Readings | None:
    """Picks one norm's readings from those of a whole run. None if no run reached the norm."""
    own = {field.name: readings[norm, field.name] for field in fields(Readings) if (norm, field.name) in readings}
    return None if own.get("peak", NEVER_RAN) < 0 else Readings(**own)


def _mean_square(write: TraceBuilder, x: str, axes: Sequence[int]) -> str:
    return write.along("ReduceMean", write("Mul", x, x), axes)


def _root(write: TraceBuilder, norm: Norm) -> str:
    """The norm's square root, in which an overflow shows as infinity. An inverse root would turn that into 0."""
    if op(norm.anchor) == "ReduceL2":
        return write.read(norm.anchor.outputs[0])
    radicand = operands(norm.anchor)[4 if op(norm.anchor) == NORM else 0]
    if (node := radicand.producer()) in norm.nodes and node is not None:
        inverts = op(node) == "Reciprocal" or (op(node) == "Div" and node.inputs[0] in write.trace.facts.constants)
        radicand = operands(node)[-1] if inverts else radicand
    fp32 = write.trace.fp32
    root = fp32("Sqrt", fp32("Abs", write.read(radicand)))
    for node in norm.needed_nodes():  # a Clip, Min or Max before the root may hide that a sum has overflowed
        if op(node).startswith("Reduce") and write.trace.facts.is_float(node.outputs[0]):
            root = fp32("Add", root, fp32("Mul", fp32("ReduceL1", write.read(node.outputs[0]), keepdims=0), 0.0))
    return root


def _has_stored_statistics(norm: Norm) -> bool:
    operator = norm.operator if isinstance(norm, OperatorNorm) else None
    return isinstance(norm, SpelledBatchNorm) or (isinstance(operator, BatchNorm) and not operator.is_training)


def _row_axes(norm: Norm) -> Sequence[int]:
    """The axes that one row spans in the norm's result."""
    moved = isinstance(norm, SpelledNorm) and bool(norm.results[0].layout.steps)
    return (-1,) if moved else norm.formula.axes if norm.formula else (1,)


def error_limit(norm: Norm) -> float:
    """The error above which the norm is wrong. A repaired norm may lose more, since tiny values are flushed to zero."""
    return 2 * MAX_ERROR if norm.guard else MAX_ERROR


def judge(norm: Norm, readings: Readings | None, sampled: bool) -> tuple[Safety, str | None]:
    """The norm's verdict and its cause. Made-up inputs can show that it is wrong, but only samples that it is safe."""
    if readings is None:
        return Safety.UNKNOWN, "no sample reaches it" if sampled else None
    if not math.isfinite(readings.peak):
        return Safety.UNKNOWN, "its input is not finite in float32 either"
    if readings.peak > FLOAT16_ROUNDS_TO_MAX:
        return Safety.OVERFLOWS, "its input itself passes 65,504"
    if not math.isfinite(readings.root_sum):
        return Safety.OVERFLOWS, "its squares, or their sum, pass 65,504"

    vanishes = not norm.guard and norm.epsilon is not None and np.float16(min(norm.epsilon, 1)) == 0
    limit = error_limit(norm)
    if math.isfinite(readings.reference_sum) and not (math.isfinite(readings.result_sum) and readings.error <= limit):
        if _has_stored_statistics(norm) and readings.largest_root**2 > FLOAT16_MAX:
            return Safety.OVERFLOWS, "its variance passes 65,504"
        if not math.isfinite(readings.result_sum) and readings.peak > math.sqrt(FLOAT16_MAX) and not vanishes:
            return Safety.OVERFLOWS, "its result passes 65,504"
        if readings.offset > HEADROOM and not vanishes:
            return Safety.UNDERFLOWS, "its rows have so large a mean that x − mean loses its precision"
        return Safety.UNDERFLOWS, "its squares or its epsilon are too small for float16 to hold precisely"
    if math.isfinite(readings.reference_sum) and not math.isfinite(readings.enlarged_sum):
        return Safety.AT_RISK, f"inputs {HEADROOM} times as large would overflow"
    if norm.guard and norm.guard.outdated:
        return Safety.AT_RISK, "its guard is from an earlier release, and fails on some rows on real runtimes"
    if _has_stored_statistics(norm) and readings.largest_root**2 > _CONVERTER_LIMIT:
        return Safety.AT_RISK, "its variance passes 10,000, where onnxconverter-common clamps constants"
    if not sampled:
        return Safety.UNKNOWN, "its epsilon rounds to 0" if vanishes else None
    return (Safety.AT_RISK, "its epsilon rounds to 0") if vanishes else (Safety.SAFE, None)
