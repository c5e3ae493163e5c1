"""Warns where a fold spreads a layer's channels so far apart that one int8 scale cannot serve them all."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from normserve.models.refusals import listed
from normserve.models.rounding import Factors
from normserve.operators.fuse_batch_normalization import weights_view

_SPREAD = 32
"""A channel this many times smaller than the largest has at most 4 of int8's 127 steps."""
_SHARE = 0.25
_MAX_NAMED = 3


class ScaledLayer(NamedTuple):
    layer: str
    weights: Callable[[], np.ndarray]
    """As they were before the fold."""
    factors: Factors


def warnings(layers: Iterable[ScaledLayer]) -> list[str]:
    shares = {layer.layer: share for layer in layers if (share := _starved(layer)) >= _SHARE}
    if not shares:
        return []
    names = sorted(shares, key=lambda name: -shares[name])
    return [
        f"Per-tensor int8 will suffer in {listed(names, _MAX_NAMED)}: the fold leaves up to "
        f"{shares[names[0]]:.0%} more of a layer's channels under 1/{_SPREAD} of its largest weight. "
        "Quantize per channel, or exclude these folds."
    ]


def _starved(layer: ScaledLayer) -> float:
    """By how much the share of channels with too few steps grows. Those that are all zeros need none."""
    growth = 0.0
    for key, factor in layer.factors.items():
        factor = np.abs(factor)
        if factor.max() > 2 * factor.min():
            weights = layer.weights()
            view = np.abs(weights.astype(np.float32, copy=False)).reshape(weights_view(weights.shape, *key))
            before = view.max(axis=(1, 3)).ravel()
            old, new = (np.mean((each > 0) & (each < each.max() / _SPREAD)) for each in (before, before * factor))
            growth = max(growth, float(new - old))
    return growth
