"""Rewrites norms so that float16 can compute them.

norms/guard.py explains the guard that most norms get, and residual.py how an input that is too large is scaled down.

A batch norm needs no guard. In the operator, the variance and gamma are rescaled together, so that float16 holds both.
In a spelled-out one, the root of the variance is computed in advance.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from normserve.models.float16 import residual
from normserve.models.float16.probes import Readings
from normserve.models.norms import guard
from normserve.models.norms.builder import EditBuilder
from normserve.models.norms.find import Findings
from normserve.models.norms.formula import FLOAT16_MAX, Formula, Kind
from normserve.models.norms.norm import Norm, NormResult, OperatorNorm, SpelledBatchNorm, SpelledNorm
from normserve.models.norms.operators import MAX_INPUTS, BatchNorm, NormOperator
from normserve.models.norms.sums_of_squares import RootGroup
from normserve.models.onnx.graph import op, operand, operands
from normserve.models.refusals import CannotRewrite
from normserve.pipeline.options import option

Outcomes = dict[Norm, tuple[bool, str]]
"""For each norm, whether it was repaired, and how or why not."""


class Rewriter:
    """Rewrites the chosen norms of one model."""

    def __init__(self, findings: Findings, readings: Mapping[Norm, Readings | None], exact: bool) -> None:
        """With `exact`, a norm operator is spelled out unless a guard can keep its output within 1e-6 in float32."""
        self.facts, self.readings, self.exact = findings.facts, readings, exact
        self.editor = findings.facts.editor
        self.scaled: set[Norm] = set()
        """The norms whose input was scaled down."""
        self.protected: set[ir.Node] = set()
        """The other roots that were protected."""
        self.scaled_layers: list[str] = []

    def protect(self, group: RootGroup) -> None:
        if not group.guarded:
            group.protect(self.facts)
            self.protected.update(group.roots)

    def rewrite(self, chosen: list[Norm], large_layers: Mapping[str, float]) -> Outcomes:
        """Adds the new nodes, and returns what was done to each norm. The old nodes stay until the editor is swept.

        `large_layers` holds the peaks of the layers' outputs that pass 65,504, by name.
        """
        outcomes, sources = {}, {}
        for norm in chosen:
            try:
                self._check_repairable(norm)
                sources[norm] = self._source(norm)
            except CannotRewrite as reason:
                outcomes[norm] = False, str(reason)
        peaks = {
            self.editor.current(sources.get(norm) or self._measured_value(norm)): read.peak
            for norm, read in self.readings.items()
            if read and math.isfinite(read.peak) and (norm in sources or read.peak <= residual.MAX_PEAK)
        }
        scalable = {self.editor.current(x) for norm, x in sources.items() if not isinstance(norm, SpelledBatchNorm)}
        sources = {norm: self.editor.current(x) for norm, x in sources.items()}
        scaling = residual.Scaling(self.facts, peaks)
        scaled_inputs = scaling.scale_norm_inputs(scalable)
        self.scaled_layers = scaling.scale_layers(large_layers)
        scaling.let_weights_restore()

        for norm, x in sources.items():
            scaled = scaled_inputs.get(x, residual.ScaledValue(x, 1.0))
            too_large = scaled.factor == 1 and peaks.get(x, 0) > FLOAT16_MAX
            try:
                how = self._rewrite(norm, scaled.value, scaled.factor)
            except CannotRewrite as reason:
                outcomes[norm] = False, str(reason)
                continue
            if scaled.factor != 1:
                self.scaled.add(norm)
                how += f", and the nodes that write its input are scaled by 1/{1 / scaled.factor:,.0f}"
            elif too_large:
                how += ", but its input itself passes 65,504, and no layer before it has weights to scale down"
            outcomes[norm] = not too_large, how
        return outcomes

    def _check_repairable(self, norm: Norm) -> None:
        operator = norm.operator if isinstance(norm, OperatorNorm) else None
        if norm.kind is Kind.LOCAL_RESPONSE:
            raise CannotRewrite("its result depends on the scale of its input, so a guard would change it")
        if isinstance(operator, BatchNorm) and operator.is_training:
            raise CannotRewrite("it is in training mode; export the model for inference")
        if isinstance(norm, SpelledNorm):
            parameters = {value for result in norm.results for value, _ in (*result.factors, *result.offsets)}
            needed = {v for node in norm.needed_nodes() for v in operands(node) if v.is_initializer()} - parameters
            needed -= {norm.input}
        elif isinstance(norm, SpelledBatchNorm):
            needed = {norm.scale}
        else:
            needed = set(operands(norm.anchor)[1:]) if isinstance(operator, BatchNorm) else set()
        if any(value not in self.facts.constants for value in needed):
            cure = f"if they have defaults, run fold with {option('freeze_initializers')} first"
            raise CannotRewrite(f"its constants are inputs that a caller may set; {cure}")
        if not isinstance(norm, SpelledNorm):
            for value in needed:
                self.facts.constants.read(value)

    def _measured_value(self, norm: Norm) -> ir.Value:
        """The value that the norm's peak belongs to. For a fused operator that hides its sum, the result is used."""
        if isinstance(norm, OperatorNorm) and norm.operator.sum_output is not None:
            outputs = norm.anchor.outputs
            return outputs[norm.operator.sum_output if len(outputs) > norm.operator.sum_output else 0]
        return norm.input

    def _builder(self, norm: Norm, place: ir.Node | None = None) -> EditBuilder:
        """A builder that names its nodes after the norm, and puts them before `place` or the norm's anchor."""
        anchor, dtypes = norm.anchor, self.facts.dtypes
        shared = anchor.name and f"/{norm.name}/" in f"/{anchor.name}"
        scope = f"{'/' * anchor.name.startswith('/')}{norm.name}" if anchor.name and shared else norm.name
        typed = norm.input if isinstance(norm, OperatorNorm) and self.facts.is_float(norm.input) else anchor.outputs[0]
        return EditBuilder(self.facts, place or anchor, scope, dtypes.get(typed))

    def _inputs(self, build: EditBuilder, node: ir.Node) -> list[ir.Value | None]:
        return [(value := operand(node, index)) and build.cast(value) for index in range(MAX_INPUTS)]

    def _source(self, norm: Norm) -> ir.Value:
        """The tensor that is normalized. A fused operator's sum is written as nodes, so that a guard can follow it."""
        if not isinstance(norm, OperatorNorm) or (index := norm.operator.sum_output) is None:
            return norm.input
        build = self._builder(norm)
        x = norm.operator.source(build, self._inputs(build, norm.anchor))
        if norm.operator.output_is_used(index):
            build.replace(norm.anchor.outputs[index], x)
        return x

    def _rewrite(self, norm: Norm, x: ir.Value, factor: float) -> str:
        """Rewrites one norm to read `x`, which is its old input times `factor`. Returns the reason for the report."""
        if norm.guard and not norm.guard.outdated and factor == 1:
            raise CannotRewrite("it was repaired before")
        if isinstance(norm, SpelledBatchNorm):
            self._precompute_root(norm)
            return "its root is computed in advance"
        if norm.formula is None:
            self._rescale_statistics(self._builder(norm), norm.anchor, x, factor)
            return "its variance is moved into gamma"

        formula = norm.formula.for_input_times(factor / (norm.guard.gain if norm.guard else 1))
        build = self._builder(norm)
        x = build.cast(x)
        if isinstance(norm, SpelledNorm):
            normalized, root = guard.normalize(build, x, formula)
            self._replace_root(build, norm, build.times(root, 1 / factor))
            for result in norm.results:
                self._replace_result(norm, result, normalized)
            return "a guard scales its rows"

        assert isinstance(norm, OperatorNorm)
        operator, inputs = norm.operator, self._inputs(build, norm.anchor)
        rows, root = operator.rows(build, x), None
        if design := self._operator_guard(operator, formula):
            guarded, inner = design.write(build, rows), design.formula.inner
            guarded = guarded if rows is x else build("Reshape", guarded, build("Shape", x))
            y = operator.write_fused(build, guarded, inputs, inner.value if inner else None)
        else:
            normalized, root = guard.normalize(build, rows, formula)
            y, root = operator.finish(build, normalized, x, inputs), build.times(root, 1 / factor)
        for index, new in {0: y, **operator.other_outputs(build, build.times(x, 1 / factor), root, inputs)}.items():
            if index != operator.sum_output and (index == 0 or operator.output_is_used(index)):
                build.replace(norm.anchor.outputs[index], new)
        return "a guard scales its rows" if design else "it is spelled out, and a guard scales its rows"

    def _operator_guard(self, operator: NormOperator, formula: Formula) -> guard.OperatorGuard | None:
        """The guard behind which the norm can stay one operator, or None if it must be spelled out."""
        if any(map(operator.output_is_used, operator.statistics_outputs)):
            return None
        count = formula.count or (guard.WIDEST_ROW if operator.kind in (Kind.LAYER, Kind.RMS) else guard.LONGEST_AXIS)
        return guard.OperatorGuard.design(formula, count, narrow_sum=operator.narrow_sum, exact=self.exact)

    def _replace_root(self, build: EditBuilder, norm: SpelledNorm, root: ir.Value) -> None:
        """Gives the new root to readers outside the norm, such as a layer that restores the scale later."""
        if norm.root is None or norm.guard:
            return
        root = build("Div", norm.root.gain, root) if norm.root.inverse else build.times(root, norm.root.gain)
        build.replace(norm.root.value, norm.root.layout.replay(build, root))

    def _replace_result(self, norm: SpelledNorm, result: NormResult, normalized: ir.Value) -> None:
        """Replaces one output of a spelled-out norm by `normalized`, with the old layout, gamma and beta."""
        if result.layout.axes is None:
            return  # the axes could not be followed, so the old nodes stay and only their root is replaced
        build = self._builder(norm, result.value.producer())
        y = build.times(result.layout.replay(build, normalized), result.gain)
        rank = len(result.layout.axes) if result.by_channel else 0
        for value, divides in result.factors:
            y = build("Div" if divides else "Mul", y, build.by_channel(build.cast(value), rank))
        for value, subtracted in result.offsets:
            y = build("Sub" if subtracted else "Add", y, build.by_channel(build.cast(value), rank))
        if y is normalized and result is norm.results[0] and y.graph is result.value.graph:
            build.renamable.add(y)
        build.replace(result.value, y)

    def _precompute_root(self, norm: SpelledBatchNorm) -> None:
        """Stores the scale of a spelled-out batch norm, and splits it in two if it is very large or small.

        The first part is a power of two. It comes before the mean is subtracted, so that no difference is subnormal.
        """
        constants, last, limit = self.facts.constants, norm.result.producer(), guard.MAX_CONSTANT
        assert last is not None
        build = self._builder(norm, last)
        centring = next((node for node in norm.input.consumers() if node in norm.nodes and op(node) == "Sub"), None)
        mean = operands(centring)[1] if centring else None
        if mean is None or mean in constants:
            with np.errstate(all="ignore"):
                gain = constants.exact(norm.scale) ** (-1 if op(last) == "Div" else 1)
                means = np.zeros(()) if mean is None else constants.exact(mean)
                sizes = np.where(np.isfinite(gain) & (gain != 0), np.abs(gain), 1)
                first = 2 ** np.floor(np.log2(np.minimum(np.sqrt(sizes), limit / np.maximum(np.abs(means), 1))))
            if (sizes > 64).any() or (sizes < 1 / limit).any() or (np.abs(means) > limit).any():
                y = build("Mul", build.cast(norm.input), build.constant(first.astype(build.dtype)))
                y = build("Sub", y, build.constant((means * first).astype(build.dtype))) if centring else y
                y = build("Mul", y, build.constant((gain / first).astype(build.dtype)))
                for node in centring.outputs[0].consumers() if centring else ():
                    if node in norm.nodes and node is not last:  # gamma · (x − mean)
                        y = build("Mul", y, *(each for each in operands(node) if each.producer() is not centring))
                build.replace(norm.result, y)
        build = self._builder(norm, norm.scale.producer())
        build.replace(norm.scale, build.changed_constant(norm.scale, np.asarray))

    def _rescale_statistics(self, build: EditBuilder, node: ir.Node, x: ir.Value, factor: float) -> None:
        """Replaces a batch norm's variance by one that float16 holds well, and adjusts gamma to match.

        The output depends only on gamma / sqrt(var + epsilon), so it stays the same.
        """
        _, gamma, beta, mean, var = operands(node)
        epsilon = node.attributes.get_float("epsilon", 1e-5)
        exact_gamma, exact_mean, exact_var = (self.facts.constants.exact(each) for each in (gamma, mean, var))
        total = (exact_var + epsilon) * factor**2
        new_epsilon = float(np.float32(np.clip(epsilon * factor**2, 2.0**-14, 2.0**-10)))
        with np.errstate(all="ignore"):
            # With a variance of at least 1, the division cannot overflow. It is smaller only if gamma would overflow.
            limit = guard.MAX_CONSTANT
            wanted = np.fmin(np.clip(total, 1, limit), np.maximum(total * (limit / exact_gamma) ** 2, new_epsilon))
            new_var = (wanted - new_epsilon).astype(self.facts.constants.read(var).dtype)
            new_gamma = exact_gamma * np.sqrt((new_var.astype(np.float64) + new_epsilon) / total)
            new_mean = np.clip(exact_mean * factor, -limit, limit)  # beta takes the part that a converter would clamp
            rest = (exact_mean * factor - new_mean) * exact_gamma / np.sqrt(total)
        if factor == 1 and epsilon == new_epsilon and np.allclose(wanted, total, rtol=2e-3) and not rest.any():
            raise CannotRewrite("float16 already holds its statistics well")
        inputs = {
            0: x,
            1: build.changed_constant(gamma, lambda _: new_gamma),
            2: build.changed_constant(beta, lambda array: array - rest) if rest.any() else beta,
            3: mean if np.array_equal(new_mean, exact_mean) else build.changed_constant(mean, lambda _: new_mean),
            4: build.changed_constant(var, lambda _: new_var),
        }
        build.replace(node.outputs[0], build.copy(node, inputs, epsilon=new_epsilon))
