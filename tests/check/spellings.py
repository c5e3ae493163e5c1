"""Sound kernels: the formulas in float32, spelled in the many ways that libraries spell them."""

import inspect
import math
from functools import partial

import numpy as np


def wide(array):
    return array.astype(np.float64 if array.dtype == np.float64 else np.float32)


def one_by_one(rows):
    return np.cumsum(rows, axis=-1)[..., -1:]


def backwards(rows):
    return one_by_one(rows[..., ::-1])


def pairwise(rows):
    return np.ascontiguousarray(rows).sum(axis=-1, keepdims=True)


def in_lanes(lanes, rows):
    padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % lanes)])
    return one_by_one(np.cumsum(padded.reshape(*rows.shape[:-1], -1, lanes), axis=-2)[..., -1, :])


SUMS = {"one_by_one": one_by_one, "backwards": backwards, "pairwise": pairwise, "8_lanes": partial(in_lanes, 8)}


def two_passes(total, rows):
    mean = total(rows) / rows.shape[-1]
    return mean, total(np.square(rows - mean)) / rows.shape[-1]


def divided_first(rows):
    share = rows.dtype.type(1 / rows.shape[-1])
    mean = one_by_one(rows * share)
    return mean, one_by_one(np.square(rows - mean) * share)


def welford(lanes, rows):
    """Running moments in each lane, merged by Chan's formula."""
    count, length = rows.shape
    lanes = lanes or max(1, length // 2048)  # One lane, unless the Python loop would be too slow.
    mean, m2, seen = np.zeros((3, count, lanes), rows.dtype)
    for start in range(0, length, lanes):
        x = rows[:, start : start + lanes]
        used = np.s_[:, : x.shape[1]]
        seen[used] += 1
        delta = x - mean[used]
        mean[used] += delta / seen[used]
        m2[used] += delta * (x - mean[used])
    total_mean, total_m2, total = mean[:, 0], m2[:, 0], seen[:, 0]
    for lane in range(1, min(lanes, length)):
        delta, merged = mean[:, lane] - total_mean, total + seen[:, lane]
        total_mean = total_mean + delta * (seen[:, lane] / merged)
        total_m2 = total_m2 + m2[:, lane] + delta * delta * (total * seen[:, lane] / merged)
        total = merged
    return total_mean[:, None], (total_m2 / length)[:, None]


def shifted(rows):
    """Takes the variance in one pass, after subtracting the row's first value."""
    pivot = rows[:, :1]
    mean = pairwise(rows - pivot) / rows.shape[-1]
    return pivot + mean, np.maximum(pairwise(np.square(rows - pivot)) / rows.shape[-1] - mean * mean, 0)


MOMENTS = {name: partial(two_passes, total) for name, total in SUMS.items()} | {
    "divided_first": divided_first,
    "welford": partial(welford, 0),
    "welford_32_lanes": partial(welford, 32),
    "shifted": shifted,
}


def divided(x, mean, radicand, gamma, beta, dtype):
    return (x - mean) / np.sqrt(radicand) * gamma + beta


def rough_reciprocal(x, mean, radicand, gamma, beta, dtype):
    """A reciprocal square root that is off by two units in the last place, as CUDA's may be."""
    reciprocal = np.nextafter(np.nextafter(1 / np.sqrt(radicand), np.inf), np.inf)
    return (x - mean) * reciprocal * gamma + beta


def folded(x, mean, radicand, gamma, beta, dtype):
    scale = gamma * radicand**-0.5
    return x * scale + (beta - mean * scale)


def rounded_before_gamma(x, mean, radicand, gamma, beta, dtype):
    """As in Llama, the normalized value is rounded to the dtype, and the rest is computed in that dtype."""
    return wide((wide(((x - mean) / np.sqrt(radicand)).astype(dtype)) * gamma).astype(dtype)) + beta


ENDINGS = {each.__name__: each for each in (divided, rough_reciprocal, folded, rounded_before_gamma)}


def layer_norm(moments, ending, input, gamma, beta, epsilon):
    mean, var = moments(x := wide(input))
    return ending(x, mean, var + epsilon, wide(gamma), wide(beta), input.dtype).astype(input.dtype)


def rms_norm(total, ending, input, gamma, epsilon):
    x = wide(input)
    return ending(x, 0, total(x * x) / x.shape[-1] + epsilon, wide(gamma), 0, input.dtype).astype(input.dtype)


def l2_norm(total, input, epsilon):
    x = wide(input)
    return (x * (1 / np.maximum(np.sqrt(total(x * x)), epsilon))).astype(input.dtype)


def group_norm(moments, ending, input, gamma, beta, epsilon, groups, layout):
    x = wide(input if layout == "NCHW" else np.moveaxis(input, -1, 1))
    mean, var = (
        np.repeat(each.reshape(len(x), groups, 1, 1), x.shape[1] // groups, axis=1)
        for each in moments(x.reshape(len(x) * groups, -1))
    )
    y = ending(x, mean, var + epsilon, wide(gamma)[:, None, None], wide(beta)[:, None, None], input.dtype)
    return (y if layout == "NCHW" else np.moveaxis(y, 1, -1)).astype(input.dtype)


def instance_norm(moments, ending, input, gamma, beta, epsilon, layout):
    return group_norm(moments, ending, input, gamma, beta, epsilon, gamma.size, layout)


def batch_norm(ending, input, mean, var, gamma, beta, epsilon, layout):
    mean, var, gamma, beta = (wide(v)[:, None, None] if layout == "NCHW" else wide(v) for v in (mean, var, gamma, beta))
    return ending(wide(input), mean, var + epsilon, gamma, beta, input.dtype).astype(input.dtype)


def fuse(weights, mean, var, bias, gamma, beta, epsilon, weights_format, groups):
    scale, w = wide(gamma) / np.sqrt(wide(var) + epsilon), wide(weights)
    if weights_format == "IOHW":
        fused = w.reshape(groups, -1, *w.shape[1:]) * scale.reshape(groups, 1, -1, 1, 1)
    elif weights_format == "HWIM":
        fused = w * scale.reshape(w.shape[2:])
    else:
        fused = w * scale.reshape([-1 if axis == "O" else 1 for axis in weights_format])
    return fused.reshape(w.shape).astype(weights.dtype), wide(bias) * scale + (wide(beta) - wide(mean) * scale)


def window_sums(squares, axis, before, after, running=False):
    padded = np.pad(np.moveaxis(squares, axis, 0), [(before + 1, after), (0, 0), (0, 0), (0, 0)])
    extent, size = squares.shape[axis], before + after + 1
    if running:  # As in Caffe, add the value that enters the window and subtract the one that leaves.
        steps = np.stack([padded[size:], -padded[:extent]], axis=1).reshape(-1, *padded.shape[1:])
        sums = np.cumsum(np.concatenate([padded[:size], steps]), axis=0)[size + 1 :: 2]
    else:
        sums = sum(padded[1 + offset : 1 + offset + extent] for offset in range(size))
    return np.moveaxis(sums, 0, axis)


def lrn(running, input, size, alpha, beta, kappa, type, is_scaled, even_window, layout):
    x = wide(input)
    axes = {"cross_map": "C", "in_map_1d": "W", "in_map_2d": "HW"}[type]
    before = size // 2 if even_window == "low" else (size - 1) // 2
    total = x * x
    for axis in axes:
        total = window_sums(total, layout.index(axis), before, size - 1 - before, running)
    base = kappa + (alpha / size ** len(axes) if is_scaled else alpha) * total
    return (x * np.exp(-beta * np.log(base)) if running else x / base**beta).astype(input.dtype)


def erf(x):
    return np.vectorize(math.erf, [x.dtype])(x)


ACTIVATIONS = [
    ("relu", lambda x: np.maximum(x, 0)),
    ({"function": "bounded_relu", "upper": 6}, lambda x: np.clip(x, 0, 6)),
    ({"function": "lu_bounded_relu", "lower": -0.3, "upper": 50.1}, lambda x: np.clip(x, -0.3, 50.1)),
    ({"function": "leaky_relu", "slope": 0.1}, lambda x: np.maximum(x, 0.1 * x)),
    ("elu", lambda x: np.where(x > 0, x, np.exp(x) - 1)),
    ("soft_relu", lambda x: np.where(x > 40, x, np.log(1 + np.exp(x)))),
    ("logistic", lambda x: 1 / (1 + np.exp2(-1.4426950408889634 * x))),
    ("logistic", lambda x: 0.5 + 0.5 * np.tanh(x / 2)),
    ("tanh", lambda x: 1 - 2 / (np.exp(2 * x) + 1)),
    ({"function": "tanh", "scale": 1.7, "slope": 0.67}, lambda x: 1.7 * np.tanh(0.67 * x)),
    ({"function": "linear", "slope": 0.3, "offset": -1.1}, lambda x: 0.3 * x - 1.1),
    ("hard_swish", lambda x: x * np.clip(x * (1 / 6) + 0.5, 0, 1)),
    ("swish", lambda x: x * (1 / (1 + np.exp(-x)))),
    ("gelu", lambda x: 0.5 * x * (1 + erf(x * 0.7071067811865476))),
    ("abs", np.abs),
    ("square", np.square),
    ("sqrt", np.sqrt),
]


def activation(function, input):
    return function(wide(input)).astype(input.dtype)


def activated_layer_norm(function, input, gamma, beta, epsilon):
    """Runs the activation as a second kernel, so that its argument is rounded to the dtype."""
    return activation(function, layer_norm(MOMENTS["one_by_one"], folded, input, gamma, beta, epsilon))


def all_spellings():
    """Yields (name, operator, function, options) for each sound kernel."""
    for index, (moments_name, moments) in enumerate(MOMENTS.items()):
        for name, ending in ENDINGS.items():
            yield f"layer-{moments_name}-{name}", "layer_normalization", partial(layer_norm, moments, ending), {}
        ending, options = list(ENDINGS.values())[index % 4], {"layout": ("NCHW", "NHWC")[index % 3 % 2]}
        yield f"group-{moments_name}", "group_normalization", partial(group_norm, moments, ending), options
        yield f"instance-{moments_name}", "instance_normalization", partial(instance_norm, moments, ending), options
    yield "group-32", "group_normalization", partial(group_norm, MOMENTS["8_lanes"], folded), {"groups": 32}
    for total_name, total in SUMS.items():
        for name, ending in ENDINGS.items():
            yield f"rms-{total_name}-{name}", "rms_normalization", partial(rms_norm, total, ending), {}
        yield f"l2-{total_name}", "l2_normalization", partial(l2_norm, total), {}
    for epsilon in (0, 1e-12, 1e-6):
        kernel = partial(layer_norm, MOMENTS["one_by_one"], folded)
        yield f"layer-epsilon-{epsilon}", "layer_normalization", kernel, {"epsilon": epsilon}
        yield f"l2-epsilon-{epsilon}", "l2_normalization", partial(l2_norm, one_by_one), {"epsilon": epsilon}
        yield f"batch-epsilon-{epsilon}", "batch_normalization", partial(batch_norm, folded), {"epsilon": epsilon}
    for layout in ("NCHW", "NHWC"):
        for name, ending in ENDINGS.items():
            yield f"batch-{name}-{layout}", "batch_normalization", partial(batch_norm, ending), {"layout": layout}
    for weights_format in ("OIHW", "OHWI", "HWIO", "HWIM", "IOHW", "HWOI"):
        yield f"fuse-{weights_format}", "fuse_batch_normalization", fuse, {"weights_format": weights_format}
    for name, running, options in (
        ("across", False, {}),
        ("running", True, {}),
        ("even", False, {"even_window": "low", "layout": "NHWC"}),
        ("unscaled", False, {"is_scaled": False}),
        ("alexnet", True, {"size": 5, "alpha": 1e-4, "beta": 0.75, "kappa": 2}),
        ("width", False, {"type": "in_map_1d"}),
        ("plane", False, {"type": "in_map_2d", "layout": "NHWC"}),
    ):
        yield f"lrn-{name}", "local_response_normalization", partial(lrn, running), options
    for index, (attribute, function) in enumerate(ACTIVATIONS):
        name, options = attribute if isinstance(attribute, str) else attribute["function"], {"activation": attribute}
        yield f"activation-{index}-{name}", "activation", partial(activation, function), options
        yield f"layer-{index}-{name}", "layer_normalization", partial(activated_layer_norm, function), options


def added_first(kernel, rounded, input, residual, gamma, epsilon):
    """vLLM's fused kernel normalizes the rounded sum, and its Python twin the sum before it is rounded."""
    total = wide(input) + wide(residual)
    output = kernel(input=total.astype(input.dtype) if rounded else total, gamma=gamma, epsilon=epsilon)
    return output.astype(input.dtype), total.astype(input.dtype)


def quantized(x, output_dtype, output_quantization):
    if not output_quantization:
        return x
    limits = np.iinfo(output_dtype)
    steps = np.rint(np.nan_to_num(wide(x)) * (1 / output_quantization["scale"])) + output_quantization["zero_point"]
    return steps.clip(limits.min, limits.max).astype(output_dtype)


def converting(kernel):
    """Wraps a kernel: dequantizes its input as s · q − s · z, and quantizes its output."""

    def convert(input, quantization, output_dtype, output_quantization, **others):
        if quantization:
            scale = np.float32(quantization["scale"])
            input = wide(input) * scale - scale * quantization["zero_point"]
        return quantized(kernel(input=input, **others), output_dtype, output_quantization)

    own = list(inspect.signature(convert).parameters.values())[1:-1]
    convert.__signature__ = inspect.Signature([*inspect.signature(kernel).parameters.values(), *own])
    return convert


def image(is_folded, input, mean, std, rescale, reverse_channels, layout, output_layout):
    x, mean, std = wide(input if layout == "NHWC" else np.moveaxis(input, 1, -1)), wide(mean), wide(std)
    x = x[..., ::-1] if reverse_channels else x
    y = x * (rescale / std) - mean / std if is_folded else (x * rescale - mean) / std
    return (y if (output_layout or layout) == "NHWC" else np.moveaxis(y, -1, 1)).astype(input.dtype)


def extension_spellings():
    """Like `all_spellings`, for residuals, images and integers. Their options include the dtype."""
    layer, rms = partial(layer_norm, MOMENTS["one_by_one"], folded), partial(rms_norm, one_by_one, rounded_before_gamma)
    for dtype in ("float32", "float16", "bfloat16"):
        for rounded in (True, False):
            for name, kernel in (("layer", partial(layer, beta=np.zeros(1, dtype))), ("rms", rms)):
                function = partial(added_first, kernel, rounded)
                yield f"{name}-residual-{rounded}-{dtype}", f"{name}_normalization", function, {"dtype": dtype}
    for dtype, options in (
        ("uint8", {"rescale": 1 / 255, "layout": "NHWC", "output_layout": "NCHW", "reverse_channels": True}),
        ("int8", {"rescale": 1, "output_layout": "NHWC"}),
        ("float16", {"rescale": 1 / 255}),
    ):
        for is_folded in (True, False):
            function = converting(partial(image, is_folded))
            yield f"image-{is_folded}-{dtype}", "image_normalization", function, {"dtype": dtype, **options}
    to_uint8 = {"output_dtype": "uint8", "output_quantization": {"scale": 0.04, "zero_point": 120}}
    for operator, kernel, options in (
        ("layer_normalization", layer, {}),
        ("rms_normalization", rms, {}),
        ("l2_normalization", partial(l2_norm, pairwise), {}),
        ("group_normalization", partial(group_norm, MOMENTS["welford_32_lanes"], divided), {}),
        ("batch_normalization", partial(batch_norm, folded), {}),
        ("activation", partial(activation, np.tanh), {"activation": "tanh"}),
    ):
        for index, types in enumerate(
            (
                {"dtype": "uint8", "quantization": {"scale": 1}},
                {"dtype": "int8"},
                {"dtype": "uint8", **to_uint8},
                {"dtype": "bfloat16", **to_uint8},
            )
        ):
            yield f"{operator}-integers-{index}", operator, converting(kernel), options | types
