"""Wrong kernels for residuals, integers and images, and some whose hints are easily confused."""

import numpy as np

from tests.check.mutants.arithmetic import affine, as_groups, channel_affine, f32, rms_scaled, row_mean, standardized
from tests.check.mutants.registry import mutant

LAYER, RMS, IMAGE = "layer_normalization", "rms_normalization", "image_normalization"
TO_INT8 = {"output_dtype": "int8", "output_quantization": {"scale": 0.03, "zero_point": -5}}
CAMERA = {"layout": "NHWC", "set": {"rescale": 1 / 255, "output_layout": "NCHW"}}
BGR_CAMERA = {"layout": "NHWC", "set": CAMERA["set"] | {"reverse_channels": True}}


def real(input, quantization):
    return quantization["scale"] * (f32(input) - quantization["zero_point"])


def steps(x, quantization):
    return x / quantization["scale"] + quantization["zero_point"]


def planar(x):
    return x.transpose(0, 3, 1, 2)


@mutant(RMS, "bfloat16", "missing_residual")
def residual_only_in_the_sum(input, residual, gamma, epsilon):
    """Stores the sum, but normalizes the input."""
    return affine(rms_scaled(f32(input), epsilon), gamma, 0, input.dtype), input + residual


@mutant(RMS, "float16", None)
def residual_left_out_of_the_squares(input, residual, gamma, epsilon):
    total = input + residual
    return affine(f32(total) / np.sqrt(row_mean(f32(input) ** 2) + epsilon), gamma, 0, input.dtype), total


@mutant(LAYER, "float32", None)
def sum_never_updated(input, residual, gamma, beta, epsilon):
    return {"output": standardized(input + residual, epsilon) * gamma + beta, "sum": residual}


@mutant(RMS, "float32", "gamma_plus_one")
def residual_as_gemma(input, residual, gamma, epsilon):
    return rms_scaled(input + residual, epsilon) * (1 + gamma), input + residual


@mutant(LAYER, "float32", None, set=TO_INT8)
def quantized_by_truncation(input, gamma, beta, epsilon, output_quantization):
    """Casts, as C does, where it should round."""
    return steps(standardized(input, epsilon) * gamma + beta, output_quantization).clip(-128, 127).astype(np.int8)


@mutant(RMS, "float16", None, set=TO_INT8)
def quantized_without_saturation(input, gamma, epsilon, output_quantization):
    x = rms_scaled(f32(input), epsilon) * f32(gamma)
    return np.rint(steps(x, output_quantization)).astype(np.int32).astype(np.int8)


@mutant(LAYER, "int8", "sample_variance", set=TO_INT8)
def quantized_sample_variance(input, quantization, gamma, beta, epsilon, output_quantization):
    x = real(input, quantization)
    x = (x - row_mean(x)) / np.sqrt(x.var(-1, ddof=1, keepdims=True) + epsilon) * gamma + beta
    return np.rint(steps(np.nan_to_num(x), output_quantization)).clip(-128, 127).astype(np.int8)


@mutant(LAYER, "uint8", None, also=("other_epsilon",))
def epsilon_in_steps(input, quantization, gamma, beta, epsilon):
    """Normalizes the raw integers. The quantization scale cancels, except in epsilon, which it forgets to convert."""
    return standardized(f32(input), epsilon) * gamma + beta


@mutant(RMS, "uint8", None)
def zero_point_ignored(input, quantization, gamma, epsilon):
    return rms_scaled(f32(input) * quantization["scale"], epsilon) * gamma


@mutant(RMS, "uint8", "integer_overflow")
def squares_summed_in_32_bits(input, gamma, epsilon):
    total = np.square(input, dtype=np.uint32).sum(-1, keepdims=True, dtype=np.uint32)
    return f32(input) / np.sqrt(f32(total) / input.shape[-1] + epsilon) * gamma


@mutant(IMAGE, "uint8", "missing_rescale", **CAMERA)
def image_not_rescaled(input, mean, std):
    return planar((f32(input) - mean) / std)


@mutant(IMAGE, "uint8", "channels_reversed", **BGR_CAMERA)
def image_left_in_bgr(input, mean, std, rescale):
    return planar((f32(input) * rescale - mean) / std)


@mutant(IMAGE, "uint8", "parameters_reversed", **BGR_CAMERA)
def image_reversed_last(input, mean, std, rescale):
    return planar(((f32(input) * rescale - mean) / std)[..., ::-1])


@mutant(IMAGE, "uint8", "other_layout", **CAMERA)
def image_reshaped(input, mean, std, rescale):
    """Reshapes where it should transpose."""
    return ((f32(input) * rescale - mean) / std).reshape(planar(input).shape)


@mutant(IMAGE, "uint8", None, **CAMERA)
def image_read_as_signed(input, mean, std, rescale):
    """Reads the pixels through C's plain char."""
    return planar((f32(input.view(np.int8)) * rescale - mean) / std)


@mutant(IMAGE, "float32", None, set={"rescale": 1 / 255})
def image_rescaled_by_256(input, mean, std):
    return (input / 256 - mean[:, None, None]) / std[:, None, None]


@mutant(LAYER, "float32", "other_epsilon", set={"epsilon": 1e-12})
def berts_epsilon_left_out(input, gamma, beta):
    return standardized(input, 0) * gamma + beta


@mutant(LAYER, "bfloat16", "other_epsilon", set={"epsilon": 1e-12})
def berts_epsilon_replaced(input, gamma, beta):
    return affine(standardized(f32(input), 1e-5), gamma, beta, input.dtype)


@mutant(LAYER, "float16", "sample_variance", also=("epsilon_outside_root",))
def divides_by_std_plus_epsilon(input, gamma, beta, epsilon):
    """Makes two mistakes: it divides by n − 1, as PyTorch's `std` does by default, and adds epsilon to the root."""
    x = f32(input)
    return affine((x - row_mean(x)) / (x.std(-1, ddof=1, keepdims=True) + epsilon), gamma, beta, input.dtype)


@mutant(LAYER, "float32", None)
def merges_idle_lanes(input, gamma, beta, epsilon):
    """Divides by a count of 0 where a row is shorter than a warp, as a careless Welford merge does."""
    return (standardized(input, epsilon) * gamma + beta) * np.float32(np.nan if input.shape[-1] < 32 else 1)


@mutant(LAYER, "bfloat16", "sample_variance", multiple_of=64)
def sample_variance_of_whole_blocks(input, gamma, beta, epsilon):
    x = f32(input)
    return affine((x - row_mean(x)) / np.sqrt(x.var(-1, ddof=1, keepdims=True) + epsilon), gamma, beta, input.dtype)


@mutant(RMS, "float16", "half_overflow", verdict="fragile")
def llama_without_its_upcast(input, gamma, epsilon):
    return (f32(input) / np.sqrt(row_mean(f32(input * input)) + epsilon)).astype(input.dtype) * gamma


@mutant(RMS, "float32", "not_written")
def persistent_blocks_make_one_trip(input, gamma, epsilon, output):
    """Gives wide rows a block on each of 132 multiprocessors, and no loop over the rows that are left."""
    rows = 132 if input.shape[1] >= 1024 else None
    output[:rows] = rms_scaled(input[:rows], epsilon) * gamma


@mutant("group_normalization", "float32", None)
def split_planes_share_the_first_items_sums(input, gamma, beta, epsilon, groups):
    """A large plane has a reduction of its own, whose scratch memory has no offset for the item."""
    x = as_groups(input, groups)
    measured = x[:1] if input[0, 0].size > 2**14 else x
    mean = row_mean(measured)
    return channel_affine((x - mean) / np.sqrt(row_mean((measured - mean) ** 2) + epsilon), gamma, beta, input)
