"""Which layer comes before each batch norm, in the architectures that we know from their whole set of keys.

Names and shapes alone mislead: a pre-activation ResNet has `conv1` and `bn1` too, and there the norm comes first.
So a network is recognized only if every key under it is expected, every block has as many layers, and the widths fit
from each layer to the next. Its widths must also change within some block, since only there would a norm that comes
first have another length.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, takewhile

from normserve.models.fold.checkpoint.keys import split
from normserve.tensors import Shape

NORM_KEYS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")

Shapes = Mapping[str, Shape]
Names = tuple[str, str]
"""A layer and its norm."""


@dataclass
class _Block:
    path: list[Names]
    shortcut: list[Names] = field(default_factory=list)
    others: tuple[str, ...] = ()
    """Layers that the block may have, which no norm follows."""


def _present(shapes: Shapes, *candidates: Names) -> list[Names]:
    return [(layer, norm) for layer, norm in candidates if f"{norm}.running_var" in shapes]


def _stages(block: Callable[[int, int], _Block]) -> Iterator[_Block]:
    for stage in takewhile(lambda stage: block(stage, 0).path, count()):
        yield from takewhile(lambda found: found.path, (block(stage, index) for index in count()))


def _timm_resnet(shapes: Shapes) -> tuple[list[Names], list[_Block]]:
    """As timm and torchvision name it, with ResNeXt, Wide ResNet, ResNet-D and squeeze-and-excitation."""

    def block(stage: int, index: int) -> _Block:
        at = f"layer{stage + 1}.{index}"
        return _Block(
            _present(shapes, *((f"{at}.conv{k}", f"{at}.bn{k}") for k in (1, 2, 3))),
            _present(shapes, *((f"{at}.downsample.{k}", f"{at}.downsample.{k + 1}") for k in (0, 1))),
            (f"{at}.se.fc1", f"{at}.se.fc2"),
        )

    deep = [("conv1.0", "conv1.1"), ("conv1.3", "conv1.4"), ("conv1.6", "bn1")]
    return deep if "conv1.0.weight" in shapes else [("conv1", "bn1")], list(_stages(block))


def _transformers_resnet(shapes: Shapes) -> tuple[list[Names], list[_Block]]:
    def unit(at: str) -> Names:
        return f"{at}.convolution", f"{at}.normalization"

    def block(stage: int, index: int) -> _Block:
        at = f"encoder.stages.{stage}.layers.{index}"
        path = _present(shapes, *(unit(f"{at}.layer.{k}") for k in range(3)))
        return _Block(path, _present(shapes, unit(f"{at}.shortcut")))

    return [unit("embedder.embedder")], list(_stages(block))


_FAMILIES = (
    # A key that every such network has, which tells its prefix, and how the keys of its stem and blocks begin.
    ("layer1.0.bn1.running_var", re.compile(r"(?<![^.])(?=layer\d+\.\d+\.|conv1\.|bn1\.)"), _timm_resnet),
    (
        "embedder.embedder.normalization.running_var",
        re.compile(r"(?<![^.])(?=encoder\.stages\.|embedder\.)"),
        _transformers_resnet,
    ),
)
_NORM_WORD = re.compile(r"batch_?normalization|batch_?norm(?:2d)?|normalization|norm|bn", re.IGNORECASE)
_MAX_PREFIX = 1000
"""In characters. It keeps the search linear in the size of the header."""


def recognize(shapes: Shapes) -> dict[str, str]:
    """The layer before each batch norm, for every known network in the checkpoint, under whatever prefix."""
    layers: dict[str, str] = {}
    for anchor, begins, parts in _FAMILIES:
        networks: dict[str, dict[str, Shape]] = {key.removesuffix(anchor): {} for key in shapes if key.endswith(anchor)}
        for key, shape in shapes.items():
            for found in begins.finditer(key, 0, _MAX_PREFIX):
                if (prefix := key[: found.start()]) in networks:
                    networks[prefix][key[found.start() :]] = shape
        for prefix, network in networks.items():
            layers |= {prefix + norm: prefix + layer for layer, norm in _pairs(network, *parts(network))}
    return layers


def _pairs(shapes: Shapes, stem: list[Names], blocks: list[_Block]) -> list[Names]:
    pairs = stem + [pair for block in blocks for pair in block.path + block.shortcut]
    layers = [layer for layer, _ in pairs] + [layer for block in blocks for layer in block.others]
    expected = {f"{layer}.{key}" for layer in layers for key in ("weight", "bias")}
    expected |= {f"{norm}.{key}" for _, norm in pairs for key in NORM_KEYS}
    if not expected.issuperset(shapes) or {len(block.path) for block in blocks} not in ({2}, {3}):
        return []
    weights = {layer: shapes.get(f"{layer}.weight", ()) for layer, _ in pairs}
    if any(len(weights[layer]) != 4 or weights[layer][:1] != shapes.get(f"{n}.running_var") for layer, n in pairs):
        return []
    width, telling = weights[stem[-1][0]][0], False
    for block in blocks:
        first, last = weights[block.path[0][0]], weights[block.path[-1][0]]
        bridges = [weights[layer][:2] for layer, _ in block.shortcut] or [(width, width)]
        if first[1] != width or bridges != [(last[0], width)]:
            return []
        width, telling = last[0], telling or first[0] != first[1]
    return pairs if telling else []


def propose(shapes: Shapes, norms: list[str], fits: Callable[[str, str], bool]) -> dict[str, str]:
    """A guess from names and shapes at the layer before each of `norms`, for a person to check against the code."""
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
    parent, separator, name, _ = split(norm)
    if name.isascii() and name.isdigit():
        yield f"{parent}{separator}{int(name[:9]) - 1}"
        return
    for kind in ("conv", "convolution", "c", "fc", "linear", "dense", "conv2d", "depthwise_conv2d", "Conv2D"):
        yield parent + separator + _NORM_WORD.sub(kind, name)
    yield parent  # detectron2 and TF-Slim keep the norm inside its convolution: res2.0.conv1.norm
    yield re.sub(r"[_/.](bn|BN|BatchNorm)$", "", norm)  # Keras's applications: Conv_1_bn follows Conv_1
    yield re.sub(r"(?<![^./])bn_", "", norm)
