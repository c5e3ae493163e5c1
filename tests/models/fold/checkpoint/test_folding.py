"""Folding safetensors checkpoints: the arithmetic, the pairing of layers with batch norms, and bad input."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize, safe_open
from safetensors.numpy import load_file, save_file

from normserve.errors import Invalid, Malformed
from normserve.models import rounding
from normserve.models.fold import FoldOptions
from tests.models.fold.checkpoint.states import resnet, unit
from tests.models.fold.jobs import fold_file

PAIR = {"layer": "a", "norm": "b"}


@pytest.fixture
def fold(tmp_path):
    def fold(state, epsilon=1e-5, metadata=None, **options):
        save_file(state, tmp_path / "in", metadata)
        return fold_file(tmp_path / "in", tmp_path / "out", FoldOptions.parse({"epsilon": epsilon, **options}))

    return fold


def normalize(y, state, epsilon):
    centred = (y - state["b.running_mean"]) / np.sqrt(state["b.running_var"].astype(float) + epsilon)
    return centred * state.get("b.weight", 1) + state.get("b.bias", 0)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("treatment", ["remove", "NEUTRAL"])
@pytest.mark.parametrize(
    ("form", "shape", "apply"),
    [
        ({"weights_format": "OIHW"}, (4, 4), lambda x, w: x @ w.T),
        ({"weights_format": "hwio"}, (4, 4), lambda x, w: x @ w),
        ({"weights_format": "IOHW", "groups": 2}, (4, 2), lambda x, w: np.hstack([x[:, :2] @ w[:2], x[:, 2:] @ w[2:]])),
    ],
)
def test_a_folded_pair_gives_the_same_output(fold, tmp_path, form, shape, apply, treatment, affine, bias):
    state = unit("a", "b", shape, 4, bias=bias)
    state = {name: array for name, array in state.items() if affine or name not in ("b.weight", "b.bias")}
    report = fold(state, epsilon=1e-5, pairs=[PAIR | form | {"epsilon": 0.25}], batch_norm=treatment)
    folded, x = load_file(tmp_path / "out"), np.random.default_rng(0).standard_normal((5, 4))

    actual = apply(x, folded["a.weight"]) + folded.get("a.bias", 0)
    if treatment == "remove":
        assert sorted(folded) == ["a.bias", "a.weight"]
        assert report.added_keys == ["a.bias"][bias:]
        assert report.removed_keys == sorted(name for name in state if name.startswith("b."))
        assert "from_pretrained" in report.warnings[0]
    else:
        assert (folded.keys(), report.added_keys, report.removed_keys) == (state.keys(), [], [])
        assert "saves no compute" in report.warnings[0]
        actual = normalize(actual, folded, 0.25)
    expected = normalize(apply(x, state["a.weight"]) + state.get("a.bias", 0), state, 0.25)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert report.verified == "layers"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_tensors_dtypes_and_metadata_stay(fold, tmp_path, dtype):
    others = {"mask": np.array([True] * 3), "ids": np.arange(3), "empty": np.zeros((0, 2)), "é": np.ones(3, np.int16)}
    state = unit("a", "b", (3, 5), dtype=dtype) | others
    assert fold(state, metadata={"format": "pt", "note": "ü"}, pairs=[PAIR], batch_norm="remove").folded == 1
    before, after = (dict(deserialize((tmp_path / name).read_bytes())) for name in ("in", "out"))
    assert all(after[name] == before[name] for name in others)
    assert after["a.weight"]["dtype"] == after["a.bias"]["dtype"] == before["a.weight"]["dtype"]
    assert safe_open(tmp_path / "out", "numpy").metadata() == {"format": "pt", "note": "ü"}


@pytest.mark.parametrize("prefix", ["", "module.", "model.backbone.0.body.", "conv1.", "layer1.0.net."])
def test_a_resnet_needs_no_pairs_option(fold, prefix):
    report = fold(resnet(prefix))
    assert (report.folded, report.kept) == (10, 0)
    into = {each.name.removeprefix(prefix): each.into.removeprefix(prefix) for each in report.batch_norms}
    assert (into["layer2.0.downsample.1"], into["layer1.1.bn2"]) == ("layer2.0.downsample.0", "layer1.1.conv2")


def test_batch_norms_beside_a_known_network_are_kept(fold):
    report = fold(resnet("backbone.") | unit("head.conv1", "head.bn1", (8, 8, 1, 1)), exclude=["backbone.bn1"])
    kept = {each.name: each.reason for each in report.batch_norms if not each.folded}
    assert kept.keys() == {"backbone.bn1", "head.bn1"}
    assert "outside any known architecture" in kept["head.bn1"]


@pytest.mark.parametrize(
    "state",
    [
        resnet(norms_first=True),
        resnet(widths=(4, 4)),
        resnet() | {"layer1.0.prelu.weight": np.ones(4)},
        resnet() | unit("layer1.0.conv3", "layer1.0.bn3", (4, 4, 1, 1)),
        {name: array for name, array in resnet().items() if "downsample" not in name},
        {name: array for name, array in resnet().items() if not name.startswith("bn1")},
        unit("conv1", "bn1", (4, 3, 3, 3)),
    ],
    ids=["norms first", "nothing tells the order", "extra key", "uneven", "no shortcut", "no stem norm", "one pair"],
)
def test_an_unrecognized_architecture_is_refused(fold, tmp_path, state):
    with pytest.raises(Invalid, match=r"dry_run.*pairs"):
        fold(state)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_dry_run_proposes_pairs_that_can_be_given_back(fold, tmp_path):
    state = unit("f.0", "f.1", (4, 3, 3, 3)) | unit("g.fc2", "g.bn2", (5, 4)) | unit("h.up", "h.norm", (5, 4))
    report = fold(state, dry_run=True)
    assert not (tmp_path / "out").exists()
    assert (report.folded, report.kept, "guesses" in report.warnings[0]) == (0, 3, True)
    proposal = json.loads(report.to_json())["pairs"]
    assert proposal[0] == {"layer": "f.0", "norm": "f.1", "weights_format": "OIHW", "groups": 1, "epsilon": 1e-5}
    for text in (json.dumps(proposal), report.to_json().encode("utf-8-sig"), report.to_json().encode("utf-16")):
        assert [each.into for each in fold(state, epsilon=None, pairs=text).batch_norms] == ["f.0", "g.fc2", None]


def test_epsilon_is_required_where_there_is_something_to_fold(fold):
    for options in ({}, {"pairs": [{"layer": "conv1", "norm": "bn1"}]}):
        with pytest.raises(Invalid, match="epsilon is required"):
            fold(resnet(), epsilon=None, **options)
    assert fold({"w": np.ones(2)}, epsilon=None).batch_norms == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"layer": "a.", "norm": "b"}], r"pairs\[0\].layer.*did you mean 'a'"),
        ([{"layer": "a", "norm": "a"}], "no batch norm named 'a'"),
        ([PAIR, PAIR], "2 times"),
        ([PAIR | {"weights_format": "HWIO"}], "OIHW or OHWI.* would fit"),
        ([PAIR | {"groups": 3}], "only IOHW"),
        ([PAIR | {"format": "OIHW"}], r"pairs\[0\].format' is not a known option"),
        ([{"layer": "a"}], r"pairs\[0\].norm"),
        ("[{", "not JSON"),
    ],
)
def test_the_error_says_what_is_wrong_with_a_pair(fold, given, message):
    with pytest.raises(Invalid, match=message):
        fold(unit("a", "b", (3, 5)), pairs=given)


def test_square_weights_without_a_format_earn_a_warning(fold):
    assert "read as OIHW" in fold(unit("a", "b", (4, 4)), pairs=[PAIR]).warnings[0]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"a.weight": np.full((3, 5), 6e4, np.float16), "b.weight": np.full(3, 9.0)}, "overflow float16"),
        ({"a.weight": np.ones((3, 5), np.int8)}, "a.weight is I8"),
        ({"b.running_var": np.full(3, -1.0)}, "not positive"),
    ],
)
def test_what_cannot_be_folded_is_kept_whole(fold, tmp_path, changes, reason):
    state = unit("a", "b", (3, 5)) | changes
    assert reason in fold(state, pairs=[PAIR], no_verify=True).batch_norms[0].reason
    np.testing.assert_equal(load_file(tmp_path / "out"), state)


def test_a_wrong_fold_is_not_written(fold, tmp_path, monkeypatch):
    monkeypatch.setattr(rounding, "scale_weights", lambda weights, scale, *_: weights * scale)
    with pytest.raises(Invalid, match="not written"):
        fold(unit("a", "b", (4, 4)), pairs=[PAIR])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("length", [9, 100, -1])
def test_a_truncated_checkpoint_is_refused(tmp_path, length):
    save_file(resnet(), tmp_path / "in")
    (tmp_path / "in").write_bytes((tmp_path / "in").read_bytes()[:length])
    with pytest.raises(Malformed, match="truncated"):
        fold_file(tmp_path / "in", tmp_path / "out", FoldOptions(epsilon=1e-5))
