"""Folds the batch norms and the chains of a graph, into their producers or else their readers, until no more fold.

Each fold is first drafted without changing the graph, so a candidate that cannot be folded leaves no trace.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx import chains, downstream, upstream
from normserve.models.fold.onnx.affine import AffineMap
from normserve.models.fold.onnx.draft import FoldCandidate, FoldDraft, InputStatistics
from normserve.models.fold.onnx.layer_check import FoldRecord
from normserve.models.fold.onnx.magnitudes import snapshot
from normserve.models.fold.onnx.round_trips import drop_round_trips
from normserve.models.fold.onnx.scaling import check_precision, scaling_of
from normserve.models.fold.report import FoldOutcome
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import NORM, op, operands
from normserve.models.onnx.subgraph import NodeSnapshot
from normserve.models.refusals import CannotRewrite
from normserve.pipeline import Progress

INCONSISTENT = "the shapes or attributes around it do not fit together"
"""The reason given for a candidate whose neighbouring nodes are malformed."""


@dataclass
class PlannedFold:
    """A fold that has passed every rule and is ready to be applied."""

    draft: FoldDraft
    into_producer: bool
    statistics: InputStatistics
    keep_shift: Callable[[], None] | None = None
    """Set if only the scale is folded. It turns the chain into a single node that applies the shift."""


@dataclass
class FoldDriver:
    """Plans and applies folds, and records them for the report and for the check."""

    editor: Editor
    excluded: set[ir.Node]
    lossy: Mapping[str, str]
    """The names of the candidates that an earlier check found to lose precision, with the reason to keep each."""
    progress: Progress
    norms: dict[ir.Node, FoldOutcome] = field(default_factory=dict)
    chains: dict[ir.Node, FoldOutcome] = field(default_factory=dict)
    """The outcome of each chain, by its last node."""
    records: list[FoldRecord] = field(default_factory=list)
    involved: set[ir.Node] = field(default_factory=set)
    """The nodes that the folds crossed or changed."""

    def fold_graph(self, with_chains: bool) -> None:
        """Folds until nothing more folds.

        Batch norms are tried before chains. Otherwise a chain could be folded into an adjacent batch norm, which would
        remove the chain's constants before they had the chance to absorb that norm.
        """
        editor = self.editor
        for chain in chains.find_chains(editor) if self.excluded else ():
            if not self.excluded.isdisjoint(chain.nodes):
                self.excluded.update(chain.nodes)
        norms = [
            FoldCandidate(editor.labels[node], (node,)) for node in editor.model.graph.all_nodes() if op(node) == NORM
        ]
        self.norms = {norm.nodes[0]: FoldOutcome(name=norm.name, folded=False) for norm in norms}
        while True:
            folds = len(self.records)
            self.norms |= {norm.nodes[0]: outcome for norm, outcome in self._fold_each(norms, "Folding").items()}
            norms = [norm for norm in norms if not self.norms[norm.nodes[0]].folded]
            if with_chains and len(self.records) == folds:
                self._fold_chains()
            if len(self.records) == folds:
                return

    def _fold_chains(self) -> None:
        found = chains.find_chains(self.editor)
        plain_biases = set(filter(chains.is_bias_of_convolution, found))
        # Forget the chains that were not folded at all. Other folds may have made them longer, so they are tried again.
        self.chains = {node: outcome for node, outcome in self.chains.items() if outcome.into}
        for chain, outcome in self._fold_each(found, "Folding chains").items():
            if earlier := self.chains.get(chain.nodes[-1]):  # this is the shift of a chain whose scale was folded
                into = ", ".join(dict.fromkeys(filter(None, (earlier.into, outcome.into))))
                outcome = FoldOutcome(name=earlier.name, folded=True, into=into) if outcome.folded else earlier
            if earlier or chain not in plain_biases:
                self.chains[chain.nodes[-1]] = outcome

    def _fold_each(self, candidates: list[FoldCandidate], stage: str) -> dict[FoldCandidate, FoldOutcome]:
        """Tries to fold each candidate upstream, then downstream. If both fail, tries to fold only its scale."""
        outcomes = {candidate: FoldOutcome(name=candidate.name, folded=False) for candidate in candidates}
        reasons: dict[FoldCandidate, dict[str, None]] = {candidate: {} for candidate in candidates}
        # Fold upstream in graph order and downstream in reverse, so that adjacent norms do not block each other.
        for into_producer, order in ((True, candidates), (False, candidates[::-1])):
            for candidate in [candidate for candidate in order if candidate in reasons]:
                self.progress(stage, len(candidates) - len(reasons), len(candidates))
                try:
                    outcomes[candidate] = FoldOutcome(
                        name=candidate.name, folded=True, into=self._fold(candidate, into_producer)
                    )
                    del reasons[candidate]
                except CannotRewrite as kept:
                    reasons[candidate][str(kept)] = None
        for candidate, found in reasons.items():
            outcomes[candidate] = self._fold_scale(candidate, "; ".join(found), (True, False))
        return outcomes

    def fold_into_readers(self, candidate: FoldCandidate) -> FoldOutcome:
        try:
            return FoldOutcome(name=candidate.name, folded=True, into=self._fold(candidate, False))
        except CannotRewrite as kept:
            return self._fold_scale(candidate, str(kept), (False,))

    def _fold_scale(self, candidate: FoldCandidate, reason: str, directions: Iterable[bool]) -> FoldOutcome:
        """Tries to fold only the scale of a candidate that cannot be folded whole, for the given `reason`.

        The shift then stays as one node, so this is worth doing only for a chain of several nodes.
        """
        for into_producer in directions if len(candidate.nodes) > 1 else ():
            with suppress(CannotRewrite):
                into = self._fold(candidate, into_producer, scale_only=True)
                return FoldOutcome(name=candidate.name, folded=False, into=into, reason=f"its shift stays: {reason}")
        return FoldOutcome(name=candidate.name, folded=False, reason=reason)

    def _fold(self, candidate: FoldCandidate, into_producer: bool, scale_only: bool = False) -> str:
        """Folds one candidate and returns the names of the layers that took it, or raises CannotRewrite."""
        with self.planning(candidate) as draft:
            if pattern := chains.fused_pattern(self.editor, candidate.nodes[0]):
                raise CannotRewrite(f"it ends {pattern}, which runtimes fuse only if it is whole")
            scaling = scaling_of(draft)
            plan = PlannedFold(draft, into_producer, scaling.statistics)
            if not (into_producer or candidate.is_norm or candidate.output.is_graph_output()) and scaling.is_identity:
                self.apply(plan)  # An example is the multiplication by 1 inside PaddlePaddle's swish.
                return "nothing, since it changes no value"
            affine = AffineMap(scaling.scale, np.zeros(())) if scale_only else scaling.affine
            (upstream if into_producer else downstream).fold(draft, affine)
            if scale_only:
                # If s goes into the producer, the remaining node adds t. If s goes into a reader, s·x + t = s·(x +
                # t/s), so the remaining node adds t/s.
                plan.keep_shift = _shift_only(draft, scaling.shift / (1 if into_producer else scaling.scale))
            check_precision(draft, scaling, into_producer)
            if not candidate.is_norm and draft.added_nodes >= len(candidate.nodes):
                raise CannotRewrite("folding it would save no node, since the MatMul would need an Add for its bias")
        return self.apply(plan)

    @contextmanager
    def planning(self, candidate: FoldCandidate) -> Iterator[FoldDraft]:
        """Gives an empty draft for the candidate. If drafting meets a malformed node, it raises CannotRewrite."""
        if candidate.name in self.lossy:
            raise CannotRewrite(self.lossy[candidate.name])
        try:
            with np.errstate(all="ignore"):
                yield FoldDraft(self.editor, candidate, self.excluded)
        except (ValueError, IndexError, ZeroDivisionError) as error:
            # ONNX's schemas do not check that `perm` is a permutation, or that a bias fits its weights. NumPy raises
            # one of these errors when the rules use such a node.
            raise CannotRewrite(INCONSISTENT) from error

    def apply(self, plan: PlannedFold) -> str:
        """Makes the planned edits, and records them for the check. Returns the names of the layers that changed."""
        draft, editor, candidate = plan.draft, self.editor, plan.draft.candidate
        data, into = candidate.data, ", ".join(map(draft.name, draft.targets))
        before = [snapshot(node) for node in draft.nodes]
        names = {
            value: value.name for node in before for value in (*node.inputs, *node.outputs) if value and value.name
        }
        others = list(draft.nodes)[len(candidate.nodes) :]
        matmuls = [node for node in others if op(node) == "MatMul"]
        for edit in draft.edits:
            edit()
        # A MatMul that gained a bias has become an Add, with a new MatMul before it.
        inserted = [operands(node)[0].producer() for node in matmuls if op(node) == "Add"]
        after = [snapshot(node) for node in (*others, *inserted) if node]
        if plan.keep_shift:
            plan.keep_shift()
            after.append(snapshot(candidate.nodes[-1]))
        else:
            after.append(NodeSnapshot("Identity", (), (data,), (candidate.output,)))
            editor.drop(candidate.nodes, data, plan.into_producer)
            self.involved.update(drop_round_trips(editor, (node for node in others if op(node) == "Cast")))
        self.involved.update(draft.nodes)
        types = draft.rounded_to | draft.cast_to
        # Only baked input normalization comes with statistics. It reads the raw input, which the original model does
        # not have.
        if candidate.statistics:
            names.pop(data, None)
        self.records.append(FoldRecord(candidate.name, before, after, names, data, plan.statistics, frozenset(types)))
        return into


def _shift_only(draft: FoldDraft, shift: np.ndarray) -> Callable[[], None]:
    """Plans the edit that replaces a chain by one Add or Sub of `shift`."""
    candidate = draft.candidate
    kind = "Add" if any(op(node) == "Add" for node in candidate.nodes) else "Sub"
    while shift.ndim and shift.shape[0] == 1:
        shift = shift[0, ...]
    dtype = draft.dtype(candidate.nodes[0], 1 - candidate.data_index)
    constant = draft.new_constant(candidate.nodes[-1], "shift", np.asarray(shift if kind == "Add" else -shift), dtype)
    return partial(draft.editor.shorten, candidate.nodes, candidate.data, kind, constant)


def names_of(node: ir.Node, editor: Editor) -> set[str]:
    """The names by which the user may exclude a node: its own, and that of its output."""
    return {name for name in (editor.labels[node], *(value.name for value in node.outputs[:1])) if name}
