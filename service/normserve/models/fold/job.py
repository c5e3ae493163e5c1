"""One fold, from file to file."""

from pathlib import Path

from normserve.models.child import ChildLimits
from normserve.models.fold.checkpoint.folding import fold_checkpoint
from normserve.models.fold.options import Options
from normserve.models.fold.report import Report
from normserve.models.formats import Format
from normserve.models.progress import Progress, no_progress
from normserve.models.workspace import open_workspace, output_path


def fold_file(
    source: Path | str,
    target: Path | str | None,
    options: Options = Options(),  # noqa: B008 (frozen)
    *,
    report: Path | None = None,
    limits: ChildLimits = ChildLimits(),  # noqa: B008 (frozen)
    progress: Progress = no_progress,
    self_contained: bool = False,
) -> Report:
    """Writes `source` without its batch norms to `target`, which only a dry run may leave out.

    The report goes to `report` too, as JSON. `limits` bound the check. With `self_contained`, neither model may keep
    data in another file.
    """
    output = output_path(target, options.dry_run)
    with open_workspace(
        Path(source), output, report, limits=limits, progress=progress, self_contained=self_contained
    ) as workspace:
        if workspace.format is Format.ONNX:
            from normserve.models.fold.onnx.folding import fold_onnx

            result = fold_onnx(workspace, options)
        else:
            result = fold_checkpoint(workspace, options)
        workspace.publish(result.to_json())
        return result
