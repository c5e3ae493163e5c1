"""Chains of Mul, Add, Sub and Div with constant operands, frozen initializers, and the sizes in the report."""

import numpy as np
import pytest

from tests.models.onnx.models import Net, assert_equivalent
from tests.models.onnx.parts import either, quantized

pytestmark = pytest.mark.usefixtures("in_process")
PADS = {"pads": [1] * 4}


def scaled(n, x, *shape):
    return n.Add(n.Mul(x, n.normal(*shape)), n.normal(*shape))


def relu(n):
    return n.Relu(n.input(2, 4, 5, 5))


def all_four(n):
    y = n.Div(n.Sub(n.normal(4, 1, 1), n.stem()), n.floats([[[2]], [[-3]], [[4]], [[5]]]))
    return n.Sub(n.Mul(n.normal(1), y), n.normal(1, 4, 1, 1))


def computed(n):
    deviation = n.Sqrt(n.Add(n.Abs(n.normal(4)), n.floats(1e-5)))
    return n.Mul(n.stem(), n.Reshape(n.Div(n.normal(4), deviation), [1, -1, 1, 1]))


def layer_norm(n):
    x = n.input(2, 3, 4)
    y = n.Div(x, n.Sqrt(n.Add(n.ReduceMean(n.Mul(x, x), axes=[-1]), n.floats(1e-5))))
    return n.Add(n.MatMul(scaled(n, y, 4), n.normal(4, 4)), n.normal(4))


def gelu(n, half=0.5):
    x = n.input(2, 4, 5, 5)
    return n.Mul(n.Mul(x, n.Add(n.Erf(x), n.floats(1))), n.floats(half))


CHAINS = {
    "after a convolution": (lambda n: scaled(n, n.stem(), 4, 1, 1), "Conv", [True]),
    "all four operators": (all_four, "Conv", [True]),
    "computed constants": (computed, "Conv", [True]),
    "channels last": (lambda n: scaled(n, n.Transpose(n.stem(), perm=[0, 2, 3, 1]), 4), "Conv Transpose", [True]),
    "behind a batch norm": (lambda n: scaled(n, n.bn(n.stem(), 4), 4, 1, 1), "Conv", [True]),
    "before a convolution": (lambda n: n.conv(scaled(n, relu(n), 4, 1, 1), 4, 2), "Relu Conv", [True]),
    "before padding": (lambda n: n.conv(scaled(n, relu(n), 4, 1, 1), 4, 2, **PADS), "Relu Add Conv", [False]),
    "a scale before padding": (lambda n: n.conv(n.Div(relu(n), n.floats(6)), 4, 2, **PADS), "Relu Conv", [True]),
    "after a Pad": (lambda n: scaled(n, n.Pad(n.stem(), [0, 0, 1, 1] * 2), 4, 1, 1), "Conv Pad Add", [False]),
    "along the width": (lambda n: scaled(n, n.stem(), 4), "Conv Mul Add", [False]),
    "two axes": (lambda n: n.Mul(n.Mul(n.stem(), n.normal(4, 1, 1)), n.normal(4)), "Conv Mul", [True, False]),
    "a bias": (lambda n: n.Add(n.stem(bias=False), n.normal(1, 4, 1, 1)), "Conv", []),
    "a MatMul's bias": (lambda n: n.Add(n.MatMul(n.input(2, 3), n.normal(3, 4)), n.normal(4)), "MatMul Add", []),
    "behind a MatMul": (lambda n: scaled(n, n.MatMul(n.input(2, 2, 3), n.normal(3, 4)), 4), "MatMul Add", [True]),
    "a factor of 1": (lambda n: n.Tanh(n.Mul(relu(n), n.floats([1]))), "Relu Tanh", [True]),
    "a divisor": (lambda n: n.Div(n.floats(2), n.stem()), "Conv Div", []),
    "stretching": (lambda n: n.Mul(n.stem(1), n.normal(4, 1, 1)), "Conv Mul", []),
    "a new axis": (lambda n: n.Mul(n.stem(), n.normal(1, 1, 1, 1, 1)), "Conv Mul", []),
    "read midway": (lambda n: [y := n.Mul(n.stem(), n.floats(2)), n.Sub(y, n.floats(1))], "Conv Sub", [True, False]),
    "integers": (lambda n: n.Cast(n.Mul(n.Shape(n.input("N", 2)), [2]), to=1), "Shape Mul Cast", []),
    "the end of a layer norm": (layer_norm, "Mul ReduceMean Add Sqrt Div Mul Add MatMul Add", [False, False]),
    "behind a GELU": (
        lambda n: n.conv(n.Mul(gelu(n), n.normal(4, 1, 1)), 4, 2),
        "Erf Add Mul Mul Conv",
        [False, False, True],
    ),
    "no GELU's half": (lambda n: n.conv(gelu(n, 0.7), 4, 2), "Erf Add Mul Conv", [False, True]),
    "in a branch": (lambda n: either(n, *[lambda: scaled(n, n.stem(), 4, 1, 1)] * 2), "If", [True, True]),
}


@pytest.mark.parametrize("name", CHAINS)
def test_each_chain_is_folded_wherever_that_is_exact(fold, name):
    build, left, outcomes = CHAINS[name]
    net = Net()
    original = net.model(build(net))
    report, folded = fold(original, verify=True)
    assert " ".join(node.op_type for node in folded.graph.node) == left
    assert [chain.folded for chain in report.chains] == outcomes
    assert all(chain.into if chain.folded else chain.reason for chain in report.chains)
    assert_equivalent(original, folded, 1e-5)


def test_the_mul_by_one_half_that_ends_a_gelu_stays(fold):
    net = Net()
    original = net.model(scaled(net, gelu(net), 4, 1, 1))
    assert fold(original)[1] == original


def test_a_large_bias_folds_in_float16(fold):
    net = Net(dtype=np.float16)
    original = net.model(net.Add(net.stem(bias=False), net.floats([[[400]], [[1]], [[1]], [[1]]])))
    assert [node.op_type for node in fold(original, verify=True)[1].graph.node] == ["Conv"]


def test_a_chain_never_becomes_more_nodes(fold):
    net = Net()
    y = scaled(net, net.input(2, 3, 4), 4)
    original = net.model([net.MatMul(y, net.normal(4, 4)) for _ in range(3)])
    report, folded = fold(original)
    assert [node.op_type for node in folded.graph.node] == ["Add", "MatMul", "MatMul", "MatMul"]
    assert (report.chains[0].into, "shift stays" in report.chains[0].reason) == ("matmul1, matmul2, matmul3", True)
    assert_equivalent(original, folded, 1e-5)


@pytest.mark.parametrize("options", [{"no_chains": True}, {"exclude": ["mul1"]}, {"exclude": ["add1_out"]}])
def test_options_can_keep_chains(fold, options):
    net = Net()
    original = net.model(scaled(net, net.stem(), 4, 1, 1))
    assert fold(original, **options)[1] == original


def test_a_scalar_factor_keeps_per_tensor_quantization(fold):
    net = Net(opset=11)
    weights = quantized(net, (4, 3, 3, 3), 0, per_channel=False)
    original = net.model(net.Mul(net.Conv(net.input(2, 3, 5, 5), weights), net.floats(3)))
    report, folded = fold(original, verify=True)
    assert report.chains[0].folded
    assert_equivalent(original, folded, 1e-5)


def test_a_tied_embedding_is_not_copied_for_a_chain(fold):
    net = Net()
    table = net.constant(net.normal(5000, 64))
    y = net.Mul(net.Tanh(net.Gather(table, net.input(3, dtype=np.int64))), net.floats(0.125))
    assert "shares its weights" in fold(net.model(net.MatMul(y, net.Transpose(table))))[0].chains[0].reason


def test_casts_around_a_folded_chain_are_removed(fold):
    net = Net(dtype=np.float16)
    y = net.Add(net.Mul(net.Cast(net.stem(), to=1), np.float32(1.5)), np.float32(2))
    original = net.model(net.Relu(net.Cast(y, to=10)))
    _, folded = fold(original, verify=True)
    assert [node.op_type for node in folded.graph.node] == ["Conv", "Relu"]
    assert_equivalent(original, folded, 5e-3)


@pytest.mark.parametrize("ir_version", [3, 8])
def test_frozen_initializers_fold_and_leave_the_inputs(fold, ir_version):
    net = Net(ir_version=3, opset=9)
    original = net.model(net.bn(net.stem(), 4))
    original.ir_version = ir_version
    if ir_version > 3:
        assert "freeze_initializers" in fold(original)[0].batch_norms[0].reason
    report, folded = fold(original, verify=True, freeze_initializers=True)
    assert (report.folded, report.frozen_initializers, report.verified) == (1, 6, "model")
    assert [each.name for each in folded.graph.input] == ["x1"]


def test_the_report_gives_the_sizes_and_warns_about_int8(fold, tmp_path):
    net = Net()
    y = net.bn(net.stem(), 4, gamma=net.floats([1, 1, 1, 1]))
    report, _ = fold(net.model(net.bn(net.conv(net.Relu(y), 4, 4), 4, gamma=net.floats([300, 1, 1, 1]))))
    assert (report.nodes_before, report.nodes_after) == (5, 3)
    assert [report.bytes_before, report.bytes_after] == [(tmp_path / f"{n}.onnx").stat().st_size for n in ("in", "out")]
    assert [warning.partition(":")[0] for warning in report.warnings] == ["Per-tensor int8 will suffer in conv2"]


@pytest.mark.parametrize(
    "build",
    [
        lambda n, x: n.Gemm(n.Div(n.Sub(x, n.floats([980, 1900])), n.floats([4, 2])), n.normal(2, 4)),
        lambda n, x: n.Div(n.Sub(n.Gemm(x, n.normal(2, 2)), n.floats([980, 1900])), n.floats([4, 2])),
        lambda n, x: n.bn(n.Mul(x, n.floats(1.1)), 2, mean=n.floats([980, 1900])),
    ],
    ids=["before a layer", "after a layer", "before a batch norm"],
)
def test_raw_features_in_float16_keep_their_chain(fold, build):
    net = Net(dtype=np.float16)
    original = net.model(build(net, net.input("N", 2)))
    report, folded = fold(original)
    assert ("lose the signal" in report.chains[0].reason, folded == original) == (True, True)
