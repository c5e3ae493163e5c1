"""One fold, from file to file."""

from normserve.models.fold.checkpoint.folding import fold_checkpoint
from normserve.models.fold.options import Options
from normserve.models.fold.report import Report
from normserve.models.formats import Format
from normserve.models.job import Job
from normserve.models.workspace import Workspace


def _fold(workspace: Workspace, options: Options) -> Report:
    if workspace.format is not Format.ONNX:
        return fold_checkpoint(workspace, options)
    from normserve.models.fold.onnx.folding import fold_onnx  # needs the onnx extra

    return fold_onnx(workspace, options)


FOLD = Job("fold", Options, Report, _fold)
fold_file = FOLD.run
