"""Decides how a folded model is checked: as a whole where ONNX Runtime can run it, and else fold by fold."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from normserve.models import child
from normserve.models.fold.onnx import comparison
from normserve.models.fold.onnx.excerpts import Excerpt
from normserve.models.fold.options import Options
from normserve.models.fold.report import Verdict
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.file import ModelFile
from normserve.models.refusals import CannotRewrite

_HALVES = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}


def verify(file: ModelFile, editor: Editor, excerpts: list[Excerpt], options: Options) -> Verdict:
    workspace = file.workspace
    deadline = time.monotonic() + workspace.limits.seconds

    def compare(pairs: Sequence[tuple[Path, Path]], shapes: comparison.Shapes, share: float) -> list[float | str]:
        limits = replace(workspace.limits, seconds=share * (deadline - time.monotonic()))
        try:
            return child.call(partial(comparison.compare, pairs, shapes), limits, file.nbytes) if pairs else []
        except child.Stopped as stopped:
            return [f"it {stopped}"] * len(pairs)

    workspace.progress("Verifying", 0, None)
    inferred = {value.name or "": editor.shapes[value] for value in editor.model.graph.inputs if value in editor.shapes}
    [whole] = compare([(file.runnable(), workspace.staged)], inferred | options.input_shape, share=0.5)

    singly = [excerpt for excerpt in excerpts if isinstance(whole, str) or excerpt.nested]
    scratch = workspace.staged.parent.parent
    try:
        parts = compare([excerpt.write(editor, scratch / str(index)) for index, excerpt in enumerate(singly)], {}, 1)
    except CannotRewrite as uncomputable:
        parts = [str(uncomputable)] * len(singly)
    error = max((result for result in (whole, *parts) if not isinstance(result, str)), default=None)
    half = not _HALVES.isdisjoint(editor.constants.dtypes.values()) or any(
        tensor.dtype in _HALVES for graph in editor.model.graphs() for tensor in graph.initializers.tensors()
    )
    if not isinstance(whole, str):
        return Verdict("model", error).enforce(options, half)

    reason = f"the whole model could not be run ({whole})"
    verdict = Verdict("layers", error, reason).enforce(options, half)
    for excerpt, result in zip(singly, parts, strict=True):
        if isinstance(result, str):
            return Verdict("none", reason=f"{reason}, nor could the layers around {excerpt.norm} ({result})")
    return verdict if parts else Verdict("none", reason=f"{reason}, and nothing was folded")
