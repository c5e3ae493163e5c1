"""Translates the tensor names of Keras and PaddlePaddle to PyTorch's, which the other modules use.

PyTorch's name for a tensor, such as `bn1.running_var`, is called its canonical key here.
"""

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
"""Keras's SeparableConv also has a depthwise kernel, but the batch norm follows the pointwise one."""
_KEY = re.compile(r"(?:(.*)([./]))?([^./]*?)(:\d+)?", re.DOTALL)


def key(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def split(stored: str) -> tuple[str, str, str, str]:
    """Splits a key into the module's name, the separator, the tensor's own name, and TensorFlow's suffix `:0`."""
    found = _KEY.fullmatch(stored)
    assert found
    prefix, separator, name, suffix = found.groups("")
    return prefix, separator, name, suffix


@dataclass
class KeyNames:
    """The correspondence between canonical keys and the keys of one file."""

    stored: dict[str, str] = field(default_factory=dict)
    """Maps each canonical key to the key in the file."""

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
            canonical = key(prefix, names.get(name, name))
            # A tensor keeps its own key if the canonical one belongs to another tensor.
            keys.stored[
                each if canonical in keys.stored or (canonical != each and canonical in parts) else canonical
            ] = each
        return keys

    def own_name(self, canonical: str) -> str:
        """The last part of the tensor's key in the file, such as `kernel` or `moving_variance`."""
        return split(self.stored[canonical])[2]

    def for_file(self, canonical: str) -> str:
        """The key to write a tensor under. A new bias is named in the style of its layer's weights."""
        if canonical in self.stored:
            return self.stored[canonical]
        prefix, separator, name, suffix = split(self.stored[canonical.removesuffix("bias") + "weight"])
        return f"{prefix}{separator}{'b_0' if name == 'w_0' else 'bias'}{suffix}"
