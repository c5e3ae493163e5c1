"""`compare` gives each usual mistake its hint and no other, and gives none to a right result."""

import numpy as np
import pytest

from normserve.check import check
from normserve.check.compare import compare
from normserve.operators import OPERATORS
from normserve.tensors import Descriptor
from tests.cases.case import BATCH, FUSE, L2, LAYER, LRN
from tests.check.plain import RMS, rms

RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(2, 4, 3, 5)).astype(np.float32), RNG.normal(size=(4, 4)).astype(np.float32)
MEAN, VAR, BIAS = RNG.uniform(0.01, 0.2, (3, 4)).astype(np.float32)


@pytest.fixture
def rng():
    """A generator for one test, whose draws then do not depend on the tests before it."""
    return np.random.default_rng(0)


def batch_norm(epsilon=1e-5, outside=False, channels_last=False, relu=True):
    x = X.reshape(2, 15, 4) if channels_last else X.reshape(2, 4, 15).swapaxes(1, 2)
    y = (x - MEAN) / (np.sqrt(VAR) + epsilon if outside else np.sqrt(VAR + epsilon))
    y = (y if channels_last else y.swapaxes(1, 2)).reshape(X.shape)
    return {"output": np.maximum(y, 0) if relu else y}


def lrn(coeff=1 / 3, shift=0):
    sums = [np.square(X[:, max(c - 1 + shift, 0) : c + 2 + shift]).sum(1) for c in range(4)]
    return {"output": X / (1 + coeff * np.stack(sums, 1)) ** 0.75}


def fuse(axis=0, bias_scaled=True):
    scale = 1 / np.sqrt(VAR + 1e-5)
    bias = (BIAS - MEAN) * scale if bias_scaled else BIAS - MEAN * scale
    return {"fused_weights": WEIGHTS * np.expand_dims(scale, 1 - axis), "fused_bias": bias}


def layer_norm(epsilon=1e-3, outside=False):
    deviation = X.std(-1, keepdims=True)
    divisor = deviation + epsilon if outside else np.sqrt(deviation**2 + epsilon)
    return {"output": (X - X.mean(-1, keepdims=True)) / divisor}


def l2(floor=4):
    return {"output": X / np.maximum(np.linalg.norm(X, axis=-1, keepdims=True), floor)}


STATISTICS = {"mean": MEAN, "var": VAR}
REQUESTS = {
    batch_norm: (BATCH, {"epsilon": 1e-5, "activation": "relu"}, {"input": X, **STATISTICS}),
    lrn: (LRN, {"size": 3, "alpha": 1, "beta": 0.75}, {"input": X}),
    fuse: (FUSE, {"epsilon": 1e-5, "weights_format": "OIHW"}, {"weights": WEIGHTS, "bias": BIAS, **STATISTICS}),
    layer_norm: (LAYER, {"epsilon": 1e-3}, {"input": X}),
    l2: (L2, {"epsilon": 4}, {"input": X}),
}


def compared(operator, values, outputs, tolerance=None):
    return compare(operator, values, {slot: Descriptor.of(each) for slot, each in values.items()}, outputs, tolerance)


def graded(implementation, outputs, tolerance=None):
    operator, attributes, values = REQUESTS[implementation]
    return compared(OPERATORS[operator](**attributes), values, outputs, tolerance)


@pytest.mark.parametrize("implementation", REQUESTS)
def test_a_right_result_passes_without_remarks(implementation):
    report = graded(implementation, implementation())
    assert (report["passed"], report["hints"], report["warnings"]) == (True, [], [])


@pytest.mark.parametrize(
    ("implementation", "fault", "hint"),
    [
        (batch_norm, {"epsilon": 1e-3}, "other_epsilon"),
        (batch_norm, {"outside": True}, "epsilon_outside_root"),
        (batch_norm, {"channels_last": True}, "other_layout"),
        (batch_norm, {"relu": False}, "missing_activation"),
        (lrn, {"coeff": 1}, "is_scaled_flipped"),
        (lrn, {"shift": 1}, "window_shifted"),
        (lrn, {"shift": -1}, "window_shifted"),
        (fuse, {"axis": 1}, "other_axis"),
        (fuse, {"bias_scaled": False}, "bias_not_scaled"),
        (layer_norm, {"epsilon": 1e-5}, "other_epsilon"),
        (layer_norm, {"outside": True}, "epsilon_outside_root"),
        (l2, {"floor": 2}, "epsilon_under_root"),
    ],
)
def test_a_usual_mistake_gets_its_hint(implementation, fault, hint):
    report = graded(implementation, implementation(**fault))
    assert (report["passed"], [found["code"] for found in report["hints"]]) == (False, [hint])


def test_a_window_along_the_other_layouts_channels_gets_both_hints():
    sums = [np.square(X[..., max(w - 1, 0) : w + 2]).sum(-1) for w in range(X.shape[-1])]
    report = graded(lrn, {"output": X / (1 + np.stack(sums, -1) / 3) ** 0.75})
    assert [hint["code"] for hint in report["hints"]] == ["other_axis", "other_layout"]


def test_another_fault_is_located_and_gets_no_hint():
    outputs = lrn()
    outputs["output"][1, 2, 0, 3] += 0.01
    report = graded(lrn, outputs)
    summary = report["outputs"]["output"]
    assert (report["passed"], report["hints"], summary["mismatches"]) == (False, [], 1)
    assert summary["worst"][0]["index"] == [1, 2, 0, 3]
    assert graded(lrn, outputs, tolerance=0.02)["passed"]


def test_warns_when_a_copy_of_the_input_would_pass(rng):
    alexnet, x = OPERATORS[LRN](size=5, alpha=1e-4, beta=0.75), rng.uniform(-1, 1, (1, 96, 5, 5)).astype(np.float32)
    report = compared(alexnet, {"input": x}, {"output": x})
    assert [warning["code"] for warning in report["warnings"]] == ["copy_would_pass"]


def test_the_bound_of_a_fused_bias_grows_with_beta():
    mean, var, beta = np.float32([[3000.1], [0.09], [10000.3]])
    values = {"weights": np.float32([[1]]), "mean": mean, "var": var, "beta": beta}
    fusion = OPERATORS[FUSE](epsilon=0, weights_format="OIHW")
    in_float32 = beta - mean / np.sqrt(var)
    assert compared(fusion, values, {"fused_bias": in_float32})["passed"]
    assert not compared(fusion, values, {"fused_bias": in_float32 + 1})["passed"]


def remarks(report):
    return report["passed"], report["verdict"], [each["code"] for each in report["hints"] + report["warnings"]]


def test_unit_noise_cannot_show_a_wrong_epsilon(rng):
    x = rng.normal(size=(4, 768)).astype(np.float32)
    report = compared(OPERATORS[RMS](epsilon=1e-5), {"input": x}, {"output": rms(x, 1, 1e-6)})
    assert report["passed"]
    assert "a wrong or missing epsilon" in report["warnings"][-1]["message"]


def test_a_tail_that_the_tolerance_hides_is_wrong(rng):
    x = rng.normal(size=(1, 100_000)).astype(np.float32)
    report = compared(OPERATORS[L2](), {"input": x}, {"output": x / np.linalg.norm(x[:, :-100])})
    assert remarks(report)[:2] == (True, "wrong")
    assert "passed_but_wrong" in remarks(report)[2]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_second_rounding_to_a_half_type_is_within_the_bound(dtype, rng):
    x, gamma = rng.normal(size=(8, 4096)).astype(dtype), rng.normal(1, 0.5, 4096).astype(dtype)
    report = compared(OPERATORS[RMS](epsilon=1e-6), {"input": x, "gamma": gamma}, {"output": gamma * rms(x, 1, 1e-6)})
    assert remarks(report) == (False, "right", ["rounding_only"])


def test_a_half_bias_is_judged_in_its_own_dtype(http):
    body = {"weights": {"data": [[1], [2]], "dtype": "float16"}, "mean": [1, 2], "var": [3, 5], "epsilon": 0}
    bias = np.float16([-(3**-0.5), -2 * 5**-0.5]).tolist()
    for stated, verdict in (({"data": bias, "dtype": "float16"}, "right"), (bias, "wrong")):
        request = body | {"weights_format": "OIHW", "fused_bias": stated}
        assert http.post(f"/v1/operators/{FUSE}/compare", json=request).json()["verdict"] == verdict


def test_integers_are_graded_in_steps(http):
    request = {
        "input": {"data": [0, 100, 103, 255], "dtype": "uint8", "quantization": {"scale": 0.1, "zero_point": 100}},
        "activation": "abs",
        "output_dtype": "int8",
        "output_quantization": {"scale": 0.08, "zero_point": -5},
    }
    right, low = (
        http.post("/v1/operators/activation/compare", json=request | {"output": [120, -5, third, 127]}).json()
        for third in (-1, -2)
    )
    assert (remarks(right), remarks(low)) == ((True, "right", []), (False, "wrong", []))
    assert low["outputs"]["output"]["worst"] == [{"index": [2], "expected": pytest.approx(-1.25), "actual": -2}]


def test_a_residual_that_is_left_out_is_named(rng):
    values = dict(zip(("input", "residual"), rng.normal(size=(2, 64, 1024)).astype(np.float16), strict=True))
    total, operator = values["input"] + values["residual"], OPERATORS[RMS](epsilon=1e-6)
    assert compared(operator, values, {"output": rms(total, 1, 1e-6), "sum": total})["verdict"] == "right"
    assert compared(operator, values, {"sum": np.nextafter(total, np.float16(9))})["verdict"] == "wrong"
    report = compared(operator, values, {"output": rms(values["input"], 1, 1e-6), "sum": total})
    assert remarks(report) == (False, "wrong", ["missing_residual"])


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_constant_or_nan_result_gets_no_hint(value, dtype, same_process, rng):
    def blank(input, beta, epsilon):
        return np.full_like(input, value)

    values = {"input": rng.normal(size=(4, 24)).astype(dtype), "beta": rng.normal(size=24).astype(dtype)}
    report = compared(OPERATORS[LAYER](epsilon=1e-5), values, {"output": blank(**values, epsilon=0)})
    assert remarks(report) == (False, "wrong", [])
    assert check(LAYER, blank, dtype=dtype, max_elements=64).hints == []


def compare_layer_norm(x, y, epsilon, tolerance=None):
    x, operator = np.asarray(x, np.float32), OPERATORS[LAYER](epsilon=epsilon)
    claimed = {"output": np.asarray(y, np.float32)}
    return compare(operator, {"input": x}, {"input": Descriptor.of(x)}, claimed, tolerance)


def test_a_result_typed_with_six_digits_is_no_one_pass_variance():
    assert compare_layer_norm([[1, 2, 3]], [[-1.22475, 0, 1.22475]], 0)["hints"] == []


@pytest.mark.parametrize(("mean", "error"), [(0, 1e-4), (15, 1e-2)])
def test_an_inexact_scale_is_no_one_pass_variance(rng, mean, error):
    x = (mean + rng.normal(size=(4, 4096))).astype(np.float32).astype(np.float64)
    y = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * (1 + error * np.array([[1], [-1], [0.5], [-0.5]]))
    reply = compare_layer_norm(x, y, 1e-12)
    assert (reply["verdict"], reply["hints"]) == ("wrong", [])


@pytest.mark.parametrize("mean", [60, 1000])
def test_a_one_pass_variance_is_named_where_the_mean_is_large(rng, mean):
    x = (mean + rng.normal(size=(8, 64))).astype(np.float32)
    centre = x.mean(1, keepdims=True)
    y = (x - centre) / np.sqrt(np.square(x).mean(1, keepdims=True) - centre**2)
    reply = compare_layer_norm(x, y, 1e-12, tolerance=0.01)
    assert [hint["code"] for hint in reply["hints"]] == ["one_pass_variance"]
    assert not any("one_pass_variance" in warning["message"] for warning in reply["warnings"])
