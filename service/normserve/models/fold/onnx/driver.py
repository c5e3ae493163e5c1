"""Folds the batch norms of a graph, into producers first and then into readers, until nothing more folds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from normserve.models.fold.onnx import downstream, upstream
from normserve.models.fold.onnx.excerpts import Excerpt, Snapshot
from normserve.models.fold.onnx.move import Move
from normserve.models.fold.report import Outcome
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import NORM, op, operands
from normserve.models.progress import Progress
from normserve.models.refusals import CannotRewrite

INCONSISTENT = "the shapes or attributes around it do not fit together"


@dataclass
class Result:
    outcomes: dict[ir.Node, Outcome] = field(default_factory=dict)
    excerpts: list[Excerpt] = field(default_factory=list)
    involved: set[ir.Node] = field(default_factory=set)
    """The nodes that the folds crossed or changed."""


def fold_graph(editor: Editor, exclude: set[str], progress: Progress) -> Result:
    left = [node for node in editor.model.graph.all_nodes() if op(node) == NORM]
    excluded = {norm for norm in left if exclude & names_of(norm)}
    result, total = Result(dict.fromkeys(left)), len(left)  # type: ignore[arg-type]
    while True:
        reasons: dict[ir.Node, dict[str, None]] = {norm: {} for norm in left}
        # In these orders, a batch norm has left before the next one needs its place.
        for rule, order in ((upstream.fold, left), (downstream.fold, left[::-1])):
            for norm in [norm for norm in order if norm in reasons]:
                progress("Folding", total - len(reasons), total)
                try:
                    move = _planned(editor, norm, excluded, rule)
                except CannotRewrite as kept:
                    reasons[norm][str(kept)] = None
                else:
                    _apply(move, rule is upstream.fold, result)
                    del reasons[norm]
        if len(reasons) == len(left):
            break
        left = list(reasons)
    for norm, found in reasons.items():
        result.outcomes[norm] = Outcome(name=editor.labels[norm], folded=False, reason="; ".join(found))
    editor.sweep()
    return result


def names_of(norm: ir.Node) -> set[str]:
    """What `exclude` may call a batch norm."""
    return {name for name in (norm.name, *(value.name for value in norm.outputs[:1])) if name}


def _planned(editor: Editor, norm: ir.Node, excluded: set[ir.Node], rule: Callable[[Move], None]) -> Move:
    try:
        with np.errstate(all="ignore"):
            move = Move(editor, norm, excluded)
            rule(move)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        # A schema does not say that a permutation is one, or that a bias is as long as its weights; NumPy does.
        raise CannotRewrite(INCONSISTENT) from error
    return move


def _apply(move: Move, into_producer: bool, result: Result) -> None:
    editor, norm = move.editor, move.norm
    name = move.name(norm)
    result.outcomes[norm] = Outcome(name=name, folded=True, into=", ".join(map(move.name, move.into)))
    before = [Snapshot.of(node) for node in move.nodes]
    products = [node for node in move.nodes if op(node) == "MatMul"]
    for edit in move.edits:
        edit()
    inserted = [operands(node)[0].producer() for node in products if op(node) == "Add"]
    after = [
        before[0].bypassed(),
        *(Snapshot.of(node) for node in (*move.nodes, *inserted) if node and node is not norm),
    ]
    nested = any(node.graph is not editor.model.graph for node in move.nodes)
    result.excerpts.append(Excerpt(name, nested, before, after))
    result.involved.update(move.nodes)
    editor.drop(norm, into_producer)
