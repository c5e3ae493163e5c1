"""`Client.function` at the sizes that single layers have, where the cost of a call matters as much as the kernel's."""

import argparse
import copy
import time
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean

import numpy as np

from benchmarks import cpu_jobs as jobs
from benchmarks.arguments import chosen, parse
from benchmarks.cpu_peers import PEERS
from benchmarks.cpu_race import describe, measure, race
from benchmarks.language_models import CHECKPOINTS
from benchmarks.timing import interleave, print_table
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

    def timed(model, tokens, cache):
        start = time.perf_counter()
        model(tokens, past_key_values=cache, logits_to_keep=1)
        milliseconds = (time.perf_counter() - start) * 1e3
        if cache:
            cache.crop(-1)
        return milliseconds

    def rows():
        for dtype in torch.float32, torch.bfloat16:
            own = AutoModelForCausalLM.from_pretrained(options.checkpoint, dtype=dtype)
            # The copy shares the weights, so that neither model gains by where its weights lie in memory.
            swapped = copy.deepcopy(own, {id(weight): weight for weight in own.parameters()})
            swap_norms(swapped, client)
            prompt = torch.arange(100, 228)[None]
            models = {"own": own, "swapped": swapped}
            expected, found = (model(prompt) for model in models.values())
            error = (found.logits - expected.logits).float().norm() / expected.logits.float().norm()
            assert error < (1e-4 if dtype is torch.float32 else 5e-2), error
            steps = {"prefill, 128 tokens": (prompt, None), "decode, 1 token": (prompt[:, :1], found.past_key_values)}
            for step, arguments in steps.items():
                calls = {name: partial(timed, model, *arguments) for name, model in models.items()}
                ms = interleave(calls, seconds=5 * options.patience, burst=3)
                yield step, str(dtype).removeprefix("torch."), ms["own"], ms["swapped"], ms["swapped"] / ms["own"]

    with torch.inference_mode():
        print_table("SmolLM2-135M, ms", ["step", "dtype", "its own norms", "ours", "ours ÷ its own"], rows())


SECTIONS = {"arrays": arrays, "tensors": tensors, "fixed-cost": fixed_cost, "language-model": language_model}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_processors())
    parser.add_argument("--patience", type=float, default=1, help="a factor on the time spent on each row")
    parser.add_argument("--seed", type=int, help="measure random shapes in place of the usual ones")
    parser.add_argument("--checkpoint", default=CHECKPOINTS["smollm2"], help="the language model's name or folder")
    options = parse(parser, SECTIONS)
    with Client.in_process(backends="cpu", threads=options.threads, request_seconds=300) as client:
        print(f"## Calls in process\n\n{describe(client)}")
        for section in chosen(options, SECTIONS):
            if "PyTorch" in PEERS or section in ("arrays", "fixed-cost"):
                SECTIONS[section](client, options)


if __name__ == "__main__":
    main()
