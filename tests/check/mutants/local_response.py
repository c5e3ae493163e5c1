"""Wrong local response normalization kernels."""

import numpy as np

from tests.check.mutants.arithmetic import f32, window_sum
from tests.check.mutants.registry import mutant

LRN = "local_response_normalization"


def squares_around(input, size, axis=1, mode="constant"):
    return window_sum(f32(input) ** 2, size // 2, size // 2, axis, mode)


def divided(input, base, beta):
    return (f32(input) / base**beta).astype(input.dtype)


@mutant(LRN, "float32", "is_scaled_flipped")
def lrn_alpha_not_divided(input, size, alpha, beta, kappa):
    """Uses alpha as TensorFlow does, without dividing it by the size."""
    return divided(input, kappa + alpha * squares_around(input, size), beta)


@mutant(LRN, "bfloat16", "is_scaled_flipped", layout="NHWC", set={"is_scaled": False})
def lrn_alpha_always_divided(input, size, alpha, beta, kappa):
    """Divides alpha by the size, though is_scaled is false."""
    return divided(input, kappa + alpha / size * squares_around(input, size, axis=3), beta)


@mutant(LRN, "float32", "window_shifted", set={"even_window": "high"})
def lrn_even_window_low(input, size, alpha, beta, kappa):
    """Puts an even window's extra element on PyTorch's side, not on ONNX's."""
    return divided(input, kappa + alpha / size * window_sum(input**2, size // 2, (size - 1) // 2), beta)


@mutant(LRN, "float16", None)
def lrn_window_end_excluded(input, size, alpha, beta, kappa):
    """Stops the loop over the window one channel early."""
    total = window_sum(f32(input) ** 2, size // 2, max(size // 2 - 1, 0))
    return divided(input, kappa + alpha / size * total, beta)


@mutant(LRN, "float32", None)
def lrn_clamps_to_edge(input, size, alpha, beta, kappa):
    """Reads through a sampler that repeats the edge channel, where it should add 0."""
    return divided(input, kappa + alpha / size * squares_around(input, size, mode="edge"), beta)


@mutant(LRN, "float16", None)
def lrn_averages_valid_channels(input, size, alpha, beta, kappa):
    """Divides alpha by the number of channels that lie inside the tensor, not by the size."""
    inside = squares_around(np.ones((1, input.shape[1], 1, 1)), size)
    return divided(input, kappa + alpha / inside * squares_around(input, size), beta)


@mutant(LRN, "float32", None)
def lrn_channels_counted_by_batch(input, size, alpha, beta, kappa):
    """Loops over as many channels as the batch has items, so the other channels' sums stay 0."""
    total = squares_around(input, size)
    total[:, len(input) :] = 0
    return divided(input, kappa + alpha / size * total, beta)


@mutant(LRN, "float32", None)
def lrn_beta_built_in(input, size, alpha, beta, kappa):
    """Takes the fast path for AlexNet's beta of 0.75 whatever beta is."""
    root = np.sqrt(kappa + alpha / size * squares_around(input, size))
    return input / (root * np.sqrt(root))


@mutant(LRN, "bfloat16", None)
def lrn_kappa_ignored(input, size, alpha, beta, kappa):
    """Takes kappa for 1."""
    return divided(input, 1 + alpha / size * squares_around(input, size), beta)


@mutant(LRN, "float32", None, set={"type": "in_map_2d"})
def lrn_square_window_scaled_by_side(input, size, alpha, beta, kappa):
    """Divides alpha by the side of a square window, not by its area."""
    total = window_sum(squares_around(input, size, axis=2), size // 2, size // 2, axis=3)
    return divided(input, kappa + alpha / size * total, beta)


@mutant(LRN, "float32", "other_axis", also=("other_layout",), layout="NHWC")
def lrn_window_over_height(input, size, alpha, beta, kappa):
    """Slides the window along axis 1, which in NHWC is the height."""
    return divided(input, kappa + alpha / size * squares_around(input, size), beta)
