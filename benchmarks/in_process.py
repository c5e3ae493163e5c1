"""`Client.function` at the sizes that single layers have, where the cost of a call matters as much as the kernel's."""

import argparse
import copy
import time
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean, median

import numpy as np

from benchmarks import cpu_jobs as jobs
from benchmarks.arguments import chosen, parse
from benchmarks.cpu_peers import PEERS
from benchmarks.cpu_race import describe, measure, race
from benchmarks.language_models import CHECKPOINTS
from benchmarks.timing import print_table
from normserve.client import Client
from normserve.runtime.host import usable_processors
from normserve.tensors import DType, Layout

MAPS = [(1, 64, 4, 4), (1, 256, 14, 14), (1, 64, 56, 56), (1, 64, 112, 112), (2, 320, 64, 64)]
ROWS = [(1, 1024), (16, 768), (128, 768), (512, 1024), (640, 4096)]
"""Both run from 4 KB to 10 MB in float32."""


def shapes(seed):
    """The usual shapes, or with a seed as many random ones, which no tuning can have seen."""
    if seed is None:
        return MAPS, ROWS
    random = np.random.default_rng(seed)
    sizes = np.geomspace(2**10, 2.5e6, 5) * random.uniform(0.6, 1.4, 5)
    channels, widths = (32 * random.integers(1, 17, 5)).tolist(), random.integers(60, 5000, 5).tolist()
    maps = [
        (1, count, side, side + 1)
        for size, count in zip(sizes, channels, strict=True)
        for side in [int((size / count) ** 0.5) + 1]
    ]
    return maps, [(int(size / width) + 1, width) for size, width in zip(sizes, widths, strict=True)]


def work(seed, dtype=DType.FLOAT32, layouts=(Layout.NCHW,)):
    maps, rows = shapes(seed)
    for layout in layouts:
        yield from (("batch norm + ReLU", jobs.batch_norm(s, relu=True, dtype=dtype, layout=layout)) for s in maps)
        yield from (("group norm + SiLU", jobs.group_norm(s, silu=True, dtype=dtype, layout=layout)) for s in maps)
    yield from (("layer norm", jobs.layer_norm(shape, dtype=dtype)) for shape in rows)
    yield from (("RMS norm", jobs.rms_norm(shape, dtype=dtype)) for shape in rows)


def against_peers(title, client, options, cases, peers, on_tensors=False):
    leads = {name: [] for name in peers}

    def rows():
        for name, job in cases:
            times = measure(client, job, 0.15 * options.patience, peers, loops=False, on_tensors=on_tensors)
            theirs = [times.get(peer) for peer in peers]
            for peer, ms in zip(peers, theirs, strict=True):
                leads[peer] += [ms / times["ours"]] if ms else []
            lead = min(filter(None, theirs)) / times["ours"] if any(theirs) else None
            yield f"{name} {job.label}", *(ms and 1e3 * ms for ms in (times["ours"], *theirs)), lead

    print_table(title, ["µs", "function", *peers, "× best peer"], rows())
    summary = (
        (peer, geometric_mean(found), min(found), f"{sum(lead < 1 for lead in found)} of {len(found)}")
        for peer, found in leads.items()
        if found
    )
    print_table(f"{title}: our speed over the peer's", ["peer", "geometric mean", "least", "rows lost"], summary)


def arrays(client, options):
    against_peers("NumPy arrays", client, options, work(options.seed), PEERS)


def alternating(client, options):
    """One call of ours and one of PyTorch's in turn, with no pause, so that each meets the other's spinning threads."""
    leads = []

    def rows():
        for name, job in work(options.seed):
            inputs = jobs.inputs_of(job)
            calls = partial(job.function(client), *inputs), PEERS["PyTorch"](job, inputs, options.threads)[0]
            times, stop = ([], []), time.perf_counter() + 0.15 * options.patience
            while time.perf_counter() < stop or len(times[0]) < 9:
                for call, samples in zip(calls, times, strict=True):
                    start = time.perf_counter()
                    call()
                    samples.append(1e6 * (time.perf_counter() - start))
            ours, theirs = map(median, times)
            leads.append(theirs / ours)
            yield f"{name} {job.label}", ours, theirs, theirs / ours

    print_table("NumPy arrays, between PyTorch's calls", ["µs", "function", "PyTorch", "× PyTorch"], rows())
    print(f"\nThe geometric mean is {geometric_mean(leads):.2f}×, and the least lead is {min(leads):.2f}×.")


def tensors(client, options):
    cases = (case for dtype in (DType.FLOAT32, DType.BFLOAT16) for case in work(options.seed, dtype, Layout))
    against_peers("PyTorch tensors", client, options, cases, {"PyTorch": PEERS["PyTorch"]}, on_tensors=True)


def fixed_cost(client, options):
    """RMS norm of 16 elements, whose arithmetic takes almost no time."""
    row, x = {"shape": [-1, 16]}, np.full((1, 16), 3, np.float32)
    plan = client.configure("rms_normalization", input=row, epsilon=0)
    function = client.function(plan)
    added = client.function(client.configure("rms_normalization", input=row, residual=row, epsilon=0))
    calls = {
        "`function(x)`": partial(function, x),
        "`function(x, out=y)`": partial(function, x, out=x.copy()),
        "`function(x, residual=r)`": lambda: added(x, residual=x)["output"],
        "`client.run(plan, x)`": lambda: client.run(plan, x)["output"],
    }
    if "PyTorch" in PEERS:
        import torch

        calls["`function(tensor)`"] = partial(function, torch.from_numpy(x))
        calls["PyTorch's `rms_norm(tensor)`"] = partial(torch.nn.functional.rms_norm, torch.from_numpy(x), [16])
    assert all(np.allclose(np.asarray(call()), 1) for call in calls.values())
    times = race(calls, options.patience)
    print_table("The fixed cost of a call", ["call", "µs"], ((name, 1e3 * ms) for name, ms in times.items()))


def language_model(client, options):
    """SmolLM2-135M in PyTorch, as it comes and with its 61 norms swapped as the example swaps them."""
    if not find_spec("transformers"):
        return print("\nThe language model is left out: it needs transformers.")
    import torch
    from transformers import AutoModelForCausalLM

    from examples.swap_norms import swap_norms

    torch.set_num_threads(options.threads)
    in_norms = []

    def with_clock(forward):
        def timed(hidden):
            start = time.perf_counter()
            result = forward(hidden)
            in_norms.append(time.perf_counter() - start)
            return result

        return timed

    def step(model, tokens, cache):
        """The milliseconds of the whole step, and of the norms within it."""
        in_norms.clear()
        start = time.perf_counter()
        model(tokens, cache=cache, logits_to_keep=1)
        seconds = time.perf_counter() - start
        if cache:
            cache.crop(-1)
        return 1e3 * seconds, 1e3 * sum(in_norms)

    def rows():
        for dtype in torch.float32, torch.bfloat16:
            own = AutoModelForCausalLM.from_pretrained(CHECKPOINTS["smollm2"], dtype=dtype)
            # The copy shares the weights, so that neither model gains by where its weights lie in memory.
            swapped = copy.deepcopy(own, {id(weight): weight for weight in own.parameters()})
            swap_norms(swapped, client)
            for module in (*own.modules(), *swapped.modules()):
                if hasattr(module, "variance_epsilon"):
                    module.forward = with_clock(module.forward)
            prompt = torch.arange(100, 228)[None]
            expected, found = own(prompt), swapped(prompt)
            error = (found.logits - expected.logits).float().norm() / expected.logits.float().norm()
            assert error < (1e-4 if dtype is torch.float32 else 5e-2), error
            steps = {"prefill, 128 tokens": (prompt, None), "decode, 1 token": (prompt[:, :1], found.past_key_values)}
            for name, arguments in steps.items():
                # The norms are a small part of a step, so each ratio is taken within one round, in which drift cancels.
                rounds, stop = [], time.perf_counter() + 8 * options.patience
                while time.perf_counter() < stop or not rounds:
                    first, *ours, last = (step(model, *arguments) for model in (own, swapped, swapped, own))
                    rounds.append([np.mean([first, last], 0), np.mean(ours, 0)])
                (own_step, own_norms), (our_step, our_norms) = np.median(rounds, 0).tolist()
                ratio = median(ours[0] / theirs[0] for theirs, ours in rounds)
                yield name, str(dtype).removeprefix("torch."), own_step, our_step, f"{ratio:.3f}", own_norms, our_norms

    header = ["step", "dtype", "with its own norms", "with ours", "ours ÷ its own", "in its own norms", "in ours"]
    with torch.inference_mode():
        print_table("SmolLM2-135M, ms", header, rows())


SECTIONS = {
    "arrays": arrays,
    "alternating": alternating,
    "tensors": tensors,
    "fixed-cost": fixed_cost,
    "language-model": language_model,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_processors())
    parser.add_argument("--patience", type=float, default=1, help="a factor on the time spent on each row")
    parser.add_argument("--seed", type=int, help="measure random shapes in place of the usual ones")
    options = parse(parser, SECTIONS)
    with Client.in_process(backends="cpu", threads=options.threads, request_seconds=300) as client:
        print(f"## Calls in process\n\n{describe(client)}")
        for section in chosen(options, SECTIONS):
            if "PyTorch" in PEERS or section in ("arrays", "fixed-cost"):
                SECTIONS[section](client, options)


if __name__ == "__main__":
    main()
