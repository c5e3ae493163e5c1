"""Interleaved timing, and tables in Markdown."""

import random
import statistics
import time


def interleave(contenders, *, seconds=1.0, min_rounds=5, burst=1):
    """Median milliseconds of each named callable, taking turns so that drift in the machine hits all alike.

    A turn is one untimed call, which refills the caches that the last contender emptied, and `burst` timed ones.
    A callable that returns a float has timed itself, in milliseconds.
    """
    samples = {name: [] for name in contenders}
    order = random.Random(0)  # so that none always follows the same neighbour
    stop, rounds = time.perf_counter() + seconds, 0
    while rounds < min_rounds or time.perf_counter() < stop:
        for name, call in order.sample(list(contenders.items()), len(contenders)):
            call()
            for _ in range(burst):
                start = time.perf_counter()
                own = call()
                samples[name].append(own if type(own) is float else (time.perf_counter() - start) * 1e3)
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def in_bursts(queue_work, finish, burst=20):
    """A callable that times work on a GPU by the wall clock: `burst` calls and then one wait, in ms a call."""

    def timed():
        start = time.perf_counter()
        for _ in range(burst):
            queue_work()
        finish()
        return (time.perf_counter() - start) * 1e3 / burst

    return timed


def print_table(title, header, rows):
    """Rows are printed as they come. None stands for a contender that this machine lacks."""

    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
        return "–" if value is None else str(value)

    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(cell, row))} |", flush=True)
