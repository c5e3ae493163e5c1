"""Cuts each norm out of a model, with the inputs that it gets in float32, so that a target can run it by itself.

A runtime fuses nodes by their neighbours, so an excerpt keeps those that matter: the residual Add in front of the
norm, and a reader for each value that the rest of the model reads.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from normserve.models.float16.conversion import to_float16
from normserve.models.float16.probes import HEADROOM, MIN_ROW_RMS
from normserve.models.float16.trace import Trace, Weights
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.find import Findings, find_norms
from normserve.models.norms.formula import FLOAT16_MAX, Kind
from normserve.models.norms.norm import Norm, OperatorNorm, SpelledNorm
from normserve.models.onnx.comparator import RunInputs
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import UniqueNames, op, operands, readers, subgraphs
from normserve.models.onnx.runtime import Feed, RunnableModel
from normserve.models.onnx.subgraph import NodeSnapshot, Subgraph
from normserve.models.onnx.targets import Target

_MAX_CAPTURED_ELEMENTS = 2**27
"""One run of the model keeps at most this much of the norms' inputs, unless a single norm has more."""
_MIN_ROW_SHARE = 0.1
"""A row's error is relative to at least this share of the median row's size, so that a row near 0 cannot dominate."""
_NEIGHBOUR = "neighbour"

Captured = dict[ir.Value, np.ndarray]


@dataclass(frozen=True)
class NormErrors:
    """The relative error of a norm's worst row on a target. It is infinite if the input does not fit in float16."""

    error: float
    enlarged_error: float
    """The same on an input that is `HEADROOM` times as large, or as large as float16 allows."""
    input_has_headroom: bool
    on_cpu: bool


def excerpts(
    findings: Findings, weights: Weights, inputs: RunInputs, peaks: Mapping[Norm, float], convert: bool
) -> Iterator["NormExcerpt"]:
    """An excerpt of each norm for each run that reaches it. With `convert`, the excerpts are converted to float16."""
    order = {node: index for index, node in enumerate(findings.facts.editor.model.graph.all_nodes())}
    for group in _groups(findings, weights, inputs):
        with ExitStack() as undo:
            exposed = {norm: _expose(findings.facts, norm, undo) for norm in group}
            trace = Trace(findings, weights, strict=False)
        for run in range(inputs.runs):
            outputs = trace.run(inputs.feed(run))
            for norm, (names, loops) in exposed.items():
                for captured in _turns({value: outputs[name][0] for value, name in names.items()}, loops):
                    nodes = sorted(norm.nodes, key=order.__getitem__)
                    yield NormExcerpt(findings.facts, norm, nodes, captured, peaks.get(norm, 0), convert)


def _outside_values(facts: GraphFacts, norm: Norm) -> list[ir.Value]:
    """The norm's input, and then the other values that it reads and that are not constant."""
    read = (value for node in norm.nodes for value in operands(node) if value.producer() not in norm.nodes)
    return list(dict.fromkeys([norm.input, *(value for value in read if value not in facts.constants)]))


def _groups(findings: Findings, weights: Weights, inputs: RunInputs) -> Iterator[list[Norm]]:
    """Splits the norms into groups whose inputs fit in memory together."""
    anchored = {norm.anchor: norm for norm in findings.norms}

    def probe_size(trace: Trace, node: ir.Node) -> None:
        if node in anchored:
            size = trace.fp32("Size", trace.fp32.read(anchored[node].input))
            trace.probe(node, "Abs", trace.fp32("Cast", size, to=onnx.TensorProto.FLOAT))

    trace = Trace(findings, weights, strict=False, after_node=probe_size)
    for run in range(inputs.runs):
        trace.run(inputs.feed(run))
    groups, total = defaultdict(list), 0.0
    for node, size in trace.readings(inputs.runs).items():
        if size > 0:
            total += size
            groups[total // _MAX_CAPTURED_ELEMENTS].append(anchored[node])
    return iter(groups.values())


def _expose(facts: GraphFacts, norm: Norm, undo: ExitStack) -> tuple[dict[ir.Value, str], int]:
    """Makes the values that the norm reads outputs of the model, until `undo` closes.

    Returns their names, and the number of loops around the norm, each of which stacks the values of its turns.
    """
    editor, names, loops = facts.editor, {}, 0

    def add_output(graph: ir.Graph, node: ir.Node) -> None:
        node.name = node.outputs[0].name = editor.names.fresh("exposed")
        graph.append(node)
        undo.callback(graph.remove, node, safe=True)
        graph.outputs.append(node.outputs[0])
        undo.callback(graph.outputs.pop)

    for value in _outside_values(facts, norm):
        graph, carried, loops = norm.anchor.graph, value, 0
        assert graph is not None
        while graph is not editor.model.graph:
            owner = next(node for node in editor.model.graph.all_nodes() if graph in subgraphs(node))
            nothing = ir.Tensor(np.zeros(0, facts.dtypes.get(value, ir.DataType.FLOAT).numpy()))
            for each in subgraphs(owner):
                add_output(
                    each,
                    ir.node("Identity", [carried]) if each is graph else ir.node("Constant", [], {"value": nothing}),
                )
            undo.callback(owner.resize_outputs, len(owner.outputs))
            owner.resize_outputs(len(owner.outputs) + 1)
            carried, graph, loops = owner.outputs[-1], owner.graph, loops + (op(owner) != "If")
            carried.name = editor.names.fresh("exposed")
            assert graph is not None
        add_output(graph, ir.node("Identity", [carried]))
        names[value] = graph.outputs[-1].name or ""
    return names, loops


def _turns(captured: Captured, loops: int) -> list[Captured]:
    """What the norm read in one run. Of a loop's turns, this takes those with the smallest and the largest input."""
    first = next(iter(captured.values()))
    if not first.size:
        return []
    turns = np.ndindex(first.shape[:loops])
    by_peak = sorted(turns, key=lambda turn: np.abs(first[turn]).max())
    return [{value: np.asarray(array[turn]) for value, array in captured.items()} for turn in {by_peak[0], by_peak[-1]}]


class NormExcerpt:
    """One norm as a model of its own with fixed shapes, its inputs, and its outputs in float32."""

    def __init__(
        self, facts: GraphFacts, norm: Norm, nodes: Sequence[ir.Node], captured: Captured, peak: float, convert: bool
    ) -> None:
        self.norm, self.shape = norm, captured[norm.input].shape
        is_skip_norm = isinstance(norm, OperatorNorm) and norm.operator.sum_output is not None
        terms = operands(norm.anchor)[:2] if is_skip_norm else [norm.input]
        data = [value for value in terms if value in captured and facts.is_float(value)]
        cut = _Cut(facts, captured, data)
        model = ir.serde.deserialize_model(onnx.ModelProto.FromString(cut.of(norm, nodes, is_skip_norm)))
        editor = Editor(model, UniqueNames(model, set()))
        reference = Trace(find_norms(GraphFacts(editor)), Weights(), strict=False)
        if convert:
            self.halves = set(cut.feed)
        else:
            self.halves = {each.name or "" for each in model.graph.inputs if each.dtype is ir.DataType.FLOAT16}
        peak = max(1, peak, *(float(np.abs(captured[value]).max()) for value in data))  # A sum's terms may cancel.
        room = FLOAT16_MAX / peak if self.halves & cut.data else np.inf
        self.input_has_headroom = room >= HEADROOM
        factors = (1, HEADROOM if self.input_has_headroom else max(1, 0.99 * room))
        self.feeds = [feed for factor in factors if (feed := self._scaled(cut, factor)) is not None]
        self.expected = [reference.run(feed) for feed in self.feeds]
        if convert:
            to_float16(editor, keep_io_types=False)
        self.model = RunnableModel(ir.serde.serialize_model(model).SerializeToString())
        self.results = cut.results

    def _scaled(self, cut: "_Cut", factor: float) -> Feed | None:
        """The inputs as the target gets them, so that their rounding is no part of the error. None if they overflow."""
        feed = {}
        for name, array in cut.feed.items():
            with np.errstate(over="ignore"):
                scaled = array * factor if name in cut.data else array
                feed[name] = scaled.astype(np.float16) if name in self.halves else scaled
            if name in cut.data and np.any(np.isinf(feed[name]) & np.isfinite(array)):
                return None
        return feed

    def errors(self, target: Target) -> NormErrors:
        """Raises Unrunnable if the target fails."""
        run = target.run(self.model, self.feeds)
        errors = [
            max((self._worst_row(expected[name][0], actual[name][0]) for name in self.results), default=0.0)
            for expected, actual in zip(self.expected, run.outputs, strict=True)
        ]
        on_cpu = any(not name.startswith(_NEIGHBOUR) and op_type != "Cast" for name, op_type in run.cpu_nodes)
        error, enlarged_error = [*errors, np.inf, np.inf][:2]
        return NormErrors(error, enlarged_error, self.input_has_headroom, on_cpu)

    def _worst_row(self, expected: np.ndarray, actual: np.ndarray) -> float:
        formula, kind = self.norm.formula, self.norm.kind
        if formula is None:
            axes: tuple[int, ...] = (min(1, expected.ndim - 1),)
        elif kind is Kind.GROUP or (kind is Kind.INSTANCE and isinstance(self.norm, OperatorNorm)):
            axes = tuple(range(2, expected.ndim))
        else:
            axes = formula.axes if expected.shape == self.shape else (-1,)
        finite = np.isfinite(expected)
        right, got = (np.where(finite, each, 0).astype(np.float32) for each in (expected, actual))
        with np.errstate(all="ignore"):
            sizes, gaps = (np.sqrt(np.square(each).mean(axis=axes)) for each in (right, got - right))
            error = np.max(gaps / np.maximum(sizes, max(_MIN_ROW_SHARE * np.median(sizes), MIN_ROW_RMS)))
        return float(error) if np.isfinite(error) else np.inf


class _Cut(Subgraph):
    """Builds an excerpt's graph. Shapes, indices and single numbers that were captured become constants."""

    def __init__(self, facts: GraphFacts, captured: Captured, data: list[ir.Value]) -> None:
        super().__init__(facts.editor, [])
        self.facts, self.captured = facts, captured
        self.data = {self.name(value) for value in data}
        self.feed: Feed = {}
        self.results: list[str] = []
        """The outputs that hold the norm's result, as opposed to its statistics."""
        self._after_sum = ""

    def of(self, norm: Norm, nodes: Sequence[ir.Node], is_skip_norm: bool) -> bytes:
        before = norm.input.producer()
        terms = operands(before) if before is not None and op(before) == "Add" and not is_skip_norm else []
        if terms and not any(each in self.editor.constants for each in terms):
            self._after_sum = self.name(norm.input)
        self._defined = {value for node in nodes for value in node.outputs}
        later = {norm.result, *(each.value for each in (norm.results if isinstance(norm, SpelledNorm) else ()))}
        for node in nodes:
            self.add_node(NodeSnapshot.of(node))
            if not later.isdisjoint(node.inputs):
                later.add(node.outputs[0])
        outputs = []
        for value in [norm.input] * bool(self._after_sum) + [value for node in nodes for value in node.outputs]:
            is_read = value.is_graph_output() or any(node not in norm.nodes for node, _ in readers(value))
            if is_read and self.facts.is_float(value):
                outputs.append(self._neighbour("Neg", [self.name(value)], f"{self.name(value)}_read"))
                self.results += outputs[-1:] * (value in later)
        self.results = self.results or [self.name(norm.result)]
        return self.model(dict.fromkeys(outputs + self.results)).model  # type: ignore[return-value]

    def _neighbour(self, op_type: str, inputs: list[str], output: str) -> str:
        self.graph.node.add(op_type=op_type, name=f"{_NEIGHBOUR}_{output}", input=inputs, output=[output])
        return output

    def add_input(self, name: str, dtype: ir.DataType) -> None:
        value = self.inputs[-1]
        array, dtype = self.captured[value], self.facts.dtypes.get(value, dtype)
        if name not in self.data and (array.size == 1 or not self.facts.is_float(value)):
            return self.add_constant(name, array.astype(dtype.numpy()))
        fed = {name: array}
        if name == self._after_sum:
            # An Add of zeros stands for the residual Add, so that the runtime fuses the norm as it does in the model.
            fed = {f"{name}_fed": array, f"{name}_zeros": np.zeros_like(array)}
            self._neighbour("Add", list(fed), name)
            self.data.update(fed)
        self.feed |= fed
        self.graph.input.extend(onnx.helper.make_tensor_value_info(each, dtype, array.shape) for each in fed)
