"""Loads folded checkpoints into the real model classes. The trained weights come from the Hugging Face hub."""

import shutil
import subprocess
import sys

import pytest

from normserve.errors import Invalid
from normserve.models.fold import FoldOptions
from tests.models.fold.jobs import fold_file

torch = pytest.importorskip("torch")
tensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.slow


def download(repository, name="model.safetensors"):
    return pytest.importorskip("huggingface_hub").hf_hub_download(repository, name)


def run(model, size=64):
    with torch.no_grad():
        output = model.eval()(torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0)))
    return output if torch.is_tensor(output) else output.logits


def assert_close(actual, expected):
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


def norms(model):
    return [name for name, module in model.named_modules() if isinstance(module, torch.nn.BatchNorm2d)]


def check_both_treatments(model, source, tmp_path):
    expected, count = run(model), len(norms(model))
    report = fold_file(source, tmp_path / "neutral", FoldOptions(epsilon=1e-5))
    assert (report.folded, report.kept) == (count, 0)
    model.load_state_dict(tensors.load_file(tmp_path / "neutral"), strict=True)
    assert_close(run(model), expected)

    fold_file(source, tmp_path / "removed", FoldOptions(epsilon=1e-5, batch_norm="remove"))
    for name in norms(model):
        model.set_submodule(name, torch.nn.Identity())
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d) and module.bias is None:
            module.bias = torch.nn.Parameter(torch.zeros(module.out_channels))
    model.load_state_dict(tensors.load_file(tmp_path / "removed"), strict=True)
    assert_close(run(model), expected)


def save_untrained(model, path):
    torch.manual_seed(0)
    for norm in map(model.get_submodule, norms(model)):
        for values in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            values.uniform_(0.5, 1)
    tensors.save_file(model.state_dict(), path)
    return path


def test_trained_resnet18_from_timm(tmp_path):
    model = pytest.importorskip("timm").create_model("resnet18")
    model.load_state_dict(tensors.load_file(source := download("timm/resnet18.a1_in1k")))
    check_both_treatments(model, source, tmp_path)


@pytest.mark.parametrize(
    ("repository", "kind", "needs"),
    [
        ("microsoft/resnet-50", "ResNetForImageClassification", "transformers"),
        ("facebook/detr-resnet-50", "DetrForObjectDetection", "timm"),
    ],
)
def test_trained_model_loads_into_its_unchanged_class(tmp_path, repository, kind, needs):
    pytest.importorskip(needs)
    kind = getattr(pytest.importorskip("transformers"), kind)
    options = FoldOptions(epsilon=1e-5)
    report = fold_file(download(repository), tmp_path / "model.safetensors", options)
    assert (report.folded, report.kept) == (53, 0)
    shutil.copyfile(download(repository, "config.json"), tmp_path / "config.json")
    folded, loading = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert not loading["missing_keys"]
    assert_close(run(folded, 128), run(kind.from_pretrained(repository), 128))


@pytest.mark.parametrize("name", ["resnet26", "resnet18d", "seresnext26d_32x4d", "resnet10t"])
def test_timm_variants(tmp_path, name):
    model = pytest.importorskip("timm").create_model(name)
    check_both_treatments(model, save_untrained(model, tmp_path / "in"), tmp_path)


@pytest.mark.parametrize("name", ["resnet18", "resnext50_32x4d"])
def test_torchvision_variants(tmp_path, name):
    model = pytest.importorskip("torchvision.models").get_model(name)
    check_both_treatments(model, save_untrained(model, tmp_path / "in"), tmp_path)


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
def test_transformers_variants(tmp_path, layer_type):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1], layer_type=layer_type)
    model = transformers.ResNetForImageClassification(config)
    check_both_treatments(model, save_untrained(model, tmp_path / "in"), tmp_path)


@pytest.mark.parametrize("name", ["resnetv2_50", "densenet121"])
def test_networks_whose_norms_come_first_are_refused(tmp_path, name):
    source = save_untrained(pytest.importorskip("timm").create_model(name), tmp_path / "in")
    with pytest.raises(Invalid, match="not one that we know"):
        fold_file(source, tmp_path / "out", FoldOptions(epsilon=1e-5))


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
def test_a_folder_folded_with_no_flag_gives_the_same_answers_through_from_pretrained(tmp_path, shard_size):
    transformers = pytest.importorskip("transformers")
    kind = transformers.ResNetForImageClassification
    model = kind(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1], layer_type="basic"))
    save_untrained(model, tmp_path / "weights")
    model.save_pretrained(tmp_path / "in", max_shard_size=shard_size)
    command = [sys.executable, "-m", "normserve", "fold", tmp_path / "in", "-o", tmp_path / "out", "--epsilon", "1e-5"]
    assert f"Folded {len(norms(model))}, kept 0" in subprocess.check_output(command, text=True)
    folded, loading = kind.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert [*loading["missing_keys"], *loading["unexpected_keys"]] == []
    assert_close(run(folded), run(model))
