"""Merges the metrics of all workers, so that a scrape describes the whole server whichever worker answers it."""

from collections.abc import Callable, Iterable
from operator import add

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.samples import Sample

_START_TIME = "process_start_time_seconds"
_NOT_SUMMED: dict[str, Callable[[float, float], float]] = {
    "normserve_memory_budget_bytes": max,
    "normserve_store_up": min,
    "normserve_device_up": min,
    _START_TIME: min,
    # The limit on open files applies to each process, so this pair shows the worker that is nearest to it.
    "process_max_fds": min,
    "process_open_fds": max,
}
"""How to combine the metrics for which a sum would be wrong."""


def merge(families: Iterable[Metric]) -> list[Metric]:
    """Combine the samples that have the same name and labels."""
    merged: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for family in families:
        _, samples = merged.setdefault(family.name, (Metric(family.name, family.documentation, family.type), {}))
        combine = _NOT_SUMMED.get(family.name, add)
        for sample in family.samples:
            known = samples.get(key := (sample.name, *sample.labels.items()))
            samples[key] = known._replace(value=combine(known.value, sample.value)) if known else sample
    for family, samples in merged.values():
        family.samples = list(samples.values())
    return [family for family, _ in merged.values()]


class MergedMetrics:
    """The supervisor's record of the workers' metrics."""

    def __init__(self) -> None:
        self.latest: dict[int, list[Metric]] = {}
        """The last report of each running worker, by the worker's index."""
        self._from_dead_workers: list[Metric] = []
        self._deaths = 0

    def retire(self, index: int) -> None:
        """Keep a dead worker's counters and start time, or a monitor would conclude that the server had restarted."""
        kept = [family for family in self.latest.pop(index, []) if family.type != "gauge" or family.name == _START_TIME]
        self._from_dead_workers = merge([*self._from_dead_workers, *kept])
        self._deaths += 1

    def collect(self, ready_workers: int) -> list[Metric]:
        return [
            *merge(family for families in (*self.latest.values(), self._from_dead_workers) for family in families),
            GaugeMetricFamily(
                "normserve_workers_ready", "Worker processes that are ready for requests.", ready_workers
            ),
            CounterMetricFamily("normserve_worker_deaths", "Worker processes that have ended.", self._deaths),
        ]
