"""Estimates of how long a job takes on one device, transfers included."""

import threading
import time
from collections import deque

from cachetools import LRUCache

from normserve.runtime.schedule import Schedule

_MIN_SAMPLES = 3
_STALE_SECONDS = 120


class Costs:
    """A cost class with too few recent samples is estimated at the device's least cost, `fixed + per_byte · bytes`.

    That estimate is optimistic on purpose: a device is tried exactly when it could win, and kept only if it does.
    """

    def __init__(self, fixed: float = 0, per_byte: float = 0) -> None:
        self.fixed, self.per_byte = fixed, per_byte
        self.backlog = 0.0
        """The estimated seconds of the device's unfinished jobs."""
        self._samples: LRUCache[int, deque[tuple[float, float]]] = LRUCache(1024)
        """By a schedule's cost class: when a run ended, and its seconds per unit of work."""
        self._lock = threading.Lock()

    def record(self, schedule: Schedule, seconds: float) -> None:
        if schedule.work:
            with self._lock:
                samples = self._samples.setdefault(schedule.cost_class, deque(maxlen=5))
                samples.append((time.monotonic(), seconds / schedule.work))

    def estimate(self, schedule: Schedule) -> float:
        since = time.monotonic() - _STALE_SECONDS
        with self._lock:
            rates = [rate for when, rate in self._samples.get(schedule.cost_class, ()) if when > since]
        if len(rates) >= _MIN_SAMPLES:
            return min(rates) * schedule.work  # the minimum, since noise only ever adds time
        return self.fixed + self.per_byte * (schedule.upload_bytes + schedule.download_bytes)

    def add_backlog(self, seconds: float) -> None:
        with self._lock:
            self.backlog = max(0.0, self.backlog + seconds)
