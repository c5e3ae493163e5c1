"""The server's side of `check`: it writes test cases to a zip, and grades a zip of results. No caller's code runs."""

import numpy as np

from normserve import messages
from normserve.check import files, memory
from normserve.check.cases import Case
from normserve.check.options import CheckOptions, ExportOptions
from normserve.check.report import make_report
from normserve.engine.context import Context
from normserve.engine.threads import HostThreads
from normserve.errors import TooLarge
from normserve.operators.base import Operator
from normserve.runtime import estimates

_WORK_BYTES = 2**23
"""The nominal size of writing or grading a zip, which sets the job's place in the executor's queue.

Either job takes about as long as comparing this many elements.
"""


async def zip_cases(threads: HostThreads, context: Context, kind: type[Operator], options: ExportOptions) -> np.ndarray:
    def work() -> np.ndarray:
        cases = files.cases_for_files(kind, options)
        _reserve(context, estimates.cases_bytes(_sizes(cases), options.dtype.itemsize))
        return np.frombuffer(files.write_zip(cases, options.raw, context.stop_if_late).getbuffer(), np.uint8)

    return await threads.run_on(threads.references, context, work, _WORK_BYTES)


async def grade_zip(
    threads: HostThreads, context: Context, kind: type[Operator], options: CheckOptions, body: np.ndarray
) -> messages.CheckReport:
    def work() -> messages.CheckReport:
        context.reserve(body.size + estimates.header_bytes(min(1024 * body.size, files.MAX_MANIFEST_BYTES)))
        read = files.zip_reader(body.tobytes())
        manifest = files.read_manifest(kind, read, options.for_cases())
        for_grading = memory.peak_bytes(manifest.cases)
        _reserve(context, for_grading + estimates.NODE_BYTES * len(manifest.cases))
        outcomes = files.grade_files(manifest, read, lambda *_: context.stop_if_late())

        def reserve(regraded: list[Case]) -> None:
            _reserve(context, memory.peak_bytes(manifest.cases, regraded) - for_grading)

        return make_report(outcomes, options, from_files=True, checkpoint=context.stop_if_late, reserve=reserve)

    return await threads.run_on(threads.references, context, work, _WORK_BYTES)


def _sizes(cases: list[Case]) -> list[int]:
    return [case.elements for case in cases]


def _reserve(context: Context, nbytes: int) -> None:
    try:
        context.reserve(nbytes)
    except TooLarge as error:
        raise TooLarge(f"{error.detail}; ask for smaller cases with max_elements") from None
