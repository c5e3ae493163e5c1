import asyncio
from types import SimpleNamespace

import pytest

from normserve.engine import admission
from normserve.errors import Busy
from normserve.runtime.memory import Memory, Reservation

LARGE = 2**24


def test_a_buffer_that_outlives_its_request_keeps_the_next_one_out(monkeypatch):
    monkeypatch.setattr(admission, "_WAIT_SECONDS", 0.01)
    memory = Memory(LARGE * 3 // 2)
    context = SimpleNamespace(reservation=Reservation(memory))

    def admit():
        asyncio.run(admission.Admission(memory).admit(context, "run", LARGE))

    reply = memory.lease(LARGE)
    with pytest.raises(Busy):
        admit()
    del reply
    admit()
    assert memory.reserved == LARGE
