"""Breaks each validation rule, and checks the problem's code, its field and the numbers in its message."""

import re
from math import inf, nan

import pytest

from normserve.codecs.limits import TensorLimits
from normserve.engine.requests.build import build_operator
from normserve.errors import Invalid
from normserve.operators import OPERATORS
from tests.cases import VERDICTS
from tests.cases.case import BATCH, FUSE, GROUP, IMAGE, INSTANCE, L2, LAYER, LRN, RMS


def t(*shape, **rest):
    return {"shape": list(shape), **rest}


X, DOUBLE = t(2, 6, 5, 7), t(2, 6, 5, 7, dtype="float64")
VALID = {
    BATCH: {"input": X, "mean": t(6), "var": t(6), "epsilon": 1e-5},
    FUSE: {"weights": t(6, 4, 3, 3), "mean": t(6), "var": t(6), "epsilon": 1e-5, "weights_format": "OIHW"},
    LRN: {"input": X, "size": 5, "alpha": 1e-4, "beta": 0.75},
    "activation": {"input": X, "activation": "relu"},
    INSTANCE: {"input": X, "epsilon": 1e-5},
    GROUP: {"input": X, "groups": 3, "epsilon": 1e-5},
    LAYER: {"input": X, "epsilon": 1e-5},
    RMS: {"input": X, "epsilon": 1e-5},
    L2: {"input": X},
    IMAGE: {"input": t(2, 5, 7, 3, dtype="uint8", layout="NHWC"), "mean": t(3), "std": t(3), "rescale": 1},
}
CONVERTING = [name for name in VALID if name not in (FUSE, LRN)]
ACTIVATED = [name for name in VALID if name not in (FUSE, LRN, IMAGE)]
WITH_EPSILON = [name for name in VALID if name not in (LRN, IMAGE, "activation")]


def draft(operator, request):
    return build_operator(OPERATORS[operator], request, TensorLimits())


def f(function, **parameters):
    return {"activation": {"function": function, **parameters}}


def q(scale, zero_point=0, dtype="uint8"):
    return {"input": X | {"dtype": dtype, "quantization": {"scale": scale, "zero_point": zero_point}}}


def to(dtype, scale=None, zero_point=0):
    quantization = None if scale is None else {"scale": scale, "zero_point": zero_point}
    return {"output_dtype": dtype, "output_quantization": quantization}


# The operator, what is changed in its valid request, and the one problem: code, field, a pattern for the message.
BROKEN = [
    (BATCH, {"input": t(6)}, "rank_mismatch", "input", r"rank 1, shape \[6\], but needs 2"),
    (BATCH, {"mean": t(3)}, "channel_mismatch", "mean", r"3 values, but input has 6 channels \(axis 1, NCHW\)$"),
    (BATCH, {"var": t(1)}, "channel_mismatch", "var", "1 values, but input has 6"),
    (BATCH, {"beta": t(7)}, "channel_mismatch", "beta", '"layout": "NHWC" would fit'),
    (BATCH, {"gamma": t(5)}, "channel_mismatch", "gamma", r"reversed shape \[7, 5, 6, 2\] would fit"),
    (
        BATCH,
        {"input": t(32, 13, 6), "mean": t(13), "var": t(13), "beta": t(6)},
        "channel_mismatch",
        "beta",
        r"\[1, 6, 13, 32\] would fit, which is yours reversed, after a batch of 1",
    ),
    (BATCH, {"input": t(-1, 3, 6), "mean": t(3), "var": t(3), "beta": t(6)}, "channel_mismatch", "beta", "fit$"),
    (
        BATCH,
        {"input": t(2, 5, 7, 6, layout="NHWC"), "mean": t(5)},
        "channel_mismatch",
        "mean",
        'axis 3, NHWC.*"NCHW" would fit',
    ),
    (BATCH, {"gamma": t(1, 6, 1, 1)}, "rank_mismatch", "gamma", r"\[1, 6, 1, 1\], but must be 1-D"),
    (BATCH, {"input": t(2, -1), "var": t(4)}, "channel_mismatch", "var", "4 values, but mean has 6"),
    (BATCH, {"var": [1, 1, -1, 1, -2, 1]}, "variance_not_positive", "var", r"2 of 6 channels, first at var\[2\]"),
    (BATCH, {"var": [1, 1, 1, 1, 1, 0], "epsilon": 0}, "variance_not_positive", "var", r"var\[5\]"),
    (BATCH, {"var": [1, 1, 0, 1, 1, 1], "epsilon": 1e-80}, "out_of_range", "var", r"too large for float32 at var\[2\]"),
    (BATCH, {"var": ["NaN", 1, 1, 1, 1, 1]}, "variance_not_positive", "var", r"var\[0\]"),
    (BATCH, {"output": t(2, 6, 5, 8)}, "shape_mismatch", "output", r"\[2, 6, 5, 8\].*\[2, 6, 5, 7\]"),
    (BATCH, {"output": {"dtype": "float16"}}, "dtype_mismatch", "output", "float16.*float32"),
    (BATCH, {"output": {"layout": "NHWC"}}, "layout_mismatch", "output", "NHWC.*NCHW"),
    (FUSE, {"bias": t(4)}, "channel_mismatch", "bias", "4 values, but .* 6 output channels as OIHW.*IOHW would fit"),
    (FUSE, {"mean": t(3)}, "channel_mismatch", "mean", r"HWIO or HWOI would fit.*reversed shape \[3, 3, 4, 6\]"),
    (FUSE, {"var": [0] * 6, "epsilon": 0}, "variance_not_positive", "var", "6 of 6"),
    (FUSE, {"weights": t()}, "rank_mismatch", "weights", "rank 0.*1 or more as OIHW"),
    *(
        (FUSE, {"weights": t(6), "weights_format": name}, "rank_mismatch", "weights", f"2 or more as {name}")
        for name in ("HWIM", "IOHW", "HWOI")
    ),
    (FUSE, {"weights": t(6, 4, 3, 3, layout="NHWC")}, "layout_mismatch", "weights.layout", "weights_format"),
    (FUSE, {"groups": 0}, "out_of_range", "groups", "is 0"),
    (FUSE, {"groups": 2}, "groups_mismatch", "groups", "only IOHW"),
    (FUSE, {"groups": 4, "weights_format": "IOHW"}, "groups_mismatch", "groups", "4, which does not divide the 6"),
    (FUSE, {"fused_bias": t(6, dtype="float64")}, "dtype_mismatch", "fused_bias", "float64.*float32"),
    (LRN, {"input": t(6)}, "rank_mismatch", "input", "needs 2"),
    (LRN, {"input": t(2, 6), "type": "in_map_1d"}, "rank_mismatch", "input", "needs 3"),
    (LRN, {"input": t(2, 6, 5), "type": "in_map_2d"}, "rank_mismatch", "input", "rank 3.*needs rank 4"),
    (LRN, {"input": t(2, 6, 5, 7, 1), "type": "in_map_2d"}, "rank_mismatch", "input", "rank 5.*needs rank 4"),
    *((LRN, {"size": size}, "out_of_range", "size", f"is {size}; it must be 1 to 255") for size in (-1, 0, 256)),
    (LRN, {"size": 4}, "even_window_required", "even_window", "size 4.*high.*ONNX.*low.*PyTorch"),
    *((LRN, {name: nan}, "not_finite", name, "nan") for name in ("alpha", "beta", "kappa")),
    *((LRN, {name: 1e39}, "out_of_range", name, r"1e\+39.*float32") for name in ("alpha", "beta", "kappa")),
    (LRN, {"kappa": 1e-40}, "out_of_range", "kappa", "1e-40.*float64"),
    (INSTANCE, {"input": t(2, 6)}, "rank_mismatch", "input", "needs 3"),
    *((name, {"gamma": t(3)}, "channel_mismatch", "gamma", "3 values, but input has 6") for name in (INSTANCE, GROUP)),
    (GROUP, {"input": t(6)}, "rank_mismatch", "input", "needs 2"),
    (GROUP, {"groups": 0}, "out_of_range", "groups", "is 0"),
    (GROUP, {"groups": 4}, "groups_mismatch", "groups", r"4, which does not divide input's 6 channels \(NCHW\)$"),
    (GROUP, {"groups": 7}, "groups_mismatch", "groups", '"NHWC" would fit'),
    (GROUP, {"input": t(2, -1, 5), "beta": t(4)}, "groups_mismatch", "groups", "4 channels"),
    *(
        (name, {"axis": axis}, "out_of_range", "axis", f"is {axis}.*-4 to 3")
        for name in (LAYER, RMS, L2)
        for axis in (4, -5)
    ),
    *((name, {"input": t()}, "rank_mismatch", "input", "rank 0") for name in (LAYER, RMS, L2)),
    (LAYER, {"beta": t(1)}, "shape_mismatch", "beta", r"\[1\], but input has \[7\]"),
    (LAYER, {"gamma": t(2)}, "shape_mismatch", "gamma", r"reversed shape \[7, 5, 6, 2\]"),
    (LAYER, {"input": t(2, -1), "gamma": t(3), "beta": t(4)}, "shape_mismatch", "beta", r"\[4\].*\[3\]"),
    (RMS, {"gamma": t(5, 7)}, "shape_mismatch", "gamma", '"axis": -2 would fit'),
    (LAYER, {"epsilon": 1e-40}, "out_of_range", "epsilon", "1e-40.*float32"),
    *((name, {"epsilon": -1e-5}, "out_of_range", "epsilon", "-1e-05.*negative") for name in WITH_EPSILON),
    *((name, {"epsilon": value}, "not_finite", "epsilon", str(value)) for name in WITH_EPSILON for value in (nan, inf)),
    *(
        (name, f("lu_bounded_relu", lower=6, upper=2), "lower_above_upper", "activation.lower", r"\(6\).*\(2\)")
        for name in ACTIVATED
    ),
    ("activation", f("bounded_relu", upper=nan), "not_finite", "activation.upper", "nan"),
    ("activation", f("leaky_relu", slope=1e39), "out_of_range", "activation.slope", r"1e\+39"),
    *((LAYER, q(scale), "out_of_range", "input.quantization.scale", "must be positive") for scale in (0, -0.5)),
    *((LAYER, q(scale), "not_finite", "input.quantization.scale", "finite") for scale in (nan, inf)),
    *((LAYER, q(scale), "out_of_range", "input.quantization.scale", "reciprocal") for scale in (1e-39, 1e39)),
    (LAYER, q(1, 256), "out_of_range", "input.quantization.zero_point", "256, but uint8 holds 0 to 255$"),
    (LAYER, q(1, 128, "int8"), "out_of_range", "input.quantization.zero_point", "-128 to 127; it would fit uint8"),
    (LAYER, q(1, 0, "float16"), "unexpected_quantization", "input.quantization", "the tensor is float16"),
    (BATCH, q(1e37) | {"var": [1e-6] * 6}, "out_of_range", "var", "times the input's scale"),
    (BATCH, {"mean": t(6, dtype="int8")}, "unsupported_dtype", "mean", "parameters are floats"),
    (LRN, q(1), "unsupported_dtype", "input", "takes floats only"),
    (FUSE, {"weights": t(6, 4, dtype="int8")}, "unsupported_dtype", "weights", "takes floats only"),
    *((name, to("int8"), "missing_field", "output_quantization", "required") for name in CONVERTING),
    *((name, to("float64"), "dtype_mismatch", "output_dtype", "both are float64") for name in CONVERTING),
    (RMS, {"input": DOUBLE} | to("float32"), "dtype_mismatch", "output_dtype", "both are float64"),
    (RMS, to(None, 1), "unexpected_quantization", "output_quantization", "float32; set output_dtype"),
    (RMS, q(1) | to("float16", 1), "unexpected_quantization", "output_quantization", "the output is float16"),
    (RMS, to("uint8", 0), "out_of_range", "output_quantization.scale", "must be positive"),
    (RMS, to("uint8", 1, -1), "out_of_range", "output_quantization.zero_point", "it would fit int8"),
    (
        RMS,
        q(1) | {"output": {"dtype": "uint8"}},
        "dtype_mismatch",
        "output",
        "for uint8, set output_dtype",
    ),
    (RMS, to("int8", 1) | {"output": {"quantization": {"scale": 2}}}, "quantization_mismatch", "output", "scale 2.0"),
    *(
        (name, {"residual": t(1, 6, 5, 7)}, "shape_mismatch", "residual", r"\[1, 6, 5, 7\].*not broadcast")
        for name in (BATCH, LAYER, RMS)
    ),
    (RMS, {"residual": X | {"dtype": "float16"}}, "dtype_mismatch", "residual", "float16, but input is float32"),
    (BATCH, {"residual": X | {"layout": "NHWC"}}, "layout_mismatch", "residual", "NHWC, but input is NCHW"),
    (LAYER, q(1) | {"residual": X}, "unsupported_dtype", "residual", "floats only, but input is uint8"),
    (LAYER, {"sum": X}, "missing_field", "residual", "a sum only with a residual"),
    (LAYER, {"residual": X, "sum": t(3)}, "shape_mismatch", "sum", r"\[3\]"),
    (IMAGE, {"input": t(5, 7, 3, layout="NHWC")}, "rank_mismatch", "input", "height, width, channels; add the batch"),
    (IMAGE, {"mean": t(5)}, "channel_mismatch", "mean", '"layout": "NCHW" would fit'),
    (IMAGE, {"std": [1, 0, -0.0]}, "std_is_zero", "std", r"2 of 3 channels, first at std\[1\]"),
    (IMAGE, {"std": [1, 1, 1e-30], "rescale": 1e10}, "out_of_range", "std", r"too large for float32 at std\[2\]"),
    (IMAGE, {"rescale": nan}, "not_finite", "rescale", "nan"),
    (IMAGE, {"output": {"layout": "NCHW"}}, "layout_mismatch", "output", "set output_layout"),
]
# Schema errors, which are raised.
MISSHAPEN = [
    *(
        (name, {"epsilon": None}, "missing_field", "epsilon", "1e-5 in PyTorch.*1e-3 in Keras")
        for name in WITH_EPSILON
        if name != L2
    ),
    *((LRN, {name: None}, "missing_field", name, "required") for name in ("size", "alpha", "beta")),
    (FUSE, {"weights_format": None}, "missing_field", "weights_format", "square weights"),
    (GROUP, {"groups": None}, "missing_field", "groups", "required"),
    ("activation", {"activation": None}, "missing_field", "activation", "required"),
    (BATCH, {"activation": "bounded_relu"}, "missing_field", "activation.upper", '"function": "bounded_relu"'),
    (BATCH, f("linear", slope=2), "missing_field", "activation.offset", "required"),
    (BATCH, f("relu", upper=6), "unknown_field", "activation.upper", "not a parameter of relu"),
    (BATCH, {"activation": "clipped_relu"}, "unknown_value", "activation.function", "bounded_relu"),
    (BATCH, {"epsilon": "1e-5"}, "wrong_type", "epsilon", "number"),
    (BATCH, {"epsilon": True}, "wrong_type", "epsilon", "number"),
    (LRN, {"size": 2.5}, "wrong_type", "size", "integer"),
    (LRN, {"is_scaled": "false"}, "wrong_type", "is_scaled", "boolean"),
    (LRN, {"type": "across"}, "unknown_value", "type", "cross_map"),
    (LRN, {"activation": "relu"}, "unknown_field", "activation", "not a known field"),
    (RMS, {"beta": t(7)}, "unknown_field", "beta", "not a known field"),
    (GROUP, {"residual": X}, "unknown_field", "residual", "take it: batch_normalization, layer_normalization, rms"),
    (LRN, {"output_dtype": "float16"}, "unknown_field", "output_dtype", "only these operators take it"),
    (IMAGE, {"rescale": None}, "missing_field", "rescale", "forgotten 1/255"),
    (LAYER, q(1, 0.5), "wrong_type", "input.quantization.zero_point", "integer"),
    (LAYER, q(None), "missing_field", "input.quantization.scale", "required"),
    (LAYER, q([1, 2]), "wrong_type", "input.quantization.scale", "number"),
]
ALLOWED = [
    *((name, {"input": t(-1, -1, -1, -1)}) for name in VALID if name != FUSE),
    *((name, {"input": t(0, 6, 5, 7)}) for name in VALID if name not in (FUSE, IMAGE)),
    *((name, {"epsilon": 0}) for name in WITH_EPSILON),
    (BATCH, {"mean": t(-1), "gamma": None, "activation": None}),
    (BATCH, {"var": [-1e-6] * 6}),
    (BATCH, f("lu_bounded_relu", lower=2, upper=2)),
    (FUSE, {"weights": t(-1, 4, 3, 3)}),
    (FUSE, {"weights": t(-1, 2, 3, 3), "weights_format": "iohw", "groups": 3}),
    (LRN, {"size": 255.0, "type": "In_Map_2D"}),
    (LRN, {"size": 4, "even_window": "LOW"}),
    (LRN, {"input": DOUBLE, "alpha": 1e39, "kappa": 1e-40}),
    (LAYER, {"axis": -4, "gamma": X}),
    ("activation", {"input": t(), "activation": "GELU"}),
    *((LAYER, q(1, 3.0, name) | to(name, 0.5)) for name in ("U8", "qasymm8", "S8", "QASYMM8_SIGNED", "INT8")),
    (BATCH, {"input": t(2, 6, 6, layout="NHWC", dtype="bfloat16"), "residual": t(-1, 6, 6)}),
    (IMAGE, {"std": [-1, 1, 1], "output_layout": "nchw", "output": t(2, 3, 5, 7, layout="NCHW", dtype="float32")}),
]


def assert_only(problems, code, field, message):
    assert [(problem.code, problem.field) for problem in problems] == [(code, field)]
    assert re.search(message, problems[0].message)


@pytest.mark.parametrize(("operator", "changes", "code", "field", "message"), BROKEN)
def test_broken_rule(operator, changes, code, field, message):
    assert_only(draft(operator, VALID[operator] | changes).problems, code, field, message)


@pytest.mark.parametrize(("operator", "changes", "code", "field", "message"), MISSHAPEN)
def test_schema_error(operator, changes, code, field, message):
    with pytest.raises(Invalid) as caught:
        draft(operator, VALID[operator] | changes)
    assert_only(caught.value.problems, code, field, message)


@pytest.mark.parametrize(("operator", "changes"), ALLOWED)
def test_allowed(operator, changes):
    assert draft(operator, VALID[operator] | changes).problems == []


def test_every_broken_rule_is_listed():
    changes = {"mean": t(3), "var": [-1] * 6, "output": t(1), **f("lu_bounded_relu", lower=1, upper=0)}
    fields = {problem.field for problem in draft(BATCH, VALID[BATCH] | changes).problems}
    assert fields == {"mean", "var", "output", "activation.lower"}


@pytest.mark.parametrize(("dtype", "bias"), [("float16", "float32"), ("bfloat16", "float32"), ("float64", "float64")])
def test_the_fused_bias_is_never_a_half_type(dtype, bias):
    outputs = draft(FUSE, VALID[FUSE] | {"weights": t(6, 4, dtype=dtype)}).graph.output_descriptors
    found = {name: (output.shape, output.dtype) for name, output in outputs.items()}
    assert found == {"fused_weights": ((6, 4), dtype), "fused_bias": ((6,), bias)}


@pytest.mark.parametrize("verdict", VERDICTS, ids=lambda verdict: verdict.id)
def test_arm_compute_librarys_validate_rows(verdict):
    problems = draft(verdict.operator, verdict.request).problems
    assert {(problem.code, problem.field) for problem in problems} == verdict.problems
