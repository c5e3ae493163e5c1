"""Folds an ONNX file: read, inline the calls that need it, fold, write, and check what was written."""

import onnx_ir as ir

from normserve.models.fold.onnx.driver import Result, fold_graph, names_of
from normserve.models.fold.onnx.verify import verify
from normserve.models.fold.options import Options
from normserve.models.fold.report import NOT_ASKED, Outcome, Report
from normserve.models.onnx import inlining
from normserve.models.onnx.editor import Editor, open_editor
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.graph import NORM, label, op
from normserve.models.onnx.inputs import input_types, with_shapes
from normserve.models.refusals import unknown_name
from normserve.models.workspace import Workspace


def fold_onnx(workspace: Workspace, options: Options) -> Report:
    workspace.progress("Reading", 0, None)
    file = ModelFile.read(workspace)
    editor = open_editor(file)
    with_shapes(input_types(editor.model), options.input_shape)
    known = {name for node in editor.model.graph.all_nodes() if op(node) == NORM for name in names_of(node)}
    for name in sorted(set(options.exclude) - known):
        raise unknown_name("exclude", name, "batch norm", known)

    result = fold_graph(editor, set(options.exclude), workspace.progress)
    outcomes = [*result.outcomes.values(), *_out_of_reach(editor.model)]
    if file.proto.functions and result.excerpts:
        editor, result = _with_fewer_calls_inlined(file, editor, result, options)

    if result.excerpts:
        file.write(editor.model)
    else:
        file.write_unchanged()
    verdict = NOT_ASKED if options.no_verify else verify(file, editor, result.excerpts, options)
    return Report.of(outcomes, verdict, options.unused("an ONNX model", "epsilon", "pairs", "batch_norm"))


def _with_fewer_calls_inlined(
    file: ModelFile, editor: Editor, result: Result, options: Options
) -> tuple[Editor, Result]:
    """Folds again with only the calls inlined that the folds touched, so that the others stay as they were."""

    def folded(result: Result) -> dict[inlining.Place, Outcome]:
        return {inlining.place(node): outcome for node, outcome in result.outcomes.items() if outcome.folded}

    leaner = open_editor(file, inlining.calls_around([*result.involved, *editor.dropped]))
    again = fold_graph(leaner, set(options.exclude), file.workspace.progress)
    return (leaner, again) if folded(again) == folded(result) else (editor, result)


def _out_of_reach(model: ir.Model) -> list[Outcome]:
    """The batch norms in functions that could not be inlined, or that nothing calls."""
    reason = "its function is never called, or cannot be inlined"
    return [
        Outcome(name=f"{function.name}/{label(node)}", folded=False, reason=reason)
        for function in model.functions.values()
        for node in function.all_nodes()
        if op(node) == NORM
    ]
