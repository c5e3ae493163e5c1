"""The state that the engine keeps for one request: its deadline and its share of the memory budget."""

import time

from normserve.errors import DeadlinePassed
from normserve.runtime.memory import Memory, Reservation


def deadline_passed(seconds: float) -> DeadlinePassed:
    return DeadlinePassed(f"The request passed its deadline of {seconds:g} s; split the batch")


class Context:
    """A request's deadline and its share of the memory budget. Hold `reservation` in a `with` block while it runs."""

    def __init__(self, memory: Memory, seconds: float, began: float | None = None) -> None:
        self.reservation = Reservation(memory)
        self.reserve = self.reservation.grow
        self.began, self.seconds = began or time.monotonic(), seconds
        self.ended = False
        """Set when nobody waits for the result any more, so that long work on a thread can stop."""
        self._temporary_bytes = 0

    @property
    def deadline(self) -> float:
        """The time at which the request expires, as a value of `time.monotonic`."""
        return self.began + self.seconds

    def stop_if_late(self) -> None:
        """Raises `DeadlinePassed` if nobody is waiting for the result any more.

        Long work on a thread calls this regularly, because a thread cannot be cancelled.
        """
        if self.ended or time.monotonic() > self.deadline:
            raise deadline_passed(self.seconds)

    def reserve_temporary(self, nbytes: int) -> None:
        """Reserves memory for objects that are freed before `release_temporaries`, such as the lists of parsed JSON."""
        self.reserve(nbytes)
        self._temporary_bytes += nbytes

    def release_temporaries(self) -> None:
        """Marks the temporary memory as unused.

        The request keeps those bytes reserved, so that writing its reply can use them without being refused.
        """
        self.reservation.reuse(self._temporary_bytes)
        self._temporary_bytes = 0
