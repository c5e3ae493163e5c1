"""Estimates of how long a job takes on one device, transfers included."""

import threading
import time
from collections import deque

from normserve.interrupt_safe import put_bounded
from normserve.runtime.schedule import Schedule

_MIN_SAMPLES = 3
_MAX_COST_CLASSES = 1024
_STALE_SECONDS = 120


class Costs:
    """Learns a device's speed from its recent runs, separately for each cost class of schedules.

    A class with too few recent runs is estimated at the device's best case, `fixed + per_byte · bytes`. That is
    optimistic on purpose: a device gets tried whenever it could be the fastest, and keeps getting jobs only if it is.
    """

    def __init__(self, fixed: float = 0, per_byte: float = 0) -> None:
        self.fixed, self.per_byte = fixed, per_byte
        self.unfinished: dict[object, float] = {}
        """The estimated seconds of each job that is queued or running on the device."""
        self._samples: dict[int, deque[tuple[float, float]]] = {}
        """For each cost class, the latest runs: when each ended, and its seconds per unit of work."""
        self._lock = threading.Lock()

    @property
    def backlog(self) -> float:
        """The estimated seconds until the device has finished the jobs that it has now."""
        return sum(self.unfinished.values())

    def record(self, schedule: Schedule, seconds: float) -> None:
        if schedule.work:
            with self._lock:
                if (samples := self._samples.get(schedule.cost_class)) is None:
                    samples = deque(maxlen=5)
                    put_bounded(self._samples, schedule.cost_class, samples, _MAX_COST_CLASSES)
                samples.append((time.monotonic(), seconds / schedule.work))

    def measured(self, schedule: Schedule) -> float | None:
        """The seconds that the schedule takes, judging by recent runs of its cost class. None if there are too few."""
        since = time.monotonic() - _STALE_SECONDS
        with self._lock:
            rates = [rate for when, rate in self._samples.get(schedule.cost_class, ()) if when > since]
        # The minimum, since noise only ever adds time.
        return min(rates) * schedule.work if len(rates) >= _MIN_SAMPLES else None

    def estimate(self, schedule: Schedule) -> float:
        if (seconds := self.measured(schedule)) is not None:
            return seconds
        return self.fixed + self.per_byte * (schedule.upload_bytes + schedule.download_bytes)
