"""Random shapes and attributes from a fixed seed, for the combinations that nobody thought of."""

import math
from random import Random

from normserve.tensors import FLOATS, Layout
from tests.cases.case import GROUP, INSTANCE, L2, LAYER, RMS, batch_norm, lrn, statistical

EXTENTS = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 127, 129, 255, 257, 513]


def _tensor(random, least_rank, most_rank=6):
    rank = random.randint(least_rank, most_rank)
    while math.prod(shape := tuple(random.choices(EXTENTS, k=rank))) > 100_000:
        pass
    return shape, random.choice(FLOATS), random.choice(list(Layout))


def cases():
    random = Random(0)
    for n in range(60):
        label = f"seeded{n}"
        yield batch_norm(label, *_tensor(random, 2), activation=random.choice([None, "relu"]))

        kind, ranks = random.choice([("cross_map", (2, 6)), ("in_map_1d", (3, 6)), ("in_map_2d", (4, 4))])
        yield lrn(
            label,
            *_tensor(random, *ranks),
            type=kind,
            size=random.choice([1, 2, 3, 4, 5, 7, 8, 11, 20, 41]),
            even_window=random.choice(["high", "low"]),
            alpha=random.uniform(0.1, 3),
            kappa=random.uniform(0.5, 3),
            is_scaled=random.random() < 0.5,
        )

        yield statistical(label, INSTANCE, *_tensor(random, 3), epsilon=1e-3)
        shape, *rest = _tensor(random, 2)
        groups = random.choice([count for count in range(1, shape[1] + 1) if shape[1] % count == 0])
        yield statistical(label, GROUP, shape, *rest, groups=groups, epsilon=1e-3)
        shape, *rest = _tensor(random, 1)
        axis = random.randrange(-len(shape), len(shape))
        yield statistical(label, (LAYER, RMS, L2)[n % 3], shape, *rest, axis=axis)
