import numpy as np
import pytest

from normserve.check import function, worker


class SameProcess:
    """Stands in for the child process, whose start takes longer than most checks."""

    greeting, closed = None, False

    def __init__(self, kernel, arrays):
        self.kernel, self.arrays = kernel, arrays

    def ask(self, message, seconds):
        if message is self.greeting:
            return "loaded", worker.parameters_of(self.kernel)
        with np.errstate(all="ignore"):
            return worker.call(self.kernel, self.arrays, *message)

    def close(self):
        pass


@pytest.fixture
def same_process(monkeypatch):
    monkeypatch.setattr(function, "Child", SameProcess)
