"""State dicts with seeded values."""

import numpy as np


def unit(layer, norm, shape, channels=None, *, bias=False, dtype=np.float32):
    """The tensors of one layer and its batch norm. `shape` is that of the weights."""
    random, channels = np.random.default_rng(list(layer.encode())), channels or shape[0]
    state = {f"{layer}.weight": random.standard_normal(shape), f"{norm}.running_var": random.uniform(0.1, 2, channels)}
    names = [f"{norm}.weight", f"{norm}.bias", f"{norm}.running_mean", *[f"{layer}.bias"][:bias]]
    state |= {name: random.standard_normal(channels) for name in names}
    return {name: array.astype(dtype) for name, array in state.items()} | {f"{norm}.num_batches_tracked": np.array(7)}


def resnet(prefix="", widths=(4, 8), norms_first=False):
    """A small ResNet with torchvision's keys. `norms_first` gives the batch norms a pre-activation ResNet's lengths."""
    state, width = unit("conv1", "bn1", (widths[0], 3, 7, 7)), widths[0]
    for stage, new in enumerate(widths, 1):
        for at in (f"layer{stage}.0", f"layer{stage}.1"):
            state |= unit(f"{at}.conv1", f"{at}.bn1", (new, width, 3, 3), width if norms_first else new)
            state |= unit(f"{at}.conv2", f"{at}.bn2", (new, new, 3, 3))
            if new != width:
                state |= unit(f"{at}.downsample.0", f"{at}.downsample.1", (new, width, 1, 1))
            width = new
    state["fc.weight"] = np.ones((2, width), np.float32)
    return {prefix + name: array for name, array in state.items()}
