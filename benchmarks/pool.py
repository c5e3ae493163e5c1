"""Whole jobs through the device pool, from host memory to host memory: `auto` beside each device, and graph fusion."""

import asyncio
import time
from functools import partial

import numpy as np

from benchmarks.timing import interleave, print_table
from normserve.graph.reference import reference_graph
from normserve.operators.accuracy import grade
from normserve.runtime.host import usable_processors
from normserve.runtime.plan import Plan
from tests.runtime.running import MEMORY, draft_of, open_pool, plan_of, submit

CHANNELS = 64
STATISTICS = {"mean": np.linspace(-1, 1, CHANNELS).tolist(), "var": [2] * CHANNELS, "epsilon": 1e-5}
BATCH_NORM = {"name": "y", "operator": "batch_normalization", "input": "x", **STATISTICS, "activation": "relu"}
LRN = {"name": "y", "operator": "local_response_normalization", "input": "x", "size": 5, "alpha": 1, "beta": 0.75}
SHAPES = [(1, CHANNELS, side, side) for side in (4, 16, 56)] + [(n, CHANNELS, 112, 112) for n in (1, 8, 64)]


def request(*nodes):
    return {"inputs": {"x": {"shape": [-1, CHANNELS, -1, -1]}}, "nodes": list(nodes), "outputs": ["y"]}


class Bench:
    def __init__(self, runner):
        self.runner, self.pool = runner, open_pool(threads=usable_processors())
        self.picked = None

    def race(self, shape, contenders):
        """`contenders` maps names to a plan and a device selector. Each gets a fresh input, leased like a body."""
        source = np.random.default_rng(0).standard_normal(shape, np.float32)

        async def once(plan, selector, check=False):
            x = MEMORY.lease(source.nbytes).view(np.float32).reshape(shape)
            x[...] = source
            start = time.perf_counter()
            result = await submit(self.pool, selector, plan, {"x": x})
            elapsed = time.perf_counter() - start
            if check:
                expected = reference_graph(plan.graph, {"x": source[-1:]})["y"]
                assert grade(result.values["y"][-1:], expected).passed
            if selector == "auto":
                self.picked = result.device
            return elapsed * 1e3

        def call(*job, **options):
            return self.runner.run(once(*job, **options))

        for job in contenders.values():
            call(*job, check=True)
        calls = {name: partial(call, *job) for name, job in contenders.items()}
        return interleave(calls, seconds=1, burst=3 if source.nbytes > 2**24 else 20)

    def auto(self):
        devices = [device.name for device in self.pool.devices if device.session]

        def rows():
            for label, node in (("batch norm + ReLU", BATCH_NORM), ("LRN", LRN)):
                plan = plan_of(request(node))
                for shape in SHAPES:
                    times = self.race(shape, {selector: (plan, selector) for selector in ("auto", *devices)})
                    best = min(times[device] for device in devices)
                    yield label, f"{4 * np.prod(shape):,}", *times.values(), self.picked, times["auto"] / best

        print_table("auto", ["ms", "bytes", "auto", *devices, "picked", "× the best"], rows())

    def fusion(self):
        relu = {"name": "y", "operator": "activation", "input": "bn", "activation": "relu"}
        two = request(BATCH_NORM | {"name": "bn", "activation": None}, relu)
        plans = plan_of(request(BATCH_NORM)), plan_of(two), Plan(draft_of(two).graph, "cpu", passes=False)

        def rows():
            for shape in SHAPES[3:]:
                times = self.race(shape, {index: (plan, "cpu") for index, plan in enumerate(plans)})
                yield "×".join(map(str, shape)), *times.values(), times[1] / times[0]

        header = ["ms", "fused operator", "two nodes", "two nodes, passes off", "two nodes / fused"]
        print_table("Batch norm → ReLU on the CPU", header, rows())


def main():
    with asyncio.Runner() as runner:
        bench = Bench(runner)
        for device in bench.pool.devices:
            print(f"{device.name}: {device.adapter.name} ({device.state})")
        bench.auto()
        bench.fusion()
        bench.pool.close()


if __name__ == "__main__":
    main()
