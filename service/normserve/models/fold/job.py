"""The fold job, which chooses between the ONNX fold and the checkpoint fold."""

from normserve.models.fold.options import FoldOptions
from normserve.models.fold.report import FoldReport
from normserve.models.fold.wording import describe_fold
from normserve.models.formats import Format
from normserve.models.job import ModelJob
from normserve.models.workspace import Workspace


def _fold(workspace: Workspace, options: FoldOptions) -> FoldReport:
    # Each is imported only when it is needed, since ONNX is an extra and takes long to load.
    if workspace.format is Format.ONNX:
        from normserve.models.fold.onnx.folding import fold_onnx

        return fold_onnx(workspace, options)
    from normserve.models.fold.checkpoint.folding import fold_checkpoint

    return fold_checkpoint(workspace, options)


# The job needs no child process, because its verification starts child processes of its own.
FOLD = ModelJob("fold", FoldOptions, FoldReport, _fold, describe_fold, isolated=False)
