"""`Client.run` from host memory to host memory: `auto` beside each device, and a graph beside the fused operator."""

from functools import partial

import numpy as np

from benchmarks.timing import interleave, print_table
from normserve.client import Client

CHANNELS = 64
STATISTICS = {"mean": np.linspace(-1, 1, CHANNELS).tolist(), "var": [2] * CHANNELS, "epsilon": 1e-5}
BATCH_NORM = {"name": "y", "operator": "batch_normalization", "input": "x", **STATISTICS, "activation": "relu"}
LRN = {"name": "y", "operator": "local_response_normalization", "input": "x", "size": 5, "alpha": 1, "beta": 0.75}
SHAPES = [(1, CHANNELS, side, side) for side in (4, 56)] + [(n, CHANNELS, 112, 112) for n in (1, 8, 64)]


def configure(client, *nodes):
    return client.configure("graph", inputs={"x": {"shape": [-1, CHANNELS, -1, -1]}}, nodes=nodes, outputs=["y"])


def race(client, shape, contenders):
    """`contenders` maps names to a plan and a device selector. Returns their times, and where each last ran."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    calls = {name: partial(client.run, plan, x, device=device) for name, (plan, device) in contenders.items()}
    for name, (plan, _) in contenders.items():
        verified = client.run(plan, x[-1:], device="cpu", verify=True)
        assert verified.within_tolerance
        np.testing.assert_allclose(calls[name]()["y"][-1:], verified["y"], rtol=2e-5, atol=2e-5)
    times = interleave(calls, seconds=0.5, min_rounds=3, burst=1 if x.nbytes > 2**24 else 20)
    return times, {name: call().device for name, call in calls.items()}


def auto(client):
    devices = [device["id"] for device in client.devices() if device["state"] == "ready"]

    def rows():
        for label, node in (("batch norm + ReLU", BATCH_NORM), ("LRN", LRN)):
            plan = configure(client, node)
            for shape in SHAPES:
                times, ran_on = race(client, shape, {selector: (plan, selector) for selector in ("auto", *devices)})
                best = min(times[device] for device in devices)
                yield label, f"{4 * np.prod(shape):,}", *times.values(), ran_on["auto"], times["auto"] / best

    print_table("auto", ["ms", "bytes", "auto", *devices, "picked", "× the best"], rows())


def fusion(client):
    relu = {"name": "y", "operator": "activation", "input": "bn", "activation": "relu"}
    plans = configure(client, BATCH_NORM), configure(client, BATCH_NORM | {"name": "bn", "activation": None}, relu)

    def rows():
        for shape in SHAPES:
            times, _ = race(client, shape, {index: (plan, "cpu") for index, plan in enumerate(plans)})
            yield "×".join(map(str, shape)), *times.values(), times[1] / times[0]

    print_table("Batch norm → ReLU on the CPU", ["ms", "fused operator", "two nodes", "two nodes / fused"], rows())


def main():
    with Client.in_process(request_seconds=300) as client:
        for device in client.devices():
            print(f"{device['id']}: {device['name']} ({device['state']})")
        auto(client)
        fusion(client)


if __name__ == "__main__":
    main()
