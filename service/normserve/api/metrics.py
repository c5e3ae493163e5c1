"""Collects the Prometheus metrics of one process.

Label values come only from route templates and device names. Text from a request never becomes a label, so a client
cannot create new series.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from types import SimpleNamespace

import numpy as np
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from normserve.engine.lifecycle import Engine

_BUCKET_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BUCKET_LABELS = [*(str(float(bound)) for bound in _BUCKET_SECONDS), "+Inf"]
_PENDING_RECORDS = 1024


def exposition(families: list[Metric]) -> bytes:
    """The metrics in Prometheus's text format."""
    return generate_latest(SimpleNamespace(collect=lambda: families))


class _Durations:
    """A histogram of durations in seconds."""

    def __init__(self) -> None:
        self.counts, self.total = np.zeros(len(_BUCKET_LABELS), np.int64), 0.0

    def add(self, seconds: Sequence[float]) -> None:
        self.counts += np.bincount(np.searchsorted(_BUCKET_SECONDS, seconds), minlength=len(_BUCKET_LABELS))
        self.total += sum(seconds)

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> None:
        family.add_metric(labels, list(zip(_BUCKET_LABELS, accumulate(self.counts.tolist()), strict=True)), self.total)


class Metrics:
    """The metrics of one process. They are plain numbers, which is safe because only the event loop updates them.

    prometheus_client's own counters take a lock, which cost a tenth of the time of a small run. For the same reason, a
    request only appends its times to a list. The lists are added to the histograms when they are long, and at a scrape.
    """

    def __init__(self, engine: Engine, in_flight: Callable[[], int]) -> None:
        self._engine, self._in_flight = engine, in_flight
        self._requests: Counter[tuple[str, str, int]] = Counter()
        self._run_bytes: Counter[str] = Counter()
        self._latency: defaultdict[str, _Durations] = defaultdict(_Durations)
        self._stages: defaultdict[tuple[str, str], _Durations] = defaultdict(_Durations)
        self._pending_requests: defaultdict[tuple[str, str, int], list[float]] = defaultdict(list)
        self._pending_runs: defaultdict[str, list[Mapping[str, float]]] = defaultdict(list)
        self._process = ProcessCollector(registry=None)

    def record_request(self, route: str, method: str, status: int, seconds: float) -> None:
        pending = self._pending_requests[route, method if method in ("GET", "POST", "DELETE") else "other", status]
        pending.append(seconds)
        if len(pending) >= _PENDING_RECORDS:
            self._add_pending()

    def record_run(self, device: str, nbytes: int, seconds: Mapping[str, float]) -> None:
        """Records a run. The pending runs need no limit of their own, because `record_request` flushes them too."""
        self._run_bytes[device] += nbytes
        self._pending_runs[device].append(seconds)

    def _add_pending(self) -> None:
        for (route, method, status), durations in self._pending_requests.items():
            self._requests[route, method, status] += len(durations)
            self._latency[route].add(durations)
        for device, runs in self._pending_runs.items():
            for stage in runs[0]:
                self._stages[device, stage].add(list(map(itemgetter(stage), runs)))
        self._pending_requests.clear()
        self._pending_runs.clear()

    def collect(self) -> Iterator[Metric]:
        self._add_pending()
        yield from self._process.collect()
        yield from self._traffic()
        yield from self._state()

    def _traffic(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("normserve_requests", "Requests answered.", labels=["route", "method", "status"])
        for (route, method, status), count in self._requests.items():
            requests.add_metric([route, method, str(status)], count)
        latency = HistogramMetricFamily(
            "normserve_request_seconds",
            "Time from the first byte of a request to the last of its reply.",
            labels=["route"],
        )
        for route, durations in self._latency.items():
            durations.add_to(latency, route)
        stages = HistogramMetricFamily(
            "normserve_stage_seconds", "Time in each stage of a run.", labels=["device", "stage"]
        )
        for labels, durations in self._stages.items():
            durations.add_to(stages, *labels)
        data = CounterMetricFamily("normserve_run_bytes", "Tensor bytes given to runs.", labels=["device"])
        for device, nbytes in self._run_bytes.items():
            data.add_metric([device], nbytes)
        yield from (requests, latency, stages, data)

    def _state(self) -> Iterator[Metric]:
        memory, plans = self._engine.memory, self._engine.registry
        memory.tidy()
        for name, about, value in (
            ("in_flight_requests", "Requests being served, including this scrape.", self._in_flight()),
            ("memory_budget_bytes", "The memory budget.", memory.budget),
            ("memory_reserved_bytes", "The part of the memory budget that requests and plans hold.", memory.reserved),
            ("memory_leased_bytes", "Large buffers in use.", memory.leased),
            ("memory_pooled_bytes", "Idle buffers kept for reuse.", memory.pooled),
            ("plan_cache_plans", "Plans in the cache.", len(plans.cache)),
            ("plan_cache_bytes", "The size of the plans in the cache.", plans.cache.currsize),
            ("store_up", "Whether the last use of the plan store worked.", plans.store_up),
        ):
            yield GaugeMetricFamily(f"normserve_{name}", about, value)
        host = GaugeMetricFamily(
            "normserve_host_jobs", "Jobs queued or running on the host's helper threads.", labels=["lane"]
        )
        for executor in self._engine.threads.executors:
            host.add_metric([executor.name], executor.jobs)
        up = GaugeMetricFamily("normserve_device_up", "Whether the device can run jobs.", labels=["device"])
        faults = CounterMetricFamily(
            "normserve_device_faults", "Device faults and failed health checks.", labels=["device"]
        )
        jobs = GaugeMetricFamily("normserve_queue_jobs", "Jobs queued or running.", labels=["device"])
        queued = GaugeMetricFamily(
            "normserve_queue_bytes", "The size of the jobs queued or running.", labels=["device"]
        )
        kernels = GaugeMetricFamily(
            "normserve_kernel_cache_kernels", "Compiled kernels in the cache.", labels=["device"]
        )
        for device in self._engine.pool.devices:
            session, label = device.session, [device.name]
            up.add_metric(label, session is not None)
            faults.add_metric(label, device.faults)
            jobs.add_metric(label, session.runner.jobs if session else 0)
            queued.add_metric(label, session.runner.nbytes if session else 0)
            kernels.add_metric(label, len(session.launches) if session else 0)
        yield from (host, up, faults, jobs, queued, kernels)
