"""Before a device takes requests, a whole job on it is checked against the reference, and its overhead is measured."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np

from normserve.backends.base import CompileError, DeviceFault
from normserve.graph.model import Graph, Node
from normserve.graph.reference import verify
from normserve.operators import OPERATORS
from normserve.runtime.devices.execution import Job
from normserve.runtime.devices.session import Session
from normserve.runtime.plan import Plan
from normserve.tensors import Descriptor, Layout


@dataclass(frozen=True)
class _Case:
    operator: str
    attributes: Mapping[str, Any]
    constants: Mapping[str, Sequence[float]] = field(default_factory=dict)
    layout: Layout = Layout.NCHW

    def job(self, x: np.ndarray, *, keep_all: bool) -> Job:
        constants = {slot: np.array(values, np.float32) for slot, values in self.constants.items()}
        sources = {slot: Descriptor.of(array, self.layout) for slot, array in {"input": x, **constants}.items()}
        operator = OPERATORS[self.operator].model_validate(self.attributes)
        node = Node(self.operator, operator, {slot: slot for slot in sources}, {"output": "output"})
        plan = Plan(Graph(sources, constants, (node,), node.outputs), "auto")
        return Job(plan, plan.schedule({"input": x}, keep_all=keep_all), {"input": x})

    def check(self, session: Session) -> None:
        x = np.sin(np.arange(np.prod(_SHAPE), dtype=np.float32)).reshape(_SHAPE) * 4
        job = self.job(x, keep_all=True)
        values = session.run(job, session.compile(job.schedule)).values
        error, passed = verify(job.schedule.asked, job.schedule.graph, values)
        if not passed:
            raise DeviceFault(f"it failed its known-answer check: {self.operator} is off by {error:.3g}")


_SHAPE = [2, 6, 9, 11]
_BATCH_NORM = _Case(
    "batch_normalization",
    {"epsilon": 1e-5, "activation": "relu"},
    {"mean": [0.5, -1, 2, 0, 1, -3], "var": [4, 0.25, 1, 2, 3, 9]},
)
_ONE_OF_EACH_FAMILY = [
    _BATCH_NORM,
    _Case("local_response_normalization", {"size": 5, "alpha": 2, "beta": 0.75}),
    _Case("layer_normalization", {"epsilon": 1e-5}, {"gamma": range(11)}),
]
_ALSO_USUAL = [
    replace(_BATCH_NORM, attributes={"epsilon": 1e-5}),
    replace(_BATCH_NORM, constants={"mean": [0] * 11, "var": [1] * 11}, layout=Layout.NHWC),
]


def check_answers(session: Session) -> None:
    """Raises `DeviceFault` if a whole job, transfers included, gives a wrong result, or if no case can run at all.

    One passing case is enough for a GPU driver, because the session checks each program on known answers at its first
    use. The CPU runs every case. That also compiles the most common kernels in advance, on the device that `auto`
    usually picks.
    """
    cases = _ONE_OF_EACH_FAMILY + (_ALSO_USUAL if session.device.is_host else [])
    refusals = []
    for case in cases:
        try:
            case.check(session)
        # The session now refuses that kernel structure, but other structures may still work.
        except CompileError as error:
            refusals.append(str(error))
        else:
            if not session.device.is_host:
                return
    if len(refusals) == len(cases):
        raise DeviceFault(f"none of the self-test's kernels works: {refusals[0]}")


def measure_least_cost(session: Session) -> tuple[float, float]:
    """Times the cheapest kind of job. Returns its fixed cost in seconds, and its seconds per byte read or written."""

    def seconds(batch: int) -> tuple[float, int]:
        job = _BATCH_NORM.job(np.ones([batch, *_SHAPE[1:]], np.float32), keep_all=False)
        launches, times = session.compile(job.schedule), []
        for _ in range(5):
            start = perf_counter()
            session.run(job, launches)
            times.append(perf_counter() - start)
        return statistics.median(times), job.schedule.upload_bytes + job.schedule.download_bytes

    (fixed, _), (large, nbytes) = seconds(2), seconds(2048)
    return fixed, max(large - fixed, 0) / nbytes
