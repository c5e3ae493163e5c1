"""What the editor's sweep removes, and which names changed constants get."""

import numpy as np
import onnx_ir as ir
import pytest

from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import UniqueNames
from tests.models.float16.jobs import repair, rows
from tests.models.onnx.models import Net, onnx, session


def with_doubled_factor(proto):
    """Replaces the last Mul of the main graph by one whose constant is twice as large."""
    model = ir.serde.deserialize_model(proto)
    editor = Editor(model, UniqueNames(model, set()))
    old = [node for node in model.graph if node.op_type == "Mul"][-1]
    factor = editor.changed_constant(old.inputs[1], lambda array: 2 * array, "doubled", old)
    new = editor.add_node(old, "Mul", [old.inputs[0], factor], {}, name="new", output="new_output")
    editor.replace_value(old.outputs[0], new.outputs[0])
    editor.sweep()
    edited = ir.serde.serialize_model(model)
    onnx.checker.check_model(edited, full_check=True)
    return edited


@pytest.mark.parametrize("ir_version", [3, 8])
def test_a_sweep_removes_only_what_the_edits_left_unread(ir_version):
    net = Net(opset=8, ir_version=ir_version)
    x = net.input(2, name="x")
    net.Relu(x)
    old = net.model(net.Mul(x, net.floats([1, 3])))
    new = with_doubled_factor(old)
    assert [node.name for node in new.graph.node] == ["relu1", "new"]
    for part in ("input", "output", "initializer"):
        assert [each.name for each in getattr(new.graph, part)] == [each.name for each in getattr(old.graph, part)]
    np.testing.assert_array_equal(session(new).run(None, {"x": np.float32([1, 1])})[0], [2, 6])


@pytest.mark.parametrize(("inner_name", "expected"), [("inner", "factor"), ("factor", "doubled")])
def test_a_changed_constant_takes_the_old_name_unless_a_subgraph_uses_it(inner_name, expected):
    net = Net()
    x = net.input(2, name="x")

    def branch():
        net.nodes.append(onnx.helper.make_node("Neg", [x], [inner_name]))
        return net.Relu(inner_name)

    y = net.If(np.array(True), then_branch=net.subgraph(branch), else_branch=net.subgraph(lambda: net.Abs(x)))
    net.nodes.append(onnx.helper.make_node("Constant", [], ["factor"], value_floats=[1.0, 3.0]))
    new = with_doubled_factor(net.model(net.Mul(y, "factor"), ranks=1))
    assert new.graph.node[-1].input[1] == expected


def test_a_repair_at_ir_3_leaves_the_inputs_that_a_caller_feeds():
    net, x = Net(opset=8, ir_version=3), rows((2, 3, 64), 700)
    old = net.model(net.InstanceNormalization(net.input(*x.shape, name="x"), net.normal(3), net.normal(3)))
    new, report = repair(old, x)
    assert (report.norms[0].repaired, report.passed) == (True, True)
    assert [each.name for each in session(new).get_inputs()] == ["x"]
    np.testing.assert_allclose(session(new).run(None, {"x": x})[0], session(old).run(None, {"x": x})[0], atol=1e-4)
