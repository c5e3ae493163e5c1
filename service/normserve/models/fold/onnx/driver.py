"""Folds the batch norms and the chains of a graph, into producers first and then into readers, until no more fold."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx import chains, downstream, upstream
from normserve.models.fold.onnx.affine import Affine
from normserve.models.fold.onnx.layer_check import FoldRecord
from normserve.models.fold.onnx.magnitudes import snapshot
from normserve.models.fold.onnx.move import Move
from normserve.models.fold.onnx.round_trips import drop_round_trips
from normserve.models.fold.onnx.scaling import check_precision, scaling_of
from normserve.models.fold.onnx.subjects import Statistics, Subject
from normserve.models.fold.report import Outcome
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import NORM, op, operands
from normserve.models.onnx.subgraph import NodeSnapshot
from normserve.models.progress import Progress
from normserve.models.refusals import CannotRewrite

INCONSISTENT = "the shapes or attributes around it do not fit together"


@dataclass
class PlannedFold:
    move: Move
    into_producer: bool
    statistics: Statistics
    remainder: Callable[[], None] | None = None
    """Where only the scale moves: turns the chain into one node for the shift."""


@dataclass
class Driver:
    """Plans and applies folds, and keeps what the report and the check need to know of them."""

    editor: Editor
    excluded: set[ir.Node]
    lossy: Mapping[str, str]
    """The subjects that an earlier check found to lose digits, by name, each with the reason to give."""
    progress: Progress
    norms: dict[ir.Node, Outcome] = field(default_factory=dict)
    chains: dict[ir.Node, Outcome] = field(default_factory=dict)
    """By their last nodes."""
    records: list[FoldRecord] = field(default_factory=list)
    involved: set[ir.Node] = field(default_factory=set)
    """The nodes that the folds crossed or changed."""

    def fold_graph(self, with_chains: bool) -> None:
        """Batch norms go first: one that took a chain in could no longer go into that chain."""
        editor = self.editor
        for chain in chains.find_chains(editor) if self.excluded else ():
            if not self.excluded.isdisjoint(chain.nodes):
                self.excluded.update(chain.nodes)
        norms = [Subject(editor.labels[node], (node,)) for node in editor.model.graph.all_nodes() if op(node) == NORM]
        self.norms = {norm.nodes[0]: Outcome(name=norm.name, folded=False) for norm in norms}
        while True:
            folds = len(self.records)
            self.norms |= {norm.nodes[0]: outcome for norm, outcome in self._sweep(norms, "Folding").items()}
            norms = [norm for norm in norms if not self.norms[norm.nodes[0]].folded]
            if with_chains and len(self.records) == folds:
                self._fold_chains()
            if len(self.records) == folds:
                return

    def _fold_chains(self) -> None:
        found = chains.find_chains(self.editor)
        unlisted = set(filter(chains.is_bias_of_convolution, found))
        # A chain that stayed is judged anew, since it may have grown.
        self.chains = {node: outcome for node, outcome in self.chains.items() if outcome.into}
        for chain, outcome in self._sweep(found, "Folding chains").items():
            if earlier := self.chains.get(chain.nodes[-1]):  # what is left of one that gave up its scale
                into = ", ".join(dict.fromkeys(filter(None, (earlier.into, outcome.into))))
                outcome = Outcome(name=earlier.name, folded=True, into=into) if outcome.folded else earlier
            if earlier or chain not in unlisted:
                self.chains[chain.nodes[-1]] = outcome

    def _sweep(self, subjects: list[Subject], stage: str) -> dict[Subject, Outcome]:
        outcomes = {subject: Outcome(name=subject.name, folded=False) for subject in subjects}
        reasons: dict[Subject, dict[str, None]] = {subject: {} for subject in subjects}
        # In these orders, a subject has left before the next one needs its place.
        for into_producer, order in ((True, subjects), (False, subjects[::-1])):
            for subject in [subject for subject in order if subject in reasons]:
                self.progress(stage, len(subjects) - len(reasons), len(subjects))
                try:
                    outcomes[subject] = Outcome(name=subject.name, folded=True, into=self._fold(subject, into_producer))
                    del reasons[subject]
                except CannotRewrite as kept:
                    reasons[subject][str(kept)] = None
        for subject, found in reasons.items():
            outcomes[subject] = self._fold_scale(subject, "; ".join(found), (True, False))
        return outcomes

    def fold_into_readers(self, subject: Subject) -> Outcome:
        try:
            return Outcome(name=subject.name, folded=True, into=self._fold(subject, False))
        except CannotRewrite as kept:
            return self._fold_scale(subject, str(kept), (False,))

    def _fold_scale(self, subject: Subject, reason: str, directions: Iterable[bool]) -> Outcome:
        """The outcome of a subject that cannot go whole. Giving up the scale must save a node."""
        for into_producer in directions if len(subject.nodes) > 1 else ():
            with suppress(CannotRewrite):
                into = self._fold(subject, into_producer, scale_only=True)
                return Outcome(name=subject.name, folded=False, into=into, reason=f"its shift stays: {reason}")
        return Outcome(name=subject.name, folded=False, reason=reason)

    def _fold(self, subject: Subject, into_producer: bool, scale_only: bool = False) -> str:
        with self.planning(subject) as move:
            if pattern := chains.fused_pattern(self.editor, subject.nodes[0]):
                raise CannotRewrite(f"it ends {pattern}, which runtimes fuse only if it is whole")
            scaling = scaling_of(move)
            plan = PlannedFold(move, into_producer, scaling.statistics)
            if not (into_producer or subject.is_norm or subject.output.is_graph_output()) and scaling.is_identity:
                self.apply(plan)  # such as the factor 1 inside PaddlePaddle's swish
                return "nothing, since it changes no value"
            affine = Affine(scaling.scale, np.zeros(())) if scale_only else scaling.affine
            (upstream if into_producer else downstream).fold(move, affine)
            if scale_only:
                # s x + t is (s x) + t after a layer, and s (x + t / s) before one.
                plan.remainder = _remainder(move, scaling.shift / (1 if into_producer else scaling.scale))
            check_precision(move, scaling, into_producer)
            if not subject.is_norm and move.added_nodes >= len(subject.nodes):
                raise CannotRewrite("the bias that a MatMul would need for it is a node too")
        return self.apply(plan)

    @contextmanager
    def planning(self, subject: Subject) -> Iterator[Move]:
        if subject.name in self.lossy:
            raise CannotRewrite(self.lossy[subject.name])
        try:
            with np.errstate(all="ignore"):
                yield Move(self.editor, subject, self.excluded)
        except (ValueError, IndexError, ZeroDivisionError) as error:
            # A schema does not say that a permutation is one, or that a bias is as long as its weights; NumPy does.
            raise CannotRewrite(INCONSISTENT) from error

    def apply(self, plan: PlannedFold) -> str:
        """Gives the names of the layers that took the subject in."""
        move, editor, subject = plan.move, self.editor, plan.move.subject
        data, into = subject.data, ", ".join(map(move.name, move.into))
        before = [snapshot(node) for node in move.nodes]
        names = {
            value: value.name for step in before for value in (*step.inputs, *step.outputs) if value and value.name
        }
        others = list(move.nodes)[len(subject.nodes) :]
        products = [node for node in others if op(node) == "MatMul"]
        for edit in move.edits:
            edit()
        inserted = [operands(node)[0].producer() for node in products if op(node) == "Add"]
        after = [snapshot(node) for node in (*others, *inserted) if node]
        if plan.remainder:
            plan.remainder()
            after.append(snapshot(subject.nodes[-1]))
        else:
            after.append(NodeSnapshot("Identity", (), (data,), (subject.output,)))
            editor.drop(subject.nodes, data, plan.into_producer)
            self.involved.update(drop_round_trips(editor, (node for node in others if op(node) == "Cast")))
        self.involved.update(move.nodes)
        types = move.rounded_to | move.cast_to
        if subject.statistics:  # it reads the new input, which the original model lacks
            names.pop(data, None)
        self.records.append(FoldRecord(subject.name, before, after, names, data, plan.statistics, frozenset(types)))
        return into


def _remainder(move: Move, shift: np.ndarray) -> Callable[[], None]:
    subject = move.subject
    kind = "Add" if any(op(node) == "Add" for node in subject.nodes) else "Sub"
    while shift.ndim and shift.shape[0] == 1:
        shift = shift[0, ...]
    dtype = move.dtype(subject.nodes[0], 1 - subject.data_index)
    constant = move.floats(subject.nodes[-1], "shift", np.asarray(shift if kind == "Add" else -shift), dtype)
    return partial(move.editor.shorten, subject.nodes, subject.data, kind, constant)


def names_of(node: ir.Node, editor: Editor) -> set[str]:
    """What `exclude` may call a batch norm, or a node of a chain."""
    return {name for name in (editor.labels[node], *(value.name for value in node.outputs[:1])) if name}
