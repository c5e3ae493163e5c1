"""Model files, good and bad, and their external data."""

import os

import numpy as np
import onnx
import pytest

from normserve.errors import Invalid, Malformed, NormserveError, TooLarge
from normserve.models.fold import FOLD, FoldOptions
from normserve.models.onnx import file
from normserve.models.workspace import open_workspace
from tests.models.fold.jobs import fold_file
from tests.models.fold.onnx.cases import CASES
from tests.models.onnx.models import Net, assert_equivalent, error_between

UNCHECKED = FoldOptions(no_verify=True)


def wide_model():
    net = Net()
    return net.model(net.conv(net.Relu(net.bn(net.stem(16), 16)), 16, 16))


def save_external(model, path, location="weights.bin"):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location=location, size_threshold=0, convert_attribute=True)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    save_external(wide_model(), tmp_path / "in/model.onnx")
    return tmp_path / "in/model.onnx"


def change_entry(source, key, value):
    model = onnx.load(source, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    source.write_bytes(model.SerializeToString())


def test_external_data_is_read_from_beside_the_input_and_written_beside_the_output(source, tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in source.parent.iterdir()}
    monkeypatch.chdir(source.parent)
    assert fold_file("model.onnx", tmp_path / "out.onnx").verified == "model"
    assert {path: path.read_bytes() for path in source.parent.iterdir()} == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out.onnx", "out.onnx.data"]
    assert_equivalent(wide_model(), onnx.load(tmp_path / "out.onnx"), 1e-5)


@pytest.mark.parametrize("name", ["from_constant_nodes", "inside_if", "inside_functions", "relu", "int8"])
def test_any_tensor_may_be_external(tmp_path, name):
    original = CASES[name].model()
    save_external(original, tmp_path / "in.onnx")
    assert fold_file(tmp_path / "in.onnx", tmp_path / "out.onnx", UNCHECKED).kept == CASES[name].left
    (tmp_path / "weights.bin").unlink()
    assert_equivalent(original, onnx.load(tmp_path / "out.onnx"), 1e-5)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../other.bin", "leaves the model's folder"),
        ("location", "{outside}", "leaves the model's folder"),
        ("location", "link.bin", "leaves the model's folder"),
        ("location", "hard.bin", "hard link"),
        ("location", "absent.bin", "missing"),
        ("location", "", "missing"),
        ("location", "a\0b", "cannot be read"),
        ("offset", "100000", "truncated"),
        ("offset", "soon", "cannot be read"),
        ("length", "4", "does not hold"),
    ],
)
def test_bad_external_data_is_refused(source, tmp_path, key, value, message):
    outside = tmp_path / "other.bin"
    outside.write_bytes(source.with_name("weights.bin").read_bytes())
    source.with_name("link.bin").symlink_to(outside)
    source.with_name("hard.bin").hardlink_to(outside)
    change_entry(source, key, value.format(outside=outside))
    with pytest.raises(Invalid, match=message):
        fold_file(source, tmp_path / "out.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "other.bin"]


def fold_as_upload(source):
    with open_workspace(source, None, self_contained=True) as workspace:
        FOLD.work(workspace, UNCHECKED)


def test_a_self_contained_model_may_refer_to_no_file(source, tmp_path):
    with pytest.raises(Invalid, match="may refer to no file"):
        fold_as_upload(source)


@pytest.mark.parametrize("output", ["in.onnx", "out.onnx", "out.onnx.data"])
def test_the_output_never_replaces_a_file_of_the_input(tmp_path, output):
    save_external(wide_model(), tmp_path / "in.onnx", "out.onnx.data")
    with pytest.raises(Invalid, match="part of the input"):
        fold_file(tmp_path / "in.onnx", tmp_path / output)


def test_a_result_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch):
    net = Net()
    weights, x = net.constant(net.normal(32, 32)), net.input(2, 32)
    original = net.model([net.bn(net.MatMul(x, weights), 32) for _ in range(4)])
    onnx.save(original, tmp_path / "in.onnx")
    monkeypatch.setattr(file, "_MAX_PROTO_BYTES", original.ByteSize())
    with pytest.raises(TooLarge):
        fold_as_upload(tmp_path / "in.onnx")
    fold_file(tmp_path / "in.onnx", tmp_path / "out.onnx", UNCHECKED)
    assert (tmp_path / "out.onnx.data").stat().st_size == 4 * 32 * 32 * 4
    assert_equivalent(original, onnx.load(tmp_path / "out.onnx"), 1e-5)


def test_every_truncation_is_refused(tmp_path):
    whole = CASES["matmul"].model().SerializeToString()
    for length in range(len(whole)):
        (tmp_path / "in.onnx").write_bytes(whole[:length])
        with pytest.raises(Malformed):
            fold_file(tmp_path / "in.onnx", tmp_path / "out.onnx", UNCHECKED)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int8", "inside_functions", "inside_if", "computed_constants", "reshape_open"])
def test_a_damaged_file_gives_a_report_or_one_line(tmp_path, name):
    whole, random = np.frombuffer(CASES[name].model().SerializeToString(), np.uint8), np.random.default_rng(0)
    messages = []
    for _ in range(100):
        damaged = whole.copy()
        damaged[random.integers(len(whole))] ^= 1 << random.integers(8)
        damaged.tofile(tmp_path / "in.onnx")
        try:
            fold_file(tmp_path / "in.onnx", tmp_path / "out.onnx", UNCHECKED).to_json()
        except NormserveError as error:
            messages.append(error.detail)
    assert messages
    assert not any("\n" in message for message in messages)


def test_weights_without_data_are_not_taken_for_zeros(fold):
    model = CASES["matmul"].model()
    model.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(Malformed, match="tensor 'c1' does not fit"):
        fold(model)


def test_a_cycle_of_nodes_is_refused(fold):
    model = CASES["relu"].model()
    model.graph.node[1].input[0] = "bn1_out"
    with pytest.raises(Malformed, match="cycle"):
        fold(model)


def test_functions_that_expand_without_end_are_refused(fold):
    net = Net()
    net.function("F0", ["x"], lambda: net.Relu("x"))
    model = net.model(net.F0(net.input(2, 4), domain="local"))
    for level in range(1, 40):
        inner = getattr(net, f"F{level - 1}")
        net.function(f"F{level}", ["x"], lambda inner=inner: inner(inner("x", domain="local"), domain="local"))
    model.functions.extend(net.functions[1:])
    model.graph.node[0].op_type = "F39"
    with pytest.raises(TooLarge, match="functions expand"):
        fold(model)
    model.functions[1].node[0].op_type = "F39"
    with pytest.raises(Malformed, match="in a cycle"):
        fold(model)


def test_an_opset_that_is_no_32_bit_number_is_refused(fold):
    model = wide_model()
    model.opset_import[0].version = 2**40
    with pytest.raises(Malformed, match="opset"):
        fold(model)


@pytest.mark.slow
def test_a_classifier_may_return_maps(fold):
    net = Net()
    scores = net.bn(net.Gemm(net.input(2, 3), net.normal(3, 2)), 2)
    original = net.model(net.ZipMap(scores, domain="ai.onnx.ml", classlabels_strings=["cat", "dog"]))
    kind = onnx.helper.make_map_type_proto(onnx.TensorProto.STRING, onnx.helper.make_tensor_type_proto(1, []))
    original.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(kind))
    report, folded = fold(original, verify=True)
    assert (report.folded, report.verified, folded.graph.output) == (1, "model", original.graph.output)


@pytest.mark.parametrize("report", ["in/weights.bin", "out.onnx.data"])
def test_the_report_never_replaces_external_data(source, tmp_path, report):
    before = (source.parent / "weights.bin").read_bytes()
    with pytest.raises(Invalid, match=r"part of the input|would replace"):
        fold_file(source, tmp_path / "out.onnx", UNCHECKED, report=tmp_path / report)
    assert ((source.parent / "weights.bin").read_bytes(), list(tmp_path.iterdir())) == (before, [source.parent])


def test_no_empty_data_file_is_written(tmp_path):
    save_external(CASES["matmul"].model(), tmp_path / "in.onnx")
    fold_file(tmp_path / "in.onnx", tmp_path / "out.onnx", UNCHECKED)
    assert [path.name for path in tmp_path.glob("out*")] == ["out.onnx"]
    assert_equivalent(CASES["matmul"].model(), onnx.load(tmp_path / "out.onnx"), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("nested", ["", "onnx/"])
def test_a_model_in_the_hugging_face_cache_folds(source, tmp_path, nested):
    snapshot = tmp_path / "cache/snapshots/abc" / nested
    snapshot.mkdir(parents=True)
    (tmp_path / "cache/blobs").mkdir()
    for index, path in enumerate(list(source.parent.iterdir())):
        (snapshot / path.name).symlink_to(os.path.relpath(path.rename(tmp_path / f"cache/blobs/{index}"), snapshot))
    assert fold_file(snapshot / "model.onnx", tmp_path / "out.onnx").verified == "model"
    assert_equivalent(wide_model(), onnx.load(tmp_path / "out.onnx"), 1e-5)

    (snapshot / "weights.bin").resolve().rename(tmp_path / "elsewhere")
    (snapshot / "weights.bin").unlink()
    (snapshot / "weights.bin").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(Invalid, match="leaves the model's folder"):
        fold_file(snapshot / "model.onnx", tmp_path / "out.onnx")


@pytest.mark.parametrize("shared", [["weights.bin"], ["weights.bin", "model.onnx"]])
def test_blobs_may_lead_on_to_the_store_that_a_cache_shares(source, tmp_path, shared):
    snapshot, blobs, store = (tmp_path / "hub" / each for each in ("model/snapshots/abc", "model/blobs", "blobs"))
    for folder in (snapshot, blobs, store / "00", store / "01"):
        folder.mkdir(parents=True)
    for index, name in enumerate(["weights.bin", "model.onnx"]):
        blob = source.with_name(name).rename(blobs / f"etag{index}")
        (snapshot / name).symlink_to(f"../../blobs/{blob.name}")
        if name in shared:
            blob.symlink_to(os.path.relpath(blob.rename(store / f"0{index}/hash"), blobs))
    (tmp_path / "mine.onnx").symlink_to(snapshot / "model.onnx")
    with pytest.raises(Invalid, match="leaves the model's folder"):
        fold_file(snapshot / "model.onnx", tmp_path / "out.onnx")

    (store / ".huggingface-shared-blobs").write_text("1\n")
    for path in (snapshot / "model.onnx", tmp_path / "mine.onnx"):
        assert fold_file(path, tmp_path / "out.onnx", UNCHECKED).folded
        assert_equivalent(wide_model(), onnx.load(tmp_path / "out.onnx"), 1e-5)


def sparse(dense, name="", coordinates=False):
    indices = np.argwhere(dense) if coordinates else np.flatnonzero(dense)
    values = onnx.numpy_helper.from_array(dense[dense != 0], name)
    return onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(indices), dense.shape)


@pytest.mark.slow
@pytest.mark.parametrize("coordinates", [False, True])
def test_sparse_constants_fold_and_the_others_stay_sparse(fold, coordinates):
    def build(constant):
        net = Net()
        weights, other = (constant(net, np.triu(net.normal(4, 4))) for _ in range(2))
        return net.model(net.MatMul(net.Relu(net.bn(net.Gemm(net.input(2, 4), weights), 4)), other), ranks=2)

    original = build(lambda net, dense: net.Constant(sparse_value=sparse(dense, coordinates=coordinates)))
    report, folded = fold(original, verify=True)
    assert (report.folded, report.verified) == (1, "model")
    assert [node for node in folded.graph.node if node.op_type == "Constant"] == [original.graph.node[1]]
    assert error_between(build(Net.constant), folded) < 1e-5


def test_a_sparse_initializer_is_a_constant(fold):
    original = CASES["matmul"].model()
    weights = original.graph.initializer.pop(0)
    original.graph.sparse_initializer.append(sparse(onnx.numpy_helper.to_array(weights), weights.name))
    report, folded = fold(original)
    assert (report.folded, len(folded.graph.sparse_initializer)) == (1, 0)
    assert error_between(CASES["matmul"].model(), folded) < 1e-5


@pytest.mark.parametrize(("dims", "error"), [([2, 2], Malformed), ([2**20, 2**20], TooLarge)])
def test_a_sparse_constant_that_cannot_be_made_dense_is_refused(fold, dims, error):
    net, tensor = Net(), sparse(np.eye(4, dtype=np.float32))
    tensor.dims[:] = dims
    with pytest.raises(error, match="sparse"):
        fold(net.model(net.Add(net.input(1), net.Constant(sparse_value=tensor))))
