"""Workers beside one worker, and beside as many separate servers: python -m benchmarks.workers [N]

The clients are N processes on the same machine, so by default N is three eighths of the processors.
"""

import argparse
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from itertools import repeat

from benchmarks.http_client import Client, check, configure, output, run_npy, tensor
from benchmarks.http_rates import streams, wrk
from benchmarks.timing import print_table
from normserve.runtime.host import usable_processors
from tests.servers import Server

ROUNDS = 5


def main():
    processors = usable_processors()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=max(2, processors * 3 // 8), metavar="N")
    count = parser.parse_args().count
    with ExitStack() as stack:

        def start(*flags):
            configure(server := stack.enter_context(Server(*flags)))
            return server.port

        contenders = {
            "One worker": [start()] * count,
            f"{count} workers": [start("--workers", count)] * count,
            f"{count} servers": [start("--threads", max(1, processors // count)) for _ in range(count)],
        }
        clients = stack.enter_context(ProcessPoolExecutor(count))

        def row(label, x, drive, connections):
            request = run_npy(x)
            for port in {port for ports in contenders.values() for port in ports}:
                with closing(Client(port)) as client:
                    check(x, output(client(request)[1], x))
            rounds = [
                [sum(clients.map(drive, ports, repeat(request), repeat(connections))) for ports in contenders.values()]
                for _ in range(ROUNDS)
            ]
            one, workers, servers = map(statistics.median, zip(*rounds, strict=True))
            return [label, count * connections, one, workers, servers, workers / one, workers / servers]

        cases = [("4 KB", tensor(1, 4), wrk, 8)] if shutil.which("wrk") else []
        cases.append(("3.2 MB", tensor(1, 112), streams, 2))
        header = ["Tensor", "Connections", *contenders, "Workers ÷ one", "Workers ÷ servers"]
        print_table(f"Requests a second, on {processors} processors", header, (row(*case) for case in cases))


if __name__ == "__main__":
    main()
