"""Compares the float64 references with ONNX Runtime in float32, for every operator that ONNX also has."""

import os

import numpy as np
import pytest

from normserve.tensors import Descriptor, Quantization
from tests.cases import CASES
from tests.cases.case import BATCH, GROUP, I8, INSTANCE, L2, LAYER, LRN, RMS, U8, batch_norm, lrn, statistical
from tests.cases.conformance import RENAMED, TWINS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

SHAPE = (2, 6, 5, 7)
SAMPLES = [
    *(batch_norm("twin", shape, epsilon=0.01) for shape in (SHAPE, (3, 4), (2, 3, 2, 3, 4))),
    *(lrn("twin", SHAPE, size=size, kappa=2.0, alpha=1.5, beta=0.6) for size in (1, 3, 5, 9)),
    *(statistical("twin", INSTANCE, shape, epsilon=0.01) for shape in (SHAPE, (2, 3, 9))),
    *(statistical("twin", GROUP, SHAPE, groups=groups, epsilon=0.01) for groups in (1, 2, 6)),
    *(statistical("twin", name, SHAPE, axis=axis, epsilon=0.01) for name in (LAYER, RMS) for axis in (-1, 1, 0)),
    *(statistical("twin", L2, SHAPE, axis=axis) for axis in (-1, 1, 0)),
]


def run_node(op_type, inputs, outputs=("output",), domain="", **attributes):
    """The results of one node. An output with no name is not computed."""
    helper = onnx.helper
    sources = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    node = helper.make_node(op_type, list(inputs), outputs, domain=domain, **attributes)
    graph = helper.make_graph([node], "twin", sources, [helper.make_empty_tensor_value_info(o) for o in outputs if o])
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, inputs)


@pytest.mark.parametrize("case", SAMPLES, ids=lambda case: case.id)
def test_definition(case):
    op_type, slots = next((name, twin[2]) for name, twin in TWINS.items() if twin[1] == case.operator)
    theirs = {ours: name for name, ours in RENAMED.items()}
    attributes = {theirs.get(name, name): value for name, value in case.attributes.items() if name != "type"}
    values = case.values()
    (expected,) = run_node(op_type, {slot: values[slot] for slot in slots}, **attributes)
    np.testing.assert_allclose(case.model.reference(values, case.layout)["output"], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 5, 33), (7, 768)])
@pytest.mark.parametrize(
    ("operator", "op_type"), [(LAYER, "SkipLayerNormalization"), (RMS, "SkipSimplifiedLayerNormalization")]
)
def test_residual(operator, op_type, shape):
    case = statistical("twin", operator, shape, epsilon=0.01).with_residual()
    values = case.values()
    inputs = {slot: values[slot] for slot in ("input", "residual", "gamma", "beta") if slot in values}
    output, total = run_node(op_type, inputs, ["output", "", "", "sum"], "com.microsoft", epsilon=0.01)
    ours = case.model.reference(values, case.layout)
    np.testing.assert_array_equal(ours["sum"], total)
    np.testing.assert_allclose(ours["output"], output, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("dtype", "zero_point"), [(U8, 0), (U8, 101), (U8, 255), (I8, -128), (I8, 0), (I8, 3)])
@pytest.mark.parametrize("scale", [0.5, 0.0371])
def test_quantize_and_dequantize(dtype, scale, zero_point):
    """With the scale 0.5, every other value is a tie. The values pass both ends of the range."""
    numbers = {"scale": np.array(scale, np.float32), "zero_point": np.array(zero_point, dtype.numpy)}
    tensor = Descriptor((), dtype, quantization=Quantization(float(numbers["scale"]), zero_point))
    values = np.float32([*np.arange(-1100, 1100) / 4, np.inf, -np.inf, 1e30])
    np.testing.assert_array_equal(tensor.from_real(values), *run_node("QuantizeLinear", {"x": values, **numbers}))
    elements = np.arange(256, dtype=np.uint8).view(dtype.numpy)
    (real,) = run_node("DequantizeLinear", {"x": elements, **numbers})
    np.testing.assert_array_equal(tensor.to_real(elements).astype(np.float32), real)


def test_the_case_list_has_conformance_cases_for_every_onnx_equivalent():
    covered = {case.operator for case in CASES if case.label.startswith("onnx-")}
    assert covered == {BATCH, LRN, INSTANCE, GROUP, LAYER, RMS, L2}
