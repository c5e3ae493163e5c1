import sys

import pytest

from normserve.runtime.shared_counters import SharedCounters

SMALL, LARGE = 4096, 2**24


@pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")
@pytest.mark.parametrize(
    ("others", "share"),
    [((0, 0, 0), 16), ((SMALL, SMALL, 0), 14), ((LARGE, 0, 0), 8), ((LARGE, SMALL, LARGE), 5), ((LARGE,) * 20, 1)],
)
def test_a_large_job_gets_the_threads_that_other_workers_leave(others, share):
    counters = SharedCounters.create(1 + len(others))
    counters.reserved[0] = LARGE
    for index, nbytes in enumerate(others, 1):
        SharedCounters(counters.descriptors, index).reserved[index] = nbytes
    assert counters.thread_share(16) == share
