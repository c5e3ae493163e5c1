"""Warns when a fold will make per-tensor int8 quantization inaccurate.

A fold multiplies each channel's weights by its own factor. If the factors differ widely, one quantization scale for the
whole tensor leaves the small channels with very few int8 levels.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from normserve.models.refusals import listed
from normserve.models.rounding import Factors
from normserve.operators.fuse_batch_normalization import weights_view

_SMALL_CHANNEL_RATIO = 32
"""A channel is small if its largest weight is this many times below the layer's. It gets at most 4 of 127 levels."""
_WARNING_SHARE = 0.25
"""The warning is given if a fold makes at least this fraction of a layer's channels newly small."""
_MAX_NAMED = 3


class ScaledLayer(NamedTuple):
    layer: str
    weights: Callable[[], np.ndarray]
    """Reads the weights as they were before the fold."""
    factors: Factors


def warnings(layers: Iterable[ScaledLayer]) -> list[str]:
    shares = {layer.layer: share for layer in layers if (share := _growth_of_small_channels(layer)) >= _WARNING_SHARE}
    if not shares:
        return []
    names = sorted(shares, key=lambda name: -shares[name])
    return [
        f"Per-tensor int8 will suffer in {listed(names, _MAX_NAMED)}: the fold leaves up to "
        f"{shares[names[0]]:.0%} more of a layer's channels under 1/{_SMALL_CHANNEL_RATIO} of its largest weight. "
        "Quantize per channel, or exclude these folds."
    ]


def _growth_of_small_channels(layer: ScaledLayer) -> float:
    """How much the fold raises the fraction of small channels. A channel of zeros does not count as small."""
    growth = 0.0
    for key, factor in layer.factors.items():
        factor = np.abs(factor)
        if factor.max() > 2 * factor.min():
            weights = layer.weights()
            view = np.abs(weights.astype(np.float32, copy=False)).reshape(weights_view(weights.shape, *key))
            before = view.max(axis=(1, 3)).ravel()
            old, new = (
                np.mean((each > 0) & (each < each.max() / _SMALL_CHANNEL_RATIO)) for each in (before, before * factor)
            )
            growth = max(growth, float(new - old))
    return growth
