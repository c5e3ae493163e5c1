import asyncio
from types import SimpleNamespace

import pytest

from normserve.api.logs import RequestLog


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_burst_of_long_lines_is_written_in_order_and_in_pieces_that_a_pipe_keeps_whole(monkeypatch, log_format):
    async def burst():
        log = RequestLog(log_format)
        for index in range(50):
            log.add("INFO", f"id-{index:0>120}", "GET", "%7C" * 256, 404, 1, None)
        await asyncio.sleep(0)

    writes = []
    monkeypatch.setattr("sys.stderr", SimpleNamespace(write=writes.append))
    asyncio.run(burst())
    assert all(len(text) <= 4096 and text.endswith("\n") for text in writes)
    lines = "".join(writes).splitlines()
    assert [f"id-{index:0>120}" in line for index, line in enumerate(lines)] == [True] * 50
