"""Two ways to keep a server busy. Each gives the requests that it answered in a second."""

import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.http_client import Client


def wrk(port, request, connections, seconds=1):
    """For small requests, which Python could not send fast enough."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "message").write_bytes(request.message)
        script = 'local message = io.open("message", "rb"):read("*a")\nfunction request() return message end'
        Path(folder, "send.lua").write_text(script)
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", "send.lua", f"http://127.0.0.1:{port}"]
        report = subprocess.check_output(command, cwd=folder, text=True)
    assert not re.search("Non-2xx|Socket errors", report), report
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])


def streams(port, request, connections, seconds=1.5):
    """For large requests, whose replies wrk would read 8 KiB at a time."""

    def stream(_):
        count = 0
        with closing(Client(port)) as client:
            while time.perf_counter() < start + seconds:
                assert client(request)[0] == 200
                count += 1
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(connections) as pool:
        return sum(pool.map(stream, range(connections))) / (time.perf_counter() - start)
