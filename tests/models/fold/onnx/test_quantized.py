"""Folding into weights behind a DequantizeLinear. cases.py has the basic cases."""

import numpy as np
import pytest

from tests.models.onnx.models import Net, assert_equivalent
from tests.models.onnx.parts import quantized, quantized_conv


@pytest.mark.parametrize(("integer", "kept"), [(127, 1), (100, 0)])
def test_weights_that_would_overflow_once_dequantized_keep_their_batch_norm(fold, integer, kept):
    net = Net(dtype=np.float16, opset=19, ir_version=9)
    weights = net.DequantizeLinear(np.full((2, 3, 1, 1), integer, np.int8), net.floats([2, 2]), axis=0)
    y = net.Conv(net.input(1, 3, 2, 2), weights)
    given = {"gamma": net.floats([1, -1]), "mean": net.floats([0, 0]), "var": net.floats([1, 0])}
    report, _ = fold(net.model(net.bn(y, 2, **given, epsilon=1e-5)))
    assert report.kept == kept  # the quantization scale becomes 632
    assert all("overflow float16" in each.reason for each in report.batch_norms if not each.folded)


def test_the_node_keeps_its_name_and_metadata(fold):
    net = Net(ir_version=10)
    original = net.model(net.bn(quantized_conv(net), 4))
    original.graph.node[0].doc_string = "weights"
    original.graph.node[0].metadata_props.add(key="note", value="kept")
    assert fold(original)[1].graph.node[0] == original.graph.node[0]


@pytest.mark.parametrize("shared", [False, True])
def test_weights_may_be_transposed_on_their_way_to_the_layer(fold, shared):
    net = Net()
    weights = net.Transpose(net.Identity(net.Transpose(quantized(net, (3, 3, 3, 3), 2), perm=[1, 3, 0, 2])))
    outputs = [net.bn(net.bn(net.Conv(net.input(2, 3, 5, 5), weights), 3, gamma=net.floats([1, -2, 0])), 3)]
    original = net.model(outputs + [weights] * shared)
    report, folded = fold(original)
    assert report.kept == 0
    assert_equivalent(original, folded, 1e-5)
    assert [tensor.data_type for tensor in folded.graph.initializer if len(tensor.dims) == 4] == [3] * (1 + shared)
    assert shared or [node.name for node in folded.graph.node] == [node.name for node in original.graph.node[:-2]]
