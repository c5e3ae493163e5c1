"""Takes `check` and `cases` from their options to their published results."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from normserve.check import files
from normserve.check.folder import CasesFolder
from normserve.check.function import FunctionRunner, Kernel
from normserve.check.options import CheckOptions, ExportOptions, operator_named, settable
from normserve.check.outcome import CaseOutcome
from normserve.check.page import check_page
from normserve.check.report import Report, make_report, notes, to_junit
from normserve.errors import Invalid
from normserve.operators.base import Operator
from normserve.pipeline import Progress, no_progress
from normserve.pipeline.options import option
from normserve.pipeline.page import is_page
from normserve.pipeline.publish import Contents, Destinations, file_errors, publish


def check(operator: str, function: Kernel | os.PathLike[str], **options: Any) -> Report:
    """Tests a kernel and returns the report. Raises `Invalid` if the kernel cannot be run, or if no case ran.

    `function` is a function, its name as `FILE.py:NAME` or `module:NAME`, or a folder of cases with their results.
    The keywords are the flags of `normserve check`. An attribute may be given by its own name, as `epsilon=1e-6`.
    """
    kind = operator_named(operator)
    attributes = {name: options.pop(name) for name in settable(kind) if name in options}
    parsed = CheckOptions.parse(options)
    if attributes:
        parsed = CheckOptions.parse(options | {"set": parsed.settings | attributes})
    return run_check(kind, function if callable(function) else os.fspath(function), parsed)


def run_check(kind: type[Operator], kernel: Kernel, options: CheckOptions, progress: Progress = no_progress) -> Report:
    with file_errors("kernel"):
        folder = Path(kernel) if isinstance(kernel, str) and Path(kernel).is_dir() else None
        destinations, saved = _destinations(options, folder)
        if folder:
            read = files.folder_reader(folder)
            manifest = files.read_manifest(kind, read, options.for_cases())
            destinations.protect([*files.in_any_case(folder, files.MANIFEST), *files.tensor_files(folder)])
            outcomes = files.grade_files(manifest, read, progress)
            report = Report(make_report(outcomes, options, from_files=True))
        else:
            runner = FunctionRunner(kind, kernel, options.arrays, options.timeout, destinations)
            outcomes = runner.run(options.for_cases(), progress)
            report = Report(make_report(outcomes, options, from_files=False))
            _look_for_state(report, outcomes, runner)
        report.notes = list(notes(outcomes))

        results: dict[Path, Contents] = {}
        if saved and (failing := [each.case for each in outcomes if each.failed]):
            # A control is the same case without its calling convention. If it passes, the convention is the cause.
            names = {each.name for case in failing for each in (case, case.control) if each}
            kept = [each for each in outcomes if each.case.name in names]
            results[saved.path] = saved.contents([each.case for each in kept], files.failure_files(kept))
        if options.report and is_page(options.report):
            results[options.report] = check_page(kind.operator, report)
        elif options.report:
            results[options.report] = json.dumps(report, indent=2).encode() + b"\n"
        if options.junit:
            results[options.junit] = to_junit(report, outcomes, options.strict)
        publish(results)
    return report


def write_cases(kind: type[Operator], folder: Path, options: ExportOptions) -> tuple[int, int]:
    """Writes the cases' inputs and their manifest. Returns the number of cases, and the number of bytes."""
    cases = files.cases_for_files(kind, options)
    with file_errors("output"):
        target = CasesFolder("output", folder, options.force)
        sizes: list[int] = []

        def counted() -> Iterator[tuple[str, bytes]]:
            for name, contents in files.case_files(cases, options.raw):
                sizes.append(len(contents))
                yield name, contents

        publish({folder: target.contents(cases, counted())})
    return len(cases), sum(sizes)


def _destinations(options: CheckOptions, checked: Path | None) -> tuple[Destinations, CasesFolder | None]:
    destinations, saved = Destinations(), None
    if options.save:
        if checked and options.save.resolve() == checked.resolve():
            message = f"{option('save')} must be another folder than the one that is checked"
            raise Invalid.at("save", "would_overwrite", message)
        saved = CasesFolder("save", options.save, options.force)
        for path in {options.save, options.save / files.MANIFEST}:
            destinations.add("save", path)
    for field, file in (("report", options.report), ("junit", options.junit)):
        if file:
            destinations.add_file(field, file, make_folder=True, may_be_stream=True)
    return destinations, saved


def _look_for_state(report: Report, outcomes: list[CaseOutcome], runner: FunctionRunner) -> None:
    """If no hint explains a failure, and `--case` would not reproduce it, adds that to the summary."""
    if report.verdict == "wrong" and not report.hints:
        case = next(each.case for each in outcomes if each.case.name == report.failures[0]["name"])
        if case is not outcomes[0].case and runner.passes_alone(case):
            report["summary"] += (
                f" The case {case.name} passes when run alone, so the kernel keeps state between calls, or has a race."
            )
