"""One check from start to end: run or read the results, diagnose them, and write what was asked for."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from normserve.check import files
from normserve.check.cases import make_cases
from normserve.check.child import Kernel
from normserve.check.function import TIMEOUT, FunctionRunner
from normserve.check.options import Options, operator_named, settable
from normserve.check.outcome import CaseOutcome
from normserve.check.report import Report, make_report, to_junit, untested
from normserve.errors import Invalid, quoted

FilePath = str | os.PathLike[str]


def check(
    operator: str,
    function: Kernel | FilePath,
    *,
    arrays: str = "numpy",
    timeout: float = TIMEOUT,
    save: FilePath | None = None,
    report: FilePath | None = None,
    junit: FilePath | None = None,
    strict: bool = False,
    progress: Callable[[str, int, int], None] = lambda *_: None,
    **options: Any,
) -> Report:
    """Tests a kernel and returns the report. Raises `Invalid` if it cannot run, or if no case ran.

    `function` is a function, its name as `FILE.py:NAME` or `module:NAME`, or a folder of cases with their results.
    The keywords are the flags of `normserve check`. An attribute may be given by its own name, as `epsilon=1e-6`.
    """
    kind = operator_named(operator)
    attributes = {name: options.pop(name) for name in settable(kind) if name in options}
    parsed = Options.parse(options)
    if attributes:
        parsed = Options.parse(options | {"set": parsed.settings | attributes})

    with _file_errors():
        if not callable(function) and Path(function).is_dir():
            if save and Path(save).resolve() == Path(function).resolve():
                raise Invalid.at("save", "would_overwrite", "save must be another folder than the one that is checked")
            read = files.folder_reader(Path(function))
            outcomes = files.grade_files(files.read_manifest(kind, read, parsed), read, progress)
            result = Report(make_report(outcomes))
        else:
            runner = FunctionRunner(kind, function if callable(function) else os.fspath(function), arrays, timeout)
            outcomes = runner.run(parsed, progress)
            result = Report(make_report(outcomes))
            _look_for_state(result, outcomes, runner)
        result.untested = list(untested(outcomes))
        if save:
            files.save_failures(Path(save), outcomes)
        if report:
            _write(Path(report), json.dumps(result, indent=2).encode() + b"\n")
        if junit:
            _write(Path(junit), to_junit(result, outcomes, strict))
    return result


def write_cases(operator: str, folder: Path, options: Options, raw: bool) -> tuple[int, int]:
    """Returns how many cases, and how many bytes."""
    cases = make_cases(operator_named(operator), options)
    with _file_errors():
        return len(cases), files.write_folder(folder, cases, raw)


def _look_for_state(report: Report, outcomes: list[CaseOutcome], runner: FunctionRunner) -> None:
    """Where nothing else explains a failure, says so if `--case` would not reproduce it."""
    if report.verdict == "wrong" and not report.hints:
        case = next(each.case for each in outcomes if each.case.name == report.failures[0]["name"])
        if case is not outcomes[0].case and runner.passes_alone(case):
            report["summary"] += (
                f" The case {case.name} passes when run alone, so the kernel keeps state between calls, or has a race."
            )


def _write(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Invalid(f"{quoted(error.filename, 200)}: {error.strerror}" if error.filename else str(error)) from error
