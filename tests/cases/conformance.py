"""ONNX's conformance cases for the seven operators that have a twin there. Without the onnx package there are none."""

from importlib import import_module
from importlib.util import find_spec

import numpy as np

from normserve.tensors import DType
from tests.cases.case import BATCH, GROUP, INSTANCE, L2, LAYER, LRN, RMS, Case, given

EPSILON = {"epsilon": 1e-5}
# Each twin's module of cases, our operator, our slots for its inputs, and ONNX's defaults.
TWINS = {
    "BatchNormalization": ("batch_normalization", BATCH, ("input", "gamma", "beta", "mean", "var"), EPSILON),
    "LRN": ("lrn", LRN, ("input",), {"alpha": 1e-4, "beta": 0.75, "even_window": "high"}),
    "InstanceNormalization": ("instance_normalization", INSTANCE, ("input", "gamma", "beta"), EPSILON),
    "GroupNormalization": ("groupnormalization", GROUP, ("input", "gamma", "beta"), EPSILON),
    "LayerNormalization": ("layernormalization", LAYER, ("input", "gamma", "beta"), EPSILON),
    "RMSNormalization": ("rmsnormalization", RMS, ("input", "gamma"), EPSILON),
    "LpNormalization": ("lpnormalization", L2, ("input",), {}),
}
FORMER_MODULES = {"batch_normalization": "batchnorm", "instance_normalization": "instancenorm"}  # in onnx 1.20
RENAMED = {"bias": "kappa", "num_groups": "groups"}


def cases():
    if not find_spec("onnx"):
        return
    registry = import_module("onnx.backend.test.case.node")
    attribute_value = import_module("onnx.helper").get_attribute_value
    with np.errstate(invalid="ignore"):
        for module, *_ in TWINS.values():
            name = module if find_spec(f"{registry.__name__}.{module}") else FORMER_MODULES[module]
            import_module(f"{registry.__name__}.{name}")
    for test in registry._NodeTestCases:
        node, *others = test.model.graph.node
        if others or node.op_type not in TWINS:
            continue
        attributes = {RENAMED.get(item.name, item.name): attribute_value(item) for item in node.attribute}
        if attributes.pop("training_mode", 0) or attributes.pop("p", 2) != 2:
            continue
        _, operator, slots, defaults = TWINS[node.op_type]
        inputs, outputs = test.data_sets[0]
        yield Case(
            f"onnx-{test.name.removeprefix('test_')}",
            operator,
            defaults | attributes,
            {slot: given(array) for slot, array in zip(slots, inputs, strict=False)},
            DType.of(inputs[0]),
            published={"output": outputs[0]},
            published_within=(test.rtol, test.atol),
        )
