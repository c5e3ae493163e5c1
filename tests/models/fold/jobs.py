"""Folds a file in this process."""

from normserve.models.fold import FOLD, FoldOptions


def fold_file(source, output, options=None, **arguments):
    """Gives the report, and raises if the folded model fails its check."""
    report = FOLD.run(source, output, options, **arguments)
    if report.failure:
        raise report.refusal(options or FoldOptions())
    return report
