"""repair --dtype float16, judged by ONNX's checker, by its type inference and by ONNX Runtime."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from normserve.errors import Invalid  # noqa: E402
from normserve.models.float16 import REPAIR  # noqa: E402
from normserve.models.onnx import file as model_file  # noqa: E402
from tests.models.float16.jobs import REPAIR_HERE, rows, saved  # noqa: E402
from tests.models.norms.spellings import Spelling  # noqa: E402
from tests.models.onnx.models import Net, onnxruntime  # noqa: E402

FLOAT, HALF, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.INT64


def convert(model, *samples, **options):
    with saved(model, samples) as (source, paths):
        target = source.with_name("out.onnx")
        report = REPAIR_HERE.run(source, target, REPAIR.options(sample=paths, dtype="float16", **options))
        assert report.written, report.failure
        onnx.checker.check_model(target, full_check=True)
        new = onnx.load(target)
    assert [each.name for each in new.graph.output] == [each.name for each in model.graph.output]
    return new, report


def run(model, **feed):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    halves = {each.name for each in session.get_inputs() if each.type == "tensor(float16)"}
    return session.run(None, {name: np.float16(x) if name in halves else x for name, x in feed.items()})[0]


def types(values):
    return [each.type.tensor_type.elem_type for each in values]


def float32_nodes(model):
    """The names of the nodes, other than Cast and Shape, that read or give float32."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    described = [*graph.input, *graph.value_info, *graph.output]
    wide = {each.name for each, kind in zip(described, types(described), strict=True) if kind == FLOAT}
    wide |= {each.name for each in graph.initializer if each.data_type == FLOAT}
    return {
        n.name for n in graph.node if n.op_type not in ("Cast", "Constant", "Shape") and wide & {*n.input, *n.output}
    }


def block(dtype=np.float32):
    n = Net(dtype=dtype)
    x = n.MatMul(n.input(2, 5, 64, name="x"), n.normal(64, 64) / 8)
    return n.model(Spelling(centre=None, casts=True).write(n, x, (2, 5, 64)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_the_whole_model_becomes_float16_and_the_exporters_casts_go(dtype):
    x = rows((2, 5, 64), 300, dtype=dtype)
    new, report = convert(block(dtype), x)
    assert types([*new.graph.input, *new.graph.output]) == [HALF, HALF]
    assert not float32_nodes(new)
    assert all(node.attribute[0].i != FLOAT for node in new.graph.node if node.op_type == "Cast")
    assert (report.passed, report.kept_float32, report.norms[0].repaired) == (True, [], True)
    assert report.float16_error_after < 0.01 < report.float16_error
    np.testing.assert_allclose(run(new, x=x), run(block(), x=np.float32(x)), atol=0.03)


def test_the_interface_can_keep_its_types():
    x = rows((2, 5, 64))
    new, _ = convert(block(), x, keep_io_types=True)
    assert (list(new.graph.input), list(new.graph.output)) == (list(block().graph.input), list(block().graph.output))
    assert not float32_nodes(new)
    assert len(convert(new, x, keep_io_types=True)[0].graph.node) == len(new.graph.node)
    with pytest.raises(Invalid, match="keep_io_types needs dtype float16"):
        REPAIR.options.parse({"keep_io_types": True})


def test_what_a_schema_demands_stays_float32_and_is_listed():
    n, x = Net(), rows((1, 2, 30, 30))
    scales = n.Concat(n.floats([1, 1]), n.floats([1.1, 1.1]), axis=0)  # 30 times float16's 1.1 is less than 33.
    model = n.model(n.Relu(n.Resize(n.input(1, 2, 30, 30, name="x"), "", scales)))
    new, report = convert(model, x)
    assert run(new, x=x).shape == (1, 2, 33, 33)
    assert {node.name for node in report.kept_float32} == float32_nodes(new) == {"concat1", "resize1"}
    assert report.kept_float32[1].reason == "the schema of Resize allows no float16 for scales"


@pytest.mark.parametrize("source", ["input", "shape", "mask"])
@pytest.mark.parametrize("cast", ["Cast", "CastLike"])
def test_rotary_angles_are_right_far_beyond_the_sample(source, cast):
    n = Net()
    x, given = (
        n.input(1, "tokens", 8, name="x"),
        n.input(1, "tokens", dtype=np.int64, name="given_mask"[: 10 if source == "mask" else 5]),
    )
    if source == "shape":
        count = n.Gather(n.Shape(given), np.int64(1))
        given = n.Unsqueeze(n.Range(np.int64(0), count, np.int64(1)), np.array([0]))
    elif source == "mask":
        given = n.CumSum(given, np.int64(1))
    positions = n.Unsqueeze(given, np.array([1]))
    positions = n.Cast(positions, to=FLOAT) if cast == "Cast" else n.CastLike(positions, x)
    frequencies = n.Expand(n.floats(0.73 ** np.arange(4)).reshape(1, 4, 1), n.Shape(n.ReduceMax(positions)))
    angles = n.Transpose(n.MatMul(frequencies, positions), perm=[0, 2, 1])
    model = n.model(n.Mul(x, n.Cos(n.Concat(angles, angles, axis=-1))), ranks=3)

    def feed(tokens):
        integers = np.ones((1, tokens), np.int64) if source == "mask" else np.arange(tokens)[None]
        return {"x": np.ones((1, tokens, 8), np.float32), model.graph.input[1].name: integers}

    new, report = convert(model, feed(4))
    np.testing.assert_allclose(run(new, **feed(5000)), run(model, **feed(5000)), atol=2e-3)
    assert {"matmul1", "concat1", "cos1"} <= float32_nodes(new) <= {node.name for node in report.kept_float32}
    assert "mul1" not in float32_nodes(new)


@pytest.mark.parametrize("name", ["attention_mask", "m"])
def test_a_mask_stays_finite_and_an_embedding_is_converted(name):
    n = Net()
    ids, mask = n.input(2, 4, dtype=np.int64, name="ids"), n.input(2, 4, dtype=np.int64, name=name)
    bias = n.Mul(n.Sub(n.floats(1), n.Cast(mask, to=FLOAT)), np.finfo(np.float32).min)
    scores = n.ReduceMean(n.Gather(n.normal(10, 16), ids), axes=[2], keepdims=0)
    feed = {"ids": np.arange(8).reshape(2, 4), name: np.array([[1, 1, 1, 0], [0, 0, 0, 0]])}
    new, _ = convert(n.model(n.Softmax(n.Add(scores, bias))), feed)
    assert np.isfinite(run(new, **feed)).all()
    assert float32_nodes(new) == ({"sub1"} if name == "m" else set())


def test_subgraphs_and_generated_tensors_are_converted():
    n = Net()
    x, flag = n.input(2, 8, name="x"), n.input(dtype=bool, name="flag")
    branches = {
        "then_branch": n.subgraph(lambda: n.Add(n.MatMul(x, n.normal(8, 8)), n.ConstantOfShape(n.Shape(x)))),
        "else_branch": n.subgraph(lambda: n.Mul(x, n.Constant(value_float=3.0))),
    }
    model = n.model(n.If(flag, **branches), ranks=2)
    feeds = [{"x": rows((2, 8)), "flag": np.array(each)} for each in (True, False)]
    new, _ = convert(model, *feeds)
    for feed in feeds:
        np.testing.assert_allclose(run(new, **feed), run(model, **feed), atol=0.02)


def test_raw_pixels_stay_uint8():
    n, pixels = Net(), np.random.default_rng(0).integers(0, 256, (1, 3, 8, 8), np.uint8)
    x = n.Sub(n.Cast(n.input(1, 3, 8, 8, dtype=np.uint8, name="x"), to=FLOAT), n.floats(120))
    new, report = convert(n.model(n.conv(x, 3, 4)), pixels)
    assert (types(new.graph.input), float32_nodes(new), report.passed) == ([onnx.TensorProto.UINT8], set(), True)


def test_the_file_is_judged_against_the_original_so_a_clamped_weight_shows():
    n = Net()
    _, report = convert(n.model(n.Mul(n.input(2, 128, name="x"), n.floats([1e6] * 128))), rows((2, 128), 1e-2))
    assert report.float16_error_after > 0.9


def test_a_model_past_the_limit_of_one_file_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    onnx.save(block(), tmp_path / "in.onnx", save_as_external_data=True, location="weights")
    monkeypatch.setattr(model_file, "_MAX_PROTO_BYTES", 6000)
    REPAIR_HERE.run(tmp_path / "in.onnx", tmp_path / "out.onnx", REPAIR.options(dtype="float16"))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.onnx", "out.onnx", "out.onnx.data", "weights"]
    assert (tmp_path / "out.onnx.data").stat().st_size == 64 * 64 * 2
    x = rows((2, 5, 64))
    np.testing.assert_allclose(run(onnx.load(tmp_path / "out.onnx"), x=x), run(block(), x=x), atol=0.03)
