"""`Client.in_process` beside NumPy and beside a request over loopback: python -m benchmarks.in_process

All run batch norm and ReLU on float32, and write a new output.
"""

from functools import partial

import numpy as np

from benchmarks import http_client
from benchmarks.http_client import EPSILON, PARAMETERS, PLAN, check, configure, run_npy, tensor
from benchmarks.timing import interleave, print_table
from normserve.client import Client
from tests.servers import Server

GAMMA, BETA, MEAN, VAR = (values[:, None, None] for values in PARAMETERS.values())
SCALE = GAMMA / np.sqrt(VAR + np.float32(EPSILON))
SHIFT = BETA - MEAN * SCALE


def numpy_at_its_best(x):
    """The coefficients are folded beforehand, and there is no temporary."""
    y = x * SCALE
    y += SHIFT
    return np.maximum(y, 0, out=y)


def numpy_by_the_formula(x):
    return np.maximum((x - MEAN) / np.sqrt(VAR + np.float32(EPSILON)) * GAMMA + BETA, 0)


def main():
    with Server() as server, Client(server.url) as remote, Client.in_process(backends="cpu") as local:
        configure(server)
        local.configure("batch_normalization", **PLAN)
        bare = http_client.Client(server.port)

        def row(label, x, burst):
            for function in (numpy_at_its_best, numpy_by_the_formula):
                check(x, function(x))
            for client in (local, remote):
                check(x, client.run("norm", x)["output"])
            contenders = {
                "local": partial(local.run, "norm", x),
                "numpy": partial(numpy_at_its_best, x),
                "formula": partial(numpy_by_the_formula, x),
                "remote": partial(remote.run, "norm", x),
                "bare": partial(bare, run_npy(x)),
            }
            ms = interleave(contenders, seconds=3, burst=burst)
            ours, *others = ms.values()
            return [label, ours, *others, *(other / ours for other in others)]

        header = ["Tensor", "In process", "NumPy, tuned", "NumPy, the formula", "HTTP client", "Bare socket client"]
        header += [f"{name} ÷ in process" for name in header[2:]]
        cases = ("4 KB", tensor(1, 4), 50), ("1×64×112×112", tensor(1, 112), 10)
        print_table("In process, ms", header, (row(*case) for case in cases))


if __name__ == "__main__":
    main()
