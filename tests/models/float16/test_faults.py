"""Models that an earlier release missed, misjudged or made worse."""

import numpy as np
import pytest

from tests.models.float16.grid import in_float16
from tests.models.float16.jobs import assert_within_bounds, far_rows, inspect, repair, rows
from tests.models.float16.real_runtimes import PLUGINS, needs, on
from tests.models.float16.strict import Arithmetic, worst_row
from tests.models.norms.spellings import SHAPE, WIDTH, Spelling, along
from tests.models.onnx.models import Net, count, session


def clipped_variance(clip):
    n = Net()
    x = n.input(*SHAPE, name="x")
    deviation = n.Sub(x, along(n, "ReduceMean", x, [-1]))
    variance = n.Add(along(n, "ReduceMean", n.Mul(deviation, deviation), [-1]), n.floats(1e-12))
    return n.model(n.Div(deviation, n.Sqrt(clip(n, variance))))


@pytest.mark.parametrize(
    "clip",
    [
        lambda n, x: n.Max(n.Min(x, n.floats(np.inf)), n.floats(0)),
        lambda n, x: n.Clip(x, n.floats(0), n.floats(np.finfo(np.float32).max)),
    ],
    ids=["Keras", "Clip"],
)
def test_a_norm_that_clips_its_variance_is_found_to_overflow(clip):
    new, report = repair(old := clipped_variance(clip), rows(SHAPE, 200))
    assert [(norm.float16, norm.repaired) for norm in report.norms] == [("overflows", True)]
    assert_within_bounds(old, new, far_rows(SHAPE, 200))


def test_the_sum_inside_an_l2_length_overflows():
    n = Net()
    x = n.input(4, 768, name="x")
    report = inspect(n.model(n.Div(x, along(n, "ReduceL2", x, [-1]))), rows((4, 768), 12))
    assert [norm.float16 for norm in report.norms] == ["overflows"]


@pytest.mark.parametrize(("op_type", "verdict"), [("RMS", "overflows"), ("SimplifiedLayer", "safe"), ("Layer", "safe")])
def test_only_the_rms_operator_rounds_its_sum(op_type, verdict):
    n = Net(23, ir_version=10)
    model = n.model(n.node(f"{op_type}Normalization", n.input(4, 768, name="x"), n.normal(768)), ranks=2)
    assert [norm.float16 for norm in inspect(model, rows((4, 768), 12)).norms] == [verdict]


@pytest.mark.parametrize("statistics", [False, True])
def test_a_layer_norm_with_a_positive_axis_on_an_unknown_rank(statistics):
    n = Net()
    x = n.Reshape(n.input(*SHAPE, name="x"), n.input(None, dtype=np.int64, name="shape"))
    outputs = n.LayerNormalization(x, n.normal(WIDTH), axis=1, outputs=3 if statistics else 1)
    old, shape = n.model(outputs, ranks=3), np.array(SHAPE)
    feed = {"x": rows(SHAPE, 700) * np.float32([1, 1 / 64, 1, 1 / 2, 1 / 8, 1])[:, None], "shape": shape}
    new, report = repair(old, feed)
    assert (report.norms[0].float16, report.passed) == ("overflows", True)
    assert count(new, "LayerNormalization") == (not statistics)
    for before, after in zip(*(session(model).run(None, feed) for model in (old, new)), strict=True):
        np.testing.assert_allclose(after, before, rtol=1e-4, atol=1e-4)
    assert repair(new, feed, all=True)[0] == new


def hidden_overflow(bound, last):
    """A MatMul whose output passes 65,504, and a bound that float16 turns into 65,504."""
    n = Net()
    bounded = bound(n, n.MatMul(n.input(*SHAPE, name="x"), n.normal(WIDTH, WIDTH) * 30))
    return n.model(last(n, bounded))


BOUNDS = {
    "Clip": lambda n, x: n.Clip(x, n.floats(-1e9), n.floats(1e9)),
    "Min and Max": lambda n, x: n.Max(n.Min(x, n.floats(1e9)), n.floats(-1e9)),
}


@pytest.mark.parametrize("bound", BOUNDS.values(), ids=BOUNDS)
def test_an_overflow_that_a_bound_hides_is_named(bound):
    model = hidden_overflow(bound, lambda n, x: n.Sqrt(n.Abs(x)))
    for report in (inspect(model, rows(SHAPE, 500)), repair(model, rows(SHAPE, 500))[1]):
        assert (report.overflow, report.error_source, report.passed) == ("matmul1", "matmul1", False)


def test_an_overflow_that_a_small_bound_makes_right_is_none():
    model = hidden_overflow(lambda n, x: n.Clip(x, n.floats(-6), n.floats(6)), lambda n, x: n.Mul(x, x))
    assert inspect(model, rows(SHAPE, 500)).passed


def layer_behind_a_clip():
    return hidden_overflow(BOUNDS["Clip"], lambda n, x: n.Mul(x, n.floats(1e-3))), rows(SHAPE, 500)


def shortcut():
    """A block of a VAE: a convolution reads the stream that is too large, and writes a smaller one."""
    n = Net()
    stream = n.Conv(n.input(1, 8, 64, name="x"), n.normal(8, 8, 1) * 200)
    normalized = n.InstanceNormalization(stream, n.normal(8), n.normal(8))
    total = n.Add(n.Conv(normalized, n.normal(8, 8, 1)), n.Conv(stream, n.normal(8, 8, 1) / 100, n.normal(8)))
    return n.model(n.InstanceNormalization(total, n.normal(8), n.normal(8))), rows((1, 8, 64), 60)


def two_large_streams():
    n = Net()
    stream = n.MatMul(n.input(*SHAPE, name="x"), n.normal(WIDTH, WIDTH) * 200)
    total = n.Add(
        Spelling().write(n, stream, SHAPE),
        n.MatMul(
            stream,
            n.normal(WIDTH, WIDTH),
        ),
    )
    return n.model(Spelling().write(n, total, SHAPE)), rows(SHAPE, 60)


def scale_restored_by_a_mul():
    """An earlier release gave the old scale back to a layer in this way."""
    n = Net()
    restored = n.Mul(n.MatMul(n.input(*SHAPE, name="x"), n.normal(WIDTH, WIDTH)), n.floats(16))
    return n.model(n.MatMul(restored, n.normal(WIDTH, WIDTH) / 100)), rows(SHAPE, 500)


def large_batch_norm():
    n = Net()
    statistics = {"var": n.floats([3e4, 4e5, 1e7]), "mean": n.floats([100, -500, 12_000])}
    x = rows((2, 3, 4, 4)) * np.sqrt(statistics["var"])[:, None, None] + statistics["mean"][:, None, None]
    return n.model(n.bn(n.input(2, 3, 4, 4, name="x"), 3, **statistics)), x.astype(np.float16).astype(np.float32)


def large_spelled_batch_norm():
    n, x = Net(), large_batch_norm()[1]
    root = n.Sqrt(n.Add(n.floats([3e4, 4e5, 1e9])[:, None, None], n.floats(1e-5)))
    deviation = n.Sub(n.input(2, 3, 4, 4, name="x"), n.floats([100, -500, 12_000])[:, None, None])
    return n.model(n.Div(n.Mul(n.normal(3, 1, 1), deviation), root)), x


def large_plane():
    """An instance norm over more elements than float16 can count."""
    n, shape = Net(), (1, 2, 260, 300)
    return n.model(Spelling().write(n, n.input(*shape, name="x"), shape, (2, 3))), rows(shape, 30) + 64


MODELS = [
    layer_behind_a_clip,
    shortcut,
    two_large_streams,
    scale_restored_by_a_mul,
    large_batch_norm,
    large_spelled_batch_norm,
    large_plane,
]


@pytest.mark.parametrize("runtime", [None, *(pytest.param(each, marks=pytest.mark.slow) for each in PLUGINS)])
@pytest.mark.parametrize("make", MODELS)
def test_a_repaired_model_is_right_after_a_converter_that_clamps_constants(make, runtime):
    old, x = make()
    new, report = repair(old, x)
    assert (report.float16_error > 0.1, report.passed) == (True, True)
    assert repair(new, x)[0] == new
    if runtime:
        needs(runtime)
    [actual] = (on(runtime, in_float16(new)) if runtime else Arithmetic(new, True))(x=x)
    assert worst_row(actual, Arithmetic(old, False)(x=x)[0], range(2, x.ndim)) < 1e-2


def with_outdated_guard(operator):
    """An RMS norm or a layer norm with an epsilon of 1e-6, as an earlier release repaired it."""
    n, shape = Net(), (4, 768)
    x = n.input(*shape, name="x")
    if operator:
        high, low = along(n, "ReduceMax", x, [-1]), along(n, "ReduceMin", x, [-1])
        x, size = n.Sub(x, n.Min(high, n.Relu(low))), n.Sub(high, low)
    else:
        size = along(n, "ReduceMax", n.Abs(x), [-1])
    x = n.Mul(x, n.Div(n.floats(49), n.Clip(size, n.floats(49 / 4), n.floats(65_504))))
    if operator:
        return n.model(n.LayerNormalization(x, n.normal(768), epsilon=16e-6))
    return n.model(Spelling(None).write(n, x, shape, epsilon=16e-6))


@pytest.mark.parametrize("operator", [False, True])
def test_the_guard_of_the_last_release_is_replaced(operator):
    new, report = repair(old := with_outdated_guard(operator), rows((4, 768), 0.1))
    [norm] = report.norms
    assert (norm.float16, norm.epsilon, norm.repaired) == ("at_risk", 1e-6, True)
    assert (count(new, "Abs", "Min"), count(new, "ReduceMax")) == (0, 1)
    assert_within_bounds(old, new, far_rows((4, 768), 700))


@pytest.mark.slow
def test_a_guard_is_recognized_after_a_conversion_that_keeps_max_in_float32():
    converter = pytest.importorskip("onnxconverter_common.float16")
    n = Net()
    old = n.model(Spelling().write(n, n.input(*SHAPE, name="x"), SHAPE))
    converted = converter.convert_float_to_float16(repair(old, rows(SHAPE, 700))[0])
    assert count(converted, "Cast")
    again, report = repair(converted, rows(SHAPE, 700), all=True)
    assert (again, [norm.reason for norm in report.norms]) == (converted, ["it was repaired before"])
    assert_within_bounds(old, converted, far_rows(SHAPE, 700), float32_bound=2e-3)
