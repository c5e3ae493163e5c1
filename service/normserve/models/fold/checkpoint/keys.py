"""What each framework calls a layer's tensors. The other modules use PyTorch's names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_NORM_NAMES = {
    **{"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"},  # Keras
    **{"_mean": "running_mean", "_variance": "running_var"},  # PaddlePaddle
}
_VARIANCES = ("running_var", "moving_variance", "_variance")
_STATIC_PADDLE = {"w_0": "weight", "b_0": "bias", "w_1": "running_mean", "w_2": "running_var"}
_LAYER_NAMES = {"kernel": "weight", "depthwise_kernel": "weight", "w_0": "weight", "b_0": "bias"}
_SEPARABLE = {"pointwise_kernel": "weight"}
"""Keras's SeparableConv has a depthwise kernel too, but that one comes first."""
_KEY = re.compile(r"(?:(.*)([./]))?([^./]*?)(:\d+)?", re.DOTALL)


def key(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def split(stored: str) -> tuple[str, str, str, str]:
    """The prefix, the separator, the tensor's own name, and TensorFlow's `:0`."""
    found = _KEY.fullmatch(stored)
    assert found
    prefix, separator, name, suffix = found.groups("")
    return prefix, separator, name, suffix


@dataclass
class KeyNames:
    stored: dict[str, str] = field(default_factory=dict)
    """The file's key by the usual one."""

    @classmethod
    def of(cls, stored: Iterable[str]) -> "KeyNames":
        parts = {each: split(each) for each in stored}
        static = {p for p, _, name, _ in parts.values() if name == "w_2" and "batch_norm" in p}
        norms = {prefix for prefix, _, name, _ in parts.values() if name in _VARIANCES}
        separable = {prefix for prefix, _, name, _ in parts.values() if name in _SEPARABLE}
        keys = cls()
        for each, (prefix, _, name, _) in parts.items():
            names = _SEPARABLE if prefix in separable else _LAYER_NAMES
            names = _STATIC_PADDLE if prefix in static else _NORM_NAMES if prefix in norms else names
            usual = key(prefix, names.get(name, name))
            keys.stored[each if usual in keys.stored or (usual != each and usual in parts) else usual] = each
        return keys

    def own_name(self, usual: str) -> str:
        return split(self.stored[usual])[2]

    def for_file(self, usual: str) -> str:
        """A bias that the file lacks is named like its layer's weights."""
        if usual in self.stored:
            return self.stored[usual]
        prefix, separator, name, suffix = split(self.stored[usual.removesuffix("bias") + "weight"])
        return f"{prefix}{separator}{'b_0' if name == 'w_0' else 'bias'}{suffix}"
