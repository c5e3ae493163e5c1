"""What jobs have cost on a device, transfers included."""

import time
from collections import deque

from cachetools import LRUCache

from normserve.runtime.schedule import Schedule

_TRUSTED_FROM = 3
_STALE_SECONDS = 120


class Costs:
    """A kind of job that was not measured lately is taken to cost the device's floor.

    That is hopeful on purpose: a device is tried exactly when it could win, and kept only if it does.
    """

    def __init__(self, fixed: float = 0, per_byte: float = 0) -> None:
        self.fixed, self.per_byte = fixed, per_byte
        self._rates: LRUCache[int, deque[tuple[float, float]]] = LRUCache(1024)

    def record(self, schedule: Schedule, seconds: float) -> None:
        if schedule.work:
            samples = self._rates.setdefault(schedule.kind, deque(maxlen=5))
            samples.append((time.monotonic(), seconds / schedule.work))

    def estimate(self, schedule: Schedule) -> float:
        since = time.monotonic() - _STALE_SECONDS
        rates = [rate for when, rate in self._rates.get(schedule.kind, ()) if when > since]
        if len(rates) >= _TRUSTED_FROM:
            # Noise only ever adds time.
            return min(rates) * schedule.work
        return self.fixed + self.per_byte * (schedule.upload_bytes + schedule.download_bytes)
