"""What a device must do before it serves: give known answers, and show what a job costs on it."""

import statistics
from time import perf_counter
from typing import Any

import numpy as np

from normserve.backends.base import DeviceFault
from normserve.codecs.limits import TensorLimits
from normserve.graph.build import build_operator
from normserve.graph.reference import verify
from normserve.operators import OPERATORS
from normserve.runtime.devices.execution import Job
from normserve.runtime.devices.session import Session
from normserve.runtime.plan import Plan

_SHAPE = [2, 6, 9, 11]
_BATCH_NORM = {"mean": [0.5, -1, 2, 0, 1, -3], "var": [4, 0.25, 1, 2, 3, 9], "epsilon": 1e-5, "activation": "relu"}
_ONE_OF_EACH_FAMILY: list[tuple[str, str, dict[str, Any]]] = [
    ("batch_normalization", "NCHW", _BATCH_NORM),
    ("local_response_normalization", "NCHW", {"size": 5, "alpha": 2, "beta": 0.75}),
    ("layer_normalization", "NCHW", {"epsilon": 1e-5, "gamma": list(range(11))}),
]
_ALSO_USUAL: list[tuple[str, str, dict[str, Any]]] = [
    ("batch_normalization", "NCHW", {**_BATCH_NORM, "activation": None}),
    ("batch_normalization", "NHWC", {"mean": [0] * 11, "var": [1] * 11, "epsilon": 1e-5, "activation": "relu"}),
]


def _job(operator: str, layout: str, request: dict[str, Any], x: np.ndarray, *, keep_all: bool) -> Job:
    body = {"input": {"shape": list(x.shape), "layout": layout}, **request}
    plan = Plan(build_operator(OPERATORS[operator], body, TensorLimits()).graph, "auto")
    return Job(plan, plan.schedule({"input": x}, keep_all=keep_all), {"input": x})


def check_answers(session: Session) -> None:
    """On the device that `auto` usually picks, this also warms the usual kernels."""
    x = np.sin(np.arange(np.prod(_SHAPE), dtype=np.float32)).reshape(_SHAPE) * 4
    for operator, layout, request in _ONE_OF_EACH_FAMILY + (_ALSO_USUAL if session.shares_memory else []):
        job = _job(operator, layout, request, x, keep_all=True)
        values = session.run(job, session.compile(job.schedule)).values
        error, passed = verify(job.schedule.asked, job.schedule.graph, values)
        if not passed:
            raise DeviceFault(f"it failed its known-answer check: {operator} is off by {error:.3g}")


def measure_floor(session: Session) -> tuple[float, float]:
    """The seconds that the cheapest job takes: a fixed part, and a part for each byte that it reads and writes."""

    def seconds(batch: int) -> tuple[float, int]:
        job = _job(*_ONE_OF_EACH_FAMILY[0], np.ones([batch, *_SHAPE[1:]], np.float32), keep_all=False)
        launches, times = session.compile(job.schedule), []
        for _ in range(5):
            start = perf_counter()
            session.run(job, launches)
            times.append(perf_counter() - start)
        return statistics.median(times), job.schedule.upload_bytes + job.schedule.download_bytes

    (fixed, _), (large, nbytes) = seconds(2), seconds(2048)
    return fixed, max(large - fixed, 0) / nbytes
