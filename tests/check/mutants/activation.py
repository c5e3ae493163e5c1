"""Wrong activation kernels."""

import numpy as np

from tests.check.mutants.arithmetic import f32, memory, padded
from tests.check.mutants.registry import mutant

ACTIVATION = "activation"


@mutant(ACTIVATION, "float32", None, set={"activation": "gelu"})
def gelu_by_tanh(input):
    """Uses the tanh approximation, which is up to 5e-4 away from the erf formula."""
    return 0.5 * input * (1 + np.tanh(0.7978845608 * (input + 0.044715 * input * input * input)))


@mutant(ACTIVATION, "float16", None, set={"activation": "gelu"})
def gelu_by_sigmoid(input):
    """Computes CLIP's quick GELU, x · sigmoid(1.702 x)."""
    x = f32(input)
    return (x / (1 + np.exp(-1.702 * x))).astype(input.dtype)


@mutant(
    ACTIVATION,
    "float32",
    None,
    verdict="fragile",
    set={"activation": "soft_relu"},
    source="https://github.com/tracel-ai/burn/issues/5373",
)
def soft_relu_overflows(input):
    """Takes the exponential first, which is infinite above 88.7."""
    return np.log1p(np.exp(input))


@mutant(
    ACTIVATION,
    "bfloat16",
    None,
    verdict="fragile",
    set={"activation": "tanh"},
    source="https://github.com/tiny-dnn/tiny-dnn/issues/347",
)
def tanh_overflows(input):
    """Divides two exponentials that are both infinite above 44.4."""
    grown = np.expm1(2 * f32(input))
    return (grown / (grown + 2)).astype(input.dtype)


@mutant(ACTIVATION, "float32", None, verdict="fragile", set={"activation": "relu"})
def relu_drops_nan(input):
    """Uses C's fmax, which turns a NaN into 0."""
    return np.fmax(input, 0)


@mutant(ACTIVATION, "float16", None, set={"activation": {"function": "bounded_relu", "upper": 6}})
def bounded_relu_unbounded(input):
    """Leaves out the upper bound."""
    return np.maximum(input, 0)


@mutant(ACTIVATION, "bfloat16", None, set={"activation": "hard_swish"})
def hard_swish_with_onnx_slope(input):
    """Gates with the default slope of ONNX's HardSigmoid, 0.2, in place of 1/6."""
    x = f32(input)
    return (x * np.clip(0.2 * x + 0.5, 0, 1)).astype(input.dtype)


@mutant(ACTIVATION, "float32", "not_written", set={"activation": {"function": "leaky_relu", "slope": 0.1}})
def leaky_relu_without_tail(input, output):
    """Has a loop over vectors of 4, and none over the elements that remain."""
    x = input.reshape(-1)[: input.size // 4 * 4]
    output.reshape(-1)[: x.size] = np.where(x > 0, x, 0.1 * x)


@mutant(ACTIVATION, "float16", "out_of_bounds", set={"activation": "relu"})
def relu_stores_whole_vectors(input, output):
    """Stores the last vector of 8 without a mask."""
    result = padded(np.maximum(input, 0).reshape(-1), 8)
    memory(output, 0, result.size)[:] = result
