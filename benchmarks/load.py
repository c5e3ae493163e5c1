"""The server under traffic that does not behave: python -m benchmarks.load [--workers N] [SECTION ...]

Each row says whether its promise holds, and the exit code is 1 if one does not. Linux only.

overload  The memory budget holds 4 to 8 requests, and ten times as many clients send without pause, ignoring
          Retry-After. They check each reply by its CRC-32. The rate is compared with that of as many clients as fit
          in the budget, or of 2 clients if that rate is higher. Rates are medians of nine rounds.
health    /healthz is timed every 10 ms beside 16 binary clients, and then beside 2 that send the largest JSON.
runs      100,000 runs mix formats, sizes and faults. Resident memory, without the pages of files, is watched over the
          second half.
plans     Memory is watched in the same way over 2,000 rounds of configure, run and delete.
limits    Each limit is exceeded in turn, with the data segment of the server's processes capped.
"""

import argparse
import gzip
import http.client
import itertools
import resource
import signal
import socket
import statistics
import sys
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial

import numpy as np
import orjson

from benchmarks.arguments import chosen, parse
from benchmarks.http_client import (
    CONFIGURE,
    MIB,
    PLAN,
    Client,
    Request,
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
from benchmarks.timing import print_table
from tests.servers import DEFAULTS, Server

LRN = {"input": PLAN["input"], "size": 5, "alpha": 1e-4, "beta": 0.75, "name": "lrn"}
HEALTH = Request("/healthz", {}, b"", "GET")
broken = []


def verdict(holds):
    broken.append(not holds)
    return "yes" if holds else "NO"


def call(port, request):
    with closing(Client(port)) as client:
        status, body = client(request)
    assert status < 300, bytes(body[:300])
    return body


def crowd(port, requests, clients, seconds):
    """Each client sends again as soon as it has a reply, whatever Retry-After says. Counts what came back in time."""
    expected = [zlib.crc32(call(port, request)) for request in requests]
    until = time.perf_counter() + seconds

    def send(index):
        counts, turn = Counter(), index % len(requests)
        with closing(Client(port)) as client:
            while time.perf_counter() < until:
                status, checksum = client.checksum(requests[turn])
                counts["in time"] += status == 200 and time.perf_counter() < until
                counts["wrong" if status == 200 and checksum != expected[turn] else status] += 1
        return counts

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(send, range(clients)), Counter())


@contextmanager
def peak_memory(server):
    """Gives a function for the peak in MiB. Workers peak at different times, so their sum is sampled."""
    if len(processes := server.processes()) == 1:
        yield partial(peak_resident, server)
        return
    sizes, done = [], threading.Event()

    def sample():
        while not done.wait(0.005):
            # Each is read twice, or a buffer that one drops and another makes between the readings would count in both.
            readings = [[process.memory_info().rss for process in processes] for _ in range(2)]
            sizes.append(sum(map(min, *readings)) / MIB)

    threading.Thread(target=sample).start()
    try:
        yield partial(max, sizes)
    finally:
        done.set()


def overload():
    """Ten times as many clients ask as the budget has room for. No two neighbours send the same values."""

    def row(label, make, batch, side, fitting, budget):
        tensors = [tensor(batch, side, seed) for seed in range(4)]
        with Server("--memory-budget", f"{budget}MiB") as server, peak_memory(server) as peak_mib:
            configure(server)
            server.http.post("/v1/operators/local_response_normalization/configure", json=LRN).raise_for_status()
            idle, requests = resident(server), list(map(make, tensors))
            if "lrn" not in requests[0].path:
                for x, request in zip(tensors, requests, strict=True):
                    check(x, output(call(server.port, request), x))
            peaks, rates, counts = [], [], Counter()
            for _ in range(9):  # A shared machine's speed drifts by 15% from one round to the next.
                peaks.append([crowd(server.port, requests, clients, 2)["in time"] / 2 for clients in (2, fitting)])
                counts += crowd(server.port, requests, 10 * fitting, 5)
                rates.append(counts.pop("in time", 0) / 5)
            peak, rate, memory = float(np.median(peaks, 0).max()), statistics.median(rates), peak_mib() - idle
        holds = set(counts) <= {200, 429} and rate >= 0.8 * peak and memory <= budget
        others = sum(counts.values()) - counts[200] - counts[429]
        return [label, peak, rate, rate / peak, counts[200], counts[429], others, memory, budget, verdict(holds)]

    cases = [
        ("batch norm, 3.2 MB", run_npy, 1, 112, 8, 29),
        ("batch norm, 13 MB", run_npy, 4, 112, 4, 60),
        ("LRN, 3.2 MB", lambda x: run_npy(x, "lrn"), 1, 112, 8, 58),
        ("batch norm, 200,704 numbers as JSON", run_json, 1, 56, 8, 176),
    ]
    header = ["Work", "Peak, a second", "Overloaded", "Ratio", "200", "429", "Wrong or other", "MiB above idle"]
    print_table("Ten times what the server can take", [*header, "Budget", "Holds"], (row(*case) for case in cases))


def largest_json():
    """The most values that are allowed, in the most lists."""
    x = np.random.default_rng(0).integers(-99, 99, (1, 64, 15_620, 4)).astype(np.float32) / 8
    return Request("/v1/plans/norm/run", {"accept": "application/x-npy"}, run_json(x).body)


def health():
    def row(label, request, clients, seconds, bound):
        waits = []
        with ProcessPoolExecutor(1) as pool, closing(Client(server.port)) as client:
            load = pool.submit(crowd, server.port, [request], clients, seconds)
            while not load.done():
                start = time.perf_counter()
                assert client(HEALTH)[0] == 200
                waits.append((time.perf_counter() - start) * 1e3)
                time.sleep(0.01)
        assert set(load.result()) - {"in time"} <= {200, 429}, load.result()
        p99 = float(np.percentile(waits, 99, method="higher"))
        return [label, clients, len(waits), statistics.median(waits), p99, bound, verdict(p99 < bound)]

    wide = tensor(1, 245).round(2)
    cases = [
        ("4 KB binary", run_npy(tensor(1, 4)), 16, 2, 100),
        ("3.2 MB binary", run_npy(tensor(1, 112)), 16, 3, 100),
        ("26 MB binary", run_npy(tensor(8, 112)), 16, 3, 100),
        ("3.8 million numbers, JSON in and out", run_json(wide), 2, 5, 2000),
        ("4 million numbers in a million lists", largest_json(), 2, 5, 2000),
    ]
    with Server() as server:
        configure(server)
        header = ["Load", "Clients", "Probes", "Median, ms", "p99", "Bound", "Holds"]
        print_table("/healthz under load", header, (row(*case) for case in cases))


def flat(title, server, rounds, step):
    """Pages of files are left out: the kernel drops and reloads those of the libraries as it sees fit."""
    sizes, processes = [], server.processes()
    with closing(Client(server.port)) as client:
        for index in range(rounds):
            for request, status in step(index):
                assert client(request)[0] == status, request.path
            if index % (rounds // 100) == 0:
                memories = [process.memory_info() for process in processes]
                sizes.append(sum(memory.rss - memory.shared for memory in memories) / MIB)
    half = sizes[50:]
    row = [f"{rounds:,}", sizes[0], min(half), max(half), verdict(max(half) <= 1.1 * min(half))]
    print_table(title, ["Count", "First MiB", "Second half, least", "Most", "Holds"], [row])


def runs():
    """Small runs in every format and of many shapes, with large ones, one-call runs and refusals among them."""
    rng = np.random.default_rng(0)
    small = [tensor(batch, side) for batch in (1, 2, 3) for side in range(1, 9)]
    packed = run_npy(tensor(1, 8))
    once = PLAN | {"input": tensor(1, 2).tolist(), "name": None}
    usual = [(make(x), 200) for x in small for make in (run_npy, lambda x: infer(x, binary=True))]
    usual += [(make(x), 200) for x in small[:4] for make in (run_json, lambda x: infer(x, binary=False))]
    usual += [
        (Request(packed.path, packed.headers | {"content-encoding": "gzip"}, gzip.compress(packed.body)), 200),
        (Request(packed.path + "?verify=true", packed.headers, packed.body), 200),
        (Request("/v1/operators/batch_normalization/run", {}, orjson.dumps(once)), 200),
        (Request(packed.path, {}, b'{"input": [[1, null]]}'), 422),
        (Request(packed.path, packed.headers, packed.body[:-1]), 400),
        (run_npy(small[0], "absent"), 404),
    ]
    large = [(run_npy(tensor(1, side)), 200) for side in (30, 56, 112, 150)] + [(run_json(tensor(1, 28)), 200)]

    def step(index):
        kinds = usual if index % 200 else large
        return [kinds[rng.integers(len(kinds))]]

    with Server() as server:
        configure(server)
        flat("Memory across mixed runs", server, 100_000, step)


def plans():
    def step(index):
        name = f"plan-{index}"
        body = orjson.dumps(PLAN | {"name": name, "epsilon": 1e-5 * (1 + index)})
        run, delete = run_npy(tensor(1, 1 + index % 16), name), Request(f"/v1/plans/{name}", {}, b"", "DELETE")
        return [(Request(CONFIGURE, {}, body), 201), (run, 200), (delete, 204)]

    with Server() as server:
        flat("Memory across rounds of configure, run and delete", server, 2000, step)


def exceed(server, pieces, allowed):
    """Sends until the limit is passed, and not a byte more. The status, and the seconds past `allowed` that it took."""
    with server.connect() as connection:
        done = threading.Event()

        def send():
            with suppress(OSError):
                for piece in pieces:
                    if not done.is_set():
                        connection.sendall(piece)
            return time.perf_counter()

        with ThreadPoolExecutor(1) as pool:
            start, sent = time.perf_counter(), pool.submit(send)
            with closing(http.client.HTTPResponse(connection)) as reply:
                reply.begin()
            answered = time.perf_counter()
            done.set()
            connection.shutdown(socket.SHUT_RDWR)
        return reply.status, max(0.0, answered - (start + allowed if allowed else sent.result()))


def excesses():
    """Each default limit but the two of time, which are shortened: its name, the bytes, the status, the seconds."""

    def head(path, *lines):
        return "\r\n".join([f"POST {path} HTTP/1.1", "host: 127.0.0.1", *lines, "", ""]).encode()

    def chunked(start, mebibytes):
        piece = b"100000\r\n%b\r\n" % (b" " * MIB)
        return itertools.chain([start], itertools.repeat(piece, mebibytes), [b"1\r\n \r\n"])

    def whole(path, content, headers=None):
        return [Request(path, headers or {}, content if isinstance(content, bytes) else orjson.dumps(content)).message]

    def trickle():
        yield head(run, npy, "content-length: 1000")
        for _ in range(100):
            time.sleep(0.2)
            yield b" "

    run, npy, pieces = "/v1/plans/norm/run", "content-type: application/x-npy", "transfer-encoding: chunked"
    once, form = "/v1/operators/activation/run", "content-type: multipart/form-data; boundary=b"
    bomb, large = gzip.compress(bytes(257 * MIB), 9), run_npy(tensor(6, 112))
    nodes = [{"name": f"n{n}", "operator": "activation", "input": "x", "activation": "relu"} for n in range(1025)]
    graph = {"inputs": {"x": {"shape": [1]}}, "nodes": nodes, "outputs": ["n0"]}
    yield "headers", [b"GET / HTTP/1.1\r\nname: " + b"x" * 2**16], 413, 0
    yield "binary body, by its length", [head(run, npy, f"content-length: {256 * MIB + 1}")], 413, 0
    yield "binary body, chunked", chunked(head(run, npy, pieces), 256), 413, 0
    yield "binary body, inflated", whole(run, bomb, large.headers | {"content-encoding": "gzip"}), 413, 0
    yield "JSON bytes, chunked", chunked(head(run, pieces), 32), 413, 0
    yield "JSON values", whole(run, b"[" + b"0," * 4_000_000 + b"0]"), 413, 0
    yield "JSON lists", whole(run, b"[" * 32 * MIB), 413, 0
    yield "JSON reply", whole(run, large.body, large.headers | {"accept": "application/json"}), 413, 0
    yield "empty rows", whole(once, {"input": {"shape": [10**9, 0], "data": []}, "activation": "relu"}), 413, 0
    yield "model file", [head("/v1/models/fold", form, f"content-length: {2**31 + 4 * MIB}")], 413, 0
    yield "memory budget", whole(run + "?verify=true", run_npy(tensor(30, 112)).body, large.headers), 413, 0
    yield "rank", whole(once, {"input": [[[[[[[1]]]]]]], "activation": "relu"}), 422, 0
    yield "graph nodes", whole("/v1/graphs/configure", graph), 413, 0
    yield "stored plans", whole(CONFIGURE, PLAN | {"name": "second"}), 507, 0
    yield "no progress, headers", [b"GET / HT"], 408, 1
    yield "no progress, body", [head(run, npy, f"content-length: {200 * MIB}")], 408, 1
    yield "deadline", trickle(), 504, 4


def limits():
    def row(label, pieces, wanted, allowed):
        status, late = exceed(server, pieces, allowed)
        check(x, output(call(server.port, run_npy(x)), x))
        return [label, status, late, verdict(status == wanted and late < 1)]

    x, flags = tensor(1, 112), ["--max-plans", 1, "--stall-seconds", 1, "--request-seconds", 4]
    with Server() as server:
        configure(server)  # a compile could pass the short deadline
    with Server("--memory-budget", "320MiB", *flags) as server:
        configure(server)
        call(server.port, run_npy(x))
        for process in server.processes():
            cap = process.memory_info().data + 384 * MIB
            process.rlimit(resource.RLIMIT_DATA, (cap, cap))
        title = "Limits, with a budget of 320 MiB and each process capped at 384 MiB above idle"
        print_table(title, ["Limit", "Status", "Seconds after it was passed", "Holds"], (row(*c) for c in excesses()))


SECTIONS = {section.__name__: section for section in (overload, health, runs, plans, limits)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", default="1", metavar="N")
    arguments = parse(parser, SECTIONS)
    DEFAULTS["NORMSERVE_WORKERS"] = arguments.workers
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the server is stopped
    for name in chosen(arguments, SECTIONS):
        SECTIONS[name]()
    sys.exit(any(broken))


if __name__ == "__main__":
    main()
