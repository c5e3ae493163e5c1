import numpy as np
import pytest

from normserve.check import function, worker


class SameProcess:
    """Stands in for the child process, whose start takes longer than most checks."""

    closed = False

    def __init__(self, kernel, arrays):
        self.kernel, self.arrays = kernel, arrays
        self.answer = "loaded", (worker.parameters_of(kernel), set())

    def send(self, message):
        with np.errstate(all="ignore"):
            self.answer = set() if message is None else worker.call(self.kernel, self.arrays, message)

    def receive(self, seconds):
        return self.answer

    def close(self):
        pass


@pytest.fixture
def same_process(monkeypatch):
    monkeypatch.setattr(function, "start_worker", SameProcess)
