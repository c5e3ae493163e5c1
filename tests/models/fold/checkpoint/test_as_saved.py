"""Checkpoints as people have them: in folders, under other frameworks' names, and with copies of their tensors."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from normserve.errors import NormserveError
from normserve.models.fold import FoldOptions
from tests.models.fold.checkpoint.states import resnet, unit
from tests.models.fold.jobs import fold_file

OPTIONS = FoldOptions(epsilon=1e-5, batch_norm="remove")


@pytest.fixture
def fold(tmp_path):
    def fold(state, metadata=None, **options):
        save_file(state, tmp_path / "in", metadata)
        options = {"epsilon": 1e-5, "batch_norm": "remove", **options}
        report = fold_file(tmp_path / "in", tmp_path / "out", FoldOptions.parse(options))
        return report, load_file(tmp_path / "out") if report.written else None

    return fold


@pytest.fixture
def sharded(tmp_path):
    """Each layer's tensors are spread over both shards, whose files are links, as in the Hugging Face cache."""
    folder, state, weight_map = tmp_path / "snapshot", resnet(), {}
    folder.mkdir()
    for number in (1, 2):
        name, keys = (
            f"model-0000{number}-of-00002.safetensors",
            [key for i, key in enumerate(state) if (i % 5 > 1) == (number > 1)],
        )
        save_file({key: state[key] for key in keys}, tmp_path / f"blob{number}", {"format": "pt"})
        (folder / name).symlink_to(tmp_path / f"blob{number}")
        weight_map |= dict.fromkeys(keys, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("stale")
    return folder


def test_a_sharded_folder_folds_to_a_folder_or_to_one_file(fold, sharded, tmp_path):
    _, expected = fold(resnet())
    assert fold_file(sharded / "model.safetensors.index.json", tmp_path / "one.safetensors", OPTIONS).folded == 10
    np.testing.assert_equal(load_file(tmp_path / "one.safetensors"), expected)

    fold_file(sharded, new := tmp_path / "new", OPTIONS)
    index = json.loads((new / "model.safetensors.index.json").read_text())
    np.testing.assert_equal({key: load_file(new / name)[key] for key, name in index["weight_map"].items()}, expected)
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in expected.values())
    assert {path.name for path in new.iterdir()} == {path.name for path in sharded.iterdir()} - {"pytorch_model.bin"}


def test_a_folder_of_one_file_folds(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "out").mkdir()
    save_file(resnet(), tmp_path / "in/model.safetensors")
    assert fold_file(tmp_path / "in", tmp_path / "out", OPTIONS).folded == 10
    assert "conv1.bias" in load_file(tmp_path / "out/model.safetensors")


@pytest.mark.parametrize(
    ("index", "output", "message"),
    [
        (None, "snapshot", "new or empty folder"),
        (None, "new.onnx", "cannot become ONNX"),
        (None, "blob1", "part of the input"),
        ("[", "new", "not a JSON object"),
        ('{"weight_map": {"a": "../in.safetensors"}}', "new", "not a safetensors file in its folder"),
        ('{"weight_map": {"a": "gone.safetensors"}}', "new", "is missing"),
        ('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}', "new", "no shard holds"),
    ],
)
def test_a_bad_folder_is_refused(sharded, tmp_path, index, output, message):
    if index:
        (sharded / "model.safetensors.index.json").write_text(index)
    with pytest.raises(NormserveError, match=message):
        fold_file(sharded, tmp_path / output, OPTIONS)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["blob1", "blob2", "snapshot"]


@pytest.mark.parametrize(
    ("layer", "norm", "names", "bias", "order"),
    [
        ("conv", "bn", "conv.kernel bn.gamma bn.beta bn.moving_mean bn.moving_variance", "conv.bias", (2, 3, 1, 0)),
        (
            "a",
            "a_bn",
            "a/kernel:0 a_bn/gamma:0 a_bn/beta:0 a_bn/moving_mean:0 a_bn/moving_variance:0",
            "a/bias:0",
            (2, 3, 1, 0),
        ),
        ("conv", "bn", "conv.weight bn.weight bn.bias bn._mean bn._variance", "conv.bias", (0, 1, 2, 3)),
        ("conv", "bn", "conv.weight bn.gamma bn.beta bn.running_mean bn.running_var", "conv.bias", (0, 1, 2, 3)),
        (
            "c",
            "c.norm",
            "c.weight c.norm.weight c.norm.bias c.norm.running_mean c.norm.running_var",
            "c.bias",
            (0, 1, 2, 3),
        ),
        (
            "conv2d_0",
            "batch_norm_0",
            "conv2d_0.w_0 batch_norm_0.w_0 batch_norm_0.b_0 batch_norm_0.w_1 batch_norm_0.w_2",
            "conv2d_0.b_0",
            (0, 1, 2, 3),
        ),
    ],
    ids=["Keras", "TensorFlow", "PaddlePaddle", "MXNet", "detectron2", "PaddlePaddle's static graphs"],
)
def test_other_frameworks_keys_are_paired_and_folded_like_pytorchs(fold, layer, norm, names, bias, order):
    usual = unit("a", "b", (4, 3, 2, 2))
    _, expected = fold(usual, pairs=[{"layer": "a", "norm": "b"}])
    weights, *others = names.split()
    arrays = (usual[f"b.{name}"] for name in ("weight", "bias", "running_mean", "running_var"))
    state = {weights: usual["a.weight"].transpose(order).copy(), **dict(zip(others, arrays, strict=True))}
    proposal = fold(state, dry_run=True)[0].pairs
    assert [(pair.layer, pair.norm) for pair in proposal] == [(layer, norm)]
    _, folded = fold(state, pairs=proposal)
    np.testing.assert_equal(folded, {weights: expected["a.weight"].transpose(order), bias: expected["a.bias"]})


def test_a_separable_convolution_takes_its_norm_into_the_pointwise_kernel(fold):
    usual = unit("a", "a_bn", (4, 4, 1, 1))
    _, expected = fold(usual, pairs=[{"layer": "a", "norm": "a_bn"}])
    depthwise = np.arange(36, dtype=np.float32).reshape(3, 3, 4, 1)
    state = {"a/depthwise_kernel": depthwise, "a/pointwise_kernel": usual.pop("a.weight").T.copy()} | usual
    _, folded = fold(state, pairs=fold(state, dry_run=True)[0].pairs)
    kernels = {"a/depthwise_kernel": depthwise, "a/pointwise_kernel": expected["a.weight"].T}
    np.testing.assert_equal(folded, kernels | {"a/bias": expected["a.bias"]})


def test_a_profilers_counters_do_not_prevent_a_fold(fold):
    state = unit("a", "b", (4, 3)) | {"b.total_ops": np.ones(1), "b.total_params": np.ones(1)}
    assert fold(state, pairs=[{"layer": "a", "norm": "b"}])[0].folded == 1


def test_a_norm_with_an_unknown_tensor_is_kept_and_a_file_with_no_norm_gets_a_warning(fold):
    report, _ = fold(unit("a", "b", (4, 3)) | {"b.scale": np.ones(4)}, pairs=[{"layer": "a", "norm": "b"}])
    assert "a tensor scale" in report.batch_norms[0].reason
    assert "No batch norm was found" in fold({"w": np.ones(2)})[0].warnings[0]


@pytest.mark.parametrize("name", ["net.conv1.weight", "net.bn1.running_mean"])
def test_a_norm_is_kept_if_one_of_its_tensors_has_a_copy(fold, name):
    state = resnet("net.")
    report, folded = fold(state | {"other": state[name].copy()})
    assert [each.name for each in report.batch_norms if not each.folded] == ["net.bn1"]
    assert any("also stored as other" in warning for warning in report.warnings)
    np.testing.assert_equal(folded[name], folded["other"])


def test_copies_of_a_pair_are_folded_only_if_all_their_tensors_are_equal(fold):
    assert fold(resnet("a.") | resnet("b."))[0].kept == 0
    report, _ = fold(resnet("a.") | resnet("b.") | {"b.bn1.bias": np.ones(4, np.float32)})
    assert [each.name for each in report.batch_norms if not each.folded] == ["a.bn1", "b.bn1"]


def test_a_block_and_its_shortcut_that_learned_one_beta_both_fold(fold):
    state = resnet()
    assert fold(state | {"layer2.0.downsample.1.bias": state["layer2.0.bn2.bias"].copy()})[0].kept == 0


def test_ema_weights_and_aliases_in_the_metadata_get_a_warning(fold):
    state = resnet()
    report, _ = fold(state | {"model_ema.conv1weight": state["conv1.weight"].copy()}, {"stem": "conv1.weight"})
    assert report.kept == 0
    assert ["not folded" in report.warnings[1], "second name stem" in report.warnings[2]] == [True, True]
    assert "were folded" in fold(state | resnet("ema."))[0].warnings[1]
