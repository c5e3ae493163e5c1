"""The float64 definitions against ONNX Runtime in float32, for the seven operators that have a twin in ONNX."""

import os

import numpy as np
import pytest

from tests.cases import CASES
from tests.cases.case import BATCH, GROUP, INSTANCE, L2, LAYER, LRN, RMS, batch_norm, lrn, statistical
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


@pytest.mark.parametrize("case", SAMPLES, ids=lambda case: case.id)
def test_definition(case):
    op_type, slots = next((name, twin[2]) for name, twin in TWINS.items() if twin[1] == case.operator)
    theirs = {ours: name for name, ours in RENAMED.items()}
    attributes = {theirs.get(name, name): value for name, value in case.attributes.items() if name != "type"}
    values, helper = case.values(), onnx.helper
    inputs = [helper.make_tensor_value_info(slot, onnx.TensorProto.FLOAT, values[slot].shape) for slot in slots]
    output = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, case.shape)
    graph = helper.make_graph([helper.make_node(op_type, slots, ["output"], **attributes)], "twin", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (expected,) = session.run(None, values)
    np.testing.assert_allclose(case.model.reference(values, case.layout)["output"], expected, rtol=1e-5, atol=1e-5)


def test_the_case_list_has_conformance_cases_for_every_twin():
    covered = {case.operator for case in CASES if case.label.startswith("onnx-")}
    assert covered == {BATCH, LRN, INSTANCE, GROUP, LAYER, RMS, L2}
