"""What repair rewrites, and that the result is right in float32 and in strict float16."""

import copy
from collections import Counter

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from normserve.errors import Invalid, NormserveError
from normserve.models.norms import guard
from tests.marks import quick_if
from tests.models.float16.jobs import REPAIR_HERE, assert_within_bounds, far_rows, inspect, repair, rows, saved
from tests.models.float16.strict import Arithmetic, worst_row
from tests.models.norms.spellings import LOOK_ALIKES, NORMS, SHAPE, WIDTH, Spelling, model_of
from tests.models.onnx.models import Net, all_nodes, count, onnx, session


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", quick_if(lambda name: "Normalization" not in name or "Layer" in name, NORMS))
def test_each_norm_overflows_and_is_repaired(name, dtype):
    old, x = model_of(name, dtype), rows(SHAPE, 700)
    assert worst_row(Arithmetic(old, True)(x=x)[0], Arithmetic(old, False)(x=x)[0]) > 0.5

    new, report = repair(old, x)

    [norm] = report.norms
    assert (norm.kind, norm.float16, norm.repaired) == (f"{NORMS[name][1]}_normalization", "overflows", True)
    assert report.float16_error > 0.5
    assert report.float16_error_after < 3e-3
    assert {node.domain for node in all_nodes(new)} == {""}
    inputs = far_rows(SHAPE, 700)
    if name == "MeanVarianceNormalization":  # ONNX Runtime's kernel has no epsilon
        del inputs["zeros"]
    if name == "SkipSimplifiedLayerNormalization":  # the model's own Mul flushes these rows before the norm
        del inputs["tiny"]
    axes = (1, 2) if NORMS[name][1] == "group" else (-1,)
    assert_within_bounds(old, new, inputs, axes, 1e-4 if dtype == np.float32 else 2e-3)
    assert [each.float16 for each in inspect(new, rows(SHAPE, 700)).norms] == ["safe"]


@pytest.mark.parametrize("kind", ["Layer", "RMS", "Instance", "Group", "Lp", "SimplifiedLayer", "SkipSimplifiedLayer"])
def test_a_fused_norm_stays_one_node(kind):
    new, report = repair(model_of(f"{kind}Normalization"), rows(SHAPE, 700))
    assert count(new, f"{kind.removeprefix('Skip')}Normalization") == 1
    assert report.norms[0].reason == "a guard scales its rows"


def test_an_operator_whose_epsilon_is_too_large_to_stay_constant_is_spelled_out():
    n, shape = Net(), (2, 768)
    old = n.model(n.LayerNormalization(n.input(*shape, name="x"), n.normal(768), n.normal(768), epsilon=0.5))
    new, _ = repair(old, rows(shape, 700))
    assert count(new, "LayerNormalization") == 0
    assert_within_bounds(old, new, far_rows(shape, 700))


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMS)
def test_a_second_repair_changes_nothing(name):
    once, _ = repair(model_of(name), rows(SHAPE, 700), all=True)
    twice, report = repair(once, rows(SHAPE, 700), all=True)
    assert twice == once
    assert [norm.reason for norm in report.norms] == ["it was repaired before"]


def three_norms():
    """Three layer norms, whose inputs are x, 1,000 x and 5,000 x."""
    n = Net()
    x = n.input(*SHAPE, name="x")
    return n.model([n.LayerNormalization(n.Mul(x, n.floats(gain)), n.normal(WIDTH)) for gain in (1, 1000, 5000)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "repaired", "passed"),
    [
        ({}, [False, True, True], True),
        ({"all": True}, [True, True, True], True),
        ({"exclude": ["layernormalization2"]}, [False, False, True], False),
    ],
)
def test_the_options_choose_the_norms(options, repaired, passed):
    new, report = repair(three_norms(), rows(SHAPE), **options)
    assert ([norm.repaired for norm in report.norms], report.passed) == (repaired, passed)
    assert count(new, "ReduceMax") == sum(repaired)


def test_without_a_sample_every_norm_is_rewritten():
    new, report = repair(old := model_of("nodes"))
    assert [(norm.float16, norm.repaired) for norm in report.norms] == [("unknown", True)]
    assert_within_bounds(old, new, far_rows(SHAPE, 700))


def test_look_alikes_that_are_safe_are_left_as_they_are():
    n = Net()
    x = n.input(8, 8, name="x")
    old = n.model([write(n, x) for write, _ in LOOK_ALIKES.values()])
    assert repair(old, rows((8, 8)) + np.sign(rows((8, 8))))[0] == old


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["reducemean1", "sub1", "reducemean2", "add1", "sqrt1", "div1"])
def test_a_value_inside_a_norm_keeps_its_other_reader(reader):
    n = Net()
    y = Spelling().write(n, n.input(*SHAPE, name="x"), SHAPE)
    old = n.model([y, f"{reader}_out"])
    new, report = repair(old, x := rows(SHAPE, 700))
    before, after, strict = (Arithmetic(*each)(x=x) for each in ((old, False), (new, False), (new, True)))
    assert worst_row(after[1], before[1]) < 1e-4
    assert worst_row(strict[0], before[0]) < 1e-2
    # A variance of 490,000 that is an output cannot be saved, and the report says so.
    assert report.passed == (reader not in ("reducemean2", "add1"))


def in_branches(n, x):
    def choose(condition):
        spelled = n.subgraph(lambda: Spelling().write(n, x, SHAPE))
        operator = n.subgraph(lambda: n.LayerNormalization(x, n.normal(WIDTH)))
        return n.If(np.array(condition), then_branch=spelled, else_branch=operator)

    return n.Add(choose(True), choose(False))


def in_a_loop(n, x):
    inputs = [n.info("turn", (), np.int64), n.info("go", (), bool), n.info("state", SHAPE)]
    body = n.subgraph(lambda: [n.Identity("go"), n.Add(x, Spelling().write(n, "state", SHAPE))], inputs)
    return Spelling(None).write(n, n.Loop(np.array(2), np.array(True), x, body=body), SHAPE)


def in_functions(n, x):
    def norm():
        y = n.LayerNormalization("rows", "gamma")
        n.nodes[-1].attribute.append(onnx.helper.make_attribute_ref("epsilon", onnx.AttributeProto.FLOAT))
        return y

    n.function("Norm", ["rows", "gamma"], norm, ["epsilon"])
    n.function("Squash", ["rows"], lambda: n.Tanh("rows"))
    calls = (n.Norm(x, n.normal(WIDTH), epsilon=epsilon, domain="local") for epsilon in (1e-5, 1e-3))
    return n.Squash(n.Add(*calls), domain="local")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "verdicts"),
    [
        (in_branches, {"overflows": 2, "unknown": 2}),
        (in_a_loop, {"overflows": 2}),
        (in_functions, {"overflows": 2}),
    ],
)
def test_norms_in_subgraphs_and_functions(write, verdicts):
    n = Net()
    old = n.model(write(n, n.input(*SHAPE, name="x")), ranks=3)
    new, report = repair(old, rows(SHAPE, 700))
    assert Counter(norm.float16 for norm in report.norms) == verdicts
    assert all(norm.repaired for norm in report.norms)
    assert_within_bounds(old, new, far_rows(SHAPE, 700))
    assert [function.name for function in new.functions] == ["Squash"] * (write is in_functions)


def residual_stream(n, gain):
    """Three blocks as T5 has them. The second one writes values of about `gain` times 4."""
    x = n.MatMul(n.input(*SHAPE, name="x"), n.normal(WIDTH, WIDTH))
    for scale in (1, gain, 1):
        written = n.MatMul(n.Relu(Spelling(None).write(n, x, SHAPE)), n.normal(WIDTH, WIDTH) * scale)
        x = n.Add(x, written)
    return x


@pytest.mark.parametrize("is_output", [False, True])
def test_an_input_past_65504_is_scaled_in_the_weights_that_write_it(is_output):
    n = Net()
    stream = residual_stream(n, 12_000)
    old = n.model([Spelling(None).write(n, stream, SHAPE), *[stream][:is_output]])
    new, report = repair(old, rows(SHAPE))
    assert report.norms[-1].peak > 65_504
    assert "scaled by 1/" in report.norms[-1].reason
    assert report.passed != is_output
    x = rows(SHAPE, seed=1)
    before, after = (Arithmetic(model, False)(x=x) for model in (old, new))
    assert max(map(worst_row, after, before)) < 1e-4
    assert worst_row(Arithmetic(new, True)(x=x)[0], before[0]) < 1e-2


def test_an_overflow_with_no_weights_to_scale_down_is_named():
    n = Net()
    y = Spelling().write(n, n.Exp(n.input(*SHAPE, name="x")), SHAPE)
    _, report = repair(n.model(y), rows(SHAPE, 5))
    assert (report.overflow, report.passed, report.norms[0].repaired) == ("exp1", False, False)


@pytest.mark.slow
@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize(("var", "verdict"), [(1e6, "overflows"), (1e-9, "underflows")])
def test_a_batch_norm_whose_variance_float16_cannot_hold(spelled, var, verdict):
    n, shape = Net(), (2, 3, 4, 4)
    x, variances = n.input(*shape, name="x"), n.floats([var, var * 2, var * 3])
    if spelled:
        root = n.Sqrt(n.Add(variances[:, None, None], n.floats(1e-12)))
        y = n.Div(n.Sub(x, n.floats(np.zeros((3, 1, 1)))), root)
    else:
        y = n.bn(x, 3, var=variances, mean=n.floats([0, 0, 0]), epsilon=1e-12)
    new, report = repair(old := n.model(y), sample := rows(shape, np.sqrt(var)))
    assert [(norm.kind, norm.float16) for norm in report.norms] == [("batch_normalization", verdict)]
    assert_within_bounds(old, new, {"the sample": sample}, axes=(2, 3))


def test_rows_with_a_large_mean_keep_their_precision():
    x = (rows(SHAPE) + 200).astype(np.float16).astype(np.float32)
    n = Net()
    new, report = repair(n.model(Spelling("one pass", affine=None).write(n, n.input(*SHAPE, name="x"), SHAPE)), x)
    assert report.norms[0].float16.is_wrong
    assert "takes the variance in one pass" in report.warnings[-1]
    right = (x - x.mean(-1, float, keepdims=True)) / np.sqrt(x.var(-1, float, keepdims=True) + 1e-5)
    assert worst_row(Arithmetic(new, False)(x=x)[0], right) < 1e-4
    assert worst_row(Arithmetic(new, True)(x=x)[0], right) < 1e-2


def test_a_guard_drifts_less_if_the_model_amplifies_its_drift():
    n, x = Net(), np.eye(2, 768, dtype=np.float32) * 1000
    y = n.LayerNormalization(n.input(*x.shape, name="x"), n.floats(np.ones(768)))
    nearly_y = 0.99 * (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    new, report = repair(n.model(n.Sub(y, nearly_y)), x)
    assert report.float32_error < 1e-4
    assert count(new, "LayerNormalization") == 1


@pytest.mark.slow
def test_a_model_that_amplifies_rounding_is_checked_value_by_value():
    n = Net()
    old = n.model(n.Sin(n.Mul(Spelling().write(n, n.input(*SHAPE, name="x"), SHAPE), n.floats(1e4))))
    _, report = repair(old, rows(SHAPE, 700))
    assert report.float32_error > 1e-4
    assert "amplifies rounding errors" in report.warnings[-1]
    with pytest.raises(Invalid, match=r"not written.*the tolerance is 0\.0001"):
        repair(old, rows(SHAPE, 700), max_error=1e-4)


@pytest.mark.slow
def test_a_wrong_rewrite_is_not_written(monkeypatch):
    normalize = guard.normalize
    monkeypatch.setattr(
        guard, "normalize", lambda build, *rest: [build.times(v, 1.001) for v in normalize(build, *rest)]
    )
    with pytest.raises(Invalid, match=r"not written: its outputs move by 0\.001"):
        repair(model_of("nodes"), rows(SHAPE, 700))


@pytest.mark.slow
def test_a_damaged_graph_is_repaired_or_refused():
    random, outcomes = np.random.default_rng(0), Counter()
    for name in [*NORMS] * 5:
        model = model_of(name)
        node = model.graph.node[random.integers(len(model.graph.node))]
        damage = random.integers(3)
        if damage == 0:
            node.op_type = random.choice(["Add", "Cast", "Clip", "If", "LayerNormalization", "Pow", "Where"])
        else:
            del (node.input if damage == 1 else node.attribute)[-1:]
        with saved(model, [rows(SHAPE, 700)][: random.integers(2)]) as (source, paths):
            try:
                REPAIR_HERE.run(source, None, REPAIR_HERE.options(sample=paths, all=True, dry_run=True))
                outcomes["repaired"] += 1
            except NormserveError:
                outcomes["refused"] += 1
    assert len(outcomes) == 2


@pytest.mark.slow
def test_onnx_runtimes_converter_and_onnxs_evaluator_agree():
    converter = pytest.importorskip("onnxruntime.transformers.float16")
    n = Net(14)
    hidden = n.MatMul(n.input(*SHAPE, name="x"), n.normal(WIDTH, WIDTH) * 100)
    old = n.model(n.MatMul(Spelling().write(n, hidden, SHAPE), n.normal(WIDTH, WIDTH)))
    x = rows(SHAPE, seed=1)
    [expected] = session(old).run(None, {"x": x})

    def in_float16(model):
        return converter.convert_float_to_float16(copy.deepcopy(model), op_block_list=[])

    def error(model):
        with np.errstate(all="ignore"):
            return worst_row(ReferenceEvaluator(model).run(None, {"x": x.astype(np.float16)})[0], expected)

    assert error(in_float16(old)) > 0.5
    assert error(in_float16(repair(old, rows(SHAPE))[0])) < 5e-3
    new, report = repair(in_float16(old), rows(SHAPE))
    assert report.norms[0].float16 == "overflows"
    assert error(new) < 5e-3
