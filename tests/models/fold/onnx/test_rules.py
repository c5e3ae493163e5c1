import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from normserve.errors import Invalid
from normserve.models.fold.onnx.driver import INCONSISTENT
from tests.models.fold.onnx.cases import CASES
from tests.models.onnx.models import NORM, Net, all_nodes, assert_equivalent, count, network
from tests.models.onnx.parts import define_norm, either, normed

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def arrays(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


@pytest.mark.parametrize("name", CASES)
def test_each_case_keeps_only_the_norms_that_cannot_be_folded_exactly(fold, name):
    case = CASES[name]
    original = case.model()
    report, folded = fold(original)
    assert (report.kept, count(folded, NORM)) == (case.left, case.left), report.batch_norms
    assert all(case.reason in each.reason for each in report.batch_norms if not each.folded), report.batch_norms
    assert_equivalent(original, folded, case.tolerance, case.spread)
    if not original.functions:
        assert count(folded, *LAYERS) == count(original, *LAYERS)
        assert count(folded, "Mul") <= count(original, "Mul")
    read = {each for node in all_nodes(folded) for each in node.input}
    assert read.issuperset(arrays(folded))
    if not report.folded:
        assert folded == original


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "norms"), [("resnet50", 53), ("inception_v2", 69), ("shufflenet", 49), ("densenet121", 121)]
)
def test_whole_network_loses_every_batch_norm(fold, name, norms):
    original = network(name)
    report, folded = fold(original)
    assert (report.folded, count(folded, NORM)) == (norms, 0)
    assert len(folded.graph.node) <= len(original.graph.node) - norms
    assert_equivalent(original, folded, 1e-4)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "int8" in name and not case.left])
def test_quantized_weights_stay_integers_with_positive_scales(fold, name):
    _, folded = fold(CASES[name].model())
    stored, sources = arrays(folded), {node.output[0]: node for node in folded.graph.node}
    for layer in (node for node in folded.graph.node if node.op_type in LAYERS):
        integers, steps = sources[layer.input[1]].input[:2]
        assert stored[integers].itemsize == 1
        assert (stored[steps] > 0).all()


def test_symmetric_weights_stay_symmetric(fold):
    _, folded = fold(CASES["int8"].model())
    assert not arrays(folded)[folded.graph.node[0].input[2]].any()


def test_weights_are_rounded_once_however_many_norms_fold_into_them(fold):
    net = Net(dtype=np.float16)
    weights = net.normal(8, 50)
    y, exact = net.Gemm(net.input(2, 50), weights, transB=1), weights.astype(float)
    for _ in range(4):
        given = net.statistics(8)
        y = net.bn(y, 8, epsilon=0.25, **given)
        exact = exact * (given["gamma"] / np.sqrt(given["var"].astype(float) + 0.25))[:, None]
    _, folded = fold(net.model(y))
    np.testing.assert_array_equal(arrays(folded)["c1"], exact.astype(np.float16))


def test_everything_else_stays_as_it_was(fold):
    net = Net(ir_version=10)
    y = net.Add(net.Relu(net.bn(net.stem(), 4)), net.Constant(value=numpy_helper.from_array(net.normal(4))))
    net.constant(net.normal(3), "unused")
    original = onnx.shape_inference.infer_shapes(net.model(net.Opaque(net.Add(y, "sparse"), domain="example")))
    values = numpy_helper.from_array(net.floats([2]), "sparse")
    original.graph.sparse_initializer.add(values=values, indices=numpy_helper.from_array(np.array([1])), dims=[4])
    original.doc_string, original.graph.doc_string, original.producer_name = "model", "graph", "maker"
    for owner in (original, original.graph, *original.graph.node):
        owner.metadata_props.add(key="note", value="kept")
    report, folded = fold(original)

    assert report.folded == 1
    assert folded.graph.node[1:] == original.graph.node[2:]
    assert folded.graph.node[0].metadata_props == original.graph.node[0].metadata_props
    assert list(folded.graph.value_info) == [each for each in original.graph.value_info if each.name != "conv1_out"]
    assert sorted(arrays(folded)) == ["c1", "c2", "unused"]
    for model in (original, folded):
        for part in ("node", "initializer", "value_info"):
            model.graph.ClearField(part)
    assert folded == original


def test_calls_that_no_fold_touches_are_not_inlined(fold):
    net = Net(ir_version=10)
    norm = define_norm(net)
    net.function("Act", ["x"], lambda: net.Relu("x"))
    report, folded = fold(net.model(norm(net.Act(norm(net.stem(), 4), domain="local"), 4)))
    assert [(each.name, each.folded) for each in report.batch_norms] == [("norm1/bn1", True), ("norm2/bn1", False)]
    assert [node.op_type for node in folded.graph.node] == ["Conv", "Act", "Norm"]


def test_stale_shape_annotations_are_ignored(fold):
    net = Net()
    original = net.model(net.bn(net.Reshape(net.stem(4, ("N", 6, 6)), [1, 4, -1]), 4))
    original.graph.value_info.extend([net.info("conv1_out", [1, 4, 4, 4]), net.info("reshape1_out", [1, 4, 16])])
    assert fold(original)[0].kept == 1


@pytest.mark.slow
def test_a_branch_may_shadow_an_outer_name(fold):
    net = Net()
    y = net.bn(net.input(2, 4, 5, 5), 4)
    z = either(net, lambda: net.Add(net.conv(y, 4, 2), "x1"), lambda: net.conv(y, 4, 2))
    hiding = next(each.g for each in net.nodes[-1].attribute if each.name == "then_branch")
    hiding.initializer.append(numpy_helper.from_array(net.normal(1), "x1"))
    report, _ = fold(net.model(z), verify=True)
    assert (report.folded, report.verified) == (1, "model")


def test_nodes_out_of_order_fold(fold):
    original = CASES["computed_constants"].model()
    original.graph.node.reverse()
    assert fold(original)[0].folded == 1


def test_exclude_keeps_a_batch_norm_untouched(fold):
    original = CASES["conv_chain"].model()
    report, folded = fold(original, exclude=["bn1", "bn3_out"])
    assert [each.reason for each in report.batch_norms[::2]] == ["it is excluded"] * 2
    assert "bn1 is excluded" in report.batch_norms[1].reason
    assert folded == original


def test_exclude_names_the_nearest_batch_norm(fold):
    with pytest.raises(Invalid, match="did you mean 'bn1'"):
        fold(CASES["conv_opset_9"].model(), exclude=["bn_1"])


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda n: n.bn(n.stem(), 4, var=n.floats([1, -1, 1, 1])), "not positive"),
        (lambda n: n.bn(n.stem(), 4, mean=n.floats([0, np.nan, 0, 0])), "not finite"),
        (lambda n: n.bn(n.stem(), 5), "does not fit its input"),
        (lambda n: n.bn(n.stem(), 4, beta=n.normal(3)), "one length"),
        (lambda n: n.bn(n.stem(), 4, epsilon="small"), "not a valid BatchNormalization"),
        (lambda n: n.node(NORM, n.stem()), "not a valid BatchNormalization"),
        (lambda n: n.bn(n.Conv(n.input(2, 3, 5, 5), n.normal(4, 3, 3, 3), n.normal(3)), 4), INCONSISTENT),
        (lambda n: n.bn(n.Transpose(n.stem(), perm=[0, 1, 1, 9]), 4), INCONSISTENT),
        (lambda n: n.bn(n.stem(), 4, gamma=n.ConstantOfShape([10**6, 10**6])), "cannot be computed"),
        (lambda n: n.bn(n.stem(), 4, gamma=n.RandomNormal(shape=[4])), "not known until run time"),
        (lambda n: n.bn(n.Dropout(n.stem(), n.floats(0.5), np.array(True)), 4), "training mode"),
    ],
)
def test_an_invalid_or_unsafe_batch_norm_is_kept_with_a_reason(fold, build, reason):
    net = Net()
    [outcome] = fold(net.model(build(net)))[0].batch_norms
    assert reason in outcome.reason


@pytest.mark.parametrize(
    "build",
    [
        lambda n: n.Gemm(n.normal(4, 4), normed(n, 4, 4), n.normal(4), transB=1, alpha=0.5, beta=3.0),
        lambda n: n.Gemm(n.normal(4, 4), n.Transpose(normed(n, 4, 4)), transA=1),
        lambda n: n.MatMul(n.normal(4, 4), n.Transpose(normed(n, "N", 4))),
        lambda n: n.MatMul(n.normal(4, 4), normed(n, 4, 4, 4)),
        lambda n: n.Add(n.MatMul(n.normal(3, 4), normed(n, 2, 4, "T")), n.normal(3, 1)),
    ],
)
def test_a_matrix_product_absorbs_a_batch_norm_on_its_second_operand(fold, build):
    net = Net()
    original = net.model(build(net))
    report, folded = fold(original)
    assert (report.kept, count(folded, "Add") <= 1) == (0, True)
    assert_equivalent(original, folded, 1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda n: n.Gemm(n.normal(4, 4), normed(n, 4, 4)),
        lambda n: n.Gemm(n.input(4, 4), n.normal(4, 4), normed(n, 4, 4)),
        lambda n: n.MatMul(y := normed(n, 4, 4), y),
    ],
)
def test_a_matrix_product_must_sum_the_channels_against_constant_weights(fold, build):
    net = Net()
    assert fold(net.model(build(net)))[0].kept == 1


@pytest.mark.parametrize(
    "weights",
    [
        lambda n: n.Add(n.normal(4, 4), n.MatMul(n.normal(4, 1), n.normal(1, 4))),
        lambda n: n.Where(n.normal(4, 4) > 0, n.normal(4, 4), n.floats(0)),
        lambda n: n.Mul(n.normal(4, 4), n.Cast(n.normal(4, 4) > 0, to=1)),
        lambda n: n.Div(w := n.Tanh(n.normal(4, 4)), n.ReduceMax(n.Softplus(w))),
        lambda n: n.Expand(n.normal(4), n.Where(n.Equal([4, -1], [-1]), [1], [4, -1])),
    ],
    ids=["low_rank_update", "pruned", "masked", "squashed", "expanded_as_pytorch_does"],
)
def test_computed_weights_fold(fold, weights):
    net = Net()
    original = net.model(net.bn(net.Gemm(net.input(2, 4), weights(net)), 4))
    report, folded = fold(original)
    assert (report.kept, len(folded.graph.node)) == (0, 1), report.batch_norms
    assert_equivalent(original, folded, 1e-5)


@pytest.mark.parametrize(
    ("height", "kernel", "dilation", "kept"), [(6, 3, 1, 0), (8, 2, 1, 0), (7, 2, 1, 1), (6, 3, 2, 1), ("H", 3, 1, 1)]
)
def test_same_padding_blocks_a_fold_only_if_it_really_pads(fold, height, kernel, dilation, kept):
    net = Net()
    window = {"strides": [3, 1], "dilations": [dilation, 1], "auto_pad": "SAME_UPPER"}
    original = net.model(net.conv(normed(net, 2, 4, height, "W"), 4, 2, (kernel, 1), **window))
    report, folded = fold(original)
    assert report.kept == kept
    if not kept:
        assert_equivalent(original, folded, 1e-5)
