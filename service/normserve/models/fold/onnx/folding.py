"""Runs the fold of an ONNX file: reads the model, folds it, writes the result, and verifies what was written."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import onnx
import onnx_ir as ir

from normserve.models.fold import int8
from normserve.models.fold.normalization import Normalization
from normserve.models.fold.onnx.baking import bake
from normserve.models.fold.onnx.chains import ARITHMETIC
from normserve.models.fold.onnx.channel_axis_check import wrong_axis_reason
from normserve.models.fold.onnx.driver import FoldDriver, names_of
from normserve.models.fold.onnx.model_input import new_input_types, normalization_of
from normserve.models.fold.onnx.output_check import FoldInputs
from normserve.models.fold.onnx.verify import FoldVerifier
from normserve.models.fold.options import CHECKPOINT_OPTIONS, FoldOptions
from normserve.models.fold.report import VERIFICATION_SKIPPED, BakedInput, FoldOutcome, FoldReport, FoldVerdict
from normserve.models.onnx import inlining
from normserve.models.onnx.editor import Editor, open_editor
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.graph import NORM, label, op
from normserve.models.onnx.inputs import with_shapes
from normserve.models.onnx.stand_ins import bodies
from normserve.models.refusals import unknown_name
from normserve.models.samples import describe_filled, filled_inputs
from normserve.models.workspace import Workspace

_MAX_ATTEMPTS = 4
"""If verification finds that some folds lose too much precision, the model is folded again without them."""


@dataclass
class _RewrittenModel:
    """The folded model, which the driver's editor holds, and the parts of the report that describe the folds."""

    driver: FoldDriver
    norms: list[FoldOutcome]
    chains: list[FoldOutcome]
    baked: BakedInput | None


def fold_onnx(workspace: Workspace, options: FoldOptions) -> FoldReport:
    workspace.progress("Reading", 0, None)
    file = ModelFile.read(workspace)
    editor = open_editor(file, freeze=options.freeze_initializers)
    normalization, warnings = normalization_of(editor, options) if options.input_options else (None, [])
    warnings += options.unused("an ONNX model", *CHECKPOINT_OPTIONS)
    if not normalization:
        warnings += options.unused("a fold with no input normalization", "input", "input_channel_axis")
    types = new_input_types(editor, normalization)
    shaped = with_shapes(types, options.input_shape)
    if filled := filled_inputs(options.sample, types):  # This also refuses a bad sample before any folding is done.
        warnings.append(describe_filled(filled))
    inputs = FoldInputs(types if options.sample else shaped, options.sample, normalization=normalization)
    frozen = len(file.proto.graph.input) - len(editor.model.graph.inputs)

    deadline, verdict = 0.0, VERIFICATION_SKIPPED
    lossy: dict[str, str] = {}
    for attempt in range(_MAX_ATTEMPTS):
        editor = open_editor(file, freeze=options.freeze_initializers) if attempt else editor
        result = _rewrite(editor, file, options, normalization, lossy)
        if file.proto.functions and (result.driver.records or normalization or frozen):
            result = _with_fewer_calls_inlined(result, file, options, normalization)
        editor, changed = result.driver.editor, bool(result.driver.records or normalization or frozen)
        for stale in workspace.staged.parent.iterdir():
            stale.unlink()
        if changed:
            file.write(editor.model)
        else:
            file.write_unchanged()
        if options.no_verify:
            break
        deadline = deadline or time.monotonic() + workspace.limits.seconds
        check = FoldVerifier(file, editor, result.driver.records, inputs, options, deadline)
        verdict = check.run()
        if not (verdict.at_fault and check.lossy.keys() & verdict.at_fault):
            break
        lossy |= check.lossy

    checks_axis = options.input_channel_axis is None and not (options.no_verify or verdict.failure)
    if normalization and checks_axis and (why := wrong_axis_reason(file, inputs, normalization)):
        verdict = FoldVerdict("none", reason="the input's channel axis is wrong").failed(why, [])
    if options.sample and verdict.verified != "model":
        warnings.append("The samples did not confirm the model's outputs.")
    nodes = _count_nodes(file.proto)
    return FoldReport.of(
        result.norms,
        verdict,
        warnings + int8.warnings(_scaled_layers(editor)),
        chains=result.chains,
        input_normalization=result.baked,
        frozen_initializers=frozen if options.freeze_initializers else None,
        nodes_before=nodes,
        nodes_after=_count_model_nodes(editor.model) if changed else nodes,
        bytes_before=file.nbytes,
        bytes_after=sum(path.stat().st_size for path in workspace.staged.parent.iterdir()),
    )


def _rewrite(
    editor: Editor, file: ModelFile, options: FoldOptions, normalization: Normalization | None, lossy: dict[str, str]
) -> _RewrittenModel:
    """Folds the editor's model in memory. `lossy` gives the folds to leave out, each with the reason to report."""
    driver = FoldDriver(editor, _excluded(editor, options.exclude), lossy, file.workspace.progress)
    position = {node: index for index, node in enumerate(editor.model.graph.all_nodes())}
    driver.fold_graph(with_chains=not options.no_chains)
    baked = bake(driver, normalization) if normalization else None
    editor.sweep()
    chains = [driver.chains[node] for node in sorted(driver.chains, key=position.__getitem__)]
    return _RewrittenModel(driver, [*driver.norms.values(), *_norms_left_in_functions(editor.model)], chains, baked)


def _excluded(editor: Editor, names: list[str]) -> set[ir.Node]:
    """The nodes that the exclude option names. An unknown name is refused."""
    candidates = (node for node in editor.model.graph.all_nodes() if op(node) in (NORM, *ARITHMETIC))
    known, wanted = {node: names_of(node, editor) for node in candidates} if names else {}, set(names)
    for name in sorted(wanted.difference(*known.values())):
        raise unknown_name("exclude", name, "batch norm or chain", set().union(*known.values()))
    return {node for node, own in known.items() if own & wanted}


def _with_fewer_calls_inlined(
    result: _RewrittenModel, file: ModelFile, options: FoldOptions, normalization: Normalization | None
) -> _RewrittenModel:
    """Folds the model again, inlining only the function calls that the first pass changed.

    The first pass inlines every call in order to find all folds. The second keeps the other calls as they were, and is
    used only if it makes the same folds.
    """

    def folds(result: _RewrittenModel) -> list[str]:
        return sorted(record.name for record in result.driver.records)

    first = result.driver
    calls = inlining.calls_around([*first.involved, *first.editor.dropped])
    leaner = open_editor(file, calls, freeze=options.freeze_initializers)
    visible = {name for node in leaner.labels for name in names_of(node, leaner)}
    options = options.model_copy(update={"exclude": [name for name in options.exclude if name in visible]})
    again = _rewrite(leaner, file, options, normalization, dict(first.lossy))
    return (
        _RewrittenModel(again.driver, result.norms, result.chains, again.baked)
        if folds(again) == folds(result)
        else result
    )


def _norms_left_in_functions(model: ir.Model) -> list[FoldOutcome]:
    """The batch norms in functions that could not be inlined, or that are never called."""
    reason = "its function is never called, or cannot be inlined"
    return [
        FoldOutcome(name=f"{function.name}/{label(node)}", folded=False, reason=reason)
        for function in model.functions.values()
        for node in function.all_nodes()
        if op(node) == NORM
    ]


def _count_nodes(proto: onnx.ModelProto) -> int:
    return sum(len(body.node) for body in bodies(proto))


def _count_model_nodes(model: ir.Model) -> int:
    roots = (model.graph, *(function.graph for function in model.functions.values()))
    return sum(len(graph) for root in roots for graph in (root, *root.subgraphs()))


def _scaled_layers(editor: Editor) -> Iterator[int8.ScaledLayer]:
    """The layers whose float weights the folds scaled, for the warning about int8 quantization."""
    for value, scaled in editor.constants.scaled.items():
        if value.is_initializer() and value.uses():
            name = editor.labels[value.consumers()[0]]
            yield int8.ScaledLayer(name, partial(editor.constants.read, scaled.source), scaled.factors)
