"""A request's time beside a bare socket echo and other model servers: python -m benchmarks.http [SECTION ...]

All run batch norm and ReLU on float32, over loopback, with the client on the same machine. The peers run ONNX Runtime.
normserve has its default settings, so it logs each request and keeps metrics; Triton does neither.
"""

import argparse
import shutil
import signal
import statistics
import sys
import time
from functools import partial

from benchmarks import http_libraries, http_peers
from benchmarks.arguments import chosen, parse
from benchmarks.http_client import (
    MIB,
    Client,
    check,
    configure,
    infer,
    output,
    peak_resident,
    resident,
    run_json,
    run_npy,
    tensor,
)
from benchmarks.http_rates import streams, wrk
from benchmarks.timing import interleave, print_table
from tests.servers import Server

V1, V2 = "normserve /v1", "normserve /v2"
CONTENDERS = [V1, V2, "echo", *http_peers.PEERS]


def ratio(times, top, bottom):
    return times[top] / times[bottom] if top in times and bottom in times else None


def requests(ports, x, *, binary, without=()):
    """MLServer has no binary tensors."""
    shared, own = infer(x, binary=binary), (run_npy if binary else run_json)(x)
    without = [*without, *["MLServer"] * binary]
    return {name: own if name == V1 else shared for name in ports if name not in without}


def checked(name, client, request, x):
    status, body = client(request)
    assert status == 200, f"{name}: {status} {bytes(body[:300])}"
    if name == "echo":
        assert body == request.body
    else:
        check(x, output(body, x))


def race(ports, x, asked, **timing):
    clients = {name: Client(ports[name]) for name in asked}

    def check_all():
        for name, request in asked.items():
            checked(name, clients[name], request, x)

    def call(name):
        assert clients[name](asked[name])[0] == 200

    check_all()
    times = interleave({name: partial(call, name) for name in asked}, **timing)
    check_all()  # normserve answers a repeated request by a shorter way than the first.
    for client in clients.values():
        client.close()
    return times


def binary(ports):
    def rows():
        # KServe turns binary tensors into lists, and takes many seconds for the largest.
        for label, x, without, timing in (
            ("4 KB", tensor(1, 4), [], {"seconds": 3, "burst": 50}),
            ("3.2 MB", tensor(1, 112), ["KServe"], {"seconds": 3, "burst": 5}),
            ("26 MB", tensor(8, 112), ["KServe"], {"seconds": 5, "burst": 2}),
        ):
            times = race(ports, x, requests(ports, x, binary=True, without=without), **timing)
            if label == "3.2 MB" and "KServe" in ports:
                times |= race(ports, x, {"KServe": infer(x, binary=True)}, seconds=0, min_rounds=1)
            yield [label, *map(times.get, CONTENDERS), ratio(times, V2, "echo"), ratio(times, "Triton", V2)]

    print_table("Binary tensors, one connection, ms", ["Tensor", *CONTENDERS, "/v2 ÷ echo", "Triton ÷ /v2"], rows())


def clients(ports):
    """Three Python clients of one normserve. Each call takes an array and returns a new one."""
    with http_libraries.opened(ports[V1]) as libraries:

        def row(label, x, burst):
            times = interleave({name: partial(run, x) for name, run in libraries.items()}, seconds=4, burst=burst)
            for run in libraries.values():
                check(x, run(x))
            ratios = ratio(times, "tritonclient", "Client"), ratio(times, "Client", "http.client")
            return [label, *map(times.get, http_libraries.NAMES), *ratios]

        header = ["Tensor", *http_libraries.NAMES, "tritonclient ÷ Client", "Client ÷ http.client"]
        cases = ("4 KB", tensor(1, 4), 50), ("3.2 MB", tensor(1, 112), 5)
        print_table("Python clients, ms", header, (row(*case) for case in cases))


def json(ports):
    x = tensor(1, 56)
    # KServe is timed apart: it would leave the others too few rounds for a steady median.
    times = race(ports, x, requests(ports, x, binary=False, without=["KServe"]), seconds=15, burst=2)
    if "KServe" in ports:
        times |= race(ports, x, {"KServe": infer(x, binary=False)}, seconds=0, min_rounds=3)
    row = [f"{x.size:,}", *map(times.get, CONTENDERS), ratio(times, "MLServer", V2)]
    print_table("JSON, one connection, ms", ["Numbers", *CONTENDERS, "MLServer ÷ /v2"], [row])


def throughput(ports):
    """Triton uses every processor, so the like of it is `--workers auto`."""
    if shutil.which("wrk"):
        with Server("--workers", "auto") as server:
            configure(server)
            asked = requests(ports, x := tensor(1, 4), binary=True, without=["echo"])
            asked |= {"/v1, workers": asked[V1], "/v2, workers": asked[V2]}
            ports = ports | {"/v1, workers": server.port, "/v2, workers": server.port}
            race(ports, x, asked, seconds=0)
            rounds = [{name: wrk(ports[name], request, 16) for name, request in asked.items()} for _ in range(5)]
        rates = {name: statistics.median(each[name] for each in rounds) for name in asked}
        row = [*rates.values(), ratio(rates, V2, "Triton"), ratio(rates, "/v2, workers", "Triton")]
        header = [*rates, "/v2 ÷ Triton", "With workers"]
        print_table("4 KB, 16 connections, requests a second", header, [row])
    else:
        print("The rate at 16 connections is left out, because wrk is not installed", file=sys.stderr)

    rows = (
        [f"{x.nbytes / 1e6:.3g} MB", *(streams(ports[V1], run_npy(x), count) * x.nbytes / 1e9 for count in (1, 4))]
        for x in (tensor(1, 112), tensor(8, 112))
    )
    print_table("One worker, GB a second in and as much out", ["Tensor", "1 connection", "4 connections"], rows)


def scaling(ports):
    def measure(label, make, x):
        with Server() as server:
            configure(server)
            idle, request = resident(server), make(x)
            times = race({V1: server.port, "echo": ports["echo"]}, x, {V1: request, "echo": request}, seconds=1)
            size, more = len(request.body) / MIB, peak_resident(server) - idle
        return [label, size, times[V1], times[V1] / size, times["echo"] / size, more, more / size]

    cases = [("npy", run_npy, 8, 112), ("npy", run_npy, 80, 112), ("JSON", run_json, 1, 56), ("JSON", run_json, 10, 56)]
    header = ["Body", "MiB", "ms", "ms a MiB", "The echo's", "Peak memory above idle, MiB", "For each MiB"]
    print_table("Ten times the size", header, (measure(*case[:2], tensor(*case[2:])) for case in cases))


def start(ports):
    def once(backends):
        began = time.perf_counter()
        with Server(env={"NORMSERVE_BACKENDS": backends, "PYTHONDONTWRITEBYTECODE": ""}) as server:
            seconds = time.perf_counter() - began
            server.http.get("/v1/devices")  # waits for every device
            return seconds, resident(server)

    def row(label, backends):
        once(backends)  # warms the caches
        return [label, *map(statistics.median, zip(*(once(backends) for _ in range(3)), strict=True))]

    rows = (row(*case) for case in (("cpu", "cpu"), ("all that are found", "")))
    print_table("Start, with warm caches", ["Back ends", "Seconds to ready", "Idle memory, MiB"], rows)


SECTIONS = {section.__name__: section for section in (binary, clients, json, throughput, scaling, start)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=http_peers.PEERS, default=http_peers.installed())
    arguments = parse(parser, SECTIONS)
    sections = chosen(arguments, SECTIONS)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are stopped
    peers = arguments.peers if set(sections) - {"clients", "scaling", "start"} else []
    with http_peers.running(peers) as ports, Server() as server:
        configure(server)
        for name in sections:
            SECTIONS[name]({V1: server.port, V2: server.port, **ports})


if __name__ == "__main__":
    main()
