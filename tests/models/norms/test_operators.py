"""Each norm operator, and ONNX's own expansion of it, against ONNX's conformance cases and ONNX Runtime's kernels."""

import importlib
import re

import numpy as np
import pytest
from onnx.backend.test.case import node as conformance

from normserve.models.float16.trace import Trace, Weights
from tests.models.float16.jobs import repair, rows
from tests.models.norms.test_find import find
from tests.models.onnx.models import Net, all_nodes, count, session

MODULES = "batch_normalization groupnormalization instance_normalization layernormalization lpnormalization lrn "
MODULES += "meanvariancenormalization rmsnormalization"
LAST_OPSET = 23
"""ONNX has cases for opsets that ONNX Runtime does not load yet."""
NAMES = r"test_(batchnorm|group_norm|instancenorm|l2norm|layer_norm|lrn|mvn|rms_norm)"


def cases():
    for module in MODULES.split():
        with np.errstate(invalid="ignore"):
            importlib.import_module(f"{conformance.__name__}.{module}")
    named = (case for case in conformance._NodeTestCases if re.match(NAMES, case.name))
    return [case for case in named if case.model.opset_import[0].version <= LAST_OPSET]


@pytest.mark.slow
@pytest.mark.parametrize("case", cases(), ids=lambda case: case.name)
def test_a_conformance_case_passes_after_a_repair(case):
    [(inputs, expected)] = case.data_sets
    feed = {info.name: array for info, array in zip(case.model.graph.input, inputs, strict=True)}
    new, report = repair(case.model, feed, all=True)
    [norm] = report.norms
    assert norm.repaired == ("lrn" not in case.name and "batchnorm" not in case.name)
    assert not norm.repaired or report.float16_error_after < 2e-2
    for actual, right in zip(session(new).run(None, feed), expected, strict=True):
        np.testing.assert_allclose(actual, right, rtol=case.rtol, atol=1e-5)


def test_the_fused_embedding_is_taken_apart():
    n = Net()
    ids, segments, mask = (n.input(2, 5, dtype=np.int32, name=name) for name in ("ids", "segments", "mask"))
    tables = [n.normal(count, 16) * 500 for count in (9, 7, 2)]
    outputs = n.EmbedLayerNormalization(
        ids, segments, *tables, n.normal(16), n.normal(16), mask, outputs=2, domain="com.microsoft"
    )
    old = n.model(n.Mul(outputs[0], n.Cast(n.Reshape(outputs[1], np.array([2, 1, 1])), to=1)), ranks=3)
    feed = {"ids": np.arange(10) % 9, "segments": np.arange(10) % 2, "mask": np.arange(10) < 8}
    feed = {name: array.reshape(2, 5).astype(np.int32) for name, array in feed.items()}
    new, report = repair(old, feed)
    assert (report.norms[0].float16, report.passed) == ("overflows", True)
    assert {node.domain for node in all_nodes(new)} == {""}
    np.testing.assert_allclose(session(new).run(None, feed)[0], session(old).run(None, feed)[0], atol=1e-4)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("channels_last", [0, 1])
def test_the_group_norms_that_the_runtime_has_only_for_gpus(channels_last, skip):
    n, x = Net(), rows((2, 6, 4, 5), 700)
    gamma, beta, added = n.normal(6), n.normal(6), n.normal(2, 6) * 300 * skip
    groups = (x + added[..., None, None]).reshape(2, 3, -1)
    y = ((groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)).reshape(x.shape)
    y = y * gamma[:, None, None] + beta[:, None, None]
    x, y = (np.moveaxis(each, 1, -1 if channels_last else 1) for each in (x, y))
    attributes = {"groups": 3, "activation": 1, "channels_last": channels_last, "domain": "com.microsoft"}
    inputs = n.input(*x.shape, name="x"), gamma, beta, *[added][:skip]
    new, report = repair(n.model(n.node("SkipGroupNorm" if skip else "GroupNorm", *inputs, **attributes)), x)
    assert (report.norms[0].float16, report.passed) == ("overflows", True)
    assert (count(new, "GroupNorm"), count(new, "SkipGroupNorm")) == (1, 0)
    [[actual]] = Trace(find(new), Weights(), strict=False).run({"x": x}).values()
    np.testing.assert_allclose(actual, y / (1 + np.exp(-y)), atol=1e-4)


def test_a_local_response_norm_is_judged_but_kept():
    n = Net()
    _, report = repair(n.model(n.LRN(n.input(1, 8, 3, 3, name="x"), size=5)), rows((1, 8, 3, 3), 700))
    assert [(norm.float16, norm.repaired) for norm in report.norms] == [("overflows", False)]
    assert not report.passed
