"""Each way to write a norm gives a plan that agrees with ONNX Runtime on the whole model, or a reason."""

from dataclasses import replace

import numpy as np
import pytest

from normserve.client import Client
from normserve.models.plans.job import plan_ids
from normserve.models.workspace import open_workspace

onnx = pytest.importorskip("onnx")

from normserve.models.plans import extraction  # noqa: E402
from normserve.models.plans.check import checked_norms  # noqa: E402
from tests.models.norms.spellings import NORMS, SHAPE, Spelling, model_of  # noqa: E402
from tests.models.onnx.models import Net, session  # noqa: E402


@pytest.fixture(scope="module")
def client():
    with Client.in_process(backends="cpu") as client:
        yield client


@pytest.fixture
def read(tmp_path):
    def read(model):
        onnx.save(model, tmp_path / "model.onnx")
        with open_workspace(tmp_path / "model.onnx", None) as workspace:
            return checked_norms(workspace, [])[:2]

    return read


def configured(client, fields):
    return client.configure(fields.get("operator", "graph"), **fields)


def assert_agrees(client, read, model, shape, tolerance=2e-5):
    """The model must be one norm. Returns its plan."""
    ((_, fields, _),), skipped = read(model)
    plan = configured(client, fields)
    for size in (5, 0.003):
        x = (np.random.default_rng(1).normal(1, 2, shape) * size).astype(plan["inputs"]["input"]["dtype"])
        inputs = {"input": x, "residual": -0.5 * x} if "residual" in plan["inputs"] else {"input": x}
        outputs = client.run(plan, inputs)
        expected = session(model).run(None, {"x": x})[0]
        sign = np.sign(outputs["sum"]) if "sum" in outputs else 1  # as that model ends
        np.testing.assert_allclose(outputs["output"] * sign, expected, rtol=tolerance, atol=tolerance)
    assert (skipped, plan["inputs"]["input"]["shape"][0]) == ([], -1)
    return plan


NO_OPERATOR = {
    "MeanVarianceNormalization": "epsilon is not added under the square root",
    "tensorflow norm": "epsilon is not added under the square root",
    "torch std": "epsilon is not added under the square root",
    "transposed": "a gamma of the shape [1, 32, 1]",
}
COVERED = """nodes; llama; opset 9; keras; tf2onnx; flax; jax; paddle; torch normalize; torch group norm;
LayerNormalization; RMSNormalization; InstanceNormalization; GroupNormalization; LpNormalization;
SimplifiedLayerNormalization; SkipLayerNormalization; SkipSimplifiedLayerNormalization"""


@pytest.mark.parametrize("name", [name.strip() for name in COVERED.split(";")])
def test_each_exporters_norm(client, read, name):
    plan = assert_agrees(client, read, model_of(name), SHAPE)
    assert plan["operator"] in (f"{NORMS[name][1]}_normalization", "graph")


@pytest.mark.parametrize("name", NO_OPERATOR)
def test_a_norm_that_no_operator_computes_is_skipped(read, name):
    plans, (skipped,) = read(model_of(name))
    assert (plans, NO_OPERATOR[name] in skipped["reason"]) == ([], True)


def frozen(n, x):
    """torchvision's FrozenBatchNorm2d."""
    given = {name: n.constant(values.reshape(1, 4, 1, 1)) for name, values in n.statistics(4).items()}
    scale = n.Mul(given["gamma"], n.Div(n.floats(1), n.Sqrt(n.Add(given["var"], n.floats(1e-3)))))
    return n.Add(n.Mul(x, scale), n.Sub(given["beta"], n.Mul(given["mean"], scale)))


def frozen_channels_last(n, x):
    given = n.statistics(6)
    normalized = n.Div(n.Sub(x, given["mean"]), n.Sqrt(n.Add(given["var"], n.floats(1e-3))))
    return n.Add(n.Mul(normalized, given["gamma"]), given["beta"])


def spelled_over(axes, gamma_shape):
    def write(n, x):
        normalized = Spelling(affine=None).write(n, x, (2, 4, 5, 6), axes)
        return n.Add(n.Mul(normalized, n.normal(*gamma_shape)), n.normal(*gamma_shape))

    return write


IMAGES = {
    "batch norm": ("batch_normalization", lambda n, x: n.bn(x, 4)),
    "frozen": ("batch_normalization", frozen),
    "frozen, channels last": ("batch_normalization", frozen_channels_last),
    "LRN": ("local_response_normalization", lambda n, x: n.LRN(x, size=3, alpha=0.1, beta=0.6, bias=2.0)),
    "instance": ("instance_normalization", spelled_over((2, 3), (4, 1, 1))),
    "instance, channels last": ("instance_normalization", spelled_over((1, 2), (6,))),
    "one group": ("group_normalization", spelled_over((1, 2, 3), (4, 1, 1))),
    "two axes": ("layer_normalization", spelled_over((2, 3), (5, 6))),
    "ConvNeXt": ("graph", spelled_over((1,), (4, 1, 1))),
    "sum of squares": (
        "rms_normalization",
        lambda n, x: Spelling(None, mean="sum alone", affine=None).write(n, x, (6,)),
    ),
}


@pytest.mark.parametrize("name", IMAGES)
def test_norms_of_images_run_on_another_batch(client, read, name):
    n, (operator, write) = Net(), IMAGES[name]
    model = n.model(write(n, n.input("batch", 4, 5, 6, name="x")))
    assert assert_agrees(client, read, model, (3, 4, 5, 6))["operator"] == operator


def test_weights_and_epsilon_are_the_models_own_and_open_extents_stay_open(client, read):
    n = Net()
    gamma, beta = n.normal(8), n.normal(8)
    y = n.LayerNormalization(n.input(1, "tokens", 8, name="x"), gamma, beta, epsilon=1e-5)
    ((_, fields, tensors),), _ = read(n.model(y))
    by_hand = client.configure(
        "layer_normalization", input={"shape": [-1, -1, 8]}, gamma=gamma, beta=beta, epsilon=1e-5
    )
    assert (configured(client, fields)["digest"], tensors) == (by_hand["digest"], {"input": "x", "output": y})


def test_a_float16_model_gets_a_float16_plan(client, read):
    plan = assert_agrees(client, read, model_of("LayerNormalization", np.float16), SHAPE, tolerance=2e-3)
    assert plan["outputs"]["output"]["dtype"] == "float16"


def test_a_rank_that_inference_loses_is_found_by_a_run(read):
    n = Net()
    x = n.Squeeze(n.input("batch", 1, 8, name="x"))
    ((_, fields, _),), _ = read(n.model(n.LayerNormalization(x, n.normal(8)), ranks=2))
    assert fields["input"]["shape"] == [-1, 8]


@pytest.mark.parametrize("bias", [[], ["w"]])
def test_the_models_name_for_the_sum_is_given(client, read, bias):
    make = onnx.helper
    x, skip, y, total = (make.make_tensor_value_info(name, 1, [1, 3, 4]) for name in ("x", "skip", "y", "total"))
    inputs, outputs = ["x", "skip", "w", "w", *bias], ["y", "", "", "total"]
    node = make.make_node("SkipLayerNormalization", inputs, outputs, domain="com.microsoft")
    weights = onnx.numpy_helper.from_array(np.float32([1, 2, 3, 4]), "w")
    opsets = [make.make_opsetid("", 18), make.make_opsetid("com.microsoft", 1)]
    graph = make.make_graph([node], "g", [x, skip], [y, total], [weights])
    model = make.make_model(graph, opset_imports=opsets, ir_version=9)
    ((_, fields, names),), _ = read(model)
    feed = dict(zip(("x", "skip"), np.random.default_rng(0).standard_normal((2, 1, 3, 4), np.float32), strict=True))
    results = client.run(configured(client, fields), {slot: feed[names[slot]] for slot in ("input", "residual")})
    expected = dict(zip(("y", "total"), session(model).run(None, feed), strict=True))
    assert sorted(names[slot] for slot in results) == ["total", "y"]
    for slot, result in results.items():
        np.testing.assert_allclose(result, expected[names[slot]], atol=1e-5)


def test_weights_that_come_at_run_time_are_a_reason_to_skip(read):
    n = Net()
    plans, skipped = read(n.model(n.LayerNormalization(n.input(2, 8), n.input(8))))
    assert (plans, skipped) == ([], [{"norm": "layernormalization1", "reason": "its gamma is computed at run time"}])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "mistake",
    [
        lambda reading: replace(reading, shift=None),
        lambda reading: replace(reading, formula=replace(reading.formula, centred=False), shift=None),
        lambda reading: replace(reading, formula=reading.formula.for_input_times(1.1)),
    ],
    ids=["no beta", "no mean", "epsilon"],
)
def test_a_misread_norm_fails_its_check(read, monkeypatch, mistake, dtype):
    right = extraction.NormReader.readings
    monkeypatch.setattr(extraction.NormReader, "readings", lambda *given: map(mistake, right(*given)))
    plans, (skipped,) = read(model_of("nodes", dtype))
    assert (plans, "differs from the model's own nodes" in skipped["reason"]) == ([], True)


def test_ids():
    assert list(plan_ids("bert", ["/layer.0//ln", "a b (2)"])) == ["bert.layer.0.ln", "bert.a.b.2"]
    assert list(plan_ids("v2-", ["ln"])) + list(plan_ids("", ["/ln", "stats", "_x"])) == [
        *("v2-ln", "ln", "norm.stats", "norm._x")
    ]
    awkward = list(plan_ids("m", ["a/b", "a:b", "层", "归", "x" * 200, "x" * 201]))
    assert (len(set(awkward)), awkward[0], max(map(len, awkward))) == (6, "m.a.b", 128)
