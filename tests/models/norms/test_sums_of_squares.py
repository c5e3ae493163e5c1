"""Roots of sums of squares that are in no norm are protected too."""

import numpy as np
import pytest

from tests.marks import quick_if
from tests.models.float16.grid import in_float16
from tests.models.float16.jobs import inspect, repair, rows
from tests.models.float16.real_runtimes import PLUGINS, needs, on
from tests.models.float16.strict import Arithmetic, worst_row
from tests.models.norms.spellings import LOOK_ALIKES, along
from tests.models.onnx.models import Net, all_nodes

SHAPE = (2, 6, 5, 768)
MASK = (np.arange(768) % 8 < 5).astype(np.float32)


def total(n, x, **attributes):
    return along(n, "ReduceSum", x, [-1], **attributes)


def grn(n, x, other):
    """The factor by which ConvNeXt V2's global response normalization multiplies its input."""
    length = along(n, "ReduceL2", x, [1, 2])
    return n.Div(length, n.Add(along(n, "ReduceMean", length, [-1]), n.floats(1e-6)))


def cosine_of_sums(n, x, other):
    """PyTorch's cosine similarity, as its TorchScript exporter writes it."""
    dot, first, second = (total(n, n.Mul(*pair), keepdims=0) for pair in ((x, other), (x, x), (other, other)))
    return n.Div(dot, n.Max(n.Sqrt(n.Mul(first, second)), n.floats(1e-8)))


def cosine_of_lengths(n, x, other):
    lengths = n.Mul(*(along(n, "ReduceL2", each, [-1], keepdims=0) for each in (x, other)))
    return n.Div(total(n, n.Mul(x, other), keepdims=0), n.Add(lengths, n.floats(1e-8)))


def masked_layer_norm(n, x, other):
    count = total(n, n.Mul(n.Sign(n.Add(n.Abs(other), n.floats(1))), MASK)) if n.opset > 17 else n.floats(MASK.sum())
    deviation = n.Sub(x, n.Div(total(n, n.Mul(x, MASK)), count))
    variance = n.Div(total(n, n.Mul(n.Pow(deviation, n.floats(2)), MASK)), count)
    return n.Mul(n.Div(deviation, n.Sqrt(n.Add(variance, n.floats(1e-5)))), MASK)


def masked_rms_norm(n, x, other):
    variance = n.Div(total(n, n.Mul(n.Mul(x, MASK), x)), total(n, MASK))
    return n.Mul(n.Mul(x, MASK), n.Reciprocal(n.Sqrt(n.Add(variance, n.floats(1e-6)))))


def epsilon_for_each_channel(n, x, other):
    """Filter response normalization, whose epsilon is learned."""
    squares = along(n, "ReduceMean", n.Mul(x, x), [1, 2])
    return n.Mul(x, n.Pow(n.Add(squares, n.floats(np.geomspace(1e-8, 1e-3, 768))), n.floats(-0.5)))


def pooled_deviation(n, x, other):
    deviation = n.Sub(x, along(n, "ReduceMean", x, [-1]))
    variance = along(n, "ReduceMean", n.Mul(deviation, deviation), [-1], keepdims=0)
    return n.Sqrt(n.Clip(variance, n.floats(1e-4)))


def magnitude(n, x, other):
    return n.Sqrt(n.Add(n.Add(n.Mul(x, x), n.Pow(other, n.floats(2))), n.floats(1e-6)))


FAMILY = [grn, cosine_of_sums, cosine_of_lengths, masked_layer_norm, masked_rms_norm, epsilon_for_each_channel]
FAMILY += [pooled_deviation, magnitude]


def model_of(write, opset=17):
    n = Net(opset)
    return n.model(write(n, n.input(*SHAPE, name="x"), n.input(*SHAPE, name="other")))


def feed(scale, outlier=None):
    x = rows(SHAPE, scale)
    if outlier:
        x[0, 0, 0, 0] = outlier
    return {"x": x, "other": (x / 2 + rows(SHAPE, scale / 2, 1)).astype(np.float16).astype(np.float32)}


def assert_right(old, run, bound):
    for case in ((0,), (0.03,), (1,), (30,), (700,), (4000,), (1, 30_000)):
        [expected], [actual] = Arithmetic(old, False)(**feed(*case)), run(**feed(*case))
        assert worst_row(actual, expected, least=1e-3) <= bound, case


@pytest.mark.parametrize("opset", quick_if(lambda opset: opset == 17, [11, 17, 18]))
@pytest.mark.parametrize("write", FAMILY)
def test_a_root_that_overflows_is_protected(write, opset):
    old = model_of(write, opset)
    new, report = repair(old, feed(700))
    assert (report.norms, report.float16_error > 0.5, report.passed) == ([], True, True)
    assert {root.repaired for root in report.other_roots} == {True}
    assert {node.op_type for node in all_nodes(new)} - {node.op_type for node in all_nodes(old)} & {
        "Abs",
        "Min",
    } == set()
    assert_right(old, Arithmetic(new, False), 1e-4)
    assert_right(old, Arithmetic(new, True), 1e-2)
    assert repair(new, feed(700), all=True)[0] == new


@pytest.mark.slow
@pytest.mark.parametrize("runtime", PLUGINS)
@pytest.mark.parametrize("write", FAMILY)
def test_a_protected_root_is_right_on_a_real_runtime(write, runtime):
    needs(runtime)
    old = model_of(write)
    new = in_float16(repair(old, feed(700))[0])
    assert_right(old, on(runtime, new), 1e-2)


@pytest.mark.parametrize(("scale", "repaired"), [(1, False), (4, True), (1e-3, True)])
def test_a_root_is_protected_only_if_it_is_wrong_or_at_risk(scale, repaired):
    n = Net()
    _, report = repair(
        n.model(along(n, "ReduceL2", n.input(4, 768, name="x"), [-1])),
        rows((4, 768), scale / 10 if scale < 1 else scale),
    )
    assert [root.repaired for root in report.other_roots] == [repaired]


def test_a_small_root_times_a_large_tensor_stays_finite():
    n = Net()
    length = along(n, "ReduceL2", n.input(*SHAPE, name="x"), [-1])
    old = n.model(n.Mul(length, n.input(*SHAPE, name="other")))
    inputs = {"x": rows(SHAPE, 1e-3), "other": rows(SHAPE, 5000)}
    new, report = repair(old, inputs, all=True)
    assert report.other_roots[0].repaired
    assert worst_row(Arithmetic(new, True)(**inputs)[0], Arithmetic(old, False)(**inputs)[0]) < 1e-2


@pytest.mark.parametrize("weights", ["squared", "constant", "input"])
def test_the_weights_of_a_sum_may_be_negative(weights):
    n = Net()
    x, other = n.input(4, 64, name="x"), n.input(4, 64, name="other")
    factor = {"squared": n.Mul(other, other), "constant": n.floats([-0.01] + [1] * 63), "input": other}[weights]
    old = n.model(n.Sqrt(total(n, n.Mul(n.Mul(x, x), factor))))
    inputs = {"x": rows((4, 64), 300), "other": np.ones((4, 64), np.float32)}
    new, report = repair(old, inputs)
    assert (report.other_roots[0].repaired, report.passed) == (True, True)
    inputs["other"][:, :3] = -0.5  # The sample showed no negative weight.
    [expected] = Arithmetic(old, False)(**inputs)
    assert worst_row(Arithmetic(new, False)(**inputs)[0], expected) < 1e-5
    assert worst_row(Arithmetic(new, True)(**inputs)[0], expected) < 1e-2


WITH_ANOTHER_TENSOR = {
    "times the sum": (lambda n, s, other: n.Sqrt(n.Mul(s, other)), 300),
    "under the sum": (lambda n, s, other: n.Sqrt(n.Div(s, other)), 1 / 512),
    "over the root": (lambda n, s, other: n.Div(other, n.Add(n.Sqrt(s), n.floats(1))), 3000),
    "times the inverse root": (lambda n, s, other: n.Mul(other, n.Pow(n.Add(s, n.floats(1)), n.floats(-0.5))), 30_000),
}


@pytest.mark.parametrize("name", WITH_ANOTHER_TENSOR)
def test_small_rows_that_were_right_do_not_overflow_with_another_tensor(name):
    """A guard enlarges small rows, and so their sum, which the other tensor must not then push past 65,504."""
    (write, size), n, shape = WITH_ANOTHER_TENSOR[name], Net(), (4, 256)
    x, other = n.input(*shape, name="x"), n.input(*shape, name="other")
    old = n.model(write(n, total(n, n.Mul(x, x)), other))
    new, report = repair(old, {"x": rows(shape, 300), "other": np.ones(shape, np.float32)})
    assert report.other_roots[0].repaired
    inputs = {"x": np.full(shape, 1 / 16, np.float32), "other": np.full(shape, size, np.float32)}
    [expected] = Arithmetic(old, False)(**inputs)
    for model in (old, new):
        assert worst_row(Arithmetic(model, True)(**inputs)[0], expected) < 1e-2


def test_a_large_ratio_of_two_roots_stays_finite():
    n, shape = Net(), (4, 256)
    upper, lower = (along(n, "ReduceL2", n.input(*shape, name=name), [-1]) for name in ("x", "other"))
    old = n.model(n.Div(upper, n.Add(lower, n.floats(1e-3))))
    new, report = repair(old, {"x": rows(shape, 300), "other": rows(shape, 300, 1)})
    assert [root.repaired for root in report.other_roots] == [True, True]
    for size, other in ((10, 0.004), (20_000, 20_000), (1e-3, 1e-3), (0.1, 20)):
        inputs = {"x": np.full(shape, size, np.float32), "other": np.full(shape, other, np.float32)}
        assert worst_row(Arithmetic(new, True)(**inputs)[0], Arithmetic(old, False)(**inputs)[0]) < 1e-2


def test_a_root_can_be_excluded_and_inspect_fails_on_it():
    old = model_of(grn)
    new, report = repair(old, feed(700), exclude=["reducel21"])
    assert (new, report.passed, report.overflow) == (old, False, "reducel21")
    assert not inspect(old, feed(700)).passed


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_keeps_its_meaning(name):
    n = Net()
    old = n.model(LOOK_ALIKES[name][0](n, n.input(8, 8, name="x")))
    new, _ = repair(old, rows((8, 8), 700), all=True)
    for scale in (1e-3, 1, 700):
        before, after = (Arithmetic(model, False)(x=rows((8, 8), scale, 1))[0] for model in (old, new))
        assert worst_row(after, before) < 1e-4
