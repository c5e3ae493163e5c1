"""The fold of an uploaded file. A server runs it in a child process, which must not need the web framework."""

import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from normserve.models.child import ChildLimits
from normserve.models.fold.job import fold_file
from normserve.models.fold.options import Options
from normserve.models.fold.report import Report
from normserve.models.formats import format_of

_CHECK_SHARE = 0.75
"""Of the time left, so that a check that runs out still lets the fold answer."""


def fold_upload(upload: Path, options: Options, limits: ChildLimits, archive: bool) -> tuple[Report, Path | None]:
    """The report, and unless it is a dry run the folded model or an archive of both, beside the upload."""
    tempfile.tempdir = str(upload.parent)  # so that nothing is left elsewhere if this process is killed
    result = upload.with_name(f"model.{format_of(upload)}")
    limits = replace(limits, seconds=limits.seconds * _CHECK_SHARE)
    report = fold_file(upload, result, options, limits=limits, self_contained=True)
    upload.unlink()
    if options.dry_run or not archive:
        return report, None if options.dry_run else result
    with zipfile.ZipFile(result.with_suffix(".zip"), "w") as both:
        both.write(result, result.name)
        both.writestr("report.json", report.to_json())
    return report, result.with_suffix(".zip")
