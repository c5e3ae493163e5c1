"""Local response normalization."""

from itertools import product
from math import inf, nan

from normserve.tensors import FLOATS, Layout
from tests.cases.case import BF16, F16, F32, lrn, normal, sprinkled, uniform

TYPES = ("cross_map", "in_map_1d", "in_map_2d")
MAPS = [(1, 1, 1, 1), (2, 3, 1, 5), (3, 2, 7, 1), (2, 7, 3, 3), (1, 8, 4, 8), (2, 17, 9, 11), (1, 36, 5, 67)]
OTHER_RANKS = {
    "cross_map": [(1, 1), (3, 10), (2, 1031), (2, 9, 13), (2, 6, 2, 3, 5), (2, 7, 2, 1, 3, 2)],
    "in_map_1d": [(2, 3, 29), (1, 2, 1031), (2, 3, 2, 3, 11), (2, 3, 2, 1, 3, 9)],
}
LONG = {
    "cross_map": [(70_001, 3), (2, 70_001), (1, 70_001, 4), (1, 3, 400_001)],
    "in_map_1d": [(1, 2, 70_001), (1, 70_001, 6)],
    "in_map_2d": [(1, 2, 70_001, 3), (1, 2, 3, 70_001), (1, 70_001, 2, 3)],
}
WIDE = {
    "cross_map": [(2, 300, 3, 3), (1, 5, 2, 2)],
    "in_map_1d": [(1, 3, 2, 300), (1, 2, 2, 5)],
    "in_map_2d": [(1, 2, 260, 270), (2, 3, 5, 4)],
}
POWERS = {
    "general": {"beta": 0.6, "kappa": 2},
    "steep": {"beta": 6.5, "alpha": 0.1},
    "zero": {"beta": 0},
    "negative": {"beta": -0.5},
    "no_alpha": {"alpha": 0, "kappa": 3},
    "negative_base_odd": {"alpha": -1, "kappa": -1, "beta": 3},
    "negative_base_even": {"alpha": -1, "kappa": -1, "beta": 4},
    "negative_base_root": {"alpha": -1, "kappa": -1},
}


def cases():
    for kind, layout in product(TYPES, Layout):
        shape, tensor = (2, 13, 11, 19), ((2, 13, 11, 19), F32, layout)
        for dtype, extents in product(FLOATS, MAPS + OTHER_RANKS.get(kind, [])):
            yield lrn("shape", extents, dtype, layout, type=kind)
        for extents in LONG[kind]:
            yield lrn("long", extents, F32, layout, type=kind)
        yield lrn("empty", (0, 3, 4, 5), F32, layout, type=kind)

        for size in (1, 3, 9, 15, 33):
            yield lrn("odd", *tensor, type=kind, size=size)
        for size, side in product((2, 4, 6, 16), ("high", "low")):
            yield lrn(f"even_{side}", *tensor, type=kind, size=size, even_window=side)
        for extents in WIDE[kind]:
            yield lrn("wide", extents, F32, layout, type=kind, size=255, is_scaled=False, alpha=0.01)
        for dtype, side in ((F16, "high"), (BF16, "low")):
            yield lrn(f"wide_{side}", WIDE[kind][0], dtype, layout, type=kind, size=254, even_window=side)

        for label, attributes in POWERS.items():
            yield lrn(label, *tensor, type=kind, **attributes)
        yield lrn("no_kappa-tiny", *tensor, fill=normal(0, 1e-10), type=kind, kappa=0, beta=0.5)
        yield lrn("no_kappa-zeros", *tensor, fill=uniform(0, 0), type=kind, kappa=0)

        # A running sum that subtracts what leaves the window goes wrong after these.
        for size, beta in ((5, 0.75), (3, 0.5), (9, 0.6), (5, 1)):
            yield lrn("huge", *tensor, fill=sprinkled([1e18, -1e15, 1e4, 1e8, -1e6]), type=kind, size=size, beta=beta)
            yield lrn("nan", *tensor, fill=sprinkled([inf, nan, -inf, nan, inf]), type=kind, size=size, beta=beta)
        for dtype in (F16, BF16):
            yield lrn("nan", shape, dtype, layout, fill=sprinkled([nan, inf, -inf, nan]), type=kind)
        yield lrn("squares_past_the_type", shape, F16, layout, fill=uniform(-6e4, 6e4), type=kind, alpha=1e-6)
