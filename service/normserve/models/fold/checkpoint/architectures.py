"""Pairs each batch norm with the layer before it, if a checkpoint's keys reveal a known architecture.

Names and shapes alone can mislead. A pre-activation ResNet also has `conv1` and `bn1`, but its norm comes before the
convolution. So a network is recognized only if all of its keys are expected, all blocks have the same number of layers,
and the channel counts fit from each layer to the next. Finally, the first layer of at least one block must change the
number of channels. Only at such a layer does a norm's length show whether the norm comes before the layer or after it.

For other architectures, `propose` guesses pairs that the user must confirm.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, takewhile

from normserve.models.fold.checkpoint.keys import split
from normserve.tensors import Shape

NORM_KEYS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")

Shapes = Mapping[str, Shape]
PairNames = tuple[str, str]
"""The name of a layer, and the name of the batch norm after it."""


@dataclass
class _Block:
    """A residual block: the pairs on its main path and on its shortcut."""

    path: list[PairNames]
    shortcut: list[PairNames] = field(default_factory=list)
    others: tuple[str, ...] = ()
    """Layers that the block may have and that no batch norm follows, such as those of squeeze-and-excitation."""


def _present(shapes: Shapes, *candidates: PairNames) -> list[PairNames]:
    """The candidate pairs whose batch norm exists in the checkpoint."""
    return [(layer, norm) for layer, norm in candidates if f"{norm}.running_var" in shapes]


def _stages(block: Callable[[int, int], _Block]) -> Iterator[_Block]:
    """All blocks of a network, given a function from a stage number and a block number to that block."""
    for stage in takewhile(lambda stage: block(stage, 0).path, count()):
        yield from takewhile(lambda found: found.path, (block(stage, index) for index in count()))


def _timm_resnet(shapes: Shapes) -> tuple[list[PairNames], list[_Block]]:
    """Returns the stem and the blocks of a ResNet with timm's and torchvision's names.

    This covers ResNeXt, Wide ResNet, ResNet-D and squeeze-and-excitation variants too.
    """

    def block(stage: int, index: int) -> _Block:
        at = f"layer{stage + 1}.{index}"
        return _Block(
            _present(shapes, *((f"{at}.conv{k}", f"{at}.bn{k}") for k in (1, 2, 3))),
            _present(shapes, *((f"{at}.downsample.{k}", f"{at}.downsample.{k + 1}") for k in (0, 1))),
            (f"{at}.se.fc1", f"{at}.se.fc2"),
        )

    deep = [("conv1.0", "conv1.1"), ("conv1.3", "conv1.4"), ("conv1.6", "bn1")]
    return deep if "conv1.0.weight" in shapes else [("conv1", "bn1")], list(_stages(block))


def _transformers_resnet(shapes: Shapes) -> tuple[list[PairNames], list[_Block]]:
    """Returns the stem and the blocks of a ResNet with transformers' names."""

    def pair_at(at: str) -> PairNames:
        return f"{at}.convolution", f"{at}.normalization"

    def block(stage: int, index: int) -> _Block:
        at = f"encoder.stages.{stage}.layers.{index}"
        path = _present(shapes, *(pair_at(f"{at}.layer.{k}") for k in range(3)))
        return _Block(path, _present(shapes, pair_at(f"{at}.shortcut")))

    return [pair_at("embedder.embedder")], list(_stages(block))


_FAMILIES = (
    # Each entry has three parts. The first is a key that every network of the family contains, so whatever precedes it
    # is a network's prefix. The second is a pattern that finds where the prefix ends in any key of the stem or blocks.
    # The third is the function that lists the stem and blocks.
    ("layer1.0.bn1.running_var", re.compile(r"(?<![^.])(?=layer\d+\.\d+\.|conv1\.|bn1\.)"), _timm_resnet),
    (
        "embedder.embedder.normalization.running_var",
        re.compile(r"(?<![^.])(?=encoder\.stages\.|embedder\.)"),
        _transformers_resnet,
    ),
)
_NORM_WORD = re.compile(r"batch_?normalization|batch_?norm(?:2d)?|normalization|norm|bn", re.IGNORECASE)
_MAX_PREFIX = 1000
"""The longest prefix of a network's keys, in characters. The limit keeps the search linear in the header's size."""


def recognize(shapes: Shapes) -> dict[str, str]:
    """Maps each batch norm to the layer before it, for every known network in the checkpoint, under any prefix."""
    layers: dict[str, str] = {}
    for marker_key, key_start, parts in _FAMILIES:
        networks: dict[str, dict[str, Shape]] = {
            key.removesuffix(marker_key): {} for key in shapes if key.endswith(marker_key)
        }
        for key, shape in shapes.items():
            for found in key_start.finditer(key, 0, _MAX_PREFIX):
                if (prefix := key[: found.start()]) in networks:
                    networks[prefix][key[found.start() :]] = shape
        for prefix, network in networks.items():
            layers |= {prefix + norm: prefix + layer for layer, norm in _pairs(network, *parts(network))}
    return layers


def _pairs(shapes: Shapes, stem: list[PairNames], blocks: list[_Block]) -> list[PairNames]:
    """All pairs of a network, or none if it fails any of the tests in this module's docstring."""
    pairs = stem + [pair for block in blocks for pair in block.path + block.shortcut]
    layers = [layer for layer, _ in pairs] + [layer for block in blocks for layer in block.others]
    expected = {f"{layer}.{key}" for layer in layers for key in ("weight", "bias")}
    expected |= {f"{norm}.{key}" for _, norm in pairs for key in NORM_KEYS}
    if not expected.issuperset(shapes) or {len(block.path) for block in blocks} not in ({2}, {3}):
        return []
    weights = {layer: shapes.get(f"{layer}.weight", ()) for layer, _ in pairs}
    if any(len(weights[layer]) != 4 or weights[layer][:1] != shapes.get(f"{n}.running_var") for layer, n in pairs):
        return []
    width, order_is_certain = weights[stem[-1][0]][0], False
    for block in blocks:
        first, last = weights[block.path[0][0]], weights[block.path[-1][0]]
        shortcut_widths = [weights[layer][:2] for layer, _ in block.shortcut] or [(width, width)]
        if first[1] != width or shortcut_widths != [(last[0], width)]:
            return []
        width, order_is_certain = last[0], order_is_certain or first[0] != first[1]
    return pairs if order_is_certain else []


def propose(shapes: Shapes, norms: list[str], fits: Callable[[str, str], bool]) -> dict[str, str]:
    """Guesses the layer before each of `norms` from names and shapes. `fits` tells whether two could be a pair."""
    layers: dict[str, str] = {}
    taken = set(norms)
    for norm in norms:
        for layer in _candidates(norm):
            weights = shapes.get(f"{layer}.weight", ())
            if layer not in taken and len(weights) > 1 and fits(layer, norm):
                layers[norm] = layer
                taken.add(layer)
                break
    return layers


def _candidates(norm: str) -> Iterator[str]:
    """The names that the layer before `norm` often has, with the most likely first."""
    parent, separator, name, _ = split(norm)
    if name.isascii() and name.isdigit():
        yield f"{parent}{separator}{int(name[:9]) - 1}"
        return
    for kind in ("conv", "convolution", "c", "fc", "linear", "dense", "conv2d", "depthwise_conv2d", "Conv2D"):
        yield parent + separator + _NORM_WORD.sub(kind, name)
    yield parent  # detectron2 and TF-Slim keep the norm inside its convolution: res2.0.conv1.norm
    yield re.sub(r"[_/.](bn|BN|BatchNorm)$", "", norm)  # Keras's applications: Conv_1_bn follows Conv_1
    yield re.sub(r"(?<![^./])bn_", "", norm)
